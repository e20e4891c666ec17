"""The order for a cache in a bucket: the lanes that keep a TFRecord shard on one host."""

from dataclasses import dataclass, replace
from typing import Any

from xla_data._formats.tfrecord.shards import ShardSet
from xla_data._ops.dataset import Dataset, Lookahead, Upcoming
from xla_data._order import lanes
from xla_data._order.order import HOLE, Indices, Order, OrderRequest

KIND = "cache lanes"
"""Not the kind of the source's lanes, which run over other shards."""
_FEW_SHARDS = 8
_MOST_IN_USE = 192
"""While a cache fills, each shard in use has a spool on the local disk."""


@dataclass(frozen=True)
class _CacheLanes:
    inner: lanes.LaneOrder
    stored: Indices | None

    @property
    def length(self) -> int:
        return self.inner.length

    def take(self, epoch: int, positions: Indices) -> Indices:
        taken = self.inner.take(epoch, positions)
        if self.stored is not None:
            taken[taken != HOLE] = self.stored[taken[taken != HOLE]]
        return taken

    def settings(self) -> dict[str, Any]:
        return {**self.inner.settings(), "kind": KIND}


class Locality:
    """For shards of `counts` samples, of which a host's file cache holds `capacity`.

    `stored` gives the indices in the order in which they lie there, if that is not their own.
    """

    def __init__(self, counts: Indices, capacity: int, stored: Indices | None = None) -> None:
        self._counts, self._capacity, self._stored = counts, capacity, stored
        self._planned: OrderRequest | None = None

    def order(self, request: OrderRequest, source: Dataset | None) -> Order | None:
        ours = request.saved is not None and request.saved.get("kind") == KIND
        order = None if ours or source is None else self._of_source(request, source)
        order = order or self._own(request)
        settings = order.settings() if order else {}
        saved = {**settings, "kind": lanes.KIND} if "lanes" in settings else {}
        self._planned = replace(request, saved=saved)
        return order

    def lookahead(self, shards: ShardSet, upcoming: Upcoming) -> Lookahead | None:
        if self._planned is not None:
            shards.order(self._planned)  # Which tells it how fast shards will be used up.
        return shards.lookahead(upcoming)

    def _of_source(self, request: OrderRequest, source: Dataset) -> Order | None:
        """A run of the source's samples is a run of ours, so its lanes serve both."""
        request = replace(request, whole_shards=True)
        order = source._order(request)
        if order is None or request.saved is not None or order.settings()["kind"] != lanes.KIND:
            return order
        # Decoded samples take more room than the source had to allow for.
        room = min(self._capacity, _MOST_IN_USE) * int(self._counts.max())
        fitting = lanes.choose_lanes(
            request.batch_size, max(room // source._shard_counts().max(), 8)
        )
        settings = order.settings()
        if settings["lanes"] * settings["window"] <= fitting[0] * fitting[1]:
            return order
        saved = {**settings, "lanes": int(fitting[0]), "window": int(fitting[1])}
        return source._order(replace(request, saved=saved))

    def _own(self, request: OrderRequest) -> Order | None:
        saved = request.saved
        if not request.shuffle or (saved is not None and saved.get("kind") != KIND):
            return None
        if saved is not None and request.batch_size % saved["lanes"] == 0:
            choice = saved["lanes"], saved["window"]
        elif len(self._counts) <= min(self._capacity, _FEW_SHARDS):
            return None
        else:
            # Even where it would all fit: under a global shuffle no host could finish a shard.
            choice = lanes.choose_lanes(request.batch_size, min(self._capacity, _MOST_IN_USE))
        return _CacheLanes(lanes.LaneOrder(self._counts, request, *choice), self._stored)
