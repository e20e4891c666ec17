"""Each bottleneck is planted, on the CPU and on a real XLA device, and must be named."""

import time
from contextlib import closing

import pytest
import torch

import xla_data as xd
from tests.bench import planted
from tests.bench.planted import BATCH, SLOW, Numbers
from xla_data._devices.activity.recorders import open_activity

STEPS = 8


def measure(loader, step=None, **arguments):
    return xd.benchmark(loader, step, **{"steps": STEPS, **arguments}).to_dict()


def kinds(data):
    return {finding["kind"]: finding["message"] for finding in data["findings"]}


@pytest.fixture
def device():
    import torch_xla

    return torch_xla.device()


@pytest.fixture(params=["ours", "stock pair", "our MpDeviceLoader"])
def on_device(request, device):
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    def build(dataset):
        if request.param == "ours":
            return xd.DataLoader(dataset, BATCH, num_workers=0, device=device)
        wrapper = MpDeviceLoader if request.param == "stock pair" else xd.MpDeviceLoader
        return wrapper(torch.utils.data.DataLoader(dataset, BATCH), device, device_prefetch_size=2)

    return build


@pytest.mark.parametrize("kind", [xd.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("stage", ["read", "transform", "collate"])
def test_a_slow_stage_is_named(kind, stage):
    dataset = Numbers(batch_seconds=SLOW if stage == "read" else 0)
    if stage == "transform":
        dataset = xd.as_dataset(dataset).map(planted.slow_transform)
    collate = planted.slow_collate if stage == "collate" else None
    data = measure(kind(dataset, BATCH, num_workers=2, collate_fn=collate), step_ms=1, steps=4)
    assert data["bottleneck"] == stage
    assert data["stages"][stage]["ms_per_batch"] >= 1e3 * SLOW
    assert data["device_idle_fraction"] > 0.5
    assert data["verdict"]["gain"] > 1


@pytest.mark.parametrize("cause", ["collate_fn", "map"])
def test_building_samples_is_not_blamed_on_reading(cause, tmp_path):
    dataset = planted.wide_records(tmp_path)
    if cause == "map":
        loader = xd.DataLoader(dataset.map(dict), 256, num_workers=0)
    else:
        loader = xd.DataLoader(dataset, 256, num_workers=0, collate_fn=lambda rows: rows[0])
    data = measure(loader)
    fix = data["verdict"]["fix"]
    assert data["bottleneck"] == "collate"
    assert "batched=True" in fix
    assert ("collate_fn" in fix) == (cause == "collate_fn")
    assert "num_workers" not in fix
    assert "Cached" not in fix


def test_time_outside_every_stage_is_not_blamed_on_the_workers():
    def slow_sampler():
        for index in range(99):
            time.sleep(SLOW)
            yield index

    sampler = type("Sampler", (), {"__iter__": lambda self: slow_sampler()})()
    data = measure(torch.utils.data.DataLoader(Numbers(), sampler=sampler), steps=4)
    assert "sampler" in kinds(data)["overhead"]
    assert "num_workers" not in data["verdict"]["fix"]


def test_any_iterable_can_be_measured():
    def batches():
        while True:
            time.sleep(SLOW / 2)
            yield torch.zeros(5, 3)

    data = measure(batches(), step_ms=1)
    assert (data["bottleneck"], data["batch_size"]) == ("read", 5)
    assert any("used up" in note for note in data["notes"])


def test_a_slow_step_on_a_plain_device_is_the_device():
    data = measure([{"x": torch.zeros(2)}] * 5, planted.slow_step)
    assert (data["bottleneck"], data["device"], data["compiles"]) == ("device", "cpu", 0)


def test_without_a_step_the_slowest_stage_is_the_verdict():
    data = measure(planted.stock_loader(collate_fn=planted.slow_collate), steps=4)
    assert (data["bottleneck"], data["device_idle_fraction"]) == ("collate", 1.0)
    assert data["runs"]["step"] is None


@pytest.mark.xla
def test_a_slow_read_starves_an_xla_device(on_device):
    data = measure(on_device(Numbers(batch_seconds=SLOW)), planted.quick_step, steps=6)
    assert data["bottleneck"] == "read"
    assert data["recompiles"] == 0


@pytest.mark.xla
def test_a_slow_upload_is_named(on_device, monkeypatch):
    from torch_xla import _XLAC

    def slow_send(*arguments, send=_XLAC._xla_tensors_from_aten, **keywords):
        time.sleep(SLOW)
        return send(*arguments, **keywords)

    monkeypatch.setattr(_XLAC, "_xla_tensors_from_aten", slow_send)
    data = measure(on_device(Numbers()), planted.quick_step, steps=4)
    assert data["bottleneck"] == "upload"


@pytest.mark.xla
def test_a_busy_xla_device_is_named_and_its_compile_kept_apart(device):
    data = measure(xd.DataLoader(Numbers(), BATCH, device=device), planted.HeavyStep(device))
    assert data["bottleneck"] == "device"
    assert data["compiles"] == data["warm_up"]["compiles"] >= 1
    assert data["findings"] == []


@pytest.mark.xla
def test_python_in_the_step_is_the_host_even_when_the_step_uploads(device):
    def step(batch):
        time.sleep(SLOW)
        return batch["x"].to(device).sum()

    data = measure(planted.stock_loader(), step, steps=6)
    assert data["device"].startswith("xla")
    assert data["bottleneck"] == "host"


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore:.*recompile")
def test_recompiles_are_blamed_on_the_field_that_changes(device):
    batches = [{"label": torch.ones(2), "tokens": torch.ones(2, 311 + n)} for n in range(99)]
    data = measure(xd.MpDeviceLoader(batches, device), lambda b: b["tokens"].cos().sum(1))
    assert data["bottleneck"] == "compile"
    assert data["recompiles"] == STEPS + 2  # two untimed steps come first
    assert list(data["changing_fields"]) == ["batch['tokens']"]
    assert "tokens" in kinds(data)["recompiles"]
    assert "tokens" in data["verdict"]["fix"]


@pytest.mark.xla
def test_shapes_that_change_just_before_the_timed_steps_are_not_hidden(device):
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    batches = [torch.ones(2, 211 + n) for n in range(3)]
    data = measure(MpDeviceLoader(batches, device), lambda batch: batch.cos().sum(1))
    assert (data["warm_up"]["compiles"], data["recompiles"]) == (1, 2)
    assert "[2, 212]" in kinds(data)["recompiles"]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_batches_that_arrive_together_are_measured_in_whole_bursts():
    """Four workers make 5 batches in the time of 8, which would overstate the idle time."""
    loader = xd.DataLoader(Numbers(), BATCH, num_workers=4, executor="thread")
    runs = measure(loader, step_ms=1, steps=5)["runs"]
    assert (runs["loader"]["steps"], runs["together"]["steps"]) == (8, 8)


@pytest.mark.xla
def test_transfers_fallbacks_and_extra_executions_are_flagged(device):
    def step(batch):
        batch["x"].sum().item()
        return torch.unique(batch["x"] * 0).exp()

    found = kinds(measure(xd.DataLoader(Numbers(), BATCH, device=device), step))
    assert set(found) >= {"transfers", "fallbacks", "executions"}
    assert "aten::_unique2" in found["fallbacks"]
    assert "_local_scalar_dense" not in found["fallbacks"]


@pytest.mark.xla
def test_several_batches_per_execution_are_not_cut_up(device):
    loader = xd.DataLoader(Numbers(), BATCH, device=device, batches_per_execution=4)
    report = xd.benchmark(loader, planted.quick_step, steps=16)
    executions = [e for e in report.to_trace()["traceEvents"] if e["name"] == "execute"]
    assert len(executions) == 4


@pytest.mark.xla
def test_eager_runs_each_operator_by_itself_and_is_undone(device):
    from torch_xla.experimental import is_eager_mode

    loader = xd.DataLoader(Numbers(), BATCH, device=device)
    report = xd.benchmark(loader, lambda b: b["x"].sin().cos().exp(), steps=STEPS, eager=True)
    executions = [e for e in report.to_trace()["traceEvents"] if e["name"] == "execute"]
    assert len(executions) >= 3 * STEPS
    assert not is_eager_mode()


@pytest.mark.xla
def test_more_executions_than_torch_xla_keeps_are_all_seen(device):
    batch = {"x": torch.ones(2).to(device)}
    with closing(open_activity(device)) as activity:
        for _ in range(1100):
            time.sleep(0.0005)
            activity.run(planted.quick_step, batch)
            activity.end_step()
        activity.wait()
        assert len(activity.take().executions) == 1100
