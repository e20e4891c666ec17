"""Between a feature spec and the core: describes a column to it, and shapes what it returns."""

import dataclasses
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._formats.tfrecord.features import Bytes, Feature, Float, Int64, Ragged, Sequence
from xla_data._native import _core
from xla_data._ops.ragged import RaggedRows, one_row

# The public function adds checks in Python, which hold the GIL for each column of each batch.
from_dlpack = torch._C._from_dlpack

_SPELLED = {"int": Int64((None,)), "float": Float((None,)), "byte": Bytes()}

Parsed = tuple[Any, Any, Any]
"""From the core: flat values, their count in each row or step, and each row's steps."""


class Column:
    """One requested feature. The core reads the attributes that `__init__` sets."""

    def __init__(self, name: str, spec: Feature | Sequence | Ragged | str) -> None:
        if not isinstance(name, str):
            raise UsageError(f"a feature's name must be a str, not {name!r}.")
        # The `tfrecord` package's spelling gives no shape: a missing feature is an error, as it
        # is there, and rows stack when they can, as they do under torch's collation.
        self.required = isinstance(spec, str)
        spec = _SPELLED.get(spec, spec) if isinstance(spec, str) else spec
        self.flat = isinstance(spec, Ragged)
        self.flat_pad_to = None
        if isinstance(spec, Ragged):
            self.flat_pad_to = spec.pad_to
            spec = dataclasses.replace(spec.feature, shape=(None, *spec.feature._inner))
        if not isinstance(spec, Feature | Sequence):
            raise UsageError(
                f"feature {name!r} is {spec!r}. Describe it with Int64(), Float(), Bytes() or "
                'Sequence(...), or as "int", "float" or "byte".'
            )
        self._sequence = spec if isinstance(spec, Sequence) else None
        self._feature = feature = spec.feature if isinstance(spec, Sequence) else spec
        self._torch_dtype = feature.dtype if isinstance(feature, Int64 | Float) else None
        self._shape = (feature.pad_to, *feature._inner) if feature.pad_to else feature._inner

        self.name = name
        self.is_list = self._sequence is not None
        self.kind = feature._kind
        self.dtype = str(self._torch_dtype or "bytes").removeprefix("torch.")
        self.unit = feature._unit
        self.ragged = feature._ragged
        self.pad_to = feature.pad_to and feature.pad_to * feature._unit
        self.truncate = feature.truncate
        self.padding = self._encoded(feature.pad_value)
        self.fallback = None
        if isinstance(feature.default, tuple):
            self.fallback = [self._encoded(value) for value in feature.default]
        elif feature.default is not None:
            self.fallback = [self._encoded(feature.default)] * feature._unit
        varies = self.is_list or (self.ragged and not self.pad_to)
        exported = self.flat or not (varies or self._torch_dtype is None)
        self.dense_shape = self._shape if exported else None
        # torch stacks ragged rows if it can, and transposes lists.
        self.collates_like_torch = not varies and (self._torch_dtype is not None or not self._shape)
        # NumPy has no bfloat16, so those values travel as integers of the same size.
        self._carrier = "int16" if self.dtype == "bfloat16" else self.dtype

    def _encoded(self, value: Any) -> bytes:
        if self._torch_dtype is None:
            return bytes(value)
        tensor = torch.tensor([value], dtype=self._torch_dtype, device="cpu")
        return tensor.view(torch.uint8).numpy().tobytes()

    def batch(self, parsed: Any) -> Any:
        """For a column that is not one tensor: a list, unless its rows turn out to stack."""
        if self.flat:
            values, offsets = map(from_dlpack, parsed)
            return RaggedRows(values, offsets, self.flat_pad_to)
        return self._finished(self._rows(parsed, stack=True))

    def samples(self, parsed: Parsed) -> list[Any]:
        rows = self._rows(parsed, stack=False)
        # Cut in NumPy: a view cut in torch would pickle with the whole batch's storage.
        rows = self._finished(
            [rows[row, ...] for row in range(len(rows))] if _is_array(rows) else rows
        )
        return [one_row(row, self.flat_pad_to) for row in rows] if self.flat else rows

    def _rows(self, parsed: Parsed, stack: bool) -> Any:
        values, lengths, steps = parsed
        if self._torch_dtype is None:
            if not self._feature.shape and steps is None:
                return values
            values = np.array(values, dtype=object)
        else:
            values = values.view(self._carrier)
        rows = values.reshape(-1, *self._shape)
        if lengths is not None:
            counts = (lengths // self.unit).tolist() if self.unit > 1 else lengths.tolist()
            if stack and self.required and len(set(counts)) == 1:
                return rows.reshape(len(counts), counts[0])
            rows = _split(rows, counts)
        if self._sequence is None:
            return rows
        rows = _split(rows, steps.tolist())
        return self._padded(rows, self._sequence) if self._sequence.pad_to else rows

    def _padded(self, rows: list[Any], sequence: Sequence) -> Any:
        assert sequence.pad_to is not None
        padded = np.empty(
            (len(rows), sequence.pad_to, *self._shape),
            self._carrier if self._torch_dtype else object,
        )
        padded.fill(
            np.frombuffer(self.padding, self._carrier)[0] if self._torch_dtype else self.padding
        )
        for number, row in enumerate(rows):
            if len(row) > sequence.pad_to and not sequence.truncate:
                raise _core.RecordError(
                    number,
                    "schema",
                    f"feature list '{self.name}' has {len(row)} steps, but pad_to leaves room for "
                    f"{sequence.pad_to}. Raise pad_to, or pass truncate=True",
                )
            padded[number, : len(row)] = row[: sequence.pad_to]
        return padded

    def _finished(self, value: Any) -> Any:
        """Arrays, also within lists, as tensors or as lists of bytes."""
        if not _is_array(value):
            if self._torch_dtype is None and not self._feature.shape and not self.is_list:
                return value
            return [self._finished(item) for item in value]
        if self._torch_dtype is None:
            return value.tolist()
        tensor = torch.from_numpy(value)
        return tensor.view(torch.bfloat16) if self.dtype == "bfloat16" else tensor


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray


def _split(items: Any, counts: list[int]) -> list[Any]:
    return [items[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
