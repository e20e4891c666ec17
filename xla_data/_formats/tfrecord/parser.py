"""Turns selected records into a batch or into samples, with one call of the core."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xla_data._errors import UsageError, nearest_name
from xla_data._formats.tfrecord.columns import Column, from_dlpack
from xla_data._formats.tfrecord.features import Features
from xla_data._native import _core
from xla_data._timing import stage

FEATURE_LISTS = "feature_lists"
"""Where a sample without features holds a SequenceExample's lists."""

NameSample = Callable[[], tuple[set[str], int]]
"""Gives the feature names in a sample of the data, and the number of records in that sample."""


class Parser:
    """Thread-safe. A bad record raises `_core.RecordError`, for the caller to say where it lies.

    `names_in_data` is called only if the first batch lacks a feature that has no default.
    """

    def __init__(
        self,
        features: Features | None,
        names_in_data: NameSample | None = None,
    ) -> None:
        if features is not None and not (isinstance(features, Mapping) and features):
            raise UsageError(
                f"features must map names to specs, such as {{'label': Int64()}}, not "
                f"{features!r}. Leave it out to get every feature."
            )
        self.features = None if features is None else dict(features)
        self._columns = [Column(name, spec) for name, spec in (features or {}).items()]
        self._names_in_data = names_in_data
        self._names_checked = not self._columns
        self._native = _core.Parser(self._columns)
        self._names = [column.name for column in self._columns]
        self._finishers: list[Callable[[Any], Any]] = [
            column.batch if column.dense_shape is None or column.flat else from_dlpack
            for column in self._columns
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Parser, (self.features, self._names_in_data)

    @property
    def stacks(self) -> bool:
        """Whether `batch` works. Without features, the caller collates `samples`."""
        return self.features is not None

    @property
    def collates_like_torch(self) -> bool:
        """Whether `batch` gives what `default_collate` makes of `samples`."""
        return self.stacks and all(column.collates_like_torch for column in self._columns)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.features).encode()).hexdigest()

    def batch(self, selection: _core.Selection) -> dict[str, Any]:
        return self.batches([len(selection)], selection)[0]

    def batches(self, sizes: Sequence[int], selection: _core.Selection) -> list[dict[str, Any]]:
        """Consecutive batches, in one release of the GIL."""
        if not self._names_checked:
            self.check_names(selection)
        return self._native.batches(selection, sizes, self._names, self._finishers)

    def samples(self, selection: _core.Selection) -> list[dict[str, Any]]:
        if self.features is None:
            decoded = _core.decode(selection)
            with stage("collate"):
                return [_sample(row, *maps) for row, maps in enumerate(decoded)]
        self.check_names(selection)
        parsed = zip(self._columns, self._native.parse(selection), strict=True)
        with stage("collate"):
            rows = zip(*(column.samples(values) for column, values in parsed), strict=True)
            return [dict(zip(self.features, row, strict=True)) for row in rows]

    def check_names(
        self, selection: _core.Selection, names_in_data: NameSample | None = None
    ) -> None:
        """An absent ragged feature reads as empty, which would hide a misspelt name for good."""
        names_in_data = names_in_data or self._names_in_data
        if self._names_checked or names_in_data is None or not len(selection):
            return
        found = _core.survey(selection)
        names, has_lists = {row[0] for row in found}, any(row[1] for row in found)
        # Plain Examples have no feature lists, so there is no name to misspell.
        columns = [column for column in self._columns if has_lists or not column.is_list]
        wanted = [column.name for column in columns if column.fallback is None]
        if not names.issuperset(wanted):
            more, records = names_in_data()
            names |= more
            for name in wanted:
                if name not in names:
                    raise _core.RecordError(
                        0,
                        "schema",
                        f"feature '{name}' is missing and has no default, and none of "
                        f"{records:,} sampled records has it. {nearest_name(name, names)} If it is "
                        "just rare, give it a default, such as default=[] for a ragged one",
                    )
        self._names_checked = True


def _sample(row: int, features: dict[str, Any], lists: dict[str, list[Any]]) -> dict[str, Any]:
    sample = {name: _value(values) for name, values in features.items() if values is not None}
    if lists:
        if FEATURE_LISTS in sample:
            raise _core.RecordError(
                row,
                "schema",
                f"it has both feature lists and a feature named '{FEATURE_LISTS}'. Pass features",
            )
        sample[FEATURE_LISTS] = {name: list(map(_value, steps)) for name, steps in lists.items()}
    return sample


def _value(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return torch.from_numpy(values)
    return [] if values is None else values  # a step whose kind is unset keeps its place
