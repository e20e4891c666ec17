"""Tasks from our own plan: sharded, resumable at once, and the same for any workers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from xla_data._errors import UsageError
from xla_data._loader.arguments import Batching
from xla_data._loader.readers.base import Planned, Reader
from xla_data._loader.sources.base import Crew, Schedule, Start
from xla_data._loader.sources.indexed import IndexedSource
from xla_data._loader.state import State, damaged, require_same
from xla_data._loader.task import Outcome, Task
from xla_data._ops.dataset import Dataset, Lookahead
from xla_data._order.order import Indices, OrderRequest
from xla_data._order.permutation import derive_seed
from xla_data._order.plan import PlainOrder, Plan, Rows


class PlannedSource(IndexedSource):
    def __init__(self, dataset: Any, batching: Batching, seed: int) -> None:
        if not hasattr(dataset, "__len__"):
            raise UsageError(
                f"{type(dataset).__name__} has no __len__, so the loader cannot order its "
                "samples. Define it, or pass a sampler."
            )
        batched = batching.size is not None
        super().__init__(dataset, batched=batched, rank=batching.rank, seeded=True)
        self._batching = batching
        self._seed = seed
        self._length = len(dataset)
        self._plan = self._make_plan(seed, None)

    @property
    def plan(self) -> Plan:
        if len(self._dataset) != self._length:  # A user's dataset may grow between epochs.
            self._plan = self._make_plan(self._seed, None)
            self._length = len(self._dataset)
        return self._plan

    def open(self, start: Start, crew: Crew) -> Schedule:
        base_seed = derive_seed(start.seed, start.epoch, self._batching.rank) >> 1
        fetches_here = isinstance(self._dataset, Dataset) and not crew.remote
        dataset = self._dataset if fetches_here else None
        return _PlannedSchedule(start, base_seed, self.plan, dataset, crew.num_workers)

    def settings(self) -> dict[str, Any]:
        return {**self._given_settings(), "order": self.plan.order.settings()}

    def restore(self, state: State) -> None:
        # The rest goes first, since an order that is asked to follow other data cannot say why.
        saved = {name: value for name, value in state.settings.items() if name != "order"}
        require_same(saved, self._given_settings())
        plan = self._make_plan(state.seed, state.settings.get("order"))
        require_same({"order": state.settings.get("order")}, {"order": plan.order.settings()})
        if state.step > plan.steps:
            raise damaged(f"it stands at step {state.step} of {plan.steps}")
        self._plan, self._seed, self._length = plan, state.seed, len(self._dataset)

    def _given_settings(self) -> dict[str, Any]:
        return {"kind": "plan", "dataset": self._identity(), **self._batching.settings()}

    def _make_plan(self, seed: int, saved: dict[str, Any] | None) -> Plan:
        dataset, batching = self._dataset, self._batching
        size, shuffle = batching.global_size, batching.shuffle
        ends = {"drop_last": batching.drop_last, "pad_last": batching.pad_last}
        order = None
        if isinstance(dataset, Dataset):
            request = OrderRequest(seed if shuffle else 0, shuffle, size, saved=saved, **ends)
            order = dataset._order(request)
        if order is None:
            order = PlainOrder(len(dataset), shuffle, seed)
        if batching.world_size > 1 and order.length % size and not any(ends.values()):
            raise batching.short_batch_error(order.length % size)
        return Plan(order, size, batching.rank, batching.world_size, **ends)


class _PlannedSchedule(Schedule):
    def __init__(
        self, start: Start, base_seed: int, plan: Plan, dataset: Dataset | None, workers: int
    ) -> None:
        super().__init__(start, base_seed, plan.steps)
        self._plan = plan
        self._dataset = dataset
        self._remaining = max(0, plan.steps - start.step)
        self._rows: Iterator[tuple[int, Rows]] = enumerate(
            plan.walk(start.epoch, start.step), start.step
        )
        self._lookahead: Lookahead | None = None
        self._workers = workers
        self._lead: int | None = None
        self._unfinished = 0

    def begin(self, reader: Reader | None) -> None:
        if self._dataset is not None and self._remaining:
            self._lookahead = self._dataset._lookahead(partial(_upcoming, self._plan, self.start))
        if self._lookahead is not None:
            self._lookahead.reached(0, self._remaining)
            # Reading further ahead than a small cache can hold would evict shards still needed.
            if (lead := getattr(self._lookahead, "lead", None)) is not None:
                self._lead = max(lead, self._workers + 1)

    def take(self, seconds: float) -> Task | None:
        if self._lead is not None and self._unfinished >= self._lead:
            return None
        step, (indices, mask) = next(self._rows)
        self._unfinished += 1
        return Task(self.start.seed, self.start.epoch, step, indices.view(Planned), mask)

    def finished_with(self, task: Task, outcome: Outcome) -> None:
        self._unfinished -= 1
        if (lookahead := self._lookahead) is not None:
            lookahead.reached(task.step + 1 - self.start.step, self._remaining)

    def close(self) -> None:
        lookahead, self._lookahead = self._lookahead, None
        if lookahead is not None:
            lookahead.close()


def _upcoming(plan: Plan, start: Start, batch: int) -> Indices:
    """The indices of a pass's n-th batch, running on into later epochs."""
    epochs, step = divmod(start.step + batch, plan.steps)
    return plan.run(start.epoch + epochs, step, 1)[0].indices
