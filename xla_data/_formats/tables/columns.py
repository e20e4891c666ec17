"""Turns the values of a table's column into a column of a batch, as it is or by a feature spec."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import torch

from xla_data._blocks.format import RowError
from xla_data._errors import SchemaError, UsageError, nearest_name
from xla_data._formats.tfrecord.features import Bytes, Feature, Float, Int64, Ragged
from xla_data._ops.ragged import RaggedRows, joined_rows, one_row
from xla_data._timing import stage

Spec = Feature | Ragged | None
Columns = Sequence[str] | Mapping[str, Spec] | None
"""As users choose them. A spec of None takes a column as it is."""

Specs = dict[str, Spec]


def checked_specs(columns: Columns) -> Specs | None:
    if columns is None:
        return None
    if not isinstance(columns, Mapping | list | tuple) or not columns:
        raise UsageError(
            f"columns must be a list of names or a dict of specs, such as ['text'] or "
            f"{{'label': xd.Int64()}}, not {columns!r:.80}. Leave it out to get every column."
        )
    specs = dict(columns) if isinstance(columns, Mapping) else dict.fromkeys(columns)
    for name, spec in specs.items():
        if not isinstance(name, str) or not isinstance(spec, Spec):
            raise UsageError(
                f"columns has {name!r}: {spec!r}. Map each name to Int64(), Float(), Bytes(), "
                "Ragged(), or None for its own type. For a list of lists, give a shape such "
                "as (None, 4)."
            )
    return specs


def missing_column(name: str, url: str, names: Sequence[str]) -> SchemaError:
    return SchemaError(
        f"{url} has no column {name!r}. {nearest_name(name, names)} Choose what to read with "
        "columns=, where a spec with a default stands in for a missing column."
    )


def type_conflict(name: str, first: tuple[str, Any], second: tuple[str, Any]) -> SchemaError:
    return SchemaError(
        f"The types of column {name!r} conflict: it holds {first[1]} in {first[0]}, but "
        f"{second[1]} in {second[0]}. Leave it out with columns=, or write the files alike."
    )


@dataclass(frozen=True)
class Column:
    name: str
    spec: Spec
    dtype: np.dtype | None
    """Of a column of numbers, or of flat lists of them. None for any other."""
    is_list: bool = False

    @property
    def has_default(self) -> bool:
        spec = self.spec.feature if isinstance(self.spec, Ragged) else self.spec
        return spec is not None and spec.default is not None

    def from_numbers(self, values: np.ndarray, null: np.ndarray | None = None) -> Any:
        """For one number in each row. The result may share the memory of `values`."""
        spec = self.spec
        if null is None or not null.any():
            if spec is None:
                return torch.from_numpy(values)
            if isinstance(spec, Int64 | Float) and not spec.shape:
                return self._cast(values, spec)
            return self.from_rows(values.tolist())
        return self.from_rows(np.ma.masked_array(values, null).tolist())

    def from_lists(self, flat: np.ndarray, lengths: np.ndarray) -> Any:
        """For rows that lie end to end in `flat`, whose memory the result may share."""
        spec = self.spec
        if spec is None and (lengths == lengths[0]).all():
            return torch.from_numpy(flat.reshape(len(lengths), lengths[0]))
        if isinstance(spec, Int64 | Float) and not spec._inner and (lengths == spec.pad_to).all():
            with suppress(RowError):  # Row by row, the error names the right one.
                return self._cast(flat, spec).reshape(len(lengths), -1)
        return self.from_rows(np.split(flat, lengths[:-1].cumsum()))

    def from_rows(self, rows: list[Any]) -> Any:
        """For Python values and NumPy arrays. Lists of one length stack, as collating does."""
        if isinstance(self.spec, Ragged):
            feature = replace(self.spec.feature, shape=(None, *self.spec.feature._inner))
            return joined_rows(
                [one_row(row, self.spec.pad_to) for row in self._by_spec(rows, feature)]
            )
        if self.spec is not None:
            return self._by_spec(rows, self.spec)
        if self.dtype is None or not rows:
            return rows
        for at, row in enumerate(rows):
            if row is None or (type(row) is list and None in row):
                self._refuse_null(at)
        if not self.is_list or len(set(map(len, rows))) == 1:
            return torch.from_numpy(np.array(rows, self.dtype))
        return [torch.from_numpy(np.array(row, self.dtype)) for row in rows]

    def _by_spec(self, rows: list[Any], spec: Feature) -> Any:
        values = [self._row(row, at, spec) for at, row in enumerate(rows)]
        if spec._ragged and spec.pad_to is None:
            shaped = [each.reshape(-1, *spec._inner) for each in values]
            return [each.tolist() if isinstance(each, np.ndarray) else each for each in shaped]
        shape = (len(rows), *((spec.pad_to,) if spec.pad_to else ()), *spec._inner)
        size = (spec.pad_to or 1) * spec._unit
        out: Any
        if isinstance(spec, Int64 | Float):
            out = torch.tensor(spec.pad_value, dtype=spec.dtype).repeat(len(rows), size)
        else:
            out = np.empty((len(rows), size), object)
            out.fill(spec.pad_value)
        for at, each in enumerate(values):
            if len(each) > size and not spec.truncate:
                self._refuse(
                    at,
                    f"has {len(each)} values, but pad_to leaves room for {size}. Raise pad_to, or "
                    "pass truncate=True",
                )
            out[at, : len(each)] = each[:size]
        return out.reshape(shape).tolist() if isinstance(spec, Bytes) else out.reshape(shape)

    def _row(self, row: Any, at: int, spec: Feature) -> Any:
        """One row's values, flat: a tensor, or an array of bytes objects."""
        values = row if isinstance(row, np.ndarray) else _flattened(row)
        if row is None or not (len(values) or spec._ragged):
            if spec.default is None and row is None:
                self._refuse_null(at)
            if spec.default is not None:
                whole = isinstance(spec.default, tuple)
                values = list(spec.default) if whole else [spec.default] * spec._unit
        elif isinstance(values, list) and None in values:
            if spec.default is None or isinstance(spec.default, tuple):
                self._refuse_null(at)
            values = [spec.default if value is None else value for value in values]
        if len(values) % spec._unit if spec._ragged else len(values) != spec._unit:
            self._refuse(at, f"has {len(values)} values, which do not fit shape {spec.shape}")
        if isinstance(spec, Int64 | Float):
            return self._cast(self._numbers(values, at, spec), spec, at)
        return np.array([self._bytes(value, at) for value in values], object)

    def _numbers(self, values: Any, at: int, spec: Int64 | Float) -> np.ndarray:
        if isinstance(values, np.ndarray):
            return values.copy()  # It lies in a read-only block.
        for value in values:
            if not isinstance(value, int if isinstance(spec, Int64) else int | float | Decimal):
                self._refuse(at, f"holds {value!r:.40}, which {spec!r} cannot take")
        if isinstance(spec, Float):
            return np.array(values, np.float64)
        try:
            return np.array(values, np.uint64 if spec.dtype == torch.uint64 else np.int64)
        except OverflowError:
            self._refuse(at, f"holds a value that overflows {spec.dtype}")

    def _bytes(self, value: Any, at: int) -> bytes:
        if isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes):
            return bytes(value["bytes"])  # Hugging Face's images and sounds.
        if not isinstance(value, bytes | str):
            self._refuse(at, f"holds {value!r:.40}, which is neither bytes nor text")
        return value.encode(errors="surrogatepass") if isinstance(value, str) else value

    def _cast(self, values: np.ndarray, spec: Int64 | Float, at: int | None = None) -> torch.Tensor:
        """`values` are those of row `at`, or else one for each row."""
        if isinstance(spec, Int64) and values.dtype.kind == "f" and len(values):
            self._refuse(at or 0, "holds floats. Read it with Float()")
        result = torch.from_numpy(values).to(spec.dtype)
        if isinstance(spec, Float):
            lost = result.isinf().numpy() & np.isfinite(values)
        else:
            lost = (result.numpy() != values) | ((result.numpy() < 0) != (values < 0))
        if lost.any():
            first = int(lost.argmax())
            cause = f"holds {values[first]}, which overflows {spec.dtype}. Ask for a wider dtype"
            self._refuse(first if at is None else at, cause)
        return result

    def _refuse_null(self, at: int) -> NoReturn:
        kind = "Float" if self.dtype is not None and self.dtype.kind == "f" else "Int64"
        shape = "(None,), " * self.is_list
        self._refuse(
            at,
            f"is null or missing, and has no default. Give it one, as in columns={{{self.name!r}: "
            f"xd.{kind}({shape}default=0)}}, or leave it out",
        )

    def _refuse(self, at: int, cause: str) -> NoReturn:
        raise RowError(at, f"column {self.name!r} {cause}", SchemaError)


def _flattened(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    if any(isinstance(item, list) for item in value):
        return [leaf for item in value for leaf in _flattened(item)]
    return value


def samples_of(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    columns = map(_rows_of, batch.values())
    with stage("collate"):
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def _rows_of(column: Any) -> list[Any]:
    """Each with its own storage, since a view would pickle with the whole batch's."""
    if isinstance(column, RaggedRows):
        return [one_row(row.clone(), column.pad_to) for row in column.unbind()]
    return [row.clone() for row in column] if isinstance(column, torch.Tensor) else column
