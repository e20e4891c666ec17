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
the same time. Saved loader states rely on these exact values.
"""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class _Pieces:
    """What each track has of each block, in the order in which the tracks read them."""

    edges: Indices
    """Places on the line that the tracks form when laid end to end."""
    shifts: Indices
    """From such a place to a place among the block's shuffled samples."""
    blocks: Indices


class Tracks:
    """Gives lane l `lane_lengths[l]` of the samples, from `window` blocks at a time."""

    def __init__(self, layout: BlockLayout, lane_lengths: Indices, window: int, seed: int) -> None:
        self._counts = layout.counts[layout.counts > 0].astype(np.int64)
        self._firsts, self._stored = edges_of(self._counts), layout.stored
        self._window, self._seed = window, seed
        self._full_turns = lane_lengths // window
        lengths = (lane_lengths[:, None] + window - 1 - np.arange(window)) // window
        self._cuts = edges_of(lengths.ravel())
        self._recent: RecentEpochs[_Pieces] = RecentEpochs()

    def take(self, epoch: int, lanes: Indices, offsets: Indices, repeat: int = 0) -> Indices:
        """The samples at these offsets of these lanes.

        Each `repeat` of an epoch leaves a lane its samples, and so its host, in another order.
        """
        pieces = self._recent.get(epoch, lambda: self._lay_out(epoch))
        places = self._places(lanes, offsets, derive_seed(self._seed, epoch, repeat))
        piece = run_at(pieces.edges, places)
        blocks = pieces.blocks[piece]
        if repeat:
            starts = pieces.edges[piece]
            keys = random_words(piece, derive_seed(self._seed, epoch, repeat))
            places = starts + permute_each(places - starts, pieces.edges[piece + 1] - starts, keys)
        keys = random_words(blocks, derive_seed(self._seed, epoch))
        rows = permute_each(places + pieces.shifts[piece], self._counts[blocks], keys)
        stored = self._firsts[blocks] + rows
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

    def _lay_out(self, epoch: int) -> _Pieces:
        blocks, rounds = self._line(derive_seed(self._seed, epoch))
        block_edges = edges_of(self._counts[blocks])
        cuts = np.unique(self._cuts)
        after = np.searchsorted(block_edges, cuts)
        divides = block_edges[after] != cuts
        edges = np.insert(block_edges, after[divides], cuts[divides])
        on_line = np.insert(np.arange(len(blocks)), after[divides], after[divides] - 1)
        tracks = np.repeat(np.arange(len(cuts) - 1), np.diff(np.searchsorted(edges, cuts)))
        order = np.argsort(tracks * (rounds.max() + 1) + rounds[on_line], kind="stable")
        on_line, read_edges = on_line[order], edges_of(np.diff(edges)[order])
        shifts = edges[order] - block_edges[on_line] - read_edges[:-1]
        return _Pieces(read_edges, shifts, blocks[on_line])

    def _line(self, seed: int) -> tuple[Indices, Indices]:
        """The blocks in the order in which they are cut into tracks, and the round of each."""
        count = len(self._counts)
        parts = min(len(self._cuts) - 1, count)
        rounds = -(-count // parts)
        spread = spread_evenly(parts)
        # Both of shape (tracks, rounds)
        part = (spread[:, None] + _below(parts, rounds, derive_seed(seed, 0))) % parts
        member = permute(np.arange(rounds), rounds, seed) + _below(rounds, parts, seed)[part]
        sizes = even_parts(count, parts)
        member %= rounds
        exists = member < sizes[part]
        blocks = (edges_of(sizes)[part] + member)[exists] + derive_seed(seed, 1) % count
        return blocks % count, np.nonzero(exists)[1]


def _below(limit: int, count: int, seed: int) -> Indices:
    words: NDArray[np.uint64] = random_words(np.arange(count), seed) % np.uint64(limit)
    return words.view(np.int64)
