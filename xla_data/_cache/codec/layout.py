"""A layout is a sample's structure without its values: containers, dtypes and shapes.

A payload is `index, form, layout size, layout, fields, tail`. The layout fixes the width of every
field, so payloads with equal layouts line up and one gather turns them into columns. Bytes and
strings put their length in a field and their content in the tail, so they do not vary the layout.
"""

import ast
import functools
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Node = tuple[Any, ...]
"""(kind, detail, *children). As JSON, the tuples are lists."""

INDEX = struct.Struct("<Q")
PREFIX = struct.Struct("<BI")
"""The form, then the size of the layout."""
PLAIN, DEFLATED = 0, 1

SCALARS = {"bool": np.dtype("?"), "int": np.dtype("<i8"), "float": np.dtype("<f8")}
STRINGS = ("bytes", "str", "bytearray", "bigint")
TORCH_DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}


@dataclass(frozen=True)
class Layout:
    root: Node
    head: bytes
    """What lies between the index and the fields in each payload of this layout."""
    kinds: tuple[str, ...]
    """Of each field."""
    widths: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def head_of(root: Node) -> bytes:
    text = json.dumps(root, separators=(",", ":")).encode()
    return PREFIX.pack(PLAIN, len(text)) + text


def layout_of(payload: bytes) -> Layout:
    _, size = PREFIX.unpack_from(payload, INDEX.size)
    return _parse(payload[INDEX.size : INDEX.size + PREFIX.size + size])


@functools.lru_cache(maxsize=4096)
def _parse(head: bytes) -> Layout:
    root = json.loads(head[PREFIX.size :])
    fields = list(_fields(root))
    return Layout(root, head, tuple(kind for kind, _ in fields), tuple(size for _, size in fields))


def _fields(node: Node) -> Iterator[tuple[str, int]]:
    kind, detail, *children = node
    if kind == "tensor":
        yield kind, TORCH_DTYPES[detail[0]].itemsize * math.prod(detail[1:])
    elif kind in ("array", "scalar"):
        yield kind, numpy_dtype(detail[0]).itemsize * math.prod(detail[1:])
    elif kind == "numbers":
        yield kind, SCALARS[detail[0]].itemsize * detail[1]
    elif kind in SCALARS:
        yield kind, SCALARS[kind].itemsize
    elif kind in STRINGS:
        yield kind, INDEX.size
    for child in children:
        yield from _fields(child)


@functools.lru_cache(maxsize=256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Structured dtypes are written as the list of fields that a .npy header would hold."""
    described: Any = ast.literal_eval(name) if name[0] == "[" else name
    dtype = np.lib.format.descr_to_dtype(described)
    if dtype.hasobject:
        raise ValueError("a cache holds no object arrays")
    return dtype


@functools.cache
def numpy_twin(name: str) -> np.dtype[Any] | None:
    """The NumPy dtype that equals a torch dtype, if there is one."""
    twin = np.dtype(name) if name in np.sctypeDict else None
    return twin if twin is not None and twin.kind in "biufc" and twin.isbuiltin == 1 else None
