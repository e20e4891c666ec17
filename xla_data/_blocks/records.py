"""Reads the rows of a `RecordFormat`: in place, from the cache, or else by their byte ranges.

The core has a table of where each row lies, and a batch whose rows are all in it costs no Python.
Copies in that table are not pinned. One that was evicted makes a read fail, which fetches it again.
"""

import itertools
import os
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from xla_data._blocks.copies import stamped
from xla_data._blocks.fetcher import Copy, Fetcher, Plan, Unit
from xla_data._blocks.format import Integers
from xla_data._blocks.index_file import Offsets
from xla_data._blocks.indexes import REQUESTS_AT_ONCE, SCANS_AT_ONCE, Indexes
from xla_data._blocks.table import Piece, Table
from xla_data._native import _core
from xla_data._order.order import Indices
from xla_data._parallel import in_parallel
from xla_data._storage.file_cache import Pin, key_of
from xla_data._storage.store import with_second_try

Result = TypeVar("Result")

MEMORY_BYTES = 1 << 30
"""What a process keeps of the inflated files or decoded blocks that the cache has no room for."""

_MOST_SOURCES = 16384
_MOST_ROWS = 32_000_000
"""Limits on the core's table, which takes eight bytes for a row."""
_FIRST_BATCH_BYTES = 32 << 20
"""A pass's first batch is read by ranges if its blocks are larger than this."""
_CHECKSUMS = frozenset({"length_crc", "payload_crc", "misplaced"})
_LOST = frozenset({"gone", "changed", "truncated", "io"})
_LOSSES = 3


class _Attached(NamedTuple):
    piece: Piece
    copy: Copy | None = None
    memory: int = 0


class BatchRecords:
    """The `Records` of one batch."""

    def __init__(self, selection: _core.Selection, table: Table, rows: Indices) -> None:
        self.selection, self._table, self._rows = selection, table, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[bytes]:
        return iter(_core.payloads(self.selection))

    def joined(self) -> NDArray[np.uint8]:
        return _core.gather(self.selection, ())[0]

    @cached_property
    def files(self) -> Integers:
        return self._table.file_of(self._rows)


class RecordReader:
    """One for each process. Threads share it without a lock: a race only repeats work."""

    def __init__(self, indexes: Indexes, table: Table, plan: Plan) -> None:
        self._indexes, self._table, self._copies = indexes, table, indexes.copies
        self._format: Any = indexes.copies.format
        self.fetcher = Fetcher(table, self._copies.cache, plan, self.fetch)
        self._core = _core.Files(table.counts, self._format.framed)
        self._tags = itertools.count(1)
        self._attached: OrderedDict[int, _Attached] = OrderedDict()
        """By tag, oldest first. Files that are read in place stay for good, and have the tag 0."""
        self._tag_of: dict[Piece, int] = {}
        self._rows = self._memory = 0
        self._has_all = self._may_have_all = False
        self._verified: set[str] = set()

    def has_all(self) -> bool:
        """Whether every row is at hand, so that nothing need be fetched ahead."""
        table = self._table
        if self._may_have_all and self._rows >= table.counts[~table.in_place].sum():
            self._may_have_all = False
            copied = table.blocks.edges[:-1][~table.in_place[table.blocks.files]]
            self._has_all = bool((self._core.tags(copied) >= 0).all())
        return self._has_all or not table.copied_bytes

    def end_pass(self) -> None:
        """It holds no pin between batches."""

    def read(self, rows: Indices, consume: Callable[[_core.Selection], Result]) -> Result:
        """`consume` may be called more than once. A bad row raises `_core.RecordError`."""
        try:
            result = consume(self._core.records(rows))
        except _core.RecordError as error:
            result = self._read_slowly(rows, consume, error)
        if self.fetcher.unreported:
            self.fetcher.report()
        return result

    def read_joined(
        self,
        others: Sequence["RecordReader"],
        rows: Indices,
        consume: Callable[[_core.Selection], Result],
    ) -> Result:
        """As `read`, counting on through the rows of `others`. It fails unless all are at hand."""
        following = [other._core.records(rows[:0]) for other in others]
        result = consume(self._core.records(rows, following))
        for reader in (self, *others):
            if reader.fetcher.unreported:
                reader.fetcher.report()
        return result

    def offsets(self, file: int) -> Offsets:
        if self._format.whole_files:
            return np.array([0, self._indexes.files[file].size])
        index = self._indexes.exact(file)
        if index.compressed:  # A file that was known only by its count was taken for plain.
            self._table.in_place[file] = self._table.ranged[file] = False
        assert index.offsets is not None
        return index.offsets

    def _read_slowly(
        self,
        rows: Indices,
        consume: Callable[[_core.Selection], Result],
        error: _core.RecordError,
    ) -> Result:
        """Bytes may be damaged in a copy or on their way, so only a row's second failure counts."""
        failures, losses = Counter[int](), 0
        doubted = np.zeros(len(rows), bool)
        suspects: set[int] = set()
        while True:
            place, code, _ = error.args
            file = int(self._table.file_of(rows[place]))
            if code != "detached" and (
                self._table.in_place[file] or code not in _CHECKSUMS | _LOST
            ):
                raise error
            tags = self._core.tags(rows)
            if code in _CHECKSUMS:
                failures[place] += 1
                if failures[place] > 1 or not self._may_be_spoilt(file):
                    raise error
                suspects.add(int(tags[place]))
                doubted |= (tags == tags[place]) & self._table.ranged[file]
            elif code in _LOST:
                if (losses := losses + 1) > _LOSSES + len(rows):
                    raise error
                self._detach_lost(tags, int(tags[place]))
                doubted |= losses > _LOSSES  # Others keep evicting what this batch needs.
            try:
                selection, _pins = self._gather(rows, doubted)
                result = consume(selection)
            except _core.RecordError as another:
                if (error := another).args[1] == "detached":  # Fewer bytes came than the index has.
                    raise _core.RecordError(error.args[0], "truncated", "") from None
                continue
            for tag in suspects:
                self._detach(tag, remove=True)
            return result

    def _may_be_spoilt(self, file: int) -> bool:
        """Removes an inflated copy that has changed on disk. The check reads it all, once."""
        if self._table.ranged[file]:
            return True
        keys = set(self._copies.keys(self._indexes.files[file])) - self._verified
        if not keys or not all([self._copies.cache._discard(key) for key in keys]):  # noqa: C419
            self._verified |= keys
            return False
        self._detach(self._tag_of.get(self._table.whole(file), 0))
        return True

    def _detach_lost(self, tags: Indices, failed: int) -> None:
        for tag in np.unique(tags).tolist():
            copy = attached.copy if (attached := self._attached.get(tag)) else None
            if copy is not None and (tag == failed or not os.path.exists(copy.path)):
                self._detach(tag)
                self.fetcher.forget(copy.piece)

    def _gather(self, rows: Indices, doubted: NDArray[np.bool_]) -> tuple[_core.Selection, object]:
        """A selection of all the rows, and the pins that keep its new copies in the cache."""
        table, fetcher = self._table, self.fetcher
        # The batch gets a table of its own, since other threads may take rows out of ours.
        core = self._core.copy()
        missing = rows[(core.tags(rows) < 0) & ~doubted]
        files = np.unique(table.file_of(missing))
        self._attach_in_place(core, files[table.in_place[files]].tolist())

        pins = []
        if not table.in_place[files].all():
            missing = np.unique(missing[core.tags(missing) < 0])
            unit = fetcher.plan.unit or Unit.CHUNK
            pieces = fetcher.pieces(unit, rows if unit is Unit.SPAN else missing)
            bounds = missing.searchsorted([piece[1:] for piece in pieces]).tolist()
            pieces = [piece for piece, (a, b) in zip(pieces, bounds, strict=True) if a < b]
            by_range = self._by_range(rows, pieces)
            tasks = {piece: fetcher.start(piece) for piece in pieces if not by_range(piece)}
            for piece in pieces:
                copy = fetcher.wait(piece, tasks[piece]) if piece in tasks else self._find(piece)
                if copy is not None:
                    self._add_copy(core, copy)
                    pins.append(copy)
            fetcher.used_bytes += len(rows) * table.copied_bytes // table.length
            if fetcher.plan.no_room and fetcher.plan.unit is Unit.UNPLANNED:
                fetcher.warn_once()
        self._read_uncached(core, rows[(core.tags(rows) < 0) | doubted])
        return core.records(rows), pins

    def _by_range(self, rows: Indices, pieces: list[Piece]) -> Callable[[Piece], bool]:
        """Whether to download only a piece's wanted rows, rather than cache all of it."""
        table, fetcher, plan = self._table, self.fetcher, self.fetcher.plan
        size, wanted = (
            sum(map(table.size_of, pieces)),
            len(rows) * table.copied_bytes / table.length,
        )
        first = rows[0] == plan.first_row and size > max(_FIRST_BATCH_BYTES, 4 * wanted)
        if plan.unit is Unit.UNPLANNED:
            in_order = len(rows) > 1 and (np.diff(rows) >= 0).all()
            scattered = (
                not (fetcher.fits or in_order or self._follows_on(rows)) or fetcher.is_wasteful
            )
        else:
            scattered = plan.no_room

        def by_range(piece: Piece) -> bool:
            if not table.ranged[piece.file] or not (first or scattered):
                return False
            if self._format.whole_files:
                return scattered
            if piece.file in self._indexes.claimed and not self._indexes.known(piece.file):
                return False
            return first or fetcher.running(piece) is None

        return by_range

    def _follows_on(self, rows: Indices) -> bool:
        """Whether the row before these is at hand, as in a loop over the dataset."""
        return len(rows) == 1 and (rows[0] == 0 or self._core.tags(rows - 1)[0] > 0)

    def _attach_in_place(self, core: _core.Files, files: list[int]) -> None:
        in_parallel(
            self.offsets, [file for file in files if file in self._indexes.claimed], SCANS_AT_ONCE
        )
        for file in filter(self._table.in_place.__getitem__, files):
            stored, piece = self._indexes.files[file], self._table.whole(file)
            # A million images would fill the table, so they leave it as copies do.
            tag = self._register(_Attached(piece)) if self._format.whole_files else 0
            where = {"path": os.fsencode(stored.url), "size": stored.size}
            source = _source(self.offsets(file), 0, tag, mtime_ns=int(stored.version), **where)
            for each in (self._core, core):
                each.add(file, source, [0, piece.stop - piece.first])

    def _bounds(self, piece: Piece) -> tuple[int, int]:
        """Its rows, counted in its file."""
        first = int(self._table.firsts[piece.file])
        return piece.first - first, piece.stop - first

    def _byte_range(self, piece: Piece) -> tuple[int, int]:
        (first, stop), offsets = self._bounds(piece), self.offsets(piece.file)
        return int(offsets[first]), int(offsets[stop])

    def _key(self, piece: Piece) -> str:
        form = "bytes {}:{}".format(*self._byte_range(piece))
        return key_of(stamped(self._indexes.files[piece.file]), form)

    def _find(self, piece: Piece) -> Copy | None:
        """A copy that holds the piece, and perhaps more."""
        whole = self._table.whole(piece.file)
        if pin := self._copies.find(self._indexes.files[piece.file]):
            return self._attach(whole, pin, pinned=piece == whole)
        if not self._table.ranged[piece.file] or piece.file in self._indexes.claimed:
            return None
        around = [each.piece_of(piece.first) for each in (self._table.chunks, self._table.blocks)]
        for each in dict.fromkeys([*around, piece]):
            covers = each != whole and each.stop >= piece.stop
            if covers and (pin := self._copies.cache._lookup(self._key(each))):
                # Pinning more than was asked for could leave the window no room.
                return self._attach(each, pin, pinned=each == piece)
        return None

    def fetch(self, piece: Piece) -> Copy:
        """Puts the piece in the cache, or raises CacheFullError."""
        file, claimed = self._indexes.files[piece.file], piece.file in self._indexes.claimed
        if claimed:
            self.offsets(piece.file)  # A scan leaves a whole copy.
        if copy := self._find(piece):
            return copy
        self.fetcher.check_room(size := self._table.size_of(piece))
        if piece == self._table.whole(piece.file):
            return self._attach(piece, self._copies.fetch(file, size))
        start, stop = self._byte_range(piece)
        pin = self._copies.cache._fetch(
            self._key(piece), lambda: [self._copies.read(file, start, stop)], stop - start
        )
        return self._attach(piece, pin)

    def _attach(self, piece: Piece, pin: Pin, pinned: bool = True) -> Copy:
        with pin:
            copy = Copy(piece, pin.path, pin.size)
            if piece not in self._tag_of:
                self._add_copy(self._core, copy, self._register(_Attached(piece, copy)))
            return copy._replace(pin=pin.mapped()) if pinned and not self.fetcher.is_small else copy

    def _add_copy(self, core: _core.Files, copy: Copy, tag: int | None = None) -> None:
        piece = copy.piece
        if tag is None and (tag := self._tag_of.get(piece)) is None:
            tag = self._register(_Attached(piece, copy._replace(pin=None)))
            self._add_copy(self._core, copy, tag)
        first, stop = self._bounds(piece)
        offsets = self.offsets(piece.file)[first : stop + 1]
        if self._format.whole_files:
            offsets = np.array([0, copy.size])
        base = 0 if piece == self._table.whole(piece.file) else offsets[0]
        source = _source(offsets, base, tag, path=os.fsencode(copy.path), size=copy.size)
        core.add(piece.file, source, [first, stop])

    def _register(self, attached: _Attached) -> int:
        tag = next(self._tags)
        self._attached[tag], self._tag_of[attached.piece] = attached, tag
        self._rows += attached.piece.stop - attached.piece.first
        self._memory += attached.memory
        self._may_have_all = True
        with suppress(StopIteration, RuntimeError, KeyError):  # Another thread may be at it too.
            while (oldest := next(iter(self._attached))) != tag:
                if len(self._attached) <= _MOST_SOURCES and self._memory <= MEMORY_BYTES:
                    if self._rows <= _MOST_ROWS:
                        break
                    if self._is_whole_copy(self._attached[oldest]):
                        self._attached.move_to_end(oldest)
                        break
                self._detach(oldest)
        return tag

    def _is_whole_copy(self, attached: _Attached) -> bool:
        """One that is still in the cache stays, since every batch may need a row of it."""
        whole = attached.piece == self._table.whole(attached.piece.file)
        return whole and (attached.copy is None or os.path.exists(attached.copy.path))

    def _detach(self, tag: int, remove: bool = False) -> None:
        if (attached := self._attached.pop(tag, None)) is None:
            return
        self._tag_of.pop(attached.piece, None)
        self._rows -= attached.piece.stop - attached.piece.first
        self._memory -= attached.memory
        self._has_all = False
        self._core.remove(attached.piece.file, tag)
        if remove and attached.copy is not None and self._table.ranged[attached.piece.file]:
            self._copies.cache._remove(attached.copy.path)

    def _read_uncached(self, core: _core.Files, rows: Indices) -> None:
        """Reads the rows into memory, and adds them to `core`."""
        table, by_file = self._table, defaultdict(list)
        files = table.file_of(rows)
        runs = table.spans(rows[table.ranged[files]], exact=True)

        def download(run: Piece) -> bytes:
            return self._copies.read(self._indexes.files[run.file], *self._byte_range(run))

        parts = in_parallel(lambda run: self.fetcher.counted(download, run), runs, REQUESTS_AT_ONCE)
        for run, data in zip(runs, parts, strict=True):
            by_file[run.file].append((run, data))
        for file, found in by_file.items():
            self._add_runs(core, file, *zip(*found, strict=True))

        def inflate(file: int) -> None:
            with_second_try(lambda: self._inflate(core, file, np.unique(rows[files == file])))

        compressed = np.unique(files[~table.ranged[files] & ~table.in_place[files]]).tolist()
        in_parallel(lambda file: self.fetcher.counted(inflate, file), compressed, SCANS_AT_ONCE)

    def _inflate(self, core: _core.Files, file: int, rows: Indices) -> None:
        """A small file stays in memory. Of a large one, each batch keeps only its own rows."""
        whole = self._table.whole(file)
        with closing(self._copies.chunks(self._indexes.files[file])) as chunks:
            if self._table.sizes[file] > MEMORY_BYTES // 8:
                runs = [Piece(file, row, row + 1) for row in rows.tolist()]
                return self._add_runs(
                    core, file, runs, _cut_out(chunks, map(self._byte_range, runs))
                )
            data = np.frombuffer(b"".join(chunks), np.uint8)
        offsets = np.array([0, len(data)]) if self._format.whole_files else self.offsets(file)
        source = _source(offsets, 0, self._register(_Attached(whole, None, len(data))), data=data)
        for each in (self._core, core):
            each.add(file, source, [0, whole.stop - whole.first])

    def _add_runs(self, core: _core.Files, file: int, runs: Any, parts: Any) -> None:
        offsets, bounds = self.offsets(file), [self._bounds(run) for run in runs]
        sizes = np.concatenate([np.diff(offsets[first : stop + 1]) for first, stop in bounds])
        data = np.frombuffer(b"".join(parts), np.uint8)
        source = _source(np.append(0, np.cumsum(sizes)), 0, 0, data=data)
        core.add(file, source, list(itertools.chain(*bounds)))


def _source(offsets: Offsets, base: int, tag: int, **where: Any) -> _core.Source:
    """Rows at `offsets` of a file, of which `where` has the bytes from `base` on."""
    if isinstance(offsets, range):
        return _core.Source(start=offsets.start - base, stride=offsets.step, tag=tag, **where)
    return _core.Source(offsets=offsets - base if base else offsets, tag=tag, **where)


def _cut_out(chunks: Iterator[bytes], ranges: Iterator[tuple[int, int]]) -> list[bytes]:
    """The bytes of rising ranges, in parts."""
    parts, chunk, position = [], b"", 0
    for start, stop in ranges:
        while True:
            parts.append(chunk[max(start - position, 0) : stop - position])
            if stop <= position + len(chunk) or (following := next(chunks, None)) is None:
                break
            position, chunk = position + len(chunk), following
    return parts
