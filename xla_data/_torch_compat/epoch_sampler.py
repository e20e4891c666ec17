"""Stands as `loader.sampler` where the loader keeps the order itself."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Sampler

from xla_data._sources.planned import PlannedSource
from xla_data._sources.protocol import Start


class EpochSampler(Sampler[Any]):
    """Frameworks set its epoch, and a sampler that replaces the loader's may wrap it."""

    def __init__(self, position: Any) -> None:
        self._position = position
        self._source: PlannedSource | None = None
        self._positions: dict[int, Any] = {}
        """Of replicas that share the loader, by their threads."""
        self._epochs: Iterator[int] | None = None
        self._counted_from: Start | None = None
        self._repeats = 0

    def set_epoch(self, epoch: int) -> None:
        self._counted_from = None
        self._positions.get(threading.get_ident(), self._position).set_epoch(epoch)

    def _count_from(self, epoch: int) -> None:
        """Makes each iteration the next epoch, for a wrapper that repeats this sampler."""
        self._epochs = itertools.count(epoch)

    def __iter__(self) -> Iterator[int]:
        """This rank's samples in the coming epoch, padding included. Asked again, in the next."""
        start = self._position.start
        if self._epochs is not None:
            epoch = next(self._epochs)
        else:  # Another loader may have borrowed this sampler, while its own stands still.
            self._repeats = self._repeats + 1 if start is self._counted_from else 0
            epoch, self._counted_from = start.epoch + self._repeats, start
        for rows in self._planned().plan_for_others().walk(epoch):
            yield from rows.indices.tolist()

    def __len__(self) -> int:
        plan = self._planned().plan
        length = plan.steps * plan.batch_size
        return plan.share.size(length if plan.pad_last else min(length, plan.order.length))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epochs": None, "_positions": {}}

    def _planned(self) -> PlannedSource:
        if self._source is None:
            raise TypeError("a stream has no indices")
        return self._source
