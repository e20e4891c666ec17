"""Reads the rows of a `Format`, whose blocks are decoded into the cache once and then mapped."""

import functools
import os
import tempfile
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from xla_data._blocks.copies import stamped
from xla_data._blocks.data_file import OpenDataFile
from xla_data._blocks.failures import naming
from xla_data._blocks.fetcher import Copy, Fetcher, Plan, Unit
from xla_data._blocks.format import BlockInfo, Format
from xla_data._blocks.indexes import SCANS_AT_ONCE, Indexes
from xla_data._blocks.table import Piece, Table
from xla_data._errors import XlaDataError
from xla_data._native import _core
from xla_data._order.order import Indices
from xla_data._parallel import in_parallel
from xla_data._storage.cache_space import Disk
from xla_data._storage.file_cache import key_of
from xla_data._storage.store import with_second_try

Result = TypeVar("Result")

_MOST_LOADED = 8192
_SPILL_RESERVE = 5 * 10**9
"""What temporary files leave free for checkpoints, at most: the alternative is memory."""


class BlockReader:
    """One for each process, shared by its threads.

    A loaded block is pinned in the cache, since its format holds views of the mapping.
    """

    def __init__(
        self, indexes: Indexes, table: Table, plan: Plan, format: Format, key: str
    ) -> None:
        self._indexes, self._table, self._format, self._key = indexes, table, format, key
        self._cache = indexes.copies.cache
        self.fetcher = Fetcher(table, self._cache, plan, self._fetch)
        self._loaded: dict[int, Any] = {}
        self._decoding: dict[tuple[int, int], threading.Lock] = {}
        """For blocks that the cache has no room for. By process, as a fork may find one held."""
        self._last_read = np.zeros(len(table.blocks.sizes), np.int64)
        self._clock = 0

    def has_all(self) -> bool:
        """Whether every row is at hand, so that nothing need be fetched ahead."""
        return len(self._loaded) == len(self._last_read)

    def end_pass(self) -> None:
        if not self._keeps_all():
            self._loaded = {}

    def read(
        self, rows: Indices, consume: Callable[[Sequence[Any], Indices, Indices], Result]
    ) -> Result:
        numbers = self._table.blocks.part_of(rows)
        distinct, which = np.unique(numbers, return_inverse=True)
        self._clock += len(rows)
        self._last_read[distinct] = self._clock
        try:
            blocks = list(map(self._loaded.__getitem__, distinct.tolist()))
        except KeyError:
            blocks = self._load_all(distinct)
        if self.fetcher.unreported:
            self.fetcher.report()
        return consume(blocks, which, rows - self._table.blocks.edges[numbers])

    def _load_all(self, numbers: Indices) -> list[Any]:
        self._unload(numbers)
        loaded = self._loaded.copy()
        missing = np.array([n for n in numbers.tolist() if n not in loaded], np.int64)
        pieces = dict(zip(missing.tolist(), self._table.blocks.pieces(missing), strict=True))
        tasks = {number: self.fetcher.start(piece) for number, piece in pieces.items()}
        uncached = []
        for number, piece in pieces.items():
            if (copy := self.fetcher.wait(piece, tasks[number])) is None:
                uncached.append(number)
            else:
                loaded[number] = self._load(number, piece, copy.pin)

        def load_uncached(number: int) -> None:
            piece, key = pieces[number], (os.getpid(), number)
            with self._decoding.setdefault(key, threading.Lock()):
                if (block := self._loaded.get(number)) is None:
                    block = self._load(number, piece, with_second_try(lambda: self._spill(piece)))
                loaded[number] = block

        in_parallel(functools.partial(self.fetcher.counted, load_uncached), uncached, SCANS_AT_ONCE)
        if uncached and self.fetcher.plan.unit is Unit.UNPLANNED:
            self.fetcher.warn_once()
        return [loaded[number] for number in numbers.tolist()]

    def _keeps_all(self) -> bool:
        """Whether to keep every block loaded. Its pins must leave room for other datasets."""
        few = len(self._last_read) <= _MOST_LOADED
        return few and self.fetcher.is_small and not self.fetcher.plan.no_room

    def _unload(self, wanted: Indices) -> None:
        """Lets go of the blocks that are no longer in use."""
        # Under an order that is not ours, any block may be needed next.
        unplanned = self.fetcher.plan.unit is Unit.UNPLANNED and not self.fetcher.plan.no_room
        if self._keeps_all() or (
            unplanned and self.fetcher.fits and len(self._loaded) < _MOST_LOADED
        ):
            return
        numbers = np.array(list(self._loaded), np.int64)
        age = self._clock - self._last_read[numbers]
        old = numbers[age > self._table.idle_rows + len(wanted)].tolist()
        for number in set(old).difference(wanted.tolist()):
            self._loaded.pop(number, None)

    def _spill(self, piece: Piece) -> Any:
        """The decoded block in a nameless temporary file, or in memory if the disk is short."""
        try:
            disk = Disk.of(tempfile.gettempdir())
            if disk.free - self._table.size_of(piece) > min(disk.reserve, _SPILL_RESERVE):
                with tempfile.TemporaryFile() as file:
                    file.writelines(self._decoded(piece))
                    file.flush()
                    return _core.map_file(file.fileno(), file.tell(), True)
        except OSError as error:
            if isinstance(error, XlaDataError):
                raise
        return b"".join(self._decoded(piece))

    def _info(self, piece: Piece) -> tuple[int, BlockInfo]:
        """The block's number in its file, and what the index says of it."""
        blocks = self._table.blocks
        number = int(blocks.edges.searchsorted(piece.first) - blocks.files.searchsorted(piece.file))
        return number, self._indexes.facts[piece.file].blocks[number]

    def _naming(self, piece: Piece) -> Any:
        first, meta = (
            piece.first - self._table.firsts[piece.file],
            self._indexes.facts[piece.file].meta,
        )
        url = self._indexes.files[piece.file].url
        return naming(self._format, url, lambda row: self._format.describe(int(first + row), meta))

    def _load(self, number: int, piece: Piece, data: Any) -> Any:
        with self._naming(piece):
            block = self._format.load(self._info(piece)[1], memoryview(data))
        self._loaded[number] = block
        return block

    def _decoded(self, piece: Piece) -> Generator[bytes, None, None]:
        file, info = self._indexes.files[piece.file], self._info(piece)[1]
        compressed = self._indexes.facts[piece.file].compressed
        with OpenDataFile(self._indexes.copies, file, compressed) as opened:
            try:
                with self._naming(piece):
                    opened.fetch(info.ranges)
                    yield from map(bytes, self._format.decode(info, opened))
            finally:
                opened.check_unchanged()

    def _fetch(self, piece: Piece) -> Copy:
        file, size = self._indexes.files[piece.file], self._table.size_of(piece)
        key = key_of(stamped(file), f"block {self._info(piece)[0]} {self._key}")
        if (pin := self._cache._lookup(key)) is None:
            self.fetcher.check_room(size)
            pin = self._cache._fetch(key, lambda: self._decoded(piece), reserve=size)
        with pin:
            return Copy(piece, pin.path, pin.size, pin.mapped(readable=True))
