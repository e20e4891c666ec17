"""What Accelerate's `prepare` returns for a loader of ours."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import wrapt
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import synchronize_rng_states
from torch.utils.data import BatchSampler, IterableDataset

from xla_data._devices.gather import gather
from xla_data._devices.trees import Flat
from xla_data._loader import frameworks
from xla_data._loader.frameworks import Loader
from xla_data._sources.jsonable import from_json, to_json
from xla_data._sources.planned import PlannedSource
from xla_data._sources.protocol import known_length
from xla_data.integrations._stand_in import StandIn

State = dict[str, Any]


class PreparedLoader(StandIn):
    """Tells `accumulate` and `gather_for_metrics` of the last batch, through Accelerate's loader.

    Args:
        original: The loader that was passed to `prepare`, of which `loader` may be a copy.
        stock: Accelerate's own loader, which reads nothing itself.
        stateful: Whether `save_state` includes this loader unasked.
    """

    _loader: Loader
    _is_accelerate_prepared = True
    _batches_per_step = 1

    def __init__(self, loader: Loader, original: Loader, stock: Any, stateful: bool) -> None:
        super().__init__(loader)
        self._original, self._stock, self._stateful = original, stock, stateful
        self._base = stock.base_dataloader
        self._delivered: State | None = None
        """The state after the last batch that was handed on, while the loader is ahead of that."""
        self._superseded: State | None = None
        """The first rank's state, which `load_state` is about to give to every rank."""
        self._ended_epoch: int | None = None
        """Set from an epoch's last batch until its pass has run out."""
        if loader._batching.sharded:  # `join_uneven_inputs` reads and sets this.
            last_batch = loader._batching.last_batch
            vars(loader.batch_sampler)["even_batches"] = last_batch is None or last_batch.filled

    def __getattr__(self, name: str) -> Any:
        if name in ("end_of_dataloader", "remainder", "get_sampler", "gradient_state"):
            return getattr(self._stock, name)
        return super().__getattr__(name)

    @property
    def total_batch_size(self) -> int:
        loader = self._loader
        if isinstance(loader.batch_sampler, BatchSamplerShard):
            return self._stock.total_batch_size
        shard = getattr(loader.dataset, "num_processes", getattr(loader.sampler, "num_replicas", 1))
        return getattr(loader.batch_sampler, "batch_size", 1) * shard * loader._batching.world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self._loader.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        loader, position = self._loader, self._loader._position
        frameworks.fill_last_batch(loader, getattr(loader.batch_sampler, "even_batches", True))
        done = frameworks.steps_done(loader)
        self._stock.iteration = epoch = position.start.epoch
        if position.steps is None and not frameworks.shards_itself(loader):
            loader.set_epoch(epoch)
        self._delivered = None
        for batch in self._counted(done) if self._can_count() else self._read_ahead():
            self._ended_epoch = epoch if self._stock.end_of_dataloader else None
            yield batch
        self._delivered = self._ended_epoch = None

    def set_epoch(self, epoch: int) -> None:
        if self._delivered is not None and self._delivered["epoch"] != epoch:
            self._delivered = self._ended_epoch = None
        self._loader.set_epoch(epoch)

    def state_dict(self, *, all_ranks: bool = False) -> Any:
        if all_ranks:
            return gather(self.state_dict())
        state = self._delivered or self._loader.state_dict()
        return {**state, "ended": self._ended_epoch == state["epoch"]}

    def load_state_dict(self, state: Any) -> None:
        superseded, self._superseded = self._superseded, None
        if superseded is not None and state == superseded:
            return
        self._loader.load_state_dict(state)
        first = state[0] if isinstance(state, list | tuple) else state
        self._delivered, self._ended_epoch = None, first["epoch"] if first.get("ended") else None
        position = self._loader._position
        if self._stateful and first.get("ended"):  # As torchdata's loader does under Accelerate.
            self.set_epoch(1 + (position.pass_number if position.steps else first["epoch"]))

    def _can_count(self) -> bool:
        """Whether the last batch can be told without reading past it."""
        loader, source = self._loader, self._loader._source()
        if loader._position.steps is not None or source.endless:
            return True
        # The length of an iterable, or of a sampler that makes its own batches, may be a guess.
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        is_plain = type(batches) is BatchSampler and not isinstance(loader.dataset, IterableDataset)
        return (source.seeks or is_plain) and known_length(loader) is not None

    def _counted(self, done: int) -> Iterator[Any]:
        loader, stock = self._loader, self._stock
        if stock.rng_types:
            synchronize_rng_states(stock.rng_types, stock.synchronized_generator)
        stock.begin()
        source, batching, steps = loader._source(), loader._batching, known_length(loader)
        if loader._position.steps is not None:
            stock.remainder = 0
        elif isinstance(source, PlannedSource) and not batching.drop_last:
            stock.remainder = source.plan.order.length % batching.global_size
        for step, batch in enumerate(loader, done + 1):
            stock.end_of_dataloader = step == steps
            yield batch
        stock.end()

    def _read_ahead(self) -> Iterator[Any]:
        """Lets Accelerate's loader read ours, and keeps the state from running ahead with it."""
        states: deque[State] = deque()

        def noting_states(batches: Iterable[Any]) -> Iterator[Any]:
            for batch in batches:
                states.append(self._loader.state_dict())
                yield batch

        stock = self._stock
        stock.base_dataloader = _Redirected(self._base, lambda: noting_states(iter(self._loader)))
        try:
            for batch in stock:
                for _ in range(min(self._batches_per_step, len(states))):
                    self._delivered = states.popleft()
                yield batch
        finally:
            stock.base_dataloader = self._base


class DispatchedLoader(PreparedLoader):
    """For `dispatch_batches`: the first rank reads, and Accelerate deals its batches out."""

    def __init__(self, loader: Loader, original: Loader, stock: Any, stateful: bool) -> None:
        super().__init__(loader, original, stock, stateful)
        self._batches_per_step = 1 if stock.split_batches else stock.state.num_processes
        self._slice, stock.slice_fn = stock.slice_fn, self._slice_keeping_filler
        self._filler: list[Any] | None = None
        """The epoch's first rows, with which Accelerate fills its last batch."""
        self._wants_filler = False

    def __len__(self) -> int:
        return len(self._stock)

    @property
    def total_batch_size(self) -> int:
        return getattr(self._loader.batch_sampler, "batch_size", 1) * self._batches_per_step

    def steps_done(self) -> int:
        return -(-frameworks.steps_done(self._loader) // self._batches_per_step)

    def state_dict(self, *, all_ranks: bool = False) -> Any:
        state = super().state_dict(all_ranks=all_ranks)
        return state if all_ranks else {**state, "filler": to_json(self._filler)}

    def load_state_dict(self, state: Any) -> None:
        first = state[0] if isinstance(state, list | tuple) else state
        # The other ranks read nothing, and need only the epoch and the step.
        reads = self._stock.state.process_index == 0
        super().load_state_dict(first if reads else {**first, "workers": {}})
        self._filler = from_json(first.get("filler"))

    def _can_count(self) -> bool:
        return False

    def _read_ahead(self) -> Iterator[Any]:
        done, state = self.steps_done(), self._loader.state_dict()
        if done and self._ended_epoch == state["epoch"]:  # Accelerate cannot deal an empty pass.
            self._loader._position.set_epoch(state["epoch"] + 1)
            return
        self._filler = self._filler if done else None
        self._wants_filler = not self._stock._drop_last
        for step, batch in enumerate(super()._read_ahead(), done + 1):
            if self._stock.state.process_index:  # Its loader stands still, so it only counts.
                self._delivered = {**state, "step": step * self._batches_per_step}
                self._loader._position.set_epoch(state["epoch"] + 1)
            yield batch

    def _slice_keeping_filler(self, batch: Any, rows: slice, **place: int) -> Any:
        part = self._slice(batch, rows, **place)
        if not self._wants_filler:
            return part
        self._wants_filler, flat = False, Flat(part)
        if self._filler is None:
            self._filler = [tensor.to("cpu", copy=True) for tensor in flat.tensors]
        return flat.rebuild([kept.to(self._stock.state.device) for kept in self._filler])


class _Redirected(wrapt.ObjectProxy):
    """A loader with another's batches."""

    def __init__(self, loader: Any, start: Callable[[], Iterator[Any]]) -> None:
        super().__init__(loader)
        self._self_start = start

    def __iter__(self) -> Iterator[Any]:
        return self._self_start()
