"""The `DataFile` that formats read, which downloads as little as their reads allow."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

from xla_data._blocks.copies import Copies, stamped
from xla_data._blocks.format import DataFile
from xla_data._parallel import read_ahead
from xla_data._storage.backend import changed
from xla_data._storage.cache_space import CacheFullError
from xla_data._storage.files import StoredFile
from xla_data._storage.inflate import InflateError
from xla_data._storage.seekable import open_seekable
from xla_data._storage.store import RANGE_BYTES

_CHUNK_BYTES = 512 << 10
_LEAST_REQUEST_BYTES = 1024
_MOST_REQUESTS = 8
"""Enough for a header and a footer. A format that asks more often is walking through the file."""
_SPOOL_BYTES = 16 << 20


class OpenDataFile(DataFile):
    """For one thread. Without `keep`, nothing that it downloads goes to the cache."""

    def __init__(
        self, copies: Copies, file: StoredFile, compressed: bool | None = None, *, keep: bool = True
    ) -> None:
        self.url, self.version = file.url, stamped(file).version
        self.has_read_sibling = False
        self._copies, self._file, self._compressed, self._keep = copies, file, compressed, keep
        self._closing = contextlib.ExitStack()
        self._position = self._requests = 0
        self._size: int | None = None
        self._path: str | None = None
        self._stream: IO[bytes] | None = None
        """All of the file, once there is need for it."""
        self._spool = self._closing.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))  # noqa: SIM115
        self._spooled: list[tuple[int, int, int]] = []
        """The start and stop of each range that was fetched, and its place in the spool."""

    @property
    def compressed(self) -> bool:
        if self._compressed is None:
            self._compressed = self._copies.is_compressed(self._file)
        return self._compressed

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = os.path.getsize(self.local_path()) if self.compressed else self._file.size
        return self._size

    def chunks(self) -> Iterator[bytes]:
        path = None
        # Streaming the file instead lets the format tell at which row its compression breaks.
        with contextlib.suppress(InflateError):
            path = self._copy()
        size = 0
        with contextlib.closing(self._chunks_of(path)) as chunks:
            for chunk in chunks:
                size += len(chunk)
                yield chunk
        self._size = size

    def _chunks_of(self, path: str | None) -> Any:
        if path is None:
            yield from self._copies.chunks(self._file, self._note_compression)
            return
        with open(path, "rb", buffering=0) as stream:
            yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")

    def local_path(self) -> str:
        if (path := self._copy()) is None:
            temporary = self._closing.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
            temporary.writelines(self._copies.chunks(self._file, self._note_compression))
            temporary.flush()
            path = self._path = temporary.name
        return path

    def sibling(self, name: str) -> DataFile | None:
        self.has_read_sibling = True
        file = self._copies.storage.find(f"{self.url.rpartition('/')[0]}/{name}")
        return self._closing.enter_context(OpenDataFile(self._copies, file)) if file else None

    def fetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Downloads these ranges at once, unless the whole file is on this host."""
        if self.compressed or self._copy(download=False):
            return
        parts = [
            (first, min(first + RANGE_BYTES, stop))
            for start, stop in ranges
            for first in range(start, stop, RANGE_BYTES)
        ]
        download = read_ahead(
            lambda part: self._copies.read(self._file, *part), parts, lambda part: part[1] - part[0]
        )
        with contextlib.closing(download):
            for (start, _), data in zip(parts, download, strict=True):
                self._add_to_spool(start, data)

    def check_unchanged(self) -> None:
        """Reads of a local file are not tied to its version, as those of an object are."""
        if self._file.is_local and self._copies.storage.find(self.url) != self._file:
            raise changed(self._file, "changed")

    def _note_compression(self, compressed: bool) -> None:
        self._compressed = compressed

    def _copy(self, download: bool = True) -> str | None:
        """The path of all the inflated bytes. None if the cache neither has them nor takes them."""
        copies, file = self._copies, self._file
        if self._path is None and not copies.is_remote(file) and not self.compressed:
            self._path = file.url
        if self._path is None:
            pin = copies.find(file)
            if pin is None and download and self._keep:
                self._keep = False
                with contextlib.suppress(CacheFullError):
                    pin = copies.fetch(file, on_sniff=self._note_compression)
            if pin is not None:
                self._path = self._closing.enter_context(pin).path
        return self._path

    def _add_to_spool(self, start: int, data: bytes) -> None:
        self._spooled.append((start, start + len(data), self._spool.seek(0, io.SEEK_END)))
        self._spool.write(data)

    def _read_some(self, stop: int) -> bytes:
        """At least one of the bytes from the position up to `stop`."""
        position = self._position
        if self._stream is not None:
            self._stream.seek(position)
            return self._stream.read(stop - position)
        for start, end, place in self._spooled:
            if start <= position < end:
                self._spool.seek(place + position - start)
                return self._spool.read(min(stop, end) - position)
        self._requests += 1
        if self.compressed or self._copy(download=self._requests > _MOST_REQUESTS):
            self._stream = self._closing.enter_context(open(self.local_path(), "rb"))  # noqa: SIM115
        elif self._requests > _MOST_REQUESTS:
            self._stream = self._closing.enter_context(
                open_seekable(self._copies.storage, self._file)
            )
        else:
            end = max(stop, position + _LEAST_REQUEST_BYTES)
            end = min([end, *(start for start, _, _ in self._spooled if start > position)])
            self._add_to_spool(position, self._copies.read(self._file, position, end))
        return self._read_some(stop)

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self._position + size, self.size)
        parts = []
        while self._position < stop:
            if not (part := self._read_some(stop)):
                raise changed(self._file, "was cut short")
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    read1 = read

    def readline(self, size: int | None = -1) -> bytes:
        line = bytearray()
        while not line.endswith(b"\n") and len(line) != size:
            wanted = max(len(line), 1024)
            part = self.read(wanted if size is None or size < 0 else min(wanted, size - len(line)))
            if not part:
                break
            end = part.find(b"\n") + 1 or len(part)
            line += part[:end]
            self._position -= len(part) - end
        return bytes(line)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = self.size if whence == io.SEEK_END else self._position * (whence == io.SEEK_CUR)
        if base + offset < 0:
            raise OSError(f"Cannot seek to before the start of {self.url}")
        self._position = int(base + offset)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._closing.close()
        super().close()
