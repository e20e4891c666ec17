"""The dataset behind a cache, seen as a maker of payloads."""

from typing import Any

import numpy as np

from xla_data._cache.codec.encode import encode
from xla_data._cache.manifest import Manifest
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._ops.dataset import Dataset, RngKey
from xla_data._ops.foreign import adopt
from xla_data._ops.mapped import MappedDataset
from xla_data._order.order import Indices


class Source:
    def __init__(self, data_set: Any) -> None:
        self.dataset = adopt(data_set)
        self._ours = isinstance(data_set, Dataset)
        self._batched = self._ours or hasattr(data_set, "__getitems__")
        base = self.dataset
        while isinstance(base, MappedDataset):
            base = base._source
        self.reads_batches = isinstance(base, TFRecordDataset) and not self.dataset._runs_python
        """Whether it makes whole batches natively, of samples that never differ in their types."""

    def manifest(self, version: str | None) -> Manifest:
        # A foreign object's attributes may hold counters, handles and host names, which would
        # give each run a key of its own. The comparison on opening guards it instead.
        fingerprint = self.dataset._fingerprint() if self._ours else None
        rules = getattr(self.dataset, "_rules", "xla_data") if self._ours else "torch"
        return Manifest(len(self.dataset), version, fingerprint, self.dataset._identity(), rules)  # type: ignore[arg-type]

    def ragged(self) -> list[str]:
        """Only native readers make batches otherwise than by collating their samples."""
        if not self._ours or self.dataset._runs_python or not len(self.dataset):
            return []
        batch = self.dataset._batch(np.zeros(1, np.int64), RngKey())
        columns = batch.items() if isinstance(batch, dict) else ()
        return [key for key, rows in columns if isinstance(key, str) and isinstance(rows, list)]

    def payload(self, index: int) -> bytes:
        return encode(index, self.dataset._samples(np.array([index], np.int64), RngKey())[0])

    def payloads(self, indices: Indices) -> list[bytes]:
        if not self._batched:
            # Each is encoded before the next is made, in case the source reuses its buffer.
            return list(map(self.payload, indices.tolist()))
        return list(map(encode, indices.tolist(), self.dataset._samples(indices, RngKey())))
