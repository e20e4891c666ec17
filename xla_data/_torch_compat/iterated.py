"""Tasks for anyone's `IterableDataset`: workers take turns, each with its own copy of it."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from xla_data import _randomness
from xla_data._ops.rng import RngKey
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
from xla_data._sources.state import State
from xla_data._torch_compat import hugging_face
from xla_data._torch_compat.iterable import IterableReader, Opening, Progress, has_own_state
from xla_data._torch_compat.rank_agreement import RankAgreement


class IteratedSource(Source):
    """Its cursor has each copy's `Progress`, and the state of the original when the epoch began."""

    def __init__(
        self,
        dataset: Any,
        batching: Batching,
        generator: torch.Generator | None,
        *,
        seeded: bool,
        copies: int,
        persistent: bool,
    ) -> None:
        super().__init__(dataset, batching)
        self._generator = generator
        self._seeded = seeded
        self._copies = copies
        self._persistent = persistent
        self._epoch_numbers = hugging_face.EpochNumbers(dataset)
        self._agreement = RankAgreement(dataset, batching)
        self._carried = [Progress()] * copies
        """What each worker has at the start of its next epoch, if it persists."""
        self._resumed_midway = False

    def reader(self, collate_fn: Callable[[Any], Any]) -> Reader:
        return IterableReader(self._dataset, collate_fn, self._batching)

    def open(self, start: Start, workers: WorkerLayout) -> Epoch:
        self._agreement.begin_pass()
        saved = from_json(start.cursor or {})
        resumed = "base_seed" in saved
        if resumed:
            base_seed, pipe_seed = saved["base_seed"], saved["pipe_seed"]
            self._epoch_numbers.restore(saved.get("epochs", []), start.epoch)
        else:
            base_seed, pipe_seed = self._new_seeds(start, workers)
            if self._seeded:
                self._epoch_numbers.follow(start.epoch)
        restored = bool(saved) or self._resumed_midway
        self._resumed_midway = resumed
        key = RngKey(start.seed if self._seeded else base_seed, start.epoch)
        openings = {
            worker: Opening(
                Progress(*entry),
                key,
                derive_seed(base_seed, worker) if self._seeded else None,
                pipe_seed,
                restored,
            )
            for worker, entry in enumerate(saved.get("workers", [()] * workers.copies))
        }
        first = {
            **(start.cursor or self.idle_cursor()),
            "base_seed": base_seed,
            "pipe_seed": pipe_seed,
            "epochs": self._epoch_numbers.get(),
        }
        epoch = _IteratedEpoch(start, first, openings, self._carried, self._agreement)
        # Like torch's, a loader without workers calls the dataset's __iter__ within its own.
        if isinstance(workers.inline_reader, IterableReader):
            workers.inline_reader.open(openings.pop(0))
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

    def idle_cursor(self) -> dict[str, Any]:
        dataset, cursor = self._dataset, {}
        # A Hugging Face stream carries nothing over from one epoch to the next.
        if has_own_state(dataset) and not hugging_face.is_stream(dataset):
            # One that has not been iterated over may have no state to give yet.
            with contextlib.suppress(Exception):
                cursor["dataset"] = to_json(dataset.state_dict())
        if self._persistent and any(map(any, self._carried)):
            cursor["workers"] = [to_json(list(place)) for place in self._carried]
        return cursor

    def restore(self, state: State) -> None:
        if "dataset" in state.cursor and has_own_state(self._dataset):
            self._dataset.load_state_dict(from_json(state.cursor["dataset"]))
            hugging_face.forget_loaded_state(self._dataset)

    def _new_seeds(self, start: Start, workers: WorkerLayout) -> tuple[int, int | None]:
        """For the workers, and for a datapipe's shuffle."""
        is_pipe = isinstance(self._dataset, IterDataPipe)
        if self._seeded:
            # The same on every rank, since all of them must see the same samples.
            seed = derive_seed(start.seed, start.epoch) >> 1
            return seed, seed if is_pipe else None
        pipe_seed = self._shared_seed() if is_pipe else None
        if workers.seed is not None:
            return workers.seed, pipe_seed
        seed = _randomness.draw_seed(self._generator)
        if is_pipe and workers.num_workers:
            self._shared_seed()  # torch draws a second one here, and does not use it.
        return seed, pipe_seed

    def _shared_seed(self) -> int:
        seed = torch.tensor(_randomness.draw_seed(self._generator))
        if dist.is_available() and dist.is_initialized():
            dist.broadcast(seed, src=0, group=dist.new_group(backend="gloo"))
        return int(seed)


class _IteratedEpoch(Epoch):
    def __init__(
        self,
        start: Start,
        first: dict[str, Any],
        openings: dict[int, Opening],
        carried: list[Progress],
        agreement: RankAgreement,
    ) -> None:
        super().__init__(start, first["base_seed"])
        self._first = {"turn": 0, "workers": [[] for _ in openings], **first}
        self._openings, self._carried, self._agreement = openings, carried, agreement
        self._progress = [Progress(*entry) for entry in from_json(self._first["workers"])]
        self._step = start.step
        self._active = deque(range(len(openings)))
        self._active.rotate(-self._first["turn"])
        self._serial = itertools.count()

    def next_task(self, seconds: float) -> Task:
        if not self._active:
            raise StopIteration
        worker = self._active[0]
        self._active.rotate(-1)
        start, opening = self.start, self._openings.pop(worker, None)
        return Task(start.seed, start.epoch, next(self._serial), opening, worker=worker)

    def collect(self, task: Task, outcome: Outcome) -> None:
        worker, progress = task.worker or 0, outcome.progress
        if outcome.error is not None:
            return
        self._agreement.compare(self.start.epoch, worker, progress.batches, progress.checksums)
        if not outcome.exhausted:
            outcome.step = self._step = self._step + 1
            self._progress[worker] = progress
            outcome.progress = tuple(self._progress), (worker + 1) % len(self._progress)
        elif worker in self._active:
            self._active.remove(worker)
            state, generators = progress.dataset_state, progress.generators
            self._carried[worker] = Progress(dataset_state=state, generators=generators)

    def cursor(self, progress: Any) -> dict[str, Any]:
        if progress is None:
            return self._first
        places, turn = progress
        return {**self._first, "turn": turn, "workers": [to_json(list(place)) for place in places]}
