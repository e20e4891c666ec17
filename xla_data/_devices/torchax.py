"""The backend for torchax, whose tensors are views of JAX arrays."""

from typing import Any

import jax
import torch
from torchax.interop import torch_view

from xla_data._devices.jax import JaxBackend
from xla_data._order.share import Share


class TorchaxBackend(JaxBackend):
    """`Tensor.to("jax")` will not do: it works only on a thread that has enabled torchax."""

    def __init__(self, sharding: Any, share: Share | None, batch_dim: int) -> None:
        super().__init__(jax.local_devices()[0] if sharding is None else sharding, share, batch_dim)
        self.device = torch.device("jax", 0)

    def _wrap(self, arrays: list[jax.Array]) -> Any:
        return torch_view(arrays)
