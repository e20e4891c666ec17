"""Measures an `MpDeviceLoader`, torch_xla's or ours, around any other adapter."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from xla_data._bench.loaders.base import Adapter, Batches, Work
from xla_data._order.share import Share
from xla_data._timing import Span
from xla_data._torch_compat.parallel_loader import MpDeviceLoader


class _Recorder:
    """One epoch for the device loader to read, with the timings set aside in order."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._works: deque[Work] = deque()
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        try:
            with closing(self._adapter.epoch()) as epoch:
                for batch, work in epoch:
                    self._works.append(work)
                    yield batch
        except Exception as error:
            # torch_xla's loader would end the epoch as if it were complete.
            self.error = error

    def _share_under(self, outer: Share | None) -> Share | None:
        return self._adapter.share_under(outer)

    def work(self, upload: Span) -> Work:
        work = self._works.popleft()
        return replace(work, spans=[*work.spans, upload], waited=None)


class WrappedAdapter(Adapter):
    def __init__(
        self, inner: Adapter, device: Any, arguments: dict[str, Any], *, stock: bool
    ) -> None:
        self._inner, self._device, self._arguments, self._stock = inner, device, arguments, stock
        self.name = f"{'torch_xla' if stock else 'xla_data'} MpDeviceLoader on {inner.name}"
        self.ours, self.one_shot = inner.ours, inner.one_shot
        self.batches_per_execution = arguments.get("batches_per_execution", 1)

    def epoch(self) -> Batches:
        recorder = _Recorder(self._inner)
        yield from self._stock_epoch(recorder) if self._stock else self._our_epoch(recorder)
        if recorder.error is not None:
            raise recorder.error

    def _stock_epoch(self, recorder: _Recorder) -> Batches:
        from xla_data._devices.activity.stock_loader import TimedParallelLoader

        with closing(TimedParallelLoader(recorder, self._device, **self._arguments)) as loader:
            for batch in loader.per_device_loader(self._device):
                yield batch, recorder.work(loader.uploads.popleft())

    def _our_epoch(self, recorder: _Recorder) -> Batches:
        loader = MpDeviceLoader(recorder, self._device, **self._arguments)
        try:
            batches = iter(loader)
            for batch in batches:
                yield batch, recorder.work(batches._loader._prefetchers[0].last_upload)
        finally:
            loader.close()
            loader._wait_for_abandoned_passes()

    def settings(self) -> dict[str, Any]:
        return self._inner.settings()

    def burst(self) -> int:
        if self._stock:  # it gathers a queue's worth before each upload
            return self._arguments.get("device_prefetch_size", 8)
        return self._inner.burst()

    def variant(self, **arguments: Any) -> Adapter | None:
        inner = self._inner.variant(**arguments)
        return inner and WrappedAdapter(inner, self._device, self._arguments, stock=self._stock)

    def host_side(self) -> tuple[Adapter, Any]:
        return self._inner.host_side()[0], self._arguments.get("input_sharding")

    def stock_pair(self) -> Adapter | None:
        inner = self._inner.stock_pair()
        if inner is None and self._stock:
            return None
        arguments = {name: x for name, x in self._arguments.items() if name != "pad_last"}
        return WrappedAdapter(inner or self._inner, self._device, arguments, stock=True)

    def close(self) -> None:
        self._inner.close()
