"""Reads the token sequences of samples, for `pack` and `bucket`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xla_data._arguments import whole_number
from xla_data._errors import SchemaError
from xla_data._ops.dataset import Dataset, RngKey
from xla_data._ops.error_context import name_sample
from xla_data._order.order import Indices


class Documents:
    """A source whose samples hold tokens under `key`, and a value per token under other keys."""

    def __init__(
        self, source: Dataset, key: str, extra_keys: Sequence[str], pad_value: int
    ) -> None:
        if isinstance(extra_keys, str):
            extra_keys = [extra_keys]
        self.source: Dataset = source
        self.key: str = key
        self.pad_value: int = whole_number("pad_value", pad_value)
        self.keys: list[str] = list(dict.fromkeys([key, *extra_keys]))

    def read(self, indices: Indices, rng_key: RngKey) -> list[Mapping[str, Any]]:
        """A sample that is no dict is taken for the tokens themselves."""
        samples = self.source._samples(indices, rng_key)
        return [each if isinstance(each, Mapping) else {self.key: each} for each in samples]

    def values(self, sample: Mapping[str, Any], key: str, index: int) -> np.ndarray:
        if key not in sample:
            raise SchemaError(
                f"{name_sample(self.source, index)} has no {key!r}, only {list(sample)}. "
                "Name the feature that holds the tokens with key=."
            )
        value = sample[key]
        try:
            array = value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            array = np.array(None)
        kinds, wanted = ("iu", "integers") if key == self.key else ("iufb", "numbers")
        if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
            raise SchemaError(
                f"{key!r} of {name_sample(self.source, index)} is not a flat sequence of "
                f"{wanted}: {value!r:.60}. Tokenize it first, with dataset.map()."
            )
        return array

    def columns(self, sample: Mapping[str, Any], index: int) -> dict[str, np.ndarray]:
        columns = {key: self.values(sample, key, index) for key in self.keys}
        for key, column in columns.items():
            if len(column) != len(columns[self.key]):
                raise SchemaError(
                    f"{name_sample(self.source, index)} has {len(column)} values under {key!r} for "
                    f"{len(columns[self.key])} tokens. Each of extra_keys needs one per token."
                )
        return columns

    def blank(self, key: str, shape: tuple[int, ...], columns: list[np.ndarray]) -> np.ndarray:
        """Padding for these columns. Integers widen to int64, as XLA mangles unsigned ones."""
        kinds = {column.dtype.kind for column in columns if column.size}
        dtype = np.float32 if "f" in kinds else np.bool_ if kinds == {"b"} else np.int64
        return np.full(shape, self.pad_value if key == self.key else 0, dtype)
