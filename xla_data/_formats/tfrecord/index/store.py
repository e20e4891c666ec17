"""Keeps indexes between runs: in this host's cache folder, or in the user's `index_dir`."""

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Iterator

import numpy as np

from xla_data._errors import StorageError, XlaDataWarning
from xla_data._formats.tfrecord.copies import stamped
from xla_data._formats.tfrecord.index.format import (
    HEADER_BYTES,
    SUFFIX,
    Index,
    IndexSummary,
    decode,
    decode_summary,
    encode,
)
from xla_data._storage.file_cache import cache_root
from xla_data._storage.files import PathLike, StoredFile, basename, is_local, join, normalize
from xla_data._storage.locks import LockedFile
from xla_data._storage.store import Storage

_LOCKS = 1024


def name_of(file: StoredFile) -> str:
    """The same for every version of a file, so that a new index replaces the stale one."""
    digest = hashlib.sha256(file.url.encode(errors="surrogateescape")).hexdigest()[:16]
    readable = re.sub("[^A-Za-z0-9]", "-", basename(file.url))
    return f"{readable[:80]}.{digest}{SUFFIX}"


class IndexStore:
    """An index that is missing, damaged or of another version of its file reads as None.

    With `strict`, failing to write to `index_dir` is an error rather than a warning.
    """

    def __init__(
        self, storage: Storage, index_dir: PathLike | None = None, *, strict: bool = False
    ) -> None:
        self._storage = storage
        self._strict = strict
        self._private = join(cache_root(), "indexes")
        self.index_dir = None if index_dir is None else normalize(index_dir)
        self._warned = False

    @property
    def folder(self) -> str:
        return self.index_dir or self._private

    def published(self) -> dict[str, StoredFile]:
        """What `index_dir` holds, by name."""
        files = [] if self.index_dir is None else self._storage.list(self.index_dir)
        return {basename(file.url): file for file in files}

    def summary(self, file: StoredFile, stored: StoredFile) -> IndexSummary | None:
        """Reads only the header of the index `stored`."""
        return decode_summary(self._read(stored, HEADER_BYTES), stamped(file), stored.url)

    def load_private(self, file: StoredFile) -> Index | None:
        return self._load(self._private, file)

    def load(self, file: StoredFile) -> Index | None:
        return self.load_private(file) or self.load_published(file)

    def load_published(self, file: StoredFile) -> Index | None:
        if self.index_dir is None:
            return None
        index = self._load(self.index_dir, file)
        if index is not None and not is_local(self.index_dir):
            self._write(self._private, file, index)
        return index

    def save(self, file: StoredFile, index: Index) -> None:
        if np.diff(index.offsets).max(initial=0) >= 2**32:
            return  # Only a stretch of damage can be too long for the format.
        published = self.index_dir is not None and self._write(self.index_dir, file, index)
        if not (published and is_local(self.folder)):
            self._write(self._private, file, index)

    def remove(self, file: StoredFile) -> None:
        for folder in {self._private, self.folder}:
            self._storage.remove(join(folder, name_of(file)))

    @contextlib.contextmanager
    def building(self, file: StoredFile, *, wait: bool = True) -> Iterator[bool]:
        """Keeps this host's other processes from scanning `file`; False if one is at it now."""
        number = int(name_of(file).split(".")[-2], 16) % _LOCKS
        try:
            os.makedirs(folder := join(self._private, "locks"), exist_ok=True)
            lock = LockedFile(join(folder, str(number)))
        except OSError:
            lock = None  # Scanning twice is only slower.
        with lock or contextlib.nullcontext():
            yield lock is None or lock.lock(wait=wait)

    def _load(self, folder: str, file: StoredFile) -> Index | None:
        try:
            stored = self._storage.find(join(folder, name_of(file)))
        except StorageError:
            if folder != self._private:
                raise
            return None
        if stored is None:
            return None
        return decode(self._read(stored, stored.size), stamped(file), stored.url)

    def _read(self, stored: StoredFile, size: int) -> bytes:
        # Hosts that start together replace each other's indexes, with the same bytes.
        with contextlib.suppress(StorageError):
            return self._storage.read(stored, 0, size)
        with contextlib.suppress(StorageError):
            if latest := self._storage.find(stored.url):
                return self._storage.read(latest, 0, size)
        return b""

    def _write(self, folder: str, file: StoredFile, index: Index) -> bool:
        try:
            with self._storage.writer(join(folder, name_of(file))) as stream:
                stream.write(encode(index, stamped(file)))
        except (StorageError, OSError) as error:
            message = f"Indexes cannot be stored in {folder}: {error}"
            if self._strict and folder == self.folder:
                raise StorageError(message) from error
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{message} Later runs may scan the files again. Point index_dir or "
                    "XLA_DATA_CACHE at a folder that can be written.",
                    XlaDataWarning,
                    stacklevel=2,
                )
            return False
        return True
