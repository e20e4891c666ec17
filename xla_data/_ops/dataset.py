"""`Dataset`: the contract, with the indexing and the operations that users call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.utils.data

from xla_data._arguments import EXECUTORS, ExecutorName, one_of, whole_number
from xla_data._errors import UsageError
from xla_data._fingerprint.keys import code_fingerprint
from xla_data._ops.collate import collate
from xla_data._ops.columns import as_batch, as_samples, check_rows
from xla_data._ops.content import content_digest
from xla_data._ops.contract import BaseDataset
from xla_data._ops.error_context import add_note
from xla_data._ops.filter import Predicate, kept_indices
from xla_data._ops.index_maps import Listed, index_map_of
from xla_data._ops.indices import checked_indices
from xla_data._ops.mapped import Mapped
from xla_data._ops.rng import NO_EPOCH, RngKey, SharedEpoch, current_rng_key, fresh_rng_key
from xla_data._ops.selected import Selected
from xla_data._ops.split import RandomPart, part_sizes
from xla_data._ops.streams.endless import DatasetStream, EndlessStream
from xla_data._ops.user_code import EpochSetter, read_batch
from xla_data._order.order import Indices
from xla_data._storage.files import PathLike
from xla_data._storage.indexes import IndexStore
from xla_data._storage.store import Storage
from xla_data._timing import stage


class Dataset(BaseDataset, torch.utils.data.Dataset[Any]):
    """Random access to samples, a batch at a time.

    For a dataset of your own, define `__len__` and `read`. There is no `__init__` to call.
    """

    __epoch: SharedEpoch | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        unused = ["__getitem__", "__getitems__"]
        if cls._samples is not Dataset._samples and _is_ours(cls._samples):
            unused.append("read")
        if cls._has_own_read() and not (_is_ours(cls._samples) and _is_ours(cls._batch)):
            raise _reserved(cls, "_batch" if _is_ours(cls._samples) else "_samples")
        for name in unused:
            if not _is_ours(getattr(cls, name)):
                raise UsageError(
                    f"{cls.__name__} overrides {name}, which would be passed over, since "
                    "xla_data reads whole batches. Subclass xla_data.Dataset and define "
                    "read(indices), or change samples with dataset.map(fn)."
                )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(BaseDataset) and self._has_own_read():
            raise _reserved(type(self), name)
        super().__setattr__(name, value)

    def read(self, indices: Indices) -> Any:
        """The samples at `indices`, as a dict of columns or a list, with one row for each.

        An override gets a NumPy array of int64, in range and in any order, perhaps with repeats.
        It may be called from several threads or processes at once.
        """
        checked = checked_indices(indices, len(self))
        rng_key = self._key_for(checked)
        if not self._runs_python and isinstance(batch := self._batch(checked, rng_key), Mapping):
            return batch
        samples = self._samples(checked, rng_key)
        return collate(samples) if samples and isinstance(samples[0], Mapping) else samples

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int] | Indices) -> list[Any]:
        checked = checked_indices(indices, len(self))
        rng_key = self._key_for(checked)
        # Inside a wrapper an index must keep its sample, which `pack` or `filter` may have seen.
        if rng_key.epoch and current_rng_key() is None:
            checked = self._in_epoch(checked, rng_key.epoch)
        return self._samples(checked, rng_key)

    def set_epoch(self, epoch: int) -> None:
        """Fixes the random numbers seen by indexing or by another library's loader.

        Without it they are fresh at every read. `xla_data.DataLoader` supplies its own seed and
        epoch, and needs no such call.
        """
        # Not by assignment, which a frozen dataclass refuses.
        vars(self).setdefault("_Dataset__epoch", SharedEpoch()).set(whole_number("epoch", epoch))

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "Dataset":
        """A dataset of `fn(sample)`, or of `fn(sample, rng)` with `random=True`.

        `rng` is a NumPy generator keyed by seed, epoch and index. With `batched=True`, `fn` takes
        and returns a collated batch.
        """
        return MappedDataset(self, fn, random=random, batched=batched)

    def select(self, indices: range | slice | Sequence[int] | Indices) -> "Dataset":
        """The samples at `indices`, in that order. They may repeat, or count from the end."""
        self._require_any_order("The dataset", "select")
        return SelectedDataset(self, index_map_of(indices, len(self)))

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list["Dataset"]:
        """Disjoint random parts that cover the dataset, each in the dataset's own order.

        They depend on the length, `fractions` and `seed` alone, so every host gets the same.
        """
        self._require_any_order("The dataset", "split")
        sizes, seed = part_sizes(fractions, len(self)), whole_number("seed", seed)
        return [SelectedDataset(self, RandomPart(sizes, seed, n)) for n in range(len(sizes))]

    def filter(
        self,
        fn: Callable[[Any], Any],
        *,
        batched: bool = False,
        executor: ExecutorName = "auto",
        num_workers: int | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """The samples for which `fn(sample)` is true. It is evaluated now, unless it was before.

        Args:
            batched: `fn` takes a collated batch, and returns a bool for each row.
            executor: "process", which "auto" is too, "thread" or "ray".
            num_workers: None is every core of the host or cluster, and 0 the calling thread.
            index_dir: A folder, local or remote, in which the result is looked for and published.
                Without it, the result stays in this host's cache folder.
            storage_options: For `index_dir`.
        """
        predicate = Predicate(fn, batched)
        self._require_any_order("The dataset", "filter")
        one_of("executor", executor, EXECUTORS)
        workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
        store = IndexStore(Storage(storage_options), index_dir, "filters")
        kept = kept_indices(predicate, self, store, executor, workers)
        return SelectedDataset(self, Listed(kept))

    def stream(self) -> EndlessStream:
        """The samples as an endless stream, with `map` and `filter`, for `pack` and `mix` to take.

        All of these then work as the data is read, so training starts at once. The loader's
        `shuffle` and `seed` order it.
        """
        self._require_any_order("The dataset", "stream")
        return DatasetStream(self)

    def _require_any_order(self, name: str, operation: str) -> None:
        if self._shapes_vary:
            remedy = (
                "Give it to the loader as it is, or use pack() in place of bucket()."
                if operation == "stream"
                else f"Apply bucket() after {operation}()."
            )
            raise UsageError(
                f"{name} is bucketed, and after {operation}() a batch would hold several lengths. "
                f"{remedy}"
            )
        if self._is_scheduled:
            raise UsageError(
                f"{name} is a mixture with a schedule, which {operation}() would not follow. "
                f"Apply {operation}() to each source, before mix()."
            )

    def _key_for(self, indices: Indices) -> RngKey:
        """The key of a read that brings none: the loader's, `set_epoch`'s, or a fresh one."""
        if key := current_rng_key((id(self), indices.tobytes())):
            return key
        if self.__epoch is not None:
            return self.__epoch.key
        return fresh_rng_key() if self._is_random else NO_EPOCH

    # The contract, for a user's class that defines `read`.

    @classmethod
    def _has_own_read(cls) -> bool:
        return cls.read is not Dataset.read

    @property
    def _runs_python(self) -> bool:
        return self._has_own_read() or super()._runs_python

    def _user_objects(self) -> list[Any]:
        return [self] if self._has_own_read() else super()._user_objects()

    def _content_digest(self) -> str | None:
        return content_digest(self) if self._has_own_read() else super()._content_digest()

    def _fingerprint(self) -> str:
        return code_fingerprint("dataset", len(self), self)

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return as_samples(self.__read(indices, rng_key), len(indices))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        if type(self)._samples is not Dataset._samples:
            return super()._batch(indices, rng_key)
        return as_batch(self.__read(indices, rng_key))

    def __read(self, indices: Indices, rng_key: RngKey) -> Any:
        name = type(self).__name__
        if not self._has_own_read():
            raise UsageError(
                f"{name} does not define read(indices). Define it to return a dict of columns or "
                "a list of samples."
            )
        if not len(indices):
            return []
        setter, set_epoch = EpochSetter(), None
        if not _is_ours(self.set_epoch):
            setter, set_epoch = vars(self).setdefault("_Dataset__setter", setter), self.set_epoch
        try:
            with stage("read"), setter.reading(set_epoch, rng_key):
                result = read_batch(lambda: self.read(indices.copy()), indices, rng_key)
        except Exception as error:
            add_note(error, f"Raised by {name}.read on samples {indices.tolist()!r:.200}.")
            raise
        check_rows(result, len(indices), f"{name}.read")
        return result


def _is_ours(method: Any) -> bool:
    return getattr(method, "__module__", "").startswith("xla_data.")


def _reserved(kind: type, name: str) -> UsageError:
    return UsageError(
        f"{kind.__name__} defines {name}, which xla_data.Dataset uses itself. Give it another name."
    )


class MappedDataset(Mapped, Dataset):
    pass


class SelectedDataset(Selected, Dataset):
    pass
