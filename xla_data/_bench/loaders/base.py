"""The interface between the measuring loop and each kind of loader."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_data._errors import UsageError
from xla_data._order.share import Share
from xla_data._timing import RawSpan


@dataclass(frozen=True)
class Work:
    """What it took to make one batch."""

    spans: Sequence[RawSpan]
    samples: int
    nbytes: int
    worker: Hashable = None
    counts: Mapping[str, int] = field(default_factory=dict)
    waited: float | None = None
    """Seconds of `next()` that were a wait for data, if the loader can tell them from its sync."""


Batches = Generator[tuple[Any, Work], None, None]


class Adapter(ABC):
    """A loader under measurement. Reading from it leaves the user's own loader where it was."""

    name: str

    ours = False
    """Whether it takes the arguments of `xla_data.DataLoader`."""

    opaque = False
    """Whether all that we see is the time in `next()`, which then counts as reading."""

    one_shot = False
    """Whether it is an iterator, whose batches are used up."""

    batches_per_execution = 1

    @abstractmethod
    def epoch(self) -> Batches:
        """One pass. Closing the generator stops all that it started."""

    def settings(self) -> dict[str, Any]:
        """The "executor", "workers" and "prefetch" in effect, and `traits`, where known."""
        return {}

    def burst(self) -> int:
        """How many batches tend to arrive at once. Runs take whole bursts, to be unbiased."""
        return max(1, self.settings().get("workers") or 1)

    def variant(self, **arguments: Any) -> "Adapter | None":
        """The same loader with other worker arguments, or None if it has none that we know."""
        return None

    def share_under(self, outer: Share | None) -> Share | None:
        """For a loader around this one, whose devices hold `outer`: the rows that it will get."""
        return None

    def host_side(self) -> "tuple[Adapter, Any]":
        """An adapter that makes each batch on demand and on the host, and our `input_sharding`."""
        return self, None

    def stock_pair(self) -> "Adapter | None":
        """The same data through torch's and torch_xla's loaders; None if it uses none of ours."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases what outlives an epoch."""


class Cycle:
    """A loader's batches, epoch after epoch. It ends only when the loader has no more."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._epoch = adapter.epoch()
        self.restarts = 0

    def __iter__(self) -> "Cycle":
        return self

    def __next__(self) -> tuple[Any, Work]:
        item = next(self._epoch, None)
        if item is None:
            if self._adapter.one_shot:
                raise StopIteration
            self.restarts += 1
            self._epoch = self._adapter.epoch()
            return next(self._epoch)
        return item

    def first(self) -> tuple[Any, Work]:
        item = next(self, None)
        if item is None:
            raise UsageError(
                f"The loader ({self._adapter.name}) gave no batch, so there is nothing to measure. "
                "Check that its dataset is not empty, nor smaller than a batch under drop_last."
            )
        return item

    def close(self) -> None:
        self._epoch.close()
