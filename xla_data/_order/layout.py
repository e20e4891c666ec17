"""Which samples are fetched together: all that an order needs to know about storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xla_data._order.edges import edges_of, even_parts, run_at
from xla_data._order.order import Indices

# A window of a twelfth of so many blocks still gives each of eight hosts about a hundred.
_WANTED_BLOCKS = 8192
_SMALLEST_BLOCK = 1 << 10
_LARGEST_BLOCK = 2 << 20


def block_bytes(total: int) -> int:
    """The size that blocks should not exceed, in a dataset of `total` bytes.

    A power of two, so that cached blocks mostly stay valid when a dataset gains a few files.
    """
    wanted = min(max(total // _WANTED_BLOCKS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    return 1 << wanted.bit_length() - 1


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """A dataset's blocks in storage order. Every sample is in one block; a block may be empty."""

    counts: Indices
    """Samples in each block."""
    sizes: Indices
    """Bytes that each block takes in the cache."""
    stored: Indices | None = None
    """The index of the sample at each place in storage order, if that is not the place itself."""
    local: bool = False
    """Whether any order is cheap. The blocks then serve only to resume a remote copy's state."""

    def __len__(self) -> int:
        return int(self.counts.sum())

    def blocks_of(self, indices: Indices) -> Indices:
        """The block that holds each sample."""
        places = indices
        if self.stored is not None:
            inverse = np.empty_like(self.stored)
            inverse[self.stored] = np.arange(len(inverse))
            places = inverse[indices]
        return run_at(edges_of(self.counts), places)

    def select(self, indices: range | Indices) -> "BlockLayout":
        """The layout of the dataset whose sample i is `indices[i]` of this one. They may repeat."""
        if isinstance(indices, range):
            start, step, count = indices.start, indices.step, len(indices)
            if step > 0 and self.stored is None:
                return self.select_ascending(lambda at: np.clip(-((start - at) // step), 0, count))
            indices = np.arange(start, indices.stop, step)
        blocks = self.blocks_of(indices)
        stored = np.argsort(blocks, kind="stable") if (blocks[1:] < blocks[:-1]).any() else None
        return replace(self, counts=np.bincount(blocks, minlength=len(self.counts)), stored=stored)

    def select_ascending(self, count_below: Callable[[Indices], Indices]) -> "BlockLayout":
        """As `select`, for distinct indices in rising order that are too many to list.

        `count_below` tells how many of them are less than each of the given numbers.
        """
        if self.stored is not None:
            return self.select(np.flatnonzero(np.diff(count_below(np.arange(len(self) + 1)))))
        return replace(self, counts=np.diff(count_below(edges_of(self.counts))))


def concatenate(
    layouts: Sequence[BlockLayout | None], lengths: Sequence[int]
) -> BlockLayout | None:
    """The layout of datasets laid end to end. A dataset that has no files has None."""
    if all(layout is None for layout in layouts):
        return None
    parts = [
        _free_layout(length) if layout is None else layout
        for layout, length in zip(layouts, lengths, strict=True)
    ]
    stored = None
    if any(part.stored is not None for part in parts):
        firsts = edges_of(np.array(lengths))
        stored = np.concatenate(
            [
                first + (np.arange(len(part)) if part.stored is None else part.stored)
                for first, part in zip(firsts, parts, strict=False)
            ]
        )
    counts = np.concatenate([part.counts for part in parts])
    sizes = np.concatenate([part.sizes for part in parts])
    return BlockLayout(counts, sizes, stored, all(part.local for part in parts))


def _free_layout(length: int) -> BlockLayout:
    """Small blocks that cost nothing to hold, for samples that are at hand."""
    count = min(max(length, 1), _WANTED_BLOCKS)
    return BlockLayout(even_parts(length, count), np.zeros(count, np.int64), local=True)
