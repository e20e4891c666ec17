"""Runs tasks on the CPU nodes of a Ray cluster.

Where a batch does not depend on who makes it, it is a Ray task: it goes to any free CPU, is made
again if its node is lost, and holds nothing between batches. Otherwise each worker is an actor that
takes the same turns as a local worker process would.
"""

import io
import os
import pickle
import socket
import time
import weakref
from typing import Any

from torch.utils.data._utils import worker as torch_worker

from xla_data._executors import channel
from xla_data._executors.protocol import Job, Outcome, Task
from xla_data._executors.ray_tasks import Call, RayFunction, for_the_driver
from xla_data._timing import Span

_MOST_ACTORS_UNASKED = 16


class RayExecutor:
    def __init__(self, job: Job, workers: int | None) -> None:
        self._function = RayFunction(_RemoteJob(job))
        self._pure = job.stateless
        cpus = max(self._function.cpus(), 1)
        self.workers = workers or (cpus if self._pure else min(cpus, _MOST_ACTORS_UNASKED))
        self._calls: weakref.WeakSet[Call[bytes]] = weakref.WeakSet()
        if not self._pure:
            self._function.dedicate(self.workers, restart=job.restartable)

    def cpus(self) -> int:
        """As the cluster grows and shrinks."""
        return self._function.cpus()

    def submit(self, task: Task) -> "_Pending":
        number = task.step % self.workers if task.worker is None else task.worker
        call = self._function.submit((task, number, self.workers), None if self._pure else number)
        self._calls.add(call)
        return _Pending(call, self._function)

    def close(self) -> None:
        calls, self._calls = self._calls, weakref.WeakSet()
        self._function.close(list(calls))


class _Pending:
    def __init__(self, call: Call[bytes], function: RayFunction[Any, bytes]) -> None:
        self._call = call
        self._function = function

    def wait(self, seconds: float) -> Outcome | None:
        if not self._call.wait(seconds):
            return None
        outcome: Outcome = pickle.loads(self._call.result())
        # Another host's clock means nothing here, so the spans are made to end on arrival.
        shift = time.monotonic() - max((end for _, _, end in outcome.spans), default=0.0)
        outcome.spans = [
            Span(name, start + shift, end + shift) for name, start, end in outcome.spans
        ]
        return outcome

    def describe_wait(self) -> str:
        return f"on the Ray cluster, which has {self._function.cpus()} CPUs (see `ray status`)"


class _RemoteJob:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._info: Any = None

    def __call__(self, item: tuple[Task, int, int]) -> bytes:
        task, number, workers = item
        if self._info is None:
            self._job.enter_worker(number, workers, pack_errors=False)
            self._info = torch_worker._worker_info
        # Ray lends this process to other work between our tasks.
        torch_worker._worker_info = self._info
        try:
            outcome = self._job(task)
        finally:
            torch_worker._worker_info = None
        outcome.worker = f"{socket.gethostname()}:{os.getpid()}"
        if outcome.error is not None:
            outcome.error = for_the_driver(outcome.error)
        file = io.BytesIO()
        channel.ByValuePickler(file, protocol=5).dump(outcome)
        return file.getvalue()
