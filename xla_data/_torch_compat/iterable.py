"""The reader for anyone's `IterableDataset`, which keeps its place from one task to the next.

Under `global_batch_size` every rank reads all the samples and keeps its slice of each batch.
"""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, graph_settings

from xla_data import _randomness
from xla_data._errors import UsageError, XlaDataWarning
from xla_data._sources.batching import Batching
from xla_data._sources.protocol import Outcome, Reader, Task
from xla_data._sources.state import is_stateful


class Progress(NamedTuple):
    """Where one copy of the dataset stands."""

    batches: int = 0
    ended: bool = False
    dataset_state: Any = None
    iterator_state: Any = None


class Opening(NamedTuple):
    """The keys of a worker's first task in a pass."""

    progress: Progress
    seed: int | None
    """For the global generators, if the loader has a seed of its own."""
    pipe_seed: int | None


class IterableReader(Reader):
    has_position = True

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batching: Batching) -> None:
        super().__init__(dataset, collate_fn, batched=batching.size is not None)
        self._batching = batching
        self._job_place = (0, 1) if batching.sharded else _distributed_place()
        self._in_worker = False
        self._samples: Iterator[Any] | None = None
        self._rngs: dict[str, Any] | None = None
        self._used_dice = False
        self._batches = 0
        self._ended = False

    def enter_worker(self, number: int, workers: int) -> None:
        self._in_worker = True
        if isinstance(self.dataset, IterDataPipe):
            rank, world_size = self._job_place
            graph_settings.apply_sharding(
                self.dataset, workers * world_size, number * world_size + rank
            )

    @property
    def has_seeded(self) -> bool:
        return self._used_dice

    def open(self, opening: Opening) -> None:
        if opening.seed is not None and self._in_worker:
            _randomness.reseed(opening.seed)
        elif opening.seed is not None and self.may_seed:
            with _randomness.borrowed():
                _randomness.reseed(opening.seed)
                self._rngs = _randomness.save()
        with self._own_dice():
            self._open(opening)

    def read(self, task: Task, outcome: Outcome) -> None:
        if task.keys is not None:
            self.open(task.keys)
        with self._own_dice():
            self._read(outcome)

    @contextlib.contextmanager
    def _own_dice(self) -> Iterator[None]:
        """In the user's thread, swaps in global generators that only a seeded dataset advances."""
        if self._rngs is None or not self.may_seed:
            yield
            return
        with _randomness.borrowed():
            _randomness.restore(self._rngs)
            try:
                yield
            finally:
                before, self._rngs = self._rngs, _randomness.save()
                self._used_dice |= before != self._rngs

    def _open(self, opening: Opening) -> None:
        dataset, progress = self.dataset, opening.progress
        self._samples, self._batches, self._ended = None, progress.batches, progress.ended
        if opening.pipe_seed is not None:
            rngs = torch.Generator().manual_seed(opening.pipe_seed)
            graph_settings.apply_random_seed(dataset, rngs)
            if not self._in_worker:
                graph_settings.apply_sharding(dataset, self._job_place[1], self._job_place[0])
        if progress.dataset_state is not None:
            dataset.load_state_dict(progress.dataset_state)
        if progress.ended:
            return
        if progress.batches and progress.dataset_state is progress.iterator_state is None:
            self._samples = self._replayed(progress.batches)
            return
        self._samples = samples = iter(dataset)
        if progress.iterator_state is not None:
            samples.load_state_dict(progress.iterator_state)

    def _read(self, outcome: Outcome) -> None:
        batching = self._batching
        rows = self._next_rows()
        if not rows or (self._ended and batching.drop_last):
            outcome.exhausted = True
            return
        self._batches += 1
        outcome.progress = self._progress()
        if self._ended and batching.world_size > 1 and not batching.pad_last:
            raise batching.short_batch_error(len(rows))
        size = batching.size or 1
        own = rows[batching.rank * size : (batching.rank + 1) * size]
        outcome.samples = len(own)
        if batching.pad_last:
            batch = self._collate(own + rows[-1:] * (size - len(own)))
            outcome.batch = (batch, torch.arange(size) < len(own))
        else:
            outcome.batch = self._collate(own)

    def _next_rows(self) -> list[Any]:
        if self._ended or self._samples is None:
            return []
        rows = list(_take(self._samples, self._batching.global_size))
        self._ended = len(rows) < self._batching.global_size
        return rows

    def _progress(self) -> Progress:
        dataset = self.dataset
        samples: Any = self._samples
        holders: list[Any] = [dataset, None if samples is dataset else samples]
        states = [
            copy.deepcopy(holder.state_dict()) if is_stateful(holder) else None
            for holder in holders
        ]
        return Progress(self._batches, self._ended, *states)

    def _replayed(self, batches: int) -> Iterator[Any]:
        """The samples after those of the first batches, which have to be read to be skipped."""
        before = _randomness.save()
        samples = iter(self.dataset)
        wanted = batches * self._batching.global_size
        found = sum(1 for _ in _take(samples, wanted))
        name = type(self.dataset).__name__
        if found < wanted:
            raise UsageError(
                f"The state stands after {wanted} samples of {name}, which now has only {found}. "
                "Restore the data, or leave the state out."
            )
        if not self._in_worker and self._rngs is None and _randomness.used_since(before):
            warnings.warn(
                f"{name} uses the global random generators, so resuming may repeat some samples "
                "and miss others. Pass seed, or give it state_dict() and load_state_dict().",
                XlaDataWarning,
                stacklevel=2,
            )
        return samples


def _take(samples: Iterator[Any], count: int) -> Iterator[Any]:
    """Unlike `islice`, it does not call `__iter__`, which may rewind a dataset."""
    return map(next, itertools.repeat(samples, count))


def _distributed_place() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1
