"""Takes rows from one lane, whatever its chunks' sizes, and knows its position."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from xla_data._errors import UsageError
from xla_data._ops.streams.chunks import Chunk, ChunkTask, Cursor, Lane, Piece
from xla_data._order.mixing import Interleaving
from xla_data._order.order import Indices

Position = dict[str, Any]
"""Where a reader stands, as JSON values. Empty at the start of a lane."""

Submit = Callable[[ChunkTask], Callable[[], Chunk]]
"""Starts a task, and gives a function that waits for its chunk."""

MOST_READ = 1024
"""Samples that are read in one call."""
_FEWEST_READ = 16
_SLOTS_AT_ONCE = 1024


class LaneReader(Protocol):
    def fill(self, count: int) -> bool:
        """Submits or receives one chunk of each source, unless `count` rows are at hand."""

    def take(self, places: Indices) -> list[Piece]:
        """The next rows, once `fill` has said that they are at hand."""

    def position(self) -> Position: ...


def fill_all(readers: Iterable[LaneReader], count: int) -> None:
    """In rounds, so that workers make the chunks of all lanes at the same time."""
    waiting = list(readers)
    while waiting := [reader for reader in waiting if not reader.fill(count)]:
        pass


def end_of(position: Position) -> Cursor:
    """The cursor after all that has been read."""
    return dict(position.get("end", position))


def rows_would_shift(name: object) -> UsageError:
    return UsageError(
        f"{name!r} gives other rows than when the state was saved, so resuming would repeat some "
        "samples and lose others. Restore its tokenizer, filter and pack() arguments, or leave "
        "the state out to start afresh. A function that draws random numbers needs "
        "map(random=True) and its rng."
    )


class ChunkReader:
    """With `ahead`, it keeps the next chunk under way. Without, it asks for no more than it needs.

    It fails once `patience` samples in a row have given no row.
    """

    def __init__(
        self,
        name: object,
        lane: Lane,
        position: Position,
        submit: Submit,
        *,
        ahead: bool,
        patience: int,
    ) -> None:
        self._name, self._lane, self._submit = name, lane, submit
        self._usual = max(lane.request.width, _FEWEST_READ) if ahead else None
        self._patience, self._fruitless = patience, 0
        self._position = position
        self._saved = position if position.get("taken") else None
        self._next: Cursor = position.get("start", {})
        self._pending: tuple[ChunkTask, Callable[[], Chunk]] | None = None
        self._chunks: deque[tuple[ChunkTask, Chunk]] = deque()
        self._taken = self._at_hand = 0

    def fill(self, count: int) -> bool:
        while self._lacks(count):
            if self._pending is not None:
                self._receive(*self._pending)
            if self._lacks(count):
                self._request(count - self._at_hand)
                # A lane that finds nothing goes on alone, or all would read as far before it fails.
                if self._fruitless * self._lane.request.lanes < self._patience:
                    return False
            elif self._usual is not None:  # Now, or workers would idle until all lanes are full.
                self._request(self._usual)
        return True

    def take(self, places: Indices) -> list[Piece]:
        pieces = []
        self._at_hand -= len(places)
        while len(places):
            task, chunk = self._chunks[0]
            count = min(len(places), chunk.size - self._taken)
            pieces.append(Piece(chunk, slice(self._taken, self._taken + count), places[:count]))
            places, self._taken = places[count:], self._taken + count
            self._position = _position_in(task, chunk, self._taken)
            if self._taken == chunk.size:
                self._chunks.popleft()
                self._taken = 0
                if self._usual is None:  # Nothing of it has to be made again.
                    self._position = {"start": chunk.end, "end": chunk.end}
        return pieces

    def position(self) -> Position:
        return self._position

    def _lacks(self, count: int) -> bool:
        # A saved position is checked at once, even that of a source which is rarely drawn.
        return self._at_hand < count or bool(self._saved and self._usual)

    def _request(self, missing: int) -> None:
        wanted = max(self._usual or missing, min(self._fruitless, MOST_READ))
        task = ChunkTask(self._lane, self._next, self._saved["wanted"] if self._saved else wanted)
        self._pending = task, self._submit(task)

    def _receive(self, task: ChunkTask, wait: Callable[[], Chunk]) -> None:
        chunk, self._pending = wait(), None
        self._next, rows = chunk.end, chunk.size
        if (saved := self._saved) is not None:
            if _position_in(task, chunk, saved["taken"]) != saved:
                raise rows_would_shift(self._name)
            rows, self._saved = rows - saved["taken"], None
            self._taken = saved["taken"] if rows else 0
        if rows:
            self._chunks.append((task, chunk))
            self._at_hand += rows
        self._fruitless = 0 if chunk.size else self._fruitless + chunk.read
        if self._fruitless >= self._patience:
            raise UsageError(
                f"{self._name!r} gave no row for {self._fruitless:,} samples in a row. Check that "
                "its filter returns True for a sample to keep, and that documents have tokens. "
                "For a filter that keeps so little, call filter() before stream()."
            )


def _position_in(task: ChunkTask, chunk: Chunk, taken: int) -> Position:
    return {
        "start": task.start,
        "wanted": task.wanted,
        "end": chunk.end,
        "checksum": chunk.checksum,
        "rows": chunk.size,
        "taken": taken,
    }


class MixReader:
    """Takes each row from the reader of the source that `pattern` names."""

    def __init__(
        self, pattern: Interleaving, lane: Lane, sources: Sequence[LaneReader], drawn: int
    ) -> None:
        self._pattern, self._lane, self._sources, self._drawn = pattern, lane, sources, drawn
        self._coming = np.empty(0, np.int64)

    def fill(self, count: int) -> bool:
        needs = np.bincount(self._next_sources(count), minlength=len(self._sources)).tolist()
        filled = [reader.fill(need) for reader, need in zip(self._sources, needs, strict=True)]
        return all(filled)

    def take(self, places: Indices) -> list[Piece]:
        sources = self._next_sources(len(places))
        self._coming, self._drawn = self._coming[len(places) :], self._drawn + len(places)
        used = sorted(set(sources.tolist()))
        return [piece for n in used for piece in self._sources[n].take(places[sources == n])]

    def position(self) -> Position:
        positions = {str(n): source.position() for n, source in enumerate(self._sources)}
        begun = {number: position for number, position in positions.items() if position}
        width, lanes = self._lane.request.width, self._lane.request.lanes
        # What a schedule counts: the samples of all lanes, up to the end of this step.
        all_drawn = -(-self._drawn // width) * width * lanes
        return {"drawn": self._drawn, "all_drawn": all_drawn, "sources": begun} if begun else {}

    def _next_sources(self, count: int) -> Indices:
        if len(self._coming) < count:
            slots = self._drawn + np.arange(max(count, _SLOTS_AT_ONCE))
            self._coming, lanes = np.empty_like(slots), np.full(len(slots), self._lane.number)
            for source, rows, _ in self._pattern.split(slots, lanes):
                self._coming[rows] = source
        return self._coming[:count]
