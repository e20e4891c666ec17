"""Cheap checksums of anyone's samples, which tell whether two readings gave the same sequence."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Checksums = Sequence[Sequence[int]]
"""For each of some samples, one for each field."""

_MOST_FIELDS = 16
_MOST_VALUES = 64
_DEEPEST = 4
_SCALARS = (int, float, np.generic, type(None))


def checksums(sample: Any) -> list[int]:
    """One for each field, over a bounded number of its values."""
    return [zlib.crc32(field) for field in itertools.islice(_fields(sample, 0), _MOST_FIELDS)]


def same_samples(before: Checksums, now: Checksums) -> bool:
    """Whether some field that tells samples apart, such as a label, is the same in both.

    The others may differ, since an augmentation need not repeat.
    """
    fields = list(zip(zip(*before, strict=False), zip(*now, strict=False), strict=False))
    telling = [(old, new) for old, new in fields if len({*old}) > 1 or len({*new}) > 1]
    return not fields or any(old == new for old, new in telling or fields)


def _fields(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, _SCALARS):
        yield str(value).encode()
    elif isinstance(value, str):
        yield _spread(value).encode(errors="replace")
    elif isinstance(value, bytes | bytearray):
        yield bytes(_spread(value))
    elif isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout == torch.strided and not value.is_nested:
            yield str(_spread(value.reshape(-1)).tolist()).encode()
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield _spread(value.reshape(-1)).tobytes()
    elif isinstance(value, list) and all(isinstance(item, _SCALARS) for item in _spread(value)):
        yield str(_spread(value)).encode()
    elif hasattr(type(value), "__array_interface__"):  # such as a PIL image
        yield from _fields(np.asarray(value), depth)
    elif depth < _DEEPEST:
        holder = value if isinstance(value, Mapping | list | tuple) else _attributes(value)
        items = holder.values() if isinstance(holder, Mapping) else holder
        for item in itertools.islice(items, _MOST_FIELDS):
            yield from _fields(item, depth + 1)


def _attributes(value: Any) -> Any:
    return getattr(value, "__dict__", ())


def _spread(values: Any) -> Any:
    return values[:: len(values) // _MOST_VALUES + 1]
