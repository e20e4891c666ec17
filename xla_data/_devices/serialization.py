"""What a checkpoint needs from torch_xla and JAX. Call these only with their arrays in hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def materialize(tensors: Sequence[torch.Tensor]) -> None:
    """Computes all pending values in one program, where reading each would run one apiece."""
    import torch_xla

    # Not these tensors alone: an update in place gives up its old buffer when it is computed, and
    # any value that was left pending, such as the step's loss, may still need that buffer.
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        torch_xla._XLAC._xla_sync_live_tensors(str(device), devices=[], wait=True)


def jax_values(array: Any) -> np.ndarray[Any, Any]:
    """The whole of a JAX array. All hosts that hold a part of it must call this together."""
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(array if array.is_fully_addressable else process_allgather(array, tiled=True))


def spans_hosts() -> bool:
    """Whether a tensor may be sharded over hosts, all of which must then join in reading it."""
    import torch_xla.runtime as xr

    return bool(xr.is_spmd() and xr.process_count() > 1)
