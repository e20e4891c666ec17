"""Small real training steps, for data that comes without a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_HIDDEN = 128
_COLUMNS = 256
"""The network takes this many values of a sample. All are still read and uploaded."""


class Trainer:
    """A two-layer network and its optimizer, built to fit the first batch."""

    def __init__(self, device: torch.device, loss: "Loss") -> None:
        self._device, self._loss = device, loss
        self._fitted: tuple[nn.Module, torch.optim.Optimizer] | None = None

    def __call__(self, batch: Any) -> torch.Tensor:
        inputs, targets, outputs, criterion = self._loss(batch, self._device)
        if self._fitted is None:
            model = nn.Sequential(
                nn.Linear(inputs.shape[1], _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs)
            ).to(self._device)
            self._fitted = model, torch.optim.SGD(model.parameters(), lr=0.01)
        network, optimizer = self._fitted
        optimizer.zero_grad()
        loss = criterion(network(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()


_Problem = tuple[torch.Tensor, torch.Tensor, int, Callable[..., torch.Tensor]]
Loss = Callable[[Any, torch.device], _Problem]
"""Gives a batch's inputs, targets, number of outputs, and the function that compares them."""

CLASSES = 10


def classify(batch: Any, device: torch.device) -> _Problem:
    pixels = batch["image"].flatten(1).float() / 255 - 0.5
    return pixels, batch["label"], CLASSES, nn.functional.cross_entropy


def reconstruct(batch: Any, device: torch.device) -> _Problem:
    """An autoencoder's task on the numeric fields, which may differ from batch to batch."""
    fields = batch.values() if isinstance(batch, dict) else ()
    columns = [
        field.reshape(len(field), -1)[:, :_COLUMNS].float()
        for field in fields
        if isinstance(field, torch.Tensor) and field.numel()
    ]
    columns.append(torch.ones(len(columns[0]) if columns else 1, _COLUMNS, device=device))
    # Identifiers and timestamps are huge, and missing floats are often NaN.
    values = torch.cat(columns, dim=1)[:, :_COLUMNS].nan_to_num().asinh().clamp(-10, 10) / 10
    return values, values, values.shape[1], nn.functional.mse_loss
