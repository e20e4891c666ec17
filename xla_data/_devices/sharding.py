"""Chooses the SPMD sharding of each tensor of a batch from the user's `input_sharding`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch_xla.runtime as xr
from torch_xla.distributed.spmd import ShardingSpec

from xla_data._devices.placement import UnevenRowsError, per_tensor
from xla_data._devices.trees import Flat, Path, field_name
from xla_data._errors import UsageError


class InputSharding:
    """One `ShardingSpec` for all tensors, or a mapping, nested or not, from keys to specs.

    `host_local` says that each host was given only its part of the global batch.
    """

    def __init__(self, given: Any, *, batch_dim: int, host_local: bool) -> None:
        specs = list(_specs_in(given))
        if specs and not xr.is_spmd():
            raise UsageError(
                "input_sharding needs SPMD, which is off. Call torch_xla.runtime.use_spmd() "
                "before the first use of the device."
            )
        self._given = given
        self._batch_dim = batch_dim
        self._in_parts = xr.process_count() > 1 and (host_local or any(s.minibatch for s in specs))
        if self._in_parts:
            _check_parts(specs, batch_dim)
        # Hosts that hold different rows cannot replicate a tensor that was left out.
        self._default = specs[0] if self._in_parts else None
        self._fitted: dict[tuple[int, int, bool], ShardingSpec] = {}

    def specs(self, flat: Flat) -> list[ShardingSpec | None]:
        """The spec of each of the batch's tensors. None replicates it."""
        given = per_tensor(self._given, flat, "input_sharding", mask=None)
        return [self._fit(*entry) for entry in zip(given, flat.paths, flat.tensors, strict=True)]

    def _fit(
        self, given: ShardingSpec | None, path: Path, tensor: torch.Tensor
    ) -> ShardingSpec | None:
        spec = given or self._default
        if spec is None or tensor.numel() == 0:
            return None
        exact = given is not None and len(spec.partition_spec) == tensor.ndim > 0
        if not exact and min(tensor.ndim, len(spec.partition_spec)) <= self._batch_dim:
            return None
        key = (id(spec), tensor.ndim, exact)
        if key not in self._fitted:
            axes: list[Any] = list(spec.partition_spec) if exact else [None] * tensor.ndim
            if not exact:
                axes[self._batch_dim] = spec.partition_spec[self._batch_dim]
            # On one host the part is the whole batch, and minibatch mode would ignore the mesh.
            self._fitted[key] = _make_spec(spec.mesh, tuple(axes), self._in_parts)
        devices = xr.addressable_runtime_device_count()
        if (spec.minibatch or self._in_parts) and len(tensor) % devices:
            raise UnevenRowsError(
                f"{field_name(path)} has {len(tensor)} rows, which this host's {devices} devices "
                "cannot share equally. Choose a batch size that they divide, and pass "
                "drop_last=True or pad_last=True."
            )
        return self._fitted[key]


def _make_spec(mesh: Any, axes: tuple[Any, ...], minibatch: bool) -> ShardingSpec:
    spec = ShardingSpec(mesh, axes, minibatch=minibatch)
    # Where a spec names all of a tensor's axes but not all of the mesh's, ShardingSpec forgets to
    # replicate over the rest, and the upload fails. `mark_sharding` derives these correctly.
    tiles, groups, replicas, kind = mesh._get_op_sharding_args(axes)
    spec._tile_assignment, spec._group_assignment = tiles, groups
    spec._replication_groups, spec._sharding_type = replicas, kind
    return spec


def _specs_in(given: Any) -> Iterator[ShardingSpec]:
    if isinstance(given, ShardingSpec):
        yield given
    elif isinstance(given, Mapping):
        for value in given.values():
            yield from _specs_in(value)
    elif given is not None:
        raise UsageError(
            f"input_sharding holds {given!r}. Pass a torch_xla ShardingSpec, such as "
            "ShardingSpec(mesh, ('data', None)), or a dict of them."
        )


def _check_parts(specs: list[ShardingSpec], batch_dim: int) -> None:
    """torch_xla assembles hosts' parts only where all devices split the first axis."""
    if not specs or batch_dim != 0 or not all(map(_splits_rows_over_all_devices, specs)):
        raise UsageError(
            "Each host loads its own part of the batch, so input_sharding must split the first "
            "axis over every device of the mesh, as ShardingSpec(mesh, ('data', None)) does on a "
            "1-D mesh. For any other layout pass rank=0 and world_size=1 without minibatch, so "
            "that each host loads the whole batch."
        )


def _splits_rows_over_all_devices(spec: ShardingSpec) -> bool:
    first = spec.partition_spec[0] if spec.partition_spec else None
    axes = first if isinstance(first, tuple) else () if first is None else (first,)
    mesh = spec.mesh
    indices = [mesh.get_axis_name_idx(a) if isinstance(a, str) else a for a in axes]
    return math.prod(mesh.mesh_shape[index] for index in indices) == mesh.size()
