"""Measures a `torch.utils.data.DataLoader`, through a copy whose workers time their stages."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from xla_data._bench.batches import nbytes, rows
from xla_data._bench.loaders.base import Adapter, Batches, Work
from xla_data._bench.loaders.traits import traits
from xla_data._timing import Trace, stage


class _Current(threading.local):
    """The trace of the batch being made. The dataset adds to it, and collating ends it."""

    def __init__(self) -> None:
        self.trace = Trace()


_current = _Current()


class _Proxy:
    """A `worker_init_fn` reads and sets attributes of the dataset, so both pass through."""

    _timed: Any

    def __init__(self, dataset: Any) -> None:
        vars(self)["_timed"] = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "_timed" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._timed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._timed, name, value)

    def __len__(self) -> int:
        return len(self._timed)


class _TimedMap(_Proxy):
    def __getitem__(self, index: Any) -> Any:
        with _current.trace, stage("read"):
            return self._timed[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        with _current.trace, stage("read"):
            if fetch := getattr(self._timed, "__getitems__", None):
                return fetch(indices)
            return [self._timed[index] for index in indices]


class _TimedIterable(_Proxy, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        samples, end = iter(self._timed), object()
        while True:
            with _current.trace, stage("read"):
                sample = next(samples, end)
            if sample is end:
                return
            yield sample


@dataclass
class _TimedBatch:
    batch: Any
    work: Work

    def pin_memory(self) -> "_TimedBatch":
        return _TimedBatch(pin_memory(self.batch), self.work)


@dataclass
class _TimedCollate:
    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> _TimedBatch:
        trace, _current.trace = _current.trace, Trace()
        count = len(samples) if self.batched and isinstance(samples, list) else None
        with trace, stage("collate"):
            batch = self.collate(samples)
        work = Work(trace.spans, count or rows(batch), nbytes(batch), os.getpid(), trace.counts)
        return _TimedBatch(batch, work)


class TorchAdapter(Adapter):
    name = "torch.utils.data.DataLoader"

    def __init__(self, loader: DataLoader[Any], **changes: Any) -> None:
        self._original = loader
        proxy = _TimedIterable if isinstance(loader.dataset, IterableDataset) else _TimedMap
        self._loader = copy.copy(loader)
        # A DataLoader forbids assigning its dataset.
        vars(self._loader).update(
            changes,
            dataset=proxy(loader.dataset),
            collate_fn=_TimedCollate(loader.collate_fn, loader.batch_sampler is not None),
            _iterator=None,
        )

    def epoch(self) -> Batches:
        _current.trace = Trace()
        for timed in self._loader:
            yield timed.batch, timed.work

    def settings(self) -> dict[str, Any]:
        workers = self._loader.num_workers
        return {
            "executor": "process" if workers else "inline",
            "workers": workers,
            "prefetch": workers * (self._loader.prefetch_factor or 0),
            **traits(self._original),
        }

    def variant(self, **arguments: Any) -> Adapter:
        if arguments.get("num_workers", self._loader.num_workers):
            arguments.setdefault("prefetch_factor", self._loader.prefetch_factor or 2)
        else:
            arguments.update(prefetch_factor=None, persistent_workers=False, timeout=0)
        return TorchAdapter(self._original, **arguments)

    def host_side(self) -> tuple[Adapter, Any]:
        return self.variant(num_workers=0), None

    def close(self) -> None:
        self._loader._iterator = None  # persistent workers stop when their iterator goes
