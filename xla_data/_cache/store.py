"""The seam between a `CachedDataset` and the place where its payloads lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from xla_data._cache.codec.decode import index_of
from xla_data._native import _core
from xla_data._ops.lookahead import Lookahead, Upcoming
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices, Order, OrderRequest

T = TypeVar("T")
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Damage:
    """Stands for a sample that was stored but cannot be trusted."""

    reason: str


Found = bytes | Damage | None
"""A payload in either form, or None where the sample was never stored."""


class Store(ABC):
    """Pickles small, survives a fork, and may be used by many threads and processes at once."""

    shard_samples: int | None = None
    """Set if any host may write to the store, best in runs of this many indices."""

    @abstractmethod
    def stored(self) -> Mask:
        """For each index, whether some process has stored it by now."""

    @abstractmethod
    def missing(self, indices: Indices, *, look: bool = False) -> Mask:
        """Which of these are not stored. Without `look`, as far as is known without I/O."""

    @abstractmethod
    def read_each(self, indices: Indices) -> list[Found]: ...

    @abstractmethod
    def append(self, indices: Indices, payloads: list[bytes]) -> None:
        """Stores the payloads, in place of any damaged ones. Raises OSError or StorageError."""

    def read_all(self, indices: Indices, consume: Callable[[_core.Selection], T]) -> T | None:
        """`consume` of all these records at once. None sends the caller to `read_each`."""
        return None

    def peek(self, indices: Indices) -> list[Found]:
        """As `read_each`, for samples whose neighbours will not be wanted."""
        return self.read_each(indices)

    def flush(self) -> None:
        """Lets other hosts see what this one has appended."""
        return None

    def clean_up(self) -> None:
        """Removes what writers that were killed left behind, as far as this process may."""
        return None

    def lock_folder(self) -> str | None:
        """A local folder that all this host's writers share, for them to lock."""
        return None

    def layout(self) -> BlockLayout | None:
        """The blocks in which samples are downloaded, if they are."""
        return None

    def released_order(self, request: OrderRequest) -> Order | None:
        """The order of a state that release 0.1 saved over a cache in a bucket."""
        return None

    def lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return None


def checked(index: int, payload: bytes, url: str) -> bytes | Damage:
    """A record names its own index, so that a wrong table can never serve a wrong sample."""
    if index_of(payload) == index:
        return payload
    return Damage(f"{url} holds sample {index_of(payload)} in its place")
