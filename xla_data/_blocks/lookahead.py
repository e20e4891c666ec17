"""Fetches what a loader's coming batches need, and pins it in the cache until they are read."""

import threading
from collections import defaultdict, deque
from contextlib import suppress
from typing import Protocol

import numpy as np

from xla_data._blocks.fetcher import Copy, Fetcher, Unit
from xla_data._blocks.table import Piece
from xla_data._errors import XlaDataError
from xla_data._ops.lookahead import Upcoming
from xla_data._order.order import HOLE, Indices
from xla_data._parallel import Task

_FEWEST_SAMPLED, _MOST_SAMPLED = 4, 64
_AHEAD_BYTES = 256 << 20
_AHEAD_PIECES = 1024
_AHEAD_BATCHES = 4096
_CLOSE_SECONDS = 2.0

_Fetches = dict[Piece, Task[Copy | None]]


class Reader(Protocol):
    fetcher: Fetcher

    def has_all(self) -> bool: ...

    def end_pass(self) -> None: ...


class BlockLookahead:
    """A thread walks through the coming batches, and starts a fetch for each piece that is new.

    A failure is left for the batch that needs the piece, which raises it in order.
    """

    def __init__(self, reader: Reader, upcoming: Upcoming) -> None:
        self._reader, self._upcoming = reader, upcoming
        self._fetcher, self._table = reader.fetcher, reader.fetcher.table
        self.lead: int | None = None
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._now = self._stop = 0
        self._batch_bytes = 0.0
        self._outer_unit = reader.fetcher.plan.unit

    def reached(self, batch: int, stop: int) -> None:
        with self._changed:
            self._now, self._stop = batch, stop
            if self._thread is None and not self._closed:
                self._begin()
            self._changed.notify()
        if self._fetcher.plan.no_room:
            self._fetcher.warn_once(self._batch_bytes)

    def close(self) -> None:
        with self._changed:
            closed, self._closed = self._closed, True
            self._changed.notify()
        if self._thread is not None and not closed:
            # An evaluation in the middle of an epoch hands the dataset back to the training pass.
            if self._fetcher.plan.unit is self._unit:
                self._fetcher.plan.unit = self._outer_unit
            if self._thread is not threading.current_thread():
                self._thread.join(_CLOSE_SECONDS)
            self._reader.end_pass()

    def _rows(self, batch: int) -> Indices:
        rows = self._upcoming(batch)
        return np.empty(0, np.int64) if rows is None else rows[rows != HOLE]

    def _first_batches(self) -> list[Indices]:
        """Enough to tell how this rank moves through the data."""
        batches, rows = [self._rows(self._now)], 0
        for batch in range(self._now + 1, min(self._now + _MOST_SAMPLED, self._stop)):
            rows += len(batches[-1])
            if len(batches) >= _FEWEST_SAMPLED and rows >= self._table.window:
                break
            batches.append(self._rows(batch))
        return batches

    def _begin(self) -> None:
        fetcher, table = self._fetcher, self._table
        batches = self._first_batches()
        rows = np.concatenate(batches)
        batch_rows = max(len(rows) / len(batches), 1e-3)
        share = min(batch_rows * (self._stop - self._now) / table.length, 1)
        fetcher.begin_pass(int(batches[0][0]) if len(batches[0]) else -1)
        capacity, all_fit = fetcher.own_capacity()
        in_order = len(rows) > 1 and bool((np.diff(rows) >= 0).all())
        if in_order:
            covered = sum(span.stop - span.first for each in batches for span in table.spans(each))
            unit = Unit.CHUNK if covered > 0.75 * (rows[-1] - rows[0]) else Unit.SPAN
        else:
            # A rank that reads all rows may fetch neighbouring blocks together. Its count of rows
            # can mislead where they repeat, but only such a rank meets the order's whole window.
            turn = table.blocks.part_of(rows[: table.window])
            reads_all = share > 0.9 and len(np.unique(turn)) > 0.6 * len(turn)
            unit = Unit.CHUNK if reads_all and all_fit else Unit.BLOCK
        self._unit = fetcher.plan.unit = unit
        self._parts = table.blocks if unit is Unit.BLOCK else table.chunks
        self._patience = 0 if in_order else table.idle_rows
        self._batch_bytes = batch_rows * table.row_bytes

        # Other ranks may use the same cache, so this one takes only its share of the spare room.
        spare = capacity - (0 if in_order else fetcher.window_bytes)
        spare = int(max(spare, 0) * max(share, 1 / 64) / 4)
        self._ahead_limit = min(spare, max(_AHEAD_BYTES, 8 * int(self._parts.sizes.max())))
        if not all_fit:
            self.lead = int(spare / max(self._batch_bytes, 1)) + 1
        self._thread = threading.Thread(target=self._run, name="xla-data-lookahead", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        self._unread = np.diff(self._parts.edges)
        self._last_seen = np.full(len(self._unread), -1)
        self._clock = self._checked_at = 0
        self._in_use: dict[int, _Fetches] = defaultdict(dict)
        self._ahead: deque[tuple[int, int]] = deque()
        """For each piece that is not needed yet, the batch that will need it and its size."""
        self._ahead_bytes = 0
        self._started: set[int] = set()
        self._finished: deque[tuple[int, _Fetches]] = deque()
        """The last batch that needs them, and the fetches whose pins then end."""
        self._next = self._now
        try:
            with suppress(XlaDataError):
                while self._wait_for_room() and not self._reader.has_all():
                    self._walk(self._next)
                    self._next += 1
        finally:
            held = [*self._in_use.values(), *(each for _, each in self._finished)]
            tasks = [task for fetches in held for task in fetches.values()]
            self._in_use.clear()
            self._finished.clear()
            for task in tasks:
                task.cancel()
            # Whoever closes a loader may next delete the cache's folder.
            for task in tasks:
                task.wait()

    def _wait_for_room(self) -> bool:
        """Lets go of what past batches needed, until the next may be fetched. False once closed."""
        with self._changed:
            while not self._closed:
                now = self._now
                while self._finished and self._finished[0][0] < now:
                    self._finished.popleft()
                while self._ahead and self._ahead[0][0] <= now:
                    self._ahead_bytes -= self._ahead.popleft()[1]
                self._next = max(self._next, now)
                room = self._ahead_bytes < self._ahead_limit and len(self._ahead) < _AHEAD_PIECES
                # With every piece on its way to a cache that holds them all, nothing is left to do.
                idle = len(self._started) == len(self._unread) and self.lead is None
                if not idle and self._next < min(self._stop, now + (_AHEAD_BATCHES if room else 2)):
                    return True
                self._changed.wait()
        return False

    def _walk(self, batch: int) -> None:
        fetcher, rows = self._fetcher, self._rows(batch)
        parts = self._parts.part_of(rows)
        new = rows if self._unit is Unit.SPAN else rows[self._last_seen[parts] < 0]
        self._clock += len(rows)
        self._last_seen[parts] = self._clock
        np.subtract.at(self._unread, parts, 1)
        fetcher.used_bytes += int(len(rows) * self._table.row_bytes)
        if wasteful := len(new) > 0 and fetcher.is_wasteful:
            fetcher.plan.no_room = True
        for piece in fetcher.pieces(self._unit, new) if len(new) else ():
            if self._table.in_place[piece.file] or (wasteful and self._table.ranged[piece.file]):
                continue
            part = int(self._parts.edges.searchsorted(piece.first, "right")) - 1
            if self._unit is not Unit.SPAN:
                self._started.add(part)
            fetches = self._in_use[part]
            if piece not in fetches:
                fetches[piece] = fetcher.start(piece)
                self._ahead.append((batch, size := self._table.size_of(piece)))
                self._ahead_bytes += size

        done = parts[self._unread[parts] <= 0].tolist()
        # Of a block whose other rows go to other ranks, or to nobody, no row is known as the last.
        if self._clock - self._checked_at > self._patience / 4:
            self._checked_at = self._clock
            in_use = np.fromiter(self._in_use, np.int64, len(self._in_use))
            done += in_use[self._last_seen[in_use] < self._clock - self._patience].tolist()
        for part in set(done):
            self._last_seen[part] = -1
            self._unread[part] = self._parts.edges[part + 1] - self._parts.edges[part]
            self._finished.append((batch, self._in_use.pop(part, {})))
