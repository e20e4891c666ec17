"""An ordered, bounded parallel map from a schedule's tasks to batches on the host."""

import contextlib
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from xla_data._devices.stalls import timeout_error
from xla_data._executors.protocol import Executor, PendingResult
from xla_data._loader.sources.base import Schedule
from xla_data._loader.task import Outcome, Task

MAX_BYTES = 2**30

# A wait ends as soon as its batch is there. This is only how soon it notices a stop or a timeout.
_SLICE_SECONDS = 0.1

Loaded = tuple[Any, tuple[Task, Outcome]]


class Pipeline:
    """Keeps up to `prefetch` tasks with the workers, and fewer where they would pass `MAX_BYTES`.

    It runs on whichever one thread calls `next`. A batch's error is raised in its turn, and the
    next call goes on with the batch after it. Any other error leaves the pipeline `broken`.
    """

    def __init__(self, schedule: Schedule, timeout: float) -> None:
        self.broken = False
        self.asked: float | None = None
        """Since when the training loop has been waiting, if it is."""
        self._schedule = schedule
        self._timeout = timeout
        self._pending: deque[tuple[Task, PendingResult]] = deque()
        self._ended = False
        self._failure: Exception | None = None
        self._stopped = False
        self._waiting_since: float | None = None
        self._largest = 0.0

    def use(
        self,
        executor: Executor,
        workers: int,
        prefetch: int,
        on_last_task: Callable[[], None] | None = None,
    ) -> None:
        """Names the executor for the tasks to come. `prefetch=0` submits each one on demand."""
        self._executor = executor
        self._prefetch = prefetch
        # Until a batch's size is known, no worker has a second one.
        self._window = min(prefetch, workers)
        self._on_last_task = on_last_task
        self._fill(self._window)

    def __iter__(self) -> "Pipeline":
        return self

    def __next__(self) -> Loaded:
        self._waiting_since = monotonic()
        try:
            task, outcome = self._next_outcome()
        except StopIteration:
            raise
        except BaseException:
            self.broken = True
            raise
        finally:
            self._waiting_since = None
        if outcome.error is not None:
            try:
                raise outcome.error
            finally:
                outcome.error = None  # A cycle through the traceback would keep the loader alive.
        # The outcome travels on as a tag, and must not keep the host's copy alive.
        batch, outcome.batch = outcome.batch, None
        return batch, (task, outcome)

    def waited(self) -> float:
        """Seconds for which the training loop has been held up by the next batch."""
        asked, since = self.asked, self._waiting_since
        return 0.0 if asked is None or since is None else monotonic() - max(asked, since)

    def describe_wait(self) -> str:
        with contextlib.suppress(IndexError):
            return self._pending[0][1].describe_wait()
        return self._schedule.describe_wait()

    def stop(self) -> None:
        """Makes `next` give up, from any thread."""
        self._stopped = True
        self._schedule.wake()

    def flush(self) -> None:
        """Submits all that torch's loader would have, since workers' generators remember it."""
        self._fill(self._prefetch)

    def drop(self) -> None:
        """Frees the batches that were loaded and will not be asked for."""
        self._pending, self._failure = deque(), None

    def _next_outcome(self) -> tuple[Task, Outcome]:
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
            self._schedule.finished_with(task, outcome)
            if outcome.nbytes:
                # One small batch among large ones must not open the window wide.
                self._largest = max(outcome.nbytes, self._largest * 0.95)
                self._window = min(self._prefetch, max(1, int(MAX_BYTES / self._largest)))
            elif not self._largest and outcome.error is None:
                self._window = self._prefetch
            self._fill(self._window)
            if not outcome.exhausted:
                return task, outcome
        raise StopIteration

    def _fill(self, window: int) -> None:
        while len(self._pending) < window and not self._ended and self._submit(0):
            pass

    def _submit(self, seconds: float) -> bool:
        try:
            task = self._schedule.take(seconds)
            if task is None:
                return False
            self._pending.append((task, self._executor.submit(task)))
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
