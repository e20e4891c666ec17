"""`layout="transformers"`: the arguments of a causal model's `forward`.

A model keeps packed documents apart when it gets `position_ids`, no `attention_mask` and
`use_cache=False`. It then builds its own mask on the device, sliding windows included.
"""

import functools
import importlib
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch

Layout = Literal["transformers"]

LABELS, MASK, USE_CACHE = "labels", "attention_mask", "use_cache"
IGNORED = -100
"""The label that torch's `cross_entropy` leaves out of the loss."""


class NoCache(torch.Tensor):
    """A sample's `use_cache=False`. Collating plain ones would give a tensor that is no flag."""

    def __bool__(self) -> bool:
        return False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.stack:
            return False
        return super().__torch_function__(func, types, args, kwargs)


def no_cache() -> NoCache:
    return torch.tensor(False).as_subclass(NoCache)


def model_inputs(
    batch: dict[str, torch.Tensor], key: str, unpredictable: np.ndarray
) -> dict[str, torch.Tensor]:
    """Leaves out of the loss the `unpredictable` tokens, which follow none of their document."""
    np.putmask(batch[LABELS].numpy(), unpredictable, IGNORED)
    return {"input_ids": batch.pop(key), **batch}


def unbatched(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows, each in storage of its own, so that pickling one does not pickle them all."""
    tensors = {key: value for key, value in batch.items() if key != USE_CACHE}
    flag = {USE_CACHE: no_cache()} if USE_CACHE in batch else {}
    return [
        dict(zip(tensors, map(torch.clone, row), strict=True)) | flag
        for row in zip(*tensors.values(), strict=True)
    ]


@functools.cache
def count_xla_as_tracing() -> None:
    """Keeps Transformers from reading a batch back from an XLA device to choose its mask.

    That would stall every step and compile a graph for each answer. Transformers skips the
    question under the tracers that it knows, and torch_xla is not among them.
    """
    with suppress(ImportError, AttributeError):  # Older versions never ask.
        masking: Any = importlib.import_module("transformers.masking_utils")
        known = masking.is_tracing

        def is_tracing(tensor: Any = None) -> bool:
            return known(tensor) or getattr(tensor, "is_xla", False)

        masking.is_tracing = is_tracing
