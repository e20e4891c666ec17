"""The store of derived indexes: named bytes that can be computed again, but slowly."""

import contextlib
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from xla_data._errors import StorageError, XlaDataWarning
from xla_data._storage.file_cache import cache_root
from xla_data._storage.files import PathLike, StoredFile, basename, is_local, join, normalize
from xla_data._storage.locks import LockedFile
from xla_data._storage.store import Storage

Index = TypeVar("Index")

_LOCKS = 1024


class IndexStore:
    """Keeps one `kind` of index in `index_dir`, or without one in this host's cache folder.

    What a remote `index_dir` holds is copied to the host as it is read. The store knows no format:
    a `decode` function gets an index's bytes and URL, and returns None if they are damaged or
    stale. With `strict`, failing to write is an error rather than a warning.
    """

    def __init__(
        self,
        storage: Storage,
        index_dir: PathLike | None = None,
        kind: str = "indexes",
        *,
        strict: bool = False,
    ) -> None:
        self._storage = storage
        self.strict = strict
        self._on_host = join(cache_root(), kind)
        self.index_dir = None if index_dir is None else normalize(index_dir)
        self._warned = False

    @property
    def folder(self) -> str:
        return self.index_dir or self._on_host

    @property
    def is_local(self) -> bool:
        return is_local(self.folder)

    def url(self, name: str) -> str:
        return join(self.folder, name)

    def published(self) -> dict[str, StoredFile]:
        """What `index_dir` holds, by name, from one listing."""
        files = [] if self.index_dir is None else self._storage.list(self.index_dir)
        return {basename(file.url): file for file in files}

    def load(self, name: str, decode: Callable[[bytes, str], Index | None]) -> Index | None:
        index = self.load_from_host(name, decode)
        return self.load_published(name, decode) if index is None else index

    def load_from_host(
        self, name: str, decode: Callable[[bytes, str], Index | None]
    ) -> Index | None:
        stored = self.find_on_host(name)
        return None if stored is None else decode(self.read(stored), stored.url)

    def find_on_host(self, name: str) -> StoredFile | None:
        try:
            return self._storage.find(join(self._on_host, name))
        except StorageError:
            return None

    def load_published(
        self, name: str, decode: Callable[[bytes, str], Index | None]
    ) -> Index | None:
        stored = None if self.index_dir is None else self._storage.find(self.url(name))
        if stored is None:
            return None
        index = decode(data := self.read(stored), stored.url)
        if index is not None and not stored.is_local:
            self._write(self._on_host, name, data)
        return index

    def load_or_build(
        self,
        name: str,
        decode: Callable[[bytes, str], Index | None],
        build: Callable[[], bytes],
    ) -> Index:
        """Of a host's processes, one builds a missing index while the others wait for it."""
        if (index := self.load(name, decode)) is None:
            with self.building(name):
                if (index := self.load(name, decode)) is None:
                    self.save(name, data := build())
                    index = decode(data, self.url(name))
        assert index is not None, "a new index must decode"
        return index

    def read(self, stored: StoredFile, size: int | None = None) -> bytes:
        """The first `size` bytes of an index, or all. An unreadable one gives none."""
        # Hosts that start together replace each other's indexes, with the same bytes.
        with contextlib.suppress(StorageError):
            return self._storage.read(stored, 0, size or stored.size)
        with contextlib.suppress(StorageError):
            if latest := self._storage.find(stored.url):
                return self._storage.read(latest, 0, size or latest.size)
        return b""

    def save(self, name: str, data: bytes) -> None:
        published = self.index_dir is not None and self._write(self.index_dir, name, data)
        if not (published and self.is_local):
            self._write(self._on_host, name, data)

    def remove(self, name: str) -> None:
        for folder in {self._on_host, self.folder}:
            self._storage.remove(join(folder, name))

    @contextlib.contextmanager
    def building(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Keeps this host's other processes from building `name`; False if one is at it now."""
        try:
            os.makedirs(folder := join(self._on_host, "locks"), exist_ok=True)
            lock = LockedFile(join(folder, str(zlib.crc32(name.encode()) % _LOCKS)))
        except OSError:
            lock = None  # Building twice is only slower.
        with lock or contextlib.nullcontext():
            yield lock is None or lock.lock(wait=wait)

    def _write(self, folder: str, name: str, data: bytes) -> bool:
        try:
            with self._storage.writer(join(folder, name)) as stream:
                stream.write(data)
        except (StorageError, OSError) as error:
            message = f"Indexes cannot be stored in {folder}: {error}"
            if self.strict and folder == self.folder:
                raise StorageError(message) from error
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{message} Later runs may read the data again to build them. Point index_dir "
                    "or XLA_DATA_CACHE at a folder that can be written.",
                    XlaDataWarning,
                    stacklevel=2,
                )
            return False
        return True
