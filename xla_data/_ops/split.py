"""Random parts of `range(length)`, of exact sizes, in memory of the order of `sqrt(length)`.

One random pattern assigns some 65,000 places to the parts, in proportion. Copies of it are cut
into segments at random points, each sample that the proportions round away adds a segment of one
place, and all the segments are shuffled and laid end to end. A part's samples are then runs of
one table, in rising order, which keeps the blocks of the parent.

Saved loader states and users' held-out sets rely on these exact values.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._order.edges import edges_of, run_at
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices
from xla_data._order.permutation import permute

_PATTERN = 1 << 16
_CUTS = 3


def part_sizes(fractions: Any, length: int) -> tuple[int, ...]:
    """They sum to `length`, and each is within one of its share."""
    values = fractions.tolist() if isinstance(fractions, np.ndarray | torch.Tensor) else fractions
    if not isinstance(values, list | tuple) or not all(
        isinstance(value, Real) and 0 <= float(value) < math.inf for value in values
    ):
        raise UsageError(
            f"split() needs a list of fractions from 0 to 1, such as [0.9, 0.1], not "
            f"{fractions!r:.80}."
        )
    ends = list(itertools.accumulate(map(float, values), initial=0.0))
    if not math.isclose(ends[-1], 1, abs_tol=1e-6):
        raise UsageError(
            f"The fractions {values!r:.80} sum to {ends[-1]:.7g}, and must sum to 1. For parts of "
            "given sizes, divide each size by len(dataset)."
        )
    edges = [round(end / ends[-1] * length) for end in ends]
    return tuple(stop - start for start, stop in itertools.pairwise(edges))


class _Segments(NamedTuple):
    parts: Indices
    """The part at each place of the pattern, which is followed by one place for every part."""
    starts: Indices
    """Where each segment starts in `parts`."""
    edges: Indices
    """Where each starts in the dataset."""


@functools.lru_cache(maxsize=2)
def _segments(sizes: tuple[int, ...], seed: int) -> _Segments:
    length, numbers = sum(sizes), np.arange(len(sizes))
    copies = max(1, length // max(_PATTERN, 4 * math.isqrt(length)))
    counts, leftovers = np.divmod(np.array(sizes), copies)
    width = int(counts.sum())
    pattern = np.repeat(numbers, counts)[permute(np.arange(width), width, seed, 0)]

    cuts = permute(np.arange(copies * _CUTS), copies * _CUTS * (width + 1), seed, 1) % (width + 1)
    bounds = np.pad(np.sort(cuts.reshape(copies, _CUTS)), [(0, 0), (1, 1)])
    bounds[:, -1] = width
    singles = width + np.repeat(numbers, leftovers)
    starts = np.concatenate([bounds[:, :-1].ravel(), singles])
    lengths = np.concatenate([np.diff(bounds).ravel(), np.ones_like(singles)])
    order = permute(np.arange(len(starts)), len(starts), seed, 2)
    return _Segments(np.concatenate([pattern, numbers]), starts[order], edges_of(lengths[order]))


class _Runs(NamedTuple):
    """One part's samples: a run of `places` for each segment that has any."""

    places: Indices
    """The part's places in the pattern."""
    edges: Indices
    """Where each run starts in the part."""
    to_places: Indices
    """Added to an index of the part, gives one of `places`."""
    to_dataset: Indices
    """Added to a place, gives an index of the dataset."""


@dataclass(frozen=True)
class RandomPart:
    """An `IndexMap`."""

    sizes: tuple[int, ...]
    seed: int
    number: int

    def __len__(self) -> int:
        return self.sizes[self.number]

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomPart, (self.sizes, self.seed, self.number)

    def __call__(self, indices: Indices) -> Indices:
        runs = self._runs
        run = run_at(runs.edges, indices)
        return runs.places.take(indices + runs.to_places.take(run)) + runs.to_dataset.take(run)

    @property
    def digest(self) -> str:
        return fingerprint("split", self.sizes, self.seed, self.number)

    def layout(self, parent: BlockLayout) -> BlockLayout:
        return parent.select_ascending(self._count_below)

    def _count_below(self, limits: Indices) -> Indices:
        runs = self._runs
        if not len(self):
            return np.zeros_like(limits)
        run = np.maximum(run_at(self(runs.edges[:-1]), limits), 0)
        below = np.searchsorted(runs.places, limits - runs.to_dataset[run]) - runs.to_places[run]
        return np.clip(below, runs.edges[run], runs.edges[run + 1])

    @functools.cached_property
    def _runs(self) -> _Runs:
        parts, starts, edges = _segments(self.sizes, self.seed)
        places = np.flatnonzero(parts == self.number)
        firsts = np.searchsorted(places, starts)
        counts = np.searchsorted(places, starts + np.diff(edges)) - firsts
        kept = counts > 0
        own_edges = edges_of(counts[kept])
        return _Runs(places, own_edges, firsts[kept] - own_edges[:-1], (edges[:-1] - starts)[kept])
