"""Datasets end to end."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.collate import collate
from xla_data._ops.contract import BaseDataset, ReadBatches
from xla_data._ops.dataset import Dataset
from xla_data._ops.index_maps import IndexMap
from xla_data._ops.indices import map_batches
from xla_data._ops.merge import UnlikeError, merged, scattered
from xla_data._ops.rng import NO_EPOCH, RngKey
from xla_data._ops.selected import Selected
from xla_data._order.edges import edges_of, run_at
from xla_data._order.layout import BlockLayout, concatenate
from xla_data._order.order import Indices


class ConcatenatedDataset(Dataset):
    """Its parents are what the parts select from, each once, so that two parts of one dataset
    share its blocks. A *joint* index counts through all the parents.
    """

    def __init__(self, datasets: Sequence[BaseDataset]) -> None:
        self._parts: list[BaseDataset] = [
            part
            for each in datasets
            for part in (each._parts if isinstance(each, ConcatenatedDataset) else [each])
        ]
        self._edges = edges_of(np.array([len(part) for part in self._parts]))
        roots, self._index_maps = zip(*map(_root_of, self._parts), strict=True)
        self._roots: list[BaseDataset] = list({id(root): root for root in roots}.values())
        self._root_edges = edges_of(np.array([len(root) for root in self._roots]))
        firsts = dict(zip(map(id, self._roots), self._root_edges, strict=False))
        self._firsts = [firsts[id(root)] for root in roots]

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __repr__(self) -> str:
        return f"concat({self._parts})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_read_joint"}

    def _parents(self) -> Sequence[BaseDataset]:
        return self._roots

    def _parent_indices(self, parent: int, indices: Indices) -> Indices:
        first, stop = self._root_edges[parent : parent + 2]
        joint = self._joint_indices(indices)
        inner: Indices = joint[(first <= joint) & (joint < stop)] - first
        return inner

    @property
    def _random_depth(self) -> int:
        return max(root._random_depth for root in self._roots)

    @property
    def _collates_like_torch(self) -> bool:
        # Only parts that read as one are known to have the same columns.
        return self._read_joint is not None and self._roots[0]._collates_like_torch

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        parts = [
            (rows, self._parts[number]._samples(inner, _key_of(number, rng_key)))
            for number, rows, inner in self._by_part(indices)
        ]
        return scattered(parts, len(indices))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        if self._read_joint is not None:
            # After a failure the parts read for themselves, and so name the file and record.
            with contextlib.suppress(Exception):
                return self._read_joint([self._joint_indices(indices)])[0]
        parts = [
            (rows, self._parts[number]._batch(inner, _key_of(number, rng_key)))
            for number, rows, inner in self._by_part(indices)
        ]
        try:
            return merged(parts, len(indices))
        except UnlikeError:
            return collate(self._samples(indices, rng_key))

    def _batches(self, batches: Sequence[Indices], rng_key: RngKey) -> list[Any]:
        if self._read_joint is not None:
            with contextlib.suppress(Exception):  # Some rows may have yet to be fetched.
                return self._read_joint(map_batches(self._joint_indices, batches))
        return super()._batches(batches, rng_key)

    @property
    def _reads_many(self) -> bool:
        return self._read_joint is not None and self._roots[0]._reads_many

    @functools.cached_property
    def _read_joint(self) -> ReadBatches | None:
        """One read for a batch. Merging those of the parts costs as much again for many columns."""
        if self._is_random or self._runs_python:
            return None
        first, *others = self._roots
        if others:
            return first._joint_reader(others)
        return functools.partial(first._batches, rng_key=NO_EPOCH)

    def _by_part(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Each part that has some of the samples, their rows, and its own indices of them."""
        numbers = run_at(self._edges, indices)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            rows = np.flatnonzero(numbers == number)
            yield number, rows, indices[rows] - self._edges[number]

    def _joint_indices(self, indices: Indices) -> Indices:
        if len(self._roots) == len(self._parts) and not any(self._index_maps):
            return indices
        joint = np.empty_like(indices)
        for number, rows, inner in self._by_part(indices):
            for index_map in self._index_maps[number]:
                inner = index_map(inner)
            joint[rows] = inner + self._firsts[number]
        return joint

    def _identity(self) -> dict[str, Any]:
        return {"kind": "concat", "sources": [part._identity() for part in self._parts]}

    def _content_digest(self) -> str | None:
        return fingerprint([(len(part), part._content_digest()) for part in self._parts])

    def _fingerprint(self) -> str:
        return fingerprint("concat", [part._fingerprint() for part in self._parts])

    def _shard_counts(self) -> Indices:
        return np.concatenate([part._shard_counts() for part in self._parts])

    def _layout(self) -> BlockLayout | None:
        shared = len(self._roots) < len(self._parts)
        datasets = self._roots if shared else self._parts
        layout = concatenate([each._layout() for each in datasets], list(map(len, datasets)))
        if layout is None or not shared:
            return layout
        return layout.select(self._joint_indices(np.arange(len(self))))


def _root_of(dataset: BaseDataset) -> tuple[BaseDataset, list[IndexMap]]:
    index_maps = []
    while isinstance(dataset, Selected):
        index_maps.append(dataset._index_map)
        dataset = dataset._source
    return dataset, index_maps


def _key_of(part: int, rng_key: RngKey) -> RngKey:
    """Each part counts its samples from 0, so under one key they would draw the same numbers."""
    return rng_key.derive(part) if part else rng_key
