"""A keyed shuffle that is evaluated at chosen positions, without building the whole of it.

A position is a cell of a near-square grid that covers `length`. Each round of a Feistel network
rotates every column, or every row, by a keyed hash of its number, which keeps cells distinct. The
few cells that land beyond `length` go round again. Saved loader states rely on these exact values.
"""

import hashlib
import math
import operator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from xla_data._native import _core
from xla_data._order.order import Indices

_ROUNDS = 6
_SORTED_UP_TO = 4096  # A network mixes a small grid unevenly, so there we sort hashes instead.
_GOLDEN = 0x9E3779B97F4A7C15
_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53


def derive_seed(*key: int) -> int:
    """A 63-bit number for a tuple of integers. Different tuples give unrelated numbers."""
    text = ",".join([str(operator.index(part)) for part in key])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def permute(positions: Indices, length: int, *key: int) -> Indices:
    """Where the shuffle of `range(length)` named by `key` sends each position, in their shape."""
    positions = np.asarray(positions, dtype=np.int64)
    length = operator.index(length)
    if positions.size == 0:
        return positions.copy()
    if length > _SORTED_UP_TO:
        cells = _core.permute(positions.ravel(), length, *_network(length, key))
        return cells.reshape(positions.shape)
    if positions.min() < 0 or positions.max() >= length:
        raise IndexError(f"positions must lie in range({length})")
    return _whole_shuffle(length, derive_seed(length, *key)).take(positions)


def spread_evenly(count: int) -> Indices:
    """A permutation of `range(count)` of which every run is spread evenly over that range."""
    # Multiples of the golden ratio, modulo one, do that for the unit interval.
    return np.argsort(np.argsort(np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN)))


def permute_each(values: Indices, lengths: Indices, keys: NDArray[np.uint64]) -> Indices:
    """As `permute`, where each value has a length and a random key of its own."""
    widths = np.sqrt(lengths).astype(np.int64)
    heights = (lengths + widths - 1) // widths
    moving, fixed = (part.view(np.uint64) for part in np.divmod(values, widths))
    size, other = heights.view(np.uint64), widths.view(np.uint64)
    for number in range(4):
        noise = (fixed + keys) * np.uint64(_MULTIPLIERS[number])
        noise ^= noise >> np.uint64(29)
        noise *= np.uint64(_GOLDEN)
        moving += (noise >> np.uint64(32)) * size >> np.uint64(32)
        # The difference wraps round to a huge number unless the sum has reached the size.
        moving, fixed, size, other = fixed, np.minimum(moving, moving - size), other, size
    cells = moving.view(np.int64) * widths + fixed.view(np.int64)
    if (outside := np.flatnonzero(cells >= lengths)).size:
        cells[outside] = permute_each(cells[outside], lengths[outside], keys[outside])
    return cells


@lru_cache(maxsize=32)
def _whole_shuffle(length: int, seed: int) -> Indices:
    return np.argsort(random_words(np.arange(length), seed), kind="stable")


@lru_cache(maxsize=32)
def _network(length: int, key: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The grid's width, and the seed of each round."""
    seed = derive_seed(length, *key)
    return math.isqrt(length - 1) + 1, tuple(derive_seed(seed, n) for n in range(_ROUNDS))


def random_words(values: Indices, seed: int) -> NDArray[np.uint64]:
    """The SplitMix64 sequence that starts at `seed`, at each of `values`."""
    bits = values.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(seed)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
