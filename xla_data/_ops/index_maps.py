"""Maps from a dataset's indices to those of its parent."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.indices import checked_indices
from xla_data._order.edges import edges_of, run_at
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices


class IndexMap(Protocol):
    def __len__(self) -> int: ...

    def __call__(self, indices: Indices) -> Indices:
        """The parent's index for each of these."""

    @property
    def digest(self) -> str:
        """Names the map in loader states and cache keys."""

    def layout(self, parent: BlockLayout) -> BlockLayout:
        """The blocks of the samples that it selects."""


@dataclass(frozen=True)
class Strided:
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __call__(self, indices: Indices) -> Indices:
        return self.indices.start + self.indices.step * indices

    @property
    def digest(self) -> str:
        return fingerprint(self.indices.start, self.indices.step, len(self))

    def layout(self, parent: BlockLayout) -> BlockLayout:
        return parent.select(self.indices)


class Listed:
    def __init__(self, indices: Indices) -> None:
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __call__(self, indices: Indices) -> Indices:
        return self._indices.take(indices)

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint(self._indices)

    def layout(self, parent: BlockLayout) -> BlockLayout:
        return parent.select(self._indices)


class Ranges:
    """Ranges of (start, stop), end to end."""

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._starts, self._stops = np.array(ranges, np.int64).T
        self._edges = edges_of(self._stops - self._starts)
        self.digest = fingerprint([list(bounds) for bounds in ranges])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __call__(self, indices: Indices) -> Indices:
        which = run_at(self._edges, indices)
        return self._starts[which] + indices - self._edges[which]

    def layout(self, parent: BlockLayout) -> BlockLayout:
        if (self._starts[1:] < self._stops[:-1]).any():
            return parent.select(self(np.arange(len(self))))
        return parent.select_ascending(self._count_below)

    def _count_below(self, limits: Indices) -> Indices:
        which = np.maximum(run_at(self._starts, limits), 0)
        starts = self._starts[which]
        return self._edges[which] + np.clip(limits, starts, self._stops[which]) - starts


def index_map_of(indices: Any, length: int) -> IndexMap:
    """What a user passed to `select`, for a dataset of `length` samples."""
    if isinstance(indices, slice):
        indices = range(length)[indices]
    if isinstance(indices, range):
        ends = checked_indices([*indices[:1], *indices[-1:]], length)
        if not indices or ends.tolist() == [indices[0], indices[-1]]:
            # The step of a range of one is arbitrary, and need not fit an int64.
            return Strided(indices) if len(indices) > 1 else Listed(ends[:1])
    if isinstance(indices, torch.Tensor):
        indices = indices.cpu()
    try:
        array = np.asarray(indices)
    except ValueError:  # Nested lists of unequal lengths.
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        remedy = " For a mask, pass numpy.flatnonzero(mask)." if array.dtype == bool else ""
        raise UsageError(
            f"select() needs a range, a slice or a sequence of integers, not {indices!r:.80}."
            + remedy
        )
    return Listed(checked_indices(array, length))
