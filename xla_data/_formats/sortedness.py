"""Finds data that is stored sorted in blocks too large for a shuffle by blocks to mix."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from xla_data._ops.dataset import Dataset
from xla_data._order.edges import edges_of
from xla_data._order.layout import block_bytes

_SAMPLED_BLOCKS, _SAMPLED_ROWS = 8, 64


@dataclass(frozen=True)
class Sorted:
    field: str
    blocks: int
    block_bytes: int
    """The mean."""


def sorted_in_large_blocks(dataset: Dataset) -> Sorted | None:
    """Names a field whose values are far more often equal within a block than across blocks."""
    layout = dataset._layout()
    if layout is None or layout.local:
        return None
    filled = np.flatnonzero(layout.counts > 1)
    size = int(layout.sizes.mean()) if len(filled) else 0
    if len(filled) < 2 or size <= 2 * block_bytes(int(layout.sizes.sum())):
        return None
    edges, rng = edges_of(layout.counts), np.random.default_rng(0)
    tallies: dict[str, list[Counter[Hashable]]] = {}
    for block in np.unique(filled[np.linspace(0, len(filled) - 1, _SAMPLED_BLOCKS).astype(int)]):
        count = int(layout.counts[block])
        rows = edges[block] + rng.choice(count, min(count, _SAMPLED_ROWS), replace=False)
        of_block: dict[str, Counter[Hashable]] = {}
        for sample in dataset.__getitems__(rows):
            for field, value in _labels(sample):
                of_block.setdefault(field, Counter())[value] += 1
        for field, tally in of_block.items():
            tallies.setdefault(field, []).append(tally)
    fields = [field for field, each in tallies.items() if _clustered(each)]
    return Sorted(fields[0], len(filled), size) if fields else None


def _labels(sample: Any, prefix: str = "") -> Iterator[tuple[str, Hashable]]:
    for name, value in sample.items() if isinstance(sample, Mapping) else ():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        elif isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, Mapping):
            yield from _labels(value, f"{prefix}{name}.")
        elif isinstance(value, int | float | str | bytes):
            yield f"{prefix}{name}", value


def _clustered(tallies: list[Counter[Hashable]]) -> bool:
    def pairs(tally: Counter[Hashable]) -> np.ndarray:
        """Of equal rows, and of all rows."""
        return np.array(
            [sum(n * (n - 1) for n in tally.values()), tally.total() * (tally.total() - 1)]
        )

    within = np.sum(list(map(pairs, tallies)), axis=0)
    across = pairs(sum(tallies, Counter())) - within
    if min(within[1], across[1]) < 100:
        return False
    inside, between = within[0] / within[1], across[0] / across[1]
    return bool(inside > 1.5 * between and inside > between + 0.05)
