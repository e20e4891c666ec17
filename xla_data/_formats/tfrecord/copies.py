"""Plain local copies of remote or compressed record files, kept in a `FileCache`."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Generator, Iterator

from xla_data._errors import UsageError
from xla_data._formats.tfrecord.compression import sniff
from xla_data._storage.file_cache import FileCache, Pin, default_cache, key_of
from xla_data._storage.files import StoredFile
from xla_data._storage.inflate import InflateError, inflate
from xla_data._storage.store import Storage

Watcher = Callable[[int, bool], None]
"""Hears each stored chunk's length and whether the file is compressed. It may raise, to stop."""


def stamped(file: StoredFile) -> StoredFile:
    """`file`, with a version that also changes when a rewrite restores its size and mtime."""
    if file.is_local:
        with contextlib.suppress(OSError):
            version = f"{file.version}-{os.stat(file.url).st_ctime_ns}"
            return dataclasses.replace(file, version=version)
    return file


def _plain_chunks(
    storage: Storage, file: StoredFile, watcher: Watcher | None
) -> Generator[bytes, None, None]:
    """The file's framed records, with all compression undone."""
    with contextlib.closing(storage.contents(file)) as stored:
        kind, chunks = sniff(stored, file.url)

        def watched() -> Iterator[bytes]:
            for chunk in chunks:
                if watcher is not None:
                    watcher(len(chunk), kind is not None or file.gzip_encoded)
                yield chunk

        try:
            yield from watched() if kind is None else inflate(watched(), kind, file.url)
        except InflateError:
            # If the bytes were damaged on their way, the object's checksum says so at their end.
            if file.crc32c is not None:
                for _ in watched():
                    pass
            raise


class Copies:
    """With `salvage`, a file whose compression is damaged gets a copy of what can be inflated."""

    def __init__(
        self, storage: Storage, cache: FileCache | None = None, *, salvage: bool = False
    ) -> None:
        if not isinstance(cache, FileCache | None):
            raise UsageError(
                f"cache must be a FileCache or None, not {cache!r}. "
                "Pass cache=FileCache(folder, limit='200GB')."
            )
        self.storage = storage
        self.cache = cache or default_cache()
        self.cache._sweep_once()
        self.salvage = salvage

    def key(self, file: StoredFile, *, salvaged: bool = False) -> str:
        return key_of(stamped(file), "salvaged" if salvaged else "records")

    def find(self, file: StoredFile) -> Pin | None:
        pin = self.cache._lookup(self.key(file))
        if pin is None and self.salvage:
            return self.cache._lookup(self.key(file, salvaged=True))
        return pin

    def fetch(
        self,
        file: StoredFile,
        size: int | None = None,
        *,
        due: float | None = None,
        watcher: Watcher | None = None,
    ) -> Pin:
        """The copy, made now if need be. `size` and `due` are as for `FileCache._fetch`."""
        if not self.salvage:
            return self._fetch(file, size, due, watcher)
        try:
            return self.find(file) or self._fetch(file, size, due, watcher)
        except InflateError:
            key = self.key(file, salvaged=True)
            return self.cache._fetch(key, lambda: self.chunks(file, watcher), due=due)

    def _fetch(
        self, file: StoredFile, size: int | None, due: float | None, watcher: Watcher | None
    ) -> Pin:
        return self.cache._fetch(
            self.key(file), lambda: _plain_chunks(self.storage, file, watcher), size, due=due
        )

    def chunks(
        self, file: StoredFile, watcher: Watcher | None = None
    ) -> Generator[bytes, None, None]:
        """What a copy holds, read from the file itself."""
        try:
            yield from _plain_chunks(self.storage, file, watcher)
        except InflateError:
            if not self.salvage:
                raise
            # A stray byte reads as a record cut short, so the loss shows even between records.
            yield b"\xff"

    def discard_if_damaged(self, file: StoredFile) -> bool:
        """Whether the copy is gone, because it no longer held what was downloaded."""
        keys = [self.key(file), self.key(file, salvaged=True)]
        return all([self.cache._discard(key) for key in keys])  # noqa: C419 (checks both)
