"""What can be learnt of a loader's sampler and batch sampler from outside."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from xla_data import _randomness
from xla_data._loader.readers.base import Planned
from xla_data._loader.state import is_stateful


class Samplers:
    def __init__(self, sampler: Any, batch_sampler: Any, generator: torch.Generator | None) -> None:
        self.batched = batch_sampler is not None
        self.outer = batch_sampler if self.batched else sampler
        self.inner: Any = getattr(batch_sampler, "sampler", None) if self.batched else sampler
        self.generator = generator
        self.all = (
            [self.outer, self.inner] if self.batched and self.inner is not None else [self.outer]
        )
        self.stateful: Any = next(filter(is_stateful, self.all), None)

    @property
    def seeds_itself(self) -> bool:
        """Whether the order is that of torch's `shuffle=True`, which one drawn number decides."""
        plain = not self.batched or type(self.outer) is BatchSampler
        return plain and type(self.inner) is RandomSampler and self.inner.generator is None

    @property
    def epoch(self) -> int | None:
        """The sampler's own epoch, if it has one that can be set again."""
        settable = any(hasattr(sampler, "set_epoch") for sampler in self.all)
        return self.attribute("epoch") if settable else None

    def open(self, from_shuffle: bool) -> Iterator[Any]:
        """`from_shuffle` says that torch made both samplers, for `shuffle=True`."""
        if from_shuffle and self.batched and self.seeds_itself:
            return _shuffled_batches(self.outer)
        return iter(self.outer)

    def seeded_with(self, seed: int) -> Any:
        inner = copy.copy(self.inner)
        inner.generator = torch.Generator().manual_seed(seed)
        if not self.batched:
            return inner
        return BatchSampler(inner, self.outer.batch_size, self.outer.drop_last)

    def own_rngs(self) -> dict[str, _randomness.GlobalRng]:
        found = {"generator": self.generator}
        for number, sampler in enumerate(self.all):
            generator = getattr(sampler, "generator", None)
            if isinstance(generator, torch.Generator) and generator is not self.generator:
                found[f"sampler{number}"] = generator
        return {name: _randomness.torch_rng(one) for name, one in found.items() if one is not None}

    def attribute(self, name: str) -> int | None:
        values = (getattr(sampler, name, None) for sampler in self.all)
        return next((int(value) for value in values if isinstance(value, int | np.integer)), None)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.all:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)


def _shuffled_batches(sampler: BatchSampler) -> Iterator[np.ndarray]:
    """What a `BatchSampler` gives under `shuffle=True`, without a Python object for each index."""
    generator = torch.Generator().manual_seed(_randomness.draw_seed())
    length, size = len(sampler.sampler), sampler.batch_size  # type: ignore[arg-type]
    order = torch.randperm(length, generator=generator, device="cpu").numpy().view(Planned)
    for first in range(0, len(sampler) * size, size):
        yield order[first : first + size]
