"""What our datasets promise to the loader and to each other.

Methods with a leading underscore are that contract: private to users, shared inside the package.
A dataset made from others names them in `_parents`, and the other hooks default from those.
Datasets pickle small, survive a fork, and may be read from many threads at once.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.collate import collate
from xla_data._ops.error_context import describe
from xla_data._ops.lookahead import Lookahead, Upcoming, joined, translated
from xla_data._ops.rng import RngKey
from xla_data._order.choice import choose_order
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices, Order, OrderRequest

ReadBatches = Callable[[Sequence[Indices]], list[Any]]


class BaseDataset(ABC):
    """Random access to samples, a batch at a time. `Dataset` adds the methods that users call."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        """One sample for each index. The indices are in range and may repeat."""

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        """The same samples, collated. Datasets override this to skip the per-sample objects."""
        return collate(self._samples(indices, rng_key))

    def _batches(self, batches: Sequence[Indices], rng_key: RngKey) -> list[Any]:
        """`_batch` of each. An override need not explain its errors: `_batch` does that."""
        return [self._batch(indices, rng_key) for indices in batches]

    @property
    def _reads_many(self) -> bool:
        """Whether `_batches` releases the GIL less often than reading them one by one would."""
        return False

    def _joint_reader(self, others: Sequence["BaseDataset"]) -> ReadBatches | None:
        """`_batches` of this dataset and `others` as one, where that beats merging theirs.

        Its indices count through them all. It need not pickle.
        """
        return None

    def _documents(self, indices: Indices, rng_key: RngKey) -> Any:
        """The same samples for `pack`, as a list or a dict of columns, whichever is cheaper."""
        return self._samples(indices, rng_key)

    @abstractmethod
    def _fingerprint(self) -> str:
        """A digest that changes whenever a sample might: the key of a cache."""

    def _parents(self) -> Sequence["BaseDataset"]:
        """The datasets that this one reads."""
        return ()

    def _parent_indices(self, parent: int, indices: Indices) -> Indices:
        """The samples of `_parents()[parent]` that reading `indices` needs."""
        return indices

    def _aligned_parent(self) -> "BaseDataset | None":
        """The only parent, if each of its samples keeps its index here."""
        parents = self._parents()
        aligned = type(self)._parent_indices is BaseDataset._parent_indices
        return parents[0] if aligned and len(parents) == 1 else None

    @functools.cached_property
    def _is_random(self) -> bool:
        """Whether a sample is known to depend on the `RngKey`."""
        return any(parent._is_random for parent in self._parents())

    @property
    def _random_depth(self) -> int:
        """Sets the numbers of a random `map` over this dataset apart from those drawn in it."""
        return int(self._is_random)

    @property
    def _runs_python(self) -> bool:
        """Whether reading holds the GIL in the user's code, so that processes beat threads."""
        return any(parent._runs_python for parent in self._parents())

    @property
    def _collates_like_torch(self) -> bool:
        """Whether `_batch` is known to give what torch's `default_collate` makes of `_samples`."""
        return False

    @property
    def _shapes_vary(self) -> bool:
        """Whether batches differ in shape on purpose, as those of `bucket` do."""
        parent = self._aligned_parent()
        return parent is not None and parent._shapes_vary

    @property
    def _is_scheduled(self) -> bool:
        """Whether the samples depend on how many were drawn before, as under a `mix` schedule."""
        parent = self._aligned_parent()
        return parent is not None and parent._is_scheduled

    def _user_objects(self) -> list[Any]:
        """The users' functions and datasets that reading runs. Workers hold copies of them."""
        return [each for parent in self._parents() for each in parent._user_objects()]

    def _identity(self) -> dict[str, Any]:
        """Small JSON-safe facts that say which samples stand at which index.

        A loader state records them, so they stay equal when the data is copied to another host
        or a transform is edited.
        """
        parent = self._aligned_parent()
        return {"kind": "foreign", "length": len(self)} if parent is None else parent._identity()

    def _content_digest(self) -> str | None:
        """Tells this data from other data of the same `_identity`, cheaply. None if unknown.

        It too stays equal when the data is copied or a transform is edited.
        """
        digests = [parent._content_digest() for parent in self._parents()]
        if not digests or None in digests:
            return None
        return digests[0] if len(digests) == 1 else fingerprint(digests)

    def _layout(self) -> BlockLayout | None:
        """The blocks in which the samples are stored, or None if there are no files."""
        parent = self._aligned_parent()
        return None if parent is None else parent._layout()

    def _shard_counts(self) -> Indices:
        """Samples in each run that `pack` may combine, and that release 0.1 shuffled as a shard."""
        parent = self._aligned_parent()
        return np.array([len(self)], np.int64) if parent is None else parent._shard_counts()

    def _order(self, request: OrderRequest) -> Order | None:
        """An order that suits this dataset, or None for the loader's own."""
        parent = self._aligned_parent()
        if parent is None:
            return choose_order(request, self._layout(), self._shard_counts)
        return parent._order(request)

    def _in_epoch(self, indices: Indices, epoch: int) -> Indices:
        """What to read for these indices after `set_epoch`. They may be an order's "aliases"."""
        return indices

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        """Starts fetching ahead of an iterator, in the loader's process, where that helps."""
        if (aligned := self._aligned_parent()) is not None:
            return aligned._lookahead(upcoming)
        return joined(
            parent._lookahead(translated(upcoming, functools.partial(self._parent_indices, number)))
            for number, parent in enumerate(self._parents())
        )

    def _origin(self, index: int) -> str | None:
        """Where a sample is stored, such as "URL, record N", for error messages."""
        for number, parent in enumerate(self._parents()):
            if len(inner := self._parent_indices(number, np.array([index], np.int64))):
                return describe(parent, int(inner[0]))
        return None
