"""The key of a read's random numbers, and how it gets through wrappers that are not ours."""

from collections import Counter
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch

from xla_data._order.permutation import derive_seed
from xla_data._randomness import draw_seed


@dataclass(frozen=True)
class RngKey:
    """With a sample's index, the key of the random numbers that transform it."""

    seed: int = 0
    epoch: int = 0
    assigned: bool = True
    """Whether a loader or `set_epoch` chose it. Only then is it passed on to a user's dataset."""

    def derive(self, *parts: int) -> "RngKey":
        """A key of the same epoch, with unrelated numbers."""
        return replace(self, seed=derive_seed(self.seed, *parts))


NO_EPOCH = RngKey(assigned=False)
"""For reads outside training, such as filling a cache or measuring lengths."""

_scope: ContextVar["rng_scope | None"] = ContextVar("rng_scope", default=None)


class rng_scope:
    """Gives `key` to our datasets and streams, wherever this thread reads them in the block."""

    __slots__ = ("_reads", "_token", "key")

    def __init__(self, key: RngKey) -> None:
        self.key = key
        self._reads: Counter[Hashable] | None = None

    def __enter__(self) -> None:
        self._token = _scope.set(self if self.key.assigned else None)

    def __exit__(self, *error: object) -> None:
        _scope.reset(self._token)


def current_rng_key(read: Hashable = None) -> RngKey | None:
    """The key of the innermost scope.

    A `read` that was already made in that scope gets another key, so that a wrapper which takes
    two views of one sample gets two augmentations.
    """
    scope = _scope.get()
    if scope is None:
        return None
    if read is None:
        return scope.key
    if scope._reads is None:
        scope._reads = Counter()
    earlier = scope._reads[read]
    scope._reads[read] += 1
    return scope.key.derive(earlier) if earlier else scope.key


def fresh_rng_key() -> RngKey:
    """New at every call. It follows `torch.manual_seed`, as torchvision's transforms do."""
    return RngKey(draw_seed(), assigned=False)


class SharedEpoch:
    """The epoch of `set_epoch`, in shared memory so that torch's persistent workers see it."""

    def __init__(self) -> None:
        self._cell = torch.zeros((), dtype=torch.int64, device="cpu")

    def set(self, epoch: int) -> None:
        # Shared here, since a copy or a pickle of the cell is private again.
        self._cell.share_memory_().fill_(epoch)

    @property
    def key(self) -> RngKey:
        return RngKey(epoch=int(self._cell))
