"""`map` on any executor, for bulk work such as filling a cache, filtering or indexing."""

import multiprocessing
import random
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from xla_data._cores import host_cores
from xla_data._executors.failure import Failure
from xla_data._executors.processes import ProcessExecutor
from xla_data._executors.protocol import Executor, PendingResult
from xla_data._executors.ray import RayExecutor
from xla_data._executors.threads import InlineExecutor, ThreadExecutor
from xla_data._timing import RawSpan, Trace

Item = TypeVar("Item")
Result = TypeVar("Result")

# Results leave in order, so a worker needs a few tasks in hand to outlast another's slow one.
_TASKS_PER_WORKER = 3
_WAIT_SECONDS = 1.0


def parallel_map(
    fn: Callable[[Item], Result],
    items: Iterable[Item],
    executor: Literal["thread", "process", "ray"],
    workers: int | None = None,
) -> Generator[Result, None, None]:
    """`map(fn, items)`, in order, on `workers` or else on every core of the host or cluster.

    Processes are forked, so `fn` need not pickle for them. With no workers, or in a process that
    may not have children, the calling thread does the work. Ray repeats a lost node's tasks.
    The workers end when the generator does.
    """
    job, count = _MapJob(fn), workers or host_cores()
    pool: Executor
    if executor == "ray":
        pool = RayExecutor(job, workers)
    elif workers == 0 or (executor == "process" and multiprocessing.current_process().daemon):
        pool = InlineExecutor(job)
    elif executor == "thread":
        pool = ThreadExecutor(job, count)
    else:
        pool = ProcessExecutor(job, count, default="fork")

    def window() -> int:
        if isinstance(pool, RayExecutor):  # It runs all that it is given at once.
            return workers or 2 * max(pool.cpus(), 1)
        return _TASKS_PER_WORKER * count

    pending: deque[PendingResult] = deque()
    try:
        for number, item in enumerate(items):
            pending.append(pool.submit(_Task(number, item)))
            while len(pending) >= window():
                yield _result(pending.popleft())
        while pending:
            yield _result(pending.popleft())
    finally:
        pool.close()


class _Task(NamedTuple):
    step: int
    item: Any
    worker: None = None


@dataclass
class _Outcome:
    value: Any = None
    error: BaseException | None = None
    spans: list[RawSpan] = field(default_factory=list)
    worker: Hashable = None


class _MapJob:
    name = "Worker"
    stateless = restartable = True

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self._fn = fn
        self._pack_errors = False

    def enter_worker(self, number: int, workers: int, *, pack_errors: bool = True) -> None:
        self._pack_errors = pack_errors
        torch.set_num_threads(1)
        # Forked workers would otherwise all draw the same numbers.
        np.random.seed()
        torch.default_generator.manual_seed(random.getrandbits(63))

    def __call__(self, task: _Task, trace: Trace | None = None) -> _Outcome:
        try:
            return _Outcome(self._fn(task.item))
        except BaseException as error:
            packed = self._pack_errors
            return self.failed(Failure.standing_for(error, "a worker") if packed else error)

    def failed(self, error: BaseException) -> _Outcome:
        return _Outcome(error=error)


def _result(pending: PendingResult) -> Any:
    while (outcome := pending.wait(_WAIT_SECONDS)) is None:
        pass
    if outcome.error is not None:
        raise outcome.error
    return outcome.value
