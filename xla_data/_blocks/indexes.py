"""The indexes of a dataset's files: the facts of all at the start, and offsets on demand."""

import functools
import hashlib
import json
import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xla_data._blocks import index_file
from xla_data._blocks.copies import Copies, stamped
from xla_data._blocks.data_file import OpenDataFile
from xla_data._blocks.division import Board, FolderBoard, JobBoard, divide
from xla_data._blocks.failures import naming
from xla_data._blocks.format import BaseFormat, BlockIndex, Format
from xla_data._blocks.index_file import FileIndex
from xla_data._errors import CorruptRecordError, StorageError, UsageError
from xla_data._executors.parallel_map import parallel_map
from xla_data._fingerprint.keys import code_fingerprint
from xla_data._parallel import in_parallel
from xla_data._progress import progress
from xla_data._storage.file_cache import key_of
from xla_data._storage.files import StoredFile, basename
from xla_data._storage.indexes import IndexStore
from xla_data._storage.store import with_second_try

SCANS_AT_ONCE = 8
REQUESTS_AT_ONCE = 32

_FIRST_READ_BYTES = 16 << 10
_RECENT_ROWS = 8_000_000
_RECENT_FILES = 8
_LONG_ROWS = 50_000
_SCAN_TASKS = 256


class IndexCommand(NamedTuple):
    force: bool
    on_ray: bool


INDEX_COMMAND: ContextVar[IndexCommand | None] = ContextVar("index_command", default=None)
"""Set while `xla-data index` opens a dataset. It trusts only a scan, and must store its results."""


def in_a_set(file: StoredFile) -> bool:
    return re.search(r"\d[-_]of[-_]\d", basename(file.url)) is not None


def format_key(format: BaseFormat) -> str:
    key = format.index_key()
    return code_fingerprint(format) if key is None else key


def index_name(file: StoredFile, key: str) -> str:
    """The same for every version of a file, so that a new index replaces the stale one."""
    digest = hashlib.sha256((file.url + key).encode(errors="surrogateescape")).hexdigest()[:16]
    readable = re.sub("[^A-Za-z0-9]", "-", basename(file.url))
    return f"{readable[:80]}.{digest}{index_file.SUFFIX}"


def scan(copies: Copies, file: StoredFile, keep: bool = True) -> tuple[FileIndex, bool]:
    """The file's index, and whether it may be stored."""
    format: Any = copies.format

    def once() -> tuple[FileIndex, bool]:
        describe = functools.partial(format.describe, meta=None)
        with OpenDataFile(copies, file, keep=keep) as opened, naming(format, file.url, describe):
            found = format.index(opened)
            opened.check_unchanged()
            index = index_file.checked_index(found, file.url, opened.size, opened.compressed)
        if isinstance(found, BlockIndex) != isinstance(format, Format):
            raise UsageError(
                f"{type(format).__name__}.index returned a {type(found).__name__}. A Format "
                "returns a BlockIndex, and a RecordFormat a RecordIndex."
            )
        return index, not opened.has_read_sibling

    return once() if file.is_local else with_second_try(once)


class Indexes:
    """A file is known by its place in `files`. Call `find_facts` or `claim` first."""

    def __init__(self, files: Sequence[StoredFile], copies: Copies, store: IndexStore) -> None:
        self.files, self.copies, self.store = list(files), copies, store
        self.facts: dict[int, FileIndex] = {}
        """Without offsets. Files with equal `meta` share one object."""
        self.claimed: set[int] = set()
        """Files known only by a count of rows, to which they are held when they are indexed."""
        self.scanned: set[int] = set()
        self._key = "\0" + format_key(copies.format)
        self._metas: dict[str, Any] = {}
        self._recent: OrderedDict[int, FileIndex] = OrderedDict()
        self._recent_rows = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recent": OrderedDict(), "_recent_rows": 0, "_metas": {}}

    def claim(self, number: int, rows: int) -> None:
        self.facts[number] = FileIndex(int(rows), self.files[number].size)
        self.claimed.add(number)

    def name(self, number: int) -> str:
        return index_name(self.files[number], self._key)

    def known(self, number: int) -> FileIndex | None:
        """As `exact`, if that needs no scan."""
        return self._recent.get(number) or self._accept(
            number, self._mapped(number, self._load(number))
        )

    def exact(self, number: int) -> FileIndex:
        if (index := self._recent.get(number)) is None:
            with self.store.building(self.name(number)):
                index = self.known(number) or self._accept(number, self._build(number))
        assert index is not None
        return index

    def save(self, number: int, index: FileIndex) -> None:
        self.store.save(self.name(number), self._encode(number, index))

    def forget(self, number: int) -> None:
        self.store.remove(self.name(number))

    def look_up(self) -> None:
        """Takes the facts of every file that needs no scan."""
        command = INDEX_COMMAND.get()
        if command is not None:
            self.store.strict = True
            if command.force:
                in_parallel(self.forget, range(len(self.files)), SCANS_AT_ONCE)
        published = self.store.published()
        look_up = functools.partial(self._look_up, published)
        in_parallel(look_up, self.lacking(), 1 if self.store.is_local else REQUESTS_AT_ONCE)
        if command is None:
            self._refuse_changed_shards(published)
            self._find_elsewhere(published)

    def find_facts(self) -> None:
        """From stored indexes, or else by a scan."""
        self.look_up()
        if (command := INDEX_COMMAND.get()) is not None and command.on_ray:
            self._scan_on_ray()
        total = sum(self.files[number].size for number in self.lacking())
        with progress("Indexing", total, in_bytes=True) as advance:
            self._scan_all(advance)

    def lacking(self) -> list[int]:
        return [number for number in range(len(self.files)) if number not in self.facts]

    def _find_elsewhere(self, published: dict[str, StoredFile]) -> None:
        """Called before files that have no stored index are scanned."""

    def _is_usable(self, index: FileIndex) -> bool:
        return True

    def _load(self, number: int) -> FileIndex | None:
        return self.store.load(self.name(number), functools.partial(self._decode, number))

    def _build(self, number: int) -> FileIndex:
        index, may_store = scan(self.copies, self.files[number])
        if may_store:
            self.save(number, index)
        self.scanned.add(number)
        return index

    def _claimant(self, number: int) -> str:
        return "its metadata"

    def _encode(self, number: int, index: FileIndex) -> bytes:
        return index_file.encode(index, stamped(self.files[number]))

    def _decode(self, number: int, data: bytes, where: str, whole: bool = True) -> FileIndex | None:
        index = index_file.decode(data, where, stamped(self.files[number]), whole=whole)
        return index if index is not None and self._is_usable(index) else None

    def _accept(self, number: int, index: FileIndex | None) -> FileIndex | None:
        if index is None:
            return None
        if (expected := self.facts.get(number, index).rows) != index.rows:
            raise CorruptRecordError(
                f"{self.files[number].url} holds {index.rows} records, not the {expected} that "
                f"{self._claimant(number)} lists. Correct or delete that, and make the dataset "
                "again."
            )
        meta = self._metas.setdefault(json.dumps(index.meta), index.meta)
        self.facts[number] = replace(index, meta=meta, offsets=None)
        self.claimed.discard(number)
        if index.offsets is not None and number not in self._recent:
            self._recent[number] = index
            self._recent_rows += _rows_in_memory(index)
            with suppress(KeyError):  # Threads share this without a lock.
                while self._recent_rows > _RECENT_ROWS and len(self._recent) > _RECENT_FILES:
                    self._recent_rows -= _rows_in_memory(self._recent.popitem(last=False)[1])
        return index

    def _mapped(self, number: int, index: FileIndex | None) -> FileIndex | None:
        """Beyond the memory for offsets, long ones are mapped from the cache, not decoded again."""
        if index is None or not isinstance(index.offsets, np.ndarray):
            return index
        if index.rows < _LONG_ROWS or self._recent_rows + index.rows <= _RECENT_ROWS:
            return index
        data = index.offsets.tobytes()
        key = key_of(stamped(self.files[number]), f"offsets {zlib.crc32(data)}")
        with (
            suppress(StorageError),
            self.copies.cache._fetch(key, lambda: [data], len(data)) as pin,
        ):
            return replace(index, offsets=pin.mapped(readable=True).view(np.int64))
        return index

    def _look_up(self, published: dict[str, StoredFile], number: int) -> None:
        name, decode = self.name(number), functools.partial(self._decode, number)
        on_host = self.store.index_dir is None
        if stored := self.store.find_on_host(name) if on_host else published.get(name):
            data = self.store.read(stored, _FIRST_READ_BYTES)
            if (length := index_file.facts_length(data)) > len(data):
                data = self.store.read(stored, length)
            self._accept(number, decode(data, stored.url, len(data) == stored.size))
        if number not in self.facts and not on_host:
            self._adopt(number, self.store.load_from_host(name, decode))

    def _adopt(self, number: int, index: FileIndex | None) -> None:
        """Takes an index that only this host has, and publishes it."""
        if self._accept(number, index) and index and self.store.index_dir is not None:
            self.save(number, index)

    def _refuse_changed_shards(self, published: dict[str, StoredFile]) -> None:
        """A shard cut at a row's end looks sound, and only its old index can tell."""
        oldest = min((file.mtime for file in self.files if file.mtime), default=np.inf)
        for number in self.lacking():
            file, name = self.files[number], self.name(number)
            if not in_a_set(file):
                continue
            stored = published.get(name) or self.store.find_on_host(name)
            # Where every shard is newer than the index, the whole set was written again.
            if stored is None or oldest >= stored.mtime or len(self.files) == 1:
                continue
            facts = index_file.read_facts(self.store.read(stored), stored.url)
            size = file.size if facts is None else facts["file"][0]
            if facts and (file.size < size or (file.size > size and name in published)):
                raise CorruptRecordError(
                    f"{file.url} has {file.size:,} bytes, but had {size:,} bytes and "
                    f"{facts['rows']:,} records when {stored.url} was made, and other shards of "
                    "its set have not changed. Copy it again; or, if it is right, run `xla-data "
                    "index` on it or delete that index."
                )

    def _scan_on_ray(self) -> None:
        numbers = self.lacking()
        files = [self.files[number] for number in numbers]
        # The nodes only read. Their disks are not the ones that training will use.
        task = functools.partial(scan, self.copies, keep=False)
        with (
            progress("Indexing", sum(file.size for file in files), in_bytes=True) as advance,
            closing(parallel_map(task, files, "ray")) as results,
        ):
            for number, (index, may_store) in zip(numbers, results, strict=True):
                if may_store:
                    self.save(number, index)
                self._accept(number, index)
                self.scanned.add(number)
                advance(self.files[number].size)

    def _scan_all(self, advance: Callable[[int], None]) -> None:
        def build(number: int, wait: bool = True, board: Board | None = None) -> None:
            with self.store.building(self.name(number), wait=wait) as ours:
                if ours:
                    self._accept(number, self._load_or_build(number, board))
                    advance(self.files[number].size)

        remote = [n for n in self.lacking() if self.copies.is_remote(self.files[n])]
        if remote and (board := self._board()) is not None:
            # A shared index_dir holds the results itself.
            results = board if isinstance(board, JobBoard) else None
            versions = [(file.url, file.version) for file in self.files]
            subject = hashlib.sha256(ascii([self._key, versions]).encode()).hexdigest()[:16]
            groups: dict[str, list[int]] = {}
            for number in remote:
                groups.setdefault(f"{subject}-{number % _SCAN_TASKS}", []).append(number)

            def build_group(name: str) -> None:
                in_parallel(lambda number: build(number, True, results), groups[name], 2)

            def was_built(name: str) -> bool:
                return self._load_shared(groups[name][-1], results) is not None

            divide(board, list(groups), build_group, was_built, SCANS_AT_ONCE)
        # Passing over the files that this host's other processes are scanning divides the rest.
        in_parallel(lambda number: build(number, False), self.lacking(), SCANS_AT_ONCE)
        in_parallel(build, self.lacking(), SCANS_AT_ONCE)

    def _board(self) -> Board | None:
        if JobBoard.exists() and self.store.is_local:
            return JobBoard()
        folder = self.store.index_dir
        return None if folder is None else FolderBoard(self.copies.storage, folder)

    def _load_shared(self, number: int, results: Board | None) -> FileIndex | None:
        name = self.name(number)
        if index := self._load(number):
            return index
        if results and (data := results.get(name)) and (index := self._decode(number, data, name)):
            self.store.save(name, data)
        return index

    def _load_or_build(self, number: int, results: Board | None) -> FileIndex:
        if index := self._load_shared(number, results):
            return index
        index = self._build(number)
        if results and self._load(number):  # Else it may not be stored.
            results.put(self.name(number), self._encode(number, index))
        return index


def _rows_in_memory(index: FileIndex) -> int:
    """A mapping is read-only, and takes no more memory than a range."""
    own = isinstance(index.offsets, np.ndarray) and index.offsets.flags.writeable
    return 100 + index.rows * own
