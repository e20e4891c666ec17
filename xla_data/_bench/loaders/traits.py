"""The facts about a loader and its dataset that decide which advice can help."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset, default_collate, default_convert

from xla_data._blocks.dataset import FileDataset
from xla_data._cache.dataset import CachedDataset
from xla_data._loader.choose_source import our_dataset
from xla_data._loader.loader import DataLoader
from xla_data._ops.collate import collate
from xla_data._ops.contract import BaseDataset
from xla_data._ops.streams.groups import FileStream


def traits(loader: Any) -> dict[str, Any]:
    ours = our_dataset(loader.dataset)
    chain = [] if ours is None else list(_chain(ours))
    transforms = [each._transform for each in chain if hasattr(each, "_transform")]
    return {
        "dataset": "foreign" if ours is None else "ours",
        "iterable": isinstance(loader.dataset, IterableDataset),
        "cached": any(isinstance(each, CachedDataset) for each in chain),
        "columnar": any(isinstance(x, FileDataset | CachedDataset | FileStream) for x in chain),
        "maps_samples": any(not (each.batched or each.native) for each in transforms),
        "random": any(each.random for each in transforms),
        "own_collate_fn": loader.collate_fn not in (collate, default_collate, default_convert),
        "batched_reads": isinstance(loader, DataLoader),
        "native": False,
        "tunes_workers": False,
    }


def _chain(dataset: Any) -> Iterator[Any]:
    """The dataset and all that it reads. What a cache holds is not read again."""
    yield dataset
    parents: Sequence[Any]
    if isinstance(dataset, BaseDataset):
        parents = () if isinstance(dataset, CachedDataset) else dataset._parents()
    else:
        parents = [dataset._source] if hasattr(dataset, "_source") else ()
    for parent in parents:
        yield from _chain(parent)
