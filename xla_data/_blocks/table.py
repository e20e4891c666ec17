"""How a dataset's rows are divided for the order, and for downloading."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xla_data._blocks.copies import Copies
from xla_data._blocks.format import Format
from xla_data._blocks.indexes import Indexes
from xla_data._order.blocks import window_blocks
from xla_data._order.edges import edges_of, run_at
from xla_data._order.layout import BlockLayout, block_bytes
from xla_data._order.order import Indices

FULL_SHUFFLE_BYTES = 16 << 30
"""Plain files that are named by paths are shuffled as a whole up to this size."""

_CHUNK_BYTES = 2 << 20
_GAP_BYTES = 64 << 10
"""Rows that lie further apart get a request each."""


class Piece(NamedTuple):
    """Rows `first:stop` of the dataset, which lie in one file."""

    file: int
    first: int
    stop: int


@dataclass(frozen=True)
class Partition:
    """All rows, cut into parts."""

    files: Indices
    edges: Indices
    sizes: Indices

    def part_of(self, rows: Indices) -> Indices:
        return run_at(self.edges, rows)

    def pieces(self, parts: Indices) -> list[Piece]:
        columns = self.files[parts], self.edges[parts], self.edges[parts + 1]
        return list(map(Piece, *(column.tolist() for column in columns)))

    def piece_of(self, row: int) -> Piece:
        part = int(self.edges.searchsorted(row, "right")) - 1
        return Piece(int(self.files[part]), int(self.edges[part]), int(self.edges[part + 1]))


class Table:
    """Blocks are the parts that the order deals out. Chunks are parts large enough for a request.

    A file's rows are cut evenly, so that the parts follow from its count and size alone, and are
    the same on a host that has never read its offsets. With `by_file`, a block is a whole file.
    """

    def __init__(self, indexes: Indexes, *, by_file: bool = False) -> None:
        copies: Copies = indexes.copies
        files = indexes.files
        self._decoded = isinstance(copies.format, Format)
        self._whole_files = getattr(copies.format, "whole_files", False)
        self._by_file = by_file
        self.counts = np.ones(len(files), np.int64)
        self.sizes = np.array([file.size for file in files], np.int64)
        compressed = np.array([file.gzip_encoded for file in files], bool)
        self._format_blocks: list[tuple[int, int, int]] = []
        for number, facts in sorted(indexes.facts.items()):
            self.counts[number], self.sizes[number] = facts.rows, facts.size
            compressed[number] = facts.compressed
            for block in facts.blocks:
                size = block.decoded_bytes or sum(stop - start for start, stop in block.ranges)
                self._format_blocks.append((number, block.rows, size))
        self.firsts = edges_of(self.counts)
        self.length = int(self.firsts[-1])
        plain = ~compressed & (not self._decoded)
        remote = np.array([copies.is_remote(file) for file in files], bool)
        self.in_place: NDArray[np.bool_] = plain & ~remote
        """The files that need no copy."""
        self.ranged: NDArray[np.bool_] = plain & remote
        """The files of which any run of rows can be downloaded."""
        self.first_url = files[0].url if files else None
        self._plain = plain
        self._named_by_paths = all(file.is_local for file in files)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in vars(Table)}

    @cached_property
    def blocks(self) -> Partition:
        if self._decoded:
            files, counts, sizes = np.array(self._format_blocks, np.int64).reshape(-1, 3).T.copy()
            return Partition(files, edges_of(counts), sizes)
        return self._cut(block_bytes(int(self.sizes.sum())))

    @cached_property
    def chunks(self) -> Partition:
        small = block_bytes(int(self.sizes.sum())) < _CHUNK_BYTES
        return self._cut(_CHUNK_BYTES) if small and not self._decoded else self.blocks

    @cached_property
    def copied_bytes(self) -> int:
        """What the cache needs to hold all of the dataset."""
        return int(self.chunks.sizes[~self.in_place[self.chunks.files]].sum())

    @property
    def row_bytes(self) -> float:
        """The part of that which falls on each row."""
        return self.copied_bytes / self.length

    @cached_property
    def window(self) -> int:
        """How many blocks the order has in use at a time, on all ranks together."""
        return window_blocks(self.layout())

    @property
    def idle_rows(self) -> int:
        """The order takes rows from its blocks in turn, so a block unread for so many is done."""
        return 3 * self.window

    def _cut(self, size: int) -> Partition:
        wanted = np.where(self._plain & (not self._by_file), -(-self.sizes // size), 1)
        parts = np.minimum(np.maximum(wanted, 1), self.counts)
        files = np.repeat(np.arange(len(parts)), parts)
        stops = np.arange(1, len(files) + 1) - edges_of(parts)[files]
        each, extra = np.divmod(self.counts[files], parts[files])
        edges = np.append(0, self.firsts[files] + each * stops + extra * stops // parts[files])
        sizes = np.diff(edges) * (self.sizes[files] / self.counts[files])
        return Partition(files, edges, np.ceil(sizes).astype(np.int64))

    def layout(self) -> BlockLayout:
        """It depends on neither the mount nor the cache, which may differ between hosts."""
        small = (
            self._named_by_paths and self._plain.all() and self.sizes.sum() <= FULL_SHUFFLE_BYTES
        )
        any_order = bool(small or self._whole_files)
        return BlockLayout(np.diff(self.blocks.edges), self.blocks.sizes, local=any_order)

    def file_of(self, rows: Indices) -> Indices:
        return run_at(self.firsts, rows)

    def whole(self, file: int) -> Piece:
        return Piece(file, int(self.firsts[file]), int(self.firsts[file + 1]))

    def bounds(self, piece: Piece) -> tuple[int, int]:
        """Its rows, counted in its file."""
        first = int(self.firsts[piece.file])
        return piece.first - first, piece.stop - first

    def size_of(self, piece: Piece) -> int:
        """Estimated, since rows differ in size."""
        if self._decoded:
            return int(self.blocks.sizes[self.blocks.edges.searchsorted(piece.first)])
        return (
            int(self.sizes[piece.file]) * (piece.stop - piece.first) // int(self.counts[piece.file])
        )

    def spans(self, rows: Indices, *, exact: bool = False) -> list[Piece]:
        """The least that covers the rows: runs of near neighbours, or what cannot be divided."""
        if not len(rows := np.unique(rows)):
            return []
        chunks = self.chunks.part_of(rows)
        files = self.chunks.files[chunks]
        ranged = self.ranged[files]
        far = (np.diff(rows) - 1) * (self.sizes[files] / self.counts[files])[1:] > _GAP_BYTES * (
            not exact
        )
        starts = np.append(0, np.flatnonzero((np.diff(chunks) != 0) | (far & ranged[1:])) + 1)
        chunks, ranged = chunks[starts], ranged[starts]
        firsts = np.where(ranged, rows[starts], self.chunks.edges[chunks])
        stops = np.where(
            ranged, rows[np.append(starts[1:], 0) - 1] + 1, self.chunks.edges[chunks + 1]
        )
        return list(map(Piece, files[starts].tolist(), firsts.tolist(), stops.tolist()))
