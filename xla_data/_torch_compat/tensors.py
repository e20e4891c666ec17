"""The short cut for torch's `TensorDataset`."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from xla_data._ops.foreign import reads_as


class TensorGather:
    """Gives the batches of `default_collate` over a `TensorDataset`, by one gather a tensor."""

    def __init__(self, dataset: Any) -> None:
        self._subsets = []
        while isinstance(dataset, Subset):
            self._subsets.append(np.asarray(dataset.indices))
            dataset = dataset.dataset
        self._columns = [_Column(tensor) for tensor in dataset.tensors]

    @staticmethod
    def suits(dataset: Any) -> bool:
        """Whether this is a `TensorDataset`, or a `Subset` of one, with no reading of its own."""
        while reads_as(dataset, Subset):
            dataset = dataset.dataset
        return reads_as(dataset, TensorDataset) and all(
            type(tensor) is torch.Tensor
            and tensor.is_cpu
            and tensor.layout == torch.strided
            and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
            for tensor in dataset.tensors
        )

    def __call__(self, keys: Any) -> list[torch.Tensor] | None:
        """None for keys that are not row numbers."""
        rows = np.asarray(keys)
        for indices in self._subsets:
            if _are_row_numbers(rows):
                rows = indices[rows]
        if not (_are_row_numbers(rows) and self._columns):
            return None
        return [gather(rows) for gather in self._columns]


def _are_row_numbers(keys: np.ndarray) -> bool:
    return keys.ndim == 1 and keys.dtype.kind == "i" and keys.size > 0


class _Column:
    """NumPy gathers on the calling thread, where torch would wake a team of them for each batch."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        try:
            # `take` would copy the whole of an array that has gaps.
            self._array = tensor.numpy() if tensor.is_contiguous() else None
        except (TypeError, RuntimeError):
            self._array = None

    def __call__(self, rows: np.ndarray) -> torch.Tensor:
        if self._array is None:
            return self._tensor[torch.from_numpy(rows.astype(np.int64))].contiguous()
        return torch.from_numpy(self._array.take(rows, axis=0))
