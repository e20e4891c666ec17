"""Decides what runs an epoch's tasks, and keeps those workers for the next epoch."""

import multiprocessing
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from xla_data._cores import host_cores
from xla_data._errors import UsageError
from xla_data._executors.processes import ProcessExecutor
from xla_data._executors.protocol import Executor, PendingResult
from xla_data._executors.ray import RayExecutor
from xla_data._executors.threads import ThreadExecutor
from xla_data._loader.batch_worker import BatchWorker
from xla_data._loader.tuner import Tuner
from xla_data._sources.protocol import Reader, Task
from xla_data._torch_compat.worker_state import WorkerStates

_PREFETCH_FACTOR = 2
# A native batch is over in less time than a sleeping thread takes to wake, so queue more of them.
# More than a few leave the processor's cache before they are used, unless they are read together.
_NATIVE_PREFETCH_FACTOR, _GROUPED_PREFETCH_FACTOR = 4, 8

Kind = Literal["inline", "thread", "process", "ray"]
TaskName = tuple[int, int, int]
"""A task's seed, epoch and step."""


@dataclass(frozen=True)
class WorkerSettings:
    kind: Kind
    count: int | None
    """None leaves the number to Ray."""
    prefetch_factor: int
    context: Any = None
    tunes_count: bool = False
    """Whether `count` is only the most, and the loader finds how many threads it needs."""
    tunes_factor: bool = False

    @property
    def copies(self) -> int:
        """How many copies of the dataset are read."""
        return 1 if self.kind == "thread" else self.count or 1


@dataclass
class Workers:
    executor: Executor
    count: int
    read_ahead: dict[TaskName, PendingResult] = field(default_factory=dict)
    """Tasks of the next epoch that they have been given."""

    def submit(self, tasks: Sequence[Task]) -> Sequence[PendingResult]:
        if len(tasks) > 1 and isinstance(self.executor, ThreadExecutor):
            return self.executor.submit_together(tasks)
        return [self.executor.submit(task) for task in tasks]

    def resize(self, count: int) -> None:
        if isinstance(self.executor, ThreadExecutor):
            self.executor.resize(count)
            self.count = count


def usable_cores() -> int:
    """This rank's share of the cores that the process may use."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("PJRT_LOCAL_PROCESS_COUNT") or ""
    return max(1, host_cores() // max(1, int(ranks) if ranks.isdigit() else 1))


def default_workers(ours: bool, executor: str) -> int:
    return 0 if executor == "auto" and not ours else usable_cores()


def choose_workers(loader: Any, reader: Reader, *, stateful: bool) -> WorkerSettings:
    """Looks at the loader anew for each epoch: a cache that has filled no longer runs Python.

    `stateful` says that the dataset has a `state_dict`.
    """
    executor, workers = loader._given["executor"], loader.num_workers
    ours, native = loader._ours is not None, reader.native
    has_init = loader.worker_init_fn is not None
    if executor == "auto":
        if not workers or (native and not ours and not has_init):
            return WorkerSettings("inline", 0, loader.prefetch_factor or _PREFETCH_FACTOR)
        may_fork = not multiprocessing.current_process().daemon
        executor = "thread" if ours and not has_init and (native or not may_fork) else "process"
    factor = _NATIVE_PREFETCH_FACTOR if native else _PREFETCH_FACTOR
    if reader.reads_many or (native and reader.has_position):
        factor = _GROUPED_PREFETCH_FACTOR
    if factor_given := loader.prefetch_factor != loader._default_prefetch:
        factor = max(1, loader.prefetch_factor or 1)
    in_order = reader.has_position or stateful
    free = loader._given["num_workers"] is None and workers == usable_cores() and not in_order
    if executor == "thread":
        if has_init:
            raise UsageError(
                "worker_init_fn sets up a worker process, and executor='thread' has none. Do that "
                "work before the loop, or pass executor='process'."
            )
        # Threads share one copy of the dataset.
        count = 1 if in_order else workers or 1
        tunes = free and not loader._position.source.endless  # A stream paces its own workers.
        return WorkerSettings("thread", count, factor, None, tunes, tunes and not factor_given)
    if executor == "ray" and free:
        return WorkerSettings("ray", None, factor)
    return WorkerSettings(executor, workers or 1, factor, loader.multiprocessing_context)


def start_workers(settings: WorkerSettings, job: BatchWorker) -> Workers:
    if settings.kind == "ray":
        cluster = RayExecutor(job, settings.count)
        return Workers(cluster, cluster.workers)
    count = settings.count or 1
    if settings.kind == "thread":
        return Workers(ThreadExecutor(job, 0), count)  # `resize` starts the threads.
    return Workers(ProcessExecutor(job, count, settings.context), count)


class IdleWorkers:
    """Holds a loader's workers between epochs. They end with it, at exit, or on `close`."""

    def __init__(self) -> None:
        self.base_seed: int | None = None
        """Of persistent workers, for which torch's loader draws no new one."""
        self.states: WorkerStates = {}
        """What each worker remembered after the last batch of its that was delivered."""
        self._kept: list[tuple[object, Workers]] = []
        self._tuners: dict[tuple[WorkerSettings, int], Tuner] = {}
        weakref.finalize(self, _close, self._kept, os.getpid())

    def tuner(self, settings: WorkerSettings, count: int) -> Tuner:
        """For `count` workers. Where it may change their number, it keeps what it has learnt."""
        most = settings.count or 1 if settings.tunes_count else count
        fresh = Tuner(
            most,
            settings.prefetch_factor,
            tunes_workers=settings.tunes_count,
            tunes_factor=settings.tunes_factor,
        )
        return self._tuners.setdefault((settings, most), fresh) if settings.tunes_count else fresh

    def keep(self, reuse_key: object, workers: Workers) -> None:
        self.close()
        self._kept.append((reuse_key, workers))

    def take(self, reuse_key: object) -> Workers | None:
        """They hold a copy of the dataset, so reuse them only if it and their settings stand."""
        if self._kept and self._kept[0][0] == reuse_key:
            return self._kept.pop()[1]
        self.close()
        return None

    def close(self) -> None:
        _close(self._kept, os.getpid())


def _close(kept: list[tuple[object, Workers]], pid: int) -> None:
    while kept and os.getpid() == pid:
        kept.pop()[1].executor.close()
