"""Takes a batch's rows from Arrow arrays: natively for text, bytes and flat lists of numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xla_data._blocks.format import Integers
from xla_data._formats.tables.columns import Column
from xla_data._native import _core

_TEXT = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())


class Values(NamedTuple):
    """One column of one block."""

    array: pa.ChunkedArray | None
    """None where the file lacks the column."""
    rows: _core.Rows | None = None


def values_of(column: Column, array: pa.ChunkedArray | None) -> Values:
    if array is None:
        return Values(None)
    chunks = [_chunk(column, chunk) for chunk in array.chunks]
    return Values(array, None if None in chunks else _core.Rows(chunks))


def take(column: Column, blocks: Sequence[Values], which: Integers, rows: Integers) -> Any:
    """The batch's column, whose i-th row is `rows[i]` of `blocks[which[i]]`."""
    native = [block.rows for block in blocks if block.rows is not None]
    if len(native) < len(blocks):
        arrays = [block.array for block in blocks]
        pairs = zip(map(arrays.__getitem__, which.tolist()), rows.tolist(), strict=True)
        return column.from_rows([None if of is None else of[row].as_py() for of, row in pairs])
    selection = _core.select_rows(native, which, rows)
    if column.dtype is None:
        is_text = blocks[0].array.type in _TEXT  # type: ignore[union-attr]
        return column.from_rows((_core.texts if is_text else _core.payloads)(selection))
    flat = _core.gather(selection, ())[0].view(column.dtype)
    return column.from_lists(flat, _core.payload_sizes(selection) // flat.itemsize)


def _chunk(column: Column, array: pa.Array) -> tuple[int, Any, int, Any] | None:
    """As `_core.Rows` takes it, unless it has nulls or a type that needs pyarrow to convert it."""
    kind, count = array.type, len(array)
    if array.null_count or array.offset or not count:
        return None
    if kind in _TEXT + _BYTES:
        _, offsets, data = array.buffers()
        width = 4 if kind in (_TEXT[0], _BYTES[0]) else 8
        return count, data or b"", 1, offsets[: width * (count + 1)]
    fixed = pa.types.is_fixed_size_list(kind)
    if not (column.is_list and (fixed or pa.types.is_list(kind) or pa.types.is_large_list(kind))):
        return None
    dtype, values = np.dtype(column.dtype), array.values
    # Arrow packs booleans into bits.
    if values.null_count or dtype.kind == "b" or values.type != pa.from_numpy_dtype(dtype):
        return None
    if fixed:
        size = kind.list_size * dtype.itemsize
        return (count, values.to_numpy(), size, None) if size else None
    return count, values.to_numpy(), dtype.itemsize, array.offsets.to_numpy()
