"""`Stream`: what all streams offer to users, and how they are iterated without our loader."""

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch.utils.data

from xla_data._errors import UsageError
from xla_data._ops.rng import RngKey, SharedEpoch, fresh_rng_key
from xla_data._order.permutation import derive_seed

_scope: ContextVar["stream_scope | None"] = ContextVar("stream_scope", default=None)


class stream_scope:
    """Gives an epoch's key to the streams that a user's wrapper iterates over in the block.

    It lasts for the epoch, so that a stream which the wrapper repeats can tell its passes apart.
    """

    def __init__(self, key: RngKey) -> None:
        self.key = key
        self.passes: Counter[int] = Counter()

    def __enter__(self) -> None:
        self._token = _scope.set(self)

    def __exit__(self, *error: object) -> None:
        _scope.reset(self._token)


class Stream(torch.utils.data.IterableDataset[Any], ABC):
    """Samples without an index, which the loader reads in order and transforms in parallel."""

    _is_random = False
    """Whether a sample depends on the `RngKey`."""
    _shuffle = False
    """Whether it shuffles without a loader's asking."""
    _seed: int | None = None
    _random_depth = 0
    """As `Dataset._random_depth`."""

    __epoch: SharedEpoch | None = None
    __passes = 0

    @property
    def _runs_python(self) -> bool:
        return False

    def _user_objects(self) -> list[Any]:
        """As `Dataset._user_objects`."""
        return []

    @abstractmethod
    def _iterate(self, rng_key: RngKey, variant: int) -> Iterator[Any]:
        """The samples of plain iteration. Each `variant` of a key has its own random numbers."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """As `Dataset._identity`."""

    def _content_digest(self) -> str | None:
        """As `Dataset._content_digest`."""
        return None

    def set_epoch(self, epoch: int) -> None:
        """Fixes the shuffle and random numbers of plain iteration, or of another library's loader.

        Without it they are new in every pass. `xla_data.DataLoader` needs no such call.
        """
        if self.__epoch is None:
            self.__epoch = SharedEpoch()
        self.__epoch.set(operator.index(epoch))

    @property
    def _epoch_key(self) -> RngKey | None:
        return None if self.__epoch is None else self.__epoch.key

    def __iter__(self) -> Iterator[Any]:
        """This rank's samples; in a worker of torch's `DataLoader`, that worker's share of them."""
        if (scope := _scope.get()) is not None:
            key, variant = scope.key, scope.passes[id(self)]
            scope.passes[id(self)] += 1
        elif (given := self._epoch_key) is not None:
            key, variant = given, 0
        else:
            key, variant = RngKey(), self._fresh_variant()
        return self._iterate(key, variant)

    def _fresh_variant(self) -> int:
        earlier, self.__passes = self.__passes, self.__passes + 1
        if (worker := torch.utils.data.get_worker_info()) is not None:
            # Workers must agree. They share a base seed, which is new in each epoch unless they
            # persist, and then their count of passes goes up.
            return derive_seed(worker.seed - worker.id, earlier)
        if self._seed is None and (self._shuffle or self._is_random):
            return fresh_rng_key().seed
        return earlier

    @abstractmethod
    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "Stream":
        """A stream of `fn(sample)`; the arguments are those of a dataset's `map`."""

    @abstractmethod
    def filter(self, fn: Callable[[Any], Any], *, batched: bool = False) -> "Stream":
        """A stream of the samples for which `fn(sample)` is true.

        With `batched=True`, `fn` takes a collated batch, and returns a bool for each row.
        """


def not_endless(stream: Stream, operation: str) -> UsageError:
    return UsageError(
        f"{operation}() would give ranks unequal shares of {stream!r}, which ends with each "
        "epoch. Use TFRecordDataset(paths, features).stream(), which is endless."
    )
