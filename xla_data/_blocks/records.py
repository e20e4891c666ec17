"""Reads batches of a `RecordFormat`.

A batch whose rows are all attached costs one call of the core. Attached copies are not pinned, so
one may have been evicted or damaged. The read then fails, and is repeated once that is mended.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from xla_data._blocks.fetcher import Copy, Plan, Unit
from xla_data._blocks.format import Integers
from xla_data._blocks.indexes import Indexes
from xla_data._blocks.pieces import Pieces
from xla_data._blocks.table import Piece, Table
from xla_data._native import _core
from xla_data._order.order import Indices

Result = TypeVar("Result")
Consumer = Callable[[_core.Selection], Result]

_FIRST_BATCH_BYTES = 32 << 20
"""A pass's first batch is read by ranges if its blocks are larger than this."""
_DAMAGE = frozenset({"length_crc", "payload_crc", "misplaced"})
_LOST = frozenset({"gone", "changed", "truncated", "io"})
_LOSSES = 3
"""After so many copies were lost during one batch, it does without the cache."""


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
    """One for each process, shared by its threads."""

    def __init__(self, indexes: Indexes, table: Table, plan: Plan) -> None:
        self._table, self._pieces = table, Pieces(indexes, table, plan)
        self._attached, self.fetcher = self._pieces.attached, self._pieces.fetcher
        self._core, self.offsets = self._attached.core, self._pieces.offsets

    def has_all(self) -> bool:
        return self._attached.has_all()

    def end_pass(self) -> None:
        """It holds no pin between batches."""

    def read(self, rows: Indices, consume: Consumer[Result]) -> Result:
        """`consume` may be called more than once. A bad row raises `_core.RecordError`."""
        try:
            result = consume(self._core.records(rows))
        except _core.RecordError as error:
            result = self._mend_and_read(rows, consume, error)
        if self.fetcher.unreported:
            self.fetcher.report()
        return result

    def read_joined(
        self, others: Sequence["RecordReader"], rows: Indices, consume: Consumer[Result]
    ) -> Result:
        """As `read`, counting on through the rows of `others`. It fails unless all are at hand."""
        following = [other._core.records(rows[:0]) for other in others]
        result = consume(self._core.records(rows, following))
        for reader in (self, *others):
            if reader.fetcher.unreported:
                reader.fetcher.report()
        return result

    def _mend_and_read(
        self, rows: Indices, consume: Consumer[Result], error: _core.RecordError
    ) -> Result:
        """Bytes may be damaged in a copy or on their way, so only a row's second failure counts."""
        failures, losses = Counter[int](), 0
        doubted = np.zeros(len(rows), bool)
        """The rows to download again, passing over the cache."""
        suspects: set[str | None] = set()
        while True:
            place, code, _ = error.args
            file, tags = int(self._table.file_of(rows[place])), self._core.tags(rows)
            failures[place] += code in _DAMAGE
            losses += code in _LOST
            mendable = code in _DAMAGE | _LOST and not self._table.in_place[file]
            if code != "detached" and (not mendable or failures[place] > 1 or losses > 2 * _LOSSES):
                raise error
            if code in _DAMAGE and self._table.ranged[file]:
                doubted |= (tags == tags[place]) & self._table.ranged[self._table.file_of(rows)]
                suspect = self._attached.by_tag.get(int(tags[place]))
                suspects.add(suspect and suspect.path)
            elif code in _DAMAGE:
                self._pieces.verify_once(file)
            if code != "detached":
                self._detach_lost(tags, int(tags[place]))
                doubted |= losses > _LOSSES
            try:
                selection, _pins = self._gather(rows, doubted)
                result = consume(selection)
                break
            except _core.RecordError as another:
                if (error := another).args[1] == "detached":  # Fewer bytes came than the index has.
                    raise _core.RecordError(error.args[0], "truncated", "") from None
        for path in filter(None, suspects):
            self.fetcher.cache._remove(path)
        return result

    def _detach_lost(self, tags: Indices, failed: int) -> None:
        for attachment in filter(None, map(self._attached.by_tag.get, np.unique(tags).tolist())):
            if attachment.tag == failed or attachment.is_lost():
                self._attached.detach(attachment.tag)
                self.fetcher.forget(attachment.piece)

    def _gather(self, rows: Indices, doubted: NDArray[np.bool_]) -> tuple[_core.Selection, object]:
        """A selection of all the rows, and the pins that keep its new copies in the cache."""
        # The batch gets a table of its own, since other threads may take rows out of ours.
        core, in_place = self._core.copy(), self._table.in_place
        files = np.unique(self._table.file_of(rows[core.tags(rows) < 0]))
        self._pieces.open_in_place(core, files[in_place[files]].tolist())
        missing = np.unique(rows[(core.tags(rows) < 0) & ~doubted])
        copies = self._copies_for(rows, missing) if len(missing) else []
        for copy in {copy.piece: copy for copy in copies}.values():
            self._pieces.add_copy(core, copy)
        if len(uncached := rows[(core.tags(rows) < 0) | doubted]):
            self._pieces.read_uncached(core, uncached)
        return core.records(rows), copies

    def _copies_for(self, rows: Indices, missing: Indices) -> list[Copy]:
        """Fetches the pieces that are worth caching, and finds those that are cached anyway."""
        fetcher, plan = self.fetcher, self.fetcher.plan
        unit = plan.unit or Unit.CHUNK
        # The lookahead made its spans from all of the batch.
        pieces = fetcher.pieces(unit, rows if unit is Unit.SPAN else missing)
        bounds = missing.searchsorted([(piece.first, piece.stop) for piece in pieces]).tolist()
        pieces = [piece for piece, (a, b) in zip(pieces, bounds, strict=True) if a < b]

        hurry, scattered = self._is_large_first_batch(rows, pieces), self._is_scattered(rows)
        tasks = {
            piece: fetcher.start(piece)
            for piece in pieces
            if not (hurry or (scattered and fetcher.running(piece) is None))
            or not self._pieces.can_download_rows(piece.file)
        }
        found = [
            fetcher.wait(piece, tasks[piece]) if piece in tasks else self._pieces.find(piece)
            for piece in pieces
        ]
        fetcher.used_bytes += int(len(rows) * self._table.row_bytes)
        if plan.no_room and plan.unit is Unit.UNPLANNED:
            fetcher.warn_once()
        return list(filter(None, found))

    def _is_large_first_batch(self, rows: Indices, pieces: list[Piece]) -> bool:
        """Whether it would otherwise wait for the whole window to arrive."""
        if rows[0] != self.fetcher.plan.first_row:
            return False
        size = sum(map(self._table.size_of, pieces))
        return size > max(_FIRST_BATCH_BYTES, 4 * len(rows) * self._table.row_bytes)

    def _is_scattered(self, rows: Indices) -> bool:
        """Whether the cache would drop the rest of a piece before it is read."""
        if self.fetcher.plan.unit is not Unit.UNPLANNED:
            return bool(self.fetcher.plan.no_room)
        if len(rows) > 1:
            in_order = (np.diff(rows) >= 0).all()
        else:  # A loop over the dataset has the row before at hand.
            in_order = rows[0] == 0 or self._core.tags(rows - 1)[0] > 0
        return self.fetcher.is_wasteful or not (self.fetcher.fits or in_order)
