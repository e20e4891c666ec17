"""An ordered, bounded parallel map from an epoch's tasks to batches on the host."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from xla_data._devices.stalls import timeout_error
from xla_data._executors.protocol import PendingResult
from xla_data._loader.workers import TaskName, Workers
from xla_data._sources.protocol import Epoch, Outcome, Task

MAX_BYTES = 2**30

# A wait ends as soon as its batch is there. This is only how soon it notices a stop or a timeout.
_SLICE_SECONDS = 0.1
# A loop whose steps are quicker than this has nothing to overlap the next epoch's reading with.
_SLOW_STEP_SECONDS = 0.001


class Pipeline:
    """Keeps up to `prefetch` tasks with the workers, and fewer where they would pass `MAX_BYTES`.

    It runs on whichever one thread calls `next`. A batch's error is raised in its turn, and the
    next call goes on with the batch after it. Any other error leaves the pipeline `broken`.
    """

    def __init__(self, epoch: Epoch, timeout: float) -> None:
        self.broken = False
        self.asked: float | None = None
        """Since when the training loop has been waiting, if it is."""
        self._epoch = epoch
        self._timeout = timeout
        self._pending: deque[tuple[Task, PendingResult]] = deque()
        self._peeked: Outcome | None = None
        self._ended = False
        self._failure: Exception | None = None
        self._stopped = False
        self._waiting_since: float | None = None
        self._largest = 0.0
        self._begun: dict[TaskName, PendingResult] = {}
        self._following: Iterator[Task] | None = None
        self._slow_steps = 0

    def use(
        self,
        workers: Workers,
        prefetch: int,
        on_last_task: Callable[[], None] | None = None,
        *,
        into_next_epoch: bool = False,
    ) -> None:
        """Names the workers for the tasks to come. `prefetch=0` submits each one on demand."""
        self._workers = workers
        self._begun, workers.read_ahead = workers.read_ahead, {}
        self._prefetch = prefetch
        # Until a batch's size is known, no worker has a second one.
        self._window = min(prefetch, max(workers.count, len(self._begun)))
        self._on_last_task = on_last_task
        self._into_next_epoch = into_next_epoch
        self._fill(self._window)

    def loop_computes(self, seconds: float) -> None:
        """Takes note of the time that the training loop has spent on a batch."""
        self._slow_steps += 1 if seconds > _SLOW_STEP_SECONDS else -1

    def __iter__(self) -> "Pipeline":
        return self

    def has_next(self) -> bool:
        """Waits for the next batch or its error, and keeps it for `next`."""
        if self._peeked is None:
            self._waiting_since = monotonic()
            try:
                self._peeked = self._next_outcome()
            except StopIteration:
                return False
            except BaseException:
                self.broken = True
                raise
            finally:
                self._waiting_since = None
        return True

    def __next__(self) -> tuple[Any, Outcome]:
        outcome = self._peeked if self.has_next() else None
        if outcome is None:
            raise StopIteration
        self._peeked = None
        if outcome.error is not None:
            try:
                raise outcome.error
            finally:
                outcome.error = None  # A cycle through the traceback would keep the loader alive.
        # The outcome travels on as a tag, and must not keep the host's copy alive.
        batch, outcome.batch = outcome.batch, None
        return batch, outcome

    def waited(self) -> float:
        """Seconds for which the training loop has been held up by the next batch."""
        asked, since = self.asked, self._waiting_since
        return 0.0 if asked is None or since is None else monotonic() - max(asked, since)

    def describe_wait(self) -> str:
        with contextlib.suppress(IndexError):
            return self._pending[0][1].describe_wait()
        return "in the stage 'read'"

    def stop(self) -> None:
        """Makes `next` give up, from any thread."""
        self._stopped = True

    def flush(self) -> None:
        """Submits all that torch's loader would have, since workers' generators remember it."""
        self._fill(self._window if self._ended else self._prefetch)

    def drop(self) -> None:
        """Frees the batches that were loaded and will not be asked for."""
        self._pending, self._peeked, self._failure = deque(), None, None
        self._begun, self._following = {}, None

    def _next_outcome(self) -> Outcome:
        pending = self._pending
        while not self._stopped:
            if not pending:
                if self._ended:
                    raise self._failure or StopIteration
                if self._submit(_SLICE_SECONDS):
                    self._fill(self._window)
                self._check_timeout()
                continue
            task, result = pending[0]
            outcome = result.wait(_SLICE_SECONDS)
            if outcome is None:
                self._check_timeout()
                self._fill(self._window)
                continue
            pending.popleft()
            outcome.step = task.step + 1
            self._epoch.collect(task, outcome)
            if outcome.nbytes:
                # One small batch among large ones must not open the window wide.
                self._largest = max(outcome.nbytes, self._largest * 0.95)
                self._window = min(self._prefetch, max(1, int(MAX_BYTES / self._largest)))
            elif not self._largest and outcome.error is None:
                self._window = self._prefetch
            self._fill(self._window)
            if not outcome.exhausted:
                return outcome
        raise StopIteration

    def _fill(self, window: int) -> None:
        while len(self._pending) < window and not self._ended and self._submit(0):
            pass
        if self._ended and self._into_next_epoch and self._slow_steps > 1 and not self._failure:
            self._begin_next_epoch(window)

    def _begin_next_epoch(self, window: int) -> None:
        workers = self._workers
        self._following = self._following or self._epoch.following()
        room = window - len(self._pending) - len(workers.read_ahead)
        for task in itertools.islice(self._following, max(0, room)):
            workers.read_ahead[task[:3]] = workers.executor.submit(task)

    def _submit(self, seconds: float) -> bool:
        try:
            task = self._epoch.next_task(seconds)
            if task is None:
                return False
            if (result := self._begun.pop(task[:3], None)) is None:
                self._begun.clear()  # Results can be collected only in the order of submission.
                result = self._workers.executor.submit(task)
            self._pending.append((task, result))
        except Exception as ending:  # It is raised after the pending batches.
            self._ended = True
            self._failure = None if isinstance(ending, StopIteration) else ending
            if self._on_last_task is not None:
                self._on_last_task()
            return False
        return True

    def _check_timeout(self) -> None:
        if self._timeout and self.waited() >= self._timeout:
            raise timeout_error(self._timeout, self.describe_wait())
