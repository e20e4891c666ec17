"""Lets a list, or another library's map-style dataset, stand where one of ours is expected."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.utils.data

from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.dataset import Dataset
from xla_data._ops.error_context import add_note
from xla_data._ops.rng import RngKey
from xla_data._order.order import Indices
from xla_data._timing import stage

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor, torch.utils.data.TensorDataset)


def as_dataset(dataset: Any) -> Dataset:
    """`dataset` itself if it is ours, else a view of it that keeps our contract."""
    if isinstance(dataset, Dataset):
        return dataset
    if (
        isinstance(dataset, torch.utils.data.IterableDataset | str | bytes)
        or (isinstance(dataset, Mapping) and len(dataset) > 0 and 0 not in dataset)
        or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))
    ):
        raise UsageError(
            f"A {type(dataset).__name__} gives no random access to samples. Pass a list, a "
            "TFRecordDataset, or any dataset with __len__ and __getitem__(index)."
        )
    return ForeignDataset(dataset)


class ForeignDataset(Dataset):
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped
        self._in_memory = type(wrapped) in _IN_MEMORY

    @property
    def _runs_python(self) -> bool:
        return not self._in_memory

    def __len__(self) -> int:
        return len(self._wrapped)

    def __repr__(self) -> str:
        return f"<{type(self._wrapped).__name__} of {len(self)} samples>"

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        wanted = indices.tolist()
        with stage("read"):
            fetch_many = getattr(self._wrapped, "__getitems__", None)
            samples = list(fetch_many(wanted)) if fetch_many else list(map(self._fetch, wanted))
        if len(samples) != len(wanted):
            raise UsageError(
                f"{type(self._wrapped).__name__}.__getitems__ returned {len(samples)} items for "
                f"{len(wanted)} indices. It must return a list with one sample for each."
            )
        # Transforms commonly assign to the sample's keys, which must not edit the user's list.
        return [dict(sample) if type(sample) is dict else sample for sample in samples]

    def _fetch(self, index: int) -> Any:
        try:
            return self._wrapped[index]
        except Exception as error:
            add_note(error, f"Raised by {type(self._wrapped).__name__} on sample {index}.")
            raise

    def _identity(self) -> dict[str, Any]:
        return {"kind": "foreign", "length": len(self)}

    def _fingerprint(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        """Covers the object's code and attributes, but not the files that it may read."""
        return fingerprint("foreign", len(self), self._wrapped)


adopt = as_dataset
