"""The timed loop, and the record of one run of it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any, NamedTuple

from xla_data._bench.batches import Signature, shallow_copy, signature
from xla_data._bench.loaders.base import Work
from xla_data._bench.measuring import usage
from xla_data._devices.activity.protocol import Activity, Interval, Observed


class StepRecord(NamedTuple):
    """One iteration of the training loop."""

    asked: float
    got: float
    ended: float
    """When the step had returned and was launched. It may still be executing."""
    work: Work
    handover: float = 0.0
    """CPU seconds that this thread spent in `next()`."""


@dataclass(frozen=True)
class Run:
    """From a moment when the device had finished everything to the next such moment."""

    window: Interval
    records: list[StepRecord]
    cpu_seconds: float
    observed: Observed = field(default_factory=Observed)
    signatures: list[Signature] = field(default_factory=list)
    """The batches' signatures, without consecutive repeats."""

    @property
    def seconds(self) -> float:
        return max(self.window[1] - self.window[0], 1e-9)

    @property
    def period(self) -> float:
        return self.seconds / max(len(self.records), 1)


@dataclass
class Stepper:
    """The user's step on a device, launched every `per_execution` batches."""

    activity: Activity
    step: Callable[[Any], object]
    per_execution: int = 1
    compiles: bool = False
    """Whether shapes matter. Noting them takes milliseconds for a ragged batch."""
    _pending: int = 0

    def __call__(self, batch: Any, *, launch: bool = True) -> None:
        self.activity.run(self.step, batch)
        self._pending += 1
        if launch and self._pending >= self.per_execution:
            self._pending = 0
            self.activity.end_step()


def resident(batch: Any, work: Work) -> Iterator[tuple[Any, Work]]:
    """One batch for ever, at no cost."""
    free = Work((), work.samples, work.nbytes)
    while True:
        yield shallow_copy(batch), free


def timed_run(
    batches: Iterator[tuple[Any, Work]],
    count: int,
    stepper: Stepper | None = None,
    *,
    launch: bool = True,
    enough: Callable[[int, float], bool] | None = None,
) -> Run:
    """Takes up to `count` batches, or stops once `enough(batches, seconds)`.

    `launch=False` leaves it to the loader to end the steps.
    """
    cpu_before = usage.cpu_seconds()
    records: list[StepRecord] = []
    signatures: list[Signature] = []
    start = asked = monotonic()
    own_cpu = thread_time()
    for batch, work in itertools.islice(batches, count):
        got, handover = monotonic(), thread_time() - own_cpu
        if work.waited is not None:
            asked = max(asked, got - work.waited)
        if stepper is not None:
            if stepper.compiles and (shapes := signature(batch)) not in signatures[-1:]:
                signatures.append(shapes)
            stepper(batch, launch=launch)
        del batch  # so that its device memory is free before the next one is asked for
        ended = monotonic()
        records.append(StepRecord(asked, got, ended, work, handover))
        if enough is not None and enough(len(records), ended - start):
            break
        asked, own_cpu = ended, thread_time()
    if stepper is not None:
        stepper.activity.wait()
    end = monotonic()
    cpu = max(0.0, usage.cpu_seconds() - cpu_before)
    observed = Observed() if stepper is None else stepper.activity.take()
    return Run((start, end), records, cpu, observed, signatures)
