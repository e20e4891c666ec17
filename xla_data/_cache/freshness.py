"""Compares a few stored samples with what the source gives today, and spots random sources.

It puts the global generators back, since a seeded script must train the same without this check.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from xla_data import _randomness
from xla_data._cache.codec.decode import decode, inflate
from xla_data._cache.codec.encode import encode
from xla_data._cache.store import Store
from xla_data._order.order import Indices

RECOMPUTED = 8
"""The most samples that opening a cache asks of the source."""
_COMPARED = 5
"""The other three are for repeating one that differs."""

Compute = Callable[[int], bytes]


@dataclass(frozen=True)
class Finding:
    random: bool = False
    changed: int | None = None
    """An index whose stored sample is not what the source gives."""
    payloads: tuple[bytes, ...] = ()
    """Those that a probe computed."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(map(_comparable, self.payloads))).hexdigest()[:16]


def probe(compute: Compute, length: int) -> Finding:
    """Looks at a source of which nothing is stored yet."""
    threads = [torch.get_num_threads()] * (RECOMPUTED // 2)
    with _randomness.borrowed():
        found = [_repeat(compute, index, threads) for index in _spread(length, 2).tolist()]
    return Finding(any(varies for varies, _ in found), None, tuple(made[0] for _, made in found))


def compare(compute: Compute, store: Store, stored: Indices, threads: int | None) -> Finding:
    """Recomputes the samples at `stored`, then repeats one to tell change from chance or rounding.

    How torch rounds a sum depends on its number of threads. A sample was stored by a worker, which
    has one, or by a process like the cache's first, which had `threads`.
    """
    with _randomness.borrowed():
        for index, found in zip(stored.tolist(), store.peek(stored), strict=True):
            if isinstance(found, bytes) and not _same(compute(index), inflate(found)):
                varies, made = _repeat(compute, index, [1, 1, threads or 1])
                rounding = not varies and any(_same(one, inflate(found)) for one in made)
                return Finding(varies, None if rounding else index)
    return Finding()


def choose(held: np.ndarray[Any, Any]) -> Indices:
    """Stored indices to compare, spread from the first to the last."""
    chosen = {len(held) - 1 - int(held[::-1].argmax())} if held.any() else set()
    for start in _spread(len(held), _COMPARED)[:-1].tolist():
        chosen.add(start + int(held[start:].argmax()))
    return np.array(sorted(index for index in chosen if held[index]), np.int64)


def _spread(length: int, number: int) -> Indices:
    return np.linspace(0, length - 1, min(number, length)).astype(np.int64)


def _same(one: bytes, other: bytes) -> bool:
    return one == other or _comparable(one) == _comparable(other)


def _comparable(payload: bytes) -> bytes:
    """A dict that was filled from a set or a protobuf map has another order in each process."""
    return encode(0, decode(payload), sort_keys=True)


def _repeat(compute: Compute, index: int, threads: list[int]) -> tuple[bool, list[bytes]]:
    """Whether a sample is random, and its payload with each of these numbers of threads.

    A coin flip often lands the same way twice, but it still moves a global generator on. A source
    that seeds the generator from the index leaves it in the same state each time.
    """
    made, states = [], []
    for number in threads:
        with _torch_threads(number):
            made.append(compute(index))
        states.append(_randomness.save())
    moved = any(state != states[0] for state in states)
    return moved or len(set(zip(threads, made, strict=True))) > len(set(threads)), made


@contextlib.contextmanager
def _torch_threads(number: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if number != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(number)
        yield
