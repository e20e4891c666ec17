"""Makes one batch from those of several datasets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xla_data._ops.uncollate import is_batch_of
from xla_data._order.order import Indices
from xla_data._timing import stage

Parts = Sequence[tuple[Indices, Any]]
"""For each dataset, the rows that it fills, and what it read for them."""

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""torch cannot index the unsigned types."""


class UnlikeError(Exception):
    """The batches do not show how they fit together, so their samples must."""


def merged(parts: Parts, count: int) -> Any:
    """What collating all the samples would give, without making an object for each."""
    if len(parts) < 2:
        return parts[0][1] if parts else []
    with stage("collate"):
        parts = sorted(parts, key=lambda part: part[0][0])
        order = np.empty(count, np.int64)
        order[np.concatenate([rows for rows, _ in parts])] = np.arange(count)
        return _merged(parts, order)


def _merged(parts: Parts, order: Indices) -> Any:
    values = [value for _, value in parts]
    first = values[0]
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {
            key: _merged([(rows, _column(v, key, len(rows))) for rows, v in parts], order)
            for key in keys
        }
    if all(value is False for value in values):  # a flag of the whole batch, such as `use_cache`
        return False
    as_rows = all(_has_rows(value, len(rows)) for rows, value in parts)
    if as_rows and all(
        isinstance(value, torch.Tensor)
        and (value.shape[1:], value.dtype) == (first.shape[1:], first.dtype)
        for value in values
    ):
        joined, places = torch.cat(values), torch.from_numpy(order)
        if signed := _SIGNED.get(first.dtype):
            return joined.view(signed).index_select(0, places).view(first.dtype)
        return joined.index_select(0, places)
    # A list holds either rows that do not stack, or the fields of tuples.
    as_fields = all(
        isinstance(value, list | tuple)
        and len(value) == len(first)
        and all(is_batch_of(field, len(rows)) for field in value)
        for rows, value in parts
    )
    if as_rows == as_fields:
        raise UnlikeError
    if as_rows:
        return scattered(parts, len(order))
    fields = [_merged([(rows, v[at]) for rows, v in parts], order) for at in range(len(first))]
    return getattr(first, "_make", list)(fields)


def _column(batch: Mapping[Any, Any], key: Any, count: int) -> Any:
    return batch[key] if key in batch else [None] * count


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.shape[:1] == (count,)
    return isinstance(value, list) and len(value) == count


def scattered(parts: Parts, count: int) -> list[Any]:
    """One list of samples from several."""
    samples: list[Any] = [None] * count
    for rows, values in parts:
        for row, value in zip(rows.tolist(), values, strict=True):
            samples[row] = value
    return samples
