"""`map`, for datasets and for streams."""

import functools
import pickle
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.dataset import (
    Dataset,
    Group,
    Groups,
    Lookahead,
    RngKey,
    Stream,
    StreamRequest,
    Upcoming,
)
from xla_data._ops.error_context import describe, name_sample
from xla_data._ops.transform import Rows, Transform
from xla_data._order.order import Indices, Order, OrderRequest

_Source = TypeVar("_Source", Dataset, Stream)


class _Mapped(Generic[_Source]):
    def __init__(
        self, source: _Source, fn: Callable[..., Any], *, random: bool, batched: bool
    ) -> None:
        self._source: _Source = source
        self._transform = Transform(fn, random, batched)
        self._is_random: bool = source._is_random or random
        self._depth: int = _random_depth(source)

    def __repr__(self) -> str:
        return f"{self._source!r}.map({self._transform.label})"

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python or self._transform.native is None

    def _identity(self) -> dict[str, Any]:
        return self._source._identity()


class MappedDataset(_Mapped[Dataset], Dataset):
    """`fn` of each sample of `source`, at the same index and in the same order."""

    @property
    def _shapes_vary(self) -> bool:
        return self._source._shapes_vary

    def __len__(self) -> int:
        return len(self._source)

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._transform.samples(self._rows(indices, rng_key))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return self._transform.batch(self._rows(indices, rng_key))

    def _rows(self, indices: Indices, rng_key: RngKey) -> Rows:
        source = self._source
        return Rows(
            indices,
            rng_key,
            self._depth,
            samples=lambda: source._samples(indices, rng_key),
            batch=lambda: source._batch(indices, rng_key),
            name=lambda row: name_sample(source, int(indices[row])),
        )

    def _origin(self, index: int) -> str | None:
        return describe(self._source, index)

    def _shard_counts(self) -> Indices:
        return self._source._shard_counts()

    def _fingerprint(self) -> str:
        return fingerprint("map", self._source._fingerprint(), self._transform_digest)

    @functools.cached_property
    def _transform_digest(self) -> str:
        """Taken once, since a function may fill caches of its own as it runs."""
        return fingerprint(self._transform.fn, self._transform.random, self._transform.batched)

    def _order(self, request: OrderRequest) -> Order | None:
        return self._source._order(request)

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return self._source._lookahead(upcoming)


class MappedStream(_Mapped[Stream], Stream):
    """`fn` of each sample of a stream. It runs wherever a group is parsed."""

    _rng_key = RngKey()

    def _iterated_groups(self) -> Groups:
        return self._mapped(self._source._iterated_groups(), self._rng_key)

    def set_epoch(self, epoch: int) -> None:
        self._rng_key = RngKey(epoch=epoch)
        self._source.set_epoch(epoch)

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


def _random_depth(source: Dataset | Stream) -> int:
    if isinstance(source, _Mapped):
        return source._depth + source._transform.random
    return int(source._is_random)
