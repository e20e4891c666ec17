"""Recognises a loader, and keeps the measurement from moving it."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.data

from xla_data import _randomness
from xla_data._bench.batches import nbytes, rows
from xla_data._bench.loaders.base import Adapter, Batches, Work
from xla_data._bench.loaders.ours import OurAdapter
from xla_data._bench.loaders.stock import TorchAdapter
from xla_data._bench.loaders.wrapped import WrappedAdapter
from xla_data._errors import UsageError
from xla_data._loader.loader import DataLoader
from xla_data._sources.state import is_stateful
from xla_data._timing import Trace, stage
from xla_data._torch_compat.parallel_loader import MpDeviceLoader

_PIPES = (torch.utils.data.IterDataPipe, torch.utils.data.MapDataPipe)


class IterableAdapter(Adapter):
    """Anything else. The time in its `next()` is reading, unless our code inside says otherwise."""

    opaque = True

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self.name = type(iterable).__qualname__
        self.one_shot = isinstance(iterable, Iterator)

    def epoch(self) -> Batches:
        batches, end = iter(self._iterable), object()
        while True:
            with Trace() as trace, stage("read"):
                batch = next(batches, end)
            if batch is end:
                return
            yield batch, Work(trace.spans, rows(batch), nbytes(batch), None, trace.counts)


@contextmanager
def open_adapter(loader: Any) -> Iterator[Adapter]:
    """The loader as an adapter. On leaving, all that decides its next batch is put back."""
    with ExitStack() as stack:
        # An unseeded shuffle draws its order from the global generators.
        stack.enter_context(_randomness.borrowed())
        adapter = _recognise(loader, stack)
        stack.callback(adapter.close)
        yield adapter


def _recognise(loader: Any, stack: ExitStack) -> Adapter:
    kind = type(loader)
    stock = f"{kind.__module__}.{kind.__name__}" == (
        "torch_xla.distributed.parallel_loader.MpDeviceLoader"
    )
    if stock or kind is MpDeviceLoader:
        inner = _recognise(loader._loader, stack)
        return WrappedAdapter(inner, loader._device, loader._parallel_loader_kwargs, stock=stock)
    if isinstance(loader, str | bytes | os.PathLike):
        raise UsageError(
            f"benchmark needs a loader, but got the path {loader!r:.200}. Pass a DataLoader over "
            "those files, or give them to `xla-data bench`."
        )
    if not issubclass(kind, Iterable):
        raise UsageError(
            f"benchmark needs a loader, but got a {kind.__name__}, which cannot be iterated. "
            "Pass a DataLoader or another iterable of batches."
        )
    ours = isinstance(loader, DataLoader) and kind.__iter__ is DataLoader.__iter__
    dataset = getattr(loader, "dataset", None)
    copied = ours and is_stateful(dataset)  # along with the loader
    if isinstance(dataset, torch.utils.data.IterableDataset) and not copied:
        _keep_attributes(dataset, stack)
    if ours:
        return OurAdapter(loader)
    _keep_samplers(loader, stack)
    # A subclass may do anything with its batches, so only torch's own class is opened up.
    if type(loader) is torch.utils.data.DataLoader and not isinstance(loader.dataset, _PIPES):
        return TorchAdapter(loader)
    if is_stateful(loader):
        stack.callback(loader.load_state_dict, copy.deepcopy(loader.state_dict()))
    return IterableAdapter(loader)


def _keep_samplers(loader: Any, stack: ExitStack) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    for owner in (loader, batch_sampler, *samplers):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            stack.callback(generator.set_state, generator.get_state())
        if owner is not loader:
            _keep_attributes(owner, stack)


def _keep_attributes(owner: Any, stack: ExitStack) -> None:
    """Such as an epoch counter or an offset."""
    if not hasattr(owner, "__dict__"):
        return
    before = dict(vars(owner))

    @stack.callback
    def restore() -> None:
        vars(owner).update(before)
        for name in vars(owner).keys() - before.keys():
            # A count that began as the class's. Handles that were opened on demand may stay.
            if isinstance(getattr(type(owner), name, None), int):
                del vars(owner)[name]
