"""Runs tasks inside this process: on threads of their own, or on whichever thread waits."""

import threading
from collections import deque
from queue import SimpleQueue
from time import monotonic

from xla_data._executors.protocol import Job, Outcome, Task, in_stage
from xla_data._profiler import annotator
from xla_data._timing import Trace

# Nothing can stop a thread, so closing waits only this long for the batches in hand.
GRACE_SECONDS = 5.0
_QUICK_SECONDS = 0.001


class _Pending:
    __slots__ = ("done", "executor", "outcome", "task", "trace")

    def __init__(self, task: Task, executor: "ThreadExecutor") -> None:
        self.task = task
        self.executor = executor
        self.outcome: Outcome | None = None
        self.trace = Trace(annotator())
        # A bare lock is the cheapest way to wake one thread once; an Event costs ten times more.
        self.done = threading.Lock()
        self.done.acquire()

    def wait(self, seconds: float) -> Outcome | None:
        if self.outcome is None:
            self.executor.coalesce_wakeups()
        if self.outcome is None and self.done.acquire(timeout=seconds):
            self.done.release()
        return self.outcome

    def describe_wait(self) -> str:
        return f"{in_stage(self.trace.current)}, on a loader thread"


class ThreadExecutor:
    """A free thread takes the oldest task. A job that keeps a position needs `workers=1`."""

    def __init__(self, job: Job, workers: int) -> None:
        self._job = job
        self._queue: SimpleQueue[_Pending | None] = SimpleQueue()
        self._closed = False
        self._quick = False
        self._latest: deque[threading.Lock] = deque(maxlen=3 * workers)
        self._grace = GRACE_SECONDS
        self._threads = [
            threading.Thread(target=self._work, name=f"xla_data-worker-{number}", daemon=True)
            for number in range(workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Task) -> _Pending:
        result = _Pending(task, self)
        self._latest.append(result.done)
        self._queue.put(result)
        return result

    def coalesce_wakeups(self) -> None:
        """Where batches are quick, sleeps through several: each waking costs a tenth of one."""
        latest = self._latest
        if self._quick and len(latest) == latest.maxlen:
            # The tasks after this one keep the workers busy while we wake up.
            done = latest[0]
            if done.acquire(timeout=2 * _QUICK_SECONDS):
                done.release()

    def shorten_grace(self) -> None:
        self._grace = GRACE_SECONDS / 10

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for _ in self._threads:
            self._queue.put(None)
        deadline = monotonic() + self._grace
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - monotonic()))

    def _work(self) -> None:
        while (result := self._queue.get()) is not None:
            if not self._closed:
                start = monotonic()
                result.outcome = self._job(result.task, result.trace)
                self._quick = monotonic() - start < _QUICK_SECONDS
            result.done.release()
            del result  # An idle thread must not keep a batch alive.


class _Deferred:
    __slots__ = ("_job", "_task", "_trace")

    def __init__(self, job: Job, task: Task) -> None:
        self._job = job
        self._task = task
        self._trace = Trace(annotator())

    def wait(self, seconds: float) -> Outcome:
        return self._job(self._task, self._trace)

    def describe_wait(self) -> str:
        return f"{in_stage(self._trace.current)}, without workers"


class InlineExecutor:
    """Does each task when its outcome is asked for, however long that takes."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def submit(self, task: Task) -> _Deferred:
        return _Deferred(self._job, task)

    def close(self) -> None:
        pass
