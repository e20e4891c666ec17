"""An order in which every global batch comes from one bucket.

Over remote data each bucket is divided among the lanes, so that a block's samples stay on one host
whichever buckets they are in. Saved loader states rely on these exact values.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xla_data._errors import UsageError
from xla_data._order import blocks, released
from xla_data._order.edges import edges_of, even_parts
from xla_data._order.epochs import RecentEpochs
from xla_data._order.layout import BlockLayout
from xla_data._order.order import HOLE, PLAIN_SHUFFLE, Indices, Order, OrderRequest, take_all
from xla_data._order.plan import PlainOrder


class BucketOrder:
    """Follows a base order, and gathers its samples into batches by bucket."""

    def __init__(
        self,
        buckets: NDArray[np.unsignedinteger],
        request: OrderRequest,
        base: Order | None,
        layout: BlockLayout | None,
    ) -> None:
        """`layout` is needed only without a shuffle, and so without a base."""
        self._buckets, self._request, self._base = buckets, request, base
        self._lanes = _choose_lanes(request, base, layout)
        self._stored = layout.stored if layout is not None and self._lanes else None
        counts, size = np.bincount(buckets), request.batch_size
        if (counts % size).any() and not (request.drop_last or request.pad_last):
            raise UsageError(
                f"The buckets hold {counts.tolist()} samples, which do not all divide into batches "
                f"of {size}, and each short batch would be one more shape. Give the loader "
                "drop_last=True or pad_last=True."
            )
        self._batches = -(-counts // size) if request.pad_last else counts // size
        if not self._batches.any():
            raise UsageError(
                f"The buckets hold {counts.tolist()} samples, so none fills a batch of {size}. "
                "Use pad_last=True, fewer buckets or smaller batches."
            )
        self._recent: RecentEpochs[Indices] = RecentEpochs()

    @property
    def length(self) -> int:
        return int(self._batches.sum()) * self._request.batch_size

    def settings(self) -> dict[str, Any]:
        source = None if self._base is None else self._base.settings()
        return {"kind": "bucket", "source": source} | (
            {"lanes": self._lanes} if self._lanes else {}
        )

    def take(self, epoch: int, positions: Indices) -> Indices:
        epoch = epoch if self._request.shuffle else 0
        return self._recent.get(epoch, lambda: self._lay_out(epoch))[positions]

    def _lay_out(self, epoch: int) -> Indices:
        size, samples = self._request.batch_size, self._base_samples(epoch)
        buckets = self._buckets[samples]
        batches, times = [], []
        for bucket in np.flatnonzero(self._batches):
            places = np.flatnonzero(buckets == bucket)
            if self._base is not None and not self._lanes:
                places = released.by_column(places, size)
            wanted = int(self._batches[bucket]) * size
            places = places[:wanted]
            if self._lanes > 1:
                dealt = self._deal(places, wanted)
            else:
                dealt = np.pad(places, (0, wanted - len(places)), constant_values=HOLE)
            dealt = dealt.reshape(-1, size)
            batches.append(np.where(dealt == HOLE, HOLE, samples[dealt]))
            # Each batch runs when the base order is midway through its samples.
            times.append(np.where(dealt == HOLE, places[-1], dealt).sum(axis=1))
        return np.concatenate(batches)[np.argsort(np.concatenate(times), kind="stable")].ravel()

    def _deal(self, places: Indices, wanted: int) -> Indices:
        """Gives all lanes equally many. What a lane has too many of goes to its neighbour."""
        width = self._request.batch_size // self._lanes
        places = places[np.argsort(places // width % self._lanes, kind="stable")]
        lanes = np.split(places, edges_of(even_parts(len(places), self._lanes))[1:-1])
        dealt = np.full((self._lanes, wanted // self._lanes), HOLE)
        for row, own in zip(dealt, lanes, strict=True):
            row[: len(own)] = np.sort(own)
        return dealt.reshape(self._lanes, -1, width).swapaxes(0, 1)

    def _base_samples(self, epoch: int) -> Indices:
        count, request = len(self._buckets), self._request
        if self._lanes and not request.shuffle:
            # Each lane reads one run of the stored samples.
            lanes = blocks.Lanes(even_parts(count, self._lanes), inner_request(request))
            numbers, offsets = lanes.locate(np.arange(count))
            places = edges_of(lanes.lengths)[numbers] + offsets
            return places if self._stored is None else self._stored[places]
        base = self._base or PlainOrder(count, request.shuffle, request.seed)
        return self._with_fixed_counts(np.concatenate(list(take_all(base, epoch))))

    def _with_fixed_counts(self, samples: Indices) -> Indices:
        """A mixture repeats other samples in each epoch, but no bucket may change its size."""
        absent = np.flatnonzero(np.bincount(samples, minlength=len(self._buckets)) == 0)
        if not len(absent) and len(samples) == len(self._buckets):
            return samples
        repeats = np.delete(np.arange(len(samples)), np.unique(samples, return_index=True)[1])
        dropped, added = [], []
        for bucket in np.unique(self._buckets):
            surplus = repeats[self._buckets[samples[repeats]] == bucket]
            lacking = absent[self._buckets[absent] == bucket]
            dropped.append(surplus[len(lacking) :])
            added.append(lacking[len(surplus) :])
        # Replaced where they stand, since a sample's place tells its lane.
        free, fill = np.concatenate(dropped), np.concatenate(added)
        samples[free[: len(fill)]] = fill
        return np.delete(samples, free[len(fill) :])


def inner_request(request: OrderRequest) -> OrderRequest:
    """For the base order, which must give all its samples and no holes."""
    saved = request.saved and (request.saved.get("source") or PLAIN_SHUFFLE)
    indices: Any = "each once" if request.indices == "each once" else "repeats"
    return OrderRequest(request.seed, True, request.batch_size, saved=saved, indices=indices)


def _choose_lanes(request: OrderRequest, base: Order | None, layout: BlockLayout | None) -> int:
    """0 where any sample may go to any rank."""
    if (saved := request.saved) is not None:
        return blocks.saved_count(saved, "lanes", request.batch_size) if "lanes" in saved else 0
    if base is not None:
        return int(base.settings().get("lanes", 1))
    if layout is None or layout.local:
        return 0
    return blocks.choose_lanes(request.batch_size, blocks.window_blocks(layout))
