"""Runs tasks inside this process: on threads of their own, or on whichever thread waits."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from time import monotonic
from typing import Any

from xla_data._executors.protocol import Job, Outcome, Task, in_stage
from xla_data._profiler import annotator
from xla_data._timing import Trace

# Nothing can stop a thread, so closing waits only this long for the batches in hand.
GRACE_SECONDS = 5.0
_QUICK_SECONDS = 0.001


class _Pending:
    __slots__ = ("done", "executor", "outcome", "task", "trace")

    def __init__(self, task: Task, executor: "ThreadExecutor", trace: Trace, done: Any) -> None:
        self.task = task
        self.executor = executor
        self.outcome: Outcome | None = None
        self.trace = trace
        self.done = done

    def wait(self, seconds: float) -> Outcome | None:
        if self.outcome is None and seconds:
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
        self._queue: SimpleQueue[list[_Pending] | None] = SimpleQueue()
        self._closed = False
        self._quick = False
        self._latest: deque[threading.Lock] = deque(maxlen=0)
        self._grace = GRACE_SECONDS
        self._threads: list[threading.Thread] = []
        self._workers = 0
        self._numbers = itertools.count()
        self.resize(workers)

    def resize(self, workers: int) -> None:
        """Threads that are too many end after the tasks submitted so far."""
        if workers == self._workers or self._closed:
            return
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._latest = deque(maxlen=3 * workers)
        for _ in range(workers, self._workers):
            self._queue.put(None)
        for _ in range(self._workers, workers):
            name = f"xla_data-worker-{next(self._numbers)}"
            thread = threading.Thread(target=self._work, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._workers = workers

    def submit(self, task: Task) -> _Pending:
        return self.submit_together([task])[0]

    def submit_together(self, tasks: Sequence[Task]) -> list[_Pending]:
        """One thread does them all. Several need a job that has `together`."""
        # A bare lock is the cheapest way to wake one thread once; an Event costs ten times more.
        trace, done = Trace(annotator()), threading.Lock()
        done.acquire()
        results = [_Pending(task, self, trace, done) for task in tasks]
        self._latest.append(done)
        self._queue.put(results)
        return results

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
        while (results := self._queue.get()) is not None:
            if not self._closed:
                self._run(results)
            results[0].done.release()
            del results  # An idle thread must not keep a batch alive.

    def _run(self, results: list[_Pending]) -> None:
        job: Any = self._job
        first, start = results[0], monotonic()
        if len(results) == 1:
            first.outcome = job(first.task, first.trace)
        else:
            tasks = [result.task for result in results]
            outcomes = job.together(tasks, first.trace) or map(job, tasks)
            for result, outcome in zip(results, outcomes, strict=True):
                result.outcome = outcome
        self._quick = len(results) == 1 and monotonic() - start < _QUICK_SECONDS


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
