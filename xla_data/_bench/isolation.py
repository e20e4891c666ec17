"""Times each stage with nothing else running: no workers, no prefetching and no step."""

from contextlib import closing
from time import monotonic
from typing import Any

import torch

from xla_data._bench.analysis.figures import stage_seconds
from xla_data._bench.loaders.base import Adapter, Cycle
from xla_data._bench.measuring.runs import timed_run
from xla_data._devices.backend import open_backend
from xla_data._timing import Stage

_SECONDS = 1.0
_MOST_BATCHES = 200


def isolate(adapter: Adapter, device: torch.device | None, steps: int | None) -> dict[Stage, float]:
    """Each stage's mean seconds for one batch."""
    serial, sharding = adapter.host_side()
    with closing(serial), closing(Cycle(serial)) as cycle:
        batch, _ = cycle.first()
        enough = None if steps else lambda batches, seconds: batches >= 4 and seconds >= _SECONDS
        run = timed_run(cycle, steps or _MOST_BATCHES, enough=enough)
    if not run.records:
        return {}
    costs = stage_seconds(run)
    if device is not None:
        costs["upload"] = _upload_seconds(batch, device, sharding, min(len(run.records), 16))
    return costs


def _upload_seconds(batch: Any, device: torch.device, sharding: Any, count: int) -> float:
    backend = open_backend(device, sharding)
    backend.upload(batch)
    backend.wait()
    start = monotonic()
    for _ in range(count):
        backend.upload(batch)
    backend.wait()
    return (monotonic() - start) / count
