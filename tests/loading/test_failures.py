"""Never silent, never stuck, and nothing left behind."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
import weakref

import psutil
import pytest
import torch

import xla_data as xd
from tests.loading.samples import Counting, Numbers, Ours, helpers
from tests.support.fresh import run_reporting
from xla_data._loader import tuner

EVERYWHERE = [
    {},
    {"device": "cpu"},
    {"executor": "thread", "num_workers": 3},
    {"num_workers": 2},
    {"num_workers": 2, "device": "cpu"},
]


@pytest.fixture(autouse=True)
def _nothing_is_left_without_the_collectors_help():
    gc.collect()
    before = helpers()
    gc.disable()
    yield
    left = helpers() - before
    gc.enable()
    assert not left


def raising(error, at=5):
    def misread(index):
        if index == at:
            raise error

    return misread


@pytest.mark.parametrize("options", EVERYWHERE)
def test_an_exception_arrives_in_order_with_its_type_and_traceback(options):
    seen, before = [], helpers()
    with pytest.raises(KeyError, match="lost") as caught:  # noqa: PT012
        for batch in xd.DataLoader(Numbers(20, raising(KeyError("lost"))), 2, **options):
            seen += batch.tolist()
    assert seen == [0, 1, 2, 3]
    assert "in misread" in "".join(traceback.format_exception(caught.value))
    assert helpers() <= before


@pytest.mark.parametrize("options", EVERYWHERE)
@pytest.mark.parametrize("at", [0, 2])
def test_a_loop_may_skip_a_failed_batch_as_under_torch(options, at):
    batches = iter(xd.DataLoader(Numbers(5, raising(OSError(), at)), **options))
    assert [next(batches).item() for _ in range(at)] == list(range(at))
    with pytest.raises(OSError):  # noqa: PT011
        next(batches)
    assert [batch.item() for batch in batches] == list(range(at + 1, 5))


def test_an_exception_that_does_not_pickle_keeps_its_type_and_contents():
    class Odd(Exception):
        def __init__(self, path, *, code):
            super().__init__(f"{path} gave {code}")
            self.code, self.lock, self.__notes__ = code, threading.Lock(), ["a note"]

    with pytest.raises(Odd, match="a gave 7") as caught:
        list(xd.DataLoader(Numbers(9, raising(Odd("a", code=7))), num_workers=1))
    assert (caught.value.code, caught.value.__notes__) == (7, ["a note"])


@pytest.mark.parametrize("options", EVERYWHERE)
def test_a_stray_stop_iteration_does_not_end_the_epoch_quietly(options):
    with pytest.raises(xd.XlaDataError, match="raised StopIteration"):
        list(xd.DataLoader(Numbers(9, raising(StopIteration())), **options))


@pytest.mark.parametrize("options", EVERYWHERE)
def test_a_batch_of_none_is_a_batch(options):
    assert list(xd.DataLoader(Numbers(3), collate_fn=lambda _: None, **options)) == [None] * 3


@pytest.mark.parametrize("options", EVERYWHERE)
def test_a_samplers_exception_arrives_in_order(options):
    batches = iter(xd.DataLoader(Numbers(9), sampler=(6 // i for i in (3, 2, 0)), **options))
    assert [next(batches).item(), next(batches).item()] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.raises(xd.XlaDataError, match="closed before its end"):
        next(batches)


def test_a_failure_of_worker_init_fn_is_raised():
    with pytest.raises(ImportError, match="no driver"):
        list(
            xd.DataLoader(
                Numbers(4), num_workers=2, worker_init_fn=raising(ImportError("no driver"), 1)
            )
        )


def test_a_batch_that_cannot_leave_its_worker_is_explained():
    with pytest.raises(xd.XlaDataError, match="does not pickle"):
        list(xd.DataLoader(Numbers(4), num_workers=1, collate_fn=lambda _: threading.Lock()))


@pytest.mark.parametrize(
    ("die", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"), (lambda: os._exit(3), "code 3")],
)
@pytest.mark.parametrize("options", [{}, {"device": "cpu", "persistent_workers": True}])
def test_a_dead_worker_is_reported_after_the_batches_before_it(die, message, options):
    dataset = Numbers(9, lambda index: index == 3 and die())
    batches = iter(xd.DataLoader(dataset, num_workers=2, **options))
    assert [next(batches).item() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(RuntimeError, match=rf"worker 1 \(pid \d+\) exited .*'read'.*{message}"):
        next(batches)


def test_sys_exit_in_a_worker_does_not_end_the_program_quietly():
    with pytest.raises(RuntimeError, match=r"worker 0 exited unexpectedly.*sys\.exit\(0\)"):
        list(xd.DataLoader(Numbers(4, lambda _: sys.exit(0)), num_workers=1))


@pytest.fixture
def gate():
    event, before = multiprocessing.Event(), helpers()
    yield event
    for thread in helpers() - before:
        if isinstance(thread, threading.Thread):
            event.set()
            thread.join()


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"num_workers": 1}])
def test_timeout_raises(options, gate):
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds") as caught:
        list(xd.DataLoader(Numbers(9, lambda _: gate.wait()), timeout=0.2, **options))
    assert isinstance(caught.value, TimeoutError)
    assert isinstance(caught.value, xd.XlaDataError)


def test_timeout_covers_a_stuck_upload(gate, monkeypatch):
    loader = xd.DataLoader(torch.utils.data.TensorDataset(torch.ones(9)), timeout=1, device="cpu")
    monkeypatch.setattr(loader._backend, "upload", lambda _: gate.wait())
    batches = iter(loader)
    with pytest.raises(TimeoutError, match=r"timed out after 1 seconds.*'upload'"):
        next(batches)
    with pytest.raises(xd.XlaDataError, match="closed before its end"):
        next(batches)


@pytest.mark.parametrize("options", EVERYWHERE)
def test_a_stall_warns_with_the_stages_name_and_the_pass_goes_on(options, gate, monkeypatch):
    def collate_fn(samples):
        stalling.set()
        gate.wait()
        return samples

    def show(message, *_):
        messages.append(str(message))
        gate.set()

    messages, stalling = [], multiprocessing.Event()
    monkeypatch.setenv("XLA_DATA_STALL_SECONDS", "0.5")
    loader = xd.DataLoader(Numbers(1), collate_fn=collate_fn, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 and later warn of a fork beside threads.
        warnings.filterwarnings("always", "No batch")
        warnings.showwarning = show
        batches = iter(loader)
        assert "num_workers" not in options or stalling.wait(60)
        assert list(batches) == [[0]]
    assert "stalled in the stage 'collate'" in messages[0]
    forked = "executor" not in options and "num_workers" in options
    assert ("executor='thread'" in messages[0]) == (
        forked and multiprocessing.get_start_method() == "fork"
    )


@pytest.mark.parametrize("options", EVERYWHERE)
@pytest.mark.parametrize("make", [Numbers, Counting, lambda n: Ours(n, runs_python=True)])
def test_break_leaves_nothing(make, options):
    before = helpers()
    loader = xd.DataLoader(make(100), 2, **options)
    for _ in loader:
        assert helpers() - before
        break
    assert helpers() <= before


@pytest.mark.parametrize("options", [*EVERYWHERE, {"num_workers": 1, "persistent_workers": True}])
def test_close_ends_a_live_pass_and_the_loader_still_works(options):
    before = helpers()
    loader = xd.DataLoader(Numbers(50), **options)
    batches = iter(loader)
    next(batches)
    loader.close()
    assert helpers() <= before
    with pytest.raises(xd.XlaDataError, match="closed before its end"):
        next(batches)
    assert len(list(loader)) == 50


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_ctrl_c_while_waiting_leaves_nothing(options, gate):
    def interrupt(index):
        if index == 1:
            asking.wait()
            os.kill(parent, signal.SIGINT)
            gate.wait()

    before, parent, asking = helpers(), os.getpid(), multiprocessing.Event()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    batches = iter(xd.DataLoader(Numbers(9, interrupt), **options))
    next(batches)

    def once_the_loop_waits():
        while not batches._epoch._pipeline.waited():
            threading.Event().wait(0.01)
        asking.set()

    waker = threading.Thread(target=once_the_loop_waits, daemon=True)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        waker.start()
        next(batches)
    signal.signal(signal.SIGINT, previous)
    assert helpers() <= before or options


ENDINGS = """
import multiprocessing, os, sys, time, torch, xla_data as xd
from tests.support.fresh import report

class Large:
    def __len__(self): return 1000
    def __getitem__(self, index):
        time.sleep(1000 * (index > 2 and stuck))
        return torch.zeros(100_000)

stuck = os.fork() == 0
loader = xd.DataLoader(Large(), num_workers=2, persistent_workers=True, device="cpu")
batches = iter(loader)
next(batches)
pids = [child.pid for child in multiprocessing.active_children()]
named = [line for pid in pids for line in open(f"/proc/{pid}/maps") if "/dev/shm" in line]
report(**{f"pids {stuck}": pids, f"named {stuck}": named})
if stuck:
    os.kill(os.getpid(), 9)
threads = iter(xd.DataLoader(Large(), executor="thread", device="cpu"))
next(threads)
os.wait()
"""


def test_workers_end_with_a_parent_that_exits_or_is_killed_and_name_no_memory():
    # It returns once the last process has closed the output that all of them share.
    found = run_reporting("-c", ENDINGS)
    assert found["named True"] == found["named False"] == []
    pids = found["pids True"] + found["pids False"]
    assert len(pids) == 4
    alive = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    for process in psutil.wait_procs(alive, timeout=2)[1]:
        assert process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("options", EVERYWHERE[1:3])
def test_no_batch_outlives_fifty_epochs_and_fifty_abandoned_iterators(options):
    made = []

    def collate_fn(samples):
        batch = torch.tensor(samples)
        made.append(weakref.ref(batch))
        return batch

    loader = xd.DataLoader(Numbers(12), 2, collate_fn=collate_fn, **options)
    for _ in range(50):
        assert sum(1 for _ in loader) == 6
        next(iter(loader))
    assert len(made) >= 350
    assert not any(batch() is not None for batch in made)


@pytest.mark.parametrize("persistent", [True, False])
def test_memory_and_descriptors_are_flat_over_passes_with_worker_processes(persistent):
    def usage():
        family = [
            psutil.Process(),
            *(psutil.Process(h.pid) for h in helpers() if hasattr(h, "pid")),
        ]
        return sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)

    def epochs_and_abandoned_iterators(count):
        for _ in range(count):
            assert sum(batch.sum() for batch in loader) == 4 * 2**18
            next(iter(loader))

    dataset = [torch.ones(2**18)] * 4
    with xd.DataLoader(dataset, num_workers=1, persistent_workers=persistent) as loader:
        epochs_and_abandoned_iterators(50 if persistent else 3)
        memory, descriptors = usage()
        epochs_and_abandoned_iterators(50)  # 350 MB of batches
        assert usage()[0] < memory + 30e6
        assert usage()[1] <= descriptors + 6


@pytest.mark.parametrize(("max_bytes", "most"), [(2**30, 16), (3 * 4000, 3)])
def test_loading_ahead_is_bounded_in_batches_and_in_bytes(monkeypatch, max_bytes, most):
    monkeypatch.setattr(tuner, "MAX_BYTES", max_bytes)
    reached = threading.Event()
    dataset = Numbers(100, lambda index: index == most and reached.set())
    options = {"executor": "thread", "num_workers": 2, "prefetch_factor": 8}
    batches = iter(xd.DataLoader(dataset, collate_fn=lambda _: torch.zeros(1000), **options))
    next(batches)
    assert reached.wait(60)
    threading.Event().wait(0.1)  # Time to overrun; on a slow machine the test only weakens.
    batches.close()
    assert max(dataset.read) == most
