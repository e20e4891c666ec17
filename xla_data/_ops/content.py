"""A digest of the data that a user's dataset holds, by which a loader state refuses other data.

It never reads through the dataset: that would run its transforms, which may be random or since
edited. It samples the arrays, lists and tables that the dataset holds, and the files that they
name. Paths count by their last part, so that a copy elsewhere is the same.

Loader states store these digests, so a change here needs a new version of the state.
"""

import dataclasses
import hashlib
import os
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from xla_data._ops.contract import BaseDataset
from xla_data._ops.hugging_face import is_hugging_face, stored_rows
from xla_data._ops.mutation import Effects, effects_of_reading
from xla_data._order.permutation import permute

_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
_INDIRECT = ("getattr", "vars", "__dict__")

_ROWS = 512
_SMALL_ROWS = 16384
_SMALL_ROW_BYTES = 256
_ITEMS_IN_ROW = 16
_FILES = 16
_BYTES = 4096
_WHOLE_ARRAY_BYTES = 64 << 20
_DEPTH = 6


def content_digest(dataset: Any) -> str | None:
    """None for one that holds nothing to go by, as when it computes its samples."""
    found = list(_Sampler().dataset(dataset, _DEPTH))
    return hashlib.sha256(ascii(found).encode()).hexdigest()[:32] if found else None


class _Sampler:
    """Each method gives plain values that stand for its argument."""

    def __init__(self) -> None:
        self._files_left = _FILES

    def dataset(self, dataset: Any, depth: int) -> Iterator[Any]:
        if is_hugging_face(dataset):
            yield self._rows(partial(stored_rows, dataset), len(dataset), 64, [])
        elif isinstance(dataset, (*_SEQUENCES, Mapping)) or _is_table(dataset):
            yield self._column(dataset, [])
        elif not hasattr(dataset, "state_dict"):  # Its own state may rearrange what it holds.
            yield from self._attributes(dataset, depth)

    def _attributes(self, dataset: Any, depth: int) -> Iterator[Any]:
        effects, length = effects_of_reading(type(dataset)), len(dataset)
        held = {
            name: value
            for name, value in sorted(getattr(dataset, "__dict__", {}).items())
            if name not in effects.assigned
        }
        paths = [os.fspath(each) for each in held.values() if isinstance(each, str | os.PathLike)]
        folders = list(filter(os.path.isdir, paths))

        def among(names: Container[str]) -> list[Any]:
            values = [value for name, value in held.items() if name in names]
            return [each for value in values for each in self._held(value, length, folders, depth)]

        # What reading never mentions may be the training loop's notes, such as each sample's loss.
        mentioned = effects.names if effects.names.isdisjoint(_INDIRECT) else held
        yield from among(mentioned) or among(held) or self._named(paths, length, effects)

    def _held(self, value: Any, length: int, folders: list[str], depth: int) -> Iterator[Any]:
        """What has an entry for every sample is data. Anything shorter is a setting."""
        if not depth or callable(value) or not hasattr(type(value), "__getitem__"):
            return
        try:
            size = len(value)
        except Exception:  # Scalars, and handles that are closed.
            return
        if isinstance(value, BaseDataset):
            yield size, value._content_digest()
        elif isinstance(value, str | bytes):
            if size >= max(length, _BYTES):
                yield _ends(value)
        elif isinstance(value, torch.utils.data.Dataset) or is_hugging_face(value):
            yield from self.dataset(value, depth - 1)
        elif isinstance(value, Mapping | list | tuple) and size <= _ROWS and _holds_many(value):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from self._held(item, length, folders, depth - 1)
            if size >= length and not isinstance(value, Mapping):
                yield self._column(value, folders)
        elif size >= length and (isinstance(value, _SEQUENCES) or _is_table(value)):
            yield self._column(value, folders)
        elif size >= length and not isinstance(value, Mapping):
            yield from self.dataset(value, depth - 1)

    def _named(self, paths: list[str], length: int, effects: Effects) -> Iterator[Any]:
        """For a dataset that keeps nothing but the name of a file, or of a folder of them."""
        for path in [] if effects.writes_files else paths:
            with suppress(OSError):
                if os.path.isfile(path):
                    yield self._file(path)
                elif len(names := sorted(os.listdir(path))) == length:
                    yield self._column(names, [path])

    def _column(self, column: Any, folders: list[str]) -> Any:
        length = len(column)
        if isinstance(column, np.memmap):  # Each row may be a request to a network disk.
            return length, [self._value(column[row]) for row in _spread(length, _FILES)]
        if _is_numbers(column) and column.nbytes <= _WHOLE_ARRAY_BYTES:
            return _checksum(column)
        return length, self._rows(partial(_take, column), length, _ROWS, folders)

    def _rows(self, take: Callable[[list[int]], Any], length: int, count: int, folders: Any) -> Any:
        """`count` rows, or many more where those are small."""
        rows = take(_spread(length, count))
        if length > count and sum(map(_cost, rows)) <= count * _SMALL_ROW_BYTES:
            rows = take(_spread(length, _SMALL_ROWS))
        return [self._value(row, folders) for row in rows]

    def _value(self, value: Any, folders: Any = (), depth: int = _DEPTH) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int | float):
            return value
        if isinstance(value, str | os.PathLike):
            return self._text(os.fspath(value), folders)
        if isinstance(value, bytes):
            return _ends(value)
        if _is_numbers(value):
            flat = value.reshape(-1)
            return tuple(value.shape), _checksum(flat[:: len(flat) // _BYTES | 1])
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        elif isinstance(value, Mapping):
            value = [value[key] for key in sorted(value, key=str)]
        if depth and isinstance(value, list | tuple | np.ndarray) and np.iterable(value):
            items = value[:: len(value) // _ITEMS_IN_ROW + 1]
            return len(value), [self._value(item, folders, depth - 1) for item in items]
        return None

    def _text(self, text: str, folders: list[str]) -> Any:
        if len(text) > _BYTES or "\n" in text:
            return _ends(text)
        if os.path.isabs(text) or "://" in text[:16] or (os.sep in text and os.path.exists(text)):
            return os.path.basename(text), self._file(text)
        return text, [self._file(os.path.join(folder, text)) for folder in folders[:1]]

    def _file(self, path: str) -> Any:
        if not self._files_left:
            return None
        self._files_left -= 1
        if not os.path.isfile(path):
            return None
        with suppress(OSError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            places = (0, size // 2, max(size - _BYTES, 0))
            return size, [zlib.crc32(os.pread(file.fileno(), _BYTES, at)) for at in places]
        return None


def _spread(length: int, count: int) -> list[int]:
    rows: list[int] = permute(np.arange(min(length, count)), length).tolist()
    return rows


def _take(column: Any, rows: list[int]) -> list[Any]:
    if _is_table(column):
        return list(column.iloc[rows].to_numpy().tolist())
    return list(map(column.get if isinstance(column, Mapping) else column.__getitem__, rows))


def _cost(value: Any, depth: int = _DEPTH) -> int:
    """Roughly its bytes. A name may be a path, whose length a copy of the data does not share."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if depth and isinstance(value, list | tuple):
        return sum(_cost(item, depth - 1) for item in value[:_SMALL_ROW_BYTES])
    if isinstance(value, bytes) or (isinstance(value, str) and len(value) > _BYTES):
        return len(value)
    return 64 + value.nbytes if _is_numbers(value) else 8


def _holds_many(container: Any) -> bool:
    """Whether its items could be columns or datasets."""
    first = next(iter(container.values() if isinstance(container, Mapping) else container), None)
    return hasattr(first, "__len__")


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "iloc")


def _is_numbers(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (
            value.is_meta or value.is_nested or value.is_quantized
        )
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _checksum(array: Any) -> int:
    if isinstance(array, torch.Tensor):
        plain = array.detach().cpu().resolve_conj().resolve_neg()
        try:
            array = (plain.float() if plain.is_floating_point() else plain).numpy()
        except (TypeError, RuntimeError):  # A packed dtype, such as torch.bits8.
            array = plain.contiguous().reshape(-1).view(torch.uint8).numpy()
    return zlib.crc32(np.asarray(array).tobytes())


def _ends(text: str | bytes) -> Any:
    return len(text), zlib.crc32(ascii([text[:_BYTES], text[-_BYTES:]]).encode())
