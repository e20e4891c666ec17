"""Local copies of remote or compressed blocks and files, shared by the processes of a host."""

import contextlib
import errno
import fcntl
import functools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import NDArray

from xla_data._errors import StorageError, UsageError
from xla_data._native import _core
from xla_data._parallel import cancellation
from xla_data._storage.cache_space import (
    NO_LIMIT,
    NO_SPACE,
    CacheFullError,
    Disk,
    Space,
    entry_name,
    open_space,
    read_ledger,
)
from xla_data._storage.files import PathLike, StoredFile, normalize, redact
from xla_data._storage.locks import LockedFile
from xla_data._storage.sizes import parse_size
from xla_data._storage.store import with_second_try
from xla_data._timing import count

# Far above any download's own deadline: a holder this quiet has been stopped.
_STUCK_SECONDS = 600.0
_DISK_CHECK_SECONDS = 1.0
_MOST_GROWTH_BYTES = 64 << 20


def cache_root() -> Path:
    """The folder for everything that xla_data keeps by default."""
    root = os.environ.get("XLA_DATA_CACHE") or platformdirs.user_cache_dir("xla_data")
    return Path(normalize(root))


def default_cache() -> "FileCache":
    return FileCache(cache_root() / "files")


def key_of(file: StoredFile, form: str = "") -> str:
    """The key of one version of a file; `form` tells apart a derived copy, such as "inflated"."""
    return f"{file.url}#{file.version}#{file.size}#{form}"


@functools.cache
def _boot() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return "unknown."


def _note(key: str, size: int, crc32c: int) -> bytes:
    """Always of one length for a key, so that its room can be reserved beforehand."""
    fields = {"key": key, "size": size, "crc32c": crc32c, "boot": _boot()}
    return json.dumps(fields).ljust(len(json.dumps(key)) + 80).encode()


def _checksum(fd: int) -> int:
    crc32c = position = 0
    while chunk := os.pread(fd, 4 << 20, position):
        crc32c = _core.crc32c(chunk, crc32c)
        position += len(chunk)
    return crc32c


class Pin:
    """A whole local copy. No process evicts it until this is released or collected."""

    def __init__(self, path: str, file: LockedFile) -> None:
        self.path = path
        self.size = os.fstat(file.fd).st_size
        self._file = file

    @property
    def held(self) -> bool:
        """False after `release`, and in a forked child, which must pin for itself."""
        return self._file.fd >= 0

    def mapped(self, *, readable: bool = False) -> NDArray[np.uint8]:
        """Another pin, which uses no descriptor: a window of blocks would need too many.

        It lasts as long as the array. Only a `readable` one has the bytes, and outlives a fork.
        """
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            return _core.map_file(descriptor, self.size if readable else 0, readable)
        finally:
            os.close(descriptor)

    def release(self) -> None:
        self._file.close()

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class FileCache:
    """A folder of local copies of remote or compressed data, never larger than `limit`.

    All datasets and processes of a host may use the same folder. They then share its limit, and
    download each block once. `limit` is a number of bytes, text such as "200GB" or "1.5TiB", or
    "auto", with which the cache takes no more of its disk than it leaves free.
    """

    def __init__(self, path: PathLike, limit: int | str = "auto") -> None:
        self._path = normalize(path)
        if not self._path.startswith("/"):
            raise UsageError(f"A FileCache needs a local folder, not {redact(self._path)}.")
        self._limit = NO_LIMIT if limit == "auto" else min(parse_size(limit, "limit"), NO_LIMIT)
        self._swept = False
        self._checked_at = 0.0

    def __repr__(self) -> str:
        limit = "auto" if self._limit == NO_LIMIT else self._limit
        return f"FileCache({self._path!r}, limit={limit!r})"

    def __reduce__(self) -> tuple[type["FileCache"], tuple[str, int]]:
        return type(self), (self._path, self._limit)

    def _file(self, name: str, kind: str) -> str:
        return f"{self._path}/{name}.{kind}"

    @contextlib.contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            full = error.errno in (*NO_SPACE, errno.EFBIG)
            raise (CacheFullError if full else StorageError)(
                f"Cannot use the cache at {self._path}: {error.strerror}. Free some space or fix "
                "the folder, or name another with FileCache(path) or XLA_DATA_CACHE."
            ) from error

    @contextlib.contextmanager
    def _space(self) -> Iterator[Space]:
        with self._disk(), open_space(self._path, self._limit) as space:
            try:
                yield space
            except OSError as error:
                # A quota, or a lack of inodes, does not show in the disk's free space.
                if error.errno in NO_SPACE:
                    space.evict(space.used // 2)
                raise

    def _capacity(self) -> int:
        """The bytes that it may hold now, given its limit and its disk."""
        folder = next(filter(os.path.exists, [Path(self._path), *Path(self._path).parents]))
        with self._disk():
            return Disk.of(str(folder)).capacity(
                self._limit, read_ledger(self._path).get("used", 0)
            )

    def _sweep_once(self) -> None:
        swept, self._swept = self._swept, True
        with contextlib.suppress(StorageError):  # A read will report that, if it matters.
            if not swept and read_ledger(self._path):
                with self._space() as space:
                    space.remove_abandoned()

    def _check_folder(self) -> None:
        """Refuses a newer format. Gives space back if others have filled the disk meanwhile."""
        if abs(time.time() - self._checked_at) < _DISK_CHECK_SECONDS:
            return
        exists = read_ledger(self._path)
        self._checked_at = time.time()
        with contextlib.suppress(OSError, StorageError):  # Reading needs no right to write.
            if exists and (disk := Disk.of(self._path)).free < disk.reserve:
                with self._space() as space:
                    space.evict(disk.capacity(self._limit, space.used))

    def _touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._file(name, "note"))

    def _lookup(self, key: str) -> Pin | None:
        """The copy under `key`, if it is here now."""
        self._check_folder()
        pin = self._pin(entry_name(key))
        if pin is not None:
            count("file_hits")
        return pin

    def _open(self, name: str) -> LockedFile | None:
        try:
            file = LockedFile(self._file(name, "data"), os.O_RDONLY)
        except FileNotFoundError:
            return None
        file.lock(shared=True)
        return file

    def _pin(self, name: str) -> Pin | None:
        with self._disk():
            if (file := self._open(name)) is None:
                return None
            if os.fstat(file.fd).st_nlink and self._is_intact(name, file, verify=False):
                return Pin(self._file(name, "data"), file)
            self._drop(name, file)
            return None

    def _drop_if_damaged(self, name: str) -> bool:
        with self._disk():
            if (file := self._open(name)) is None:
                return False
            with file:
                return not self._is_intact(name, file, verify=True) and self._drop(name, file)

    def _drop(self, name: str, file: LockedFile) -> bool:
        """Removes a bad copy, unless it was evicted, and perhaps replaced, since we opened it."""
        with file:
            # An evictor holds the folder's lock and never waits for ours, so this cannot deadlock.
            with self._space() as space:
                if present := os.fstat(file.fd).st_nlink > 0:
                    space.unlink(space.entry(name))
            return present

    def _read_note(self, name: str) -> dict[str, Any] | None:
        try:
            with open(self._file(name, "note"), "rb", buffering=0) as stream:
                note = json.loads(stream.readall())
            return {field: note[field] for field in ("key", "size", "crc32c", "boot")}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def _is_intact(self, name: str, file: LockedFile, verify: bool) -> bool:
        note = self._read_note(name)
        if note is None or note["size"] != os.fstat(file.fd).st_size:
            return False
        # Copies are not synced to disk, so one from before a restart may have lost its contents.
        rebooted = note["boot"] != _boot()
        if (verify or rebooted) and _checksum(file.fd) != note["crc32c"]:
            return False
        if rebooted:
            with contextlib.suppress(OSError):
                self._rewrite_note(name, note["key"], note["size"], note["crc32c"])
        elif not verify:
            self._touch(name)
        return True

    def _rewrite_note(self, name: str, key: str, size: int, crc32c: int) -> None:
        with open(self._file(name, "note"), "r+b", buffering=0) as stream:
            stream.write(_note(key, size, crc32c))

    def _fetch(
        self,
        key: str,
        make_chunks: Callable[[], Iterable[bytes]],
        size: int | None = None,
        *,
        reserve: int = 0,
    ) -> Pin:
        """The copy under `key`, made from `make_chunks()` unless a process has it or is making it.

        Raises CacheFullError, without waiting, where there is no room. `reserve` estimates a `size`
        that is unknown.
        """
        name, pause = entry_name(key), 0.001
        while True:
            if pin := self._lookup(key):
                return pin
            if not self._is_downloading(name, key) and (
                part := self._claim(name, key, size or reserve)
            ):
                break
            # Waiting on its lock would be simpler, but flock has no timeout for a stuck holder.
            if cancellation().wait(pause):
                raise CancelledError
            pause = min(2 * pause, 0.02)
        count("file_misses")
        try:
            return with_second_try(lambda: self._fill(name, key, part, make_chunks(), size))
        except BaseException:
            with contextlib.suppress(StorageError):
                self._drop(name, part)
            raise

    def _is_downloading(self, name: str, key: str) -> bool:
        path = self._file(name, "part")
        with (
            self._disk(),
            contextlib.suppress(FileNotFoundError),
            LockedFile(path, os.O_RDONLY) as part,
        ):
            if part.lock(wait=False):
                return False
            if time.time() - os.fstat(part.fd).st_mtime > _STUCK_SECONDS:
                raise StorageError(
                    f"Another process began to cache {key.partition('#')[0]} but has written "
                    f"nothing for {_STUCK_SECONDS:.0f} s. Resume or end the process that has "
                    f"{path} open."
                )
            return True
        return False

    def _claim(self, name: str, key: str, size: int | None) -> LockedFile | None:
        """The locked `.part` file with its room reserved, or None if another has come first."""
        with self._space() as space:
            entry = space.entry(name)
            if entry.kind == "data" or (entry.bytes and not space.remove(entry)):
                return None
            return space.add(name, _note(key, 0, 0), size or 0, key.partition("#")[0])

    def _fill(
        self, name: str, key: str, part: LockedFile, chunks: Iterable[bytes], size: int | None
    ) -> Pin:
        what = key.partition("#")[0]
        reserved = os.fstat(part.fd).st_size
        written = crc32c = 0
        try:
            for chunk in chunks:
                end = written + len(chunk)
                if end > reserved:
                    reserved = self._grow(part, end, what)
                with self._disk():
                    crc32c, written = _core.write_at(part.fd, chunk, written, crc32c), end
        finally:
            getattr(chunks, "close", lambda: None)()
        if size is not None and written != size:
            raise StorageError(f"{what} gave {written} bytes, not {size}. List it again.")
        if written < reserved:
            with self._space() as space:
                space.resize(part, written, what)
        with self._disk():
            self._rewrite_note(name, key, written, crc32c)
            os.rename(self._file(name, "part"), self._file(name, "data"))
        return Pin(self._file(name, "data"), part)

    def _grow(self, part: LockedFile, size: int, what: str) -> int:
        """Reserves `size` bytes, and more if that evicts nothing, to take the lock less often."""
        with self._space() as space:
            spare = max(space.capacity() - space.used - size, 0)
            space.resize(part, size := size + min(size, spare // 16, _MOST_GROWTH_BYTES), what)
        return size

    def _remove(self, path: str) -> None:
        """Removes a copy that was damaged on its way here, even if it is in use."""
        with self._disk():
            if (file := self._open(name := Path(path).stem)) is not None:
                self._drop(name, file)

    def _discard(self, key: str) -> bool:
        """Checks a copy that looks damaged, and removes it if so. True if it is gone."""
        name = entry_name(key)
        return self._drop_if_damaged(name) or not os.path.exists(self._file(name, "data"))
