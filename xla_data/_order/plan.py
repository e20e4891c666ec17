"""Maps (epoch, step) to the samples that one rank loads, with no I/O and no O(N) state.

Step s covers the order's positions from `s * batch_size` on, and each rank takes one slice:

    positions   | 0 1 2 3 | 4 5 6 7 | 8 9 . . |      . is padding, masked out
    step        |    0    |    1    |    2    |
    rank        | 0 0 1 1 | 0 0 1 1 | 0 0 1 1 |
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xla_data._order.order import HOLE, Indices, Order
from xla_data._order.permutation import permute
from xla_data._order.share import WHOLE, Share

Mask = NDArray[np.bool_]

# NumPy's cost per call is shared among this many positions, whose arrays still fit the CPU's cache.
_RUN_POSITIONS = 8192
_RUN_STEPS = 1024


@dataclass(frozen=True)
class PlainOrder:
    """Every sample once an epoch: as stored, or shuffled as a whole."""

    length: int
    shuffle: bool
    seed: int

    def take(self, epoch: int, positions: Indices) -> Indices:
        return permute(positions, self.length, self.seed, epoch) if self.shuffle else positions

    def settings(self) -> dict[str, Any]:
        return {"kind": "shuffled" if self.shuffle else "sequential"}


class Rows(NamedTuple):
    """One rank's part of a batch. Only a padded plan has a mask, which is true for real rows."""

    indices: Indices
    mask: Mask | None


@dataclass(frozen=True)
class LastBatch:
    """How ranks share a short last batch without a mask, as a training framework expects.

    Five samples are left for two ranks with batches of four, and the epoch began with a, b, c:

                 filled              not filled
    spread       0 1 2   | 3 4 a     0 1 2   | 3 4
    not spread   0 1 2 3 | 4 a b c   0 1 2 3 | 4
    """

    spread: bool
    filled: bool

    def rows(self, left: int, batch_size: int, share: Share) -> Indices:
        """This share's rows. Those from `left` on wrap around to the start of the epoch."""
        total = batch_size
        if self.spread:
            total = left + (-left % share.count if self.filled else 0)
        parts = np.array_split(np.arange(total), share.count)
        rows = np.concatenate([parts[part] for part in share.parts])
        return rows if self.filled else rows[rows < left]


@dataclass(frozen=True)
class Plan:
    order: Order
    batch_size: int
    """Of the global batch, which the share's count of parts divides."""
    share: Share = WHOLE
    drop_last: bool = False
    pad_last: bool = False
    last_batch: LastBatch | None = None

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.order.length, self.batch_size)
        if (shared := self._shared_last) is not None:
            rest = len(shared)
        return whole + (rest > 0 and not self.drop_last)

    @cached_property
    def _shared_last(self) -> Indices | None:
        """This share's positions in a short last batch, if `last_batch` decides them."""
        length = self.order.length
        left = length % self.batch_size
        if self.last_batch is None or not left or self.drop_last or self.pad_last:
            return None
        return (length - left + self.last_batch.rows(left, self.batch_size, self.share)) % length

    def walk(self, epoch: int, start: int = 0) -> Iterator[Rows]:
        """The rest of an epoch, from step `start`."""
        for first in range(start, self.steps, self.run_steps):
            yield from self.run(epoch, first, self.run_steps)

    @property
    def run_steps(self) -> int:
        """So many steps cost little more to compute than one."""
        return max(1, min(_RUN_STEPS, _RUN_POSITIONS // self.share.size(self.batch_size)))

    def run(self, epoch: int, first: int, count: int) -> list[Rows]:
        """Up to `count` steps, from `first`."""
        steps = np.arange(first, min(first + count, self.steps), dtype=np.int64)
        positions = steps[:, None] * self.batch_size + self.share.rows(self.batch_size)
        indices = self._take(epoch, positions.ravel()).reshape(positions.shape)
        if not self.pad_last:
            rows = list(indices)
            shared = self._shared_last
            if shared is not None and steps[-1] == self.order.length // self.batch_size:
                rows[-1] = np.array(self.order.take(epoch, shared), dtype=np.int64)
            rows[-1] = rows[-1][rows[-1] != HOLE]
            return [Rows(row, None) for row in rows]
        real = indices != HOLE
        for line in np.flatnonzero(~real.all(axis=1)):
            indices[line, ~real[line]] = self._filler(epoch, int(steps[line]), indices[line])
        return [Rows(row, mask) for row, mask in zip(indices, real, strict=True)]

    def _take(self, epoch: int, positions: Indices) -> Indices:
        if positions[-1] < self.order.length:
            return np.array(self.order.take(epoch, positions), dtype=np.int64)
        indices = np.full(len(positions), HOLE, dtype=np.int64)
        if inside := int(np.searchsorted(positions, self.order.length)):
            indices[:inside] = self.order.take(epoch, positions[:inside])
        return indices

    def _filler(self, epoch: int, step: int, own: Indices) -> int:
        """A sample to pad with: this rank's, so already at hand, or at least this batch's."""
        real = own[own != HOLE]
        if not real.size:
            whole = self._take(epoch, step * self.batch_size + np.arange(self.batch_size))
            real = whole[whole != HOLE]
        return int(real[-1]) if real.size else 0
