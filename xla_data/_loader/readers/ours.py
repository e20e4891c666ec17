"""Readers for our own datasets and streams, which answer for a whole batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xla_data import _randomness
from xla_data._loader.readers.base import Planned, Reader
from xla_data._loader.task import Outcome, Task
from xla_data._ops.collate import collate
from xla_data._ops.dataset import RngKey, checked_indices
from xla_data._order.permutation import derive_seed


class _OurReader(Reader):
    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], batched: bool, rank: int
    ) -> None:
        super().__init__(dataset, collate_fn, batched)
        self._whole_batches = batched and collate_fn is collate
        self._rank = rank
        self._in_worker = False

    def enter_worker(self, number: int, workers: int) -> None:
        self._in_worker = True

    def _seed(self, task: Task) -> None:
        # For transforms that ignore their `rng`, as torchvision's do.
        if self._in_worker:
            _randomness.reseed(derive_seed(task.seed, task.epoch, task.step, self._rank))


class DatasetReader(_OurReader):
    """For a `Dataset` of ours."""

    def read(self, task: Task, outcome: Outcome) -> None:
        self._seed(task)
        indices = task.keys
        if type(indices) is not Planned:
            indices = checked_indices(indices, len(self.dataset))
        indices, rng_key = np.asarray(indices), RngKey(task.seed, task.epoch)
        outcome.samples = len(indices)
        if self._whole_batches:
            outcome.batch = self.dataset._batch(indices, rng_key)
        else:
            outcome.batch = self._collate(self.dataset._samples(indices, rng_key))


class GroupReader(_OurReader):
    """For a `Stream` of ours."""

    def __init__(self, collate_fn: Callable[[Any], Any], batched: bool, rank: int) -> None:
        super().__init__(None, collate_fn, batched, rank)

    def read(self, task: Task, outcome: Outcome) -> None:
        self._seed(task)
        group = task.keys
        outcome.samples = group.size
        outcome.batch = group.batch() if self._whole_batches else self._collate(group.samples())
