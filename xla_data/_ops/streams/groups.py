"""Streams that read files from front to back, in epochs, and `map` over them.

Their cursors are places in files, which only one reader after another can find. So the loader's
process fetches each batch's group of records, and workers parse and transform it.
"""

import functools
import pickle
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from xla_data._ops.error_context import describe
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.base import Stream, not_endless
from xla_data._ops.transform import Rows, Transform
from xla_data._order.order import Indices
from xla_data._order.share import Share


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
    scattered: Share | None = None
    """This host's rows, where they are more than its rank's slice."""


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


class FileStream(Stream):
    _steps: int | None = None
    """Batches in an epoch, if that is known."""

    @abstractmethod
    def _groups(self, request: StreamRequest) -> Groups:
        """Closing the generator stops all that it started."""

    @abstractmethod
    def _iterated_groups(self, rng_key: RngKey, variant: int) -> Groups:
        """The same for plain iteration."""

    def _iterate(self, rng_key: RngKey, variant: int) -> Iterator[Any]:
        return _samples_of(self._iterated_groups(rng_key, variant))

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "FileStream":
        return MappedStream(self, fn, random=random, batched=batched)

    def filter(self, fn: Callable[[Any], Any], *, batched: bool = False) -> Stream:
        raise not_endless(self, "filter")


def _samples_of(groups: Groups) -> Iterator[Any]:
    with closing(groups):
        for group in groups:
            yield from group.samples()


class MappedStream(FileStream):
    """`fn` of each sample of a stream. It runs wherever a group is parsed."""

    def __init__(
        self, source: FileStream, fn: Callable[..., Any], *, random: bool, batched: bool
    ) -> None:
        self._source = source
        self._transform = Transform(fn, random, batched)
        self._is_random = source._is_random or random
        self._shuffle, self._seed, self._steps = source._shuffle, source._seed, source._steps
        self._random_depth = source._random_depth + random

    def __repr__(self) -> str:
        return f"{self._source!r}.map({self._transform.label})"

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python or self._transform.native is None

    def _user_objects(self) -> list[Any]:
        return [*self._source._user_objects(), self._transform.fn]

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
                yield _MappedGroup(group, parcel, rng_key, self._source._random_depth)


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
