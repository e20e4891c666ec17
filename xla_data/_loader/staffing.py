"""Decides who loads a pass's batches, and keeps worker processes from one pass to the next."""

import multiprocessing
import os
import weakref
from dataclasses import dataclass
from typing import Any, Literal

from xla_data._cores import host_cores
from xla_data._errors import UsageError
from xla_data._executors.processes import ProcessExecutor
from xla_data._executors.protocol import Executor
from xla_data._executors.ray import RayExecutor
from xla_data._executors.threads import ThreadExecutor
from xla_data._loader.job import Job
from xla_data._loader.readers.base import Reader
from xla_data._loader.readers.iterable import IterableReader
from xla_data._loader.readers.tensors import TensorReader
from xla_data._ops.collate import collate
from xla_data._ops.dataset import Dataset, Stream

# Beyond this, the one thread that hands batches over is the limit.
_MOST_WORKERS = 16
_PREFETCH_FACTOR = 2
# A native batch is over in less time than a sleeping thread takes to wake, so queue more of them.
_NATIVE_PREFETCH_FACTOR = 8

Kind = Literal["inline", "thread", "process", "ray"]


@dataclass(frozen=True)
class Staffing:
    kind: Kind
    workers: int | None
    """None leaves the number to Ray."""
    prefetch_factor: int
    persist: Literal["never", "finished", "always"] = "never"
    """After which passes the workers stay."""
    harmless: bool = True
    """Whether reading is known to leave the global generators alone."""


def usable_cores() -> int:
    """This rank's share of the cores that the process may use."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("PJRT_LOCAL_PROCESS_COUNT") or ""
    return max(1, host_cores() // max(1, int(ranks) if ranks.isdigit() else 1))


def default_workers(dataset: Any, executor: str) -> int:
    if executor == "auto" and not isinstance(dataset, Dataset | Stream):
        return 0
    return min(usable_cores(), _MOST_WORKERS)


def staff(loader: Any, reader: Reader, executor: str, count_given: bool) -> Staffing:
    """Looks at the loader anew for each pass: a cache that has filled no longer runs Python."""
    dataset, workers = loader.dataset, loader.num_workers
    ours = isinstance(dataset, Dataset | Stream)
    has_init = loader.worker_init_fn is not None
    if ours:
        native = not dataset._runs_python and (not reader.batched or loader.collate_fn is collate)
    else:
        native = isinstance(reader, TensorReader)
    if executor == "auto":
        if not workers or (native and not ours and not has_init):
            return Staffing(
                "inline", 0, loader.prefetch_factor or _PREFETCH_FACTOR, harmless=native
            )
        may_fork = not multiprocessing.current_process().daemon
        executor = "thread" if ours and not has_init and (native or not may_fork) else "process"
    default = _NATIVE_PREFETCH_FACTOR if native else _PREFETCH_FACTOR
    factor = loader.prefetch_factor if loader._prefetch_given else default
    factor = max(1, factor or 1)
    if executor == "thread":
        if has_init:
            raise UsageError(
                "worker_init_fn sets up a worker process, and executor='thread' has none. Do that "
                "work before the loop, or pass executor='process'."
            )
        # Threads cannot each have their own copy of an iterable.
        return Staffing("thread", 1 if isinstance(reader, IterableReader) else workers or 1, factor)
    # A foreign dataset may be edited between epochs, and only new workers would see that.
    persist: Any = "always" if loader.persistent_workers else "finished" if ours else "never"
    if executor == "ray":
        free = not count_given and not isinstance(reader, IterableReader)
        return Staffing("ray", None if free else workers or 1, factor, persist)
    return Staffing("process", workers or 1, factor, persist)


def hire(staffing: Staffing, job: Job, context: Any) -> tuple[Executor, int]:
    """A running executor, and how many workers it has."""
    if staffing.kind == "ray":
        cluster = RayExecutor(job, staffing.workers)
        return cluster, cluster.workers
    workers = staffing.workers or 1
    if staffing.kind == "thread":
        return ThreadExecutor(job, workers), workers
    return ProcessExecutor(job, workers, context), workers


class Reserve:
    """Holds a loader's idle workers. They end with it, at exit, or on `dismiss`."""

    def __init__(self) -> None:
        self.base_seed: int | None = None
        """Of persistent workers, for which torch's loader draws no new one."""
        self._kept: list[tuple[object, Executor, int]] = []
        weakref.finalize(self, _dismiss, self._kept, os.getpid())

    def keep(self, terms: object, executor: Executor, workers: int) -> None:
        _dismiss(self._kept, os.getpid())
        self._kept.append((terms, executor, workers))

    def recall(self, terms: object) -> tuple[Executor, int] | None:
        """The kept workers, if they were hired on the same terms."""
        if self._kept and self._kept[0][0] == terms:
            return self._kept.pop()[1:]
        _dismiss(self._kept, os.getpid())
        return None

    def dismiss(self) -> None:
        self.base_seed = None
        _dismiss(self._kept, os.getpid())


def _dismiss(kept: list[tuple[object, Executor, int]], pid: int) -> None:
    while kept and os.getpid() == pid:
        kept.pop()[1].close()
