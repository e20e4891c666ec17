"""Keeps a wrapped loader's `state_dict()` at the batches handed over, not those prefetched."""

import copy
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class DeliveredState:
    """The state of a loader after the longest run of batches that were all handed over.

    Scripts written for torch_xla's loader checkpoint the loader that they wrapped, so during a
    pass this object stands in for that instance's `state_dict` method. It steps aside when the
    pass is complete, or when the loader is found to have moved since the pass was abandoned.
    """

    def __init__(self, loader: Any) -> None:
        # Weak, since the loader will hold us and a cycle would keep its workers alive.
        self._loader = weakref.ref(loader)
        self._state = self.snapshot()
        self._next = 0
        self._early: dict[int, Any] = {}
        self._left_at: list[Any] = []
        self._retired = False
        vars(loader)["state_dict"] = self

    @staticmethod
    def applies_to(loader: Any) -> bool:
        ordinary = hasattr(loader, "__dict__") and hasattr(loader, "__weakref__")
        return ordinary and hasattr(type(loader), "state_dict")

    def __call__(self) -> Any:
        if self._left_at and not _same(self._left_at[0], self.snapshot()):
            self.retire()
        if self._retired:
            return self._read()
        if isinstance(self._state, Exception):
            raise self._state
        return copy.deepcopy(self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        loader: Any = self._loader()
        return functools.partial, (type(loader).state_dict, loader)

    def snapshot(self) -> Any:
        """The loader's own state now. A failure matters only to one who asks for this state."""
        try:
            return copy.deepcopy(self._read())
        except Exception as error:
            return error.with_traceback(None)

    def hand_over(self, number: int, state: Any) -> None:
        """Batch `number`, after which the loader was in `state`, has reached the training loop."""
        self._early[number] = state
        while self._next in self._early:
            self._state = self._early.pop(self._next)
            self._next += 1

    def pass_over(self, number: int) -> None:
        """Gives up on the batches before `number`, whose errors the training loop has caught."""
        self._next = number

    def leave(self) -> None:
        """The pass will read no more."""
        self._left_at = [self.snapshot()]

    def retire(self) -> None:
        self._retired = True
        attributes = getattr(self._loader(), "__dict__", {})
        if attributes.get("state_dict") is self:
            del attributes["state_dict"]

    def _read(self) -> Any:
        loader: Any = self._loader()
        return type(loader).state_dict(loader)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if hasattr(one, "__dict__"):
        return _same(vars(one), vars(other))
    return type(one).__eq__ is object.__eq__ or bool(one == other)
