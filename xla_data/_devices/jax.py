"""The backend for JAX's devices and shardings. Importing this module loads JAX."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax._src import config
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding
from jaxlib import xla_client

from xla_data._devices.placement import (
    global_rows,
    per_tensor,
    rows_held,
    shardings_in,
    uneven_rows,
)
from xla_data._devices.shapes import ShapeMonitor, shape_and_type
from xla_data._devices.trees import Flat, Path, field_name, flatten
from xla_data._errors import UsageError
from xla_data._native import _core
from xla_data._order.share import Share

Array = np.ndarray[Any, Any]

_MAX_LAYOUTS = 1024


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
        # `jax.enable_x64` holds for one thread, and uploads run on another.
        self._x64 = config.enable_x64.value
        self._layouts: dict[Hashable, list[_Layout]] = {}

    def upload(self, batch: Any) -> Any:
        return self.upload_many([flatten(batch)])[0]

    def upload_many(self, flats: Sequence[Flat]) -> list[Any]:
        x64 = self._x64 or config.enable_x64.value
        with jax.transfer_guard("allow"), config.enable_x64(x64):
            return [self._upload(flat, x64) for flat in flats]

    def _upload(self, flat: Flat, x64: bool) -> Any:
        if flat.jax_arrays:
            flat = Flat(flat.rebuild(flat.tensors), fetch=True)
        columns = list(map(_to_numpy, flat.tensors, flat.paths))
        key = x64, *flat.paths, *map(shape_and_type, columns)
        if (layouts := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layouts = self._layouts[key] = self._lay_out(flat, columns)
        return flat.rebuild(self._wrap(list(map(_Layout.put, layouts, columns))))

    def _lay_out(self, flat: Flat, columns: list[Array]) -> list["_Layout"]:
        share, dim = self._share, self._batch_dim
        given = per_tensor(self._given, flat, "device", mask=self._first)
        total = None if share.is_whole else global_rows(flat, share, dim)
        return [
            _layout(share, dim, entry or _replicated(self._first), path, values, total)
            for entry, path, values in zip(given, flat.paths, columns, strict=True)
        ]

    def record_use(self, batch: Any) -> None:
        pass

    def end_step(self) -> None:
        pass

    def wait(self) -> None:
        jax.block_until_ready(jax.live_arrays())

    def _wrap(self, arrays: list[jax.Array]) -> Any:
        return arrays


def host_share(given: Any, batch_dim: int) -> Share | None:
    """The rows that this host's devices hold, or None if the shardings span no other host."""
    shardings = _shardings_in(given) if given is not None else []
    if all(sharding is None or sharding.is_fully_addressable for sharding in shardings):
        return None
    return Share.union(_rows_of(sharding, batch_dim) for sharding in shardings)


@dataclass(frozen=True)
class _Layout:
    """How a host's values of one shape and dtype become a global array."""

    path: Path
    aval: Any
    sharding: Sharding
    devices: list[Any]
    indices: list[tuple[slice, ...]] | None
    """Each device's part of the host's values, or None if each gets them all."""

    def put(self, values: Array) -> jax.Array:
        values = _own_copy(values, self.aval.dtype, self.path)
        if self.indices is None:
            shards = [values] * len(self.devices)
        else:
            shards = list(map(values.__getitem__, self.indices))
        # The call beneath `jax.device_put`, which holds the GIL for five times as long.
        return xla_client.batched_device_put(self.aval, self.sharding, shards, self.devices)


def _layout(
    share: Share,
    dim: int,
    given: Any,
    path: Path,
    values: Array,
    total: int | None,
) -> _Layout:
    """`total` is the size of the global batch, if the values are only `share` of it."""
    sharding, shape = _as_sharding(given), values.shape
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
        sharding = sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[: len(shape)]))
    if total is not None:
        shape = (*shape[:dim], total, *shape[dim + 1 :])
    if len(shape) > dim and shape[dim] % (count := _row_parts(sharding, dim, len(shape))[1]):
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
    if zeros.shape == values.shape:
        return _Layout(path, aval, sharding, list(regions), None)
    indices = []
    for region in regions.values():
        index = list(region or ())
        if total is not None:
            start, stop = np.searchsorted(share.rows(total), index[dim].indices(total)[:2])
            index[dim] = slice(start, stop)
        indices.append(tuple(index))
    return _Layout(path, aval, sharding, list(regions), indices)


def _rows_of(sharding: Sharding | None, dim: int) -> Share:
    parts, count = ([0], 1) if sharding is None else _row_parts(sharding, dim)
    if not parts:
        raise UsageError(
            f"{sharding} has no device on this host. Build the loader only on the mesh's hosts, "
            "or pass one of jax.local_devices()."
        )
    return Share(tuple(sorted(set(parts))), count)


def _row_parts(sharding: Sharding, dim: int, ndim: int = 0) -> tuple[list[int], int]:
    """The part of the rows that each of this host's devices holds, and how many parts there are."""
    rows = len(sharding.device_set)  # Every axis of the mesh divides this.
    shape = (rows,) * max(dim + 1, ndim, len(getattr(sharding, "spec", ())))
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
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UsageError(
                f"{field_name(path)} is a sparse or nested tensor, which JAX cannot hold. Make it "
                "dense or pad it in the collate function."
            ) from None
        # It needs a gradient, is on another device, or has a type such as bfloat16.
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        dtype = jax.numpy.dtype(str(tensor.dtype).removeprefix("torch."))
        return plain.view(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _own_copy(values: Array, dtype: np.dtype[Any], path: Path) -> Array:
    """JAX may take a buffer over or read it later, and the source may refill its own.

    The copy has the 32 bits that JAX keeps by default. JAX itself would wrap what does not fit.
    """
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
