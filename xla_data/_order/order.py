"""The seam between a loader and a dataset that knows a better order than a plain shuffle."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

HOLE = -1
"""Stands where an order has no sample for a position. The loader pads and masks that row."""


@dataclass(frozen=True)
class OrderRequest:
    """All that an order may depend on. Rank and world size are absent on purpose."""

    seed: int
    shuffle: bool
    batch_size: int
    """Of the global batch: step s takes the positions from s * batch_size on."""
    drop_last: bool = False
    pad_last: bool = False
    saved: dict[str, Any] | None = None
    """The `settings()` of a state that is being restored, to be followed where possible."""
    resumed_at: tuple[int, int] = (0, 0)
    """The epoch and step of that state."""
    aliases: bool = False
    """Whether `take` may give indices beyond the length, which only the same dataset can read.

    A mixture names the samples of its partial passes so. Whoever looks indices up in a table of
    its own turns this off.
    """
    whole_shards: bool = False
    """For a caller that lays its own samples out by shard, and so gains nothing from slices."""


class Order(Protocol):
    """A pure, thread-safe map from an epoch's positions to sample indices, with no I/O."""

    @property
    def length(self) -> int:
        """Positions in each epoch."""

    def take(self, epoch: int, positions: Indices) -> Indices:
        """The sample at each position. `HOLE` may appear only under `pad_last`."""

    def settings(self) -> dict[str, Any]:
        """The JSON-safe choices, under a "kind", that a resumed run must repeat."""
