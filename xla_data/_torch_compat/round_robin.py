"""Shares one pass over a loader among several devices, a batch to each in turn."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_data._devices.trees import Flat
from xla_data._errors import XlaDataWarning
from xla_data._torch_compat.delivered_state import DeliveredState

Numbered = tuple[Any, tuple[int, Any]]
"""A batch with its number in the pass and the loader's state after it."""


@dataclass
class DeviceQueue:
    backlog: deque[Numbered] = field(default_factory=deque)
    asked: int = 0
    taken: int = 0
    consumer: threading.Thread | None = None
    closed: bool = False


class RoundRobinSplitter:
    """Batch i goes to queue i % queues. The upload thread that needs a batch reads the loader.

    Batches that it reads for other queues wait on the host, `backlog` of them at most. That bound
    gives way only where keeping it would hang: when a training loop is waiting and no other
    thread is there to empty the full queue.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        queues: int,
        backlog: int,
        max_bytes: int,
        edit: Callable[[Any], Any] | None,
    ) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = iter(loader)
        self.delivered = DeliveredState(loader) if DeliveredState.applies_to(loader) else None
        self.finished = threading.Event()
        """Set once no thread is inside the loader, and none will enter it again."""
        self._queues = [DeviceQueue() for _ in range(queues)]
        self._backlog = backlog
        self._max_bytes = max_bytes
        self._edit = edit
        self._count = 0
        self._failure: BaseException | None = None
        self._reading = False
        self._warned = False
        self._changed = threading.Condition()

    @property
    def abandoned(self) -> bool:
        return all(queue.closed for queue in self._queues)

    def ask(self, index: int) -> None:
        """The calling thread is about to wait for queue `index`."""
        if len(self._queues) > 1:
            with self._changed:
                self._queues[index].asked += 1
                self._queues[index].consumer = threading.current_thread()
                self._changed.notify_all()

    def take(self, index: int) -> Numbered:
        queue = self._queues[index]
        while True:
            with self._changed:
                while not queue.backlog and not queue.closed and self._must_wait(queue):
                    # Nothing announces that another queue's thread has died, hence the timeout.
                    self._changed.wait(1.0)
                if queue.backlog:
                    queue.taken += 1
                    self._changed.notify_all()
                    return queue.backlog.popleft()
                if self._failure is not None and not queue.closed:
                    raise self._failure
                if self._batches is None or queue.closed:
                    raise StopIteration
                self._reading = True
            try:
                self._read()
            finally:
                with self._changed:
                    self._reading = False
                    self._changed.notify_all()
                self._release_if_abandoned()

    def close(self, index: int) -> None:
        with self._changed:
            self._queues[index].closed = True
            self._queues[index].backlog.clear()
            self._changed.notify_all()
        self._release_if_abandoned()

    def _must_wait(self, queue: DeviceQueue) -> bool:
        if self._reading:
            return True
        if self._batches is None or self._failure is not None:
            return False
        target = self._queues[self._count % len(self._queues)]
        held = sum(flat.nbytes for flat, _ in target.backlog)
        if len(target.backlog) < self._backlog and held < self._max_bytes:
            return False
        other = target.consumer
        if queue.asked <= queue.taken or (
            other and other is not queue.consumer and other.is_alive()
        ):
            return True
        if not self._warned and len(target.backlog) >= 2 * self._backlog:
            self._warned = True
            warnings.warn(
                "One device's batches are being read while another's pile up in host memory. "
                "Read the per-device loaders in step, or each on its own thread.",
                XlaDataWarning,
                stacklevel=2,
            )
        return False

    def _read(self) -> None:
        assert self._batches is not None
        try:
            batch = next(self._batches)
            flat = Flat(batch if self._edit is None else self._edit(batch))
        except StopIteration:
            self._release()
            return
        except BaseException as error:
            # Every device must hear of it, or the others would take it for the end of the data.
            if len(self._queues) > 1:
                self._failure = error
            raise
        if len(self._queues) > 1:
            # Another thread may read on, and the loader refill its buffer, before the upload.
            flat.tensors = [tensor.clone() for tensor in flat.tensors]
        state = self.delivered.snapshot() if self.delivered else None
        with self._changed:
            target = self._queues[self._count % len(self._queues)]
            if not target.closed:
                target.backlog.append((flat, (self._count, state)))
            self._count += 1

    def _release_if_abandoned(self) -> None:
        with self._changed:
            idle = self.abandoned and not self._reading
        if idle and not self.finished.is_set():
            self._release()

    def _release(self) -> None:
        # Dropping the iterator is what stops the workers of a torch DataLoader.
        self._batches = self._failure = None
        if self.delivered:
            self.delivered.leave()
        self.finished.set()


class QueueSource:
    """One queue of a splitter, as a prefetcher's source."""

    def __init__(self, splitter: RoundRobinSplitter, index: int) -> None:
        self._splitter = splitter
        self._index = index

    def __iter__(self) -> "QueueSource":
        return self

    def __next__(self) -> Numbered:
        return self._splitter.take(self._index)

    def close(self) -> None:
        self._splitter.close(self._index)
