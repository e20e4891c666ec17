"""Writes checkpoints. `torch.save` would copy every XLA tensor to the host before writing any."""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from xla_data._checkpoint.archive import write_archive
from xla_data._checkpoint.plain_data import array_of
from xla_data._devices import serialization
from xla_data._devices.backend import find_rank
from xla_data._errors import StorageError, UsageError
from xla_data._running import is_jax_array
from xla_data._storage.files import PathLike, normalize, redact
from xla_data._storage.store import Storage


def save(
    obj: Any,
    path: PathLike,
    *,
    master_only: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes `obj`, with its tensors from any device, to one file that appears whole or not at all.

    Call it on every rank. Rank 0 alone writes, and the others do not wait for it; with
    `master_only=False` each rank writes, and needs a path of its own.
    """
    url = normalize(path)
    storage = Storage(storage_options)
    pickled = io.BytesIO()
    pickler = _Pickler(pickled, gather=master_only)
    try:
        pickler.dump(obj)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"Cannot save to {redact(url)}: {error}. Save each object's state_dict() instead."
        ) from error

    tensors = [part for part in pickler.parts if isinstance(part, torch.Tensor)]
    lazy = [tensor for tensor in tensors if tensor.device.type == "xla"]
    if lazy:
        # On every rank, since the pending program may hold collectives.
        serialization.materialize(lazy)
    if master_only and find_rank()[0] != 0:
        for part in filter(_needs_every_rank, pickler.parts):
            _host_bytes(part)
        return
    try:
        with storage.writer(url) as stream:
            write_archive(stream, pickled.getvalue(), map(_host_bytes, pickler.parts))
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write {redact(url)}: {error.strerror}. Any earlier file there is unchanged. "
            "Free some space, or save elsewhere."
        ) from error


def _needs_every_rank(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return _is_dtensor(part) or serialization.spans_hosts()
    return is_jax_array(part) and not part.is_fully_addressable


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def _on_host(tensor: Any) -> torch.Tensor:
    """All ranks that hold a part of the tensor must call this together."""
    return (tensor.full_tensor() if _is_dtensor(tensor) else tensor).detach().cpu()


def _host_bytes(part: Any) -> memoryview:
    if is_jax_array(part):
        part = serialization.jax_values(part)
    if isinstance(part, np.ndarray):
        return part.ravel().view(np.uint8).data
    if isinstance(part, torch.Tensor):
        raw = _on_host(part).resolve_conj().resolve_neg().reshape(-1).contiguous()
        raw = raw.view(torch.uint8) if raw.numel() else torch.empty(0, dtype=torch.uint8)
    else:
        raw = torch.empty(0, dtype=torch.uint8).set_(part.cpu())
    return raw.numpy().data


@dataclass
class _OnDevice:
    """Stands in for the storage that an array, or an XLA or distributed tensor, lacks."""

    values: Any
    nbytes: int


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, and collects in `parts` what belongs in the data records."""

    def __init__(self, stream: io.BytesIO, *, gather: bool) -> None:
        # The only protocol that torch's safe loader reads.
        super().__init__(stream, protocol=2)
        self._gather = gather
        self.parts: list[Any] = []
        self._keys: dict[tuple[int, Any], str] = {}

    def reducer_override(self, obj: Any) -> Any:
        # NumPy's own pickle of a type that JAX adds, such as bfloat16, is not safe to load.
        added_type = type(obj) is np.ndarray and obj.dtype.type.__module__ == "ml_dtypes"
        if added_type or is_jax_array(obj):
            if not isinstance(obj.dtype, np.dtype):
                raise UsageError("Cannot save a JAX random key. Save jax.random.key_data(key).")
            return array_of, (_OnDevice(obj, obj.nbytes), obj.dtype.name, obj.shape)
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        # An XLAShardedTensor wraps the real one.
        tensor: Any = getattr(obj, "global_tensor", obj)
        # One rank writes, and its own part of a DTensor would be all that was left.
        if tensor.device.type not in ("xla", "jax") and not (self._gather and _is_dtensor(tensor)):
            return NotImplemented
        if tensor.requires_grad or isinstance(obj, torch.nn.Parameter):
            # `_rebuild_tensor_v3` fails on a tensor that requires a gradient.
            return torch.nn.Parameter, (tensor.detach(), tensor.requires_grad)
        strides = torch.empty(tensor.shape, device="meta").stride()
        layout: tuple[Any, ...] = (0, tuple(tensor.shape), strides, False, OrderedDict())
        values = tensor.jax() if tensor.device.type == "jax" else tensor  # torchax wraps an array.
        storage = _OnDevice(values, math.prod(tensor.shape) * tensor.dtype.itemsize)
        return torch._utils._rebuild_tensor_v3, (storage, *layout, tensor.dtype)

    def persistent_id(self, obj: Any) -> tuple[str, type, str, str, int] | None:
        kind: type = torch.UntypedStorage
        if isinstance(obj, _OnDevice):
            part, identity, length = obj.values, id(obj.values), obj.nbytes
        elif isinstance(obj, torch.TypedStorage):
            kind = getattr(torch, obj._pickle_storage_type())
            part, identity, length = obj._untyped_storage, obj._untyped_storage._cdata, obj._size()
        elif isinstance(obj, torch.UntypedStorage):
            part, identity, length = obj, obj._cdata, obj.nbytes()
        else:
            return None
        # Tensors that share memory, such as tied weights, share a record.
        if (identity, kind) not in self._keys:
            self._keys[identity, kind] = str(len(self.parts))
            self.parts.append(part)
        return "storage", kind, self._keys[identity, kind], "cpu", length
