"""Takes a collated batch apart into its samples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from xla_data._ops.ragged import RaggedRows, one_row
from xla_data._ops.tokens.transformers_layout import USE_CACHE, no_cache

Path = tuple[Any, ...]
"""The keys and positions that lead to a value inside a sample."""

_CONTAINERS = (torch.Tensor, np.ndarray, RaggedRows, Mapping, list, tuple)


class RowCountError(Exception):
    """An array has the wrong number of rows, which is the argument."""


def uncollate(batch: Any, count: int, is_tuple: Callable[[Path], bool]) -> list[Any]:
    """The rows of a batch. What has no batch dimension is repeated in each.

    Collating gives a list both for the fields of tuples and for rows that do not stack. Where a
    list could be either, `is_tuple` decides.
    """

    def split(value: Any, path: Path) -> list[Any]:
        if isinstance(value, Mapping):
            columns = {key: split(column, (*path, key)) for key, column in value.items()}
            return [{key: column[row] for key, column in columns.items()} for row in range(count)]
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
            if len(value) != count:
                raise RowCountError(len(value))
            return list(value)
        if isinstance(value, RaggedRows):
            if len(rows := value.unbind()) != count:
                raise RowCountError(len(rows))
            return [one_row(row, value.pad_to) for row in rows]
        if isinstance(value, list) and len(value) == count:
            may_be_fields = all(is_batch_of(item, count) for item in value)
            if not (may_be_fields and is_tuple(path)):
                return value
        if isinstance(value, list | tuple):
            fields = [split(field, (*path, at)) for at, field in enumerate(value)]
            make = getattr(value, "_make", tuple)
            return [make(field[row] for field in fields) for row in range(count)]
        return [no_cache() if path == (USE_CACHE,) and value is False else value] * count

    return split(batch, ())


def row_counts(value: Any, count: int) -> Iterator[int]:
    """The length of each column in what should be a batch of `count`."""
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        yield value.shape[0]
    elif isinstance(value, RaggedRows):
        yield len(value.offsets) - 1
    elif isinstance(value, list) and not (value and isinstance(value[0], _CONTAINERS)):
        yield len(value)
    elif isinstance(value, list) and len(value) == count:
        yield count
    elif isinstance(value, Mapping | list | tuple):
        for column in value.values() if isinstance(value, Mapping) else value:
            yield from row_counts(column, count)


def is_batch_of(value: Any, count: int) -> bool:
    """Whether collating `count` samples could have given this."""
    if isinstance(value, list | tuple):
        return len(value) == count or all(is_batch_of(field, count) for field in value)
    return isinstance(value, Mapping) or getattr(value, "shape", ())[:1] == (count,)


def holds_tuple(sample: Any, path: Path) -> bool:
    for step in path:
        is_field = isinstance(sample, tuple) and step in range(len(sample))
        if not (is_field or (isinstance(sample, Mapping) and step in sample)):
            return False
        sample = sample[step]
    return isinstance(sample, tuple)
