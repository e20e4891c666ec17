"""Samples without an index: what a stream promises to the loader, and `map` over one."""

import functools
import operator
import pickle
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch.utils.data

from xla_data._ops.error_context import describe
from xla_data._ops.rng import RngKey, SharedEpoch, current_rng_key, fresh_rng_key
from xla_data._ops.transform import Rows, Transform
from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed


@dataclass(frozen=True)
class StreamRequest:
    """One rank's pass over a stream."""

    rng_key: RngKey
    batch_size: int
    """Of this rank."""
    shuffle: bool = False
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    pad_last: bool = False
    state: dict[str, Any] | None = None
    """The `state` of the last group that was handed over, to continue after it."""


class Group(Protocol):
    """The records of one batch, fetched but not yet parsed. It pickles, for any executor."""

    @property
    def size(self) -> int:
        """Real rows. Under `pad_last`, repeats follow them up to the batch size."""

    @property
    def keys(self) -> Indices:
        """For each row, a number that names its record as an index would."""

    @property
    def state(self) -> dict[str, Any]:
        """The stream's JSON-safe position after this group."""

    def samples(self) -> list[Any]: ...

    def batch(self) -> Any: ...

    def _origin(self, row: int) -> str | None:
        """As `Dataset._origin`."""


Groups = Generator[Group, None, None]


_passes_in_epoch: ContextVar[Counter[int] | None] = ContextVar("stream_passes", default=None)


@contextmanager
def counting_passes(passes: Counter[int]) -> Iterator[None]:
    """Lets a stream that a wrapper repeats within one epoch tell its passes apart."""
    token = _passes_in_epoch.set(passes)
    try:
        yield
    finally:
        _passes_in_epoch.reset(token)


class Stream(torch.utils.data.IterableDataset[Any], ABC):
    """Samples without an index. The loader draws groups in order and parses them in parallel."""

    _is_random = False
    """Whether a sample depends on the `RngKey`."""
    _shuffle = False
    """Whether it shuffles without a loader's asking."""
    _seed: int | None = None
    _steps: int | None = None
    """Batches in an epoch, if that is known."""

    __epoch: SharedEpoch | None = None
    __passes = 0

    @property
    def _runs_python(self) -> bool:
        return False

    @abstractmethod
    def _groups(self, request: StreamRequest) -> Groups:
        """Closing the generator stops all that it started."""

    @abstractmethod
    def _iterated_groups(self, rng_key: RngKey, variant: int) -> Groups:
        """The same for plain iteration. Each `variant` of a key has its own random numbers."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """As `Dataset._identity`."""

    def _content_digest(self) -> str | None:
        """As `Dataset._content_digest`."""
        return None

    def set_epoch(self, epoch: int) -> None:
        """Fixes the shuffle and random numbers of plain iteration, or of another library's loader.

        Without it they are new in every pass. `xla_data.DataLoader` needs no such call.
        """
        if self.__epoch is None:
            self.__epoch = SharedEpoch()
        self.__epoch.set(operator.index(epoch))

    @property
    def _epoch_key(self) -> RngKey | None:
        return None if self.__epoch is None else self.__epoch.key

    def __iter__(self) -> Iterator[Any]:
        """This rank's samples; in a worker of torch's `DataLoader`, that worker's share of them."""
        if key := current_rng_key():
            passes = _passes_in_epoch.get()
            passes = Counter() if passes is None else passes
            variant = passes[id(self)]
            passes[id(self)] += 1
        elif key := self._epoch_key:
            variant = 0
        else:
            key, variant = RngKey(), self._fresh_variant()
        return _samples_of(self._iterated_groups(key, variant))

    def _fresh_variant(self) -> int:
        earlier, self.__passes = self.__passes, self.__passes + 1
        if (worker := torch.utils.data.get_worker_info()) is not None:
            # Workers must agree. They share a base seed, which is new in each epoch unless they
            # persist, and then their count of passes goes up.
            return derive_seed(worker.seed - worker.id, earlier)
        if self._seed is None and (self._shuffle or self._is_random):
            return fresh_rng_key().seed
        return earlier

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "Stream":
        """A stream of `fn(sample)`; the arguments are those of a dataset's `map`."""
        return MappedStream(self, fn, random=random, batched=batched)


def _samples_of(groups: Groups) -> Iterator[Any]:
    with closing(groups):
        for group in groups:
            yield from group.samples()


class MappedStream(Stream):
    """`fn` of each sample of a stream. It runs wherever a group is parsed."""

    def __init__(
        self, source: Stream, fn: Callable[..., Any], *, random: bool, batched: bool
    ) -> None:
        self._source = source
        self._transform = Transform(fn, random, batched)
        self._is_random = source._is_random or random
        self._shuffle, self._seed, self._steps = source._shuffle, source._seed, source._steps
        self._depth: int = (
            source._depth + source._transform.random
            if isinstance(source, MappedStream)
            else int(source._is_random)
        )

    def __repr__(self) -> str:
        return f"{self._source!r}.map({self._transform.label})"

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python or self._transform.native is None

    def _identity(self) -> dict[str, Any]:
        return self._source._identity()

    def _content_digest(self) -> str | None:
        return self._source._content_digest()

    def _iterated_groups(self, rng_key: RngKey, variant: int) -> Groups:
        groups = self._source._iterated_groups(rng_key, variant)
        return self._mapped(groups, rng_key.derive(variant) if variant else rng_key)

    def set_epoch(self, epoch: int) -> None:
        self._source.set_epoch(epoch)

    @property
    def _epoch_key(self) -> RngKey | None:
        return self._source._epoch_key

    def _groups(self, request: StreamRequest) -> Groups:
        return self._mapped(self._source._groups(request), request.rng_key)

    def _mapped(self, groups: Groups, rng_key: RngKey) -> Groups:
        parcel = _Parcel(self._transform)
        with closing(groups):
            for group in groups:
                yield _MappedGroup(group, parcel, rng_key, self._depth)


class _Parcel:
    """A transform that travels with every group of a pass, but is pickled and loaded only once."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        self._pickled: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._pickled is None:
            self._pickled = pickle.dumps(self.transform)
        return _opened, (self._pickled,)


@functools.lru_cache(maxsize=8)
def _opened(pickled: bytes) -> _Parcel:
    return _Parcel(pickle.loads(pickled))


@dataclass(frozen=True)
class _MappedGroup:
    source: Group
    parcel: _Parcel
    rng_key: RngKey
    depth: int

    @property
    def size(self) -> int:
        return self.source.size

    @property
    def keys(self) -> Indices:
        return self.source.keys

    @property
    def state(self) -> dict[str, Any]:
        return self.source.state

    def samples(self) -> list[Any]:
        return self.parcel.transform.samples(self._rows())

    def batch(self) -> Any:
        return self.parcel.transform.batch(self._rows())

    def _origin(self, row: int) -> str | None:
        return describe(self.source, row)

    def _rows(self) -> Rows:
        return Rows(
            self.keys,
            self.rng_key,
            self.depth,
            samples=self.source.samples,
            batch=self.source.batch,
            name=lambda row: self._origin(row) or f"row {row} of a batch",
        )
