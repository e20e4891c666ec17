"""A cache in a bucket. Objects cannot grow, so each host uploads whole segments from its spool.

Hosts need not coordinate: a sample that two of them compute is only stored twice.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable

import numpy as np

from xla_data._cache import segment
from xla_data._cache.local import LocalStore
from xla_data._cache.manifest import Manifest
from xla_data._cache.remote_segments import Catalog, Segment, SegmentRecords
from xla_data._cache.segment import CONTENTS, PACKED_CONTENTS, SEGMENT
from xla_data._cache.spool import Spool
from xla_data._cache.store import Damage, Found, Mask, Store, T, checked
from xla_data._errors import CorruptRecordError, NotFoundError, StorageError
from xla_data._native import _core
from xla_data._ops.lookahead import Lookahead, Upcoming, translated
from xla_data._order import released
from xla_data._order.edges import edges_of
from xla_data._order.layout import BlockLayout, block_bytes
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._parallel import in_parallel
from xla_data._storage.file_cache import FileCache, cache_root
from xla_data._storage.files import StoredFile, basename, join
from xla_data._storage.store import Storage

SHARD_BYTES = 64 << 20
_SEGMENTS = (SEGMENT, ".part")
_REQUESTS_AT_ONCE = 32
_UPLOADS_AT_ONCE = 3
_RELIST_SECONDS = 10.0
_QUICK_LISTING_SECONDS = 0.5


def shard_samples(sample_bytes: int) -> int:
    """How many samples of this size make a segment: a power of two."""
    return 1 << max(SHARD_BYTES // (sample_bytes + segment.FRAMING), 1).bit_length() - 1


class RemoteStore(Store):
    """A cache without `shard_samples` was filled on a disk and copied here. It is only read."""

    def __init__(self, storage: Storage, cache: FileCache, folder: str, manifest: Manifest) -> None:
        self._arguments = storage, cache, folder, manifest
        self._storage, self._cache, self._folder = storage, cache, folder
        self._length, self.shard_samples = manifest.length, manifest.shard_samples
        self._source_layout = manifest.source_layout(local=False)
        self._spool = Spool(os.path.join(cache_root(), "filling", manifest.id), manifest.length)
        self._catalog = Catalog(manifest.length)
        self._orphans: list[str] = []
        """Tables of contents that have no segment."""
        self._damaged: set[int] = set()
        self._locks: dict[int, threading.RLock] = {}
        self._listed_at, self._listing_seconds = -np.inf, 0.0
        self._spool_version: object = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return RemoteStore, self._arguments

    @property
    def _lock(self) -> threading.RLock:
        """A new one in each fork."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def stored(self) -> Mask:
        # The spool first, or samples that are uploaded meanwhile would be in neither.
        spooled = [store.stored() for store in self._spool.stores().values()]
        if self._catalog.count < self._length:
            self._list()
        return functools.reduce(np.logical_or, spooled, self._catalog.rows >= 0)

    def missing(self, indices: Indices, *, look: bool = False) -> Mask:
        if look:
            self._list_if_due()
        missing = self._catalog.rows[indices] < 0
        for store in self._spool.stores().values() if missing.any() else ():
            missing &= store.missing(indices, look=look)
        return missing

    def read_all(self, indices: Indices, consume: Callable[[_core.Selection], T]) -> T | None:
        catalog = self._catalog
        rows = catalog.rows[indices]
        if not len(rows) or rows.min() < 0:
            return None
        try:
            return self._records(catalog, int(rows.max())).consume(rows, consume)
        except (_core.RecordError, CorruptRecordError, NotFoundError):
            return None
        except StorageError:
            self._list()
            if self._catalog is catalog:  # No segment was replaced, so the bucket is at fault.
                raise
            return None

    def read_each(self, indices: Indices) -> list[Found]:
        found = self._from_spool(indices[self._catalog.rows[indices] < 0])
        rest = indices[~np.isin(indices, list(found))]
        if (self._catalog.rows[rest] < 0).any():
            self._list_if_due()
        rest = rest[self._catalog.rows[rest] >= 0]
        payloads = self.read_all(rest, _core.payloads)
        if payloads is not None:
            for index, payload in zip(rest.tolist(), payloads, strict=True):
                found[index] = checked(index, payload, self._folder)
        elif len(rest):
            self._list()  # Another host may have repaired the damage.
            found |= dict(zip(rest.tolist(), self.peek(rest), strict=True))
        self._damaged.update(index for index, one in found.items() if isinstance(one, Damage))
        return [found.get(index) for index in indices.tolist()]

    def peek(self, indices: Indices) -> list[Found]:
        catalog = self._catalog
        spooled = self._from_spool(indices[catalog.rows[indices] < 0])

        def read(index: int) -> Found:
            if catalog.rows[index] < 0:
                return spooled.get(index)
            file, start, stop = catalog.locate(int(catalog.rows[index]))
            payloads = segment.payloads_in(self._storage.read(file, start, stop))
            if not payloads:
                return Damage(f"{file.url} at byte {start}: its checksum does not match")
            return checked(index, payloads[0], file.url)

        return in_parallel(read, indices.tolist(), _REQUESTS_AT_ONCE)

    def append(self, indices: Indices, payloads: list[bytes]) -> None:
        if self.shard_samples is None:
            raise StorageError(
                "it was filled on a disk and copied here, so it can only be read; finish it on a "
                "disk and copy it again"
            )
        if not self._damaged.isdisjoint(indices.tolist()):
            self._upload(indices, payloads)
            self._damaged.difference_update(indices.tolist())
        elif self._spool.append(indices, payloads) or self._is_all_computed():
            self.flush()

    def flush(self) -> None:
        self._spool.drain(self._upload_spooled)

    def clean_up(self) -> None:
        if not self._catalog.files or self._catalog.count < self._length:
            return  # Until it is full, a table's segment may be on its way.
        with contextlib.suppress(OSError, StorageError):
            for url in self._orphans:
                self._storage.remove(url)
            self.flush()
            os.rmdir(self._spool.root)

    def lock_folder(self) -> str:
        os.makedirs(self._spool.root, exist_ok=True)
        return self._spool.root

    def layout(self) -> BlockLayout | None:
        """The same however full the cache is, since the order must be."""
        if self.shard_samples is None:
            if not self._length or not self.stored().all():
                return None
            catalog = self._catalog
            return self._records(catalog, catalog.firsts[-1] - 1)._layout().select(catalog.rows)
        if self._source_layout is not None:
            return self._source_layout  # Then the source's files are downloaded once too.
        sample_bytes = SHARD_BYTES // self.shard_samples
        each = max(block_bytes(self._length * sample_bytes) // sample_bytes, 1)
        counts = _counts(self._length, each)
        return BlockLayout(counts, counts * sample_bytes)

    def released_order(self, request: OrderRequest) -> Order:
        if self.shard_samples is not None:
            return released.lanes(_counts(self._length, self.shard_samples), request)
        self.stored()
        rows, firsts = self._catalog.rows, self._catalog.firsts
        counts = np.diff(np.searchsorted(np.sort(rows), firsts))
        return released.lanes(counts, request, np.argsort(rows))

    def lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        if self._catalog.count < self._length:
            self._list()
        catalog = self._catalog
        if not catalog.count:
            return None
        records = self._records(catalog, catalog.firsts[-1] - 1)

        def rows_of(indices: Indices) -> Indices:
            rows: Indices = catalog.rows[indices]
            return rows[(rows >= 0) & (rows < len(records))]

        return records._lookahead(translated(upcoming, rows_of))

    def _records(self, catalog: Catalog, last_row: int) -> SegmentRecords:
        if catalog.records is None or len(catalog.records) <= last_row:
            with self._lock:
                if catalog.records is None or len(catalog.records) <= last_row:
                    layout = self.layout() if self.shard_samples else None
                    edges = None if layout is None else edges_of(layout.counts)
                    segments = list(catalog.segments)
                    catalog.records = SegmentRecords(segments, self._storage, self._cache, edges)
        return catalog.records

    def _from_spool(self, indices: Indices) -> dict[int, Found]:
        found: dict[int, Found] = {}
        for store in self._spool.stores().values() if len(indices) else ():
            pairs = zip(indices.tolist(), store.read_each(indices), strict=True)
            found.update(pair for pair in pairs if isinstance(pair[1], bytes))
        return found

    def _is_all_computed(self) -> bool:
        """Another library's loader does not say when a pass ends."""
        spooled = sum(store.count for store in self._spool.stores().values())
        self._list_if_due()
        return spooled + self._catalog.count >= self._length

    def _list_if_due(self) -> None:
        with self._lock:
            quick = self._listing_seconds < _QUICK_LISTING_SECONDS
            pause = max(_RELIST_SECONDS, 20 * self._listing_seconds)
            uploaded = quick and self._spool.version() != self._spool_version
            if uploaded or time.monotonic() - self._listed_at > pause:
                self._list()

    def _list(self) -> None:
        with self._lock:
            self._spool_version, start = self._spool.version(), time.monotonic()
            files = {file.url: file for file in self._storage.list(self._folder)}
            self._listing_seconds = time.monotonic() - start
            catalog = self._catalog
            if any(_is_replaced(known, files.get(url)) for url, known in catalog.files.items()):
                catalog = Catalog(self._length)

            def read(url: str) -> Segment:
                stem = url.removesuffix(SEGMENT)
                contents = files.get(stem + PACKED_CONTENTS) or files.get(stem + CONTENTS)
                return Segment.read(self._storage, files[url], contents)

            new = [url for url in files if url.endswith(_SEGMENTS) and url not in catalog.files]
            for each in in_parallel(read, new, _REQUESTS_AT_ONCE):
                catalog.add(each)
            self._catalog, self._listed_at = catalog, time.monotonic()
            self._orphans = [
                url
                for url in files
                if url.endswith((CONTENTS, PACKED_CONTENTS))
                and url.rpartition(".")[0] + SEGMENT not in files
            ]

    def _upload_spooled(self, store: LocalStore) -> None:
        """In the order of the indices, so that the samples of a block lie together."""
        self._list_if_due()
        indices = np.flatnonzero(store.stored() & (self._catalog.rows < 0))
        numbers = (store.sizes(indices).cumsum() - 1) // SHARD_BYTES

        def upload(run: Indices) -> None:
            found = store.read_each(run)
            sound = np.array([isinstance(one, bytes) for one in found], bool)
            if sound.any():
                self._upload(run[sound], [one for one in found if isinstance(one, bytes)])

        in_parallel(
            upload, np.split(indices, np.flatnonzero(np.diff(numbers)) + 1), _UPLOADS_AT_ONCE
        )

    def _upload(self, indices: Indices, payloads: list[bytes]) -> None:
        stem = join(self._folder, segment.next_name(map(basename, list(self._catalog.files))))
        entries = segment.entries_for(indices, payloads)
        with self._storage.writer(stem + PACKED_CONTENTS) as file:
            file.write(segment.pack_entries(entries))
        with self._storage.writer(stem + SEGMENT) as file:
            file.write(_core.frame(payloads))
        uploaded = self._storage.stat(stem + SEGMENT)
        with self._lock:
            if uploaded.url not in self._catalog.files:
                self._catalog.add(Segment.of(uploaded, entries))


def _is_replaced(known: StoredFile, listed: StoredFile | None) -> bool:
    return listed is None or (listed.size, listed.version) != (known.size, known.version)


def _counts(length: int, each: int) -> Indices:
    return np.diff(np.append(np.arange(0, length, each), length))
