"""Where a loader stands among its epochs, as passes begin, advance, finish and are abandoned."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Sampler

from xla_data._arguments import whole_number
from xla_data._loader.sources.base import Schedule, Source, Start
from xla_data._loader.sources.planned import PlannedSource
from xla_data._loader.state import State


class Position:
    """A pass starts at the top of the current epoch, or where a loaded state says.

    Several passes may be under way; the position is that of the last to hand over a batch.
    """

    def __init__(self, seed: int) -> None:
        self.start = Start(seed, 0)
        self._leader: Schedule | None = None
        self._epoch_was_set = False
        # Replaced whenever the position jumps, after which older passes no longer move it.
        self.era = object()

    def next_start(self) -> Start:
        leader, start = self._leader, self.start
        if leader is not None and leader.step > leader.start.step:
            # `zip` and `islice` can take the last batch and never ask for the end.
            done = leader.step == leader.steps and not self._epoch_was_set
            return Start(start.seed, start.epoch + done)
        return start

    def begin(self, schedule: Schedule) -> object:
        """Takes note of a pass that was opened at `next_start()`, and gives its era."""
        if schedule.start.epoch != self.start.epoch:
            self.era = object()
        self.start, self._leader, self._epoch_was_set = schedule.start, schedule, False
        return self.era

    def advance(self, schedule: Schedule, era: object) -> None:
        if era is self.era:
            self._leader = schedule

    def finish(self, era: object) -> None:
        if era is self.era:
            self.jump(Start(self.start.seed, self.start.epoch + 1))

    def jump(self, start: Start) -> None:
        self.start, self._leader, self.era = start, None, object()

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        self._epoch_was_set = True
        # Loops set the epoch that they are resuming too, which must not rewind it.
        if epoch != self.start.epoch:
            self.jump(Start(self.start.seed, epoch))

    def state(self, source: Source) -> State:
        start, leader = self.start, self._leader
        if leader is not None:
            step, cursor = leader.step, leader.cursor()
        else:
            step, cursor = start.step, start.cursor or source.idle_cursor()
        return State(start.epoch, step, start.seed, source.settings(), cursor)


class EpochSampler(Sampler[Any]):
    """Stands as `loader.sampler` where the loader keeps the order, for frameworks to steer."""

    def __init__(self, position: Position, source: Source) -> None:
        self._position = position
        self._source = source

    def set_epoch(self, epoch: int) -> None:
        self._position.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        """This rank's samples in the coming epoch, padding included."""
        for rows in self._planned().plan.walk(self._position.next_start().epoch):
            yield from rows.indices.tolist()

    def __len__(self) -> int:
        plan = self._planned().plan
        length = plan.steps * plan.batch_size
        return (length if plan.pad_last else min(length, plan.order.length)) // plan.world_size

    def _planned(self) -> PlannedSource:
        if not isinstance(self._source, PlannedSource):
            raise TypeError("a stream has no indices")
        return self._source
