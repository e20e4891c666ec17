"""Runs tasks in worker processes, each behind a socket of its own.

No thread of ours runs in the parent: whoever waits for a batch reads it. A worker ends when its
socket does, so it also ends with a parent that was killed.
"""

import contextlib
import gc
import mmap
import multiprocessing
import os
import signal
import socket
import threading
import time
import typing
import weakref
from multiprocessing.context import BaseContext
from queue import SimpleQueue
from typing import Any

from xla_data._errors import WorkerError
from xla_data._executors.channel import Channel, anonymous_file, decode, encode
from xla_data._executors.failure import Failure
from xla_data._executors.forkserver import ServedProcess
from xla_data._executors.job_copy import JobCopy, MessagePickler, copy_job
from xla_data._executors.protocol import Job, Outcome, Task, in_stage
from xla_data._running import jax_is_running
from xla_data._timing import Stage, Trace

# How long a worker may go on with its batch after closing, before it is killed.
GRACE_SECONDS = 2.0

_STAGES = ("start-up", None, *typing.get_args(Stage))

_parent_ends: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_starting = threading.Lock()


def _after_fork() -> None:
    # A copy left open in a child would hide the parent's death from the other workers.
    global _starting
    _starting = threading.Lock()
    for channel in list(_parent_ends):
        channel.close()


os.register_at_fork(after_in_child=_after_fork)


class ProcessExecutor:
    """Workers take tasks in turn, so each one's random numbers fall as under torch's loader.

    Without a `context` they start as `default` says, unless JAX's threads make a fork unsafe.
    """

    def __init__(
        self, job: Job, workers: int, context: BaseContext | None = None, default: str | None = None
    ) -> None:
        pickled = copy_job(job) if context is None and jax_is_running() else None
        context = context or multiprocessing.get_context(default)
        self._workers: list[_Worker] = []
        self._closing = threading.Lock()
        self._grace = GRACE_SECONDS
        descriptor = anonymous_file(workers)
        try:
            stages = mmap.mmap(descriptor, 0)
            for number in range(workers):
                self._workers.append(_Worker(job, number, stages, descriptor, context, pickled))
        except BaseException:
            self.close()
            raise
        finally:
            os.close(descriptor)
            if pickled:
                pickled.close()

    def submit(self, task: Task) -> "_Pending":
        number = task.step % len(self._workers) if task.worker is None else task.worker
        worker = self._workers[number]
        worker.send(task)
        worker.sent += 1
        return _Pending(worker, worker.sent)

    def shorten_grace(self) -> None:
        self._grace = GRACE_SECONDS / 10

    def wind_down(self) -> None:
        """Lets each worker exit after its last task, so that closing need not wait for that."""
        for worker in self._workers:
            worker.send(None)

    def close(self) -> None:
        if not self._closing.acquire(blocking=False):
            return
        for worker in self._workers:
            worker.channel.hang_up()
        deadline = time.monotonic() + self._grace
        try:
            for worker in self._workers:
                worker.process.join(max(0.0, deadline - time.monotonic()))
        finally:
            for worker in self._workers:
                worker.process.kill()
                worker.process.join()
                worker.channel.close()
            self._workers = []


class _Worker:
    def __init__(
        self,
        job: Job,
        number: int,
        stages: mmap.mmap,
        descriptor: int,
        context: Any,
        pickled: JobCopy | None,
    ) -> None:
        self.job, self.number = job, number
        self.sent = self.received = 0
        self._stages = stages
        # Under the lock, no other loader's worker inherits this one's end of the socket.
        with _starting:
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(ours, [b"s"], [descriptor])
                self.channel = Channel(ours)
                _parent_ends.add(self.channel)
                self.process = (ServedProcess if pickled else context.Process)(
                    target=_serve,
                    args=(theirs, pickled or job, number),
                    name=f"xla_data-worker-{number}",
                    daemon=True,
                )
                self.process.start()
        self.forked = not pickled and context.get_start_method() == "fork"
        self._pickler = MessagePickler if pickled else None

    @property
    def stage(self) -> str | None:
        return _STAGES[self._stages[self.number]]

    def send(self, task: Task | None) -> None:
        parts = encode(task, self._pickler)
        # A death is reported in its turn, after the batches that came before it.
        with contextlib.suppress(ConnectionError):
            self.channel.send(parts)

    def receive(self, seconds: float) -> list[Any] | None:
        if not self.channel.ready(seconds):
            # A child of the worker's can hold the socket open after the worker has gone.
            if self.process.is_alive() or self.channel.ready(0):
                return None
            raise self._death()
        try:
            parts = self.channel.receive()
        except (EOFError, ConnectionError):
            raise self._death() from None
        except OSError as error:
            raise WorkerError(f"Cannot take a batch from worker {self.number}: {error}.") from error
        self.received += 1
        return parts

    def _death(self) -> WorkerError:
        self.process.join(GRACE_SECONDS)
        code = self.process.exitcode
        if code == -signal.SIGKILL:
            cause = (
                "it was killed by SIGKILL, most often for lack of memory. Lower num_workers, or "
                "a loader's prefetch_factor"
            )
        else:
            ending = f"signal {-code}, {signal.strsignal(-code)}" if code and code < 0 else None
            cause = (
                f"it ended with {ending or f'exit code {code}'}. Look for its output above, or "
                "run with num_workers=0 to see the failure here"
            )
        stage = f" {in_stage(self.stage)}" if self.stage else ""
        return WorkerError(
            f"{self.job.name} {self.number} (pid {self.process.pid}) exited unexpectedly"
            f"{stage}: {cause}."
        )


class _Pending:
    __slots__ = ("_serial", "_worker")

    def __init__(self, worker: _Worker, serial: int) -> None:
        self._worker = worker
        self._serial = serial

    def wait(self, seconds: float) -> Outcome | None:
        # Anything before our own answer was meant for an abandoned pass.
        while (parts := self._worker.receive(seconds)) is not None:
            if self._worker.received == self._serial:
                try:
                    return decode(parts)
                except Exception as error:
                    return self._worker.job.failed(error)
        return None

    def describe_wait(self) -> str:
        worker = self._worker
        where = f"{in_stage(worker.stage)}, in worker {worker.number} (pid {worker.process.pid})"
        if not worker.forked:
            return where
        return (
            f"{where}. A forked worker hangs on any lock that another thread held at the fork; "
            "executor='thread' avoids that"
        )


def _serve(end: socket.socket, sent: Job | JobCopy, number: int) -> None:
    # The terminal sends Ctrl-C to the workers too, but the parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Collecting would copy the parent's pages, and could free its XLA tensors, which hangs here.
    gc.freeze()
    channel = Channel(end)
    _, (descriptor,), _, _ = socket.recv_fds(end, 1, 1)
    stages = mmap.mmap(descriptor, 0)
    os.close(descriptor)

    def show(stage: Stage | None) -> None:
        stages[number] = _STAGES.index(stage)

    inbox: SimpleQueue[list[Any] | None] = SimpleQueue()
    dismissed = threading.Event()
    threading.Thread(target=_listen, args=(channel, inbox, dismissed), daemon=True).start()
    job: Job = sent.load() if isinstance(sent, JobCopy) else sent
    job.enter_worker(number, len(stages))
    while (parts := inbox.get()) is not None and not dismissed.is_set():
        if (task := decode(parts)) is None:
            return
        try:
            channel.send(_answer(job, job(task, Trace(show)), number, job is not sent))
        except ConnectionError:
            return


def _listen(
    channel: Channel, inbox: "SimpleQueue[list[Any] | None]", dismissed: threading.Event
) -> None:
    """Keeps the socket empty, so that the parent never blocks on a worker that is busy."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(channel.receive())
    dismissed.set()
    inbox.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(1)  # The worker is stuck, and there may be no parent left to kill it.


def _answer(job: Job, outcome: Outcome, number: int, by_value: bool) -> list[memoryview]:
    try:
        return encode(outcome, MessagePickler if by_value else None)
    except Exception as cause:
        error = WorkerError(
            f"A batch cannot leave worker {number}, since it does not pickle: {cause}. Return "
            "tensors, arrays and plain containers, or pass executor='thread'."
        )
        error.__cause__ = cause
        return encode(job.failed(Failure.standing_for(error, f"{job.name} {number}")))
