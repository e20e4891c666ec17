"""Tasks for anyone's `IterableDataset`: workers take turns, each with its own copy of it."""

import copy
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from xla_data import _randomness
from xla_data._order.permutation import derive_seed
from xla_data._sources.batching import Batching
from xla_data._sources.jsonable import from_json, to_json
from xla_data._sources.protocol import (
    Epoch,
    Outcome,
    Reader,
    Source,
    Start,
    Task,
    WorkerLayout,
    known_length,
)
from xla_data._torch_compat.iterable import IterableReader, Opening, Progress


class IteratedSource(Source):
    def __init__(
        self,
        dataset: Any,
        batching: Batching,
        generator: torch.Generator | None,
        seeded: bool,
        copies: int,
    ) -> None:
        super().__init__(dataset, batching)
        self._generator = generator
        self._seeded = seeded
        self._copies = copies

    def reader(self, collate_fn: Callable[[Any], Any]) -> Reader:
        return IterableReader(self._dataset, collate_fn, self._batching)

    def open(self, start: Start, workers: WorkerLayout) -> Epoch:
        saved = from_json(start.cursor or {})
        is_pipe = isinstance(self._dataset, IterDataPipe)
        if saved:
            seeds = saved["base_seed"], saved["pipe_seed"]
        elif self._seeded:
            # The same on every rank, since all of them must see the same samples.
            seed = derive_seed(start.seed, start.epoch) >> 1
            seeds = seed, seed if is_pipe else None
        else:
            pipe_seed = self._shared_seed() if is_pipe else None
            fresh = workers.seed is None
            seeds = _randomness.draw_seed(self._generator) if fresh else workers.seed, pipe_seed
            if is_pipe and fresh and workers.num_workers:
                self._shared_seed()  # torch draws a second one here, and does not use it.
        progress = [Progress(*entry) for entry in saved.get("workers", [()] * workers.copies)]
        epoch = _IteratedEpoch(start, *seeds, progress, saved.get("turn", 0), self._seeded)
        # Like torch's, a loader without workers calls the dataset's __iter__ within its own.
        if isinstance(workers.inline_reader, IterableReader):
            workers.inline_reader.open(epoch.openings.pop(0))
        return epoch

    def steps(self) -> int:
        return self._batching.steps(len(self._dataset))

    def settings(self) -> dict[str, Any]:
        return {
            "kind": "iterable",
            "dataset": {"length": known_length(self._dataset)},
            "num_workers": self._copies,
            **self._batching.settings(),
        }

    def _shared_seed(self) -> int:
        seed = torch.tensor(_randomness.draw_seed(self._generator))
        if dist.is_available() and dist.is_initialized():
            dist.broadcast(seed, src=0, group=dist.new_group(backend="gloo"))
        return int(seed)


class _IteratedEpoch(Epoch):
    def __init__(
        self,
        start: Start,
        base_seed: int,
        pipe_seed: int | None,
        progress: list[Progress],
        turn: int,
        seeded: bool,
    ) -> None:
        super().__init__(start, base_seed)
        self._pipe_seed = pipe_seed
        self._progress = progress
        self._first = tuple(progress), turn
        self._step = start.step
        self.openings = {
            worker: Opening(place, derive_seed(base_seed, worker) if seeded else None, pipe_seed)
            for worker, place in enumerate(copy.deepcopy(progress))
        }
        self._active = deque(range(len(progress)))
        self._active.rotate(-turn)
        self._serial = itertools.count()

    def next_task(self, seconds: float) -> Task:
        if not self._active:
            raise StopIteration
        worker = self._active[0]
        self._active.rotate(-1)
        start, opening = self.start, self.openings.pop(worker, None)
        return Task(start.seed, start.epoch, next(self._serial), opening, worker=worker)

    def collect(self, task: Task, outcome: Outcome) -> None:
        worker = task.worker or 0
        if outcome.exhausted:
            if worker in self._active:
                self._active.remove(worker)
        elif outcome.error is None:
            outcome.step = self._step = self._step + 1
            self._progress[worker] = outcome.progress
            outcome.progress = tuple(self._progress), (worker + 1) % len(self._progress)

    def cursor(self, progress: Any) -> dict[str, Any]:
        places, turn = progress or self._first
        return {
            "base_seed": self.base_seed,
            "pipe_seed": self._pipe_seed,
            "turn": turn,
            "workers": [to_json(list(place)) for place in places],
        }
