"""Turns a sample into a payload. Equal samples give equal bytes."""

import contextlib
import dataclasses
import functools
import struct
import sys
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from isal import isal_zlib

from xla_data._cache.codec import classes
from xla_data._cache.codec.layout import (
    DEFLATED,
    INDEX,
    SCALARS,
    Node,
    head_of,
    numpy_dtype,
    numpy_twin,
)
from xla_data._errors import UsageError
from xla_data._native import _core

_INT, _FLOAT = struct.Struct("<q"), struct.Struct("<d")
_INT64 = range(-(2**63), 2**63)
# Well within Python's recursion limit, so that whatever is stored can be read and collated.
_DEEPEST = 100


class _Unsupported(Exception):
    """Gathers the path to the value on its way out, so that sound samples pay nothing for it."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.path = ""


def encode(index: int, sample: Any, *, sort_keys: bool = False) -> bytes:
    parts = _Parts(sort_keys)
    try:
        root = parts.add(sample)
    except _Unsupported as error:
        raise UsageError(
            f"CachedDataset cannot store sample{error.path} at index {index}: it is {error.what}. "
            "Convert it to a dense tensor, NumPy array, bytes, str, number, None or PIL image, or "
            "to a tuple, named tuple, list, mapping or dataclass of those."
        ) from None
    except RecursionError:
        raise UsageError(
            f"CachedDataset cannot store the sample at index {index}: it contains itself, or is "
            f"nested more than {_DEEPEST} deep. Flatten it."
        ) from None
    payload = b"".join([INDEX.pack(index), head_of(root), *parts.fields, *parts.tail])
    if len(payload) > _core.MAX_RECORD_BYTES:
        raise UsageError(
            f"CachedDataset cannot store the sample at index {index}: its {len(payload):,} bytes "
            f"are more than the limit of {_core.MAX_RECORD_BYTES:,}. Split it."
        )
    return payload


def deflate(payload: bytes) -> bytes:
    """The compressed form, unless that is no smaller."""
    packed = isal_zlib.compress(memoryview(payload)[INDEX.size :])
    if INDEX.size + 1 + len(packed) >= len(payload):
        return payload
    return b"".join([payload[: INDEX.size], bytes([DEFLATED]), packed])


class _Parts:
    def __init__(self, sort_keys: bool = False) -> None:
        self._sort_keys = sort_keys
        self._depth = 0
        self.fields: list[Any] = []
        self.tail: list[Any] = []

    def add(self, value: Any) -> Node:
        # Exact types: a subclass, such as an enum, would not come back as it was.
        cls = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if cls is int:
            if value not in _INT64:
                return self._string("bigint", hex(value).encode())
            self.fields.append(_INT.pack(value))
            return ("int", None)
        if cls is dict or cls is OrderedDict:
            if self._sort_keys and cls is dict:
                value = {key: value[key] for key in sorted(value, key=repr)}
            children = self._children(value.items(), "[{!r}]")
            return (cls.__name__, tuple(map(_key, value)), *children)
        if cls is tuple:
            return ("tuple", None, *self._children(enumerate(value), "[{}]"))
        if cls is list:
            return self._list(value)
        if cls is np.ndarray or cls is np.memmap:
            return self._array("array", value)
        if cls is str:
            return self._string("str", value.encode("utf-8", "surrogatepass"))
        if cls is bytes or cls is bytearray:
            return self._string(cls.__name__, value)
        if cls is float:
            self.fields.append(_FLOAT.pack(value))
            return ("float", None)
        if cls is bool:
            self.fields.append(bytes([value]))
            return ("bool", None)
        if value is None:
            return ("none", None)
        return self._other(value)

    def _other(self, value: Any) -> Node:
        cls = type(value)
        if isinstance(value, np.generic):
            return self._array("scalar", np.asarray(value))
        if cls is complex:
            return ("complex", None, self.add(value.real), self.add(value.imag))
        if cls is torch.Size:
            return ("size", None, self.add(list(value)))
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            children = self._children(zip(cls._fields, value, strict=True), ".{}")
            return ("namedtuple", (classes.name_of(cls), *cls._fields), *children)
        if isinstance(value, UserDict):
            # A `BatchEncoding` also holds its tokenizer's native objects, which cannot be kept.
            others = {name: each for name, each in vars(value).items() if name != "data"}
            kept = {name: each if _storable(each) else None for name, each in others.items()}
            return (
                "UserDict",
                (classes.name_of(cls), encode(0, kept).hex()),
                self.add(dict(value.data)),
            )
        if isinstance(value, Mapping):
            return self.add(dict(value))
        if dataclasses.is_dataclass(cls) and not isinstance(value, list | tuple):
            items = {field.name: getattr(value, field.name) for field in dataclasses.fields(cls)}
            items |= getattr(value, "__dict__", {})
            children = self._children(items.items(), ".{}")
            return ("dataclass", (classes.name_of(cls), *items), *children)
        pillow = sys.modules.get("PIL.Image")
        if pillow is not None and isinstance(value, pillow.Image):
            return self._image(value)
        raise _Unsupported(f"a {cls.__module__}.{cls.__qualname__}".replace("builtins.", ""))

    def _children(self, items: Iterable[tuple[Any, Any]], step: str) -> list[Node]:
        if self._depth == _DEEPEST:
            raise RecursionError
        self._depth += 1
        nodes = []
        for name, item in items:
            try:
                nodes.append(self.add(item))
            except _Unsupported as error:
                error.path = step.format(name) + error.path
                raise
        self._depth -= 1
        return nodes

    def _list(self, values: list[Any]) -> Node:
        # A tokenizer's long list of ints is one field rather than a node for each.
        types = set(map(type, values))
        if types in ({int}, {float}, {bool}):
            kind = types.pop().__name__
            with contextlib.suppress(OverflowError):
                self.fields.append(np.array(values, SCALARS[kind]))
                return ("numbers", (kind, len(values)))
        return ("list", None, *self._children(enumerate(values), "[{}]"))

    def _string(self, kind: str, data: bytes | bytearray) -> Node:
        self.fields.append(INDEX.pack(len(data)))
        self.tail.append(data)
        return (kind, None)

    def _array(self, kind: str, array: np.ndarray[Any, Any]) -> Node:
        name = _dtype_name(array.dtype)
        if name is None:
            raise _Unsupported(f"a NumPy array of dtype {array.dtype}")
        plain = array.flags.c_contiguous and array.dtype.kind in "biufc"
        self.fields.append(array if plain else array.tobytes())
        return (kind, (name, *array.shape))

    def _tensor(self, tensor: torch.Tensor) -> Node:
        cls = type(tensor)
        if cls is not torch.Tensor:
            if vars(tensor):
                raise _Unsupported(f"a {cls.__name__}, a tensor with attributes of its own")
            plain = self._tensor(tensor.as_subclass(torch.Tensor))
            return ("subclass", classes.name_of(cls), plain)
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise _Unsupported("a sparse, nested or meta tensor")
        if tensor.is_quantized:
            return self._quantized(tensor)
        name = str(tensor.dtype).removeprefix("torch.")
        if numpy_twin(name) is not None:
            self.fields.append(np.ascontiguousarray(tensor.numpy(force=True)))
        elif tensor.numel():
            flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
            self.fields.append(flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy())
        return ("tensor", (name, *tensor.shape))

    def _quantized(self, tensor: torch.Tensor) -> Node:
        if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
            raise _Unsupported(f"a tensor of dtype {tensor.dtype}")
        if tensor.qscheme() == torch.per_tensor_affine:
            scheme: list[Any] = [tensor.q_scale(), tensor.q_zero_point()]
        else:
            scheme = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
            scheme.append(tensor.q_per_channel_axis())
        return ("quantized", None, *map(self.add, [tensor.int_repr(), *scheme]))

    def _image(self, image: Any) -> Node:
        pixels = image.tobytes()
        mode = image.palette.mode if image.palette else None
        palette = bytes(image.getpalette(mode)) if mode else None
        # Some formats leave objects of their own in `info`; the pixels do not depend on those.
        info = {key: value for key, value in image.info.items() if _storable(value)}
        return ("image", image.mode, *map(self.add, [image.size, pixels, mode, palette, info]))


def _storable(value: Any) -> bool:
    try:
        _Parts().add(value)
    except _Unsupported:
        return False
    return True


def _key(key: Any) -> str | tuple[str]:
    """Keys belong to the layout. One that is not a str stands there as a payload, in hex."""
    if type(key) is str:
        return key
    if not _storable(key):
        raise _Unsupported(f"a dict with the key {key!r}")
    return (encode(0, key).hex(),)


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: np.dtype[Any]) -> str | None:
    if dtype.hasobject or dtype.kind == "T" or dtype.isbuiltin == 2:
        return None
    name = str(np.lib.format.dtype_to_descr(dtype))
    return name if numpy_dtype(name) == dtype else None
