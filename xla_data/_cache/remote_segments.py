"""Reads finished segments from a bucket, through the `ShardSet` that reads TFRecord shards."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xla_data._cache import segment
from xla_data._cache.segment import CONTENTS, SEGMENT, Entries
from xla_data._cache.store import Damage, Found, T, checked
from xla_data._errors import CorruptRecordError, NotFoundError
from xla_data._formats.tfrecord.shards import ShardSet
from xla_data._native import _core
from xla_data._order.order import Indices
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import StoredFile
from xla_data._storage.store import Storage

_UNREADABLE = (CorruptRecordError, NotFoundError)


def entries_of(storage: Storage, file: StoredFile) -> Entries:
    """Every sample that a segment lists, or can be found to hold beyond its list."""
    contents = storage.find(file.url.removesuffix(SEGMENT) + CONTENTS)
    entries, _ = segment.parse_entries(storage.read(contents) if contents else b"")
    ends = entries["start"].astype(np.int64) + entries["size"]
    entries, end = entries[ends <= file.size], int(ends[ends <= file.size].max(initial=0))
    return np.concatenate([entries, *segment.salvage(storage.read(file, end, file.size), end)])


@dataclass(frozen=True)
class _Offsets:
    storage: Storage
    files: list[StoredFile]
    counts: list[int]

    def __call__(self, slot: int) -> Indices:
        entries = entries_of(self.storage, self.files[slot])
        if len(entries) != self.counts[slot]:
            raise CorruptRecordError(
                f"{self.files[slot].url} holds {len(entries)} of its {self.counts[slot]} samples"
            )
        starts = entries["start"].astype(np.int64)
        return np.append(starts, starts[-1] + entries["size"][-1])


class Segments:
    """A position counts records through all the files."""

    def __init__(
        self, storage: Storage, cache: FileCache, files: list[StoredFile], counts: list[int]
    ) -> None:
        self._storage = storage
        self._files = files
        self.firsts = np.cumsum([0, *counts])
        self._offsets = _Offsets(storage, files, counts)
        self.shards = ShardSet(storage, files, cache, counts=counts, offsets=self._offsets)

    def read_all(self, positions: Indices, consume: Callable[[_core.Selection], T]) -> T | None:
        try:
            return self.shards.read(positions, consume)
        except _UNREADABLE:
            return None

    def read_each(self, indices: Indices, positions: Indices) -> list[Found]:
        payloads = self.read_all(positions, _core.payloads) if len(positions) else []
        if payloads is None:
            return self._one_by_one(indices, positions, self._through_the_cache)
        return [
            checked(*pair, "a segment") for pair in zip(indices.tolist(), payloads, strict=True)
        ]

    def peek(self, indices: Indices, positions: Indices) -> list[Found]:
        return self._one_by_one(indices, positions, self._by_range)

    def _one_by_one(
        self, indices: Indices, positions: Indices, read: Callable[[int, int], bytes]
    ) -> list[Found]:
        found: list[Found] = []
        for index, position in zip(indices.tolist(), positions.tolist(), strict=True):
            slot = int(np.searchsorted(self.firsts, position, side="right")) - 1
            try:
                found.append(checked(index, read(slot, position), self._files[slot].url))
            except _UNREADABLE as error:
                found.append(Damage(str(error).partition(". ")[0].rstrip(".")))
        return found

    def _through_the_cache(self, slot: int, position: int) -> bytes:
        return self.shards.read(np.array([position], np.int64), _core.payloads)[0]

    def _by_range(self, slot: int, position: int) -> bytes:
        start, stop = self._offsets(slot)[position - self.firsts[slot] :][:2].tolist()
        found = segment.records_in(self._storage.read(self._files[slot], start, stop))[1]
        if not found:
            raise CorruptRecordError(f"{self._files[slot].url} is damaged at byte {start}")
        return found[0]
