"""The backends for devices that torch drives itself: the CPU, CUDA, TorchTPU and any other."""

from typing import Any

import torch

from xla_data._devices.shapes import ShapeMonitor
from xla_data._devices.single_threaded_copy import SingleThreadedCopy
from xla_data._devices.trees import Flat, flatten

_NEVER_COMPILE = ("cpu", "cuda", "mps", "xpu")


class PlainBackend:
    """Uploads with `Tensor.to`. With `device=None` batches pass through untouched."""

    def __init__(self, device: torch.device | None, *, copy: bool = True) -> None:
        self.device = device
        self._copy = copy
        # A device that we do not know may well compile for each shape, as XLA does.
        self.shapes = ShapeMonitor(device is not None and device.type not in _NEVER_COMPILE)

    def upload(self, batch: Any) -> Any:
        if self.device is None and not isinstance(batch, Flat):
            return batch
        flat = flatten(batch)
        with SingleThreadedCopy(flat.nbytes):
            moved = [t.to(self.device, copy=self._copy) for t in flat.tensors]
        return flat.rebuild(moved)

    def record_use(self, batch: Any) -> None:
        pass

    def end_step(self) -> None:
        pass

    def wait(self) -> None:
        if self.device is not None and self.device.type == "mps":
            torch.mps.synchronize()


class AcceleratorBackend(PlainBackend):
    """Copies from pinned memory on a stream of its own, beside the training step's kernels.

    It needs only `torch.accelerator`, and so serves CUDA, TorchTPU, XPU and their like.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.Stream(device)
        # TorchTPU has no `record_stream`, nor the need: its steps hold on to their inputs.
        self._reuses_memory = device.type != "tpu"

    def upload(self, batch: Any) -> Any:
        flat = flatten(batch)
        # A new thread's current device is 0, where pinning would create a second CUDA context.
        torch.accelerator.set_device_index(self._stream.device_index)
        # A blocking copy would wait for the steps that are queued.
        with self._stream, SingleThreadedCopy(flat.nbytes):
            moved = [_pinned(t).to(self.device, non_blocking=True) for t in flat.tensors]
        # Only the uploading thread waits, and the batch is then ready for every stream.
        self._stream.synchronize()
        return flat.rebuild(moved)

    def record_use(self, batch: Any) -> None:
        # Otherwise the allocator could reuse a freed batch's memory for the next upload while
        # the step's kernels still read it.
        if self._reuses_memory:
            stream = torch.accelerator.current_stream(self.device)
            for tensor in flatten(batch).tensors:
                if not tensor.is_cpu and tensor.layout == torch.strided:
                    tensor.record_stream(stream)

    def wait(self) -> None:
        torch.accelerator.synchronize(self.device)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor
