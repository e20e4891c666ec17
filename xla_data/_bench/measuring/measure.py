"""The three runs, in an order that keeps one from biasing the next.

1. One batch is fetched and the loader stopped: the time to the first batch.
2. The step runs alone on that batch. It compiles here, while no prefetch queue can fill up.
3. The loader runs alone, as fast as it can, which leaves its queues empty.
4. Both run together on the batches that follow: none was prefetched during a pause, and none is
   warm in a cache only because run 3 read it.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

from xla_data._arguments import whole_number
from xla_data._bench.batches import Signature, device_of, shallow_copy, signature
from xla_data._bench.loaders.base import Adapter, Cycle, Work
from xla_data._bench.measuring import usage
from xla_data._bench.measuring.runs import Run, Stepper, resident, timed_run
from xla_data._bench.measuring.simulated import SimulatedActivity
from xla_data._devices.activity.protocol import Activity
from xla_data._devices.activity.recorders import compiled_so_far, device_used_by, open_activity
from xla_data._devices.backend import Device, find_rank, is_jax
from xla_data._errors import UsageError
from xla_data._timing import Stage

WARM_UP = 4
"""Executions. A lazy optimizer's first two steps are graphs of their own."""

REPLICA_STEPS = 96
FEWEST_STEPS, MOST_STEPS = 24, 2000


@dataclass(frozen=True)
class Options:
    step: Callable[[Any], object] | None = None
    steps: int | None = None
    step_ms: float | None = None
    eager: bool = False
    seconds: float = 2.0
    """About how long the joint run lasts when `steps` is not given. The others take half."""
    alone: bool = True
    """Whether the step and the loader get their own runs, where both are present."""

    def __post_init__(self) -> None:
        if self.step is not None and not callable(self.step):
            raise UsageError(f"step is {self.step!r:.60}. Pass a function that takes a batch.")
        if self.steps is not None:
            whole_number("steps", self.steps, 1)
        if self.step_ms is not None:
            if not isinstance(self.step_ms, int | float) or not 0 < self.step_ms < math.inf:
                raise UsageError(f"step_ms is {self.step_ms!r}. Pass milliseconds, above zero.")
            if self.step is not None:
                raise UsageError("step_ms stands in for the step. Pass one of the two, not both.")
        if self.eager and self.step is None:
            raise UsageError("eager changes how a real step runs. Pass one, or leave eager out.")


@dataclass
class Measurement:
    adapter: Adapter
    options: Options
    first_batch_seconds: float
    first_signature: Signature
    batch_device: Device
    device: str
    rank: int = 0
    world_size: int = 1
    idle_method: str | None = None
    step_alone: Run | None = None
    loader_alone: Run | None = None
    untimed: Run | None = None
    """The untimed steps before the joint run, if a shape changed: those compiles are no warm-up."""
    together: Run | None = None
    warm_up_seconds: float = 0.0
    warm_up_compiles: int = 0
    warm_up_compile_seconds: float = 0.0
    restarts: int = 0
    peak_memory: int = 0
    isolated: dict[Stage, float] = field(default_factory=dict)

    @property
    def main(self) -> Run:
        """The run that the headline figures come from."""
        run = self.together or self.loader_alone
        assert run is not None
        return run


def measure(adapter: Adapter, options: Options) -> Measurement:
    start = monotonic()
    with closing(Cycle(adapter)) as cycle:
        batch, work = cycle.first()
        first_batch = monotonic() - start
    device = device_of(batch)
    name = "jax" if is_jax(device) else str(device or "cpu")
    result = Measurement(adapter, options, first_batch, signature(batch), device, name)
    result.rank, result.world_size = find_rank(device)

    with ExitStack() as stack:
        stepper = None
        if options.step is not None or options.step_ms is not None:
            stepper = _warm_up(result, batch, work, stack)
        del batch
        cycle = stack.enter_context(closing(Cycle(adapter)))
        if adapter.one_shot and stepper is not None:
            # Its batches may run out, so the run that matters most goes first.
            _run_together(result, cycle, stepper)
            _run_loader(result, cycle)
        else:
            _start(result, cycle)
            if options.alone or stepper is None:
                _run_loader(result, cycle)
            if stepper is not None:
                _run_together(result, cycle, stepper)
        result.restarts = cycle.restarts
        result.peak_memory = usage.peak_memory()
    if (result.loader_alone if stepper is None else result.together) is None:
        raise UsageError(
            f"The loader ({adapter.name}) ran out of batches during the warm-up. Pass the loader "
            "itself rather than an iterator over it, so that it can be restarted."
        )
    return result


def joint_rate(adapter: Adapter, options: Options) -> float:
    """Samples per second of loader and step together, or of the loader if there is no step."""
    run = measure(adapter, replace(options, alone=False)).main
    return sum(record.work.samples for record in run.records) / run.seconds


def _warm_up(result: Measurement, batch: Any, work: Work, stack: ExitStack) -> Stepper:
    """Compiles the step on a resident batch, then times it there."""
    options, per_execution = result.options, result.adapter.batches_per_execution
    start, (compiles, compile_seconds) = monotonic(), compiled_so_far()
    step = options.step or (lambda batch: None)
    activity: Activity
    if options.step_ms is not None:
        activity, per_execution = SimulatedActivity(options.step_ms), 1
    else:
        device = device_of(batch) or device_used_by(lambda: step(shallow_copy(batch)))
        _check_eager(options, device)
        result.rank, result.world_size = find_rank(device)  # the step may have started XLA
        activity = open_activity(device, eager=options.eager)
    stack.callback(activity.close)
    stack.callback(activity.wait)
    result.device, result.idle_method = activity.name, activity.method

    stepper = Stepper(activity, step, per_execution, activity.name.startswith(("xla", "jax")))
    batches = resident(batch, work)
    timed_run(batches, (WARM_UP - 1) * per_execution, stepper)
    period = timed_run(batches, per_execution, stepper).period
    compiled = compiled_so_far()
    result.warm_up_seconds = monotonic() - start
    result.warm_up_compiles = max(0, compiled[0] - compiles)
    result.warm_up_compile_seconds = max(0.0, compiled[1] - compile_seconds)

    if options.alone:
        count = _count(result, period, options.seconds / 2, per_execution)
        result.step_alone = timed_run(batches, count, stepper)
    return stepper


def _burst(result: Measurement) -> int:
    """Replicas may choose different worker counts, and must still take equal numbers of steps."""
    return result.adapter.burst() if result.world_size == 1 else 8


def _start(result: Measurement, cycle: Cycle) -> None:
    """Gets past the start of the workers."""
    if not result.adapter.one_shot:
        next(cycle, None)  # only now does the adapter know how many workers it chose
        for _ in range(_round_up(WARM_UP, _burst(result)) - 1):
            next(cycle, None)


def _run_loader(result: Measurement, cycle: Cycle) -> None:
    options, burst = result.options, _burst(result)

    def enough(batches: int, seconds: float) -> bool:
        fewest = FEWEST_STEPS if seconds < 2 * options.seconds else WARM_UP
        return batches % burst == 0 and batches >= fewest and seconds >= options.seconds / 2

    if result.world_size > 1:
        # Replicas must come to the joint run at one batch, whose shape their collectives share.
        run = timed_run(cycle, _round_up(options.steps or REPLICA_STEPS, burst))
    elif options.steps is None:
        run = timed_run(cycle, 10 * MOST_STEPS, enough=enough)
    else:
        run = timed_run(cycle, _round_up(options.steps, burst))
    result.loader_alone = run if run.records else None


def _run_together(result: Measurement, cycle: Cycle, stepper: Stepper) -> None:
    unit = math.lcm(_burst(result), stepper.per_execution)
    # A loader that launches every few batches keeps its own count, which we cannot match.
    launch = stepper.per_execution == 1
    untimed = timed_run(cycle, _round_up(2 * stepper.per_execution, unit), stepper, launch=launch)
    result.warm_up_seconds += untimed.seconds
    if any(shapes != result.first_signature for shapes in untimed.signatures):
        result.untimed = untimed
    else:
        result.warm_up_compiles += len(untimed.observed.compiles)
        result.warm_up_compile_seconds += sum(b - a for a, b in untimed.observed.compiles)

    earlier = [run for run in (result.step_alone, result.loader_alone, untimed) if run]
    count = _count(result, max(run.period for run in earlier), result.options.seconds, unit)
    run = timed_run(cycle, count, stepper, launch=launch)
    result.together = run if run.records else None
    if not launch:
        stepper.activity.end_step()


def _count(result: Measurement, period: float, seconds: float, unit: int) -> int:
    """Steps to run. It is fixed beforehand: the host runs ahead, so a timer would not do."""
    if result.options.steps is not None:
        return _round_up(result.options.steps, unit)
    if result.world_size > 1:
        # A replica that took one step more than the others would hang in its collectives.
        return _round_up(REPLICA_STEPS, unit)
    fewest = FEWEST_STEPS if FEWEST_STEPS * period < 5 * seconds else 2 * WARM_UP
    return _round_up(min(max(round(seconds / period), fewest), MOST_STEPS), unit)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _check_eager(options: Options, device: Device) -> None:
    if options.eager and getattr(device, "type", None) != "xla":
        raise UsageError(
            f"eager turns off torch_xla's fusion, but this step runs on {device}. Leave it out, or "
            "put the batches on an XLA device."
        )
