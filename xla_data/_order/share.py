"""Which rows of every global batch one process loads.

The batch is cut into `count` equal parts. Rank r of a data-parallel job loads part r. A host that
drives several devices of a mesh loads the parts that they hold, which other hosts may load too:

    rows               | 0 1 | 2 3 | 4 5 | 6 7 |
    Share((1,), 4)     |     | x x |     |     |
    Share((0, 2), 4)   | x x |     | x x |     |
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from xla_data._order.order import Indices


@dataclass(frozen=True)
class Share:
    parts: tuple[int, ...] = (0,)
    """In rising order."""
    count: int = 1

    @staticmethod
    def union(shares: Iterable["Share"]) -> "Share":
        """The rows of all `shares`, in the largest parts that can describe them."""
        shares = list(shares)
        rows = math.lcm(*(share.count for share in shares))
        held = np.zeros(rows, dtype=bool)
        for share in shares:
            held[share.rows(rows)] = True
        size = math.gcd(rows, *(np.flatnonzero(np.diff(held)) + 1).tolist())
        return Share(tuple(np.flatnonzero(held[::size]).tolist()), rows // size)

    @property
    def is_whole(self) -> bool:
        return len(self.parts) == self.count

    def covers(self, other: "Share") -> bool:
        return Share.union([self, other]) == Share.union([self])

    def size(self, total: int) -> int:
        """How many of a global batch's `total` rows these are. `count` divides `total`."""
        return total // self.count * len(self.parts)

    def rows(self, total: int) -> Indices:
        """Their positions in that batch, in rising order."""
        size = total // self.count
        return (np.array(self.parts, dtype=np.int64)[:, None] * size + np.arange(size)).ravel()


WHOLE = Share()
