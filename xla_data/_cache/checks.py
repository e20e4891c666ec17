"""Checks that read a few samples: is the source random, and does it still give what is stored?

They put every generator back, since a seeded script must train the same without them.
"""

import contextlib
import pickle
import random
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from xla_data import _randomness
from xla_data._cache.codec.decode import decode, inflate
from xla_data._cache.codec.encode import encode
from xla_data._cache.source import Source
from xla_data._cache.store import Mask, Store
from xla_data._fingerprint.keys import Survey
from xla_data._order.order import Indices

_SPOT_CHECKED = 5
_PROBED = 4
_PROBED_IF_SUSPECT = 256
"""Enough to meet an augmentation that applies to one sample in fifty."""
_PROBE_SECONDS = 5.0


def is_random(source: Source, found: Survey) -> bool:
    """Reads some samples twice.

    A coin often lands the same way twice, but it still moves its generator on. A source that seeds
    the generator from the index leaves it in the same state each time.
    """
    length, deadline = len(source.dataset), time.monotonic() + _PROBE_SECONDS
    count = _PROBED_IF_SUSPECT if found.may_draw and length else min(_PROBED, length)
    with _generators_restored(found) as generators:
        for number, index in enumerate(spread(length, count).tolist()):
            first, second = ((source.payload(index), _randomness.save(generators)) for _ in "12")
            if first[1] != second[1] or not _same(first[0], second[0]):
                return True
            if number >= _PROBED and time.monotonic() > deadline:
                break
    return False


def first_change(
    source: Source, found: Survey, store: Store, chunks: Iterable[Indices], threads: int | None
) -> int | None:
    """The first of these indices whose stored sample is not what the source gives now.

    How torch rounds a sum depends on its number of threads. A sample was stored by a worker, which
    has one, or by a process like the cache's first, which had `threads`.
    """
    counts = list(dict.fromkeys([torch.get_num_threads(), 1, threads or 1]))

    def matches(index: int, payload: bytes) -> bool:
        for count in list(counts):
            with _torch_threads(count):
                if _same(source.payload(index), payload):
                    counts.sort(key=lambda other: other != count)
                    return True
        return False

    with _generators_restored(found):
        for indices in chunks:
            for index, stored in zip(indices.tolist(), store.peek(indices), strict=True):
                if isinstance(stored, bytes) and not matches(index, inflate(stored)):
                    return int(index)
    return None


def sample_bytes(source: Source) -> int:
    with _randomness.borrowed():
        return len(source.payload(0)) if len(source.dataset) else 0


def spot_check_indices(stored: Mask) -> Indices:
    """Stored indices, spread from the first to the last."""
    if not stored.any():
        return np.zeros(0, np.int64)
    last = len(stored) - 1 - int(stored[::-1].argmax())
    starts = np.linspace(0, last, _SPOT_CHECKED).astype(np.int64).tolist()
    return np.unique([start + int(stored[start:].argmax()) for start in starts])


def spread(length: int, count: int) -> Indices:
    """`count` indices, of which any first few cover the range evenly, with no fixed stride."""
    golden_ratio = (5**0.5 - 1) / 2
    return (np.arange(count) * golden_ratio % 1 * length).astype(np.int64)


def _same(one: bytes, other: bytes) -> bool:
    """A dict that was filled from a set or a protobuf map has another order in each process."""
    if one == other:
        return True
    return encode(0, decode(one), sort_keys=True) == encode(0, decode(other), sort_keys=True)


@contextlib.contextmanager
def _generators_restored(found: Survey) -> Iterator[dict[str, _randomness.GlobalRng]]:
    stateful = (each for each in found.generators if not isinstance(each, random.SystemRandom))
    own = {str(number): _as_rng(each) for number, each in enumerate(stateful)}
    generators = {**_randomness.GLOBAL_RNGS, **own}
    states = _randomness.save(generators)
    try:
        yield generators
    finally:
        _randomness.restore(_randomness.used_since(states, generators), generators)


def _as_rng(generator: Any) -> _randomness.GlobalRng:
    if isinstance(generator, torch.Generator):
        return _randomness.torch_rng(generator)
    if isinstance(generator, random.Random):
        return _randomness.GlobalRng(generator.getstate, generator.setstate)
    # NumPy's states hold arrays, which do not compare with ==.
    owner = getattr(generator, "bit_generator", generator)
    return _randomness.GlobalRng(
        lambda: pickle.dumps(owner.__getstate__()),
        lambda state: owner.__setstate__(pickle.loads(state)),
    )


@contextlib.contextmanager
def _torch_threads(number: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if number != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(number)
        yield
