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
from xla_data._loader.arguments import Batching
from xla_data._loader.jsonable import from_json, to_json
from xla_data._loader.readers.base import Reader
from xla_data._loader.readers.iterable import IterableReader, Opening, Progress
from xla_data._loader.sources.base import Crew, Schedule, Source, Start, known_length
from xla_data._loader.task import Outcome, Task
from xla_data._order.permutation import derive_seed


class IteratedSource(Source):
    def __init__(
        self,
        dataset: Any,
        batching: Batching,
        generator: torch.Generator | None,
        seeded: bool,
        copies: int,
    ) -> None:
        self._dataset = dataset
        self._batching = batching
        self._generator = generator
        self._seeded = seeded
        self._copies = copies

    def reader(self, collate_fn: Callable[[Any], Any]) -> Reader:
        return IterableReader(self._dataset, collate_fn, self._batching)

    def open(self, start: Start, crew: Crew) -> Schedule:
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
            fresh = crew.seed is None
            seeds = _randomness.draw_seed(self._generator) if fresh else crew.seed, pipe_seed
            if is_pipe and fresh and crew.num_workers:
                self._shared_seed()  # torch draws a second one here, and does not use it.
        progress = [Progress(*entry) for entry in saved.get("workers", [()] * crew.copies)]
        return _IteratedSchedule(start, *seeds, progress, saved.get("turn", 0), self._seeded)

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


class _IteratedSchedule(Schedule):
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
        self._turn = turn
        self._openings = {
            worker: Opening(place, derive_seed(base_seed, worker) if seeded else None, pipe_seed)
            for worker, place in enumerate(copy.deepcopy(progress))
        }
        self._active = deque(range(len(progress)))
        self._active.rotate(-turn)
        self._serial = itertools.count()

    def begin(self, reader: Reader | None) -> None:
        # Like torch's, a loader without workers calls the dataset's __iter__ within its own.
        if isinstance(reader, IterableReader):
            reader.open(self._openings.pop(0))

    def take(self, seconds: float) -> Task:
        if not self._active:
            raise StopIteration
        worker = self._active[0]
        self._active.rotate(-1)
        start, opening = self.start, self._openings.pop(worker, None)
        return Task(start.seed, start.epoch, next(self._serial), opening, worker=worker)

    def finished_with(self, task: Task, outcome: Outcome) -> None:
        if outcome.exhausted and task.worker in self._active:
            self._active.remove(task.worker or 0)

    def handed(self, task: Task, outcome: Outcome) -> None:
        worker = task.worker or 0
        self.step += 1
        self._progress[worker] = outcome.progress
        self._turn = (worker + 1) % len(self._progress)

    def cursor(self) -> dict[str, Any]:
        return {
            "base_seed": self.base_seed,
            "pipe_seed": self._pipe_seed,
            "turn": self._turn,
            "workers": [to_json(list(place)) for place in self._progress],
        }
