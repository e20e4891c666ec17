"""Fills the gaps of a cache in parallel. All progress is in the store, so a rerun resumes."""

import contextlib
import itertools
import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_data._arguments import EXECUTORS, one_of, whole_number
from xla_data._cache.codec.encode import deflate
from xla_data._cache.source import Source
from xla_data._cache.store import Store
from xla_data._errors import NotFoundError, StorageError, WorkerError
from xla_data._executors.parallel_map import parallel_map
from xla_data._order.order import Indices
from xla_data._progress import progress
from xla_data._storage.locks import LockedFile

_TASK_SECONDS = 0.1
"""Long enough to hide a task's overhead, and about what a kill can lose for each worker."""
_TASK_BYTES = 16 << 20
_WORTH_PROCESSES = 1.0
"""Seconds of remaining work below which "auto" starts none."""


@dataclass(frozen=True)
class _Filler:
    folder: str
    store: Store
    source: Source
    compress: bool

    def compute(self, indices: Indices) -> tuple[Indices, list[bytes]]:
        payloads = self.source.payloads(indices)
        return indices, list(map(deflate, payloads)) if self.compress else payloads

    def save(self, indices: Indices, payloads: list[bytes]) -> int:
        with self._writing():
            self.store.append(indices, payloads)
        return len(indices)

    def flush(self) -> None:
        with self._writing():
            self.store.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, StorageError) as error:
            raise StorageError(
                f"Cannot fill the cache {self.folder}: {str(error).rstrip('.')}. What it holds "
                "is kept, so call warmup() again once it can be written."
            ) from error

    def fill(self, indices: Indices) -> int:
        missing = indices[self.store.missing(indices, look=True)]  # Others may be filling too.
        if len(missing):
            self.save(*self.compute(missing))
        return len(indices)

    def fill_shard(self, tasks: list[Indices]) -> int:
        done = sum(map(self.fill, tasks))
        self.flush()
        return done


def run(
    folder: str,
    store: Store,
    source: Source | None,
    compress: bool,
    executor: str,
    workers: int | None,
) -> None:
    one_of("executor", executor, EXECUTORS)
    if workers is not None:
        workers = whole_number("num_workers", workers, 0)
    with _alone_in(store):
        stored = store.stored()
        if source is None and stored.all():
            return
        if source is None:
            raise NotFoundError(
                f"{folder} lacks {(~stored).sum()} samples, and has no source to compute them "
                "from. Pass the source dataset in place of None."
            )
        filler = _Filler(folder, store, source, compress)
        with progress("Filling the cache", len(stored)) as advance:
            advance(int(stored.sum()))
            unflushed = 0
            for done in _fill(filler, np.flatnonzero(~stored), executor, workers):
                advance(done)
                if store.shard_samples and (unflushed := unflushed + done) >= store.shard_samples:
                    filler.flush()  # While the workers go on.
                    unflushed = 0
        filler.flush()
        if not store.stored().all():
            raise StorageError(
                f"{folder} is still not full, so part of it was deleted while it was being "
                "filled. Call warmup() again."
            )


@contextlib.contextmanager
def _alone_in(store: Store) -> Iterator[None]:
    """When every rank calls `warmup`, one does the work on all the cores and the others wait."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Without the lock, work is at worst done twice.
            if folder := store.lock_folder():
                stack.enter_context(LockedFile(os.path.realpath(folder), os.O_RDONLY)).lock()
        yield


def _fill(filler: _Filler, gaps: Indices, executor: str, workers: int | None) -> Iterator[int]:
    """Yields the number of samples that each finished task stored."""
    # A few samples are made here first, to learn how many make a task.
    size, seconds_each = 1, 0.0
    for _ in range(2):
        first, gaps = gaps[:size], gaps[size:]
        if not len(first):
            return
        start = time.perf_counter()
        _, payloads = filler.compute(first)
        seconds_each = (time.perf_counter() - start) / len(first)
        yield filler.save(first, payloads)
        fitting = min(_TASK_SECONDS / seconds_each, _TASK_BYTES / max(map(len, payloads)))
        size = max(1, min(int(fitting), 8 if size == 1 else 4096, len(gaps) // 32))
    shards = [_cut(shard, size) for shard in _by_shard(gaps, filler.store.shard_samples)]
    tasks = itertools.chain.from_iterable(shards)
    if executor == "auto":
        slow = filler.source.dataset._runs_python and seconds_each * len(gaps) > _WORTH_PROCESSES
        if filler.source.dataset._runs_python and not (slow or workers):
            workers = 0
        executor = "process" if filler.source.dataset._runs_python else "thread"
    if executor == "process" and filler.folder.startswith("memory://"):
        executor = "thread"  # What a fork wrote there would end with it.
    if executor == "ray" and filler.store.shard_samples:
        yield from parallel_map(filler.fill_shard, shards, "ray", workers)
    elif executor == "ray":
        # The nodes may not see this folder, so the samples come back here.
        for indices, payloads in parallel_map(filler.compute, tasks, "ray", workers):
            yield filler.save(indices, payloads)
    else:
        try:
            kind: Any = executor
            yield from parallel_map(filler.fill, tasks, kind, workers)
        except WorkerError as error:
            raise WorkerError(
                f"A worker died while filling {filler.folder}. What was stored is kept, so call "
                f"warmup() again. {error}"
            ) from error


def _cut(indices: Indices, size: int) -> list[Indices]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _by_shard(gaps: Indices, shard_samples: int | None) -> list[Indices]:
    """Hosts that fill one bucket start at different places, and skip what the others did."""
    if shard_samples is None or not len(gaps):
        return [gaps]
    shards = np.split(gaps, np.flatnonzero(np.diff(gaps // shard_samples)) + 1)
    # Neighbours stay together, since they tend to come from one file of the source.
    runs = [shards[start : start + 8] for start in range(0, len(shards), 8)]
    random.SystemRandom().shuffle(runs)
    return list(itertools.chain.from_iterable(runs))
