"""The process's one pool of I/O threads, and the budget of bytes that its tasks may hold.

Whoever asks for the result of a task that has not started runs it. So tasks may wait for tasks of
their own without deadlock, and what is needed now never queues behind what is fetched ahead.
"""

import atexit
import contextlib
import ctypes
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

BUDGET_BYTES = 96 << 20
MAX_THREADS = 48
_IDLE_SECONDS = 1.0
_EXIT_SECONDS = 1.0
_FIRST_WINDOW = 4
_WIDEST_WINDOW = 16

# glibc keeps freed buffers in the arena of each thread that made one, so over a long read memory
# creeps up to the sum of all the arenas' peaks. Other C libraries neither need nor have this.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)
# Trimmed pages must be faulted in again: trimming every 32 MiB would double a read's CPU cost.
_TRIM_EVERY_BYTES = 256 << 20

_current: "ContextVar[Task[Any] | None]" = ContextVar("xla_data_task", default=None)
_NEVER = threading.Event()


def cancellation() -> threading.Event:
    """Is set when the task that calls this is cancelled. Outside a task, it never is."""
    task = _current.get()
    return _NEVER if task is None else task._cancelled


class Task(Generic[_Result]):
    """One call, which a pool thread makes unless `result` or `cancel` comes first."""

    def __init__(self, call: Callable[[], _Result], size: int, parent: "Task[Any] | None") -> None:
        self._call: Callable[[], _Result] | None = call
        self._size = size
        self._pool = _pool
        self._parent = parent
        self._children: set[Task[Any]] = set()
        self._cancelled, self._done = threading.Event(), threading.Event()
        self._value: _Result | None = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the task has ended. Unlike `result`, this never runs it."""
        return self._done.wait(seconds)

    def result(self) -> _Result:
        if not self.done() and self._pool is not _pool:
            # The thread that had this task did not come along into the forked child.
            return cast(Callable[[], _Result], self._call)()
        if not self.done() and self._pool.take(self):
            self._run()
        self._done.wait()
        if self._error is not None:
            raise self._error
        return cast(_Result, self._value)

    def cancel(self) -> None:
        """Drops the task, or asks it and its own tasks to stop. It does not wait for that."""
        if self._pool is not _pool:
            return
        self._cancelled.set()
        if self._pool.take(self):
            self._run()
        for child in list(self._children):
            child.cancel()

    def _run(self) -> None:
        token = _current.set(self)
        try:
            if self._cancelled.is_set() or self._call is None:
                raise CancelledError
            self._value = self._call()
        except BaseException as error:
            self._error = error
        finally:
            _current.reset(token)
            self._pool.finish(self)
            self._done.set()
            self._call = None


class _Pool:
    def __init__(self) -> None:
        # Reentrant, since the collector may close a reader while this is held.
        self._changed = threading.Condition(threading.RLock())
        # Tasks without a size need no budget, so they do not queue behind those that wait for it.
        self._unsized: OrderedDict[Task[Any], None] = OrderedDict()
        self._sized: OrderedDict[Task[Any], None] = OrderedDict()
        self._running: set[Task[Any]] = set()
        self._threads: set[threading.Thread] = set()
        self._idle = self._readers = 0
        self._running_bytes = self._ahead_bytes = self._untrimmed_bytes = 0
        self._exiting = False

    def add(self, task: Task[Any]) -> None:
        with self._changed:
            (self._sized if task._size else self._unsized)[task] = None
            if task._parent is not None:
                task._parent._children.add(task)
            self._wake()
        if task._parent is not None and task._parent._cancelled.is_set():
            task.cancel()

    def take(self, task: Task[Any]) -> bool:
        """Whether the caller is the one to run `task`."""
        with self._changed:
            queue = self._sized if task._size else self._unsized
            if task not in queue:
                return False
            del queue[task]
            self._running.add(task)
            self._running_bytes += task._size
            self._wake()
            return True

    def finish(self, task: Task[Any]) -> None:
        with self._changed:
            self._running.discard(task)
            self._running_bytes -= task._size
            self._untrimmed_bytes += task._size
            if task._parent is not None:
                task._parent._children.discard(task)
                task._parent = None
            self._wake()
            if trim := self._untrimmed_bytes >= _TRIM_EVERY_BYTES:
                self._untrimmed_bytes = 0
        if trim:
            _malloc_trim(ctypes.c_size_t(0))

    def count_readers(self, change: int) -> None:
        with self._changed:
            self._readers += change

    def reserve(self, size: int, held: int) -> bool:
        """Grants bytes to a reader that holds `held`: always its first, then up to a fair share."""
        with self._changed:
            fits = self._ahead_bytes + self._running_bytes + size <= BUDGET_BYTES
            if granted := held == 0 or (fits and held < BUDGET_BYTES / self._readers):
                self._ahead_bytes += size
                self._untrimmed_bytes += size
            return granted

    def release(self, size: int) -> None:
        with self._changed:
            self._ahead_bytes -= size
            self._wake()

    def _startable(self) -> Task[Any] | None:
        task = next(iter(self._unsized or self._sized), None)
        if task is None or self._exiting:
            return None
        # A paused reader keeps its bytes for as long as it likes, so it cannot claim them all.
        budget = BUDGET_BYTES - min(self._ahead_bytes, BUDGET_BYTES // 2)
        fits = self._running_bytes == 0 or self._running_bytes + task._size <= budget
        return task if fits or not task._size else None

    def _wake(self) -> None:
        """Gets one thread going. As it takes its task, it does the same for the next task."""
        if self._startable() is None:
            return
        if self._idle:
            self._changed.notify()
        elif len(self._threads) < MAX_THREADS:
            # A daemon, since a stalled request must not hold up the program's exit.
            thread = threading.Thread(target=self._work, name="xla_data-io", daemon=True)
            with contextlib.suppress(RuntimeError):  # Without threads, `result` runs the task.
                thread.start()
                self._threads.add(thread)
                self._idle += 1

    def _work(self) -> None:
        while True:
            with self._changed:
                task = self._changed.wait_for(self._startable, _IDLE_SECONDS)
                self._idle -= 1
                if task is None:
                    self._threads.discard(threading.current_thread())
                    return
                mine = self.take(task)
            if mine:
                task._run()
            del task
            with self._changed:
                self._idle += 1

    def shut_down(self) -> None:
        with self._changed:
            self._exiting = True
            running = list(self._running)
        for task in running:
            task.cancel()
        deadline = time.monotonic() + _EXIT_SECONDS
        for task in running:
            task.wait(max(0.0, deadline - time.monotonic()))


_pool = _Pool()


def _replace_pool() -> None:
    global _pool
    _pool = _Pool()
    _current.set(None)


os.register_at_fork(after_in_child=_replace_pool)
# A daemon thread that returns from native code into a dying interpreter aborts the process.
atexit.register(lambda: _pool.shut_down())


def submit(
    fn: Callable[..., _Result], *args: Any, size: int = 0, detached: bool = False
) -> Task[_Result]:
    """Queues `fn(*args)`. It starts once the `size` bytes that it will hold fit the budget.

    It is cancelled with the task that submits it, unless it is `detached`, as shared work must be.
    """
    task = Task(lambda: fn(*args), size, None if detached else _current.get())
    task._pool.add(task)
    return task


def read_ahead(
    fn: Callable[[_Item], _Result], items: Iterable[_Item], size: int | Callable[[_Item], int]
) -> Generator[_Result, None, None]:
    """`map`, run ahead while the results not yet taken, of `size` bytes each, fit the budget.

    Closing the generator cancels the calls under way.
    """
    pool = _pool
    upcoming = ((item, max(1, size(item) if callable(size) else size)) for item in items)
    following = next(upcoming, None)
    started: deque[tuple[Task[_Result], int]] = deque()
    # The window opens gradually, because many callers want only the first results.
    window, held = _FIRST_WINDOW, 0

    def fill_window() -> None:
        nonlocal following, held
        while following and len(started) < window and pool.reserve(following[1], held):
            held += following[1]
            started.append((submit(fn, following[0]), following[1]))
            following = next(upcoming, None)

    def advance() -> _Result:
        nonlocal window, held
        result = started[0][0].result()
        freed = started.popleft()[1]
        held -= freed
        pool.release(freed)
        window = min(2 * window, _WIDEST_WINDOW)
        fill_window()
        return result

    pool.count_readers(1)
    try:
        fill_window()
        while started:
            yield advance()
    finally:
        for task, _ in started:
            task.cancel()
        pool.release(held)
        pool.count_readers(-1)


def in_parallel(
    fn: Callable[[_Item], _Result],
    items: Sequence[_Item],
    threads: int,
    stop: threading.Event | None = None,
) -> list[_Result]:
    """`map`, at most `threads` calls at a time, none of which outlasts this one.

    No call starts after a failure. The first failure, in order, sets `stop` and is raised.
    """
    if len(items) <= 1:
        return [fn(item) for item in items]
    results: list[Any] = [None] * len(items)
    failures: dict[int, Exception] = {}
    waiting = deque(range(len(items)))
    ended = [False] * len(items)

    def work() -> None:
        while waiting and not failures:
            if cancellation().is_set():
                raise CancelledError
            try:
                index = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = fn(items[index])
            except Exception as error:
                failures[index] = error
            ended[index] = True
            # Earlier calls run on, so that which failure is raised does not depend on timing.
            if stop is not None and failures and all(ended[: min(failures)]):
                stop.set()

    tasks = [submit(work) for _ in range(min(threads, len(items)))]
    try:
        for task in tasks:
            task.result()
    except BaseException:
        if stop is not None:
            stop.set()
        for task in tasks:
            task.cancel()
        for task in tasks:
            task.wait()
        raise
    if failures:
        raise failures[min(failures)]
    return results
