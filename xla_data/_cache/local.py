"""Segments in a local folder, and the table that finds a sample in them.

Each process appends to segments of its own and follows the others' tables of contents, so writers
need no lock between them and none can leave the folder in a bad state by dying.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xla_data._cache import segment
from xla_data._cache.segment import CONTENTS, PACKED_CONTENTS, SEGMENT, Entries, SegmentWriter
from xla_data._cache.store import Damage, Found, Mask, Store, T, checked
from xla_data._native import _core
from xla_data._order.order import Indices
from xla_data._timing import count

SEGMENT_BYTES = 256 << 20
_WRITE_BYTES = 1 << 20
"""Framing this much at a time keeps the copy in the CPU's cache until it is written."""
_PLACE = np.dtype([("slot", "<u8"), ("start", "<u4"), ("size", "<u4")])
_REASONS = {
    "length_crc": "the checksum of its length does not match",
    "payload_crc": "its checksum does not match",
    "truncated": "the file is cut short",
    "gone": "the file is gone",
}


@dataclass
class _Segment:
    slot: int
    path: str
    """Without a suffix."""
    followed: int = 0
    """Bytes of its table of contents that have been read."""
    end: int = 0
    """Of the last sample known."""


class LocalStore(Store):
    """Takes 16 bytes of memory for each sample."""

    def __init__(self, folder: str, length: int) -> None:
        self._folder = folder
        self.opened = time.monotonic()
        self.count = self.size = 0
        """The samples and bytes that are known to be stored."""
        # Untyped rows, which NumPy moves in one piece rather than field by field.
        self._places = np.zeros(length, f"V{_PLACE.itemsize}")
        self._words = self._places.view(np.int64)
        self._files = _core.Files()
        self._segments: dict[str, _Segment] = {}
        self._names: list[str] = []
        self._growing: list[_Segment] = []
        self._listed_at: int | None = None
        self._damaged = ""
        """The latest segment seen to hold damage."""
        self._start_process()
        _stores.add(self)

    def _start_process(self) -> None:
        self._lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._writer: SegmentWriter | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStore, (self._folder, len(self._places))

    def stored(self) -> Mask:
        self._refresh()
        return self._places.view(_PLACE)["size"] != 0

    def missing(self, indices: Indices, *, look: bool = False) -> Mask:
        if look:
            self._refresh()
        return self._look_up(indices)["size"] == 0

    def sizes(self, indices: Indices) -> Indices:
        return self._look_up(indices)["size"].astype(np.int64)

    def read_all(self, indices: Indices, consume: Callable[[_core.Selection], T]) -> T | None:
        try:
            return self._read(indices, consume)
        except _core.RecordError:
            return None

    def read_each(self, indices: Indices) -> list[Found]:
        places = self._look_up(indices)
        if not places["size"].all():
            self._refresh()
            places = self._look_up(indices)
        found: list[Found] = [None] * len(indices)
        rows = np.flatnonzero(places["size"])
        if not len(rows):
            return found
        payloads: list[bytes | Damage]
        try:
            payloads = [*self._read(indices[rows], _core.payloads)]
        except _core.RecordError:
            payloads = [self._read_one(indices[row : row + 1]) for row in rows]
        slots = places["slot"][rows].tolist()
        for row, slot, payload in zip(rows.tolist(), slots, payloads, strict=True):
            name = self._names[slot]
            if isinstance(payload, bytes):
                payload = checked(int(indices[row]), payload, name + SEGMENT)
            if isinstance(payload, Damage):
                self._damaged = max(self._damaged, name)
            found[row] = payload
        return found

    def lock_folder(self) -> str:
        return self._folder

    def append(self, indices: Indices, payloads: list[bytes]) -> None:
        with self._write_lock:
            try:
                for run in _runs(payloads):
                    writer = self._open_writer()
                    writer.append(indices[run], payloads[run])
            except BaseException:
                self._writer = None  # Nothing may follow half a record.
                raise
        self._refresh()

    def _look_up(self, indices: Indices) -> NDArray[Any]:
        with self._lock:
            return self._places.take(indices).view(_PLACE)

    def _read(self, indices: Indices, consume: Callable[[_core.Selection], T]) -> T:
        result = consume(self._files.extents(self._words, indices))
        # By the mean size, which is exact over an epoch.
        count("bytes_read", len(indices) * self.size // max(self.count, 1))
        return result

    def _read_one(self, index: Indices) -> bytes | Damage:
        try:
            return self._read(index, _core.payloads)[0]
        except _core.RecordError as error:
            _, code, detail = error.args
            slot, start, _ = self._look_up(index).item()
            path = os.path.join(self._folder, self._names[slot] + SEGMENT)
            return Damage(f"{path} at byte {start}: {_REASONS.get(code, detail or code)}")

    def _open_writer(self) -> SegmentWriter:
        writer = self._writer
        # A repair must get a later name than the damage has.
        if writer is None or writer.size >= SEGMENT_BYTES or writer.name <= self._damaged:
            self._refresh()
            writer = self._writer = SegmentWriter(self._folder, segment.next_name(self._names))
        return writer

    def _refresh(self) -> None:
        with self._lock:
            for known in self._growing:
                self._follow(known)
            for name in self._new_names():
                self._open_segment(name)
            self._growing = [known for known in self._growing if known.end < SEGMENT_BYTES]

    def _new_names(self) -> list[str]:
        try:
            changed = os.stat(self._folder).st_mtime_ns
            if changed == self._listed_at:
                return []
            settled = time.time_ns() - changed > 2e9  # Timestamps are coarse.
            files = os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        self._listed_at = changed if settled else None
        names = {file.removesuffix(SEGMENT) for file in files if file.endswith(SEGMENT)}
        return sorted(name for name in names - self._segments.keys() if name[0] != ".")

    def _open_segment(self, name: str) -> None:
        new = _Segment(len(self._names), os.path.join(self._folder, name))
        self._files.attach(new.slot, os.fsencode(new.path + SEGMENT))
        self._names.append(name)
        self._growing.append(new)
        self._follow(new)
        with contextlib.suppress(OSError), open(new.path + PACKED_CONTENTS, "rb") as file:
            size = os.path.getsize(new.path + SEGMENT)
            self._enter(new, segment.unpack_entries(file.read()), size)
        # Samples that a killed writer never listed, or that a damaged table no longer does.
        with contextlib.suppress(OSError), open(new.path + SEGMENT, "rb") as file:
            start = file.seek(new.end)
            for entries in segment.salvage(file.read(), start):
                self._enter(new, entries, file.tell())
        self._segments[name] = new

    def _follow(self, known: _Segment) -> None:
        with contextlib.suppress(OSError):
            listed = os.stat(known.path + CONTENTS).st_size
            if listed <= known.followed:
                return
            size = os.stat(known.path + SEGMENT).st_size
            with open(known.path + CONTENTS, "rb", buffering=0) as file:
                while known.followed < listed:
                    wanted = min(segment.CONTENTS_BLOCK, listed - known.followed)
                    entries, used = segment.parse_entries(
                        os.pread(file.fileno(), wanted, known.followed)
                    )
                    if not used:
                        return
                    self._enter(known, entries, size)
                    known.followed += used

    def _enter(self, known: _Segment, entries: Entries, file_size: int) -> None:
        rows = entries["index"].astype(np.int64)
        ends = entries["start"].astype(np.int64) + entries["size"]
        sound = (rows >= 0) & (rows < len(self._places)) & (ends <= file_size)
        if not sound.all():
            entries, rows, ends = entries[sound], rows[sound], ends[sound]
        self.count += int((self._places.take(rows).view(_PLACE)["size"] == 0).sum())
        self.size += int(entries["size"].sum())
        entries["index"] = known.slot  # Which turns an entry into a place.
        self._places.put(rows, entries.view(self._places.dtype))
        known.end = int(ends.max(initial=known.end))


def _runs(payloads: list[bytes]) -> Iterator[slice]:
    start = size = 0
    for stop, payload in enumerate(payloads, 1):
        size += len(payload)
        if size >= _WRITE_BYTES or stop == len(payloads):
            yield slice(start, stop)
            start, size = stop, 0


_stores: "weakref.WeakSet[LocalStore]" = weakref.WeakSet()


def _after_fork() -> None:
    for store in _stores:
        store._start_process()


os.register_at_fork(after_in_child=_after_fork)
