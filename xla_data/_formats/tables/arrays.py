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


def has_nulls(array: pa.Array) -> bool:
    encoded = pa.types.is_dictionary(array.type) or pa.types.is_run_end_encoded(array.type)
    return bool(array.is_null().true_count if encoded else array.null_count)


def numbers_of(array: pa.Array, dtype: np.dtype) -> np.ndarray:
    """A view where it can be, with any value for a null. pyarrow's `to_numpy` imports pandas."""
    kind = pa.uint8() if dtype.kind == "b" else pa.from_numpy_dtype(dtype)
    if pa.types.is_run_end_encoded(array.type):  # Arrow has no cast from this encoding.
        array = pa.array(array.to_pylist(), array.type.value_type)
    if array.type != kind:
        array = array.cast(kind)
    return np.frombuffer(
        array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize
    )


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
    dtype = np.dtype(column.dtype)
    if has_nulls(array.values):
        return None
    flat = numbers_of(array.values, dtype)
    if fixed:
        return (count, flat, kind.list_size * dtype.itemsize, None) if kind.list_size else None
    width = 4 if pa.types.is_list(kind) else 8
    return count, flat, dtype.itemsize, array.buffers()[1][: width * (count + 1)]
