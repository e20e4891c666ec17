"""The segments in a bucket's folder: which sample lies where, and reading it through blocks."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xla_data._blocks.copies import Copies
from xla_data._blocks.dataset import FileDataset
from xla_data._blocks.format import Batch, DataFile, RecordFormat, RecordIndex, Records
from xla_data._blocks.index_file import FileIndex
from xla_data._blocks.indexes import Indexes
from xla_data._blocks.table import Partition
from xla_data._cache import segment
from xla_data._cache.store import T
from xla_data._native import _core
from xla_data._order.edges import run_at
from xla_data._order.order import Indices
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import StoredFile
from xla_data._storage.indexes import IndexStore
from xla_data._storage.store import Storage


@dataclass(frozen=True)
class Segment:
    file: StoredFile
    indices: Indices
    """Of the sample in each record."""
    offsets: Indices

    @staticmethod
    def read(storage: Storage, file: StoredFile, contents: StoredFile | None) -> "Segment":
        """From its table of contents, and by scanning whatever that does not list."""
        data = storage.read(contents) if contents else b""
        packed = contents is not None and contents.url.endswith(segment.PACKED_CONTENTS)
        entries = segment.unpack_entries(data) if packed else segment.parse_entries(data)[0]
        ends = entries["start"].astype(np.int64) + entries["size"]
        entries, end = entries[ends <= file.size], int(ends[ends <= file.size].max(initial=0))
        rest = segment.salvage(storage.read(file, end, file.size), end)
        return Segment.of(file, np.concatenate([entries, *rest]))

    @staticmethod
    def of(file: StoredFile, entries: segment.Entries) -> "Segment":
        starts = entries["start"].astype(np.int64)
        offsets = np.append(starts, starts[-1:] + entries["size"][-1:])
        return Segment(file, entries["index"].astype(np.int64), offsets)


class _SegmentFormat(RecordFormat):
    framed = True
    runs_python = False

    def compression(self, head: bytes, url: str) -> None:
        return None

    def index_key(self) -> str:
        return "cache segment"

    def index(self, file: DataFile) -> RecordIndex:
        raise AssertionError("A segment's table of contents is its index.")

    def read(self, records: Records) -> Batch:
        return list(records)


class _KnownIndexes(Indexes):
    def __init__(self, segments: list[Segment], copies: Copies) -> None:
        super().__init__([each.file for each in segments], copies, IndexStore(copies.storage))
        self.facts = {
            number: FileIndex(len(each.indices), each.file.size, offsets=each.offsets)
            for number, each in enumerate(segments)
        }

    def exact(self, number: int) -> FileIndex:
        return self.facts[number]


class SegmentRecords(FileDataset):
    """The records of these segments, end to end.

    With `block_edges`, what is downloaded together is each run of records whose samples lie between
    two of those indices. A host that takes whole blocks then downloads nothing else.
    """

    def __init__(
        self,
        segments: list[Segment],
        storage: Storage,
        cache: FileCache,
        block_edges: Indices | None,
    ) -> None:
        copies = Copies(storage, cache, _SegmentFormat(), [each.file for each in segments])
        self._open(_KnownIndexes(segments, copies))
        if block_edges is not None:
            self._table.blocks = _runs(segments, self._table.firsts, block_edges)

    def consume(self, rows: Indices, consume: Callable[[_core.Selection], T]) -> T:
        result: T = self._read_rows(rows, consume)
        return result


def _runs(segments: list[Segment], firsts: Indices, block_edges: Indices) -> Partition:
    starts = [
        np.flatnonzero(np.diff(run_at(block_edges, each.indices), prepend=-2)) for each in segments
    ]
    files = np.repeat(np.arange(len(segments)), list(map(len, starts)))
    sizes = [
        np.diff(each.offsets[np.append(rows, -1)])
        for each, rows in zip(segments, starts, strict=True)
    ]
    edges = np.append(firsts[files] + np.concatenate(starts), firsts[-1])
    return Partition(files, edges, np.concatenate(sizes))


class Catalog:
    """Segments are only added, so a record keeps its row."""

    def __init__(self, length: int) -> None:
        self.segments: list[Segment] = []
        self.files: dict[str, StoredFile] = {}
        self.firsts = [0]
        self.rows = np.full(length, -1)
        """Of each sample's record, counted through all segments, or -1."""
        self.count = 0
        self.records: SegmentRecords | None = None
        """Made when it is first needed, and again when it lacks a row."""

    def add(self, new: Segment) -> None:
        """Of a sample that is stored twice, the later record counts."""
        self.files[new.file.url] = new.file
        if not len(new.indices):
            return
        first = self.firsts[-1]
        self.segments.append(new)
        self.firsts.append(first + len(new.indices))
        inside = np.flatnonzero((new.indices >= 0) & (new.indices < len(self.rows)))
        indices = new.indices[inside]
        self.count += len(np.unique(indices[self.rows[indices] < 0]))
        self.rows[indices] = first + inside

    def locate(self, row: int) -> tuple[StoredFile, int, int]:
        """The file and the range of bytes."""
        number = bisect.bisect_right(self.firsts, row) - 1
        start, stop = self.segments[number].offsets[row - self.firsts[number] :][:2].tolist()
        return self.segments[number].file, start, stop
