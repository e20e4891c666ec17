"""`as_dataset`: a list, or another library's map-style dataset, as one of ours."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from xla_data._errors import UsageError
from xla_data._fingerprint.keys import code_fingerprint
from xla_data._ops.concatenated import ConcatenatedDataset
from xla_data._ops.content import content_digest
from xla_data._ops.contract import BaseDataset
from xla_data._ops.dataset import Dataset
from xla_data._ops.error_context import add_note
from xla_data._ops.hugging_face import TableReader, is_hugging_face
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.endless import EndlessStream
from xla_data._ops.user_code import EpochSetter, Seeder, read_batch
from xla_data._order.order import Indices
from xla_data._timing import stage

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)


def as_dataset(dataset: Any) -> Dataset:
    """Anything with a length and integer indexing, as an `xla_data.Dataset`.

    A Hugging Face `Dataset` is read a batch at a time from its Arrow table. torch's `Subset` and
    `ConcatDataset` are read as `select` and `concat` are. Ours are returned as they are.
    """
    if isinstance(dataset, Dataset):
        return dataset
    if (
        isinstance(dataset, IterableDataset | str | bytes)
        or (isinstance(dataset, Mapping) and len(dataset) > 0 and 0 not in dataset)
        or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))
    ):
        remedy = (
            f"Pass one of its values, such as [{next(iter(dataset))!r}], if that is a dataset."
            if isinstance(dataset, Mapping)
            else "Apply this to the dataset, before stream()."
            if isinstance(dataset, EndlessStream)
            else "Pass a list, a TFRecordDataset, or anything with __len__ and __getitem__."
        )
        raise UsageError(f"A {type(dataset).__name__} gives no random access to samples. {remedy}")
    if is_hugging_face(dataset) and type(dataset).__getitem__.__module__.startswith("datasets."):
        return HuggingFaceDataset(dataset)
    operation = _operation_of(dataset)
    return ForeignDataset(dataset) if operation is None else TorchOperation(dataset, operation)


def unwrapped(dataset: Any) -> Dataset | None:
    """torch's `Subset`s and `ConcatDataset`s of our datasets as one of ours, and else None."""
    converted = as_dataset(dataset) if _wraps_ours(dataset) else None
    return converted if isinstance(converted, TorchOperation) else None


def reads_as(dataset: Any, kind: type) -> bool:
    """Whether it is a `kind` whose way of reading nobody has replaced."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        and name not in vars(dataset)
        for name in ("__getitem__", "__getitems__")
    )


def _wraps_ours(dataset: Any) -> bool:
    if reads_as(dataset, Subset):
        return _wraps_ours(dataset.dataset)
    if reads_as(dataset, ConcatDataset):
        return all(map(_wraps_ours, dataset.datasets))
    return isinstance(dataset, Dataset)


def _operation_of(dataset: Any) -> Dataset | None:
    operation: Dataset
    try:
        if reads_as(dataset, Subset):
            operation = _inner(dataset.dataset).select(dataset.indices)
        elif reads_as(dataset, ConcatDataset):
            operation = ConcatenatedDataset(list(map(_inner, dataset.datasets)))
        else:
            return None
    except ValueError:
        return None  # A `Subset` may hold any keys that its dataset understands.
    # A subclass may change its length, or its indices with each epoch or state.
    changes = hasattr(dataset, "set_epoch") or hasattr(dataset, "state_dict")
    return operation if len(operation) == len(dataset) and not changes else None


def _inner(dataset: Any) -> Dataset:
    converted = as_dataset(dataset)
    return converted._operation if isinstance(converted, TorchOperation) else converted


class _Adapter(Dataset):
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __len__(self) -> int:
        return len(self._wrapped)

    def __repr__(self) -> str:
        return f"<{type(self._wrapped).__name__} of {len(self)} samples>"

    def _identity(self) -> dict[str, Any]:
        return {"kind": "foreign", "length": len(self)}

    def _fingerprint(self) -> str:
        return code_fingerprint("foreign", len(self), self._wrapped)


class TorchOperation(_Adapter):
    """A `Subset` or `ConcatDataset`. Stored states and caches know it as any foreign dataset."""

    def __init__(self, wrapped: Any, operation: Dataset) -> None:
        super().__init__(wrapped)
        self._operation = operation

    def __len__(self) -> int:
        return len(self._operation)

    def _parents(self) -> Sequence[BaseDataset]:
        return (self._operation,)

    @property
    def _random_depth(self) -> int:
        return self._operation._random_depth

    @property
    def _collates_like_torch(self) -> bool:
        return self._operation._collates_like_torch

    def _shard_counts(self) -> Indices:
        return np.array([len(self)], np.int64)

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._operation._samples(indices, rng_key)

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return self._operation._batch(indices, rng_key)

    def _batches(self, batches: Sequence[Indices], rng_key: RngKey) -> list[Any]:
        return self._operation._batches(batches, rng_key)

    @property
    def _reads_many(self) -> bool:
        return self._operation._reads_many


class ForeignDataset(_Adapter):
    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        self._in_memory = type(wrapped) in _IN_MEMORY
        self._epoch_setter, self._seeder = EpochSetter(), Seeder()

    @property
    def _runs_python(self) -> bool:
        return not self._in_memory

    def _user_objects(self) -> list[Any]:
        return [self._wrapped]

    def _content_digest(self) -> str | None:
        return content_digest(self._wrapped)

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        wanted, set_epoch = indices.tolist(), getattr(self._wrapped, "set_epoch", None)
        with stage("read"), self._epoch_setter.reading(set_epoch, rng_key):
            if self._in_memory:
                samples = list(map(self._fetch, wanted))
            elif getattr(self._wrapped, "__getitems__", None) and not self._gives_tables():
                samples = read_batch(lambda: self._fetch_many(wanted), indices, rng_key)
            else:
                samples = self._seeder.run(self._fetch, wanted, rng_key)
        # Transforms commonly assign to the sample's keys, which must not edit the user's list.
        return [dict(sample) if type(sample) is dict else sample for sample in samples]

    def _documents(self, indices: Indices, rng_key: RngKey) -> Any:
        if not self._in_memory:
            return self._samples(indices, rng_key)
        with stage("read"):  # `pack` edits no sample, so it needs no copies.
            return list(map(self._wrapped.__getitem__, indices.tolist()))

    def _gives_tables(self) -> bool:
        """Hugging Face's `__getitems__` fails on these formats."""
        wrapped = self._wrapped
        return is_hugging_face(wrapped) and wrapped.format["type"] in ("arrow", "pandas", "polars")

    def _fetch(self, index: int) -> Any:
        try:
            return self._wrapped[index]
        except Exception as error:
            add_note(error, f"Raised by {type(self._wrapped).__name__} on sample {index}.")
            raise

    def _fetch_many(self, indices: list[int]) -> list[Any]:
        samples = list(self._wrapped.__getitems__(indices)) if indices else []
        if len(samples) != len(indices):
            raise UsageError(
                f"{type(self._wrapped).__name__}.__getitems__ returned {len(samples)} items for "
                f"{len(indices)} indices. It must return a list with one sample for each."
            )
        return samples


class HuggingFaceDataset(ForeignDataset):
    _table: tuple[str, TableReader | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_table": None}

    def _reader(self) -> TableReader | None:
        """None for a transform of the user's. `set_format` changes the fingerprint in place."""
        dataset = self._wrapped
        if self._table is None or self._table[0] != dataset._fingerprint:
            known = dataset.format["type"] in TableReader.FORMATS and len(dataset) > 0
            self._table = dataset._fingerprint, TableReader(dataset) if known else None
        return self._table[1]

    @property
    def _runs_python(self) -> bool:
        reader = self._reader()
        return reader is None or reader.runs_python

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        if (reader := self._reader()) is None or not len(indices):
            return super()._samples(indices, rng_key)
        with stage("read"):
            return reader.samples(indices)

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        if (reader := self._reader()) is None or not len(indices):
            return super()._batch(indices, rng_key)
        with stage("read"):
            return reader.batch(indices)
