"""The shuffle of release 0.1 for data larger than the cache. Only its saved states use it.

Each epoch lays the shards end to end in a new order and cuts that line into equal lanes. A lane
owns the same columns of every global batch, so a rank's slice of the batch is whole lanes:

    shards   | 7  | 2 |  5  | 0 | 6  | 3 |  1  | 4 |
    lanes    |----0---->|<----1----|----2---->|<----3----|
    batch    | 0 0 0 | 1 1 1 | 2 2 2 | 3 3 3 |
    ranks    |       0       |       1       |

Neighbouring lanes run in opposite directions, so both use a shard that the cut between them
divides at the same time. Inside a lane, each shard's records are shuffled and dealt into `window`
parts, and the parts of consecutive shards are shuffled together:

    stretch      0          1        2          3
    parts    aaa bb c     b c d    c d e    d ee fff      (window 3, shards a to f)

Where few shards fit in the cache, each is first cut into slices, which then take the part of
shards. One shard's slices stay together on the line, so that it still goes to one host, or two.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xla_data._order.blocks import Lanes, saved_count
from xla_data._order.edges import edges_of, even_parts, run_at
from xla_data._order.epochs import RecentEpochs
from xla_data._order.mixing import Mixture
from xla_data._order.order import HOLE, Indices, Order, OrderRequest, take_all

LANES = "lanes"
CACHE_LANES = "cache lanes"

_Keys = NDArray[np.uint64]
_SHARDS, _STRETCHES, _RECORDS, _SLICES = range(4)


def lanes(counts: Indices, request: OrderRequest, stored: Indices | None = None) -> "LaneOrder":
    """The order that `request.saved` describes, over shards of `counts` samples.

    `stored` gives the indices in the order in which they lie there, if that is not their own.
    """
    saved = {"slices": 1, **(request.saved or {})}
    shape = saved_count(saved, "lanes", request.batch_size), saved_count(saved, "window")
    return LaneOrder(counts, request, *shape, saved_count(saved, "slices"), saved["kind"], stored)


def partial_pass(mixture: Mixture, source: int, order: Order, epoch: int) -> Indices:
    """The places of a mixture's partial pass, as the source's order comes across their samples."""
    wanted = mixture.spread(source, np.arange(mixture.draws[source] % mixture.sizes[source]))
    found = []
    for samples in take_all(order, epoch):
        places = np.minimum(np.searchsorted(wanted, samples), len(wanted) - 1)
        found.append(places[wanted[places] == samples])
    return np.concatenate(found)


def by_column(places: Indices, size: int) -> Indices:
    """Deals a bucket so that a sample keeps its column of the batch, while all columns last."""
    places = places[np.argsort(places % size, kind="stable")]
    columns = places % size
    turns = np.arange(len(places)) - np.searchsorted(columns, columns)
    return places[np.argsort(turns, kind="stable")]


def slice_counts(counts: Indices, slices: int) -> Indices:
    """The records in each slice, when every shard is cut into `slices` even runs."""
    return np.diff(counts[:, None] * np.arange(slices + 1) // slices).ravel()


@dataclass(frozen=True)
class _Layout:
    """One epoch. Edges are places on the line that the lanes form when laid end to end."""

    stretch_edges: Indices
    stretch_keys: _Keys
    part_edges: Indices
    part_shards: Indices
    part_starts: Indices
    """Where each part begins among its shard's shuffled records."""
    shard_keys: _Keys


class LaneOrder:
    """An `Order` over shards of `counts` records. `lanes` must divide the batch size."""

    def __init__(
        self,
        counts: Indices,
        request: OrderRequest,
        lanes: int,
        window: int,
        slices: int = 1,
        kind: Any = LANES,
        stored: Indices | None = None,
    ) -> None:
        self._slices, self._window, self._kind, self._stored = slices, window, kind, stored
        self._counts = slice_counts(counts, slices)
        self._firsts = edges_of(self._counts)
        self._request = request
        self._total = int(self._firsts[-1])
        self._lanes = Lanes(even_parts(self._total, lanes), request)
        self._cuts = edges_of(self._lanes.lengths)
        self._recent: RecentEpochs[_Layout] = RecentEpochs()

    @property
    def length(self) -> int:
        return self._lanes.positions

    def settings(self) -> dict[str, Any]:
        sliced = {"slices": self._slices} if self._slices > 1 else {}
        return {"kind": self._kind, "lanes": self._lanes.count, "window": self._window, **sliced}

    def take(self, epoch: int, positions: Indices) -> Indices:
        lane, offsets = self._lanes.locate(positions)
        places = self._cuts[lane] + offsets
        real = places < self._cuts[lane + 1]
        places = places[real]
        layout = self._recent.get(epoch, lambda: self._lay_out(epoch))

        stretch = run_at(layout.stretch_edges, places)
        start, stop = layout.stretch_edges[stretch], layout.stretch_edges[stretch + 1]
        places = start + _shuffle(places - start, stop - start, layout.stretch_keys[stretch])

        part = run_at(layout.part_edges, places)
        shard = layout.part_shards[part]
        dealt = layout.part_starts[part] + places - layout.part_edges[part]
        found = self._firsts[shard] + _shuffle(dealt, self._counts[shard], layout.shard_keys[shard])
        indices = np.full(len(positions), HOLE, np.int64)
        indices[real] = found if self._stored is None else self._stored[found]
        return indices

    def _lay_out(self, epoch: int) -> _Layout:
        window, count = self._window, len(self._counts)
        by_shard = np.repeat(self._keys(epoch, _SHARDS, count // self._slices), self._slices)
        shards = np.lexsort([self._keys(epoch, _SLICES, count), by_shard])
        shard_edges = edges_of(self._counts[shards])

        # A piece is what one lane has of one shard.
        piece_edges = np.union1d(shard_edges, self._cuts)
        begins, sizes = piece_edges[:-1], np.diff(piece_edges)
        lane, shard = run_at(self._cuts, begins), run_at(shard_edges, begins)
        first = np.searchsorted(lane, lane)
        last = np.searchsorted(lane, lane, side="right") - 1
        turn = np.where(lane % 2, last - np.arange(len(lane)), np.arange(len(lane)) - first)

        # All of shape (pieces, window). Clipping merges a lane's outermost stretches, which
        # would otherwise draw on fewer shards than the rest.
        bounds = sizes[:, None] * np.arange(window + 1) // window
        starts = (begins - shard_edges[shard])[:, None] + bounds[:, :-1]
        stretch = np.minimum(turn[:, None] + np.arange(window), (last - first)[:, None])
        stretch = np.maximum(stretch, window - 1) + (lane * (len(lane) + window))[:, None]

        parts = np.argsort(stretch, axis=None, kind="stable")
        part_edges = edges_of(np.diff(bounds).ravel()[parts])
        _, openers = np.unique(stretch.ravel()[parts], return_index=True)
        return _Layout(
            stretch_edges=np.append(part_edges[openers], self._total),
            stretch_keys=self._keys(epoch, _STRETCHES, len(openers)),
            part_edges=part_edges,
            part_shards=shards[shard][parts // window],
            part_starts=starts.ravel()[parts],
            shard_keys=self._keys(epoch, _RECORDS, count),
        )

    def _keys(self, epoch: int, purpose: int, count: int) -> _Keys:
        keys = np.arange(count, dtype=np.uint64)
        for word in (self._request.seed, epoch, purpose):
            keys = _hash(_hash(keys) + np.uint64(word % 2**64))
        return keys


def _hash(words: _Keys) -> _Keys:
    """The finaliser of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _shuffle(values: Indices, lengths: Indices, keys: _Keys) -> Indices:
    """Each value's image under its own keyed permutation of `range(length)`.

    A Feistel network on the smallest square that holds the range, repeated for what lands outside.
    """
    side = np.ceil(np.sqrt(lengths)).astype(np.uint64)
    left, right = np.divmod(values.astype(np.uint64), side)
    for turn in range(4):
        noise = _hash(keys + right + np.uint64(turn << 40)) >> np.uint64(1)
        left, right = right, (left + noise) % side
    images = (left * side + right).astype(np.int64)
    if (outside := images >= lengths).any():
        images[outside] = _shuffle(images[outside], lengths[outside], keys[outside])
    return images
