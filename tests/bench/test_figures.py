"""The arithmetic, on runs whose every timestamp is made up, so the answers are exact."""

import pytest
from torch.utils.data import DataLoader

from xla_data._bench.loaders.base import Work
from xla_data._bench.loaders.recognise import IterableAdapter
from xla_data._bench.loaders.traits import traits
from xla_data._bench.measuring.measure import Measurement, Options
from xla_data._bench.measuring.runs import Run, StepRecord
from xla_data._bench.report import Report
from xla_data._devices.activity.protocol import Observed
from xla_data._timing import Span

STEPS = 20


def made_up(*, wait=0.0, host=0.0, execute=(0, 0), compiling=(), cpu=0.0, handover=0.0, misses=2):
    """Each turn waits, then runs on the host; `execute` is relative to the turn's start."""
    records, executions, compiles, now = [], [], [], 0.0
    for step in range(STEPS):
        counts = {"bytes_read": 3_000_000, "cache_hits": 6, "cache_misses": misses}
        work = Work([Span("read", now, now + wait)], 8, 1_000_000, None, counts)
        executions.append((now + execute[0], now + execute[1]))
        ended = now + wait + host
        if step in compiling:
            compiles.append((ended, ended + 50))
            ended += 50
        records.append(StepRecord(now, now + wait, ended, work, handover))
        now = ended
    return Run((0.0, now), records, cpu, Observed(executions, compiles))


def figures(together, loader=None, step=None, options=None, settings=None):
    adapter = IterableAdapter([])
    adapter.settings = lambda: settings or {}
    result = Measurement(adapter, options or Options(print), 0.0, {}, None, "xla:0")
    result.together = together
    result.loader_alone = loader or made_up(wait=0.1)
    result.step_alone = step or made_up(host=1.0)
    return Report(result).to_dict()


def test_waiting_in_next_is_not_idle_time_while_the_device_executes():
    data = figures(made_up(wait=0.6, host=0.4, execute=(0.0, 1.0)))
    assert data["waits_ms"]["step_for_batch"] == pytest.approx(600)
    assert data["device_idle_fraction"] == pytest.approx(0, abs=1e-9)
    assert data["bottleneck"] == "device"


def test_queued_executions_are_counted_once():
    run = made_up(wait=3.0, host=1.0, execute=(3.0, 4.0))
    run.observed.executions.extend(list(run.observed.executions))
    assert figures(run)["device_idle_fraction"] == pytest.approx(0.75)


def test_rates_gain_and_needs_of_a_starved_device():
    joint = made_up(wait=3.0, host=1.0, execute=(3.0, 4.0))
    data = figures(joint, made_up(wait=3.0, cpu=2.5 * STEPS), options=Options(step_ms=1000))
    assert data["samples_per_second"] == pytest.approx(2)
    assert data["megabytes_per_second"] == pytest.approx(0.25)
    assert data["overlap_efficiency"] == pytest.approx(0.75)
    assert data["step_ms"]["p99"] == pytest.approx(4000)
    assert data["step_ms"]["stdev"] == pytest.approx(0, abs=1e-6)
    assert data["cache"]["samples"]["hit_rate"] == 0.75
    assert (data["bottleneck"], data["verdict"]["gain"]) == ("read", pytest.approx(4))
    assert data["host_needs"] == pytest.approx(
        {"cores": 2.5, "read_megabytes_per_second": 3, "upload_megabytes_per_second": 1}
    )


def test_a_slow_host_does_not_hide_a_slower_loader():
    joint = made_up(wait=2.0, host=3.0, execute=(4.9, 5.0))
    assert figures(joint, made_up(wait=5.0), made_up(host=3.0))["bottleneck"] == "read"
    assert figures(joint, made_up(wait=2.0), made_up(host=3.0))["bottleneck"] == "host"


def test_a_one_off_compile_is_kept_apart_but_repeated_ones_are_the_verdict():
    once = figures(made_up(host=1.0, execute=(0.0, 1.0), compiling=[7]))
    assert (once["bottleneck"], once["recompiles"]) == ("device", 1)
    assert once["samples_per_second"] == pytest.approx(8)
    often = figures(made_up(host=1.0, execute=(0.0, 1.0), compiling=range(0, STEPS, 2)))
    assert (often["bottleneck"], often["recompiles"]) == ("compile", 10)
    assert often["verdict"]["gain"] == pytest.approx(26)


def settings(**changes):
    return {"executor": "process", "workers": 2, **traits(DataLoader([1])), **changes}


def test_the_time_taken_from_the_training_thread_leaves_out_waits_for_data(monkeypatch):
    monkeypatch.setattr("xla_data._bench.analysis.figures.usable_cores", lambda: 2)
    joint = made_up(wait=0.2, host=1.5, handover=0.1)
    data = figures(joint, made_up(wait=0.7, cpu=0.7 * STEPS), settings=settings(executor="thread"))
    assert data["training_thread"] == pytest.approx(
        {"handover_ms": 100, "gil_ms": 500, "share_kept": 1 / 1.6}
    )
    assert 'executor="process"' in data["verdict"]["fix"]


@pytest.mark.parametrize(
    ("cores", "used", "batch_seconds", "loader", "said", "unsaid"),
    [
        (2, 1.5, 1, {}, "will not help", "num_workers"),
        (8, 1.9, 1, {}, "num_workers=8 ", "GIL"),
        (2, 0.1, 1, {}, "num_workers=8 ", "will not help"),
        (8, 1.0, 1, {"executor": "thread"}, 'executor="process"', "num_workers"),
        (8, 1.9, 1, {"native": True, "tunes_workers": True}, "CachedDataset", "num_workers"),
        (8, 1.9, 1, {"native": True, "dataset": "ours"}, "num_workers unset", "num_workers="),
        (2, 1.9, 0.002, {}, "fewer bytes", "CachedDataset"),
        (2, 1.9, 1, {"cached": True}, "fewer bytes", "CachedDataset"),
        (8, 1.9, 1, {"iterable": True}, "get_worker_info", "CachedDataset"),
    ],
)
def test_only_what_can_help_is_advised(
    cores, used, batch_seconds, loader, said, unsaid, monkeypatch
):
    monkeypatch.setattr("xla_data._bench.analysis.figures.usable_cores", lambda: cores)
    run = made_up(wait=batch_seconds, cpu=used * batch_seconds * STEPS, misses=0)
    data = figures(run, run, made_up(host=1e-4), settings=settings(**loader))
    assert said in data["verdict"]["fix"]
    assert unsaid not in data["verdict"]["fix"]
