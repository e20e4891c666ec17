"""All that a worker does with a task: read, measure, and catch whatever goes wrong."""

import os
import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from xla_data._devices.trees import Flat
from xla_data._errors import WorkerError
from xla_data._executors.failure import Failure
from xla_data._loader.readers.base import Reader
from xla_data._loader.readers.foreign import SeededReader
from xla_data._loader.readers.iterable import IterableReader
from xla_data._loader.readers.ours import DatasetReader, GroupReader
from xla_data._loader.readers.tensors import TensorReader
from xla_data._loader.task import Outcome, Task
from xla_data._timing import Trace

_STATELESS_READERS = (DatasetReader, GroupReader, SeededReader, TensorReader)


class Job:
    """Turns tasks into outcomes and never raises. It pickles if the dataset does."""

    name = "DataLoader worker"

    def __init__(
        self, reader: Reader, base_seed: int = 0, init: Callable[[int], None] | None = None
    ) -> None:
        self.reader = reader
        self._base_seed = base_seed
        self.init = init
        self._init_error: BaseException | None = None
        self._number: int | None = None

    @property
    def stateless(self) -> bool:
        return isinstance(self.reader, _STATELESS_READERS) and self.init is None

    @property
    def restartable(self) -> bool:
        # An iterable's position dies with its worker, and starting over would repeat samples.
        return not isinstance(self.reader, IterableReader)

    def failed(self, error: BaseException) -> Outcome:
        return Outcome(error=error)

    def enter_worker(self, number: int, workers: int, *, pack_errors: bool = True) -> None:
        """Sets up a process of its own exactly as torch's loader sets up a worker.

        Without `pack_errors`, the caller makes an outcome's error fit to leave the process.
        """
        self._number = number if pack_errors else None
        seed = self._base_seed + number
        torch.set_num_threads(1)
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(self._base_seed, number))
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=workers, seed=seed, dataset=self.reader.dataset
        )
        if torch_collate.default_collate_fn_map[torch.Tensor] is torch_collate.collate_tensor_fn:
            torch_collate.default_collate_fn_map[torch.Tensor] = _stack
        try:
            self.reader.enter_worker(number, workers)
            if self.init is not None:
                self.init(number)
        except Exception as error:
            self._init_error = error

    def __call__(self, task: Task, trace: Trace | None = None) -> Outcome:
        trace = trace or Trace()
        worker = threading.get_ident() if self._number is None else os.getpid()
        outcome = Outcome(trace.spans, trace.counts, worker)
        with trace:
            trace.switch("read")
            try:
                self._load(task, outcome)
            except BaseException as error:
                outcome.batch, outcome.error = None, self._deliverable(error)
            trace.switch(None)
        return outcome

    def _load(self, task: Task, outcome: Outcome) -> None:
        if self._init_error is not None:
            raise self._init_error
        self.reader.read(task, outcome)
        if task.mask is not None:
            outcome.samples = int(np.count_nonzero(task.mask))
            outcome.batch = (outcome.batch, torch.from_numpy(task.mask.copy()))
        outcome.nbytes = _size_of(outcome.batch)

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


def _stack(batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    """In a worker, `default_collate` would stack into /dev/shm, which is small and slow to map."""
    if batch[0].is_nested or batch[0].layout != torch.strided:
        return torch_collate.collate_tensor_fn(batch)  # for its message
    return torch.stack(batch, 0)


def _size_of(batch: Any) -> int:
    """Bytes in a batch's tensors and text. The usual containers take a short cut."""
    kind = type(batch)
    if kind is dict or kind is list or kind is tuple:
        try:
            return sum([item.nbytes for item in (batch.values() if kind is dict else batch)])
        except (AttributeError, RuntimeError):
            if kind is not list or (batch and type(batch[0]) not in (bytes, str)):
                return sum(map(_size_of, batch.values() if kind is dict else batch))
    elif kind is np.ndarray or (kind is torch.Tensor and batch.layout == torch.strided):
        return batch.nbytes
    return Flat(batch).nbytes
