"""The records that a sliced split names."""

from typing import Any

import numpy as np

from xla_data._ops.dataset import SelectedDataset
from xla_data._order.order import Indices


class SlicedDataset(SelectedDataset):
    """Stored loader states and packed rows rely on this identity, and on its being one shard."""

    def _identity(self) -> dict[str, Any]:
        return {**self._source._identity(), "slice": self._index_map.digest}

    def _shard_counts(self) -> Indices:
        return np.array([len(self)], np.int64)
