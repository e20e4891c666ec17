"""What the four kinds of source have in common.

A `Source` lives as long as its loader. For each pass it opens a `Schedule`, which gives out tasks
ahead of time and is told which of them reached the training loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from xla_data._loader.readers.base import Reader
from xla_data._loader.state import State, require_same
from xla_data._loader.task import Outcome, Task


@dataclass(frozen=True)
class Start:
    """Where a pass begins."""

    seed: int
    epoch: int
    step: int = 0
    cursor: dict[str, Any] | None = None


@dataclass(frozen=True)
class Crew:
    """The workers of a pass, as far as they bear on its batches."""

    num_workers: int
    """As torch's loader would count them."""
    copies: int
    """How many copies of the dataset are read."""
    seed: int | None
    """The base seed of workers that persist from an earlier pass."""
    remote: bool
    """Whether they run on other hosts, so that nothing should be fetched to this one."""


class TaskQueue:
    """Passes tasks, and then their end or an error, to the thread that calls `Schedule.take`."""

    def __init__(self) -> None:
        self._items: SimpleQueue[Task | BaseException | bool] = SimpleQueue()

    def put(self, task: Task) -> None:
        self._items.put(task)

    def end(self, cause: BaseException) -> None:
        # A StopIteration's traceback would hold every frame above it, and the loader with them.
        self._items.put(True if isinstance(cause, StopIteration) else cause)

    def wake(self) -> None:
        self._items.put(False)

    def take(self, seconds: float) -> Task | None:
        if not seconds and self._items.empty():
            return None
        try:
            item = self._items.get(timeout=seconds or None)
        except Empty:
            return None
        if isinstance(item, BaseException):
            raise item
        if item is True:
            raise StopIteration
        return item or None


class Schedule(ABC):
    """One pass. `take` and `finished_with` run on the loading side, the rest in the user's loop."""

    def __init__(self, start: Start, base_seed: int, steps: int | None = None) -> None:
        self.start = start
        self.base_seed = base_seed
        """From which workers seed their global generators."""
        self.step = start.step
        """How many of the epoch's batches were handed over."""
        self.steps = steps

    @abstractmethod
    def take(self, seconds: float) -> Task | None:
        """The next task, or None if there is none that soon. Raises StopIteration at the end."""

    def begin(self, reader: Reader | None) -> None:
        """Called once the workers exist, with the reader if there are none. Forking is over."""
        return

    def draw(self, ahead: int) -> None:
        """Does on the user's thread what must be done there for the first `ahead` tasks."""
        return

    def finished_with(self, task: Task, outcome: Outcome) -> None:
        return

    def handed(self, task: Task, outcome: Outcome) -> None:
        self.step = task.step + 1

    def cursor(self) -> dict[str, Any]:
        return {}

    def wake(self) -> None:
        """Cuts short a `take` that is waiting, from any thread."""
        return

    def describe_wait(self) -> str:
        """Where `take` is held up."""
        return "in the stage 'read'"

    def close(self) -> None:
        return


class Source(ABC):
    @abstractmethod
    def reader(self, collate_fn: Callable[[Any], Any]) -> Reader: ...

    @abstractmethod
    def open(self, start: Start, crew: Crew) -> Schedule: ...

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """JSON-safe facts that decide the batches, under a "kind"."""

    def idle_cursor(self) -> dict[str, Any]:
        """The cursor between two passes."""
        return {}

    def restore(self, state: State) -> None:
        """Refuses a state that does not fit, leaving all as it was."""
        require_same(state.settings, self.settings())


def known_length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None
