"""Tasks from our own plan: sharded, resumable at once, and the same for any workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from torch.utils.data import default_collate

from xla_data._errors import UsageError
from xla_data._ops.collate import collate
from xla_data._ops.dataset import Dataset
from xla_data._ops.foreign import TorchOperation
from xla_data._ops.indices import checked_indices
from xla_data._ops.lookahead import Lookahead, Upcoming
from xla_data._ops.rng import RngKey
from xla_data._order.mix_order import MixOrder
from xla_data._order.order import Indices, OrderRequest
from xla_data._order.permutation import derive_seed
from xla_data._order.plan import PlainOrder, Plan
from xla_data._sources.batching import Batching
from xla_data._sources.content import content_of
from xla_data._sources.protocol import (
    Collate,
    Epoch,
    Outcome,
    Reader,
    Source,
    Start,
    Task,
    ValidIndices,
    WorkerLayout,
    known_length,
)
from xla_data._sources.state import State, damaged, require_same

# Each source of a mixture walks through the plan at its own pace.
_RUNS_KEPT = 16


class PlannedSource(Source):
    """`saved` is the state that the loader has loaded, whose order this source keeps to."""

    seeks = True

    def __init__(
        self,
        dataset: Any,
        make_reader: Callable[[Collate], Reader],
        batching: Batching,
        seed: int,
        saved: State | None,
    ) -> None:
        if not hasattr(dataset, "__len__"):
            raise UsageError(
                f"{type(dataset).__name__} has no __len__, so the loader cannot order its "
                "samples. Define it, or pass a sampler."
            )
        super().__init__(dataset, batching)
        self._make_reader = make_reader
        self._seed = seed
        self._length = len(dataset)
        fits = saved is not None and saved.settings.get("dataset", {}).get("length") == self._length
        self._followed = saved if fits else None
        self._plan = self._make_plan(seed, self._followed)
        self._refuse_short_batch()

    @property
    def plan(self) -> Plan:
        if len(self._dataset) != self._length:  # A user's dataset may grow between epochs.
            self._followed, self._length = None, len(self._dataset)
            self._plan = self._make_plan(self._seed, None)
        return self._plan

    def plan_for_others(self) -> Plan:
        """The same samples without a mixture's aliases, which indexing does not accept."""
        plan = self.plan
        if isinstance(plan.order, MixOrder) and not self._dataset._is_scheduled:
            return self._make_plan(self._seed, self._followed, "repeats")
        return plan

    def reader(self, collate_fn: Collate) -> Reader:
        return self._make_reader(collate_fn)

    def open(self, start: Start, workers: WorkerLayout) -> Epoch:
        self._refuse_short_batch()
        if not self.plan.steps:
            raise self._batching.empty_error(self._dataset, self.plan.order.length)
        base_seed = derive_seed(start.seed, start.epoch, self._batching.rank) >> 1
        fetches_here = isinstance(self._dataset, Dataset) and not workers.remote
        dataset = self._dataset if fetches_here else None
        return _PlannedEpoch(start, base_seed, self.plan, dataset, workers.num_workers)

    def steps(self) -> int:
        return self.plan.steps

    def settings(self) -> dict[str, Any]:
        return {**self._given_settings(), "order": self.plan.order.settings()}

    def content_digest(self) -> str | None:
        return content_of(self._dataset)

    def mixture_stats(self, here: Start) -> dict[Any, Any] | None:
        order = self.plan.order
        return order.sources(here.epoch, here.step) if isinstance(order, MixOrder) else None

    def check(self, state: State) -> None:
        # The order comes later, since one that is asked to follow other data cannot say why.
        saved = {name: value for name, value in state.settings.items() if name != "order"}
        require_same(saved, self._given_settings())

    def restore(self, state: State) -> None:
        plan = self._make_plan(state.seed, state)
        if not isinstance(plan.order, MixOrder):  # which compares only the past of its schedule
            require_same({"order": state.settings.get("order")}, {"order": plan.order.settings()})
        if state.step > plan.steps:
            raise damaged(f"it stands at step {state.step} of {plan.steps}")
        self._plan, self._seed, self._length = plan, state.seed, len(self._dataset)
        self._followed = state

    def start_of_pass(self, seed: int, number: int, steps: int) -> Start:
        return Start(seed, *divmod(number * steps, max(1, self.plan.steps)))

    def _given_settings(self) -> dict[str, Any]:
        return {"kind": "plan", "dataset": identity(self._dataset), **self._batching.settings()}

    def _refuse_short_batch(self) -> None:
        batching = self._batching
        rest = self.plan.order.length % batching.global_size
        has_rule = batching.drop_last or batching.pad_last or batching.last_batch
        if rest and batching.world_size > 1 and not has_rule:
            raise batching.short_batch_error(rest)

    def _make_plan(
        self, seed: int, state: State | None, indices: Literal["aliases", "repeats"] = "aliases"
    ) -> Plan:
        dataset, batching = self._dataset, self._batching
        size, shuffle = batching.global_size, batching.shuffle
        ends: dict[str, Any] = {"drop_last": batching.drop_last, "pad_last": batching.pad_last}
        saved = None if state is None else state.settings.get("order")
        plain = PlainOrder(len(dataset), shuffle, seed)
        order = None
        # Release 0.1 gave torch's `Subset` the plain order, whatever it wrapped.
        if isinstance(dataset, Dataset) and not (
            isinstance(dataset, TorchOperation) and saved == plain.settings()
        ):
            at = (0, 0) if state is None else (state.epoch, state.step)
            request = OrderRequest(
                seed if shuffle else 0, shuffle, size, saved=saved, resumed_at=at, **ends
            )
            order = dataset._order(replace(request, indices=indices))
        order = plain if order is None else order
        return Plan(order, size, batching.share, last_batch=batching.last_batch, **ends)


class _PlannedEpoch(Epoch):
    def __init__(
        self, start: Start, base_seed: int, plan: Plan, dataset: Dataset | None, workers: int
    ) -> None:
        super().__init__(start, base_seed, plan.steps)
        self._plan = plan
        self._remaining = plan.steps - start.step
        self._tasks = self._tasks_from(start.epoch, start.step)
        self._to_fetch = dataset if self._remaining else None
        self._lookahead: Lookahead | None = None
        self._workers = workers
        self._most_in_flight: int | None = None
        self._in_flight = 0

    def next_task(self, seconds: float) -> Task | None:
        if self._to_fetch is not None:
            self._start_lookahead(self._to_fetch)
        if self._most_in_flight is not None and self._in_flight >= self._most_in_flight:
            return None
        task = next(self._tasks)
        self._in_flight += 1
        return task

    def following(self) -> Iterator[Task]:
        # It would download for an epoch that may never come.
        return self._tasks_from(self.start.epoch + 1, 0) if self._lookahead is None else iter(())

    def collect(self, task: Task, outcome: Outcome) -> None:
        self._in_flight -= 1
        if (lookahead := self._lookahead) is not None:
            lookahead.reached(outcome.step - self.start.step, self._remaining)

    def cursor(self, progress: Any) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        lookahead, self._lookahead, self._to_fetch = self._lookahead, None, None
        if lookahead is not None:
            lookahead.close()

    def _tasks_from(self, epoch: int, first: int) -> Iterator[Task]:
        seed, rows = self.start.seed, enumerate(self._plan.walk(epoch, first), first)
        return (Task(seed, epoch, step, at.view(ValidIndices), mask) for step, (at, mask) in rows)

    def _start_lookahead(self, dataset: Dataset) -> None:
        self._to_fetch = None
        self._lookahead = dataset._lookahead(_upcoming(self._plan, self.start))
        if self._lookahead is not None:
            self._lookahead.reached(0, self._remaining)
            # Reading further ahead than a small cache can hold would evict shards still needed.
            if (lead := getattr(self._lookahead, "lead", None)) is not None:
                self._most_in_flight = max(lead, self._workers + 1)


class DatasetReader(Reader):
    """For a `Dataset` of ours, which answers for a whole batch."""

    stateless = True
    rotates = False
    """Whether a mixture's partial pass moves with the epoch, though a sampler gives the indices."""

    def __init__(self, dataset: Dataset, collate_fn: Collate, batched: bool, rank: int) -> None:
        super().__init__(dataset, collate_fn, batched)
        like_ours = collate_fn is default_collate and dataset._collates_like_torch
        self._whole_batches = batched and (collate_fn is collate or like_ours)
        self.native = not dataset._runs_python and (self._whole_batches or not batched)
        self.reads_many = self.native and batched and dataset._reads_many
        self._rank = rank

    def read(self, task: Task, outcome: Outcome) -> None:
        self._seed_worker(task, self._rank)
        indices, rng_key = self._indices(task), RngKey(task.seed, task.epoch)
        outcome.samples = len(indices)
        if self._whole_batches:
            outcome.batch = self.dataset._batch(indices, rng_key)
        else:
            outcome.batch = self._collate(self.dataset._samples(indices, rng_key))

    def read_many(self, tasks: Sequence[Task]) -> list[Any]:
        first = tasks[0]
        if tasks[-1].epoch != first.epoch:
            raise NotImplementedError
        rng_key = RngKey(first.seed, first.epoch)
        return list(self.dataset._batches(list(map(self._indices, tasks)), rng_key))

    def _indices(self, task: Task) -> Indices:
        if type(task.keys) is ValidIndices:
            return np.asarray(task.keys)
        indices = checked_indices(task.keys, len(self.dataset))
        return self.dataset._in_epoch(indices, task.epoch) if self.rotates else indices


def identity(dataset: Any) -> dict[str, Any]:
    """What a state records of a map-style dataset."""
    if isinstance(dataset, Dataset) and not isinstance(dataset, TorchOperation):
        return {"length": len(dataset), "identity": dataset._identity()}
    return {"length": known_length(dataset)}


def _upcoming(plan: Plan, start: Start) -> Upcoming:
    """The indices of the n-th batch from `start`, running on into later epochs."""
    run = lru_cache(_RUNS_KEPT)(plan.run)

    def indices(batch: int) -> Indices:
        epochs, step = divmod(start.step + batch, plan.steps)
        place = step % plan.run_steps
        return run(start.epoch + epochs, step - place, plan.run_steps)[place].indices

    return indices
