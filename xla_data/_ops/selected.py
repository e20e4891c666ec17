"""The base of `select`, `split`, `filter` and TFDS slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.contract import BaseDataset
from xla_data._ops.index_maps import IndexMap
from xla_data._ops.indices import map_batches
from xla_data._ops.rng import RngKey
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices


class Selected(BaseDataset):
    """The samples of `source` that an index map names."""

    def __init__(self, source: BaseDataset, index_map: IndexMap) -> None:
        self._source = source
        self._index_map = index_map

    def __len__(self) -> int:
        return len(self._index_map)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self._source!r}>"

    def _parents(self) -> Sequence[BaseDataset]:
        return (self._source,)

    def _parent_indices(self, parent: int, indices: Indices) -> Indices:
        return self._index_map(indices)

    @property
    def _random_depth(self) -> int:
        return self._source._random_depth

    @property
    def _collates_like_torch(self) -> bool:
        return self._source._collates_like_torch

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._source._samples(self._index_map(indices), rng_key)

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return self._source._batch(self._index_map(indices), rng_key)

    def _documents(self, indices: Indices, rng_key: RngKey) -> Any:
        return self._source._documents(self._index_map(indices), rng_key)

    def _batches(self, batches: Sequence[Indices], rng_key: RngKey) -> list[Any]:
        return self._source._batches(map_batches(self._index_map, batches), rng_key)

    @property
    def _reads_many(self) -> bool:
        return self._source._reads_many

    def _identity(self) -> dict[str, Any]:
        source = self._source._identity()
        return {"kind": "select", "indices": self._index_map.digest, "source": source}

    def _content_digest(self) -> str | None:
        # The indices count here too, since a state knows torch's `Subset` only by its length.
        return fingerprint(self._source._content_digest(), self._index_map.digest)

    def _fingerprint(self) -> str:
        return fingerprint("slice", self._source._fingerprint(), self._index_map.digest)

    def _shard_counts(self) -> Indices:
        counts = self._source._shard_counts()
        shards = self._index_map.layout(BlockLayout(counts, np.zeros_like(counts)))
        return (
            shards.counts[shards.counts > 0] if shards.stored is None else super()._shard_counts()
        )

    def _layout(self) -> BlockLayout | None:
        layout = self._source._layout()
        return None if layout is None else self._index_map.layout(layout)
