"""Turns the samples of our datasets into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from xla_data._ops.ragged import RaggedRows, joined_rows
from xla_data._timing import stage


def collate(samples: Sequence[Any]) -> Any:
    """As torch's `default_collate`, except that what cannot be stacked stays a list of rows.

    That covers bytes, lists of bytes, arrays of text, tensors of unequal shapes or dtypes, and
    keys that only some samples have, which are None in the others.
    """
    with stage("collate"):
        return _column(list(samples))


def _column(rows: list[Any]) -> Any:
    if not rows or any(row is None for row in rows):
        return rows
    first = rows[0]
    if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
        return rows
    if isinstance(first, torch.Tensor | np.ndarray):
        # Stacking would promote unequal dtypes, and float32 cannot hold every int64.
        kind = torch.Tensor if isinstance(first, torch.Tensor) else np.ndarray
        shape, dtype = first.shape, first.dtype
        if all(isinstance(row, kind) and row.shape == shape and row.dtype == dtype for row in rows):
            return default_collate(rows)
        return [torch.as_tensor(row) if isinstance(row, np.ndarray) else row for row in rows]
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for row in rows for key in row)
        return {key: _column([row.get(key) for row in rows]) for key in keys}
    if isinstance(first, tuple) and all(len(row) == len(first) for row in rows):
        fields = [_column(list(field)) for field in zip(*rows, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    if isinstance(first, int | float | np.number | np.bool_):
        return default_collate(rows)
    if all(isinstance(row, RaggedRows) for row in rows):
        return joined_rows(rows)
    return rows
