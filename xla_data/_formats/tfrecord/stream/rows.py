"""Records in memory, described by arrays, so that moving them costs no Python for each record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from xla_data._formats.tfrecord.failures import explain
from xla_data._formats.tfrecord.framing import Block
from xla_data._formats.tfrecord.parser import Parser
from xla_data._native import _core
from xla_data._ops.collate import collate
from xla_data._order.order import Indices
from xla_data._timing import count, stage

T = TypeVar("T")

SLOT, START, SIZE, KEY, OFFSET = range(5)
RECORD_BITS = 40
"""A key is a file's number above this many bits of record number."""


@dataclass(frozen=True)
class Rows:
    buffers: Sequence[bytes | memoryview]
    urls: Sequence[str]
    """The file of each buffer."""
    table: Indices
    """(5, rows): a row's buffer, its start and framed size there, its key, its offset on file."""

    @staticmethod
    def of_block(block: Block, file: int) -> "Rows":
        starts, first = block.offsets[:-1], (file << RECORD_BITS) + block.first
        table = np.zeros((5, len(starts)), np.int64)
        table[START], table[SIZE] = starts, block.offsets[1:] - starts
        table[KEY], table[OFFSET] = np.arange(first, first + len(starts)), starts + block.position
        return Rows([block.data], [block.url], table)

    @staticmethod
    def join(pieces: Sequence["Rows"]) -> "Rows":
        if len(pieces) == 1:
            return pieces[0]
        table = np.concatenate([np.empty((5, 0), np.int64), *(p.table for p in pieces)], axis=1)
        slots = np.cumsum([0, *(len(piece.buffers) for piece in pieces)])[:-1]
        table[SLOT] += np.repeat(slots, np.array([len(piece) for piece in pieces], np.int64))
        buffers = [buffer for piece in pieces for buffer in piece.buffers]
        return Rows(buffers, [url for piece in pieces for url in piece.urls], table)

    def __len__(self) -> int:
        return self.table.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.compacted()
        return Rows, (rows.buffers, rows.urls, rows.table)

    @property
    def nbytes(self) -> int:
        return int(self.table[SIZE].sum())

    def cut(self, start: int, stop: int) -> "Rows":
        return Rows(self.buffers, self.urls, self.table[:, start:stop])

    def take(self, rows: Indices) -> "Rows":
        return Rows(self.buffers, self.urls, self.table.take(rows, axis=1))

    def record(self, row: int) -> int:
        return int(self.table[KEY, row]) % (1 << RECORD_BITS)

    def compacted(self) -> "Rows":
        """The same rows in buffers that hold nothing else."""
        table = self.table.copy()
        buffers: list[bytes] = []
        urls = []
        for slot in np.unique(table[SLOT]).tolist():
            rows = np.flatnonzero(self.table[SLOT] == slot)
            starts, sizes = table[START, rows], table[SIZE, rows]
            view = memoryview(self.buffers[slot])
            spans = map(slice, starts.tolist(), (starts + sizes).tolist())
            table[SLOT, rows], table[START, rows] = len(buffers), np.cumsum(sizes) - sizes
            buffers.append(b"".join(map(view.__getitem__, spans)))
            urls.append(self.urls[slot])
        return Rows(buffers, urls, table)


@dataclass(frozen=True)
class RecordGroup:
    """The `Group` of a TFRecordStream."""

    rows: Rows
    parser: Parser
    size: int
    state: dict[str, Any]
    skipped: int = 0

    @property
    def keys(self) -> Indices:
        return self.rows.table[KEY]

    def samples(self) -> list[Any]:
        return self._parse(self.parser.samples)

    def batch(self) -> Any:
        return self._parse(self.parser.batch) if self.parser.stacks else collate(self.samples())

    def _origin(self, row: int) -> str:
        return f"{self.rows.urls[self.rows.table[SLOT, row]]}, record {self.rows.record(row)}"

    def check_names(self) -> None:
        """Does the parser's one check of feature names, which would else travel to every worker."""
        self._apply(self.parser.check_names)

    def _parse(self, parse: Callable[[_core.Selection], T]) -> T:
        count("bytes_read", self.rows.nbytes)
        if self.skipped:
            count("skipped_records", self.skipped)
        return self._apply(parse)

    def _apply(self, parse: Callable[[_core.Selection], T]) -> T:
        rows, table = self.rows, self.rows.table
        with stage("read"):
            selection = _core.Selection.of_buffers(
                rows.buffers, table[SLOT], table[START], table[SIZE]
            )
            try:
                return parse(selection)
            except _core.RecordError as error:
                row, code, detail = error.args
                url, offset = rows.urls[table[SLOT, row]], int(table[OFFSET, row])
                raise explain(code, detail, url, rows.record(row), offset) from None
