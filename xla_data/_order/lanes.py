"""How the shard layer of release 0.1 sized its lanes."""

from xla_data._order.released import LANES as KIND
from xla_data._order.released import LaneOrder, slice_counts

__all__ = ["KIND", "LaneOrder", "choose_lanes", "slice_counts"]

MAX_LANES = 256
MAX_WINDOW = 4


def choose_lanes(batch_size: int, capacity: int) -> tuple[int, int]:
    """The lanes and window for a cache that holds any `capacity` shards.

    A host that runs every lane then has room for one more shard in each, to download ahead. A
    small cache gives that up in order to have eight lanes, one for each of eight hosts.
    """
    most = min(MAX_LANES, max(capacity // 3, min(capacity, 8), 1))
    divisors = [lanes for lanes in range(1, most + 1) if batch_size % lanes == 0]
    # Host counts are mostly powers of two, so factors of two count for more than size.
    lanes = max(divisors, key=lambda lanes: (lanes & -lanes, lanes))
    return lanes, min(MAX_WINDOW, max(capacity // lanes - 1, 1))
