"""Cuts a stream of bytes into blocks of whole records, and finds the way past damage."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xla_data._errors import StorageError, XlaDataError
from xla_data._formats.tfrecord.compression import HEADER_BYTES
from xla_data._formats.tfrecord.failures import explain
from xla_data._native import _core
from xla_data._storage.inflate import InflateError

FRAMING_BYTES = 16
"""What a record takes in a file beyond its payload."""

_SIFTED_AT_ONCE = 2048


@dataclass(frozen=True)
class Block:
    """Consecutive whole records of a file. Record i is `data[offsets[i]:offsets[i + 1]]`."""

    url: str
    data: bytes | memoryview
    offsets: NDArray[np.int64]
    first: int
    """The number, in its file, of the first record."""
    position: int
    """Where `data` starts in the file, after any inflating."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def selection(self, start: int = 0, stop: int | None = None) -> _core.Selection:
        starts = self.offsets[:-1][start:stop]
        sizes = self.offsets[1:][start:stop] - starts
        return _core.Selection.of_buffers([self.data], np.zeros_like(starts), starts, sizes)

    def cut(self, start: int, stop: int) -> "Block":
        offsets = self.offsets[start : stop + 1]
        return Block(self.url, self.data, offsets, self.first + start, self.position)

    def explain(self, error: _core.RecordError, start: int = 0) -> XlaDataError:
        """Words a failure of `selection(start, ...)` for the user."""
        row, code, detail = error.args
        offset = self.position + int(self.offsets[start + row])
        return explain(code, detail, self.url, self.first + start + row, offset)


@dataclass(frozen=True)
class Damage:
    """One unreadable stretch of a file.

    It counts as one record. Past a damaged header nobody can know how many it held, so later
    record numbers may be too low; byte offsets stay exact.
    """

    url: str
    code: str
    """A code of `_core.RecordError`, or "compression"."""
    record: int
    offset: int
    error: XlaDataError


def walk(
    chunks: Iterable[bytes],
    url: str,
    *,
    record: int = 0,
    position: int = 0,
    check_payloads: bool = True,
) -> Generator[Block | Damage, None, None]:
    """Every record and all damage in plain `chunks`, which start at this record and position."""
    source = _Source(iter(chunks), position)

    def damage(code: str) -> Damage:
        error = explain(code, "", url, record, source.position)
        return Damage(url, code, record, source.position, error)

    try:
        while source.fill(1):
            offsets, reason, size = _core.scan(source.data, check_payloads)
            if len(offsets) > 1:
                yield Block(url, source.data, offsets, record, source.position)
                record += len(offsets) - 1
                source.drop(int(offsets[-1]))
            if reason == "end" or (reason == "partial" and source.fill(size or HEADER_BYTES)):
                continue
            yield damage("truncated" if reason == "partial" else reason)
            if reason == "partial":
                return
            record += 1
            if reason == "payload_crc":
                source.drop(size)
            else:
                source.seek_header()
    except InflateError as failure:
        cause = str(failure).removeprefix(url)
        where = f"{url}, record {record} at byte {source.position} of the inflated data"
        yield Damage(url, "compression", record, source.position, InflateError(where + cause))
    except StorageError as failure:
        place = f"Reading stopped before record {record} at byte {source.position}."
        raise type(failure)(f"{failure} {place}") from failure.__cause__


def sift(block: Block, examine: Callable[[_core.Selection], object]) -> Iterator[Block | Damage]:
    """The block, cut around the records on which `examine` fails. It passes each other one once."""
    start = 0
    while start < len(block):
        # A few at a time, since the records after a failure have to be selected again.
        piece = block.cut(start, start + _SIFTED_AT_ONCE)
        damage = None
        # The failure that is reported need not be the first: names are decoded after the parse.
        while len(piece):
            try:
                examine(piece.selection())
                break
            except _core.RecordError as error:
                row, code, _ = error.args
                offset = piece.position + int(piece.offsets[row])
                damage = Damage(piece.url, code, piece.first + row, offset, piece.explain(error))
                piece = piece.cut(0, row)
        if len(piece):
            yield piece
        if damage is not None:
            yield damage
        start += len(piece) + (damage is not None)


class _Source:
    """The bytes that have arrived and are not yet used, which start at `position`."""

    def __init__(self, chunks: Iterator[bytes], position: int) -> None:
        self._chunks = chunks
        self._after = memoryview(b"")
        """What follows `data` in the latest chunk."""
        self.data = memoryview(b"")
        self.position = position

    def drop(self, count: int) -> None:
        self.data = self.data[count:]
        self.position += count

    def fill(self, size: int) -> bool:
        """Reads until `size` bytes are at hand. Memory follows what arrives, not what is asked."""
        pieces = [self.data] if self.data else []
        have = len(self.data)
        while have < size:
            if not self._after:
                if (chunk := next(self._chunks, None)) is None:
                    break
                self._after = memoryview(chunk)
                continue
            # Only a record that straddles two chunks is copied; the others are used where they lie.
            wanted = size - have if pieces else len(self._after)
            pieces.append(self._after[:wanted])
            self._after = self._after[wanted:]
            have += len(pieces[-1])
        if have > len(self.data):
            self.data = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
        return have >= size

    def seek_header(self) -> None:
        """Moves to the next sound header after the current byte, or to the end."""
        self.drop(1)
        while self.fill(HEADER_BYTES):
            found = _core.find_header(self.data)
            if found >= 0:
                return self.drop(found)
            self.drop(len(self.data) - HEADER_BYTES + 1)
            self.fill(len(self.data) + len(self._after))
        self.drop(len(self.data))
