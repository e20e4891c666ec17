"""Turns the samples of our datasets into a batch."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torch_collate

from xla_data._ops.ragged import RaggedRows, joined_rows
from xla_data._running import is_jax_array, jax_is_running
from xla_data._timing import stage


def collate(samples: Sequence[Any]) -> Any:
    """As torch's `default_collate`, except that what cannot be stacked stays a list of rows.

    That covers bytes, lists of bytes, arrays of text, tensors of unequal shapes or dtypes, and
    keys that only some samples have, which are None in the others.
    """
    with stage("collate"):
        return _column(list(samples))


def collate_as_torch(samples: Any) -> Any:
    """`default_collate`, which also stacks JAX's arrays, and NumPy's of types like bfloat16."""
    try:
        return default_collate(samples)
    except TypeError:
        arrays = (np.ndarray, sys.modules["jax"].Array) if jax_is_running() else np.ndarray
    kinds = {**torch_collate.default_collate_fn_map, np.ndarray: _stack, arrays: _stack}
    return torch_collate.collate(samples, collate_fn_map=kinds)


def _stack(rows: Any, *, collate_fn_map: Any) -> Any:
    return default_collate(list(map(jax_to_tensor, rows)))


def jax_to_tensor(value: Any) -> Any:
    """Converts an array that torch does not know: JAX's, or NumPy's with one of JAX's types."""
    if isinstance(value, np.ndarray):
        added_type = value.dtype.isbuiltin == 2 and getattr(torch, value.dtype.name, None)
        if added_type:
            return torch.from_numpy(value.view(f"i{value.itemsize}").copy()).view(added_type)
    elif is_jax_array(value):
        return torch.as_tensor(jax_to_tensor(np.array(value)))
    return value


def _column(rows: list[Any]) -> Any:
    if not rows or any(row is None for row in rows):
        return rows
    if jax_to_tensor(rows[0]) is not rows[0]:
        rows = list(map(jax_to_tensor, rows))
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
