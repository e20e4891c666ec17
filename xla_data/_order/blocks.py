"""The block order: a shuffle under which each host downloads only its share of the data.

The global batch is divided into lanes, which own the same columns in every step. Each block
belongs to one lane in an epoch, and a rank reads whole lanes:

    batch    | 0 0 0 | 1 1 1 | 2 2 2 | 3 3 3 |
    ranks    |       0       |       1       |

It depends on the layout and the loader's arguments alone, never on a cache or a host.
"""

import zlib
from typing import Any

import numpy as np

from xla_data._errors import UsageError
from xla_data._order.edges import edges_of, even_parts, run_at
from xla_data._order.layout import BlockLayout
from xla_data._order.order import HOLE, Indices, OrderRequest
from xla_data._order.tracks import Tracks

KIND = "blocks"

# A cache of a tenth of the data holds the window, with room to fetch ahead.
_WINDOWS_PER_DATASET = 12
_LEAST_WINDOW = 256
_MOST_WINDOW = 2048
_WINDOW_BYTES = 4 << 30
_MOST_LANES = 256


class Lanes:
    """Maps the positions of an epoch to lanes, whose lengths differ by one at most."""

    def __init__(self, lengths: Indices, request: OrderRequest) -> None:
        self.lengths, self.count, self.total = lengths, len(lengths), int(lengths.sum())
        self.request = request

    @property
    def positions(self) -> int:
        batch = self.request.batch_size
        return -(-self.total // batch) * batch if self.request.pad_last else self.total

    def locate(self, positions: Indices) -> tuple[Indices, Indices]:
        """Each position's lane, and its offset there. Padding lies beyond the lane's length."""
        batch = self.request.batch_size
        width = batch // self.count
        steps = positions // batch
        columns = positions - steps * batch
        lanes = columns // width
        offsets = columns + (steps - lanes) * width
        # Under pad_last each lane is padded alone: closing the gaps would move its tail to another
        # host.
        if not self.request.pad_last and (last := steps == self.total // batch).any():
            done = self.total // batch * width
            edges = edges_of(self.lengths - done)
            lanes[last] = run_at(edges, columns[last])
            offsets[last] = done + columns[last] - edges[lanes[last]]
        return lanes, offsets


class BlockOrder:
    def __init__(self, layout: BlockLayout, request: OrderRequest) -> None:
        self._settings = block_settings(layout, request)
        self.lanes = Lanes(even_parts(len(layout), self._settings["lanes"]), request)
        self._tracks = Tracks(layout, self.lanes.lengths, self._settings["window"], request.seed)

    @property
    def length(self) -> int:
        return self.lanes.positions

    def settings(self) -> dict[str, Any]:
        return dict(self._settings)

    def take(self, epoch: int, positions: Indices) -> Indices:
        lanes, offsets = self.lanes.locate(positions)
        real = offsets < self.lanes.lengths[lanes]
        if real.all():
            return self._tracks.take(epoch, lanes, offsets)
        indices = np.full(len(positions), HOLE, np.int64)
        indices[real] = self._tracks.take(epoch, lanes[real], offsets[real])
        return indices


def uses_blocks(request: OrderRequest, layout: BlockLayout) -> bool:
    if not request.shuffle or not len(layout):
        return False
    return not layout.local if request.saved is None else request.saved.get("kind") == KIND


def block_settings(
    layout: BlockLayout, request: OrderRequest, lanes: int | None = None
) -> dict[str, Any]:
    """The number of lanes and each one's window in blocks: as saved, or chosen for this layout."""
    blocks = f"{zlib.crc32(layout.counts[layout.counts > 0].astype('<i8').data):08x}"
    if (saved := request.saved) is None:
        window = window_blocks(layout)
        lanes = lanes or choose_lanes(request.batch_size, window)
        return {"kind": KIND, "lanes": lanes, "window": max(window // lanes, 1), "blocks": blocks}
    if saved.get("blocks") != blocks:
        raise UsageError(
            "The state was saved while this data was divided into other blocks, so its shuffle "
            "cannot be continued. Open the data as it was opened then, or leave the state out "
            "and call set_epoch() to start afresh."
        )
    lanes, window = saved_count(saved, "lanes", request.batch_size), saved_count(saved, "window")
    return {"kind": KIND, "lanes": lanes, "window": window, "blocks": blocks}


def saved_count(saved: dict[str, Any], name: str, divides: int = 0) -> int:
    value = saved.get(name)
    if not isinstance(value, int) or not 0 < value <= _MOST_WINDOW or divides % value:
        raise UsageError(
            f"The loader state is damaged: its order has {name}={value!r:.40}. Restore an earlier "
            "checkpoint."
        )
    return value


def window_blocks(layout: BlockLayout) -> int:
    """How many blocks all lanes together have in use."""
    sizes = layout.sizes[layout.counts > 0]
    wanted = min(max(len(sizes) // _WINDOWS_PER_DATASET, _LEAST_WINDOW), _MOST_WINDOW)
    affordable = _WINDOW_BYTES * len(sizes) // max(int(sizes.sum()), 1)
    return max(min(wanted, affordable, len(sizes)), 1)


def choose_lanes(batch_size: int, window: int) -> int:
    """A divisor of the batch size that as many world sizes as possible divide in turn."""
    # With several blocks to a lane, rounding the window to whole lanes loses little of it.
    most = min(max(window // 4, min(window, 64), 8), _MOST_LANES)
    divisors = [lanes for lanes in range(1, most + 1) if batch_size % lanes == 0]

    def merit(lanes: int) -> tuple[int, int, int]:
        # Host counts are mostly powers of two.
        return min(lanes & -lanes, 64), sum(lanes % each == 0 for each in divisors), lanes

    return max(divisors, key=merit)
