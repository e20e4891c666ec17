"""The dataset behind a cache, seen as a maker of payloads."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xla_data._cache.codec.encode import encode
from xla_data._cache.codec.stack import Rules
from xla_data._ops.contract import BaseDataset
from xla_data._ops.dataset import Dataset
from xla_data._ops.foreign import as_dataset
from xla_data._ops.rng import NO_EPOCH
from xla_data._order.order import Indices

_FIRST = np.zeros(1, np.int64)


class Source:
    def __init__(self, data_set: Any) -> None:
        self.dataset = as_dataset(data_set)
        self.is_ours = self.dataset is data_set
        self.rules: Rules = getattr(data_set, "_rules", "xla_data") if self.is_ours else "torch"
        self._batched = self.is_ours or hasattr(data_set, "__getitems__")
        leaf, *others = _leaves(self.dataset)
        from_files = not (others or leaf._user_objects() or hasattr(leaf, "_rules"))
        self.reads_batches = from_files and not self.dataset._runs_python
        """Whether it makes whole batches natively, of samples that never differ in their types."""

    def ragged(self) -> list[str]:
        """Only native readers make batches otherwise than by collating their samples."""
        if not self.is_ours or self.dataset._runs_python or not len(self.dataset):
            return []
        batch = self.dataset._batch(_FIRST, NO_EPOCH)
        columns = batch.items() if isinstance(batch, dict) else ()
        return [key for key, rows in columns if isinstance(key, str) and isinstance(rows, list)]

    def follows_epochs(self) -> bool:
        """Whether one of the user's datasets has a `set_epoch` of its own."""
        methods = (getattr(type(each), "set_epoch", None) for each in self.dataset._user_objects())
        return any(method not in (None, Dataset.set_epoch) for method in methods)

    def paths_in_records(self) -> Iterator[tuple[str, str]]:
        """The keys and values that name a file, in the first record of each dataset of files."""
        for leaf in _leaves(self.dataset):
            if len(leaf) and not leaf._user_objects():
                (record,) = leaf._samples(_FIRST, NO_EPOCH)
                for key, value in record.items() if isinstance(record, Mapping) else ():
                    if isinstance(value, str | bytes) and os.path.isfile(value):
                        yield key, os.fsdecode(value)

    def payload(self, index: int) -> bytes:
        return encode(index, self.dataset._samples(_FIRST + index, NO_EPOCH)[0])

    def payloads(self, indices: Indices) -> list[bytes]:
        if not self._batched:
            # Each is encoded before the next is made, in case the source reuses its buffer.
            return list(map(self.payload, indices.tolist()))
        return list(map(encode, indices.tolist(), self.dataset._samples(indices, NO_EPOCH)))


def _leaves(dataset: BaseDataset) -> list[BaseDataset]:
    return [leaf for parent in dataset._parents() for leaf in _leaves(parent)] or [dataset]
