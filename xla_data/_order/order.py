"""The seam between a loader and a dataset that knows a better order than a plain shuffle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

HOLE = -1
"""Stands where an order has no sample for a position. The loader pads and masks that row."""

PLAIN_SHUFFLE = {"kind": "shuffled"}
"""The settings of the loader's own shuffle, which a dataset asks for by giving no order."""

_CHUNK = 1 << 16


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
    indices: Literal["each once", "repeats", "aliases"] = "each once"
    """What the caller can take from `take`. A mixture needs more than each index once to give its
    partial pass to other samples in each epoch.

    "repeats" lets an index stand in for another. "aliases" also allows indices beyond the length,
    which only the dataset itself can read, so a caller with a table of its own must not pass it on.
    """


class Order(Protocol):
    """A pure, thread-safe map from an epoch's positions to sample indices, with no I/O."""

    @property
    def length(self) -> int:
        """Positions in each epoch."""

    def take(self, epoch: int, positions: Indices) -> Indices:
        """The sample at each position. `HOLE` may appear only under `pad_last`."""

    def settings(self) -> dict[str, Any]:
        """The JSON-safe choices, under a "kind", that a resumed run must repeat."""


def take_all(order: Order, epoch: int) -> Iterator[Indices]:
    """A whole epoch, in parts that keep an order's temporary arrays small."""
    for start in range(0, order.length, _CHUNK):
        yield order.take(epoch, np.arange(start, min(start + _CHUNK, order.length)))
