"""The public entry point."""

from collections.abc import Callable, Iterable
from typing import Any

from xla_data._bench.isolation import isolate as time_in_isolation
from xla_data._bench.loaders.base import Adapter
from xla_data._bench.loaders.recognise import open_adapter
from xla_data._bench.measuring.measure import Options, measure
from xla_data._bench.report import Report


def benchmark(
    loader: Iterable[Any],
    step: Callable[[Any], object] | None = None,
    *,
    steps: int | None = None,
    step_ms: float | None = None,
    eager: bool = False,
    isolate: bool = False,
) -> Report:
    """Tells whether the device waits, why, and what to change.

    It times the loader alone, the step alone on one batch, and both together. **It really runs
    `step`**, about twice `steps` times, so weights and optimizer state change. The loader stays
    at its position. In a job of several replicas, call it on all of them.

    Args:
        loader: Ours, torch's, an `MpDeviceLoader`, or any iterable of batches.
        step: One training step, given a batch. It need not call `torch_xla.sync()`.
        steps: Steps in each run. By default a run lasts a second or two.
        step_ms: Instead of `step`, simulate a device that takes this long for each batch.
        eager: Run the step's XLA operators one by one, unfused.
        isolate: Also time each stage with nothing else running.
    """
    options = Options(step, steps, step_ms, eager)
    with open_adapter(loader) as adapter:
        return report_on(adapter, options, isolate=isolate)


def report_on(adapter: Adapter, options: Options, *, isolate: bool = False) -> Report:
    result = measure(adapter, options)
    adapter.close()
    if isolate:
        result.isolated = time_in_isolation(adapter, result.batch_device, options.steps)
    return Report(result)
