"""What our datasets promise to the loader and to each other.

Methods with a leading underscore are that contract: private to users, shared inside the package.
Datasets pickle small, survive a fork, and may be read from many threads at once.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch.utils.data

from xla_data._errors import UsageError
from xla_data._ops.collate import collate
from xla_data._order.order import Indices, Order, OrderRequest


@dataclass(frozen=True)
class RngKey:
    """With a sample's index, the key of the random numbers that transform it."""

    seed: int = 0
    epoch: int = 0


Upcoming = Callable[[int], Indices | None]
"""This rank's indices in the n-th batch of an iterator, running on into later epochs."""


class Lookahead(Protocol):
    """Fetches what the coming batches need, and lets go of what the past ones did.

    One that has a `lead` asks that no more than that many batches be read ahead.
    """

    def reached(self, batch: int, stop: int) -> None:
        """Every batch before `batch` has been read, and the epoch ends before batch `stop`.

        Returns at once. Nothing is fetched before the first call, nor for a later epoch.
        """

    def close(self) -> None: ...


class Dataset(torch.utils.data.Dataset[Any], ABC):
    """Random access to samples, a batch at a time."""

    _is_random = False
    """Whether a sample depends on the `RngKey`."""

    _rng_key = RngKey()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("__getitem__", "__getitems__"):
            if not getattr(getattr(cls, name), "__module__", "").startswith("xla_data."):
                raise UsageError(
                    f"{cls.__name__} overrides {name}, which would be passed over, since "
                    "xla_data reads whole batches. Change samples with dataset.map(fn), or hold "
                    "the dataset in an attribute of your own class."
                )

    @property
    def _runs_python(self) -> bool:
        """Whether reading holds the GIL in the user's code, so that processes beat threads."""
        return False

    @property
    def _shapes_vary(self) -> bool:
        """Whether batches differ in shape on purpose, as those of `bucket` do."""
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        """One sample for each index. The indices are in range and may repeat."""

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        """The same samples, collated. Datasets override this to skip the per-sample objects."""
        return collate(self._samples(indices, rng_key))

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """Small JSON-safe facts that say which samples stand at which index.

        A loader state records them, so they stay equal when the data is copied to another host
        or a transform is edited.
        """

    @abstractmethod
    def _fingerprint(self) -> str:
        """A digest that changes whenever a sample might: the key of a cache."""

    def _shard_counts(self) -> Indices:
        """Samples in each of the dataset's files. One that has no files counts as a single one."""
        return np.array([len(self)], np.int64)

    def _order(self, request: OrderRequest) -> Order | None:
        """An order that suits this dataset, or None for the loader's own."""
        return None

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        """Starts fetching ahead of an iterator, in the loader's process, where that helps."""
        return None

    def _origin(self, index: int) -> str | None:
        """Where a sample is stored, such as "URL, record N", for error messages."""
        return None

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self._samples(checked_indices(indices, len(self)), self._rng_key)

    def set_epoch(self, epoch: int) -> None:
        """Renews the random transforms seen by indexing or by another library's loader.

        `xla_data.DataLoader` supplies its own seed and epoch, and needs no such call.
        """
        self._rng_key = RngKey(epoch=epoch)

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "Dataset":
        """A dataset of `fn(sample)`, or of `fn(sample, rng)` with `random=True`.

        `rng` is a NumPy generator keyed by seed, epoch and index. With `batched=True`, `fn` takes
        and returns a collated batch.
        """
        from xla_data._ops.mapped import MappedDataset  # a subclass of this class

        return MappedDataset(self, fn, random=random, batched=batched)


def checked_indices(indices: Sequence[int] | Indices, length: int) -> Indices:
    """Indices from a user or a sampler as an array, with negative ones counted from the end."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"dataset indices must be integers, not {indices!r:.80}")
    outside = (array < -length) | (array >= length)
    if outside.any():
        raise IndexError(f"index {array[outside][0]} is out of range for {length} samples")
    array = array.astype(np.int64)
    array[array < 0] += length
    return array


@dataclass(frozen=True)
class StreamRequest:
    """One rank's pass over a stream."""

    rng_key: RngKey
    batch_size: int
    """Of this rank."""
    shuffle: bool = False
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    pad_last: bool = False
    state: dict[str, Any] | None = None
    """The `state` of the last group that was handed over, to continue after it."""


class Group(Protocol):
    """The records of one batch, fetched but not yet parsed. It pickles, for any executor."""

    @property
    def size(self) -> int:
        """Real rows. Under `pad_last`, repeats follow them up to the batch size."""

    @property
    def keys(self) -> Indices:
        """For each row, a number that names its record as an index would."""

    @property
    def state(self) -> dict[str, Any]:
        """The stream's JSON-safe position after this group."""

    def samples(self) -> list[Any]: ...

    def batch(self) -> Any: ...

    def _origin(self, row: int) -> str | None:
        """As `Dataset._origin`."""


Groups = Generator[Group, None, None]


class Stream(torch.utils.data.IterableDataset[Any], ABC):
    """Samples without an index. The loader draws groups in order and parses them in parallel."""

    _is_random = False

    @property
    def _runs_python(self) -> bool:
        return False

    @abstractmethod
    def _groups(self, request: StreamRequest) -> Groups:
        """Closing the generator stops all that it started."""

    @abstractmethod
    def _iterated_groups(self) -> Groups:
        """The same for plain iteration, where no loader makes a request."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """As `Dataset._identity`."""

    @abstractmethod
    def set_epoch(self, epoch: int) -> None:
        """As `Dataset.set_epoch`."""

    def __iter__(self) -> Iterator[Any]:
        """This rank's samples; in a worker of torch's `DataLoader`, that worker's share of them."""
        with closing(self._iterated_groups()) as groups:
            for group in groups:
                yield from group.samples()

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "Stream":
        """A stream of `fn(sample)`; the arguments are those of a dataset's `map`."""
        from xla_data._ops.mapped import MappedStream  # a subclass of this class

        return MappedStream(self, fn, random=random, batched=batched)
