"""A cache that was filled on a disk and then copied to a bucket, where it can only be read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_data._cache.locality import Locality
from xla_data._cache.remote_segments import Segments, entries_of
from xla_data._cache.segment import SEGMENT
from xla_data._cache.store import Found, Mask, Store, T
from xla_data._errors import StorageError
from xla_data._native import _core
from xla_data._ops.dataset import Dataset, Lookahead, Upcoming
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._parallel import in_parallel
from xla_data._storage.file_cache import FileCache
from xla_data._storage.store import Storage


@dataclass(frozen=True)
class _Contents:
    segments: Segments
    positions: Indices
    """Of each index, or -1."""
    locality: Locality


class UploadedStore(Store):
    def __init__(self, storage: Storage, cache: FileCache, folder: str, length: int) -> None:
        self._storage, self._cache, self._folder, self._length = storage, cache, folder, length

    def __reduce__(self) -> tuple[Any, ...]:
        return UploadedStore, (self._storage, self._cache, self._folder, self._length)

    @functools.cached_property
    def _contents(self) -> _Contents:
        files = [file for file in self._storage.list(self._folder) if file.url.endswith(SEGMENT)]
        listed = in_parallel(lambda file: entries_of(self._storage, file)["index"], files, 16)
        files = [file for file, indices in zip(files, listed, strict=True) if len(indices)]
        counts = [len(indices) for indices in listed if len(indices)]
        segments = Segments(self._storage, self._cache, files, counts)
        stored = np.concatenate([np.zeros(0, np.uint64), *listed]).astype(np.int64)
        inside = np.flatnonzero((stored >= 0) & (stored < self._length))
        positions = np.full(self._length, -1)
        positions[stored[inside]] = inside  # Of a sample that is stored twice, the later stays.
        used = np.sort(positions[positions >= 0])
        capacity = self._cache._limit // max((file.size for file in files), default=1)
        locality = Locality(np.diff(np.searchsorted(used, segments.firsts)), capacity, stored[used])
        return _Contents(segments, positions, locality)

    def stored(self) -> Mask:
        return self._contents.positions >= 0

    def missing(self, indices: Indices, *, look: bool = False) -> Mask:
        return self._contents.positions[indices] < 0

    def read_all(self, indices: Indices, consume: Callable[[_core.Selection], T]) -> T | None:
        if self.missing(indices).any():
            return None
        return self._contents.segments.read_all(self._contents.positions[indices], consume)

    def read_each(self, indices: Indices) -> list[Found]:
        return self._read(indices, Segments.read_each)

    def peek(self, indices: Indices) -> list[Found]:
        return self._read(indices, Segments.peek)

    def _read(
        self, indices: Indices, read: Callable[[Segments, Indices, Indices], list[Found]]
    ) -> list[Found]:
        stored = indices[~self.missing(indices)]
        found = read(self._contents.segments, stored, self._contents.positions[stored])
        return list(map(dict(zip(stored.tolist(), found, strict=True)).get, indices.tolist()))

    def append(self, indices: Indices, payloads: list[bytes]) -> None:
        raise StorageError(
            "it was filled on a disk and copied here, so it can only be read; finish it on a disk "
            "and copy it again"
        )

    def order(self, request: OrderRequest, source: Dataset | None) -> Order | None:
        own = super().order(request, source)
        if not self.stored().all() or (own and "lanes" not in own.settings()):
            return own
        # These segments hold the samples in the order of some first epoch, which the source's
        # lanes know nothing of.
        return self._contents.locality.order(request, None)

    def lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        def positions(batch: int) -> Indices | None:
            indices = upcoming(batch)
            return None if indices is None else contents.positions[indices[~self.missing(indices)]]

        contents = self._contents
        return contents.locality.lookahead(contents.segments.shards, positions)
