"""Divides a dataset's samples among the lanes of an endless stream.

Every epoch is cut into one share for each lane. A lane reads its share of epoch 0, then of epoch 1,
and so on, at its own pace. Saved loader states rely on these exact values.
"""

from dataclasses import dataclass

import numpy as np

from xla_data._order.blocks import choose_lanes
from xla_data._order.edges import edges_of, even_parts
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed, permute, random_words
from xla_data._order.tracks import Tracks

_FEWEST_LANES, _MOST_LANES = 8, 64
# A lane's epoch ends in a part-filled row, which must stay a small part of it.
_SAMPLES_PER_LANE = 512
# The first batch waits for every block in use, so those are few and small.
_WINDOWS_PER_DATASET = 12
_WINDOW_BYTES = 128 << 20
_MOST_WINDOW = 1024
# Runs are not aligned with blocks, so neighbouring lanes share the block at each end.
_BLOCKS_PER_RUN = 8


def count_lanes(batch_size: int, samples: int, layout: BlockLayout | None) -> int:
    """A divisor of the global batch size."""
    most = min(samples // _SAMPLES_PER_LANE, _MOST_LANES)
    if layout is not None:
        most = min(most, _window(layout))
    return choose_lanes(batch_size, max(most, _FEWEST_LANES))


def _window(layout: BlockLayout) -> int:
    """How many blocks all lanes together may have in use."""
    sizes = layout.sizes[layout.counts > 0]
    affordable = _WINDOW_BYTES * len(sizes) // max(int(sizes.sum()), 1)
    return min(len(sizes) // _WINDOWS_PER_DATASET, affordable, _MOST_WINDOW)


@dataclass(frozen=True)
class LaneRequest:
    """All that the shares depend on, besides the data. Rank and world size are absent."""

    lanes: int
    width: int
    """Rows that each lane gives to a global batch."""
    seed: int
    shuffle: bool
    scatter: bool = False
    """Whether samples are dropped or packed later. Unshuffled lanes then take turns irregularly,
    so that a regular filter leaves none of them empty, and each epoch packs other rows."""


class LaneShares:
    def __init__(self, samples: int, layout: BlockLayout | None, request: LaneRequest) -> None:
        lanes = request.lanes
        self._samples, self._request = samples, request
        # With fewer samples than lanes, an epoch holds the dataset several times.
        self._total = samples * -(-lanes // samples)
        self._lengths = even_parts(self._total, lanes)
        self.longest = int(self._lengths.max())
        self._tracks = None
        self._run = 1 if request.scatter else request.width
        if layout is None or samples < lanes:
            return
        if request.shuffle:
            window = max(_window(layout) // lanes, 1)
            self._tracks = Tracks(layout, self._lengths, window, request.seed)
        elif (blocks := int(np.count_nonzero(layout.counts))) >= lanes:
            block = -(-samples // blocks)
            self._run = block * min(max(samples // (8 * lanes * block), 1), _BLOCKS_PER_RUN)

    def length(self, epoch: int, lane: int) -> int:
        return int(self._lengths[self._share(epoch, lane)])

    def take(self, epoch: int, lane: int, offsets: Indices) -> Indices:
        share, request = self._share(epoch, lane), self._request
        if self._tracks is not None:
            return self._tracks.take(epoch, np.full(len(offsets), share), offsets)
        if request.shuffle:
            places = edges_of(self._lengths)[share] + offsets
            positions = permute(places, self._total, request.seed, epoch)
        else:
            positions = self._in_turn(epoch, share, offsets)
        return positions % self._samples

    def _share(self, epoch: int, lane: int) -> int:
        """Unequal shares go round, so that no lane falls behind and no sample is favoured."""
        lanes = self._request.lanes
        return (lane + epoch) % lanes if self._total % lanes or self._request.scatter else lane

    def _in_turn(self, epoch: int, share: int, offsets: Indices) -> Indices:
        """Lanes take runs of consecutive samples in turn, and divide the last turn evenly."""
        lanes, run = self._request.lanes, self._run
        whole_turns, rest = divmod(self._total, lanes * run)
        turns = np.minimum(offsets // run, whole_turns)
        places = np.full(len(offsets), share)
        if self._request.scatter:
            places += (random_words(turns, derive_seed(epoch)) % np.uint64(lanes)).view(np.int64)
        last_start = edges_of(even_parts(rest, lanes))[share]
        starts = np.where(turns < whole_turns, places % lanes * run, last_start)
        return turns * lanes * run + starts + offsets - turns * run
