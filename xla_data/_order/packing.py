"""Lays documents out in rows of one length, from their lengths alone.

Saved loader states rely on these exact layouts.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from xla_data._native import _core
from xla_data._order.edges import edges_of, expand_ranges, run_at
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices

Lengths = NDArray[np.uint32]

# Each pool of documents that is packed on its own ends in a part-filled row.
_LEAST_ROWS_PER_POOL = 256
# Enough to choose from, and few enough that taking one out of a sorted list is quick.
_PIECES_PER_POOL = 8192
_LONGEST_RUN = 24


class Pieces(NamedTuple):
    """Runs of tokens in the order in which they fill the rows, each row from its start."""

    rows: Indices
    """Counted among the rows that were asked for."""
    documents: Indices
    starts: Indices
    sizes: Indices

    def gaps(self, length: int) -> Indices:
        """The padding after each piece: what is left of its row, if it is the last there."""
        last = np.flatnonzero(np.diff(self.rows, append=-1))
        gaps = np.zeros_like(self.sizes)
        gaps[last] = length - np.diff(np.cumsum(self.sizes)[last], prepend=0)
        return gaps


class RowTable(Protocol):
    @property
    def group_rows(self) -> Indices:
        """Rows in each run of rows that reads the same shard, or the same few small shards."""

    def layout(self, documents: BlockLayout) -> BlockLayout:
        """The blocks of the rows, given those of the documents."""

    def pieces(self, rows: Indices) -> Pieces: ...


@dataclass(frozen=True)
class Concatenation:
    """All tokens end to end, cut every `length`."""

    length: int
    edges: Indices
    group_rows: Indices

    def pieces(self, rows: Indices) -> Pieces:
        begins = rows * self.length
        ends = np.minimum(begins + self.length, self.edges[-1])
        first = np.searchsorted(self.edges, begins, side="right") - 1
        row, documents = expand_ranges(first, np.searchsorted(self.edges, ends) - first)
        starts = np.maximum(begins[row], self.edges[documents])
        sizes = np.minimum(ends[row], self.edges[documents + 1]) - starts
        kept = sizes > 0
        starts -= self.edges[documents]
        return Pieces(row[kept], documents[kept], starts[kept], sizes[kept])

    def layout(self, documents: BlockLayout) -> BlockLayout:
        """A block's last row reads on into the next block, so neighbours are kept together."""
        if documents.stored is not None:
            firsts = np.arange(0, self.edges[-1], self.length)
            return documents.select(run_at(self.edges, firsts))
        count = len(documents.counts)
        # Longer runs are fewer, and those that two hosts share cost more.
        cuts = np.append(np.arange(0, count, min(1 + math.isqrt(count // 8), _LONGEST_RUN)), count)
        rows_before = -(-self.edges[edges_of(documents.counts)[cuts]] // self.length)
        sizes = np.diff(edges_of(documents.sizes)[cuts])
        return BlockLayout(np.diff(rows_before), sizes, local=documents.local)


@dataclass(frozen=True)
class Packing:
    """Row r holds the pieces from `row_edges[r]` up to `row_edges[r + 1]`."""

    length: int
    lengths: Lengths
    row_edges: Indices
    documents: NDArray[np.unsignedinteger]
    parts: NDArray[np.unsignedinteger]
    """Which `length` tokens of its document each piece is."""
    group_rows: Indices
    group_edges: Indices
    """Each group's first document, and then the count of all."""

    def pieces(self, rows: Indices) -> Pieces:
        first = self.row_edges[rows]
        row, pieces = expand_ranges(first, self.row_edges[rows + 1] - first)
        documents = self.documents[pieces].astype(np.int64)
        starts = self.parts[pieces].astype(np.int64) * self.length
        sizes = np.minimum(self.lengths[documents] - starts, self.length)
        return Pieces(row, documents, starts, sizes)

    def layout(self, documents: BlockLayout) -> BlockLayout:
        """A row may join any documents of its group, so each group is one block."""
        bytes_before = np.interp(
            self.group_edges, edges_of(documents.counts), edges_of(documents.sizes)
        )
        sizes = np.diff(bytes_before).astype(np.int64)
        return BlockLayout(self.group_rows, sizes, local=documents.local)


def concatenate(lengths: Lengths, length: int, shard_counts: Indices) -> Concatenation:
    edges = edges_of(lengths)
    rows_before = -(-edges[edges_of(shard_counts)] // length)
    return Concatenation(length, edges, np.diff(rows_before))


def pack_whole(lengths: Lengths, length: int, shard_counts: Indices, truncate: bool) -> Packing:
    """Cuts a document only where it is longer than a row. No row spans two groups of shards."""
    kept = np.minimum(lengths, length) if truncate else lengths
    document_type = np.min_scalar_type(len(kept))
    part_type = np.min_scalar_type(int(kept.max(initial=0)) // length)
    all_documents, all_parts, row_sizes = [], [], []
    group_edges = _group_edges(kept, length, shard_counts)
    for first, stop in pairwise(group_edges):
        tokens = kept[first:stop].astype(np.int64)
        documents, parts = expand_ranges(np.zeros_like(tokens), -(-tokens // length))
        rows = _assign_rows(np.minimum(tokens[documents] - parts * length, length), length)
        by_row = np.argsort(rows, kind="stable")
        all_documents.append((first + documents[by_row]).astype(document_type))
        all_parts.append(parts[by_row].astype(part_type))
        row_sizes.append(np.bincount(rows))
    return Packing(
        length,
        lengths,
        row_edges=edges_of(np.concatenate(row_sizes)),
        documents=np.concatenate(all_documents),
        parts=np.concatenate(all_parts),
        group_rows=np.array([len(sizes) for sizes in row_sizes], np.int64),
        group_edges=np.array(group_edges),
    )


def _group_edges(lengths: Lengths, length: int, shard_counts: Indices) -> list[int]:
    """Cuts the documents into groups: one shard each, or as many as it takes to fill a pool."""
    shard_edges = edges_of(shard_counts)
    tokens_before = edges_of(lengths)[shard_edges].tolist()
    least, total = _LEAST_ROWS_PER_POOL * length, tokens_before[-1]
    cuts, at_last_cut = [0], 0
    for edge, tokens in zip(shard_edges.tolist(), tokens_before, strict=True):
        if tokens - at_last_cut >= least and total - tokens >= least:
            cuts.append(edge)
            at_last_cut = tokens
    return [*cuts, len(lengths)]


def _assign_rows(sizes: Indices, length: int) -> Indices:
    """Each piece's row. Rows are numbered in the order of their first pieces."""
    leaders = np.arange(len(sizes))
    short = np.flatnonzero(sizes < length)
    rows = int(sizes[short].sum()) // length
    pools = max(1, min(len(short) // _PIECES_PER_POOL, rows // _LEAST_ROWS_PER_POOL))
    for pool in range(pools if len(short) else 0):
        # Dealt in turn, so that each pool sees every length even if the data is sorted by it.
        members = short[pool::pools]
        order, row_starts = _core.fill_rows(sizes[members], length)
        members = members[order]
        first_pieces = np.minimum.reduceat(members, row_starts)
        leaders[members] = np.repeat(first_pieces, np.diff(row_starts, append=len(members)))
    return (np.cumsum(leaders == np.arange(len(sizes))) - 1)[leaders]
