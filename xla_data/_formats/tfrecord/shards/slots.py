"""The units in which records are cached: whole files, or slices of files too large for that."""

import os
from collections.abc import Generator
from contextlib import closing, suppress

import numpy as np

from xla_data._formats.tfrecord.copies import Copies, Watcher
from xla_data._formats.tfrecord.index.format import Index, Offsets
from xla_data._formats.tfrecord.index.index_set import IndexSet
from xla_data._order.lanes import slice_counts
from xla_data._storage.file_cache import Pin, key_of


class Slots:
    """One slot for each file. A slot's offsets count from the start of its copy."""

    def __init__(self, indexes: IndexSet, copies: Copies) -> None:
        self._indexes, self._copies = indexes, copies
        self.cache = copies.cache
        self.files = indexes.files
        self.counts = indexes.counts

    @property
    def in_place(self) -> dict[int, Index]:
        """The plain local files met so far, which need no copy."""
        return self._indexes.in_place

    def known(self, slot: int) -> Index | None:
        """As `exact`, if that needs no scan."""
        return self._indexes.known(slot)

    def exact(self, slot: int, watcher: Watcher | None = None) -> Index:
        return self._indexes.exact(slot, watcher)

    def key(self, slot: int) -> str:
        return self._copies.key(self.files[slot])

    def find(self, slot: int) -> Pin | None:
        return self._copies.find(self.files[slot])

    def fetch(self, slot: int, due: float | None, watcher: Watcher | None = None) -> Pin:
        size = self._indexes.copy_size(slot)
        return self._copies.fetch(self.files[slot], size, due=due, watcher=watcher)

    def chunks(self, slot: int, watcher: Watcher | None = None) -> Generator[bytes, None, None]:
        """What a copy holds, read from the file itself."""
        return self._copies.chunks(self.files[slot], watcher)

    def read(self, slot: int, start: int, stop: int) -> bytes:
        """Of a plain file."""
        return self._copies.storage.read(self.files[slot], start, stop)

    def discard_if_damaged(self, slot: int) -> bool:
        return self._copies.discard_if_damaged(self.files[slot])


class SlicedSlots(Slots):
    """`slices` slots for each file, all of which must be plain and remote."""

    def __init__(self, indexes: IndexSet, copies: Copies, slices: int) -> None:
        super().__init__(indexes, copies)
        self._slices = slices
        self.files = [file for file in indexes.files for _ in range(slices)]
        self.counts = slice_counts(indexes.counts, slices)
        self._stops = np.cumsum(self.counts.reshape(-1, slices), axis=1).ravel()
        self._doubted: dict[int, int] = {}
        """The checksum of each slice's last copy in which a record was bad."""

    def _records(self, slot: int) -> tuple[int, int]:
        return int(self._stops[slot] - self.counts[slot]), int(self._stops[slot])

    def _offsets(self, slot: int, watcher: Watcher | None = None) -> Offsets:
        """Counted from the start of the file."""
        first, stop = self._records(slot)
        return self._indexes.exact(slot // self._slices, watcher).offsets[first : stop + 1]

    def known(self, slot: int) -> Index | None:
        return self.exact(slot) if self._indexes.known(slot // self._slices) else None

    def exact(self, slot: int, watcher: Watcher | None = None) -> Index:
        offsets = self._offsets(slot, watcher)
        return Index(offsets - offsets[0])

    def key(self, slot: int) -> str:
        return key_of(self.files[slot], "records {}:{}".format(*self._records(slot)))

    def find(self, slot: int) -> Pin | None:
        return self.cache._lookup(self.key(slot))

    def fetch(self, slot: int, due: float | None, watcher: Watcher | None = None) -> Pin:
        size = self.exact(slot, watcher).summary.data_bytes
        return self.cache._fetch(self.key(slot), lambda: self.chunks(slot, watcher), size, due=due)

    def chunks(self, slot: int, watcher: Watcher | None = None) -> Generator[bytes, None, None]:
        start, stop = self._offsets(slot, watcher)[[0, -1]].tolist()
        with closing(self._copies.storage.chunks(self.files[slot], start, stop)) as chunks:
            for chunk in chunks:
                if watcher is not None:
                    watcher(len(chunk), False)
                yield chunk

    def read(self, slot: int, start: int, stop: int) -> bytes:
        base = int(self._offsets(slot)[0])
        return super().read(slot, base + start, base + stop)

    def discard_if_damaged(self, slot: int) -> bool:
        # An object's CRC32C cannot vouch for a slice, so a bad record earns a second download.
        # Only the same bytes twice over show that the damage is in the object.
        if pin := self.find(slot):
            with pin, suppress(OSError):
                if self._doubted.get(slot) != (checksum := pin.checksum()):
                    self._doubted[slot] = checksum
                    os.unlink(pin.path)
        return self.cache._discard(self.key(slot))
