"""The indexes of a dataset's files: every count at the start, and offsets when they are needed."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xla_data._errors import CorruptRecordError, UsageError
from xla_data._formats.tfrecord.copies import Copies, Watcher
from xla_data._formats.tfrecord.index.build import SCANS_AT_ONCE, IndexTask, Stopped
from xla_data._formats.tfrecord.index.format import Index, IndexSummary, Offsets
from xla_data._formats.tfrecord.index.sidecars import find_sidecars, read_sidecar, warn_of_unusable
from xla_data._formats.tfrecord.index.store import IndexStore, name_of
from xla_data._formats.tfrecord.index.text import UnusableIndexError
from xla_data._parallel import in_parallel
from xla_data._progress import progress
from xla_data._storage.files import StoredFile

QUICK_SCAN_BYTES = 1 << 30
"""Up to this much local data is scanned at once, even where text indexes give its counts."""

_REQUESTS_AT_ONCE = 32
_RECENT_RECORDS = 4_000_000


class IndexSet:
    """Counts come from the caller, a stored index, a text index or a scan, in that order.

    The caller's counts and those of a text index are claims, which `exact` checks against the file.
    No record is read through a text index: a wrong one can point at sound records.
    `offsets` stands in for all of this where the caller keeps indexes of its own.
    """

    def __init__(
        self,
        files: Sequence[StoredFile],
        copies: Copies,
        store: IndexStore,
        counts: Sequence[int] | None = None,
        offsets: Callable[[int], Offsets] | None = None,
        *,
        trust_text: bool = True,
    ) -> None:
        self.files = list(files)
        self._copies = copies
        self._store = store
        self._offsets = offsets
        self._sidecars: dict[int, StoredFile] = {}
        self._summaries: dict[int, IndexSummary] = {}
        self._recent: dict[int, Index] = {}
        self.in_place: dict[int, Index] = {}
        """The exact indexes met so far of plain local files, which need no copy."""
        self.scanned: set[int] = set()
        self._claimed: set[int] = set()
        if counts is None:
            self._survey(trust_text)
        elif len(counts) != len(files) or min(counts, default=0) < 0:
            raise UsageError(f"Expected a count of records for each of {len(files)} files.")
        else:
            self._claimed.update(range(len(files)))
            for slot, file in enumerate(files):
                self._summaries[slot] = IndexSummary(int(counts[slot]), file.size)
        self.counts = np.array([self.summary(slot).records for slot in range(len(files))], np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"in_place": {}, "_recent": {}}

    def summary(self, slot: int) -> IndexSummary:
        return self._summaries[slot]

    def copy_size(self, slot: int) -> int | None:
        """The size of the file's plain copy, where that is certain."""
        summary = self.summary(slot)
        return None if slot in self._claimed or summary.damaged else summary.data_bytes

    def known(self, slot: int) -> Index | None:
        """As `exact`, if that needs no scan."""
        if index := self._at_hand(slot):
            return index
        index = self._load(slot)
        return None if index is None else self._accept(slot, index)

    def exact(self, slot: int, watcher: Watcher | None = None) -> Index:
        """The index that the file's own headers give."""
        if index := self.known(slot):
            return index
        with self._store.building(self.files[slot]):
            return self._accept(slot, self._load(slot) or self._scan(slot, watcher))

    def _at_hand(self, slot: int) -> Index | None:
        return self.in_place.get(slot) or self._recent.get(slot)

    def _load(self, slot: int) -> Index | None:
        if self._offsets is not None:
            return Index(self._offsets(slot))
        index = self._store.load(self.files[slot])
        return index if index and self._allowed(index) else None

    def _allowed(self, index: Index | IndexSummary) -> bool:
        # Scanning the file again raises the error that says where the damage is.
        return self._copies.salvage or not index.damaged

    def _claim(self, slot: int) -> Index | None:
        if (sidecar := self._sidecars.get(slot)) is None:
            return None
        try:
            return Index(read_sidecar(self._copies.storage, sidecar, self.files[slot]))
        except UnusableIndexError:
            return None  # It has changed since the dataset was made.

    def _scan(self, slot: int, watcher: Watcher | None) -> Index:
        index = IndexTask(self._copies)(self.files[slot], watcher)
        # A text index from before the damage knows how many records each damaged stretch held.
        claim = self._claim(slot) if index.damaged else None
        if claim is not None and np.isin(index.offsets, claim.offsets).all():
            index = Index(claim.offsets, damaged=True)
        self._store.save(self.files[slot], index)
        self.scanned.add(slot)
        return index

    def _accept(self, slot: int, index: Index) -> Index:
        file, expected = self.files[slot], self.summary(slot).records
        if index.damaged and (lost := expected - index.summary.records) > 0:
            index = Index(np.pad(index.offsets, (0, lost), "edge"), index.compressed, True)
        if index.summary.records != expected:
            source = self._sidecars[slot].url if slot in self._sidecars else "its metadata"
            raise CorruptRecordError(
                f"{file.url} holds {index.summary.records} records, not the {expected} "
                f"that {source} lists. Correct or delete that, and make the dataset again."
            )
        self._summaries[slot] = index.summary
        self._claimed.discard(slot)
        self._keep(slot, index)
        return index

    def _keep(self, slot: int, index: Index) -> None:
        if self.files[slot].is_local and not index.compressed:
            self.in_place[slot] = index
        else:
            self._recent = _with_newest(self._recent, slot, index)

    def _note(self, slot: int, index: Index) -> None:
        self._summaries[slot] = index.summary
        self._keep(slot, index)

    def _lacking(self) -> list[int]:
        return [slot for slot in range(len(self.files)) if slot not in self._summaries]

    def _survey(self, trust_text: bool) -> None:
        published = self._store.published()
        local = self._store.folder.startswith("/")

        def look_up(slot: int) -> None:
            file = self.files[slot]
            stored = published.get(name_of(file))
            if stored and not local and (summary := self._store.summary(file, stored)):
                if self._allowed(summary):
                    self._summaries[slot] = summary
                return
            shared = self._store.load_published(file) if stored and local else None
            index = shared or self._store.load_private(file)
            if index and self._allowed(index):
                self._note(slot, index)
                if self._store.index_dir is not None and shared is None:
                    self._store.save(file, index)

        if local:
            for slot in self._lacking():
                look_up(slot)
        else:
            in_parallel(look_up, self._lacking(), _REQUESTS_AT_ONCE)
        if not (slots := self._lacking()):
            return

        problems: dict[str, str] = {}
        claims = self._read_text(slots, published, problems) if trust_text else {}
        files = [self.files[slot] for slot in claims]
        if not all(f.is_local for f in files) or sum(f.size for f in files) > QUICK_SCAN_BYTES:
            self._summaries |= claims
            self._claimed.update(claims)
        self._scan_all(self._lacking())
        for slot in self.scanned & claims.keys():
            claim, index = self._claim(slot), self._at_hand(slot)
            if claim and index and not np.array_equal(claim.offsets, index.offsets):
                problems[self._sidecars[slot].url] = "its lines are not the file's records"
        warn_of_unusable(problems)

    def _read_text(
        self, slots: list[int], published: dict[str, StoredFile], problems: dict[str, str]
    ) -> dict[int, IndexSummary]:
        storage = self._copies.storage
        sidecars = find_sidecars(storage, self.files, published)
        claims = {}

        def read(slot: int) -> None:
            if (sidecar := sidecars[slot]) is None:
                return
            try:
                index = Index(read_sidecar(storage, sidecar, self.files[slot]))
            except UnusableIndexError as problem:
                problems[sidecar.url] = str(problem)
                return
            claims[slot], self._sidecars[slot] = index.summary, sidecar

        in_parallel(read, [slot for slot in slots if sidecars[slot]], _REQUESTS_AT_ONCE)
        return claims

    def _scan_all(self, slots: list[int]) -> None:
        stop, shown = threading.Event(), Counter[int]()
        total = sum(self.files[slot].size for slot in slots)
        with progress("Indexing", total, in_bytes=True) as advance:

            def build(slot: int, wait: bool) -> None:
                file = self.files[slot]

                def watch(length: int, _: bool = False) -> None:
                    if stop.is_set():
                        raise Stopped
                    length = min(length, file.size - shown[slot])
                    shown[slot] += length
                    advance(length)

                with self._store.building(file, wait=wait) as ours:
                    if ours:
                        self._note(slot, self._load(slot) or self._scan(slot, watch))
                        watch(file.size)

            # Passing over the files that other processes are scanning divides the work among us.
            in_parallel(lambda slot: build(slot, False), slots, SCANS_AT_ONCE, stop)
            in_parallel(lambda slot: build(slot, True), self._lacking(), SCANS_AT_ONCE, stop)


def _with_newest(indexes: dict[int, Index], slot: int, index: Index) -> dict[int, Index]:
    """The latest entries that fit in a bounded memory. A new dict, so threads need no lock."""
    kept, records = {slot: index}, len(index.offsets)
    for other, older in indexes.copy().items():
        # Each is counted as 4,000 records or more, which also bounds the work done here.
        records += max(len(older.offsets), 4000)
        if records > _RECENT_RECORDS:
            break
        kept.setdefault(other, older)
    return kept
