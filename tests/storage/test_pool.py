"""The I/O pool: nesting, the byte budget, cancelling, forks and the threads' end."""

import multiprocessing
import threading
from concurrent.futures import CancelledError

import pytest

from xla_data import _parallel
from xla_data._parallel import cancellation, in_parallel, read_ahead, submit


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(_parallel, "_pool", _parallel._Pool())
    monkeypatch.setattr(_parallel, "MAX_THREADS", 4)
    monkeypatch.setattr(_parallel, "BUDGET_BYTES", 100)
    monkeypatch.setattr(_parallel, "_IDLE_SECONDS", 0.05)


def test_tasks_that_wait_for_their_own_tasks_finish_and_the_threads_end():
    def leaves(depth):
        if depth == 0:
            return 1
        if depth % 2:
            return sum(in_parallel(leaves, [depth - 1] * 5, 5))
        return sum(read_ahead(leaves, [depth - 1] * 5, 60))

    before = set(threading.enumerate())
    assert [task.result() for task in [submit(leaves, 4, size=100) for _ in range(3)]] == [625] * 3
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_queued_tasks_start_only_within_the_budget_but_a_needed_one_never_waits():
    started, finish = threading.Semaphore(0), threading.Event()
    tasks = [submit(lambda: (started.release(), finish.wait(30)), size=40) for _ in range(3)]
    assert [started.acquire(timeout=seconds) for seconds in (30, 30, 0.1)] == [True, True, False]
    assert submit(lambda: "needed", size=500).result() == "needed"
    finish.set()
    assert started.acquire(timeout=30)
    assert all(task.result()[1] for task in tasks)


def test_cancelling_drops_a_queued_task_and_reaches_nested_ones():
    started, ran = threading.Event(), []

    def inner():
        started.set()
        return cancellation().wait(30)

    outer = submit(lambda: submit(inner).result(), size=100)
    queued = submit(ran.append, 1, size=100)
    assert started.wait(30)
    queued.cancel()
    outer.cancel()
    assert outer.result() is True
    with pytest.raises(CancelledError):
        queued.result()
    assert not ran


def test_the_first_failure_in_order_is_raised_and_stops_the_rest():
    stop, later_failed = threading.Event(), threading.Event()

    def call(number):
        if number == 0:
            assert later_failed.wait(30)
        later_failed.set()
        raise KeyError(number)

    with pytest.raises(KeyError, match="0"):
        in_parallel(call, range(100), 2, stop)
    assert stop.is_set()


def test_a_forked_child_can_finish_what_its_parent_began():
    started, finish = threading.Event(), threading.Event()

    def call():
        if multiprocessing.parent_process() is None:
            started.set()
            finish.wait(30)
        return 7

    def child():
        assert task.result() == submit(call, size=100).result() == 7

    task = submit(call, size=100)
    assert started.wait(30)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    finish.set()
    assert process.exitcode == 0
