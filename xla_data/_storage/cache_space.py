"""The accounts of a FileCache folder: how much it holds, and what to evict next.

An entry is a `.note` with its key and checksum, and either a `.data` file or, during its download,
a `.part` file at its full size. An entry in use has a lock on that file. Two more files
spare each operation a scan of those, and are rebuilt by one if a process dies changing them:

- the ledger holds the total size and the position of the queue's head;
- the queue lists the entries, oldest first. One used lately moves to the end instead of leaving.
"""

import contextlib
import errno
import hashlib
import json
import math
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

from xla_data._errors import StorageError
from xla_data._storage.locks import LockedFile
from xla_data._storage.sizes import format_size

FORMAT = 1
LEDGER = "xla-data-cache.json"
LEDGER_BYTES = 64
QUEUE = "xla-data-queue.v1"
NO_LIMIT = 1 << 62
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)

_OURS = re.compile(r"(xd-[0-9a-f]{32})\.(data|part|note|plan)")
_RECORD = struct.Struct("<16sd")  # An entry's digest, and when it joined the queue.
# The queue is rewritten once half of it lies before its head.
QUEUE_BYTES_EACH = 2 * _RECORD.size
# Bounds the work of one eviction when every entry was used lately.
_SECOND_CHANCES = 32
_NEWEST_CHECKED = 256
_LARGEST_RESERVE = 50 * 10**9


class CacheFullError(StorageError):
    """No room can be made now. The caller may read without the cache instead."""


@dataclass
class Entry:
    """The files that share one name."""

    name: str
    bytes: int = 0
    kind: str = "note"
    last_used: float = 0.0


@dataclass(frozen=True)
class Disk:
    free: int
    reserve: int
    """What a cache leaves free for checkpoints and logs, whatever its limit."""

    @classmethod
    def of(cls, folder: str) -> "Disk":
        disk = os.statvfs(folder)
        if not disk.f_blocks:  # The file system does not tell its size.
            return cls(NO_LIMIT, 0)
        size = disk.f_blocks * disk.f_frsize
        return cls(disk.f_bavail * disk.f_frsize, min(size // 10, _LARGEST_RESERVE))

    def capacity(self, limit: int, used: int) -> int:
        """The most that a cache may hold. Without a limit, that is no more than it leaves free."""
        room = self.free + used
        return room // 2 if limit == NO_LIMIT else min(limit, max(room // 2, room - self.reserve))


def entry_name(key: str) -> str:
    # A digest, so that no object's name can lead outside the folder.
    return "xd-" + hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:32]


@contextlib.contextmanager
def open_space(folder: str, limit: int) -> Iterator["Space"]:
    """Holds the folder's one lock, under which files are made, grown and removed."""
    try:
        ledger = LockedFile(f"{folder}/{LEDGER}")
    except FileNotFoundError:
        os.makedirs(folder, exist_ok=True)
        ledger = LockedFile(f"{folder}/{LEDGER}")
    with ledger, LockedFile(f"{folder}/{QUEUE}") as queue:
        ledger.lock()
        space = Space(folder, limit, ledger.fd, queue.fd)
        try:
            yield space
        except (OSError, StorageError):
            space.commit()
            raise
        space.commit()


def read_ledger(folder: str) -> dict[str, int]:
    """For readers, which take no lock and may be unable to write."""
    try:
        with open(f"{folder}/{LEDGER}", "rb") as ledger:
            return _parse_ledger(folder, ledger.read(4096))
    except OSError:
        return {}


def _parse_ledger(folder: str, text: bytes) -> dict[str, int]:
    try:
        fields = json.loads(text)
        numbers = {name: fields[name] for name in fields if isinstance(fields[name], int)}
    except (ValueError, LookupError, TypeError):
        return {}
    if numbers.get("format", FORMAT) > FORMAT:
        raise StorageError(
            f"The cache at {folder} has format {numbers['format']}, from a newer xla_data; this "
            f"one reads format {FORMAT}. Upgrade xla_data, or use another folder."
        )
    return numbers


class Space:
    def __init__(self, folder: str, limit: int, ledger: int, queue: int) -> None:
        self._folder, self._limit, self._ledger, self._queue = folder, limit, ledger, queue
        self._changed = False
        fields = _parse_ledger(folder, os.pread(ledger, 4096, 0))
        self.used, self._head = fields.get("used", -1), fields.get("head", -1)
        self._tail = os.fstat(queue).st_size // _RECORD.size
        if self.used < 0 or not 0 <= 2 * self._head <= self._tail:
            self._rebuild()

    def _path(self, name: str, kind: str) -> str:
        return f"{self._folder}/{name}.{kind}"

    def _write_ledger(self, **fields: int) -> None:
        text = json.dumps({"format": FORMAT, **fields}, separators=(",", ":"))
        os.pwrite(self._ledger, text.ljust(LEDGER_BYTES).encode(), 0)

    def _begin_change(self) -> None:
        """Until `commit` the ledger has no total, so after a kill the next process counts anew."""
        if not self._changed:
            self._write_ledger()
            self._changed = True

    def commit(self) -> None:
        if self._changed:
            self._write_ledger(used=self.used, head=self._head)

    def entry(self, name: str) -> Entry:
        entry = Entry(name)
        # A finished download is renamed without the folder's lock, so "part" comes before "data".
        for kind in ("note", "part", "data"):
            try:
                status = os.lstat(self._path(name, kind))
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode):
                entry.bytes = (entry.bytes or QUEUE_BYTES_EACH) + status.st_size
                entry.kind, entry.last_used = kind, entry.last_used or status.st_mtime
                if kind == "part":
                    break
        return entry

    def entries(self) -> list[Entry]:
        """All of them, by a scan, longest unused first."""
        names = set()
        for match in filter(None, map(_OURS.fullmatch, os.listdir(self._folder))):
            if match[2] == "plan":  # Version 0.1 kept eviction hints in these.
                with contextlib.suppress(OSError):
                    os.unlink(self._path(match[1], "plan"))
            names.add(match[1])
        entries = [entry for entry in map(self.entry, names) if entry.bytes]
        return sorted(entries, key=lambda entry: entry.last_used)

    def _rebuild(self) -> list[Entry]:
        """Counts afresh, and removes what dead processes left behind."""
        self._begin_change()
        entries = [e for e in self.entries() if e.kind == "data" or not self.remove(e)]
        self.used = LEDGER_BYTES + sum(entry.bytes for entry in entries)
        self._head = self._tail = 0
        os.ftruncate(self._queue, 0)
        self._enqueue([(entry.name, entry.last_used) for entry in entries])
        return entries

    def _enqueue(self, records: list[tuple[str, float]]) -> None:
        data = b"".join(_RECORD.pack(bytes.fromhex(name[3:]), when) for name, when in records)
        # Eviction must work on a full disk. What the queue misses, the next rebuild finds.
        with contextlib.suppress(OSError):
            self._tail += os.pwrite(self._queue, data, self._tail * _RECORD.size) // _RECORD.size

    def _queued(self, position: int) -> tuple[str, float]:
        digest, when = _RECORD.unpack(os.pread(self._queue, _RECORD.size, position * _RECORD.size))
        return f"xd-{digest.hex()}", when

    def in_use(self, entry: Entry) -> bool:
        with (
            contextlib.suppress(FileNotFoundError),
            LockedFile(self._path(entry.name, entry.kind), os.O_RDONLY) as file,
        ):
            return not file.lock(wait=False)
        return False

    def remove(self, entry: Entry) -> bool:
        """False, with nothing removed, if a live process is using the entry."""
        try:
            with LockedFile(self._path(entry.name, entry.kind), os.O_RDWR) as file:
                if not file.lock(wait=False):
                    return False
                self.unlink(entry)
                # A reader may keep a descriptor without a pin, which would keep the disk space.
                if os.fstat(file.fd).st_nlink == 0:
                    os.ftruncate(file.fd, 0)
        except (FileNotFoundError, PermissionError):  # Its download has just finished, or not ours.
            return False
        return True

    def unlink(self, entry: Entry) -> None:
        """Removes the entry even if it is in use."""
        self._begin_change()
        os.unlink(self._path(entry.name, entry.kind))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(entry.name, "note"))
        self.used -= entry.bytes

    def add(self, name: str, note: bytes, size: int, what: str) -> LockedFile:
        """A new entry's `.part` file, locked and with `size` bytes allocated."""
        total = QUEUE_BYTES_EACH + len(note) + size
        self._make_room(total, what)
        self._begin_change()
        with contextlib.ExitStack() as undo:
            part = undo.enter_context(LockedFile(self._path(name, "part")))
            undo.callback(os.unlink, self._path(name, "part"))
            part.lock(shared=True)
            _allocate(part, size)
            with LockedFile(self._path(name, "note")) as file:
                undo.callback(os.unlink, self._path(name, "note"))
                os.write(file.fd, note)
            undo.pop_all()
        self.used += total
        self._enqueue([(name, time.time())])
        return part

    def resize(self, part: LockedFile, size: int, what: str) -> None:
        before = os.fstat(part.fd).st_size
        if size > before:
            self._make_room(size - before, what)
        self._begin_change()
        try:
            if size > before:
                _allocate(part, size)
            else:
                os.ftruncate(part.fd, size)
        finally:
            self.used += os.fstat(part.fd).st_size - before

    def capacity(self) -> int:
        return Disk.of(self._folder).capacity(self._limit, self.used)

    def _make_room(self, size: int, what: str) -> None:
        capacity = self.capacity()
        # What can never fit displaces nothing, but a cache that is over its capacity still shrinks.
        self.evict(capacity - size if size + LEDGER_BYTES <= capacity else capacity)
        if self.used + size <= capacity:
            return
        if capacity < self._limit:
            cause = f"its disk is nearly full, which leaves it {format_size(capacity)}"
            step = "Free some space"
        else:
            cause = f"its limit is {format_size(self._limit)}"
            cause += " and the files in it are in use" if size < self._limit else ""
            step = "Raise the limit"
        raise CacheFullError(
            f"The cache at {self._folder} has no room for {format_size(size)} of {what}: "
            f"{cause}. {step}, or pass a FileCache on a larger disk."
        )

    def evict(self, keep: int) -> None:
        """Removes entries that are not in use, until at most `keep` bytes are left."""
        keep = max(keep, LEDGER_BYTES)
        if self.used <= keep:
            return
        self._begin_change()
        end, chances = self._tail, _SECOND_CHANCES
        lately = self._queued((self._head + end) // 2)[1] if self._head < end else 0.0
        while self.used > keep and self._head < end:
            entry = self.entry(self._queued(self._head)[0])
            self._head += 1
            if spared := chances > 0 and entry.kind == "data" and entry.last_used > lately:
                chances -= 1
            if entry.bytes and (spared or not self.remove(entry)):
                self._enqueue([(entry.name, time.time())])
        # The whole queue has had its turn, so the entries left are few, or the total is wrong.
        if self.used > keep:
            for entry in self._rebuild():
                if self.used > keep:
                    self.remove(entry)

    def remove_abandoned(self) -> None:
        """Frees what killed downloads had allocated, which else would wait to be evicted."""
        for position in range(max(self._head, self._tail - _NEWEST_CHECKED), self._tail):
            name = self._queued(position)[0]
            if os.path.exists(self._path(name, "part")):
                entry = self.entry(name)
                if entry.kind == "part":
                    self.remove(entry)

    def prune(self, keep: int, unused_since: float = -math.inf) -> tuple[int, int]:
        """Evicts down to `keep` bytes, and all last used before `unused_since`: (files, bytes)."""
        before, files = LEDGER_BYTES + sum(entry.bytes for entry in self.entries()), 0
        for entry in self._rebuild():
            if self.used > keep or entry.last_used < unused_since:
                files += self.remove(entry)
        self._rebuild()
        return files, before - self.used


def _allocate(file: LockedFile, size: int) -> None:
    # A sparse file would leave downloads in flight out of the disk's free space.
    if size:
        os.posix_fallocate(file.fd, 0, size)
