"""A benchmark leaves the loader as it found it, and passes on the user's errors."""

import multiprocessing
import threading

import pytest
import torch

import xla_data as xd
from tests.bench import planted
from tests.bench.planted import Numbers
from xla_data._errors import UsageError


def values(batches):
    return [batch["x"][:, 0].tolist() for batch in batches]


def test_our_loader_goes_on_from_the_middle_of_its_epoch():
    def loader():
        return xd.DataLoader(Numbers(20), 2, shuffle=True, seed=3)

    reference = loader()
    expected = values(reference) + values(reference)
    measured = loader()
    batches = iter(measured)
    got = values([next(batches), next(batches)])
    state = measured.state_dict()
    xd.benchmark(measured, planted.quick_step, steps=25, isolate=True)
    assert measured.state_dict() == state
    assert got + values(batches) + values(measured) == expected


@pytest.mark.parametrize("endless", [False, True])
def test_a_loader_with_steps_is_measured_and_keeps_its_place(endless):
    def loader():
        dataset = xd.as_dataset(Numbers(20))
        dataset = dataset.stream().map(dict) if endless else dataset
        return xd.DataLoader(dataset, 2, shuffle=True, seed=3, steps=5, num_workers=0)

    measured = loader()
    data = xd.benchmark(measured, planted.quick_step, steps=8, isolate=True).to_dict()
    assert (data["steps"], data["batch_size"]) == (8, 2)
    assert data["stages"]["read"]["isolated_ms"] > 0
    assert values(measured) == values(loader())


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, xd.DataLoader])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffle_is_the_one_that_would_have_come(kind, own_generator):
    def first_epoch(measured):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        loader = kind(Numbers(20), 2, shuffle=True, generator=generator)
        if measured:
            xd.benchmark(loader, lambda batch: torch.rand(3), steps=15)
        return values(loader)

    assert first_epoch(True) == first_epoch(False)


def test_a_stateful_iterable_is_put_back():
    class Counter:
        position = 7

        def __iter__(self):
            while True:
                self.position += 1
                yield torch.ones(1)

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    counter = Counter()
    xd.benchmark(counter, steps=3)
    assert counter.position == 7


class Epochs(torch.utils.data.IterableDataset):
    epoch = 7

    def __iter__(self):
        self.epoch += 1
        return iter([{"x": torch.full((4,), self.epoch)}] * 4)


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, xd.DataLoader])
def test_an_iterable_dataset_keeps_its_own_count_of_epochs(kind):
    loader = kind(Epochs(), 2)
    xd.benchmark(loader, planted.quick_step, steps=5)
    assert values(loader) == [[8, 8], [8, 8]]


def test_replicas_take_equal_numbers_of_steps_whatever_their_speed(monkeypatch):
    monkeypatch.setattr("xla_data._bench.measuring.measure.find_rank", lambda device: (0, 2))
    calls = []
    for loader in (planted.stock_loader(), planted.stock_loader(0.002, num_workers=2)):
        seen = []
        xd.benchmark(loader, seen.append)
        calls.append(len(seen))
    assert calls[0] == calls[1]


class Sharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": torch.full((4,), float(self.shard))} for _ in range(6))


def set_shard(worker):
    torch.utils.data.get_worker_info().dataset.shard = worker + 10


def test_the_step_gets_the_batches_of_a_stock_loader_unchanged():
    seen = []
    loader = torch.utils.data.DataLoader(Sharded(), 3, num_workers=2, worker_init_fn=set_shard)
    xd.benchmark(loader, lambda batch: seen.append(batch.pop("x")[:, 0].tolist()), steps=2)
    assert {tuple(rows) for rows in seen} == {(10, 10, 10), (11, 11, 11)}


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, xd.DataLoader])
def test_a_failing_step_keeps_its_error_and_leaves_no_workers(kind):
    calls = iter(range(8, -1, -1))
    threads, children = set(threading.enumerate()), set(multiprocessing.active_children())
    loader = kind(Numbers(), 2, num_workers=2, persistent_workers=True)
    with pytest.raises(ZeroDivisionError):
        xd.benchmark(loader, lambda batch: 1 / next(calls), steps=3)
    assert set(multiprocessing.active_children()) <= children
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()


class Broken(Numbers):
    def __getitem__(self, index):
        if index == 25:
            raise KeyError("a broken sample")
        return super().__getitem__(index)


@pytest.mark.xla
def test_an_error_that_the_stock_loader_would_swallow_is_raised():
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    loader = MpDeviceLoader(torch.utils.data.DataLoader(Broken(), 2), "xla:0")
    with pytest.raises(KeyError, match="a broken sample"):
        xd.benchmark(loader, steps=20)


@pytest.mark.parametrize(
    ("loader", "arguments", "message"),
    [
        ([], {}, "gave no batch"),
        ("train-*.tfrecord", {}, "got the path"),
        (7, {}, "cannot be iterated"),
        (iter([torch.ones(1)]), {"step": len}, "ran out of batches"),
        ([1], {"steps": 0}, "at least 1"),
        ([1], {"step": "train"}, "Pass a function"),
        ([1], {"step_ms": float("nan")}, "above zero"),
        ([1], {"step": print, "step_ms": 1}, "not both"),
        ([1], {"step": abs, "eager": True}, "runs on cpu"),
    ],
)
def test_what_cannot_be_measured_is_refused(loader, arguments, message):
    with pytest.raises(UsageError, match=message):
        xd.benchmark(loader, **arguments)
