"""Picks the backend for a device, and finds this process's place in the job.

Call these functions on the training loop's thread: under `torch_xla.launch` replicas may be
threads, and the threads that they start see rank 0 and the first device.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from xla_data._devices.device_mesh import data_share
from xla_data._devices.plain import AcceleratorBackend, PlainBackend
from xla_data._devices.protocol import Backend
from xla_data._errors import UsageError
from xla_data._order.share import Share
from xla_data._running import jax_is_running

Device = Any
"""None, a torch device or its name, a `DeviceMesh`, or JAX's `Device`, `Sharding` or a dict."""

_INSTALL = {
    "xla": "An XLA device needs torch_xla, which cannot be imported: {}. Install the version that "
    "matches torch, which xla-data's `tpu` and `xla` extras do.",
    "torchax": "device='jax' gives torchax tensors, but torchax cannot be imported: {}. Install "
    "it, or pass a jax.Device or a Sharding to get JAX arrays.",
}


def open_backend(
    device: Device,
    input_sharding: Any = None,
    *,
    share: Share | None = None,
    batch_dim: int = 0,
    copy: bool = True,
) -> Backend:
    """The backend for `device`, to be kept for the life of a loader.

    `share` says which rows of the global batch the batches hold, if the loader knows.
    `copy=False` promises that the source never reuses a batch's memory, which saves the CPU device
    a copy.
    """
    target, sharding = split_device(device, input_sharding)
    if is_jax(target):
        return _load("jax").JaxBackend(target, share, batch_dim)
    if target is None:
        return PlainBackend(None, copy=False)
    if target.type == "jax":
        return _load("torchax").TorchaxBackend(sharding, share, batch_dim)
    if target.type == "xla":
        return _load("xla").XlaBackend(target, sharding, batch_dim=batch_dim, share=share)
    try:
        # This fills in the index of the calling thread's current device, too.
        target = torch.empty(0, device=target).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"torch cannot use device {device!r}: {cause}. Choose another.") from error
    accelerator = torch.accelerator.current_accelerator()
    # Apple's GPU shares the host's memory, and has a single stream.
    if accelerator is not None and accelerator.type == target.type != "mps":
        return AcceleratorBackend(target)
    return PlainBackend(target, copy=copy)


def find_share(device: Device, input_sharding: Any, batch_dim: int = 0) -> Share | None:
    """The rows of a global batch that this process needs, where a mesh says so and not its rank."""
    target, sharding = split_device(device, input_sharding)
    if isinstance(sharding, DeviceMesh):
        return data_share(sharding)
    if is_jax(target) or (target is not None and target.type == "jax"):
        return _load("jax").host_share(target if is_jax(target) else sharding, batch_dim)
    if target is not None and target.type == "xla" and sys.modules.get("torch_xla") is not None:
        return _load("xla").host_share(sharding, batch_dim)
    return None


def spans_jax_hosts(device: Device, input_sharding: Any) -> bool:
    target = parse_device(device)
    on_jax = is_jax(target) or getattr(target, "type", None) == "jax"
    return on_jax and find_share(device, input_sharding) is not None


def find_rank(device: Device = None) -> tuple[int, int]:
    """(rank, world size) from the first of XLA, torch.distributed, JAX and torchrun with peers."""
    target = parse_device(device)
    on_xla = isinstance(target, torch.device) and target.type == "xla"
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if on_xla or sys.modules.get("torch_xla") is not None:
        # Under torchrun it is init_process_group that tells the runtime which chip to take.
        rank, world_size = _load("xla").replica(start_runtime=on_xla and not under_torchrun)
        if world_size > 1:
            return rank, world_size
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if sys.modules.get("jax") is not None:
        import jax

        if (jax_is_running() or jax.distributed.is_initialized()) and jax.process_count() > 1:
            return jax.process_index(), jax.process_count()
    if under_torchrun:
        # A loader is often built before the process group.
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def end_xla_step() -> None:
    """For a loader without a device, whose loop may be computing on XLA all the same."""
    torch_xla = sys.modules.get("torch_xla")
    if torch_xla is not None and torch_xla._XLAC._xla_runtime_is_initialized():
        torch_xla.sync()


def split_device(device: Device, input_sharding: Any) -> tuple[Any, Any]:
    """The parsed device, and the sharding or `DeviceMesh` that goes with it."""
    target = parse_device(device)
    if input_sharding is None:
        return target, device if isinstance(device, DeviceMesh) else None
    if not isinstance(input_sharding, DeviceMesh) and not (
        isinstance(target, torch.device) and target.type in ("xla", "jax")
    ):
        raise UsageError(
            f"input_sharding applies to XLA devices, but device is {device!r:.80}. Pass "
            "device='xla' or 'jax' with it. For JAX arrays, pass the sharding as the device."
        )
    return target, input_sharding


def replicas_are_threads() -> bool:
    """Whether this process runs several XLA replicas, as on TPU v2 and v3."""
    return sys.modules.get("torch_xla") is not None and bool(_load("xla").replicas_are_threads())


def parse_device(device: Device) -> Any:
    """A torch device, or None, or JAX's own objects as they are."""
    if device is None or is_jax(device):
        return device
    if isinstance(device, DeviceMesh):
        return torch.device(device.device_type)
    if isinstance(device, str) and device.partition(":")[0] == "jax":
        _load("torchax")  # It teaches torch the name.
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        remedy = (
            "TorchTPU adds it, on a machine that has a TPU. Install torch-tpu there, or pass "
            "'xla' for torch_xla."
            if str(device).partition(":")[0] == "tpu"
            else "Pass a torch.device, a name such as 'xla' or 'cuda:0', a DeviceMesh, a "
            "jax.Device or a Sharding such as NamedSharding(mesh, PartitionSpec('data'))."
        )
        raise UsageError(f"{device!r:.80} is not a device. {remedy}") from error


def is_jax(device: Device) -> bool:
    """Whether batches for `device` are JAX arrays."""
    if not jax_is_running():
        return False
    jax = sys.modules["jax"]
    return isinstance(device, jax.Device | jax.sharding.Sharding | Mapping)


def _load(runtime: str) -> ModuleType:
    try:
        return importlib.import_module(f"xla_data._devices.{runtime}")
    except ImportError as error:
        if runtime not in _INSTALL:
            raise
        raise UsageError(_INSTALL[runtime].format(error)) from error
