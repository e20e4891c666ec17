"""Applies the user's `input_sharding` to a batch, under torch_xla's SPMD."""

from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.runtime as xr
from torch_xla.distributed.spmd import ShardingSpec

from xla_data._devices.placement import (
    global_rows,
    per_tensor,
    rows_held,
    shardings_in,
    uneven_rows,
)
from xla_data._devices.trees import Flat, Path
from xla_data._errors import UsageError
from xla_data._order.share import Share


class InputSharding:
    """One `ShardingSpec` for all tensors, or a mapping, nested or not, from keys to specs.

    `share` says which rows of the global batch the batches hold. Where the loader does not know,
    they are the whole of it, or this host's part if a spec says `minibatch`.
    """

    def __init__(self, given: Any, *, batch_dim: int, share: Share | None) -> None:
        specs = _specs_in(given)
        if share is None and not any(spec and spec.minibatch for spec in specs):
            share = Share()
        self._given = given
        self._batch_dim = batch_dim
        self._share = rows_held(share, needed_share(given, batch_dim), xr.process_count())
        self._minibatch = self._share == _minibatch_share(specs, batch_dim) != Share()
        self._mask_spec = None if self._share.is_whole else specs[0]
        self._fitted: dict[tuple[int, int, bool], tuple[ShardingSpec, int]] = {}

    def apply(
        self, flat: Flat, ready: dict[int, torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """What to send for those of `flat`'s tensors that are `ready`, and the sharding of each."""
        given = per_tensor(self._given, flat, "input_sharding", mask=self._mask_spec)
        specs = [self._fit(given[n], flat.paths[n], tensor) for n, tensor in ready.items()]
        tensors = list(ready.values())
        if not self._share.is_whole:
            total = global_rows(flat, self._share, self._batch_dim)
            if not self._minibatch:
                tensors = [self._at_global_size(tensor, total) for tensor in tensors]
        return tensors, [spec and spec.xla_spec(t) for spec, t in zip(specs, tensors, strict=True)]

    def _at_global_size(self, tensor: torch.Tensor, total: int) -> torch.Tensor:
        """torch_xla reads only its own devices' rows, so the others' pages are never touched."""
        dim = self._batch_dim
        whole = tensor.new_empty((*tensor.shape[:dim], total, *tensor.shape[dim + 1 :]))
        return whole.index_copy_(dim, torch.from_numpy(self._share.rows(total)), tensor)

    def _fit(
        self, spec: ShardingSpec | None, path: Path, tensor: torch.Tensor
    ) -> ShardingSpec | None:
        if spec is None or tensor.numel() == 0:
            return None
        exact = len(spec.partition_spec) == tensor.ndim > 0
        if not exact and min(tensor.ndim, len(spec.partition_spec)) <= self._batch_dim:
            return None
        key = (id(spec), tensor.ndim, exact)
        if key not in self._fitted:
            axes: list[Any] = list(spec.partition_spec) if exact else [None] * tensor.ndim
            if not exact:
                axes[self._batch_dim] = spec.partition_spec[self._batch_dim]
            count = _row_parts(spec, self._batch_dim)[1]
            devices = max(1, count * len(self._share.parts) // self._share.count)
            self._fitted[key] = _make_spec(spec.mesh, tuple(axes), self._minibatch), devices
        fitted, devices = self._fitted[key]
        # torch_xla would pad uneven rows, which moves the bounds between the hosts' parts.
        if spec.minibatch or not self._share.is_whole:
            rows = tensor.shape[min(self._batch_dim, tensor.ndim - 1)]
            if rows % devices:
                raise uneven_rows(path, rows, devices)
        return fitted


def needed_share(given: Any, batch_dim: int) -> Share:
    """The rows of a global batch that this host's devices hold."""
    specs = _specs_in(given)
    return _minibatch_share(specs, batch_dim) or Share.union(
        Share(tuple(sorted(set(parts))), count)
        for parts, count in (_row_parts(spec, batch_dim) for spec in specs)
    )


def _minibatch_share(specs: list[ShardingSpec | None], batch_dim: int) -> Share | None:
    """The rows for torch_xla's `minibatch` mode, which saves a copy, if it puts them right.

    That mode deals a host's rows to its devices in turn, whatever the mesh says.
    """
    own = Share((xr.process_index(),), xr.process_count())
    for spec in specs:
        parts, count = _row_parts(spec, batch_dim)
        in_turn = spec and batch_dim == 0 and count == spec.mesh.size() and parts == sorted(parts)
        if not in_turn or not Share(tuple(parts), count).covers(own):
            return None
    return own


def _row_parts(spec: ShardingSpec | None, batch_dim: int) -> tuple[list[int], int]:
    """The part of the rows that each of this host's devices holds, and how many parts there are."""
    entry = spec.partition_spec[batch_dim : batch_dim + 1] if spec else ()
    if spec is None or not entry or entry[0] is None:
        return [0], 1
    names = entry[0] if isinstance(entry[0], tuple) else entry
    axes: list[Any] = [
        spec.mesh.get_axis_name_idx(name) if isinstance(name, str) else name for name in names
    ]
    grid = np.moveaxis(spec.mesh.get_logical_mesh(), axes, range(len(axes)))
    holders = grid.reshape(np.prod(grid.shape[: len(axes)]), -1)  # (part, replica)
    part_of = {device: part for part, row in enumerate(holders.tolist()) for device in row}
    local = torch_xla._XLAC._xla_get_runtime_devices()  # such as "TPU:12"
    return [part_of[int(name.partition(":")[2])] for name in local], len(holders)


def _make_spec(mesh: Any, axes: tuple[Any, ...], minibatch: bool) -> ShardingSpec:
    spec = ShardingSpec(mesh, axes, minibatch=minibatch)
    # Where a spec names all of a tensor's axes but not all of the mesh's, ShardingSpec forgets to
    # replicate over the rest, and the upload fails. `mark_sharding` derives these correctly.
    tiles, groups, replicas, kind = mesh._get_op_sharding_args(axes)
    spec._tile_assignment, spec._group_assignment = tiles, groups
    spec._replication_groups, spec._sharding_type = replicas, kind
    return spec


def _specs_in(given: Any) -> list[ShardingSpec | None]:
    specs = list(shardings_in(given))
    for spec in specs:
        if not isinstance(spec, ShardingSpec | None):
            raise UsageError(
                f"input_sharding holds {spec!r}. Pass a torch_xla ShardingSpec, such as "
                "ShardingSpec(mesh, ('data', None)), or a dict of them."
            )
    if any(specs) and not xr.is_spmd():
        raise UsageError(
            "input_sharding needs SPMD, which is off. Call torch_xla.runtime.use_spmd() "
            "before the first use of the device."
        )
    return specs
