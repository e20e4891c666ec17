"""Pads the short batches of a loader that we did not build, so that they cost no compile."""

from typing import Any

import torch

from xla_data._devices.trees import Flat
from xla_data._errors import UsageError


class Padder:
    """Repeats a batch's last row up to `size`, or up to the largest batch so far."""

    def __init__(self, size: int, batch_dim: int) -> None:
        self._size = size
        self._dim = batch_dim

    def __call__(self, batch: Any) -> tuple[Any, torch.Tensor]:
        """The batch at full size, and the mask of its real rows."""
        dim = self._dim
        rows = next((t.shape[dim] for t in Flat(batch).tensors if t.ndim > dim), 0)
        if rows == 0:
            raise UsageError(
                f"pad_last found no tensor with rows along axis {dim} in a batch of type "
                f"{type(batch).__name__}. Check batchdim, or leave pad_last out."
            )
        size = self._size = max(self._size, rows)
        mask = torch.arange(size) < rows
        if rows == size:
            return batch, mask
        picks = torch.arange(size).clamp(max=rows - 1)

        def pad_column(column: list[Any]) -> list[Any]:
            return column + column[-1:] * (size - rows) if len(column) == rows else column

        def pad(tensor: torch.Tensor) -> torch.Tensor:
            has_rows = tensor.ndim > dim and tensor.shape[dim] == rows
            return tensor[(slice(None),) * dim + (picks,)] if has_rows else tensor

        flat = Flat(batch, pad_column)
        return flat.rebuild([pad(tensor) for tensor in flat.tensors]), mask
