"""One segment: framed payloads in NAME.seg, and in NAME.toc the list of where each lies.

Both files only grow, and the samples are written before their entries. A table of contents is
therefore never ahead of its segment, and whatever it lacks can be found by scanning. A segment
in a bucket is written once, and has the smaller NAME.ztoc instead, which every host downloads.
"""

import os
import secrets
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xla_data._cache.codec.layout import INDEX
from xla_data._native import _core
from xla_data._order.order import Indices

SEGMENT, CONTENTS, PACKED_CONTENTS = ".seg", ".toc", ".ztoc"
FRAMING = 16
ENTRY = np.dtype([("index", "<u8"), ("start", "<u4"), ("size", "<u4")])
Entries = NDArray[Any]

_ENTRIES_PER_RECORD = 1 << 16
CONTENTS_BLOCK = 2 * _ENTRIES_PER_RECORD * ENTRY.itemsize
"""A read of this many bytes holds at least one whole record of a table of contents."""


def next_name(names: Iterable[str]) -> str:
    """One that sorts after these. Where a sample is stored twice, the later name wins."""
    numbers = [int(name[:8]) for name in names if name[:8].isdigit()]
    return f"{max(numbers, default=0) + 1:08d}-{secrets.token_hex(6)}"


def entries_for(indices: Indices, payloads: Sequence[bytes], start: int = 0) -> Entries:
    """The entries of these payloads, once framed end to end from `start` on."""
    sizes = np.fromiter(map(len, payloads), np.int64, len(payloads)) + FRAMING
    return _entries(indices, sizes.cumsum() - sizes + start, sizes)


def _entries(indices: NDArray[Any], starts: Indices, sizes: Indices) -> Entries:
    entries = np.empty(len(indices), ENTRY)
    entries["index"], entries["start"], entries["size"] = indices, starts, sizes
    return entries


def frame_entries(entries: Entries) -> bytes:
    starts = range(0, len(entries), _ENTRIES_PER_RECORD)
    return _core.frame([entries[at : at + _ENTRIES_PER_RECORD].tobytes() for at in starts])


def parse_entries(data: bytes) -> tuple[Entries, int]:
    """The entries in the sound records at the front of a table, and the bytes that they take."""
    offsets, _, _ = _core.scan(data)
    (raw,) = _core.gather(_select(data, offsets), ())
    return raw[: len(raw) - len(raw) % ENTRY.itemsize].view(ENTRY), int(offsets[-1])


def pack_entries(entries: Entries) -> bytes:
    """The steps between indices, then the sizes, as deflated planes of the bytes of int64."""
    steps = np.diff(entries["index"].astype(np.int64), prepend=0)
    words = np.concatenate([steps, entries["size"]]).astype("<i8")
    return zlib.compress(words.view(np.uint8).reshape(-1, 8).T.tobytes())


def unpack_entries(data: bytes) -> Entries:
    """No entries where the data is damaged."""
    try:
        planes = np.frombuffer(zlib.decompress(data), np.uint8).reshape(8, -1)
        steps, sizes = planes.T.copy().view("<i8").reshape(2, -1)
    except (zlib.error, ValueError):
        return np.empty(0, ENTRY)
    return _entries(steps.cumsum(), sizes.cumsum() - sizes, sizes)


def _select(data: bytes, offsets: Indices) -> _core.Selection:
    slots = np.zeros(len(offsets) - 1, np.int64)
    return _core.Selection.of_buffers([data], slots, offsets[:-1], np.diff(offsets))


def salvage(data: bytes, start: int = 0) -> Iterator[Entries]:
    """The entries of every sound record in a segment's bytes from `start` on, passing damage."""
    at = 0
    while at >= 0:
        rest = memoryview(data)[at:]
        offsets, why, size = _core.scan(rest)
        starts, sizes = offsets[:-1], np.diff(offsets)
        starts, sizes = starts[sizes > FRAMING + INDEX.size], sizes[sizes > FRAMING + INDEX.size]
        # The index follows the 12 bytes of length and checksum.
        places = starts[:, None] + 12 + np.arange(INDEX.size)
        indices = np.frombuffer(rest, np.uint8)[places].view("<u8")[:, 0]
        yield _entries(indices, starts + at + start, sizes)
        if why in ("end", "partial"):
            return
        at = _core.find_header(data, at + int(offsets[-1]) + (size if why == "payload_crc" else 1))


def payloads_in(data: bytes) -> list[bytes]:
    """Of the sound records at the front of these bytes."""
    return _core.payloads(_select(data, _core.scan(data)[0]))


class SegmentWriter:
    """Appends to a new segment, which no other process ever writes. It keeps no file open."""

    def __init__(self, folder: str, name: str) -> None:
        self.name = name
        self.size = self._listed = 0
        self._path = os.path.join(folder, name)
        for suffix in SEGMENT, CONTENTS:
            os.close(os.open(self._path + suffix, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))

    def append(self, indices: Indices, payloads: Sequence[bytes]) -> None:
        entries = frame_entries(entries_for(indices, payloads, self.size))
        self.size = _write(self._path + SEGMENT, _core.frame(payloads), self.size)
        self._listed = _write(self._path + CONTENTS, entries, self._listed)


def _write(path: str, data: bytes, start: int) -> int:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        done = 0
        while done < len(data):
            done += os.pwrite(descriptor, memoryview(data)[done:], start + done)
    finally:
        os.close(descriptor)
    return start + done
