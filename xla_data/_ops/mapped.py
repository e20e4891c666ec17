"""`map`, for datasets."""

from collections.abc import Callable, Sequence
from typing import Any

from xla_data._fingerprint.digest import fingerprint
from xla_data._fingerprint.keys import code_fingerprint
from xla_data._ops.contract import BaseDataset
from xla_data._ops.error_context import name_sample
from xla_data._ops.indices import end_to_end
from xla_data._ops.rng import RngKey
from xla_data._ops.transform import Rows, Transform
from xla_data._order.order import Indices


def rows_of(source: BaseDataset, indices: Indices, rng_key: RngKey) -> Rows:
    return Rows(
        indices,
        rng_key,
        source._random_depth,
        samples=lambda: source._samples(indices, rng_key),
        batch=lambda: source._batch(indices, rng_key),
        name=lambda row: name_sample(source, int(indices[row])),
    )


class Mapped(BaseDataset):
    """`fn` of each sample of `source`, at the same index and in the same order."""

    def __init__(
        self, source: BaseDataset, fn: Callable[..., Any], *, random: bool, batched: bool
    ) -> None:
        self._source = source
        self._transform = Transform(fn, random, batched)
        self._is_random = source._is_random or random

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return f"{self._source!r}.map({self._transform.label})"

    def _parents(self) -> Sequence[BaseDataset]:
        return (self._source,)

    @property
    def _random_depth(self) -> int:
        return self._source._random_depth + self._transform.random

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python or self._transform.native is None

    @property
    def _collates_like_torch(self) -> bool:
        return self._transform.native is not None and self._source._collates_like_torch

    def _user_objects(self) -> list[Any]:
        return [*self._source._user_objects(), self._transform.fn]

    def _in_epoch(self, indices: Indices, epoch: int) -> Indices:
        return self._source._in_epoch(indices, epoch)

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._transform.samples(rows_of(self._source, indices, rng_key))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return self._transform.batch(rows_of(self._source, indices, rng_key))

    def _batches(self, batches: Sequence[Indices], rng_key: RngKey) -> list[Any]:
        if (native := self._transform.native) is None:
            return super()._batches(batches, rng_key)
        rows, sizes = rows_of(self._source, end_to_end(batches), rng_key), list(map(len, batches))
        return native._map_batches(rows, self._source._batches(batches, rng_key), sizes)

    @property
    def _reads_many(self) -> bool:
        return self._transform.native is not None and self._source._reads_many

    def _fingerprint(self) -> str:
        transform = self._transform
        code = code_fingerprint(transform.fn, transform.random, transform.batched)
        return fingerprint("map", self._source._fingerprint(), code)
