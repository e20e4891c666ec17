"""What the loader needs of its data, whichever kind that is.

    Source.open -> Epoch.next_task -> Reader.read -> Epoch.collect -> the training loop
                   (plans)            (in a worker)  (in order)

Planning runs ahead of the loop. So each outcome carries the position after its batch, and the
loader adopts that position when it delivers the batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset, default_collate

from xla_data import _randomness
from xla_data._devices.backend import find_rank
from xla_data._errors import UsageError
from xla_data._executors.protocol import Executor
from xla_data._ops.collate import collate_as_torch
from xla_data._ops.dataset import Dataset
from xla_data._ops.streams.base import Stream
from xla_data._order.permutation import derive_seed
from xla_data._order.plan import Mask
from xla_data._sources.batching import Batching
from xla_data._sources.state import State, require_same
from xla_data._timing import RawSpan, stage

Collate = Callable[[Any], Any]


class Task(NamedTuple):
    """What goes to a worker for one batch."""

    seed: int
    epoch: int
    step: int
    keys: Any
    """What the reader needs to find the samples, such as their indices."""
    mask: Mask | None = None
    """Under `pad_last`, which rows are real."""
    worker: int | None = None
    """The only worker that can do this task, if there is one. Otherwise they take turns."""


class ValidIndices(np.ndarray):
    """Marks indices that we made ourselves: in range, and to be shown to users as plain ints."""


@dataclass(slots=True)
class Outcome:
    """What comes back."""

    spans: list[RawSpan] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    worker: Hashable = None
    batch: Any = None
    error: BaseException | None = None
    samples: int = 0
    """Real rows, without padding."""
    nbytes: int = 0
    seconds: float = 0.0
    """For which it kept a worker busy."""
    cpu_seconds: float = 0.0
    """Of the same, but only where the reader `reads_many`."""
    exhausted: bool = False
    """The worker's iterable had no more samples, so there is no batch."""
    step: int = 0
    """The epoch's step after this batch: the task's plus one, unless `Epoch.collect` changes it."""
    progress: Any = None
    """What `Epoch.cursor` needs to describe the position after this batch."""
    worker_state: tuple[int, Any] | None = None
    """The worker's number, and what it has to remember beyond this batch."""

    def add_work(self, spans: list[RawSpan], counts: dict[str, int]) -> None:
        """Books on this batch what was done for it elsewhere, before its own task."""
        self.spans[:0] = spans
        for name, amount in counts.items():
            self.counts[name] = self.counts.get(name, 0) + amount


class Reader(ABC):
    """Turns tasks into batches. Unless `batched`, `collate_fn` gets one sample by itself."""

    stateless = False
    """Whether a batch is the same whichever worker makes it."""
    native = False
    """Whether reading runs none of the user's Python, so that it suits threads."""
    reads_many = False
    """Whether `read_many` releases the GIL less often than a `read` for each task does."""
    has_position = False
    """Whether each copy keeps its own place in the data, which is lost with its worker."""
    makes_parts = False
    """Whether an assembler makes the batches from what it reads, so that only those are sized."""

    def __init__(self, dataset: Any, collate_fn: Collate, batched: bool) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.batched = batched
        self.may_seed = False
        """Whether it may reseed the global generators: never while the training loop runs."""
        self._in_worker = False

    @abstractmethod
    def read(self, task: Task, outcome: Outcome) -> None:
        """Fills in the outcome's batch and sample count."""

    def read_many(self, tasks: Sequence[Task]) -> list[Any]:
        """The batches of consecutive tasks. If it raises, each is given to `read` by itself."""
        raise NotImplementedError

    def enter_worker(self, number: int, workers: int) -> None:
        """Called once in each worker process."""
        self.may_seed = self._in_worker = True

    @property
    def has_seeded(self) -> bool:
        """Whether the dataset was found to need the global generators, which were put back."""
        return False

    def _collate(self, samples: Sequence[Any]) -> Any:
        with stage("collate"):
            collate = collate_as_torch if self.collate_fn is default_collate else self.collate_fn
            batch = collate(samples if self.batched else samples[0])
            del samples  # So that the time to free them counts as collating too.
            return batch

    def _seed_worker(self, task: Task, rank: int) -> None:
        """For transforms that ignore their `rng`, as torchvision's do."""
        if self._in_worker:
            _randomness.reseed(derive_seed(task.seed, task.epoch, task.step, rank))


@dataclass(frozen=True)
class Start:
    """Where reading begins."""

    seed: int
    epoch: int
    step: int = 0
    cursor: dict[str, Any] | None = None
    """From a loaded state."""


@dataclass(frozen=True)
class WorkerLayout:
    """The workers of an epoch, as far as they bear on its batches."""

    num_workers: int
    """As torch's loader would count them."""
    copies: int
    """How many copies of the dataset are read."""
    seed: int | None
    """The base seed of workers that persist from an earlier pass."""
    remote: bool
    """Whether they run on other hosts, so that nothing should be fetched to this one."""
    inline_reader: Reader | None
    """The reader, if it starts out on the training loop's thread."""


class Epoch(ABC):
    """The tasks of one epoch. It is made before workers are forked, so it starts no thread then.

    One thread at a time calls `next_task` and `collect`. The training loop's calls the rest.
    """

    def __init__(self, start: Start, base_seed: int, steps: int | None = None) -> None:
        self.start = start
        self.base_seed = base_seed
        """From which workers seed their global generators."""
        self.steps = steps

    @abstractmethod
    def next_task(self, seconds: float) -> Task | None:
        """The next task, or None if there is none that soon. Raises StopIteration at the end."""

    @abstractmethod
    def collect(self, task: Task, outcome: Outcome) -> None:
        """Sees each outcome in the order of the tasks, and sets its `progress`."""

    @abstractmethod
    def cursor(self, progress: Any) -> dict[str, Any]:
        """The JSON-safe position for an outcome's `progress`, or for None before the first."""

    def assembler(self, executor: Executor, reader: Reader) -> Reader | None:
        """Where workers make only parts of batches, a reader for this process that joins them.

        It does this epoch's tasks, and gives `executor`, which runs `reader`, tasks of its own.
        """
        return None

    def describe_wait(self) -> str | None:
        """Where the part is that an `assembler` waits for. Any thread may ask."""
        return None

    def epochs_begun(self, step: int) -> int:
        """More than one only for a sampler that repeats for ever."""
        return 1

    def following(self) -> Iterator[Task]:
        """The next epoch's tasks, where they are known now and reading them early costs nothing."""
        return iter(())

    def draw(self, count: int) -> None:  # noqa: B027
        """Plans the first `count` tasks, where only the training loop's thread may do that."""

    def close(self) -> None:  # noqa: B027
        """Ends all that planning started. `cursor` still works afterwards."""


class Source(ABC):
    """One rank's view of the data. It lasts from pass to pass."""

    seeks = False
    """Whether the order is ours, so that reading can start at any step without replaying."""
    endless = False
    """Whether its one epoch never ends, so that each pass goes on from the last."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self._dataset = dataset
        self._batching = batching

    @abstractmethod
    def reader(self, collate_fn: Collate) -> Reader: ...

    @abstractmethod
    def open(self, start: Start, workers: WorkerLayout) -> Epoch: ...

    @abstractmethod
    def steps(self) -> int:
        """Batches in a whole epoch. Raises TypeError where that is not known."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """JSON-safe facts that decide the batches, under a "kind"."""

    def idle_cursor(self) -> dict[str, Any]:
        """The cursor between two passes."""
        return {}

    def content_digest(self) -> str | None:
        """Tells this data from other data of the same `settings`."""
        return None

    def mixture_stats(self, here: Start) -> dict[Any, Any] | None:
        """For a `mix`, the "samples" and "passes" that all ranks have drawn of each source."""
        return None

    def set_epoch(self, epoch: int) -> None:
        """Tells foreign samplers and datasets. Ours get the epoch with each task."""
        _set_epoch(self._dataset, epoch)

    def owner(self) -> dict[str, Any]:
        """What `check` needs to refuse this rank's state on another, if it would be wrong there."""
        return {}

    def merge(self, states: Sequence[State]) -> State:
        """This rank's state, from a single state or from those of all the ranks that saved."""
        for other in states[1:]:
            if (other.epoch, other.step) != (states[0].epoch, states[0].step):
                raise UsageError(
                    f"These states were not saved together: one stands at step {states[0].step} "
                    f"of epoch {states[0].epoch}, and another at step {other.step} of epoch "
                    f"{other.epoch}. Pass each rank's state from the same checkpoint."
                )
            require_same(other.settings, states[0].settings)
        # The list is in the order of the processes, which a mesh need not follow.
        own = find_rank(), (self._batching.rank, self._batching.world_size)
        return states[next((rank for rank, ranks in own if ranks == len(states)), 0)]

    def check(self, state: State) -> None:
        """Refuses a state from other data or settings."""
        require_same(state.settings, self.settings())

    def restore(self, state: State) -> None:  # noqa: B027
        """Takes up a state that passed `check`. If it refuses even so, it leaves all as it was."""

    def start_of_pass(self, seed: int, number: int, steps: int) -> Start:
        """Where a pass begins, if each has `steps` batches."""
        try:
            epochs = -(-steps // max(1, self.steps()))
        except TypeError:
            epochs = 1
        return Start(seed, number * epochs)

    def steps_before(self, start: Start) -> int:
        """Batches from the beginning of the first epoch."""
        try:
            return start.step + (start.epoch and start.epoch * self.steps())
        except TypeError:
            raise UsageError(
                "The state was saved without steps, from data of unknown length, so it does not "
                "say how many steps were taken. Load it into a loader without steps."
            ) from None

    def empty_error(self, required: bool) -> UsageError | None:
        """For an epoch without a batch. torch's loader allows that, unless one is `required`."""
        dataset, batching = self._dataset, self._batching
        others_may_have = batching.world_size > 1 and not batching.drop_last
        if required or ((self.seeks or batching.sharded) and not others_may_have):
            return batching.empty_error(dataset, known_length(dataset))
        return None


def _set_epoch(dataset: Any, epoch: int) -> None:
    if isinstance(dataset, Dataset | Stream):
        return
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, Subset):
        _set_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            _set_epoch(part, epoch)


def known_length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None
