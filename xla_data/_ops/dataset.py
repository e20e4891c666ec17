"""`Dataset`: the contract, with the indexing and the operations that users call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch.utils.data

from xla_data._errors import UsageError
from xla_data._ops.contract import BaseDataset
from xla_data._ops.indices import checked_indices
from xla_data._ops.lookahead import Lookahead, Upcoming
from xla_data._ops.mapped import Mapped
from xla_data._ops.rng import NO_EPOCH, RngKey, SharedEpoch, current_rng_key, fresh_rng_key
from xla_data._ops.stream import Group, Stream, StreamRequest
from xla_data._order.order import Indices

__all__ = [
    "Dataset",
    "Group",
    "Lookahead",
    "MappedDataset",
    "RngKey",
    "Stream",
    "StreamRequest",
    "Upcoming",
    "checked_indices",
]


class Dataset(BaseDataset, torch.utils.data.Dataset[Any]):
    """Random access to samples, a batch at a time."""

    __epoch: SharedEpoch | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("__getitem__", "__getitems__"):
            if not getattr(getattr(cls, name), "__module__", "").startswith("xla_data."):
                raise UsageError(
                    f"{cls.__name__} overrides {name}, which would be passed over, since "
                    "xla_data reads whole batches. Change samples with dataset.map(fn), or hold "
                    "the dataset in an attribute of your own class."
                )

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        checked = checked_indices(indices, len(self))
        return self._samples(checked, self._key_for(checked))

    def _key_for(self, indices: Indices) -> RngKey:
        """The key of a read that brings none: the loader's, `set_epoch`'s, or a fresh one."""
        if key := current_rng_key((id(self), indices.tobytes())):
            return key
        if self.__epoch is not None:
            return self.__epoch.key
        return fresh_rng_key() if self._is_random else NO_EPOCH

    @property
    def _rng_key(self) -> RngKey:
        return self._key_for(checked_indices([], 0))

    def set_epoch(self, epoch: int) -> None:
        """Fixes the random numbers seen by indexing or by another library's loader.

        Without it they are fresh at every read. `xla_data.DataLoader` supplies its own seed and
        epoch, and needs no such call.
        """
        if self.__epoch is None:
            self.__epoch = SharedEpoch()
        self.__epoch.set(operator.index(epoch))

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "Dataset":
        """A dataset of `fn(sample)`, or of `fn(sample, rng)` with `random=True`.

        `rng` is a NumPy generator keyed by seed, epoch and index. With `batched=True`, `fn` takes
        and returns a collated batch.
        """
        return MappedDataset(self, fn, random=random, batched=batched)


class MappedDataset(Mapped, Dataset):
    pass
