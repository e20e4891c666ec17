"""Where a loader stands: what its state says, and where its next pass begins.

The two differ after a pass that was left early. The state stands at the next batch, and the next
pass begins the next epoch.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from xla_data._arguments import whole_number
from xla_data._sources.protocol import Epoch, Source, Start

# More passes of one batch in a row than this are the training loop itself.
_MOST_PEEKS = 3


@dataclass(slots=True)
class Reading:
    """How far one iterator has come in its epoch."""

    epoch: Epoch
    generation: object
    may_peek: bool
    """Whether its first batch leaves the next pass where it was."""
    step: int
    progress: Any = None
    open: bool = True

    def here(self) -> Start:
        start = self.epoch.start
        return Start(start.seed, start.epoch, self.step, self.epoch.cursor(self.progress))


class Position:
    """Several iterators may be open at once. The state follows the last to deliver a batch."""

    def __init__(self, start: Start, steps: int | None) -> None:
        self.start = start
        """Of the next epoch to be opened."""
        self.steps = steps
        """The loader's `steps`. With it, a pass runs through many epochs."""
        self.pass_number = 0
        self.pass_steps = 0
        """Under `steps`, how many of this pass's were delivered."""
        self.source: Source
        self._first_pass_step = 0
        self._pass_used = False
        self._latest: Reading | None = None
        self._peeks = 0
        self._interrupted: dict[str, Any] = {}
        """The attributes to put back if the pass begun during another takes only one batch."""
        # Replaced when the position is set from outside, after which open iterators leave it alone.
        self._generation = object()

    def here(self) -> Start:
        """The place after the last batch that was delivered."""
        if self._latest is not None:
            return self._latest.here()
        start = self.start
        return dataclasses.replace(start, cursor=start.cursor or self.source.idle_cursor())

    def begin_pass(self) -> None:
        latest, start = self._latest, self.start
        # Under `steps` the new pass goes on from here, and replaces all. Otherwise it has an epoch.
        names = ("_latest", "pass_steps") if self.steps is None else vars(self).keys() - {"source"}
        before = {name: getattr(self, name) for name in names}
        interrupts = latest is not None and latest.open and self._taken > 0
        if self._pass_used:
            self._next_pass()
        elif latest is not None and self._left_endless_epoch():
            self.start, self._latest = latest.here(), None
        elif latest is not None and latest.open and not latest.step and not start.cursor:
            # As in `zip(loader, loader)`, which must not pair each batch with itself.
            self.start = Start(start.seed, latest.epoch.start.epoch + 1)
        self.pass_steps = self._first_pass_step
        if interrupts:
            self._interrupted = before

    def begin_epoch(self, epoch: Epoch, *, has_peers: bool) -> Reading:
        """One rank of several may look at a batch alone, and must stay in step with the rest."""
        may_peek = has_peers and not self._taken and self._peeks < _MOST_PEEKS
        self._latest = Reading(epoch, self._generation, may_peek, epoch.start.step)
        return self._latest

    def deliver(self, reading: Reading, step: int, progress: Any) -> None:
        reading.step, reading.progress = step, progress
        if not self._follows(reading):
            return
        self._latest = reading
        self.pass_steps += 1
        if self._taken > 1:
            self._interrupted = {}
        if reading.may_peek:
            reading.may_peek = False
            self._peeks += 1
            return
        if step > reading.epoch.start.step + 1:
            self._peeks = 0
        self._pass_used = self.steps is not None
        self._leave(reading)

    def finish(self, reading: Reading) -> None:
        if self._follows(reading):
            self._leave(reading)
            self._latest = None

    def close(self, reading: Reading) -> None:
        """After a look at one batch from inside the loop, the state is that of the loop again."""
        reading.open = False
        outer = self._interrupted.get("_latest")
        if reading is self._latest and outer is not None and outer.open:
            self._return_to_interrupted()

    def jump(self, start: Start, pass_number: int = 0, pass_steps: int = 0) -> None:
        self.start, self._latest, self._generation = start, None, object()
        self.pass_number, self._pass_used, self._peeks = pass_number, False, 0
        self.pass_steps = self._first_pass_step = pass_steps
        self._interrupted = {}

    def set_epoch(self, epoch: int) -> None:
        """Loops set the epoch that they are resuming too, which must not rewind it."""
        epoch, seed = whole_number("epoch", epoch, 0), self.start.seed
        if self.steps is None:
            if self._left_endless_epoch() or (self.source.endless and self.start.step):
                return  # It goes on, whatever a loop calls its passes.
            if epoch != self.start.epoch:
                self.jump(Start(seed, epoch))
            elif self._latest is not None and self._latest.epoch.start.epoch != epoch:
                self.jump(self.start)
        elif epoch == self.pass_number + 1 and self.pass_steps == self.steps:
            self._next_pass()
        elif epoch != self.pass_number or self._pass_used:
            self.jump(self.source.start_of_pass(seed, epoch, self.steps), epoch)

    def end_pass(self) -> None:
        """All `steps` were delivered."""
        self._pass_used = True

    @property
    def _taken(self) -> int:
        """Batches that the latest pass has delivered."""
        return self.pass_steps - self._first_pass_step

    def _follows(self, reading: Reading) -> bool:
        if reading is self._interrupted.get("_latest"):
            self._return_to_interrupted()
        return reading.generation is self._generation

    def _return_to_interrupted(self) -> None:
        vars(self).update(self._interrupted, _interrupted={})

    def _left_endless_epoch(self) -> bool:
        latest = self._latest
        left = latest is not None and self.start.epoch > latest.epoch.start.epoch
        return left and self.source.endless

    def _leave(self, reading: Reading) -> None:
        left = reading.epoch.start
        following = left.epoch + reading.epoch.epochs_begun(reading.step)
        if following > self.start.epoch:
            self.start = Start(left.seed, following)

    def _next_pass(self) -> None:
        if self.source.seeks:
            start = self.here()
        else:
            start = Start(self.start.seed, self.start.epoch + (self.start.step > 0))
        self.jump(start, self.pass_number + 1)

    def __getstate__(self) -> dict[str, Any]:
        """A copy continues with the next batch."""
        start = self.start if self._latest is None else self._latest.here()
        moved = {"start": start, "_first_pass_step": self.pass_steps, "_pass_used": False}
        return {**vars(self), **moved, "_latest": None, "_interrupted": {}, "source": None}
