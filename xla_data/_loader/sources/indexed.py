"""What the two sources of indices share: the choice of a reader, and the dataset's identity."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from xla_data._loader.readers.base import Reader
from xla_data._loader.readers.foreign import ForeignReader, SeededReader
from xla_data._loader.readers.ours import DatasetReader
from xla_data._loader.readers.tensors import TensorReader
from xla_data._loader.sources.base import Source
from xla_data._ops.dataset import Dataset


class IndexedSource(Source):
    def __init__(self, dataset: Any, *, batched: bool, rank: int, seeded: bool) -> None:
        self._dataset = dataset
        self._batched = batched
        self._rank = rank
        self._seeded = seeded

    def reader(self, collate_fn: Callable[[Any], Any]) -> Reader:
        dataset = self._dataset
        if isinstance(dataset, Dataset):
            return DatasetReader(dataset, collate_fn, self._batched, self._rank)
        if self._batched and collate_fn is default_collate and TensorReader.suits(dataset):
            return TensorReader(dataset, collate_fn)
        return (SeededReader if self._seeded else ForeignReader)(dataset, collate_fn, self._batched)

    def _identity(self) -> dict[str, Any]:
        dataset = self._dataset
        if isinstance(dataset, Dataset):
            return {"length": len(dataset), "identity": dataset._identity()}
        return {"length": len(dataset) if hasattr(dataset, "__len__") else None}
