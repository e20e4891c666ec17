"""Reads a Hugging Face `Dataset` a column at a time, with the values that indexing it gives."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from xla_data._ops.collate import collate
from xla_data._order.order import Indices

# Arrow keeps a column in chunks of 1,000 rows, and gathers across them a hundred times slower
# than NumPy does in a copy.
_COPIED_BYTES = 1 << 30

Columns = dict[str, Any]


def is_hugging_face(dataset: Any) -> bool:
    kind = getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)
    return kind is not None and isinstance(dataset, kind)


def stored_rows(dataset: Any, rows: list[int]) -> list[Any]:
    """As they are in the table: not formatted, transformed or decoded."""
    from datasets.formatting import query_table

    return list(query_table(dataset.data, rows, dataset._indices).to_pylist())


class TableReader:
    """Hugging Face's tensor formats convert a batch otherwise than its rows: one null makes a
    whole column floats. So each column takes the fastest way that gives the values of a row.
    """

    FORMATS = (None, "torch", "numpy")

    def __init__(self, dataset: Any) -> None:
        import pyarrow as pa

        form, table = dataset.format, dataset.data.table
        self._format = form["type"]
        self._rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
        shown = [name for name in table.column_names if name in form["columns"]]
        others = [name for name in table.column_names if name not in shown]
        self._names = shown + (others if form["output_all_columns"] else [])
        self._converted = set(shown if self._format else ())

        def is_number(kind: Any) -> bool:
            return bool(
                pa.types.is_signed_integer(kind)
                or kind in (pa.uint8(), pa.uint16(), pa.uint32(), pa.bool_())
                or kind in (pa.float32(), pa.float64())
            )

        self._numbers: dict[str, np.ndarray] = {}
        plain, lists, by_row = [], [], []
        room = _COPIED_BYTES
        for name in self._names:
            column, converted = table.column(name), name in self._converted
            kind = column.type
            usual = not column.null_count and not (converted and form["format_kwargs"])
            is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
            if usual and is_number(kind) and column.nbytes <= room:
                room -= column.nbytes
                self._numbers[name] = column.to_numpy()
            elif not converted or (self._format == "torch" and kind in (pa.utf8(), pa.binary())):
                plain.append(name)
            elif usual and is_list and is_number(kind.value_type):
                lists.append(name)
            else:
                by_row.append(name)

        # Hugging Face's formats and releases differ in what they make of a lone number.
        first = dataset.select_columns(list(self._numbers))[0] if self._numbers else {}
        self._dtypes = {name: np.asarray(value).dtype for name, value in first.items()}

        self._readers: list[Callable[[list[int]], Columns]] = []
        if plain:
            self._readers.append(dataset.with_format(None).select_columns(plain).__getitem__)
        if lists:
            arrow = dataset.with_format("arrow").select_columns(lists)
            formatted = dataset.select_columns(lists)
            self._readers.append(lambda rows: self._lists(arrow[rows]) or _by_row(formatted, rows))
        if by_row:
            rest = dataset.select_columns(by_row)
            self._readers.append(lambda rows: _by_row(rest, rows))

    @property
    def runs_python(self) -> bool:
        return bool(self._readers)

    def batch(self, indices: Indices) -> Columns:
        columns = self._columns(indices)
        return {
            name: torch.from_numpy(column) if isinstance(column, np.ndarray) else collate(column)
            for name, column in columns.items()
        }

    def samples(self, indices: Indices) -> list[Any]:
        columns = [self._rows_of(name, column) for name, column in self._columns(indices).items()]
        return [dict(zip(self._names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _columns(self, indices: Indices) -> Columns:
        """An array for each column whose rows stack, and else a list."""
        rows = indices if self._rows is None else self._rows.take(indices).astype(np.int64)
        found = {
            name: column.take(rows).astype(self._dtypes[name], copy=False)
            for name, column in self._numbers.items()
        }
        for read in self._readers:
            found.update(read(indices.tolist()))
        return {name: found[name] for name in self._names}

    def _lists(self, table: Any) -> Columns | None:
        """None if a list holds a null."""
        columns: Columns = {}
        for name in table.column_names:
            column = table.column(name).combine_chunks()
            if (flat := column.flatten()).null_count:
                return None
            values = _as_formatted(flat.to_numpy(zero_copy_only=False, writable=True))
            size = getattr(column.type, "list_size", None)
            sizes = column.value_lengths().to_numpy() if size is None else np.array([size])
            if (sizes == sizes[0]).all():
                columns[name] = values.reshape(len(column), sizes[0])
            else:
                rows = np.split(values, np.cumsum(sizes)[:-1])
                columns[name] = rows if self._format == "numpy" else [*map(torch.from_numpy, rows)]
        return columns

    def _rows_of(self, name: str, column: Any) -> Any:
        if not isinstance(column, np.ndarray):
            return column
        if name not in self._converted:
            return column.tolist()
        if self._format == "numpy":
            return list(column)
        # Cut in NumPy: a view cut in torch would pickle with the whole batch's storage.
        return [torch.from_numpy(column[row, ...]) for row in range(len(column))]


def _as_formatted(values: np.ndarray) -> np.ndarray:
    """In the type that the tensor formats give to a list of numbers."""
    dtype = {"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64)
    return values.astype(dtype, copy=False)


def _by_row(dataset: Any, rows: list[int]) -> Columns:
    samples = [dataset[row] for row in rows]
    return {name: [sample[name] for sample in samples] for name in samples[0]}
