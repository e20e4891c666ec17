"""What an executor offers, and what it needs of the job that it runs.

An executor is made as `Executor(job, workers)`. One thread at a time submits tasks, and waits for
their results in the order of submission; it may abandon some and go on to later ones.

In each process of its own, an executor calls `job.enter_worker(number, workers)` once and then
`job(task)` for each task, in order. Neither raises: an error comes back inside the outcome.
"""

from collections.abc import Hashable
from typing import Any, Protocol, runtime_checkable

from xla_data._timing import RawSpan, Trace


class Task(Protocol):
    @property
    def step(self) -> int:
        """The task's number. Worker processes take consecutive numbers in turn."""

    @property
    def worker(self) -> int | None:
        """The only worker that can do this task, if there is one."""


class Outcome(Protocol):
    spans: list[RawSpan]
    worker: Hashable
    error: BaseException | None


class Job(Protocol):
    @property
    def name(self) -> str:
        """What the workers are called in messages, as in "DataLoader worker 3"."""

    @property
    def stateless(self) -> bool:
        """Whether an outcome is the same whichever worker makes it."""

    @property
    def restartable(self) -> bool:
        """Whether a new worker can take over from one that was lost."""

    def enter_worker(self, number: int, workers: int, *, pack_errors: bool = True) -> None:
        """Without `pack_errors`, the executor makes an outcome's error fit to leave the process."""

    def __call__(self, task: Any, trace: Trace | None = None) -> Outcome: ...

    def failed(self, error: BaseException) -> Outcome:
        """The outcome of a task whose own could not be delivered."""


class PendingResult(Protocol):
    def wait(self, seconds: float) -> Any:
        """The outcome, or None if it takes longer. Raises only if the executor is beyond use."""

    def describe_wait(self) -> str:
        """For a stall's message, as "in the stage 'read', on worker 3". Any thread may ask."""


class Executor(Protocol):
    def submit(self, task: Task) -> PendingResult:
        """Returns at once."""

    def close(self) -> None:
        """Drops the waiting tasks and ends every worker. Any thread may call it, repeatedly."""


@runtime_checkable
class Graceful(Protocol):
    """An executor whose `close` lets workers finish their current tasks."""

    def shorten_grace(self) -> None:
        """Shortens that wait, after a timeout or Ctrl-C."""


def in_stage(stage: str | None) -> str:
    return f"in the stage {stage!r}" if stage else "waiting for its turn"
