"""All that a worker does with a task: read, measure, and catch whatever goes wrong."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic, thread_time
from typing import Any

import numpy as np
import torch

from xla_data._devices.trees import Flat
from xla_data._errors import WorkerError
from xla_data._executors.failure import Failure
from xla_data._sources.protocol import Outcome, Reader, Task
from xla_data._timing import RawSpan, Trace
from xla_data._torch_compat.worker_setup import set_up_worker
from xla_data._torch_compat.worker_state import StateReporter


class BatchWorker:
    """Turns tasks into outcomes and never raises. It pickles if the dataset does."""

    name = "DataLoader worker"

    def __init__(
        self,
        reader: Reader,
        base_seed: int,
        init: Callable[[int], None] | None,
        reporter: StateReporter | None,
    ) -> None:
        self.reader = reader
        self._base_seed = base_seed
        self.init = init
        self._reporter = reporter
        self._init_error: BaseException | None = None
        self._number: int | None = None

    @property
    def stateless(self) -> bool:
        return self.reader.stateless and self.init is None and self._reporter is None

    @property
    def restartable(self) -> bool:
        # A position dies with its worker, and starting over would repeat samples.
        return not self.reader.has_position

    def failed(self, error: BaseException) -> Outcome:
        return Outcome(error=error)

    def enter_worker(self, number: int, workers: int, *, pack_errors: bool = True) -> None:
        """Sets up a process of its own exactly as torch's loader sets up a worker.

        Without `pack_errors`, the caller makes an outcome's error fit to leave the process.
        """
        self._number = number if pack_errors else None
        set_up_worker(number, workers, self._base_seed, self.reader.dataset)
        try:
            self.reader.enter_worker(number, workers)
            if self.init is not None:
                self.init(number)
            if self._reporter is not None:
                self._reporter.enter_worker(number)
        except Exception as error:
            self._init_error = error

    def __call__(self, task: Task, trace: Trace | None = None) -> Outcome:
        trace = trace or Trace()
        worker = threading.get_ident() if self._number is None else os.getpid()
        outcome = Outcome(trace.spans, trace.counts, worker)
        times_cpu = self.reader.reads_many and self._number is None
        start, cpu = monotonic(), thread_time() if times_cpu else 0.0
        with trace:
            trace.switch("read")
            try:
                if self._init_error is not None:
                    raise self._init_error
                self.reader.read(task, outcome)
                self._complete(task, outcome)
            except BaseException as error:
                outcome.batch, outcome.error = None, self._deliverable(error)
            trace.switch(None)
        outcome.seconds = monotonic() - start
        outcome.cpu_seconds = thread_time() - cpu if times_cpu else 0.0
        return outcome

    def together(self, tasks: Sequence[Task], trace: Trace) -> list[Outcome] | None:
        """The outcomes from one call of the dataset, or None if the tasks must run one by one."""
        start, cpu = monotonic(), thread_time()
        with trace:
            trace.switch("read")
            try:
                batches = self.reader.read_many(tasks)
            except Exception:  # Read singly, the error comes in its batch's turn.
                return None
            finally:
                trace.switch(None)
        count, worker, outcomes = len(tasks), threading.get_ident(), []
        seconds, cpu = (monotonic() - start) / count, (thread_time() - cpu) / count
        for number, (task, batch) in enumerate(zip(tasks, batches, strict=True)):
            spans = [_part_of(span, number, count) for span in trace.spans]
            outcome = Outcome(spans, {} if number else trace.counts, worker, batch)
            outcome.samples, outcome.seconds, outcome.cpu_seconds = len(task.keys), seconds, cpu
            self._complete(task, outcome)
            outcomes.append(outcome)
        return outcomes

    def _complete(self, task: Task, outcome: Outcome) -> None:
        if task.mask is not None:
            outcome.samples = int(np.count_nonzero(task.mask))
            outcome.batch = (outcome.batch, torch.from_numpy(task.mask.copy()))
        outcome.nbytes = 0 if self.reader.makes_parts else _size_of(outcome.batch)
        if self._reporter is not None:
            outcome.worker_state = self._reporter.report(task.step)

    def _deliverable(self, error: BaseException) -> BaseException:
        cause = error
        if isinstance(error, StopIteration):
            error = WorkerError(
                "The dataset or collate_fn raised StopIteration, which would end the epoch early "
                "without a word. Look for a bare next() in the traceback above."
            )
            error.__cause__ = cause
        elif isinstance(error, SystemExit) and self._number is not None:
            # Raised again in the loop, it would end the training without a word, perhaps with 0.
            error = WorkerError(
                f"DataLoader worker {self._number} exited unexpectedly: the dataset or collate_fn "
                f"called sys.exit({error.code!r}). Raise an exception there instead."
            )
            error.__cause__ = cause
        if self._number is None:
            return error
        return Failure.standing_for(error, f"DataLoader worker {self._number}")


def _part_of(span: RawSpan, number: int, count: int) -> RawSpan:
    name, start, end = span
    length = (end - start) / count
    return name, start + number * length, start + (number + 1) * length


def _size_of(batch: Any) -> int:
    """Bytes in a batch's tensors and text. The usual containers take a short cut."""
    kind = type(batch)
    if kind is dict or kind is list or kind is tuple:
        try:
            return sum([item.nbytes for item in (batch.values() if kind is dict else batch)])
        except (AttributeError, RuntimeError):
            if kind is not list or type(batch[0]) not in (bytes, str):
                return sum(map(_size_of, batch.values() if kind is dict else batch))
            with suppress(TypeError):  # for a None among them
                return sum(map(len, batch))
    elif kind is np.ndarray or (kind is torch.Tensor and batch.layout == torch.strided):
        return batch.nbytes
    return Flat(batch).nbytes
