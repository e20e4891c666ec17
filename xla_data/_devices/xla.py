"""The backend for torch_xla's devices. Importing this module loads torch_xla."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr

from xla_data._devices.protocol import inside_another_loader
from xla_data._devices.shapes import ShapeMonitor
from xla_data._devices.sharding import InputSharding, needed_share
from xla_data._devices.single_threaded_copy import SingleThreadedCopy
from xla_data._devices.trees import Flat, Path, field_name, flatten
from xla_data._errors import UsageError
from xla_data._order.share import Share

# torch_xla reads these back as the signed type of the same width: token 50000 becomes -15536.
_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_kind = attrgetter("__class__", "is_cpu", "layout", "is_nested", "dtype")


class XlaBackend:
    def __init__(
        self, device: torch.device, input_sharding: Any, *, batch_dim: int, share: Share | None
    ) -> None:
        # Replica threads pass no device on to their children, so fix the index before any starts.
        self.device = torch_xla.device() if device.index is None else device
        if device.index is not None and device not in (known := torch_xla.devices()):
            raise UsageError(
                f"There is no device {device}. Choose one of {[str(d) for d in known]}, or pass "
                "device='xla' for this replica's own."
            )
        self.shapes = ShapeMonitor()
        self._name = str(self.device)
        self._sharding = None
        if input_sharding is not None or xr.is_spmd():
            self._sharding = InputSharding(input_sharding, batch_dim=batch_dim, share=share)

    def upload(self, batch: Any) -> Any:
        return self.upload_many([flatten(batch)])[0]

    def upload_many(self, flats: Sequence[Flat]) -> list[Any]:
        """One transfer for all the tensors of several batches."""
        with SingleThreadedCopy(max(flat.nbytes for flat in flats)):
            tensors = [tensor for flat in flats for tensor in flat.tensors]
            if self._sharding is None and all(map(_goes_as_it_is, set(map(_kind, tensors)))):
                sent = iter(self._send(tensors, None))
                return [flat.rebuild(list(islice(sent, len(flat.tensors)))) for flat in flats]
            return self._convert_and_send(flats)

    def _convert_and_send(self, flats: Sequence[Flat]) -> list[Any]:
        batches = [list(flat.tensors) for flat in flats]
        places: list[tuple[list[torch.Tensor], int]] = []
        ready: list[torch.Tensor] = []
        shardings: list[Any] = []
        for flat, tensors in zip(flats, batches, strict=True):
            own = {
                index: _uploadable(tensor, flat.paths[index])
                for index, tensor in enumerate(tensors)
                if tensor.device != self.device
            }
            places += [(tensors, index) for index in own]
            if self._sharding is None or not own:
                ready += own.values()
            else:
                arranged, specs = self._sharding.apply(flat, own)
                ready += arranged
                shardings += specs
        for (tensors, index), sent in zip(places, self._send(ready, shardings), strict=True):
            tensors[index] = _with_class_of(tensors[index], sent)
        return [flat.rebuild(tensors) for flat, tensors in zip(flats, batches, strict=True)]

    def _send(self, tensors: list[torch.Tensor], shardings: list[Any] | None) -> Any:
        # The call beneath `send_cpu_data_to_device`, which takes one spec for all and walks the
        # batch twice. Unlike `Tensor.to`, it sends 0-d values as data, not as constants.
        return tensors and torch_xla._XLAC._xla_tensors_from_aten(
            tensors, [self._name] * len(tensors), shardings or None
        )

    def record_use(self, batch: Any) -> None:
        pass

    def end_step(self) -> None:
        if inside_another_loader():
            # The outer loader ends the steps. From its thread we would end one halfway.
            return
        if xp.get_tracer_marked_step():
            # A StepTrace has ended this step already.
            xp.set_tracer_marked_step(False)
            return
        if torch_xla._XLAC._xla_get_default_device() != self._name and not xr.is_spmd():
            # `sync` covers only the calling thread's own device.
            torch_xla._XLAC._xla_step_marker(self._name, [], wait=False)
        torch_xla.sync()

    def wait(self) -> None:
        xm.wait_device_ops()


def replica(*, start_runtime: bool) -> tuple[int, int]:
    """This thread's rank and the world size. Under SPMD, each host's process is one rank."""
    if not start_runtime and not torch_xla._XLAC._xla_runtime_is_initialized():
        return 0, 1
    if xr.is_spmd():
        return xr.process_index(), xr.process_count()
    world_size = xr.world_size()
    return (xr.global_ordinal(), world_size) if world_size > 1 else (0, 1)


def replicas_are_threads() -> bool:
    several = replica(start_runtime=False)[1] > 1
    return several and not xr.is_spmd() and xr.addressable_device_count() > 1


def host_share(input_sharding: Any, batch_dim: int) -> Share | None:
    """Under SPMD, the rows that this host's devices hold."""
    return needed_share(input_sharding, batch_dim) if xr.is_spmd() else None


def _goes_as_it_is(kind: tuple[Any, ...]) -> bool:
    return kind[:4] == (torch.Tensor, True, torch.strided, False) and kind[4] not in _WIDER


def _uploadable(tensor: torch.Tensor, path: Path) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UsageError(
            f"{field_name(path)} is a sparse or nested tensor, which an XLA device cannot hold. "
            "Make it dense or pad it in the collate function."
        )
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    if not tensor.is_cpu:
        tensor = tensor.cpu()
    if tensor.dtype not in _WIDER:
        return tensor
    wide = tensor.to(_WIDER[tensor.dtype])
    if tensor.dtype == torch.uint64 and bool((wide < 0).any()):
        raise UsageError(
            f"{field_name(path)} holds a uint64 value of 2**63 or more, which torch_xla would read "
            "as negative. If only its bits matter, convert it with .view(torch.int64)."
        )
    return wide


def _with_class_of(original: torch.Tensor, sent: torch.Tensor) -> torch.Tensor:
    if type(original) is not torch.Tensor:
        # `as_subclass` would trace an operation, which could land in any step's program.
        sent.__class__ = type(original)
        vars(sent).update(vars(original))
    return sent
