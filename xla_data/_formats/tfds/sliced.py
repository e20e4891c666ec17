"""Ranges of another dataset's samples, end to end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.dataset import Dataset, Lookahead, RngKey, Upcoming
from xla_data._ops.error_context import describe
from xla_data._ops.nesting import translated
from xla_data._order.edges import edges_of, run_at
from xla_data._order.order import Indices


class SlicedDataset(Dataset):
    def __init__(self, source: Dataset, ranges: Sequence[tuple[int, int]]) -> None:
        self._source = source
        self._starts, stops = np.array(ranges, np.int64).T
        self._edges = edges_of(stops - self._starts)
        self._digest = fingerprint([list(bounds) for bounds in ranges])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self._source!r}>"

    def _inner(self, indices: Indices) -> Indices:
        which = run_at(self._edges, indices)
        return self._starts[which] + indices - self._edges[which]

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._source._samples(self._inner(indices), rng_key)

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return self._source._batch(self._inner(indices), rng_key)

    def _origin(self, index: int) -> str | None:
        return describe(self._source, int(self._inner(np.array([index]))[0]))

    def _identity(self) -> dict[str, Any]:
        return {**self._source._identity(), "slice": self._digest}

    def _fingerprint(self) -> str:
        return fingerprint("slice", self._source._fingerprint(), self._digest)

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return self._source._lookahead(translated(upcoming, self._inner))
