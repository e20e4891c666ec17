"""Which draw of which source a mixture makes at each position of each epoch.

Until its weights first change, a mixture starts every source afresh in each epoch. From then on,
each source goes on from where it was, whatever the epoch. All this happens in each lane alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xla_data._order.blocks import Lanes
from xla_data._order.mixing import Interleaving, Mixture, Pattern, slots_in_lanes
from xla_data._order.order import Indices, OrderRequest
from xla_data._order.schedule import Schedule


class Draws(NamedTuple):
    source: int
    rows: Indices
    """Counted among the positions that were asked for."""
    lanes: Indices
    numbers: Indices
    """Counted in each lane, from the start of `epoch`."""
    epoch: int


class Timeline:
    def __init__(
        self, mixture: Mixture, schedule: Schedule, request: OrderRequest, lanes: int
    ) -> None:
        self._batch = batch = request.batch_size
        self._first = Pattern(mixture.pattern.shares, mixture.seed, lanes)
        self.lanes = Lanes(_lane_lengths(mixture, self._first, lanes), request)
        self.per_epoch = self._first.counts(self.lanes.lengths)
        """Draws, of shape (sources, lanes), before the weights change."""
        self._delivered = self.lanes.lengths
        if request.drop_last and self.lanes.total >= batch:
            self._delivered = np.full(lanes, self.lanes.total // batch * batch // lanes)
        self._in_epoch = int(self._delivered.sum())
        changes = [stage.start for stage in schedule.stages[1:]]
        self._change_epoch = min(changes, default=2**100) // self._in_epoch
        self._changing = Interleaving(schedule, mixture.seed, batch, lanes, self._slots_before)

    def drawn(self, epoch: int, step: int) -> int:
        """Samples that all ranks have drawn before this step."""
        return epoch * self._in_epoch + min(step * self._batch, self._in_epoch)

    def drawn_by_source(self, epoch: int, step: int) -> Indices:
        restarted, pattern = self._pattern(epoch)
        counts = pattern.counts(self._slots_before(self.drawn(epoch, step), restarted))
        return np.sum(counts + restarted * self._first.counts(self._delivered), axis=1)

    def draws(self, epoch: int, positions: Indices) -> Iterator[Draws]:
        """Leaves out positions that are padding."""
        lanes, offsets = self.lanes.locate(positions)
        real = np.flatnonzero(offsets < self.lanes.lengths[lanes])
        restarted, pattern = self._pattern(epoch)
        lanes = lanes[real]
        slots = (epoch - restarted) * self._delivered[lanes] + offsets[real]
        for source, rows, numbers in pattern.split(slots, lanes):
            yield Draws(source, real[rows], lanes[rows], numbers, restarted)

    def _pattern(self, epoch: int) -> tuple[int, Pattern | Interleaving]:
        """The last epoch in which the sources started afresh, and their pattern since."""
        if epoch < self._change_epoch:
            return epoch, self._first
        return self._change_epoch, self._changing

    def _slots_before(self, drawn: int, since: int | None = None) -> Indices:
        epoch, position = divmod(drawn, self._in_epoch)
        epochs = epoch - (self._change_epoch if since is None else since)
        slots = slots_in_lanes(position, self._batch, self.lanes.count)
        return epochs * self._delivered + np.minimum(slots, self._delivered)


def _lane_lengths(mixture: Mixture, pattern: Pattern, lanes: int) -> Indices:
    """Lengths within one of each other, in which the lanes together read every source in full.

    They add up to the mixture's length, or with several splits to a few rows for each lane more.
    """
    shares = np.array(pattern.shares)
    wanted, rows = np.where(shares, mixture.sizes, 0), mixture.length // lanes
    while True:
        before = pattern.counts(np.full(lanes, rows))
        lacking = wanted - before.sum(axis=1)
        offered = pattern.counts(np.full(lanes, rows + 1)) - before
        if not (short := lacking - offered.sum(axis=1)).clip(0).any():
            break
        rows += int(np.ceil((short / shares.clip(1) * shares.sum()).max() / lanes))
    needed = (offered * (offered.cumsum(axis=1) <= lacking[:, None])).sum(axis=0)
    spare = mixture.length - rows * lanes - needed.sum()
    return np.asarray(rows + (needed | ((1 - needed).cumsum() <= spare)), np.int64)
