"""Every device of a job, under each runtime, with the few operations that the doctor needs."""

import os
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

Array = np.ndarray[Any, Any]


class Runtime(Protocol):
    """Building one joins the other hosts, which must then all make the same calls."""

    local_devices: list[str]
    device_count: int
    """Of the whole job."""
    placement: dict[str, Any]
    """The loader's arguments that split a batch's rows over all devices."""

    def replicate(self, values: Array) -> Any: ...

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Calls of the result start the work and do not wait for it."""

    def gather(self, rows: Any) -> Array:
        """All hosts' rows, once the device has them."""


class TorchRuntime:
    """One device in each process, as torchrun starts them."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._device = accelerator or torch.device("cpu")
        if "TORCHELASTIC_RUN_ID" in os.environ:
            dist.init_process_group({"tpu": "tpu_dist", "cpu": "gloo"}.get(self._device.type))
            # TorchTPU gives each process its chip.
            if accelerator is not None and accelerator.type != "tpu":
                torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        self.local_devices = [str(torch.empty(0, device=self._device).device).upper()]
        self.device_count = dist.get_world_size() if dist.is_initialized() else 1
        self.placement = {"device": self._device}

    def replicate(self, values: Array) -> Any:
        return torch.from_numpy(values).to(self._device)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def gather(self, rows: Any) -> Array:
        parts = [rows]
        if dist.is_initialized():
            parts = [torch.empty_like(rows) for _ in range(self.device_count)]
            dist.all_gather(parts, rows)
        return torch.cat(parts).cpu().numpy()


class XlaRuntime:
    """torch_xla under SPMD."""

    def __init__(self) -> None:
        import torch_xla
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr

        xr.use_spmd()
        self._xla = torch_xla
        self.local_devices = torch_xla._XLAC._xla_get_runtime_devices()
        self.device_count = xr.global_runtime_device_count()
        rows = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None))
        self.placement = {"device": "xla", "input_sharding": rows}

    def replicate(self, values: Array) -> Any:
        return torch.from_numpy(values).to(self._xla.device())

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def launch(*arguments: Any) -> Any:
            result = function(*arguments)
            self._xla.sync()
            return result

        return launch

    def gather(self, rows: Any) -> Array:
        return rows.cpu().numpy()


class JaxRuntime:
    """The hosts of a TPU slice find each other. Others need a coordinator's address."""

    def __init__(self) -> None:
        import jax
        from jax.experimental import multihost_utils
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        if "JAX_COORDINATOR_ADDRESS" in os.environ:
            names = {"num_processes": "JAX_NUM_PROCESSES", "process_id": "JAX_PROCESS_ID"}
            place: Any = {key: int(os.environ[n]) for key, n in names.items() if n in os.environ}
            jax.distributed.initialize(**place)
        self._jax, self._hosts = jax, multihost_utils
        self.local_devices = [f"{one.platform.upper()}:{one.id}" for one in jax.local_devices()]
        self.device_count = jax.device_count()
        mesh = Mesh(np.array(jax.devices()), ("data",))
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self.placement = {"device": NamedSharding(mesh, PartitionSpec("data"))}

    def replicate(self, values: Array) -> Any:
        return self._jax.make_array_from_process_local_data(self._everywhere, values)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._jax.jit(function)

    def gather(self, rows: Any) -> Array:
        return self._hosts.process_allgather(rows, tiled=True)


RUNTIMES: dict[str, type[Runtime]] = {"xla": XlaRuntime, "jax": JaxRuntime, "torch": TorchRuntime}
