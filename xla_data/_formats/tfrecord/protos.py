"""The protobuf classes of `Example` and `SequenceExample`, safe to use beside TensorFlow.

The `tfrecord` package and TensorFlow register the same names in protobuf's default pool, so
whichever is imported second fails. We read the descriptor out of that package's generated module,
without importing it, and build the classes in a pool of our own.
"""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import Any

from xla_data._errors import XlaDataError


@functools.cache
def message_class(name: str) -> Any:
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"tensorflow.{name}"))


@functools.cache
def _pool() -> Any:
    from google.protobuf import descriptor_pool

    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(_descriptor())
    return pool


def _descriptor() -> bytes:
    spec = importlib.util.find_spec("tfrecord")
    for folder in (spec and spec.submodule_search_locations) or ():
        source = Path(folder) / "example_pb2.py"
        for node in ast.walk(ast.parse(source.read_bytes() if source.is_file() else b"")):
            value = node.value if isinstance(node, ast.Constant) else None
            if isinstance(value, bytes) and b"SequenceExample" in value:
                return value
    raise XlaDataError(
        "Writing a dict needs the Example descriptor in the tfrecord package's example_pb2.py, "
        "which was not found. Run `pip install --force-reinstall --no-deps tfrecord`."
    )
