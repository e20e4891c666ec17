"""Stand-ins for the classes of `torch_xla.distributed.parallel_loader`, on our prefetcher."""

import inspect
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from xla_data._arguments import whole_number
from xla_data._devices.backend import Device, find_share, open_backend, parse_device
from xla_data._devices.prefetcher import MAX_BYTES, Prefetcher
from xla_data._errors import UsageError
from xla_data._torch_compat.delivered_state import DeliveredState
from xla_data._torch_compat.padding import Padder
from xla_data._torch_compat.round_robin import QueueSource, RoundRobinSplitter

_ABANDONED_SECONDS = 60.0


class ParallelLoader:
    """One pass over any iterable, uploaded in the background. Batch i goes to device i % n.

    Args:
        cpu_loader: The iterable. One thread at a time reads it.
        devices: XLA devices, or any others that `DataLoader` takes.
        batchdim: The axis that holds a batch's rows, for `input_sharding` and `pad_last`.
        batches_per_execution: How many batches make one step of the device.
        loader_prefetch_size: With several devices, how many batches may wait on the host for each.
        device_prefetch_size: How many batches may wait on each device, within 256 MiB.
        host_to_device_transfer_threads: Has no effect: each device has one thread.
        input_sharding: Under SPMD, a `ShardingSpec` for all tensors or a dict of them.
        pad_last: Yield `(batch, mask)`, with short batches padded to full size.
    """

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[Device],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
        *,
        pad_last: bool = False,
    ) -> None:
        whole_number("batchdim", batchdim, 0)
        whole_number("batches_per_execution", batches_per_execution, 1)
        whole_number("loader_prefetch_size", loader_prefetch_size, 1)
        whole_number("device_prefetch_size", device_prefetch_size, 1)
        whole_number("host_to_device_transfer_threads", host_to_device_transfer_threads, 1)
        if (
            isinstance(devices, str)
            or not isinstance(devices, Sequence)
            or not devices
            or None in devices
        ):
            raise UsageError(f"devices is {devices!r}. Pass a list, such as [torch_xla.device()].")
        share = None
        if hasattr(cpu_loader, "_share_under"):  # Our own DataLoader loads what the devices need.
            share = cpu_loader._share_under(find_share(devices[0], input_sharding, batchdim))
        self._backends = [
            open_backend(device, input_sharding, batch_dim=batchdim, share=share)
            for device in devices
        ]
        self._devices = [backend.device for backend in self._backends]
        if any(self._devices.count(device) > 1 for device in self._devices):
            raise UsageError(f"devices names a device twice: {devices!r}. List each one once.")
        self._names = [parse_device(device) for device in devices]
        self._cpu_loader: Any = cpu_loader
        self._batches_per_execution = batches_per_execution
        padder = None
        if pad_last:
            size = getattr(cpu_loader, "batch_size", None)
            padder = Padder(size if isinstance(size, int) else 0, batchdim)
        self._splitter = RoundRobinSplitter(
            cpu_loader, len(devices), loader_prefetch_size, MAX_BYTES, padder
        )
        self._unfinished = set(range(len(devices)))
        self._spent: set[int] = set()
        self._prefetchers = []
        for index, backend in enumerate(self._backends):
            source = QueueSource(self._splitter, index)
            self._prefetchers.append(
                Prefetcher(
                    source,
                    backend,
                    depth=device_prefetch_size,
                    batches_per_execution=batches_per_execution,
                    interrupt=source.close,
                )
            )

    @property
    def batches_per_execution(self) -> int:
        return self._batches_per_execution

    def per_device_loader(self, device: Device) -> "PerDeviceLoader":
        """The iterator over this device's batches, which also ends the device's steps."""
        return iter(_OnePass(self, self._index(device)))

    def per_device_samples(self) -> int:
        """How many batches every device gets. The first devices share out any remainder."""
        return len(self._cpu_loader) // len(self._devices)

    def next_item(self, device: Device) -> Any:
        """The device's next batch, or None after its last. It ends no step."""
        try:
            return self._take(self._index(device), end_steps=False)
        except StopIteration:
            return None

    def send_cpu_data_to_device(self, batches: Sequence[Any], device: Device) -> list[Any]:
        """Uploads these batches now, as the background thread would."""
        backend = self._backends[self._index(device)]
        return [backend.upload(b) for b in ([batches] if torch.is_tensor(batches) else batches)]

    def close(self) -> None:
        """Stops the threads and frees what was prefetched. Dropping the loader does so too."""
        for index in range(len(self._prefetchers)):
            self._close(index)

    def _close(self, index: int) -> None:
        self._spent.add(index)
        self._prefetchers[index].close()

    def _index(self, device: Device) -> int:
        wanted = parse_device(device)
        for known in (self._devices, self._names):
            if wanted in known:
                return known.index(wanted)
        if wanted is not None and (resolved := open_backend(wanted).device) in self._devices:
            return self._devices.index(resolved)
        names = [str(known) for known in self._devices]
        raise UsageError(f"This loader does not serve {device!r}. Ask for one of {names}.")

    def _take(self, index: int, *, end_steps: bool) -> Any:
        delivered = self._splitter.delivered
        prefetcher = self._prefetchers[index]
        self._splitter.ask(index)
        try:
            batch, (number, state) = prefetcher.take(end_steps=end_steps)
        except StopIteration:
            self._spent.add(index)
            if prefetcher.exhausted:
                self._unfinished.discard(index)
            if delivered and not self._unfinished:
                delivered.retire()
            raise
        except KeyboardInterrupt:
            self.close()
            raise
        if delivered:
            if len(self._devices) == 1:
                delivered.pass_over(number)
            delivered.hand_over(number, state)
        return batch


class PerDeviceLoader:
    """The iterator over one device's batches."""

    def __init__(self, loader: ParallelLoader, index: int) -> None:
        self._loader = loader
        self._index = index

    def __iter__(self) -> "PerDeviceLoader":
        return self

    def __next__(self) -> Any:
        return self._loader._take(self._index, end_steps=True)

    def __len__(self) -> int:
        loader = self._loader
        return len(range(self._index, len(loader._cpu_loader), len(loader._devices)))

    def next(self) -> Any:
        return next(self)

    def close(self) -> None:
        self._loader._close(self._index)


class _OnePass(PerDeviceLoader):
    """What a script may keep from one epoch to the next, where it would find no batches."""

    def __iter__(self) -> PerDeviceLoader:
        if self._index in self._loader._spent:
            raise UsageError(
                "This ParallelLoader makes one pass, and that has ended or was closed. Build a "
                "new one for each epoch, or use MpDeviceLoader, which starts over by itself."
            )
        return self


class MpDeviceLoader:
    """Any iterable's batches on one device, pass after pass. Keywords are `ParallelLoader`'s.

    Other attributes, such as `dataset`, `sampler`, `set_epoch` and `state_dict`, are those of the
    wrapped loader.
    """

    def __init__(self, loader: Iterable[Any], device: Device, **kwargs: Any) -> None:
        # A misspelt keyword should fail here, not at the first pass.
        inspect.signature(ParallelLoader).bind(loader, [device], **kwargs)
        # These three keep torch_xla's names, which frameworks reach for.
        self._loader: Any = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs
        self._passes: weakref.WeakSet[ParallelLoader] = weakref.WeakSet()
        self._splitters: weakref.WeakSet[RoundRobinSplitter] = weakref.WeakSet()
        self._shapes: Any = None

    def __iter__(self) -> PerDeviceLoader:
        self._wait_for_abandoned_passes()
        one_pass = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        self._passes.add(one_pass)
        self._splitters.add(one_pass._splitter)
        shapes = one_pass._backends[0].shapes
        if self._shapes is not None and not self._shapes.enabled:
            shapes.enabled = False
        self._shapes = shapes
        return PerDeviceLoader(one_pass, 0)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "device":
            return parse_device(self._device)
        found = getattr(self._loader, name)
        if name == "load_state_dict":
            return self._load_state_dict
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._parallel_loader_kwargs), (self._loader, self._device)

    def close(self) -> None:
        """Stops every pass under way. The loader can be iterated again."""
        for one_pass in list(self._passes):
            one_pass.close()

    def _load_state_dict(self, state: Any) -> None:
        self.close()
        self._wait_for_abandoned_passes()
        if isinstance(delivered := getattr(self._loader, "state_dict", None), DeliveredState):
            delivered.retire()
        self._loader.load_state_dict(state)

    def _wait_for_abandoned_passes(self) -> None:
        # A thread that is still inside a slow loader would take a batch from the next pass.
        for splitter in list(self._splitters):
            if splitter.abandoned and not splitter.finished.wait(_ABANDONED_SECONDS):
                raise UsageError(
                    f"The last pass was abandoned, and after {_ABANDONED_SECONDS:g} s the wrapped "
                    "loader has still not returned its batch. Check its storage and workers."
                )
