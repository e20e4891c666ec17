"""Shuffles a dataset's blocks into lanes, each of which reads a few blocks at a time.

A lane takes its samples in turn from several tracks. A track reads one block after another, each
in a shuffled order, so the blocks in use form a sliding window with one block for each track.

To spread that window evenly, the dataset is cut into as many parts as there are tracks. Round r
holds one block of every part, dealt so that neighbouring tracks get distant parts:

    storage    | a a a | b b b | c c c | d d d |
    line       | a c b | c a d | b d a | d b c |      rounds 0 1 2 of each track
    lanes      |-------0------|--------1-------|

Blocks differ in size, so the line is then cut at exact sample counts, and each track reads what it
got in the order of the rounds. A block that a cut divides is thus read by both tracks at about
the same time.

An epoch keeps only each track's sample count. The table of a few lanes' blocks is built when one of
them is first read, so a host pays for its own. Saved loader states rely on these exact values.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xla_data._order.edges import edges_of, even_parts, run_at
from xla_data._order.epochs import RecentEpochs
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices
from xla_data._order.permutation import (
    derive_seed,
    permute,
    permute_each,
    random_words,
    spread_evenly,
)

_BLOCKS_PER_TABLE = 1 << 16


@dataclass(frozen=True)
class _Pieces:
    """What some tracks have of each block, in the order in which they read them."""

    edges: Indices
    """Places on the line that the tracks form when laid end to end."""
    shifts: Indices
    """From such a place to a place among the block's shuffled samples."""
    blocks: Indices


@dataclass(frozen=True)
class _Epoch:
    seed: int
    uncut_edges: Indices
    """Where each track starts on the line, before that is cut at exact sample counts."""
    tables: dict[int, _Pieces] = field(default_factory=dict)


class Tracks:
    """Gives lane l `lane_lengths[l]` of the samples, from `window` blocks at a time."""

    def __init__(self, layout: BlockLayout, lane_lengths: Indices, window: int, seed: int) -> None:
        self._counts = np.asarray(layout.counts[layout.counts > 0], np.int64)
        self._firsts, self._stored = edges_of(self._counts), layout.stored
        self._window, self._seed = window, seed
        self._full_turns = lane_lengths // window
        lengths = (lane_lengths[:, None] + window - 1 - np.arange(window)) // window
        self._cuts = edges_of(lengths.ravel())
        self._spread = spread_evenly(min(lengths.size, len(self._counts)))
        self._lanes_per_table = -(-len(lengths) * _BLOCKS_PER_TABLE // len(self._counts))
        self._recent: RecentEpochs[_Epoch] = RecentEpochs()

    def take(self, epoch: int, lanes: Indices, offsets: Indices, repeat: int = 0) -> Indices:
        """The samples at these offsets of these lanes.

        Each `repeat` of an epoch leaves a lane its samples, and so its host, in another order.
        """
        known = self._recent.get(epoch, partial(self._count_tracks, epoch))
        repeat_seed = derive_seed(self._seed, epoch, repeat)
        places, numbers = self._places(lanes, offsets, repeat_seed), lanes // self._lanes_per_table
        stored = np.empty_like(places)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            if number not in known.tables:
                known.tables[number] = self._lay_out(known, number)
            pieces, inside = known.tables[number], numbers == number
            own = places[inside]
            piece = run_at(pieces.edges, own)
            if repeat:
                starts = pieces.edges[piece]
                keys = random_words(starts, repeat_seed)
                own = starts + permute_each(own - starts, pieces.edges[piece + 1] - starts, keys)
            blocks = pieces.blocks[piece]
            keys = random_words(blocks, known.seed)
            rows = permute_each(own + pieces.shifts[piece], self._counts[blocks], keys)
            stored[inside] = self._firsts[blocks] + rows
        return stored if self._stored is None else self._stored[stored]

    def _places(self, lanes: Indices, offsets: Indices, seed: int) -> Indices:
        window = self._window
        turns = offsets // window
        # Each turn starts at another track, or the same blocks would always share a batch.
        start = (random_words(turns * len(self._full_turns) + lanes, seed) >> np.uint64(33)).view(
            np.int64
        )
        tracks = offsets + start * (turns < self._full_turns[lanes])
        tracks -= tracks // window * window
        return self._cuts[lanes * window + tracks] + turns

    def _count_tracks(self, epoch: int) -> _Epoch:
        seed, sums = derive_seed(self._seed, epoch), []
        for spread in np.array_split(self._spread, -(-len(self._counts) // _BLOCKS_PER_TABLE)):
            blocks, exists = self._line(seed, spread)
            sums.append(self._counts[blocks].sum(axis=1, where=exists))
        return _Epoch(seed, edges_of(np.concatenate(sums)))

    def _lay_out(self, epoch: _Epoch, table: int) -> _Pieces:
        tracks = self._lanes_per_table * self._window
        cuts = np.unique(self._cuts[table * tracks : (table + 1) * tracks + 1])
        first, last = run_at(epoch.uncut_edges, np.array([cuts[0], cuts[-1] - 1]))
        blocks, exists = self._line(epoch.seed, self._spread[first : last + 1])
        blocks, rounds = blocks[exists], np.nonzero(exists)[1]
        block_edges = epoch.uncut_edges[first] + edges_of(self._counts[blocks])
        edges = np.union1d(block_edges.clip(cuts[0], cuts[-1]), cuts)
        on_line = run_at(block_edges, edges[:-1])
        order = np.lexsort([rounds[on_line], run_at(cuts, edges[:-1])])
        on_line, read_edges = on_line[order], cuts[0] + edges_of(np.diff(edges)[order])
        shifts = edges[order] - block_edges[on_line] - read_edges[:-1]
        return _Pieces(read_edges, shifts, blocks[on_line])

    def _line(self, seed: int, spread: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """Some uncut tracks' blocks, of shape (tracks, rounds), and which of them exist."""
        count, parts = len(self._counts), len(self._spread)
        rounds = -(-count // parts)
        part = (spread[:, None] + _below(parts, rounds, derive_seed(seed, 0))) % parts
        member = permute(np.arange(rounds), rounds, seed) + _below(rounds, parts, seed)[part]
        member %= rounds
        sizes = even_parts(count, parts)
        blocks = (edges_of(sizes)[part] + member + derive_seed(seed, 1) % count) % count
        return blocks, member < sizes[part]


def _below(limit: int, count: int, seed: int) -> Indices:
    words: NDArray[np.uint64] = random_words(np.arange(count), seed) % np.uint64(limit)
    return words.view(np.int64)
