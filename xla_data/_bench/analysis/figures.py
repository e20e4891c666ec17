"""Turns the raw runs into the figures of a report. docs/benchmark.md defines each one."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from xla_data._bench.analysis import intervals
from xla_data._bench.measuring.measure import Measurement
from xla_data._bench.measuring.runs import Run
from xla_data._cores import host_cores
from xla_data._devices.activity.protocol import Interval
from xla_data._loader.workers import usable_cores
from xla_data._timing import Stage

STAGES: tuple[Stage, ...] = get_args(Stage)
MB = 1e6


@dataclass(frozen=True)
class Idle:
    """The device's idle seconds in the joint run, split by what the host was doing."""

    window: float
    loader: float
    compile: float
    host: float
    set_apart: float
    """Idle seconds of one-off compiles, which are left out of all the others."""

    @property
    def fraction(self) -> float:
        return min(1.0, (self.loader + self.compile + self.host) / self.window)


def recompiles(run: Run) -> list[Interval]:
    """Compiles within one iteration of this loop. Other replicas in the process compile too."""
    edges = [run.window[0], *(record.ended for record in run.records)]
    iterations = [(start - 1e-3, end + 1e-3) for start, end in pairwise(edges)]
    return [c for c in run.observed.compiles if any(a <= c[0] and c[1] <= b for a, b in iterations)]


def idle(run: Run) -> Idle:
    gaps = intervals.gaps(run.observed.executions, run.window)
    compiles = recompiles(run)
    compiling = intervals.seconds(intervals.intersection(gaps, compiles))
    waits = intervals.intersection(
        [(record.asked, record.got) for record in run.records], intervals.gaps(compiles, run.window)
    )
    waiting = intervals.seconds(intervals.intersection(gaps, waits))
    host = max(0.0, intervals.seconds(gaps) - compiling - waiting)
    # A short last batch compiles once in a whole training run, yet would dominate a two-second one.
    if len(compiles) <= 2 and 8 * len(compiles) <= len(run.records):
        return Idle(run.seconds - compiling, waiting, 0.0, host, compiling)
    return Idle(run.seconds, waiting, compiling, host, 0.0)


def stage_seconds(run: Run) -> dict[Stage, float]:
    """Each stage's mean time for one batch, on whichever worker did it."""
    totals = dict.fromkeys(STAGES, 0.0)
    for record in run.records:
        for name, start, end in record.work.spans:
            totals[name] += end - start
    return {name: total / len(run.records) for name, total in totals.items()}


def figures(result: Measurement) -> dict[str, Any]:
    main, joint = result.main, result.together
    gaps = idle(joint) if joint else None
    seconds = gaps.window if gaps else main.seconds
    headline = _rates(main, seconds)
    stepped = filter(None, (result.step_alone, result.untimed, joint))
    late = [interval for run in stepped for interval in recompiles(run)]
    runs = {
        "loader": result.loader_alone and _rates(result.loader_alone),
        "step": result.step_alone and _rates(result.step_alone),
        "together": joint and headline,
    }
    alone = [run.period for run in (result.loader_alone, result.step_alone) if run]
    overlap = min(1.0, max(alone) * len(main.records) / seconds) if len(alone) == 2 else None
    return {
        "samples_per_second": headline["samples_per_second"],
        "megabytes_per_second": headline["megabytes_per_second"],
        "device_idle_fraction": gaps.fraction if gaps else 1.0,
        "idle_causes": gaps
        and {name: getattr(gaps, name) / seconds for name in ("loader", "compile", "host")},
        "idle_method": result.idle_method,
        "compiles": result.warm_up_compiles + len(late),
        "recompiles": len(late),
        "recompile_seconds": intervals.seconds(late),
        "warm_up": {
            "seconds": result.warm_up_seconds,
            "compiles": result.warm_up_compiles,
            "compile_seconds": result.warm_up_compile_seconds,
        },
        "steps": len(main.records),
        "batch_size": max(record.work.samples for record in main.records),
        "first_batch_seconds": result.first_batch_seconds,
        "step_ms": _step_times(main),
        "overlap_efficiency": overlap,
        "cpu_cores": headline["cpu_cores"],
        "host_cores": host_cores(),
        "usable_cores": usable_cores(),
        "peak_memory_bytes": result.peak_memory,
        "cache": _cache(main),
        "stages": _stages(result),
        "waits_ms": _waits(main),
        "training_thread": _training_thread(result),
        "runs": runs,
        "host_needs": _host_needs(result),
    }


def _counts(run: Run) -> Counter[str]:
    total: Counter[str] = Counter()
    for record in run.records:
        total.update(record.work.counts)
    return total


def _rates(run: Run, seconds: float | None = None) -> dict[str, float]:
    seconds = seconds or run.seconds
    return {
        "steps": len(run.records),
        "seconds": seconds,
        "ms_per_step": 1e3 * seconds / len(run.records),
        "samples_per_second": sum(record.work.samples for record in run.records) / seconds,
        "megabytes_per_second": sum(record.work.nbytes for record in run.records) / MB / seconds,
        "cpu_cores": run.cpu_seconds / run.seconds,
    }


def _step_times(run: Run) -> dict[str, float]:
    """Times between the steps' completions: on the device where they can be matched to steps."""
    ends = [record.ended for record in run.records]
    executions = sorted(end for _, end in run.observed.executions)
    each, over = divmod(len(executions), len(ends))
    if each and not over:
        ends = executions[each - 1 :: each]
    ms = np.maximum(np.diff([run.window[0], *ends]), 0) * 1e3
    p50, p90, p99 = np.percentile(ms, [50, 90, 99])
    values = {"mean": ms.mean(), "stdev": ms.std(), "min": ms.min(), "max": ms.max()}
    return {name: float(x) for name, x in (values | {"p50": p50, "p90": p90, "p99": p99}).items()}


def _stages(result: Measurement) -> dict[Stage, dict[str, Any]]:
    # Beside a step, the time in an opaque loader's next() is only the part that is not overlapped.
    run = (result.adapter.opaque and result.loader_alone) or result.main
    costs = stage_seconds(run)
    alone = stage_seconds(result.loader_alone) if result.loader_alone else None
    total = sum(costs.values())
    workers = max(1, result.adapter.settings().get("workers") or 1)
    return {
        name: {
            "ms_per_batch": 1e3 * cost,
            "share": cost / total if total else 0.0,
            "workers": 1 if name == "upload" else workers,
            "without_step_ms": 1e3 * alone[name] if alone else None,
            "isolated_ms": 1e3 * result.isolated[name] if result.isolated else None,
        }
        for name, cost in costs.items()
    }


def _waits(run: Run) -> dict[str, float]:
    """Mean milliseconds in each queue: a batch's wait for upload and for the step, and back."""
    for_upload = for_step = 0.0
    for record in run.records:
        made = [end for name, _, end in record.work.spans if name != "upload"]
        uploads = [start for name, start, _ in record.work.spans if name == "upload"]
        if made and uploads:
            for_upload += max(0.0, uploads[0] - max(made))
        if record.work.spans:
            for_step += max(0.0, record.got - max(end for _, _, end in record.work.spans))
    totals = {
        "batch_for_upload": for_upload,
        "batch_for_step": for_step,
        "step_for_batch": sum(record.got - record.asked for record in run.records),
    }
    return {name: 1e3 * total / len(run.records) for name, total in totals.items()}


def _training_thread(result: Measurement) -> dict[str, float | None]:
    """What the loader takes from each step's thread, apart from waits for data."""
    joint, step, loader = result.together, result.step_alone, result.loader_alone
    handover = float(np.mean([record.handover for record in result.main.records]))
    if not (joint and step and loader and result.options.step):
        return {"handover_ms": 1e3 * handover, "gil_ms": None, "share_kept": None}
    # The loader cannot hold the GIL or a core for longer than it computes. The rest is noise.
    slowdown = _seconds_in_step(joint) - _seconds_in_step(step)
    gil = max(0.0, min(slowdown, loader.cpu_seconds / len(loader.records) - handover))
    share = step.period / (step.period + handover + gil)
    return {"handover_ms": 1e3 * handover, "gil_ms": 1e3 * gil, "share_kept": share}


def _seconds_in_step(run: Run) -> float:
    total = sum(record.ended - record.got for record in run.records)
    return (total - intervals.seconds(recompiles(run))) / len(run.records)


def _cache(run: Run) -> dict[str, Any]:
    counts = _counts(run)
    found: dict[str, Any] = {}
    for name, prefix in (("samples", "cache"), ("files", "file")):
        hits, misses = counts[f"{prefix}_hits"], counts[f"{prefix}_misses"]
        rate = hits / (hits + misses) if hits + misses else None
        found[name] = {"hits": hits, "misses": misses, "hit_rate": rate}
    return found | {"bytes_downloaded": counts["bytes_downloaded"]}


def _host_needs(result: Measurement) -> dict[str, float] | None:
    """What feeding one device at the step's own pace takes, scaled from the loader's run."""
    loader, step = result.loader_alone, result.step_alone
    if loader is None or step is None:
        return None
    step_ms = result.options.step_ms
    seconds = len(loader.records) * (step_ms / 1e3 if step_ms else step.period)
    delivered = sum(record.work.nbytes for record in loader.records)
    return {
        "cores": loader.cpu_seconds / seconds,
        "read_megabytes_per_second": (_counts(loader)["bytes_read"] or delivered) / MB / seconds,
        "upload_megabytes_per_second": delivered / MB / seconds,
    }
