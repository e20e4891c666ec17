"""What can be told about a batch by looking at it, without touching the device."""

from collections.abc import Iterator, Mapping
from typing import Any

from xla_data._devices.backend import Device
from xla_data._devices.trees import Flat, field_name

Signature = dict[str, str]
"""The dtype and shape of each array in a batch, by field name."""


def signature(batch: Any) -> Signature:
    flat = Flat(batch)
    return {
        field_name(path): f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        for path, tensor in [*zip(flat.paths, flat.tensors, strict=True), *flat.jax_arrays.items()]
    }


def rows(batch: Any) -> int:
    """The leading size of the first field that has one."""
    return next(_leading_sizes(batch), len(batch) if isinstance(batch, list) else 1)


def _leading_sizes(value: Any) -> Iterator[int]:
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _leading_sizes(item)
    elif isinstance(value, list | tuple):
        if value and isinstance(value[0], bytes | str) and isinstance(value[-1], bytes | str):
            yield len(value)
        for item in value:
            yield from _leading_sizes(item)
    elif getattr(value, "ndim", 0):
        yield len(value)
    elif not isinstance(value, int | float):
        yield from (len(tensor) for tensor in Flat(value).tensors if tensor.ndim)


def nbytes(batch: Any) -> int:
    return Flat(batch).nbytes


def device_of(batch: Any) -> Device:
    """The device, other than torch's CPU, or the JAX sharding that holds a field of the batch."""
    flat = Flat(batch)
    devices = [tensor.device for tensor in flat.tensors if not tensor.is_cpu]
    return next(iter(devices + [array.sharding for array in flat.jax_arrays.values()]), None)


def shallow_copy(batch: Any) -> Any:
    """New containers around the same tensors, since steps pop and replace a batch's fields."""
    if type(batch) is dict:
        return {key: shallow_copy(item) for key, item in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(shallow_copy(item) for item in batch)
    if isinstance(batch, Mapping) and hasattr(batch, "copy"):
        return batch.copy()
    return batch
