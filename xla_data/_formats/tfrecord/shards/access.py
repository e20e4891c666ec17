"""Gets at records whose shard the core has no file for: the slow path behind `ShardSet.read`.

Copies are attached without pins. One that is evicted makes a later read fail, which comes here.
"""

import os
import warnings
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from xla_data._errors import StorageError, XlaDataWarning
from xla_data._formats.tfrecord.copies import Watcher
from xla_data._formats.tfrecord.index.build import SCANS_AT_ONCE
from xla_data._formats.tfrecord.index.format import Index
from xla_data._formats.tfrecord.shards.rent import Rent
from xla_data._formats.tfrecord.shards.slots import Slots
from xla_data._native import _core
from xla_data._order.order import Indices
from xla_data._parallel import in_parallel
from xla_data._storage.file_cache import CacheFullError, Pin
from xla_data._storage.sizes import format_size
from xla_data._storage.store import with_second_try
from xla_data._timing import Trace, count

_REQUESTS_AT_ONCE = 32

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class _Share:
    """One shard's part of a batch: distinct records in rising order, and their bytes once read."""

    slot: int
    records: Indices
    index: Index | None = None
    pieces: list[bytes] | None = None

    def runs(self) -> list[tuple[int, int]]:
        """The byte range of each run of neighbouring records."""
        assert self.index is not None
        breaks = np.flatnonzero(np.diff(self.records) > 1)
        starts = self.index.offsets[self.records[np.append(0, breaks + 1)]]
        stops = self.index.offsets[self.records[np.append(breaks, -1)] + 1]
        return list(zip(starts.tolist(), stops.tolist(), strict=True))


class Access:
    """What one process has open. Thread-safe and fork-safe, without locks; it does not pickle."""

    def __init__(self, slots: Slots, rent: Rent) -> None:
        self._slots = slots
        self._rent = rent
        self._firsts = np.concatenate([[0], np.cumsum(slots.counts)])
        self.files = _core.Files(slots.counts)
        self.attached: dict[int, tuple[str, Index]] = {}
        self._vouched: set[int] = set()
        self._discarded: set[int] = set()
        self._unreported: deque[dict[str, int]] = deque(maxlen=4096)
        self._warned = False
        for slot in list(slots.in_place):
            self._attach_if_here(slot)

    def slot_of(self, index: int) -> int:
        return int(np.searchsorted(self._firsts, index, side="right")) - 1

    def attach(self, indices: Indices) -> bool:
        """Attaches the shards that are on this host. True if that is all of them."""
        slots = [slot for slot in self.files.slots(indices) if slot not in self.attached]
        unscanned = [
            slot
            for slot in slots
            if self._slots.files[slot].is_local and self._slots.known(slot) is None
        ]
        in_parallel(self._slots.exact, unscanned, SCANS_AT_ONCE)
        found = [self._attach_if_here(slot) for slot in slots]
        self._report()
        return all(found)

    def _attach_if_here(self, slot: int) -> bool:
        file = self._slots.files[slot]
        if file.is_local and not (index := self._slots.exact(slot)).compressed:
            self.files.attach(
                slot, os.fsencode(file.url), index.offsets, file.size, int(file.version)
            )
            self.attached[slot] = file.url, index
            return True
        if (pin := self._slots.find(slot)) is None:
            return False
        with pin:
            self._attach_copy(slot, pin)
        return True

    def _attach_copy(self, slot: int, pin: Pin, watcher: Watcher | None = None) -> Index:
        index = self._slots.exact(slot, watcher)
        if not self._rent.fits:
            # Otherwise the offsets of every shard ever read would pile up in memory.
            for other, (path, _) in self.attached.copy().items():
                if other not in self._slots.in_place and not os.path.exists(path):
                    self.detach(other)
        self.files.attach(slot, os.fsencode(pin.path), index.offsets, pin.size)
        self.attached[slot] = pin.path, index
        self._vouched.discard(slot)
        self._rent.settle(slot)
        return index

    def detach(self, slot: int) -> None:
        self.attached.pop(slot, None)
        self.files.detach(slot)

    def copy_was_damaged(self, slot: int) -> bool:
        """Discards a copy that has changed on disk. The check reads it all, so it is made once."""
        if slot in self._vouched or slot not in self.attached:
            return slot in self._discarded  # by another thread that met the same damage
        if self._slots.discard_if_damaged(slot):
            self._discarded.add(slot)
            return True
        self._vouched.add(slot)
        self._discarded.discard(slot)
        return False

    def prefetch(self, slot: int, due: float, watcher: Watcher) -> None:
        """Caches a shard that is needed in `due` batches, or raises CacheFullError."""
        with Trace() as trace:
            try:
                with self._slots.fetch(slot, due, watcher) as pin:
                    self._attach_copy(slot, pin, watcher)
            finally:
                self._unreported.append(trace.counts)

    def gather(self, indices: Indices) -> _core.Selection:
        """Reads the records into memory, from wherever each shard is best had."""
        distinct, rows = np.unique(indices, return_inverse=True)
        slots = np.searchsorted(self._firsts, distinct, side="right") - 1
        used, starts = np.unique(slots, return_index=True)
        shares = [
            _Share(slot, part - self._firsts[slot])
            for slot, part in zip(used.tolist(), np.split(distinct, starts[1:]), strict=True)
        ]
        # Shards that are here come first, since a download may evict them.
        missing = [share for share in shares if not self._read_attached(share)]
        self._map(lambda share: self._read_missing(share, len(shares)), missing, _REQUESTS_AT_ONCE)
        self._read_ranges([share for share in missing if share.pieces is None])

        sizes = []
        for share in shares:
            assert share.index is not None
            offsets = share.index.offsets
            sizes.append(offsets[share.records + 1] - offsets[share.records])
        size = np.concatenate(sizes)
        data = b"".join([piece for share in shares for piece in share.pieces or ()])
        start = np.cumsum(size) - size
        return _core.Selection.of_buffers([data], np.zeros_like(rows), start[rows], size[rows])

    def _read_attached(self, share: _Share) -> bool:
        if (entry := self.attached.get(share.slot)) is None:
            return False
        path, share.index = entry
        if share.slot in self._slots.in_place:
            share.pieces = [self._slots.read(share.slot, *run) for run in share.runs()]
        elif not _read_copy(share, path):
            self.detach(share.slot)
        return share.pieces is not None

    def _read_missing(self, share: _Share, shards_in_batch: int) -> None:
        """Downloads the shard and reads from the copy, or leaves the share to ranged reads."""
        slot = share.slot
        share.index = index = self._slots.known(slot)
        ranged = index is not None and not index.compressed
        if not ranged or self._rent.should_download(slot, share.runs(), shards_in_batch):
            try:
                # Evicting a shard that is in use would have the two take turns, batch by batch.
                with self._slots.fetch(slot, due=0 if ranged else None) as pin:
                    share.index = self._attach_copy(slot, pin)
                    if _read_copy(share, pin.path):
                        return
            except CacheFullError as error:
                self._rent.refuse(slot)
                self._fall_back(share, error)

    def _fall_back(self, share: _Share, error: CacheFullError) -> None:
        file = self._slots.files[share.slot]
        share.index = index = share.index or self._slots.exact(share.slot)
        size, limit = index.summary.data_bytes, self._slots.cache._limit
        if index.compressed and size > limit:
            raise StorageError(
                f"{file.url} inflates to {format_size(size)}, and random access needs that in "
                f"the cache, whose limit is {format_size(limit)}. Raise the FileCache limit, or "
                "read the file with TFRecordStream."
            ) from None
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{error} Until then, shards that do not fit are read without the cache, "
                "which is slower.",
                XlaDataWarning,
                stacklevel=2,
            )
        if index.compressed:
            share.pieces = with_second_try(lambda: self._pick(share))

    def _pick(self, share: _Share) -> list[bytes]:
        """Inflates the file as far as the last record wanted, keeping only those."""
        runs, pieces, position = deque(share.runs()), [], 0
        with closing(self._slots.chunks(share.slot)) as chunks:
            for chunk in chunks:
                end = position + len(chunk)
                while runs and runs[0][0] <= end:
                    start, stop = runs[0]
                    pieces.append(chunk[max(start - position, 0) : stop - position])
                    if stop > end:
                        break
                    runs.popleft()
                if not runs:
                    break
                position = end
        return pieces

    def _read_ranges(self, shares: list[_Share]) -> None:
        requests = [(share, run) for share in shares for run in share.runs()]

        def read(request: tuple[_Share, tuple[int, int]]) -> bytes:
            share, run = request
            return self._slots.read(share.slot, *run)

        for share in shares:
            share.pieces = []
        pieces = self._map(read, requests, _REQUESTS_AT_ONCE)
        for (share, _), piece in zip(requests, pieces, strict=True):
            assert share.pieces is not None
            share.pieces.append(piece)

    def _map(
        self, fn: Callable[[_Item], _Result], items: list[_Item], threads: int
    ) -> list[_Result]:
        def traced(item: _Item) -> _Result:
            with Trace() as trace:
                result = fn(item)
            self._unreported.append(trace.counts)
            return result

        results = in_parallel(traced, items, threads)
        self._report()
        return results

    def _report(self) -> None:
        """Books what other threads counted to this thread's batch."""
        totals = Counter[str]()
        with suppress(IndexError):
            while True:
                totals.update(self._unreported.popleft())
        for name, amount in totals.items():
            count(name, amount)


def _read_copy(share: _Share, path: str) -> bool:
    """False if the copy was evicted first."""
    runs = share.runs()
    try:
        with open(path, "rb", buffering=0) as stream:
            pieces = [os.pread(stream.fileno(), stop - start, start) for start, stop in runs]
    except OSError:
        return False
    if sum(map(len, pieces)) == sum(stop - start for start, stop in runs):
        share.pieces = pieces
    return share.pieces is not None
