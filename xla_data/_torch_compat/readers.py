"""Readers for anyone's map-style dataset."""

import warnings
from typing import Any

import numpy as np
from torch.utils.data import Subset, default_collate

from xla_data import _randomness
from xla_data._errors import XlaDataWarning
from xla_data._ops.dataset import Dataset
from xla_data._ops.foreign import reads_as
from xla_data._ops.rng import RngKey, rng_scope
from xla_data._order.permutation import derive_seed
from xla_data._sources.planned import DatasetReader
from xla_data._sources.protocol import Collate, Outcome, Reader, Task, ValidIndices
from xla_data._torch_compat.tensors import TensorGather


def reader_for(
    dataset: Any, batched: bool, rank: int, collate_fn: Collate, *, seeded: bool
) -> Reader:
    if isinstance(dataset, Dataset):
        return DatasetReader(dataset, collate_fn, batched, rank)
    if batched and collate_fn is default_collate and TensorGather.suits(dataset):
        return TensorReader(dataset, collate_fn)
    return (SeededReader if seeded else ForeignReader)(dataset, collate_fn, batched)


class ForeignReader(Reader):
    """For anyone's map-style dataset, read as torch's loader reads it."""

    def read(self, task: Task, outcome: Outcome) -> None:
        keys = task.keys.tolist() if type(task.keys) is ValidIndices else task.keys
        outcome.samples = len(keys) if hasattr(keys, "__len__") else 0
        outcome.batch = self._load(task, keys)

    def _load(self, task: Task, keys: Any) -> Any:
        return self._collate(self._fetch(task, keys))

    def _fetch(self, task: Task, keys: Any) -> Any:
        dataset = self.dataset
        # It may wrap a dataset of ours, whose random transforms need the seed and the epoch.
        with rng_scope(RngKey(task.seed, task.epoch)):
            if self.batched and getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(keys)
            return [dataset[key] for key in keys]


class TensorReader(ForeignReader):
    """For torch's `TensorDataset`, which it indexes a batch at a time."""

    stateless = native = True

    def __init__(self, dataset: Any, collate_fn: Collate) -> None:
        super().__init__(dataset, collate_fn, batched=True)
        self._gather = TensorGather(dataset)

    def read(self, task: Task, outcome: Outcome) -> None:
        if (batch := self._gather(task.keys)) is None:
            return super().read(task, outcome)
        outcome.samples, outcome.batch = len(task.keys), batch


class SeededReader(ForeignReader):
    """Also seeds the global generators for each sample, so that no worker count changes a batch.

    Seeding all three costs more than many datasets do, so it seeds only those that its first
    sample used. When another turns out to be used, it adds that and reads the batch again.
    """

    stateless = True

    def __init__(self, dataset: Any, collate_fn: Collate, batched: bool) -> None:
        super().__init__(dataset, collate_fn, batched)
        self._used: set[str] = set()
        self._probed = False
        while reads_as(dataset, Subset):
            dataset = dataset.dataset
        self._whole_batches = batched and bool(getattr(dataset, "__getitems__", None))

    @property
    def has_seeded(self) -> bool:
        return bool(self._used)

    def _load(self, task: Task, keys: Any) -> Any:
        if not self.may_seed:
            return super()._load(task, keys) if self._probed else self._load_watched(task, keys)
        while True:
            with _randomness.borrowed() as used:
                batch = self._collate(self._samples(task, keys))
            if used <= self._used:
                return batch
            self._used |= used

    def _load_watched(self, task: Task, keys: Any) -> Any:
        """A pass's first batch on a thread, which shares the generators and cannot seed them."""
        self._probed, before = True, _randomness.save()
        batch = super()._load(task, keys)
        if used := _randomness.used_since(before):
            warnings.warn(
                f"{type(self.dataset).__name__} draws from the global random generator of "
                f"{' and '.join(used)}, which the loader cannot seed on threads, so its random "
                "numbers will not repeat after a resume. Pass executor='process'.",
                XlaDataWarning,
                stacklevel=1,
            )
        return batch

    def _samples(self, task: Task, keys: Any) -> Any:
        if self._probed and not self._used:
            return self._fetch(task, keys)
        if self._whole_batches:
            return self._fetch_seeded(task, keys, 0)
        return [self._fetch_seeded(task, [key], row)[0] for row, key in enumerate(keys)]

    def _fetch_seeded(self, task: Task, keys: Any, row: int) -> Any:
        # Not the row where we can help it: that depends on the world size.
        name = int(keys[0]) if len(keys) and isinstance(keys[0], int | np.integer) else row
        seed = derive_seed(task.seed, task.epoch, task.step, name)
        if self._probed:
            _randomness.reseed(seed, self._used)
            return self._fetch(task, keys)
        before = _randomness.save()
        _randomness.reseed(seed)
        seeded = _randomness.save()
        samples = self._fetch(task, keys)
        self._probed, self._used = True, set(_randomness.used_since(seeded))
        _randomness.restore({name: before[name] for name in before.keys() - self._used})
        return samples
