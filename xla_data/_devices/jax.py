"""The backend for JAX's devices and shardings. Importing this module loads JAX."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding
from jaxlib import xla_client

from xla_data._devices.placement import (
    global_rows,
    per_tensor,
    rows_held,
    shardings_in,
    uneven_rows,
)
from xla_data._devices.shapes import ShapeMonitor
from xla_data._devices.trees import Flat, Path, field_name, flatten
from xla_data._errors import UsageError
from xla_data._native import _core
from xla_data._order.share import Share

Array = np.ndarray[Any, Any]


class JaxBackend:
    """`device` is a `jax.Device`, a `Sharding`, or a dict of them that is nested like the batch."""

    def __init__(self, device: Any, share: Share | None, batch_dim: int) -> None:
        self.device = self._given = device
        self.shapes = ShapeMonitor()
        self._batch_dim = batch_dim
        shardings = _shardings_in(device)
        self._first: Any = next(filter(None, shardings))
        needed = host_share(device, batch_dim)
        devices: set[Any] = self._first.device_set
        hosts = len({one.process_index for one in devices})
        self._share = Share() if needed is None else rows_held(share, needed, hosts)
        # Batches of many shapes must not grow this without end.
        self._layout = functools.lru_cache(4096)(functools.partial(_layout, self._share, batch_dim))

    def upload(self, batch: Any) -> Any:
        flat = flatten(batch)
        if flat.jax_arrays:
            flat = Flat(flat.rebuild(flat.tensors), fetch=True)
        given = per_tensor(self._given, flat, "device", mask=self._first)
        total = None if self._share.is_whole else global_rows(flat, self._share, self._batch_dim)
        arrays = []
        for path, tensor, entry in zip(flat.paths, flat.tensors, given, strict=True):
            values = _own_copy(_to_numpy(tensor, path), path)
            sharding = _replicated(self._first) if entry is None else entry
            layout = self._layout(sharding, path, values.shape, values.dtype, total)
            arrays.append(self._wrap(layout.put(values)))
        return flat.rebuild(arrays)

    def upload_many(self, flats: Sequence[Flat]) -> list[Any]:
        """Lets the prefetcher upload several batches in one turn at the GIL."""
        return list(map(self.upload, flats))

    def record_use(self, batch: Any) -> None:
        pass

    def end_step(self) -> None:
        pass

    def wait(self) -> None:
        jax.block_until_ready(jax.live_arrays())

    def _wrap(self, array: jax.Array) -> Any:
        return array


def host_share(given: Any, batch_dim: int) -> Share | None:
    """The rows that this host's devices hold, or None if the shardings span no other host."""
    shardings = _shardings_in(given) if given is not None else []
    if all(sharding is None or sharding.is_fully_addressable for sharding in shardings):
        return None
    return Share.union(_rows_of(sharding, batch_dim) for sharding in shardings)


@dataclass(frozen=True)
class _Layout:
    """How a host's values of one shape and dtype become a global array."""

    aval: Any
    sharding: Sharding
    devices: list[Any]
    indices: list[tuple[Any, ...]]
    """Each device's part of the host's values."""

    def put(self, values: Array) -> jax.Array:
        shards = [values[index] for index in self.indices]
        # The call beneath `jax.device_put`, which holds the GIL for five times as long.
        return xla_client.batched_device_put(self.aval, self.sharding, shards, self.devices)


def _layout(
    share: Share,
    dim: int,
    given: Any,
    path: Path,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    total: int | None,
) -> _Layout:
    """`total` is the size of the global batch, if the values are only `share` of it."""
    sharding = _as_sharding(given)
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
        sharding = sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[: len(shape)]))
    if total is not None:
        shape = (*shape[:dim], total, *shape[dim + 1 :])
    if len(shape) > dim and shape[dim] % (count := _row_parts(sharding, dim)[1]):
        raise uneven_rows(path, shape[dim], count)
    try:
        regions = sharding.addressable_devices_indices_map(shape)
        # JAX checks the shape, and says what type such an array has on this mesh.
        zeros = np.zeros(sharding.shard_shape(shape), dtype)
        aval = jax.typeof(jax.make_array_from_callback(shape, sharding, lambda _: zeros, dtype))
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{field_name(path)}, {dtype} of shape {shape}, does not fit its sharding: {error}. "
            "Pass a dict as the device, with a sharding for each key."
        ) from error
    indices = []
    for region in regions.values():
        index = list(region or ())
        if total is not None:
            start, stop = np.searchsorted(share.rows(total), index[dim].indices(total)[:2])
            index[dim] = slice(start, stop)
        indices.append((*index, ...))  # Without the dots, a 0-d array would give a scalar.
    return _Layout(aval, sharding, list(regions), indices)


def _rows_of(sharding: Sharding | None, dim: int) -> Share:
    parts, count = ([0], 1) if sharding is None else _row_parts(sharding, dim)
    if not parts:
        raise UsageError(
            f"{sharding} has no device on this host. Build the loader only on the mesh's hosts."
        )
    return Share(tuple(sorted(set(parts))), count)


def _row_parts(sharding: Sharding, dim: int) -> tuple[list[int], int]:
    """The part of the rows that each of this host's devices holds, and how many parts there are."""
    rows = len(sharding.device_set)  # Every axis of the mesh divides this.
    shape = (rows,) * max(dim + 1, len(getattr(sharding, "spec", ())))
    size = sharding.shard_shape(shape)[dim]
    regions = sharding.addressable_devices_indices_map(shape).values()
    return [(region[dim].start or 0) // size for region in regions if region], rows // size


def _shardings_in(given: Any) -> list[Sharding | None]:
    found = list(shardings_in(given))
    if not any(found) or not all(isinstance(one, jax.Device | Sharding | None) for one in found):
        raise UsageError(
            f"{given!r:.120} does not say where JAX should put a batch. Pass a jax.Device, a "
            "Sharding such as NamedSharding(mesh, PartitionSpec('data')), or a dict of them."
        )
    return [one and _as_sharding(one) for one in found]


def _as_sharding(given: Any) -> Sharding:
    return SingleDeviceSharding(given) if isinstance(given, jax.Device) else given


def _replicated(like: Sharding) -> Sharding:
    return NamedSharding(like.mesh, PartitionSpec()) if isinstance(like, NamedSharding) else like


def _to_numpy(tensor: torch.Tensor, path: Path) -> Array:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UsageError(
            f"{field_name(path)} is a sparse or nested tensor, which JAX cannot hold. Make it "
            "dense or pad it in the collate function."
        )
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        # It needs a gradient, is on another device, or has a type such as bfloat16.
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        dtype = jax.numpy.dtype(str(tensor.dtype).removeprefix("torch."))
        return plain.view(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _own_copy(values: Array, path: Path) -> Array:
    """JAX may take a buffer over or read it later, and the source may refill its own.

    The copy has the 32 bits that JAX keeps by default. JAX itself would wrap what does not fit.
    """
    dtype = values.dtype if values.itemsize < 8 else jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype:
        return values.copy()
    if values.dtype == np.int64 and (fitted := _core.narrow(values.ravel())) is not None:
        return fitted.reshape(values.shape)
    if dtype.kind in "iu":
        narrow = values.astype(dtype)
        lost = narrow != values
    else:
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype)
        lost = np.isinf(narrow) & np.isfinite(values)
    if np.count_nonzero(lost):
        raise UsageError(
            f"{field_name(path)} holds {values[lost][0]}, which does not fit the {dtype} that JAX "
            f"makes of {values.dtype}. Call jax.config.update('jax_enable_x64', True), or reduce "
            "the values in a transform."
        )
    return narrow
