import time
from types import SimpleNamespace

import pytest
import torch

import xla_data as xd
from tests.bench import planted
from tests.support.fresh import run_reporting
from xla_data._devices.activity.recorders import open_activity


@pytest.fixture(scope="module")
def found():
    return run_reporting("-m", "tests.bench.replicas", devices=2)


@pytest.mark.xla
def test_replicas_in_one_process_each_get_their_own_idle_time(found):
    busy, starved = found["replica 0"], found["replica 1"]
    assert [(d["rank"], d["world_size"]) for d in (busy, starved)] == [(0, 2), (1, 2)]
    assert (busy["bottleneck"], starved["bottleneck"]) == ("device", "read")


@pytest.mark.xla
def test_executions_are_seen_under_spmd(found):
    assert "SPMD over 2" in found["fed"]["device"]
    assert (found["fed"]["bottleneck"], found["starved"]["bottleneck"]) == ("device", "read")


@pytest.mark.xla
def test_our_stages_appear_in_the_xla_profile(tmp_path):
    import torch_xla.debug.profiler as xp

    dataset = xd.as_dataset(planted.Numbers(8)).map(dict)
    xp.start_trace(tmp_path)
    try:
        list(xd.DataLoader(dataset, 2, executor="thread", num_workers=1, device="xla"))
    finally:
        xp.stop_trace()
    profile = next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    for stage in ("read", "transform", "collate", "upload"):
        assert f"xla_data.{stage}".encode() in profile


def test_a_stream_device_is_timed_by_its_events_not_by_the_call(monkeypatch):
    """A mock of torch.cuda, whose clock moves only when a kernel is queued."""
    clock = SimpleNamespace(ms=0.0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.ms = clock.ms

        def synchronize(self): ...

        def elapsed_time(self, later):
            return later.ms - self.ms

    def step(ms):
        clock.ms += ms

    module = SimpleNamespace(Event=Event, current_stream=str)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    activity = open_activity(torch.device("cuda:0"))
    activity.run(step, 3000)
    clock.ms += 1000
    activity.run(step, 2000)
    activity.wait()
    first, second = activity.take().executions
    assert [t - first[0] for t in (*first, *second)] == pytest.approx([0, 3, 4, 6])
    assert second[1] <= time.monotonic()
