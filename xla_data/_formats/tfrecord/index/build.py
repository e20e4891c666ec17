"""Builds indexes by walking each file's record headers."""

import contextlib
from collections.abc import Generator, Iterable
from dataclasses import dataclass

import numpy as np

from xla_data._formats.tfrecord.copies import Copies, Watcher
from xla_data._formats.tfrecord.framing import Damage, walk
from xla_data._formats.tfrecord.index.format import Index, Offsets
from xla_data._formats.tfrecord.reader import compression_of
from xla_data._storage.file_cache import CacheFullError, Pin
from xla_data._storage.files import StoredFile
from xla_data._storage.inflate import InflateError
from xla_data._storage.store import with_second_try

SCANS_AT_ONCE = 8
_CHUNK_BYTES = 512 << 10


class Stopped(Exception):
    """Ends a scan or a download whose result nobody wants any more."""


@dataclass(frozen=True)
class IndexTask:
    """Gives one file's index. It pickles, so that it can run on another machine.

    With `fill_cache`, a remote or compressed file is left in the cache, where there is room.
    """

    copies: Copies
    fill_cache: bool = True

    def __call__(self, file: StoredFile, watcher: Watcher | None = None) -> Index:
        storage = self.copies.storage
        compressed = compression_of(storage, file) is not None if file.is_local else None

        def watch(length: int, is_compressed: bool) -> None:
            nonlocal compressed
            compressed = is_compressed
            if watcher is not None:
                watcher(length, is_compressed)

        pin = None
        if self.fill_cache and compressed is not False and file.size <= self.copies.cache._limit:
            # Streaming the file instead tells at which record its compression breaks.
            with contextlib.suppress(CacheFullError, InflateError):
                pin = self.copies.fetch(file, watcher=watch)

        def scan() -> tuple[Offsets, bool]:
            source = _read(pin) if pin else self.copies.chunks(file, watch)
            with contextlib.closing(source) as chunks:
                return _scan(chunks, file.url, self.copies.salvage)

        offsets, damaged = scan() if pin or file.is_local else with_second_try(scan)
        if compressed is None:
            # The size goes first, since no checksum covers a read of the file's first bytes.
            inflated = file.gzip_encoded or (pin is not None and pin.size != file.size)
            compressed = inflated or compression_of(storage, file) is not None
        return Index(offsets, compressed, damaged)


def _read(pin: Pin) -> Generator[bytes, None, None]:
    with pin, open(pin.path, "rb", buffering=0) as stream:
        while chunk := stream.read(min(_CHUNK_BYTES, pin.size + 1)):
            yield chunk


def _scan(chunks: Iterable[bytes], url: str, tolerant: bool) -> tuple[Offsets, bool]:
    """A stretch of damage counts as one record. At the file's end it has no bytes."""
    starts: list[Offsets] = []
    end, damaged = 0, False
    # Payloads are checked each time they are read, which a check here could not replace.
    for item in walk(chunks, url, check_payloads=False):
        if not isinstance(item, Damage):
            starts.append(item.position + item.offsets[:-1])
            end = item.position + int(item.offsets[-1])
        elif tolerant:
            starts.append(np.array([item.offset]))
            end, damaged = item.offset, True
        else:
            raise item.error
    return np.concatenate([*starts, [end]]).astype(np.int64), damaged
