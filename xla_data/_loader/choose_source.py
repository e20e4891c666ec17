"""Picks the kind of source for a loader's dataset and arguments, as they stand now."""

from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, ConcatDataset, IterableDataset, Subset

from xla_data._errors import UsageError
from xla_data._ops.dataset import Dataset
from xla_data._ops.foreign import unwrapped
from xla_data._ops.streams.base import Stream
from xla_data._ops.streams.endless import EndlessStream
from xla_data._sources.batching import Batching
from xla_data._sources.chunked import ChunkedSource
from xla_data._sources.planned import PlannedSource
from xla_data._sources.protocol import Source
from xla_data._sources.streamed import StreamedSource
from xla_data._torch_compat.epoch_sampler import EpochSampler
from xla_data._torch_compat.iterated import IteratedSource
from xla_data._torch_compat.readers import reader_for
from xla_data._torch_compat.sampled import SampledSource
from xla_data._torch_compat.samplers import Samplers


def our_dataset(dataset: Any) -> Dataset | Stream | None:
    """The dataset as one of ours, if it is one or only rearranges such."""
    return dataset if isinstance(dataset, Dataset | Stream) else unwrapped(dataset)


def choose_source(loader: Any, batching: Batching) -> Source:
    given, own_sampler = loader._given, loader._epoch_sampler
    dataset = loader.dataset if loader._ours is None else loader._ours
    seeded = given["seed"] is not None or batching.sharded
    if isinstance(dataset, EndlessStream):
        return ChunkedSource(dataset, batching)
    if isinstance(dataset, Stream):
        return StreamedSource(dataset, batching)
    if isinstance(dataset, IterableDataset):
        copies = 1 if given["executor"] == "thread" else max(1, loader.num_workers)
        persistent = loader.persistent_workers and given["executor"] != "thread"
        return IteratedSource(
            dataset, batching, loader.generator, seeded=seeded, copies=copies, persistent=persistent
        )
    samplers = Samplers(loader.sampler, loader.batch_sampler, loader.generator)
    if any(sampler is own_sampler for sampler in samplers.all):
        make_reader = partial(reader_for, dataset, samplers.batched, batching.rank, seeded=True)
        seed, saved = loader._position.start.seed, loader._loaded and loader._loaded.own
        own_sampler._source = PlannedSource(dataset, make_reader, batching, seed, saved)
        if _only_batches(samplers, own_sampler, batching):
            return own_sampler._source
        if batching.pad_last:
            raise UsageError(
                "A sampler that wraps the loader's own would take the padding of pad_last for "
                "samples. Leave the loader's samplers as they are, or leave pad_last out."
            )
    return SampledSource(dataset, samplers, batching, seeded=seeded)


def source_inputs(loader: Any) -> list[Any]:
    """Compares equal for as long as nobody replaces or edits what `choose_source` looks at."""
    samplers = Samplers(loader.sampler, loader.batch_sampler, None).all
    sizes = [getattr(loader.batch_sampler, name, None) for name in ("batch_size", "drop_last")]
    objects = [loader.dataset, loader.generator, *samplers]
    return [*map(_Same, objects), *sizes, loader.num_workers]


def arrangement(dataset: Any) -> Any:
    """What a `Subset` or `ConcatDataset` takes of which datasets. Users may edit that."""
    if isinstance(dataset, Subset):
        indices = dataset.indices
        # Comparing a list with its copy is many times faster than converting it.
        taken = indices.copy() if type(indices) is list else hash(np.asarray(indices).tobytes())
        return arrangement(dataset.dataset), taken
    if isinstance(dataset, ConcatDataset):
        return list(map(arrangement, dataset.datasets))
    return _Same(dataset)


class _Same:
    """Compares by identity, since `==` on a list or an array would compare its items."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _only_batches(samplers: Samplers, own_sampler: EpochSampler, batching: Batching) -> bool:
    """Whether the samplers are as the loader made them, and so give just what the plan does."""
    outer = samplers.outer
    if not samplers.batched:
        return outer is own_sampler
    return (
        type(outer) is BatchSampler
        and outer.sampler is own_sampler
        and (outer.batch_size, outer.drop_last) == (batching.size, batching.drop_last)
    )
