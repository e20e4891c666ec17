"""What a user's `read` returns: a dict of columns or a list of samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._ops.collate import collate
from xla_data._ops.ragged import RaggedRows

_ARRAYS = (torch.Tensor, np.ndarray)


def check_rows(result: Any, count: int, reader: str) -> None:
    # A tuple could be the samples, or the fields (inputs, labels).
    if isinstance(result, tuple) or not (_is_column(result) or isinstance(result, Mapping)):
        raise UsageError(
            f"{reader} returned {type(result).__name__}. It must return a dict of columns or a "
            "list of samples."
        )
    if isinstance(result, Mapping) and not result:
        raise UsageError(f"{reader} returned a dict with no columns. It must return at least one.")
    _check(result, count, reader, "")


def _check(value: Any, count: int, reader: str, path: str) -> None:
    if isinstance(value, Mapping):
        for key, column in value.items():
            if type(column) is not torch.Tensor or column.shape[:1] != (count,):
                _check(column, count, reader, f"{path}[{key!r}]")
    elif isinstance(value, RaggedRows):
        _check(value.offsets[1:], count, reader, path)
    elif not _is_column(value) or len(value) != count:
        found = f"{len(value)} rows" if _is_column(value) else f"one {type(value).__name__}"
        where = f" in column {path}" if path else ""
        raise UsageError(
            f"{reader} returned {found}{where} for {count} indices. It must return one row for "
            "each index, in their order."
        )


def _is_column(value: Any) -> bool:
    if hasattr(value, "__array__"):
        return len(getattr(value, "shape", (0,))) > 0 and not hasattr(value, "columns")
    return isinstance(value, list | tuple)


def as_batch(value: Any) -> Any:
    """What collating `as_samples(value)` would give."""
    if isinstance(value, Mapping):
        return {key: as_batch(column) for key, column in value.items()}
    value = _plain(value)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(
            np.require(np.asarray(value), value.dtype.newbyteorder("="), ["C", "W"])
        )
    return value if isinstance(value, torch.Tensor) else collate(value)


def as_samples(value: Any, count: int) -> list[Any]:
    if isinstance(value, Mapping):
        columns = {key: as_samples(column, count) for key, column in value.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    # Transforms commonly assign to the sample's keys, which must not edit the user's list.
    return [dict(row) if type(row) is dict else row for row in _plain(value)]


def _plain(column: Any) -> Any:
    """A tensor, an array of numbers, or a list."""
    if not isinstance(column, (*_ARRAYS, list, tuple)):
        column = np.asarray(column)
    if isinstance(column, np.ndarray) and column.dtype.kind not in "biufc":
        return column.tolist()
    return column
