"""Turns a payload into a sample that shares no memory with anything else."""

import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from isal import isal_zlib

from xla_data._cache.codec import classes
from xla_data._cache.codec.layout import (
    INDEX,
    PLAIN,
    SCALARS,
    STRINGS,
    TORCH_DTYPES,
    Node,
    layout_of,
    numpy_dtype,
    numpy_twin,
)
from xla_data._errors import CorruptRecordError, UsageError


def index_of(payload: bytes) -> int:
    return int.from_bytes(payload[: INDEX.size], "little")


def inflate(payload: bytes) -> bytes:
    """The plain form of a payload in either form."""
    if payload[INDEX.size] == PLAIN:
        return payload
    return payload[: INDEX.size] + isal_zlib.decompress(memoryview(payload)[INDEX.size + 1 :])


def decode(payload: bytes) -> Any:
    try:
        reader = _Reader(payload)
        return reader.value(reader.layout.root)
    except UsageError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise CorruptRecordError(
            f"Cached sample {index_of(payload)} has a sound checksum but cannot be decoded "
            f"({error!r}). Open the cache with the xla_data and torch that wrote it, or fill a "
            "new one."
        ) from error


def keys_of(detail: list[Any]) -> list[Any]:
    return [key if type(key) is str else decode(bytes.fromhex(key[0])) for key in detail]


def as_user_dict(detail: list[str], data: dict[Any, Any]) -> Any:
    return classes.user_dict(detail[0], decode(bytes.fromhex(detail[1])), data)


def as_tensor(data: np.ndarray[Any, Any], name: str, shape: list[int]) -> torch.Tensor:
    """A tensor over these bytes."""
    twin = numpy_twin(name)
    if not math.prod(shape):
        return torch.empty(shape, dtype=TORCH_DTYPES[name])
    if twin is not None:
        return torch.from_numpy(data.view(twin).reshape(shape))
    return torch.from_numpy(data).view(TORCH_DTYPES[name]).view(shape)


def as_string(kind: str, data: memoryview) -> Any:
    if kind == "str":
        return str(data, "utf-8", "surrogatepass")
    if kind == "bigint":
        return int(bytes(data), 16)
    return bytes(data) if kind == "bytes" else bytearray(data)


class _Reader:
    def __init__(self, payload: bytes) -> None:
        self.layout = layout_of(payload)
        self._data = memoryview(payload)
        self._widths = iter(self.layout.widths)
        self._at = INDEX.size + len(self.layout.head)
        self._tail = self._at + sum(self.layout.widths)

    def _field(self) -> memoryview:
        start = self._at
        self._at += next(self._widths)
        return self._data[start : self._at]

    def value(self, node: Node) -> Any:
        kind, detail, *children = node
        if kind == "tensor":
            return as_tensor(np.array(self._field(), np.uint8), detail[0], detail[1:])
        if kind in ("array", "scalar"):
            array = np.ndarray(detail[1:], numpy_dtype(detail[0]), bytearray(self._field()))
            return array if kind == "array" else array[()]
        if kind in SCALARS:
            return np.frombuffer(self._field(), SCALARS[kind]).item()
        if kind == "numbers":
            return np.frombuffer(self._field(), SCALARS[detail[0]]).tolist()
        if kind in STRINGS:
            start = self._tail
            self._tail += INDEX.unpack(self._field())[0]
            return as_string(kind, self._data[start : self._tail])
        return _assemble(kind, detail, [self.value(child) for child in children])


def _assemble(kind: str, detail: Any, values: list[Any]) -> Any:
    match kind:
        case "dict":
            return dict(zip(keys_of(detail), values, strict=True))
        case "tuple":
            return tuple(values)
        case "list":
            return values
        case "none":
            return None
        case "OrderedDict":
            return OrderedDict(zip(keys_of(detail), values, strict=True))
        case "UserDict":
            return as_user_dict(detail, values[0])
        case "namedtuple":
            return classes.named_tuple(detail[0], detail[1:], values)
        case "dataclass":
            return classes.data_class(detail[0], detail[1:], values)
        case "subclass":
            return classes.tensor_subclass(detail, values[0])
        case "complex":
            return complex(*values)
        case "size":
            return torch.Size(values[0])
        case "quantized" if len(values) == 3:
            return torch._make_per_tensor_quantized_tensor(*values)
        case "quantized":
            return torch._make_per_channel_quantized_tensor(*values)
        case "image":
            return _image(detail, *values)
    raise ValueError(f"unknown kind of value: {kind}")


def _image(
    mode: str, size: Any, pixels: bytes, palette_mode: str, palette: bytes | None, info: Any
) -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise UsageError("This cache holds PIL images. Run `pip install pillow`.") from None
    image = Image.frombytes(mode, size, pixels)
    if palette is not None:
        image.putpalette(palette, palette_mode)
    image.info = info
    return image
