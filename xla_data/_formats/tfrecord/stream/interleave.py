"""Reads several parts at once, and draws their records in an order that timing cannot change."""

import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_data._errors import XlaDataWarning
from xla_data._formats.tfrecord.framing import Block, Damage, sift
from xla_data._formats.tfrecord.reader import contents
from xla_data._formats.tfrecord.stream.ahead import OneAhead
from xla_data._formats.tfrecord.stream.rows import OFFSET, SIZE, Rows
from xla_data._formats.tfrecord.stream.shares import Part
from xla_data._native import _core
from xla_data._storage.files import StoredFile
from xla_data._storage.store import Storage

_AHEAD_BYTES = 2 << 20
_OPENED_AHEAD = 2
"""Parts that are being read before their turn, so that no batch waits for a first byte."""


@dataclass(frozen=True)
class RecordFiles:
    storage: Storage
    files: Sequence[StoredFile]
    skip_damage: bool

    def read(self, part: Part, record: int, position: int) -> Generator[Rows | Damage, None, None]:
        items = contents(
            self.storage,
            self.files[part.file],
            record=record,
            position=position,
            # Parsing checks payloads anyway, but too late to skip a row or to download it again.
            check_payloads=self.skip_damage or not self.files[part.file].is_local,
        )
        with closing(items):
            for item in _parsable(items) if self.skip_damage else items:
                if isinstance(item, Damage):
                    if not self.skip_damage:
                        raise item.error
                    if part.owns(np.array([item.record]))[0]:
                        yield item
                    continue
                rows = Rows.of_block(item, part.file)
                if part.strides:
                    rows = rows.take(np.flatnonzero(part.owns(np.arange(len(item)) + item.first)))
                    # A thin share would keep whole blocks alive in the shuffle window.
                    rows = rows.compacted() if 4 * len(rows) < len(item) else rows
                if len(rows):
                    yield rows


def _parsable(items: Iterable[Block | Damage]) -> Iterator[Block | Damage]:
    for item in items:
        yield from sift(item, _core.survey) if isinstance(item, Block) else [item]


def _in_runs(items: Generator[Rows | Damage, None, None]) -> Iterator[list[Rows | Damage]]:
    """Lists worth reading ahead: a record that straddles two reads comes as an item of its own."""
    run: list[Rows | Damage] = []
    size = 0
    with closing(items):
        try:
            for item in items:
                run.append(item)
                size += item.nbytes if isinstance(item, Rows) else 1024
                if size >= _AHEAD_BYTES:
                    yield run
                    run, size = [], 0
        except Exception:
            yield run
            raise
    yield run


class _OpenPart:
    def __init__(
        self, items: Generator[Rows | Damage, None, None], index: int, record: int, position: int
    ) -> None:
        self.runs = OneAhead(_in_runs(items))
        self._items = itertools.chain.from_iterable(self.runs)
        self.index, self.record, self.position = index, record, position
        self.finished = False
        self._rows: Rows | None = None
        self._failure: Exception | None = None

    def take(self, wanted: int, pieces: list[Rows], damage: list[Damage]) -> int:
        """Adds up to `wanted` rows to `pieces`, fewer only at the part's end. Returns how many."""
        left = wanted
        self.peek(damage)
        while left and not self.finished:
            if self._rows is None:
                assert self._failure is not None
                raise self._failure
            piece, rest = self._rows.cut(0, left), self._rows.cut(left, len(self._rows))
            pieces.append(piece)
            left -= len(piece)
            self.record = piece.record(-1) + 1
            self.position = int(piece.table[OFFSET, -1] + piece.table[SIZE, -1])
            self._rows = rest if len(rest) else None
            # Looking one record on means that a saved position never names a finished part.
            self.peek(damage)
        return wanted - left

    def peek(self, damage: list[Damage]) -> None:
        while self._rows is None and self._failure is None and not self.finished:
            try:
                item = next(self._items, None)
            except Exception as error:
                self._failure = error  # The rows before it are sound, so it waits for its turn.
                return
            if item is None:
                self.finished = True
            elif isinstance(item, Damage):
                damage.append(item)
            else:
                self._rows = item
                self.record, self.position = item.record(0), int(item.table[OFFSET, 0])


class Interleaver:
    """Draws evenly from `width` parts at a time; a finished one gives way to the next."""

    def __init__(
        self,
        source: RecordFiles,
        parts: Sequence[Part],
        width: int,
        cursor: dict[str, Any] | None = None,
    ) -> None:
        self._source, self._parts, self._width = source, parts, width
        self._next: int = cursor["next"] if cursor else 0
        self._active = [self._open(*part) for part in cursor["lanes"]] if cursor else []
        self._waiting: list[_OpenPart] = []
        self._damage: list[Damage] = []
        self._reported: set[str] = set()
        self._refill()

    @property
    def finished(self) -> bool:
        return not self._active

    def cursor(self) -> dict[str, Any]:
        places = [[part.index, part.record, part.position] for part in self._active]
        return {"next": self._next, "lanes": places}  # The stored format's word for open parts.

    def close(self) -> None:
        for part in self._active + self._waiting:
            part.runs.close()

    def rewind(self) -> None:
        """Starts again, once finished."""
        self._next = 0
        self._refill()

    def take(self, wanted: int) -> Rows:
        """The next rows, fewer than `wanted` only at the end."""
        pieces: list[Rows] = []
        while wanted and self._active:
            each, extra = divmod(wanted, len(self._active))
            for number, part in enumerate(self._active[:wanted]):
                wanted -= part.take(each + (number < extra), pieces, self._damage)
            self._replace_finished()
        return Rows.join(pieces)

    def report_damage(self) -> int:
        """Warns of what was skipped since the last call, and says how often that happened."""
        damage, self._damage = self._damage, []
        for item in damage:
            if item.code == "compression":
                message = f"Skipped the rest of a file: {item.error}"
            elif item.url not in self._reported:
                message = f"Skipped a record, as any more damage in its file will be: {item.error}"
            else:
                continue
            self._reported.add(item.url)
            warnings.warn(message, XlaDataWarning, stacklevel=1)
        return len(damage)

    def _replace_finished(self) -> None:
        while any(part.finished for part in self._active):
            self._active = [part for part in self._active if not part.finished]
            self._refill()
            if self._source.skip_damage:
                # Last files without a sound record would otherwise have no batch to count them.
                for part in self._active:
                    part.peek(self._damage)

    def _refill(self) -> None:
        wanted = self._width - len(self._active) + _OPENED_AHEAD
        stop = min(self._next + wanted, len(self._parts))
        self._waiting += [self._open(i) for i in range(self._next + len(self._waiting), stop)]
        while self._waiting and len(self._active) < self._width:
            self._active.append(self._waiting.pop(0))
            self._next += 1

    def _open(self, index: int, record: int = 0, position: int = 0) -> _OpenPart:
        items = self._source.read(self._parts[index], record, position)
        return _OpenPart(items, index, record, position)
