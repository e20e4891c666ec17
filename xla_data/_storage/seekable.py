"""A stored file as an ordinary binary file, for code that wants to seek and to read a little."""

import io
from collections.abc import Generator
from typing import Any, BinaryIO, cast

from xla_data._storage import store
from xla_data._storage.files import StoredFile
from xla_data._storage.store import Storage


def open_seekable(storage: Storage, file: StoredFile) -> BinaryIO:
    """Small reads cost no requests: they come from large ranges, fetched ahead."""
    if file.gzip_encoded:
        return io.BytesIO(storage.read(file))
    return cast(BinaryIO, io.BufferedReader(_RangeReader(storage, file)))


class _RangeReader(io.RawIOBase):
    def __init__(self, storage: Storage, file: StoredFile) -> None:
        self.name = file.url
        self._storage, self._file = storage, file
        self._position = 0
        self._chunks: Generator[bytes, None, None] | None = None
        self._chunk, self._chunk_start = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek to before the start of {self.name}")
        self._position = position
        return position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(store.RANGE_BYTES), b""))

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not 0 <= self._position - self._chunk_start < len(self._chunk):
            self._fetch(self._position - self._position % store.RANGE_BYTES)
        target = memoryview(buffer).cast("B")
        piece = memoryview(self._chunk)[self._position - self._chunk_start :][: len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _fetch(self, start: int) -> None:
        if start != self._chunk_start + len(self._chunk):
            self._stop()
        # Taken out meanwhile, so that a read after a failure starts afresh.
        chunks, self._chunks = self._chunks or self._storage.chunks(self._file, start), None
        self._chunk, self._chunk_start = next(chunks), start
        self._chunks = chunks

    def _stop(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
            self._chunks = None

    def close(self) -> None:
        self._stop()
        super().close()
