"""How a dataset's copies fit in a cache, and so which shuffle it gets.

Every host must come to the same shuffle without asking the others, so only the files and the
cache's limit count here, never what the cache holds now. The limit counts in coarse steps, so that
hosts whose limits differ a little seldom disagree.
"""

from dataclasses import dataclass

import numpy as np

from xla_data._order.lanes import choose_lanes, slice_counts
from xla_data._order.order import Indices

_BOOKKEEPING_BYTES = 512
"""What the cache spends on a copy beyond its size."""
_ENOUGH = 24
"""Copies for eight lanes, each with a window of two and one more on its way."""
_SLICINGS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Room:
    counts: Indices
    """Records in each shard."""
    copied: Indices
    """Bytes that each shard needs in the cache: none if it is read in place."""
    limit: int
    compressed: bool

    def sizes(self, slices: int = 1) -> Indices:
        """What each slice takes in the cache, if its shard's records are of one size."""
        per_record = np.repeat(self.copied / np.maximum(self.counts, 1), slices)
        sizes = np.rint(slice_counts(self.counts, slices) * per_record).astype(np.int64)
        return sizes + _BOOKKEEPING_BYTES * (sizes > 0)

    @property
    def fits(self) -> bool:
        return int(self.sizes().sum()) <= self.limit

    def capacity(self, slices: int = 1) -> int:
        """The cache holds any set of this many."""
        largest_first = np.cumsum(np.sort(self.sizes(slices))[::-1])
        return int(np.count_nonzero(largest_first <= self.limit))

    def slices_wanted(self) -> int:
        """Into how many slices to cut each shard for enough of them to fit; 1 if none helps."""
        if self.fits:
            return 1
        return next((each for each in _SLICINGS if self.capacity(each) >= _ENOUGH), 1)

    def lanes(self, batch_size: int, slices: int, cached_in_slices: bool) -> tuple[int, int]:
        """The lanes and the window, for an order over `slices` slices of each shard."""
        capacity = self.capacity(slices)
        if capacity >= _ENOUGH:
            doublings = 0 if slices > 1 else (capacity // _ENOUGH).bit_length() - 1
            capacity = _ENOUGH << doublings
        elif not self.compressed and not cached_in_slices:
            # Count the shards that all but fit. A lane that is read by ranges now and then
            # costs less than half as many lanes, with every shard going to two hosts.
            capacity = max(capacity, min(round(self.limit / self.sizes().mean()), 8))
        return choose_lanes(batch_size, capacity)
