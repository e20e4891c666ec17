"""What Parquet and Arrow files share: the form of a decoded block, and reading rows from it.

A shuffled batch takes a few rows from each of many blocks, which costs a call for each column of
each block if they stay columnar. So a block is stored as

    | the columns of single numbers, row by row | an Arrow stream of the other columns |

and one native call gathers the first part for the whole batch. A row's numbers end in one bit for
each of those columns, set where it is null.
"""

import copy
import io
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from xla_data._blocks.format import BlockInfo, DataFile, Format, Integers
from xla_data._errors import CorruptRecordError
from xla_data._formats.tables.arrays import Values, has_nulls, numbers_of, take, values_of
from xla_data._formats.tables.columns import Column, Columns, checked_specs, samples_of
from xla_data._formats.tables.schema import settle_columns
from xla_data._native import _core

MAX_BLOCK_BYTES = 16 << 30
"""Decoded. Encodings can store billions of equal values in a few bytes."""

_Self = TypeVar("_Self", bound="ColumnarFormat")


class _Block(NamedTuple):
    numbers: _core.Rows
    others: dict[str, Values]


class ColumnarFormat(Format):
    """A file's `meta` is its encoded schema."""

    runs_python = False

    def __init__(self, columns: Columns) -> None:
        self._specs = checked_specs(columns)
        self._settle([])

    @abstractmethod
    def _record_batches(
        self, info: BlockInfo, file: DataFile
    ) -> Callable[[list[str]], Iterable[pa.RecordBatch]]:
        """A function that gives the block in pieces, with those of the named columns that exist."""

    def index_key(self) -> str:
        types = [(column.name, str(column.dtype), column.is_list) for column in self._columns]
        return repr((type(self).__name__, 1, self._specs and sorted(self._specs), types))

    def combine(self: _Self, files: Sequence[tuple[str, Any]]) -> _Self:
        combined = copy.copy(self)
        combined._settle(settle_columns(self._specs, files))
        return combined

    def _settle(self, columns: list[Column]) -> None:
        self._columns, self._names = columns, [each.name for each in columns]
        self._numbers = [each for each in columns if each.dtype is not None and not each.is_list]
        self._others = [each for each in columns if each.dtype is None or each.is_list]
        self._row = np.dtype(
            [("", each.dtype) for each in self._numbers] + [("", "u1", (self._null_bytes,))]
        )
        self._widths = [self._row[at].itemsize for at in range(len(self._numbers) + 1)]

    @property
    def _null_bytes(self) -> int:
        return -(-len(self._numbers) // 8)

    def decode(self, info: BlockInfo, file: DataFile) -> Iterator[bytes | memoryview]:
        _check_size(file, info.decoded_bytes or 0)
        pieces, total = self._record_batches(info, file), 0
        for columns, encode in (self._numbers, self._packed), (self._others, _streamed):
            if not columns:
                continue
            for data in encode(_counted(pieces([each.name for each in columns]), info.rows)):
                _check_size(file, total := total + len(data))
                yield data

    def _packed(self, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes | memoryview]:
        for batch in batches:
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            rows = np.zeros(len(batch), self._row)
            *fields, nulls = (rows[name] for name in self._row.names or ())
            for at, (column, field) in enumerate(zip(self._numbers, fields, strict=True)):
                if (array := arrays.get(column.name)) is None:
                    array = pa.nulls(len(batch))
                field[:] = numbers_of(array, field.dtype)
                if has_nulls(array):
                    nulls[:, at // 8] |= numbers_of(array.is_null(), nulls.dtype) << (at % 8)
            yield rows.view(np.uint8).data

    def load(self, info: BlockInfo, data: memoryview) -> _Block:
        split = info.rows * self._row.itemsize
        arrays = {}
        if len(data) > split:
            table = pa.ipc.open_stream(pa.py_buffer(data[split:])).read_all()
            arrays = dict(zip(table.column_names, table.columns, strict=True))
        others = {each.name: values_of(each, arrays.get(each.name)) for each in self._others}
        return _Block(_core.Rows([(info.rows, data[:split], self._row.itemsize, None)]), others)

    def read(self, blocks: Sequence[_Block], which: Integers, rows: Integers) -> dict[str, Any]:
        batch = dict.fromkeys(self._names)
        if self._numbers:
            selection = _core.select_rows([block.numbers for block in blocks], which, rows)
            fields: list[Any] = _core.transpose(selection, self._widths)
            nulls = fields.pop()
            masks: Any = [None] * len(fields)
            if nulls.any():
                masks = np.unpackbits(nulls.reshape(len(rows), -1), 1, bitorder="little").T != 0
            for column, field, null in zip(self._numbers, fields, masks, strict=False):
                batch[column.name] = column.from_numbers(field.view(column.dtype), null)
        for column in self._others:
            batch[column.name] = take(
                column, [block.others[column.name] for block in blocks], which, rows
            )
        return batch

    def read_samples(self, blocks: Sequence[_Block], which: Integers, rows: Integers) -> list[Any]:
        return samples_of(self.read(blocks, which, rows))


def _check_size(file: DataFile, size: int) -> None:
    if size > MAX_BLOCK_BYTES:
        raise CorruptRecordError(
            f"{file.url} has a row group or record batch that decodes to more than the limit of "
            f"{MAX_BLOCK_BYTES:,} bytes. Write it in smaller ones."
        )


def _counted(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    found = 0
    for batch in batches:
        found += len(batch)
        yield batch
    if found != rows:
        raise ValueError(f"a block holds {found} rows, but its header promises {rows}")


def _streamed(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes | memoryview]:
    sink, writer = io.BytesIO(), None
    for batch in batches:
        writer = writer or pa.ipc.new_stream(sink, batch.schema)
        writer.write_batch(batch)
        yield sink.getvalue()
        sink.seek(0)
        sink.truncate()
