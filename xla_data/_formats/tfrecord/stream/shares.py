"""Divides files among readers, so that each record goes to exactly one of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xla_data._order.order import Indices


@dataclass(frozen=True)
class Part:
    """A file, or a regular sample of its records."""

    file: int
    strides: tuple[tuple[int, int, int], ...] = ()
    """Each (period, start, stop) keeps that range out of every period of what the last one kept."""

    def owns(self, records: Indices) -> NDArray[np.bool_]:
        kept = np.ones(len(records), np.bool_)
        for period, start, stop in self.strides:
            cycle, place = np.divmod(records, period)
            kept &= (start <= place) & (place < stop)
            records = cycle * (stop - start) + place - start
        return kept


def share_of(parts: Sequence[Part], reader: int, readers: int) -> list[Part]:
    """One reader's equal share. Only its first and last part can be shared with a neighbour.

    parts     |    0    |    1    |    2    |
    readers   |      0       |       1      |
    """
    if not parts:
        return []
    common = math.gcd(len(parts), readers)
    period, width = readers // common, len(parts) // common
    low, high = reader * width, (reader + 1) * width
    share = []
    for index in range(low // period, -(-high // period)):
        part = parts[index]
        start, stop = max(low - index * period, 0), min(high - index * period, period)
        whole = stop - start == period
        share.append(part if whole else Part(part.file, (*part.strides, (period, start, stop))))
    return share
