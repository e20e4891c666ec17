"""Finds the device that a step uses, and its recorder, without loading a runtime needlessly."""

import sys
from collections.abc import Callable
from importlib import import_module

import torch

from xla_data._devices.activity.plain import BlockingActivity, StreamActivity
from xla_data._devices.activity.protocol import Activity
from xla_data._devices.backend import Device, is_jax
from xla_data._running import jax_is_running


def open_activity(device: Device, *, eager: bool = False) -> Activity:
    """`eager` makes an XLA device execute operator by operator until the activity is closed."""
    if is_jax(device) or device.type == "jax":
        from xla_data._devices.activity.jax import JaxActivity

        return JaxActivity()
    if device.type == "xla":
        from xla_data._devices.activity.xla import XlaActivity

        return XlaActivity(device, eager=eager)
    if device.type in ("cpu", "meta"):
        return BlockingActivity(device)
    return StreamActivity(device)


def compiled_so_far() -> tuple[int, float]:
    """How many graphs XLA has compiled in this process, and in how many seconds."""
    totals = [
        import_module(f"xla_data._devices.activity.{recorder}").compiled_so_far()
        for runtime, recorder in (("torch_xla", "xla"), ("jax", "jax"))
        if sys.modules.get(runtime) is not None
    ]
    return sum(count for count, _ in totals), sum(seconds for _, seconds in totals)


def device_used_by(call: Callable[[], object]) -> Device:
    """Runs `call` and tells where it made tensors: for steps that upload their own batch."""
    before, old_arrays = _tensors_made(), _jax_arrays()
    result = call()  # It keeps its arrays alive until they are counted.
    after, new_arrays = _tensors_made(), _jax_arrays().keys() - old_arrays.keys()
    del result
    if new_arrays:
        return sys.modules["jax"].local_devices()[0]
    if after["xla"] > before["xla"]:
        return sys.modules["torch_xla"].device()
    if after["cuda"] > before["cuda"]:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _jax_arrays() -> dict[int, object]:
    return (
        {id(array): array for array in sys.modules["jax"].live_arrays()} if jax_is_running() else {}
    )


def _tensors_made() -> dict[str, int]:
    made = {"xla": 0, "cuda": 0}
    if sys.modules.get("torch_xla") is not None:
        from torch_xla.debug import metrics

        made["xla"] = metrics.counter_value("CreateXlaTensor") or 0
    if torch.cuda.is_initialized():
        made["cuda"] = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    return made
