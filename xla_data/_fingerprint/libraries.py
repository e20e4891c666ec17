"""Objects whose pickle does not tell their contents: handles, tokenizers, tables and mapped files.

No library is imported here. An object of one can exist only if the user has imported it.
"""

import contextlib
import ctypes
import io
import json
import mmap
import os
import random
import re
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_WITHOUT_CONTENTS = (
    *("_thread", "threading", "_queue", "queue", "concurrent.", "asyncio.", "_contextvars"),
    *("multiprocessing.synchronize", "multiprocessing.pool", "multiprocessing.queues"),
    *(
        "multiprocessing.connection",
        "filelock.",
        "tqdm.",
        "rich.",
        "torch.utils.tensorboard.",
        "wandb.",
        "fsspec.",
        "gcsfs.",
    ),
)
_ARCHIVES = (
    ("numpy.lib.npyio", "NpzFile", "zip"),
    ("zipfile", "ZipFile", "fp"),
    ("tarfile", "TarFile", "fileobj"),
)
_TOKENIZER_STATE = ("deprecation_warnings", "_in_target_context_manager", "cache", "name_or_path")
_HASHED_BYTES = 64 << 20
"""A larger mapping of a file counts by the file's size and time."""


@dataclass
class Contents:
    """Stands for an object in a digest."""

    tag: str
    values: list[Any]
    paths: list[Any] = field(default_factory=list)
    """Files that it reads."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Paths that are opened only if the user's code names their column."""
    settings: Any = None
    """Of a tokenizer. They count unless the code that reads samples sets them."""


def contents_of(value: Any) -> Contents | None:
    kind = type(value)
    if isinstance(value, GENERATORS):
        # Its state moves with every draw, and a source that draws from it is refused or frozen.
        return Contents("generator", [])
    if isinstance(value, io.BytesIO | io.StringIO) and not value.closed:
        return Contents("buffer", [value.getvalue()])
    if isinstance(value, io.IOBase):
        return Contents("file", [kind], _path_of(value))
    if archive := _archive(value):
        return archive
    if isinstance(value, mmap.mmap) and not value.closed:
        return Contents("mapping", [np.frombuffer(value, np.uint8)])
    if isinstance(value, weakref.ref):
        return Contents("reference", [value()])
    if _is_a(value, "multiprocessing.sharedctypes", "SynchronizedBase"):
        return Contents("shared", [value.get_obj()])
    if isinstance(value, ctypes.Array | ctypes._SimpleCData):
        return Contents("shared", [bytes(value)])
    if _is_a(value, "multiprocessing.managers", "BaseProxy"):
        return Contents("shared", [value._getvalue()] if hasattr(value, "__len__") else [])
    # An object of these libraries that has a path is a file, which counts by its pickle.
    is_file = hasattr(kind, "path") or "path" in getattr(value, "__dict__", ())
    if kind.__module__.startswith(_WITHOUT_CONTENTS) and not is_file:
        return Contents("opaque", [kind])
    return _database(value) or _tokenizer(value) or _table(value)


def mapped_file(array: np.ndarray[Any, Any]) -> Contents | None:
    """For a large view of a `numpy.memmap`, which would take too long to read."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if array.nbytes <= _HASHED_BYTES or not isinstance(whole, np.memmap) or whole.mode == "c":
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    view = [str(array.dtype), array.shape, array.strides, start]
    return Contents("memmap", view, [whole.filename]) if whole.filename else None


def _is_a(value: Any, module: str, *names: str) -> bool:
    library = sys.modules.get(module)
    return any(isinstance(value, getattr(library, name, ())) for name in names)


def _path_of(file: Any) -> list[str]:
    """None for a log, which is open for writing alone."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        mode = str(getattr(file, "mode", "r"))
        if "+" in mode or not set(mode) & set("wax"):
            if hasattr(file, "fs"):
                return [file.fs.unstrip_protocol(file.path)]
            name = file.name
            return [os.readlink(f"/proc/self/fd/{name}") if isinstance(name, int) else name]
    return []


def descriptor_path(name: str, value: Any) -> str | None:
    """The file behind an attribute that holds the result of `os.open`."""
    if type(value) is int and re.search(r"(^|_)(fd|fileno|descriptor)$", name):
        link = f"/proc/self/fd/{value}"
        return os.readlink(link) if os.path.isfile(link) else None
    return None


def _archive(value: Any) -> Contents | None:
    """These remember which members were read."""
    for module, name, inside in _ARCHIVES:
        if _is_a(value, module, name):
            return Contents("archive", [getattr(value, inside)])
    return None


def _database(value: Any) -> Contents | None:
    if _is_a(value, "sqlite3", "Cursor"):
        return Contents("cursor", [value.connection])
    if _is_a(value, "sqlite3", "Connection"):
        with contextlib.suppress(sys.modules["sqlite3"].Error):  # Closed, or another thread's.
            cursor = value.cursor()
            cursor.row_factory = None
            files = [row[2] for row in cursor.execute("PRAGMA database_list") if row[1] != "temp"]
            on_disk = all(files) and not value.in_transaction
            return Contents("sqlite", [] if on_disk else list(value.iterdump()), files)
    if _is_a(value, "h5py", "HLObject") and value and value.file.driver != "fileobj":
        return Contents("hdf5", [value.name], [value.file.filename])
    return None


def _tokenizer(value: Any) -> Contents | None:
    if _is_a(value, "tokenizers", "Tokenizer"):
        with contextlib.suppress(Exception):  # A part that is written in Python has no JSON.
            model = json.loads(value.to_str())
            settings = [model.pop("truncation"), model.pop("padding")]
            return Contents("tokenizer", [json.dumps(model, sort_keys=True)], settings=settings)
    if _is_a(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        state = {name: each for name, each in vars(value).items() if name not in _TOKENIZER_STATE}
        # It sets its backend's truncation and padding anew in every call.
        if backend := _tokenizer(state.get("_tokenizer")):
            state["_tokenizer"] = backend.values
        # Its files were read when it was made, and often lie among a run's checkpoints.
        state.pop("init_kwargs", None)
        state.pop("vocab_file", None)
        return Contents("tokenizer", [type(value), state])
    return None


def _table(value: Any) -> Contents | None:
    if _is_a(value, "pandas", "DataFrame"):
        # Its pickle shows how the columns happen to be grouped in memory.
        columns = [column.array for _, column in value.items()]
        return Contents("frame", [value.columns, value.index, *columns])
    if _is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return Contents("column", [str(value.dtype), np.asarray(value)])
    return None


def arrow_paths(value: Any) -> Contents:
    """The files that the rows of an Arrow table or a Hugging Face dataset name."""
    found = Contents("arrow", [])
    if _is_a(value, "datasets", "Dataset"):
        value = value.data.table
    if _is_a(value, "pyarrow", "Table", "RecordBatch"):
        for name, column in zip(value.column_names, value.columns, strict=True):
            if str(column.type).startswith("struct<bytes: "):  # Images, audio and video
                data, path = column.flatten()[:2]
                found.paths += path.filter(data.is_null()).to_pylist()
            elif "string" in str(column.type) and column.type.num_fields == 0:
                found.columns[name] = _if_paths(column)
    return found


def _if_paths(column: Any) -> Iterator[str]:
    """Judged by a few rows, so that a corpus of text is not read."""
    rows = range(0, len(column), max(len(column) // 16, 1))
    if any("://" in text[:16] or os.path.exists(text) for text in (str(column[n]) for n in rows)):
        yield from column.to_pylist()
