"""What can be learnt of a loader's sampler and batch sampler from outside."""

import copy
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from xla_data import _randomness
from xla_data._sources.jsonable import to_json
from xla_data._sources.protocol import ValidIndices, known_length
from xla_data._sources.state import is_stateful

# Of torch, torchdata and Accelerate. By name, since a subclass may look at the samples.
_IGNORING_SAMPLES = frozenset(
    [
        "BatchSampler",
        "BatchSamplerShard",
        "DistributedSampler",
        "RandomSampler",
        "SeedableRandomSampler",
        "SequentialSampler",
        "StatefulDistributedSampler",
    ]
)


class Samplers:
    def __init__(self, sampler: Any, batch_sampler: Any, generator: torch.Generator | None) -> None:
        self.batched = batch_sampler is not None
        self.outer = batch_sampler if self.batched else sampler
        self.inner: Any = getattr(batch_sampler, "sampler", None) if self.batched else sampler
        self.generator = generator
        self.all = [self.outer]
        """The outermost sampler and those that it wraps, to any depth."""
        for wrapper in self.all:
            for name in ("sampler", "batch_sampler"):
                wrapped = getattr(wrapper, name, None)
                if wrapped is not None and not any(wrapped is known for known in self.all):
                    self.all.append(wrapped)
        self.stateful: Any = next(filter(is_stateful, self.all), None)

    @property
    def seeds_itself(self) -> bool:
        """Whether the order is that of torch's `shuffle=True`, which one drawn number decides."""
        plain = not self.batched or type(self.outer) is BatchSampler
        return plain and type(self.inner) is RandomSampler and self.inner.generator is None

    @property
    def ignores_samples(self) -> bool:
        """Whether only the dataset's length decides the indices, and no weight or size of a row."""
        return all(type(sampler).__name__ in _IGNORING_SAMPLES for sampler in self.all)

    @property
    def epoch(self) -> int | None:
        """The sampler's own epoch, if it has one that can be set again."""
        settable = any(hasattr(sampler, "set_epoch") for sampler in self.all)
        return self.attribute("epoch") if settable else None

    @property
    def rank(self) -> int | None:
        return self.attribute("rank", "process_index")

    @property
    def world_size(self) -> int | None:
        return self.attribute("num_replicas", "num_processes")

    def settings(self) -> dict[str, Any]:
        """Of the sampler and batch sampler alone, not of any that those wrap."""
        top = self.all[: 2 if self.batched and self.inner is not None else 1]
        names = ["generator", *(f"sampler{number}" for number in range(len(top)))]
        rngs = self.own_rngs()
        return {
            "type": type(top[-1]).__name__,
            "num_replicas": _attribute(top, "num_replicas", "num_processes"),
            "generators": [name for name in names if name in rngs],
        }

    def period(self) -> int | None:
        """The length of the sampler that an endless one repeats, as YOLO's and timm's do."""
        return next(filter(None, map(known_length, self.all)), None)

    def open(self, from_shuffle: bool) -> Iterator[Any]:
        """`from_shuffle` says that the loader was given `shuffle=True`."""
        inner = self.inner
        plain = from_shuffle and self.batched and self.seeds_itself
        if plain and not inner.replacement and len(inner) == len(inner.data_source):
            return _shuffled_batches(self.outer)
        return iter(self.outer)

    def seeded_with(self, seed: int) -> Any:
        inner = copy.copy(self.inner)
        inner.generator = torch.Generator().manual_seed(seed)
        if not self.batched:
            return inner
        return BatchSampler(inner, self.outer.batch_size, self.outer.drop_last)

    def own_rngs(self) -> dict[str, _randomness.GlobalRng]:
        """The loader's `generator`, and those that the samplers hold, by their names in a state."""
        found: dict[str, Any] = {} if self.generator is None else {"generator": self.generator}
        kinds = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
        for number, sampler in enumerate(self.all):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if isinstance(value, kinds) and not isinstance(value, random.SystemRandom):
                    usual = name == "generator" and isinstance(value, torch.Generator)
                    if value is not self.generator:
                        found[f"sampler{number}" if usual else f"sampler{number}.{name}"] = value
        return {name: _randomness.rng_of(generator) for name, generator in found.items()}

    def initial_seeds(self) -> int:
        """A checksum that is equal on ranks which were seeded alike, until they begin to draw."""
        own = _randomness.save(self.own_rngs())
        return zlib.crc32(repr(own or torch.initial_seed()).encode())

    def attribute(self, *names: str) -> int | None:
        return _attribute(self.all, *names)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.all:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def state(self) -> Any:
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())

    def load_state(self, state: Any, *, at_end: bool) -> None:
        """Loads a state so that no part of it is left over to shorten a later epoch.

        Many samplers apply a loaded offset when they are next iterated, and stay at their end
        until then. One draw uses the offset up, as the interrupted pass had.
        """
        self.stateful.load_state_dict(copy.deepcopy(state))
        deferred = to_json(self.state()) != to_json(state)
        if at_end or deferred:
            with _randomness.borrowed():
                has_more = any(True for _ in self.outer)
            if has_more and at_end:  # It had moved on to the next epoch by itself.
                self.stateful.load_state_dict(copy.deepcopy(state))


def _attribute(samplers: list[Any], *names: str) -> int | None:
    values = (getattr(sampler, name, None) for name in names for sampler in samplers)
    return next((int(value) for value in values if isinstance(value, int | np.integer)), None)


def _shuffled_batches(sampler: BatchSampler) -> Iterator[np.ndarray]:
    """What a `BatchSampler` gives under `shuffle=True`, without a Python object for each index."""
    generator = torch.Generator().manual_seed(_randomness.draw_seed())
    length, size = len(sampler.sampler), sampler.batch_size  # type: ignore[arg-type]
    order = torch.randperm(length, generator=generator, device="cpu").numpy().view(ValidIndices)
    for first in range(0, len(sampler) * size, size):
        yield order[first : first + size]
