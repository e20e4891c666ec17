"""Running totals of what a loader has handed over. Keeping them never touches the device."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, get_args

from xla_data._loader.tuner import Tuner
from xla_data._sources.protocol import Outcome
from xla_data._timing import RawSpan, Stage


class Handover(NamedTuple):
    """All that is known of one batch, for the benchmark's timeline."""

    spans: list[RawSpan]
    counts: dict[str, int]
    worker: Hashable
    samples: int
    nbytes: int
    asked: float
    delivered: float


class Stats:
    def __init__(self) -> None:
        self.executor: str | None = None
        self._tuner: Tuner | None = None
        self.observer: Callable[[Handover], None] | None = None
        """Hears of each batch as it is handed over, on the training loop's thread."""
        self._writer: Any = None
        self._every = 0
        self._logged: dict[str, Any] = {}
        self._batches = self._samples = self._bytes = self._ready = 0
        self._seconds = self._wait = 0.0
        self._first_batch: float | None = None
        self._stages = dict.fromkeys(get_args(Stage), 0.0)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def describe(self, executor: str, tuner: Tuner) -> None:
        self.executor, self._tuner = executor, tuner

    def add(self, outcome: Outcome, since: float, asked: float, now: float, ready: int) -> None:
        """Books a batch. `since` is when its pass began, or handed over the batch before."""
        self._batches += 1
        self._samples += outcome.samples
        self._bytes += outcome.nbytes
        self._seconds += now - since
        self._wait += now - asked
        self._ready += ready
        stages = self._stages
        for name, start, end in outcome.spans:
            stages[name] += end - start
        for counter, amount in outcome.counts.items():
            self._counts[counter] += amount
        if self._first_batch is None:
            self._first_batch = now - since
        if self.observer is not None:
            o = outcome
            self.observer(Handover(o.spans, o.counts, o.worker, o.samples, o.nbytes, asked, now))
        if self._every and self._batches % self._every == 0:
            self._log()

    def summary(self) -> dict[str, Any]:
        seconds = self._seconds or float("inf")
        return {
            "executor": self.executor,
            "workers": self._tuner.workers if self._tuner else 0,
            "prefetch": self._tuner.prefetch if self._tuner else 0,
            "batches": self._batches,
            "samples": self._samples,
            "bytes": self._bytes,
            "seconds": self._seconds,
            "samples_per_second": self._samples / seconds,
            "first_batch_seconds": self._first_batch,
            "wait_seconds": self._wait,
            "wait_fraction": self._wait / seconds,
            "ready_on_device": self._ready / max(1, self._batches),
            "stage_seconds": dict(self._stages),
            "counts": dict(self._counts),
        }

    def log_to(self, writer: Any, every: int) -> None:
        self._writer, self._every = writer, every if writer is not None else 0
        self._logged = self.summary()

    def _log(self) -> None:
        """Writes figures for the batches since the last call: totals would hide a slow spell."""
        before, now = self._logged, self.summary()
        self._logged = now
        batches = now["batches"] - before["batches"]
        seconds = now["seconds"] - before["seconds"] or float("inf")
        scalars = {
            "samples_per_second": (now["samples"] - before["samples"]) / seconds,
            "megabytes_per_second": (now["bytes"] - before["bytes"]) / seconds / 1e6,
            "wait_fraction": (now["wait_seconds"] - before["wait_seconds"]) / seconds,
        }
        for name, total in now["stage_seconds"].items():
            scalars[f"{name}_ms"] = (total - before["stage_seconds"][name]) / batches * 1000
        for name, total in now["counts"].items():
            scalars[name] = total - before["counts"].get(name, 0)
        for name, value in scalars.items():
            self._writer.add_scalar(f"data/{name}", value, now["batches"])
