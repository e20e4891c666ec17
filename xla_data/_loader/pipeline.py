"""An ordered, bounded parallel map from an epoch's tasks to batches on the host."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from xla_data._devices.stalls import timeout_error
from xla_data._executors.protocol import PendingResult
from xla_data._loader.tuner import Tuner
from xla_data._loader.workers import TaskName, Workers
from xla_data._sources.protocol import Epoch, Outcome, Task

# A wait ends as soon as its batch is there. This is only how soon it notices a stop or a timeout.
_SLICE_SECONDS = 0.1
_STARVED_SECONDS = 0.001
# For each worker. They are wasted after the last epoch.
_NEXT_EPOCH_BATCHES = 4


class Pipeline:
    """Keeps as many tasks with the workers as the tuner's window allows.

    It runs on whichever one thread calls `next`. A batch's error is raised in its turn, and the
    next call goes on with the batch after it. Any other error leaves the pipeline `broken`.
    """

    def __init__(self, epoch: Epoch, timeout: float) -> None:
        self.broken = False
        self.asked: float | None = None
        """Since when the training loop has been waiting, if it is."""
        self.slow_steps = 0
        """By how many the training loop's slow steps outnumber its quick ones."""
        self._epoch = epoch
        self._timeout = timeout
        self._pending: deque[tuple[Task, PendingResult]] = deque()
        self._ended = False
        self._failure: Exception | None = None
        self._stopped = False
        self._waiting_since: float | None = None
        self._begun: dict[TaskName, PendingResult] = {}
        self._following: Iterator[Task] | None = None

    def use(
        self,
        workers: Workers,
        tuner: Tuner,
        on_last_task: Callable[[], None] | None = None,
        *,
        into_next_epoch: bool = False,
    ) -> None:
        """Names the workers for the tasks to come. With an empty window, tasks run on demand."""
        self._workers = workers
        self._tuner = tuner
        self._begun, workers.read_ahead = workers.read_ahead, {}
        self._on_last_task = on_last_task
        self._into_next_epoch = into_next_epoch
        self._delivered = 0
        tuner.restart()
        self._fill(max(min(tuner.workers, tuner.window), len(self._begun)), 1)

    def __iter__(self) -> "Pipeline":
        return self

    def has_ready(self) -> bool:
        """Whether a worker thread has the next batch done, so that `next` would give it at once."""
        outcome = getattr(self._pending[0][1], "outcome", None) if self._pending else None
        return outcome is not None and outcome.error is None and not outcome.exhausted

    def __next__(self) -> tuple[Any, Outcome]:
        self._waiting_since = monotonic()
        try:
            outcome = self._next_outcome()
        except BaseException as error:
            self.broken |= not isinstance(error, StopIteration)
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
        return batch, outcome

    def waited(self) -> float:
        """Seconds for which the training loop has been held up by the next batch."""
        asked, since = self.asked, self._waiting_since
        return 0.0 if asked is None or since is None else monotonic() - max(asked, since)

    def describe_wait(self) -> str:
        with contextlib.suppress(IndexError):
            return self._epoch.describe_wait() or self._pending[0][1].describe_wait()
        return "in the stage 'read'"

    def stop(self) -> None:
        """Makes `next` give up, from any thread."""
        self._stopped = True

    def flush(self) -> None:
        """Submits all that torch's loader would have, since workers' generators remember it."""
        self._fill(self._tuner.window if self._ended else self._tuner.prefetch, 1)

    def drop(self) -> None:
        """Frees the batches that were loaded and will not be asked for."""
        self._pending, self._failure = deque(), None
        self._begun, self._following = {}, None

    def _next_outcome(self) -> Outcome:
        pending, tuner = self._pending, self._tuner
        while not self._stopped:
            if not pending:
                if self._ended:
                    raise self._failure or StopIteration
                if self._submit(1, _SLICE_SECONDS):
                    self._fill(tuner.window, tuner.group)
                self._check_timeout()
                continue
            task, result = pending[0]
            outcome = result.wait(_SLICE_SECONDS)
            if outcome is None:
                self._check_timeout()
                self._fill(tuner.window, tuner.group)
                continue
            pending.popleft()
            outcome.step = task.step + 1
            self._epoch.collect(task, outcome)
            self._delivered += 1
            waited = self._delivered > 1 and self.waited() > _STARVED_SECONDS
            if tuner.observe(outcome, loop_waited=waited):
                self._workers.resize(tuner.workers)
            self._fill(tuner.window, tuner.group)
            if not outcome.exhausted:
                return outcome
        raise StopIteration

    def _fill(self, window: int, group: int) -> None:
        """Tops the window up, `group` tasks at a time."""
        group = max(1, min(group, window))
        while len(self._pending) + group <= window and not self._ended and self._submit(group, 0):
            pass
        if self._ended and self._into_next_epoch and self.slow_steps > 1 and not self._failure:
            self._begin_next_epoch(window)

    def _submit(self, count: int, seconds: float) -> bool:
        """Up to `count` tasks. False if the epoch had fewer at hand."""
        tasks: list[Task] = []
        try:
            while len(tasks) < count and (task := self._epoch.next_task(seconds)) is not None:
                if (result := self._begun.pop(task[:3], None)) is not None:
                    self._pending.append((task, result))
                    return True
                self._begun.clear()  # Results can be collected only in the order of submission.
                tasks.append(task)
        except Exception as ending:  # It is raised after the pending batches.
            self._ended = True
            self._failure = None if isinstance(ending, StopIteration) else ending
        try:
            self._pending += zip(tasks, self._workers.submit(tasks), strict=True)
        except Exception as error:
            self._ended, self._failure = True, error
        if self._ended and self._on_last_task is not None:
            self._on_last_task()
        return len(tasks) == count

    def _begin_next_epoch(self, window: int) -> None:
        workers = self._workers
        self._following = self._following or self._epoch.following()
        room = min(window - len(self._pending), _NEXT_EPOCH_BATCHES * workers.count)
        for task in itertools.islice(self._following, max(0, room - len(workers.read_ahead))):
            workers.read_ahead[task[:3]] = workers.executor.submit(task)

    def _check_timeout(self) -> None:
        if self._timeout and self.waited() >= self._timeout:
            raise timeout_error(self._timeout, self.describe_wait())
