"""Whole copies of remote or compressed files, inflated, in a `FileCache`."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError

import psutil

from xla_data._blocks.format import BaseFormat
from xla_data._errors import UsageError
from xla_data._parallel import cancellation
from xla_data._storage.file_cache import FileCache, Pin, default_cache, key_of
from xla_data._storage.files import StoredFile
from xla_data._storage.inflate import InflateError, inflate
from xla_data._storage.store import Storage
from xla_data._timing import count

HEAD_BYTES = 1024

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\w*|ceph|lustre|gpfs|beegfs|wekafs|afs|gcsfuse"
    r"|fuse(?!blk|\.(fuse-overlayfs|squashfuse|snapfuse|mergerfs|lxcfs))(\..*)?"
)


def mounts() -> list[tuple[str, str]]:
    """Each mount's folder and type, the innermost and latest first."""
    found = [(each.mountpoint, each.fstype) for each in psutil.disk_partitions(all=True)]
    return sorted(found, key=lambda mount: len(mount[0]))[::-1]


def on_network(files: list[StoredFile]) -> set[str]:
    """The paths among `files` that lie on gcsfuse, NFS or the like."""
    table = [
        (folder.rstrip("/") + "/", bool(_NETWORK.fullmatch(kind))) for folder, kind in mounts()
    ]
    if not any(remote for _, remote in table):
        return set()
    real_folder = functools.cache(os.path.realpath)

    def is_remote(path: str) -> bool:
        folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
        real = real_folder(folder) + "/"
        return next((remote for mount, remote in table if real.startswith(mount)), False)

    return {file.url for file in files if file.is_local and is_remote(file.url)}


def stamped(file: StoredFile) -> StoredFile:
    """`file`, with a version that also changes when a rewrite restores its size and mtime."""
    if file.is_local:
        with contextlib.suppress(OSError):
            version = f"{file.version}-{os.stat(file.url).st_ctime_ns}"
            return dataclasses.replace(file, version=version)
    return file


class Copies:
    """With `salvage`, a file whose compression is damaged gets a copy of what can be inflated."""

    def __init__(
        self,
        storage: Storage,
        cache: FileCache | None,
        format: BaseFormat,
        files: list[StoredFile],
        *,
        salvage: bool = False,
    ) -> None:
        if not isinstance(cache, FileCache | None):
            raise UsageError(
                f"cache must be a FileCache or None, not {cache!r}. "
                "Pass cache=FileCache(folder, limit='200GB')."
            )
        self.storage, self.format, self._salvage = storage, format, salvage
        self.cache = cache or default_cache()
        self.cache._sweep_once()
        self._mounted = on_network(files)

    def is_remote(self, file: StoredFile) -> bool:
        return not file.is_local or file.url in self._mounted

    def keys(self, file: StoredFile) -> list[str]:
        forms = ["records", "salvaged"] if self._salvage else ["records"]
        return [key_of(stamped(file), form) for form in forms]

    def find(self, file: StoredFile) -> Pin | None:
        return next(filter(None, map(self.cache._lookup, self.keys(file))), None)

    def fetch(
        self,
        file: StoredFile,
        size: int | None = None,
        on_sniff: Callable[[bool], None] | None = None,
    ) -> Pin:
        """The copy, made now if need be. Raises CacheFullError where there is no room."""
        if self._salvage and (pin := self.find(file)):
            return pin
        keys, reserve = self.keys(file), size or file.size
        try:
            return self.cache._fetch(
                keys[0], lambda: self._inflated(file, on_sniff), reserve=reserve
            )
        except InflateError:
            if not self._salvage:
                raise
            return self.cache._fetch(keys[1], lambda: self.chunks(file, on_sniff), reserve=reserve)

    def chunks(
        self, file: StoredFile, on_sniff: Callable[[bool], None] | None = None
    ) -> Generator[bytes, None, None]:
        """What a copy holds, from the file itself. `on_sniff` hears whether it is compressed."""
        try:
            yield from self._inflated(file, on_sniff)
        except InflateError:
            if not self._salvage:
                raise
            # A stray byte reads as a record cut short, so the loss shows even between records.
            yield b"\xff"

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        return b"".join(self.stream(file, start, stop))

    def stream(self, file: StoredFile, start: int, stop: int) -> Iterator[bytes]:
        """Stored bytes, from the file itself."""
        if file.url in self._mounted:
            count("bytes_downloaded", stop - start)
        return self.storage.stream(file, start, stop)

    def is_compressed(self, file: StoredFile) -> bool:
        return (
            file.gzip_encoded or self._compression(self.read(file, 0, HEAD_BYTES), file) is not None
        )

    def _compression(self, head: bytes, file: StoredFile) -> str | None:
        if getattr(self.format, "whole_files", False):
            return None
        return self.format.compression(head[:HEAD_BYTES], file.url)

    def _inflated(
        self, file: StoredFile, on_sniff: Callable[[bool], None] | None
    ) -> Generator[bytes, None, None]:
        with contextlib.closing(self.storage.contents(file)) as stored:
            head = b""
            while len(head) < HEAD_BYTES and (chunk := next(stored, None)) is not None:
                head += chunk
            kind, chunks = self._compression(head, file), itertools.chain([head], stored)
            if on_sniff is not None:
                on_sniff(kind is not None or file.gzip_encoded)
            try:
                for chunk in chunks if kind is None else inflate(chunks, kind, file.url):  # type: ignore[arg-type]
                    if cancellation().is_set():
                        raise CancelledError
                    yield chunk
            except InflateError:
                # If the bytes were damaged in transit, the object's checksum says so at their end.
                if file.crc32c is not None:
                    for _ in stored:
                        pass
                raise
