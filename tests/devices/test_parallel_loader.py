"""The interface of torch_xla's loaders, without the ways in which they lose or misplace data."""

import inspect
import itertools
import pickle
import threading
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import xla_data as xd
from tests.devices.watching import eventually, upload_threads
from xla_data import MpDeviceLoader, ParallelLoader, XlaDataError


def values(batches):
    return [batch.tolist() for batch in batches]


class FailsAt:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError(f"sample {index}")
        return index


@pytest.mark.xla
def test_signatures_and_methods_are_torch_xlas():
    from torch_xla.distributed import parallel_loader as stock

    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    iterator = type(iter(MpDeviceLoader([], "xla")))
    for ours in (ParallelLoader, MpDeviceLoader, iterator):
        theirs = getattr(stock, ours.__name__)
        for name, member in vars(theirs).items():
            if not name.startswith("_") or name in ("__iter__", "__len__", "__next__"):
                assert hasattr(ours, name)
                if callable(member):
                    assert described(getattr(ours, name)) == described(member)
        assert ours is iterator or described(ours) == described(theirs)


def test_the_methods_behave(device):
    loader = ParallelLoader(torch.arange(3), [device], batches_per_execution=2)
    batches = loader.per_device_loader(torch.device(device))
    assert (len(batches), loader.per_device_samples(), loader.batches_per_execution) == (3, 3, 2)
    assert values([loader.next_item(device), batches.next(), next(batches)]) == [0, 1, 2]
    assert loader.next_item(device) is None
    (sent,) = loader.send_cpu_data_to_device([{"x": torch.ones(1)}], device)
    assert sent["x"].device.type == device


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_error_is_raised_in_its_turn(device, workers):
    batches = iter(MpDeviceLoader(DataLoader(FailsAt(4), 2, num_workers=workers), device))
    assert values([next(batches), next(batches)]) == [[0, 1], [2, 3]]
    with pytest.raises(KeyError, match="sample 4"):
        next(batches)
    assert values(batches) == [[6, 7]]


def test_a_none_batch_does_not_end_the_epoch(device):
    assert list(MpDeviceLoader([1, None, 3], device)) == [1, None, 3]


@pytest.mark.parametrize("count", [0, 1, 3, 10])
def test_several_devices_get_every_batch(count):
    loader = ParallelLoader(range(count), ["cpu", "meta"])
    hands = [loader.per_device_loader(name) for name in ("cpu", "meta")]
    expected = [list(range(first, count, 2)) for first in (0, 1)]
    assert [len(hand) for hand in hands] == [len(part) for part in expected]
    assert [list(hand) for hand in hands] == expected


def test_reading_one_device_after_the_other_warns_but_does_not_hang():
    loader = ParallelLoader(range(200), ["cpu", "meta"], loader_prefetch_size=2)
    with pytest.warns(UserWarning, match="pile up"):
        first = list(loader.per_device_loader("cpu"))
    assert first == list(range(0, 200, 2))
    assert list(loader.per_device_loader("meta")) == list(range(1, 200, 2))


def test_a_fast_device_waits_for_a_slow_one():
    read, fast = [], []
    source = (read.append(n) or n for n in range(200))
    loader = ParallelLoader(source, ["cpu", "meta"], 0, 1, 2, 2)
    slow = loader.per_device_loader("meta")
    got = [next(slow)]
    thread = threading.Thread(target=lambda: fast.extend(loader.per_device_loader("cpu")))
    thread.start()
    for batch in slow:
        got.append(batch)
        assert len(read) <= 2 * (len(got) + 2 + 2 + 1)
    thread.join()
    assert (fast, got) == (list(range(0, 200, 2)), list(range(1, 200, 2)))


def test_every_device_hears_of_an_error():
    loader = ParallelLoader(DataLoader(FailsAt(3), None), ["cpu", "meta"])
    for name, before in (("cpu", [0, 2]), ("meta", [1])):
        hand = loader.per_device_loader(name)
        assert list(itertools.islice(hand, len(before))) == before
        with pytest.raises(KeyError, match="sample 3"):
            next(hand)


def test_no_batch_waits_for_a_later_one(device):
    taken = threading.Semaphore(0)

    def source():
        for n in range(10):
            yield torch.tensor(n)
            assert taken.acquire(timeout=60)

    got = []
    for batch in MpDeviceLoader(source(), device):
        got.append(batch.item())
        taken.release()
    assert got == list(range(10))


def test_several_transfer_threads_keep_the_order(device):
    loader = MpDeviceLoader(torch.arange(200), device, host_to_device_transfer_threads=2)
    assert values(loader) == list(range(200))


def test_breaks_leave_no_thread_and_no_batch(device):
    made = []

    class Endless:
        def __iter__(self):
            while True:
                made.append(weakref.ref(batch := torch.zeros(4)))
                yield batch

    loader = MpDeviceLoader(Endless(), device)
    for _ in range(50):
        for _ in loader:
            break
        for _ in ParallelLoader(Endless(), [device]).per_device_loader(device):
            break
    assert not upload_threads()
    assert not any(ref() is not None for ref in made)


def test_a_break_stops_the_wrapped_loaders_workers():
    before = set(psutil.Process().children())
    for _ in MpDeviceLoader(DataLoader(range(1000), num_workers=1), "cpu"):
        assert set(psutil.Process().children()) - before
        break
    eventually(lambda: not set(psutil.Process().children()) - before)


def test_tuples_stay_tuples(device):
    (batch,) = MpDeviceLoader([(torch.ones(1), (torch.ones(1), "a"))], device)
    assert (type(batch), type(batch[1]), batch[1][0].device.type) == (tuple, tuple, device)


def test_pad_last_gives_one_shape_and_a_mask(device):
    samples = [{"x": torch.tensor([n, -n]), "name": str(n)} for n in range(7)]
    got = list(MpDeviceLoader(DataLoader(samples, 4), device, pad_last=True))
    assert values(mask for _, mask in got) == [[True] * 4, [True, True, True, False]]
    assert got[1][0]["x"].tolist() == [[4, -4], [5, -5], [6, -6], [6, -6]]
    assert got[1][0]["name"] == ["4", "5", "6", "6"]


def test_pad_last_follows_batchdim():
    source = [torch.zeros(5, 3), torch.zeros(5, 1)]
    got = list(MpDeviceLoader(source, "cpu", batchdim=1, pad_last=True))
    assert (got[1][0].shape, got[1][1].tolist()) == ((5, 3), [True, False, False])


@pytest.mark.xla
def test_a_short_batch_warns_once_over_all_epochs():
    loader = MpDeviceLoader(DataLoader(range(3), 2), "xla")
    with pytest.warns(UserWarning, match="pad_last") as caught:
        assert [values(loader) for _ in range(3)] == [[[0, 1], [2]]] * 3
    assert len(caught) == 1


def test_two_passes_run_side_by_side(device):
    loader = MpDeviceLoader(DataLoader(range(5), None), device)
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(5)]


def test_a_source_may_reuse_its_buffers(device):
    def source():
        batch = {"x": torch.zeros(2), "names": [""]}
        for n in range(30):
            batch["x"].fill_(n)
            batch["names"][0] = str(n)
            yield batch

    got = list(MpDeviceLoader(source(), device))
    assert [(b["x"][0].item(), b["names"]) for b in got] == [(n, [str(n)]) for n in range(30)]


def stateful():
    generator = torch.Generator().manual_seed(0)
    return StatefulDataLoader(range(24), 2, shuffle=True, generator=generator)


@pytest.mark.parametrize("stop", [0, 3, 11])
@pytest.mark.parametrize("asked", ["wrapper", "wrapped", "wrapped after the pass"])
def test_a_checkpoint_resumes_at_the_next_batch(device, stop, asked):
    expected, inner = values(stateful()), stateful()
    loader = MpDeviceLoader(inner, device)
    batches = iter(loader)
    seen = values(itertools.islice(batches, stop))
    eventually(lambda: batches._loader._prefetchers[0].waiting)
    if asked == "wrapped after the pass":
        del batches
    state = (loader if asked == "wrapper" else inner).state_dict()
    resumed = MpDeviceLoader(stateful(), device)
    resumed.load_state_dict(state)
    assert seen + values(resumed) == expected


def test_the_wrapped_loader_gets_its_own_state_back():
    inner = StatefulDataLoader(range(40), 2)
    next(iter(MpDeviceLoader(inner, "cpu")))
    direct = iter(inner)
    for _ in range(15):
        next(direct)
    resumed = StatefulDataLoader(range(40), 2)
    resumed.load_state_dict(inner.state_dict())
    assert next(iter(resumed)).tolist() == [30, 31]
    list(MpDeviceLoader(inner, "cpu"))
    assert "state_dict" not in vars(inner)


def test_the_wrapped_loaders_attributes_show_through_and_it_pickles():
    loader = MpDeviceLoader(DataLoader(range(4), 2), "cpu")
    under_way = iter(loader)
    assert (loader.dataset, loader.batch_size, len(loader)) == (range(4), 2, 2)
    assert not hasattr(loader, "state_dict")
    assert values(pickle.loads(pickle.dumps(loader))) == values(under_way)


@pytest.mark.xla
def test_data_wrapper_and_sample_generator():
    from torch_xla.utils.utils import DataWrapper, SampleGenerator

    class Wrapper(DataWrapper):
        def get_tensors(self):
            return [torch.ones(2), torch.zeros(1)]

        def from_tensors(self, tensors):
            return {"unwrapped": tensors}

    loader = MpDeviceLoader(SampleGenerator((Wrapper(), torch.tensor(7)), 3), "xla")
    got = list(loader)
    assert len(loader) == len(got) == 3
    for wrapped, label in got:
        assert values([*wrapped["unwrapped"], label]) == [[1, 1], [0], 7]
        assert wrapped["unwrapped"][0].device.type == "xla"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ParallelLoader([], "cpu"), "Pass a list"),
        (lambda: ParallelLoader([], ["cpu", "cpu"]), "twice"),
        (lambda: ParallelLoader([], ["cpu"], batches_per_execution=0), "execution is 0"),
        (lambda: ParallelLoader([], ["cpu"]).per_device_loader("meta"), "does not serve"),
        (lambda: list(MpDeviceLoader(["text"], "cpu", pad_last=True)), "no tensor with rows"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(XlaDataError, match=message):
        make()


def test_a_spent_parallel_loader_is_an_error():
    loader = ParallelLoader(range(4), ["cpu", "meta"])
    batches = loader.per_device_loader("cpu")
    assert (next(batches), list(loader.per_device_loader("cpu")), next(batches, None)) == (
        0,
        [2],
        None,
    )
    for again in (lambda: list(batches), lambda: loader.per_device_loader("cpu")):
        with pytest.raises(XlaDataError, match="new one for each epoch"):
            again()
    assert next(loader.per_device_loader("meta")) == 1
    loader.close()
    with pytest.raises(XlaDataError, match="was closed"):
        loader.per_device_loader("meta")


@pytest.mark.xla
def test_inside_torch_xla_s_loader_no_error_is_lost_and_no_state_is_ahead():
    from torch_xla.distributed import parallel_loader

    def wrapped(loader):
        return iter(parallel_loader.MpDeviceLoader(loader, torch.device("xla:0")))

    inverses = xd.as_dataset([2, 1, 0]).map(lambda n: 2 // n)
    batches = wrapped(xd.DataLoader(inverses, num_workers=0))
    assert [next(batches).item(), next(batches).item()] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)

    batches = wrapped(loader := xd.DataLoader(range(3)))
    next(batches)
    with pytest.raises(XlaDataError, match="would skip batches"):
        loader.state_dict()
    assert (len(list(batches)), loader.state_dict()["epoch"]) == (2, 1)
