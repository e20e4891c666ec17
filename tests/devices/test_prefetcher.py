import itertools
import signal
import threading
import weakref

import pytest
import torch

from tests.devices.watching import Recorder, eventually, upload_threads, wait_until_blocked
from xla_data._devices import prefetcher as module
from xla_data._devices.backend import open_backend
from xla_data._devices.prefetcher import Prefetcher
from xla_data._errors import XlaDataError, XlaDataWarning


def tagged(batches):
    return ((batch, number) for number, batch in enumerate(batches))


def test_batches_and_tags_arrive_in_order(device):
    got = list(Prefetcher(tagged(torch.arange(50)), open_backend(device)))
    assert [(batch.item(), tag) for batch, tag in got] == [(n, n) for n in range(50)]
    assert {batch.device.type for batch, _ in got} == {device}
    assert not upload_threads()


@pytest.mark.parametrize(
    ("batch", "bounds", "ahead"),
    [
        (torch.zeros(100, dtype=torch.uint8), {"depth": 3}, 3),
        (torch.zeros(100, dtype=torch.uint8), {"depth": 50, "max_bytes": 250}, 3),
        (torch.zeros(100, dtype=torch.uint8), {"depth": 50, "max_bytes": 1}, 1),
        ({"jpeg": [bytes(50), bytes(50)]}, {"depth": 50, "max_bytes": 400}, 4),
    ],
)
def test_reading_ahead_is_bounded_in_batches_and_bytes(batch, bounds, ahead):
    read = []
    source = ((batch, read.append(n)) for n in itertools.count())
    batches = Prefetcher(source, open_backend("cpu"), **bounds)
    wait_until_blocked(batches)
    assert len(read) == ahead
    next(batches)
    wait_until_blocked(batches)
    assert len(read) == ahead + 1


@pytest.mark.parametrize(
    ("count", "per_step", "expected"),
    [(3, 1, "|0|1|2|"), (4, 2, "|01|23|"), (5, 3, "|012|34|"), (0, 1, "|")],
)
@pytest.mark.parametrize("ahead", [True, False])
def test_steps_end_after_whole_groups_of_batches(count, per_step, expected, ahead):
    backend, options = Recorder(), {"batches_per_execution": per_step, "ahead": ahead}
    for batch, _ in Prefetcher(tagged(range(count)), backend, **options):
        backend.log.append(str(batch))
    assert "".join(backend.log).replace("step", "|") == expected


def test_an_error_comes_in_its_turn_and_the_source_may_carry_on():
    batches = Prefetcher(map(lambda n: (6 // n, None), [3, 2, 0, 1]), open_backend("cpu"))  # noqa: C417
    assert [next(batches)[0], next(batches)[0]] == [2, 3]
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert caught.traceback[-1].name == "<lambda>"
    assert not upload_threads()
    assert list(batches) == [(6, None)]


@pytest.mark.parametrize("how", ["close", "drop"])
def test_stopping_early_frees_the_thread_the_source_and_the_batches(how):
    uploaded, closed = [], []

    class Tracking(Recorder):
        def upload(self, batch):
            uploaded.append(weakref.ref(batch))
            return batch

    def source():
        try:
            while True:
                yield torch.zeros(1), None
        finally:
            closed.append(True)

    batches = Prefetcher(source(), Tracking())
    wait_until_blocked(batches)
    if how == "close":
        batches.close()
        assert list(batches) == []
    else:
        del batches
    assert closed
    assert not upload_threads()
    assert [ref() for ref in uploaded] == [None] * 4


def test_ctrl_c_while_waiting_stops_the_thread_and_is_no_end_of_data():
    release = threading.Event()

    def source():
        eventually(lambda: ready and ready[0]._changed._waiters)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait()
        yield from ()

    ready = []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    batches = Prefetcher(source(), open_backend("cpu"), interrupt=release.set)
    ready.append(batches._feed)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    finally:
        signal.signal(signal.SIGINT, previous)
    eventually(lambda: not upload_threads())
    with pytest.raises(XlaDataError, match="Ctrl-C"):
        next(batches)


@pytest.mark.parametrize("stage", ["read", "upload"])
def test_a_stall_warns_with_the_name_of_its_stage(stage, monkeypatch):
    entered, release, messages = threading.Event(), threading.Event(), []

    def stall(here):
        if here == stage:
            entered.set()
            release.wait()
        return 1

    class Slow(Recorder):
        def upload(self, batch):
            return stall("upload")

    monkeypatch.setenv("XLA_DATA_STALL_SECONDS", "0.01")
    monkeypatch.setattr(
        module.warnings, "warn", lambda text, *_, **__: (messages.append(text), release.set())
    )
    batches = Prefetcher(((stall("read"), None) for _ in range(1)), Slow())
    entered.wait()
    assert next(batches) == (1, None)
    assert f"stage '{stage}'" in messages[0]


@pytest.mark.xla
def test_a_change_of_shape_warns_once_and_names_the_field():
    backend = open_backend("xla")
    batches = [{"label": torch.zeros(2), "text": {"ids": torch.zeros(2, n)}} for n in (3, 3, 4, 5)]
    with pytest.warns(XlaDataWarning) as caught:
        got = [list(Prefetcher(tagged(batches), backend)) for _ in range(2)]
    assert [len(epoch) for epoch in got] == [4, 4]
    (warning,) = caught
    assert "batch['text']['ids'] changed from shape (2, 3)" in str(warning.message)
    assert "label" not in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_the_cpu_does_not_warn_of_shapes():
    assert len(list(Prefetcher(tagged(map(torch.zeros, [1, 2])), open_backend("cpu")))) == 2


@pytest.mark.parametrize("ahead", [True, False])
def test_an_error_comes_in_its_turn_with_or_without_a_thread(ahead):
    batches = Prefetcher(map(divmod, [6, 6, 6], [3, 0, 4]), open_backend("cpu"), ahead=ahead)
    assert next(batches) == (2, 0)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [(1, 2)]
