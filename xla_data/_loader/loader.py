"""`DataLoader`: torch's loader, with sharding, exact resume and an upload to the device."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.data
from torch.utils.data import BatchSampler, IterableDataset
from typing_extensions import TypeVar

from xla_data import _randomness
from xla_data._arguments import whole_number
from xla_data._devices.backend import Device, open_backend, replicas_are_threads
from xla_data._devices.gather import gather
from xla_data._devices.protocol import Backend
from xla_data._errors import UsageError, XlaDataError
from xla_data._loader import resume
from xla_data._loader.choose_source import arrangement, choose_source, our_dataset, source_inputs
from xla_data._loader.iterator import Batches, CountedBatches
from xla_data._loader.open_epoch import open_epoch
from xla_data._loader.position import Position
from xla_data._loader.replicas import per_replica
from xla_data._loader.stats import Stats
from xla_data._loader.workers import IdleWorkers, WorkerSettings, choose_workers, default_workers
from xla_data._ops.collate import collate
from xla_data._ops.dataset import Dataset
from xla_data._ops.streams.base import Stream
from xla_data._order.share import Share
from xla_data._sources.batching import Batching, check_arguments, find_batching
from xla_data._sources.protocol import Reader, Source, Start
from xla_data._torch_compat import worker_state
from xla_data._torch_compat.epoch_sampler import EpochSampler
from xla_data._torch_compat.samplers import Samplers
from xla_data._torch_compat.stock_wrapper import StockWrapper

T_co = TypeVar("T_co", covariant=True, default=Any)

# What a copy of a loader makes anew: threads, workers, the device's handle, and caches.
_NOT_COPIED = (
    "_backend",
    "_content",
    "_idle",
    "_inputs",
    "_iterators",
    "_replicas",
    "_stats",
    "_wrapper",
)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Loads batches ahead of the training loop, in order, and puts them on a device.

    Given a dataset that is not ours and only torch's arguments, it yields the batches that torch's
    loader would. For our datasets, no `num_workers` means as many as pay off.

    Args:
        device: Where batches go: a torch device or `DeviceMesh`, a `jax.Device`, a JAX sharding or
            a dict of them. On XLA the loader also ends each step. None leaves batches as collated.
        seed: Keys the shuffle and the random transforms, whatever the workers. Without it a
            sharded loader uses 0, and any other draws from torch's generator.
        global_batch_size: Shards the data: rank r gets the r-th slice of each global batch.
        rank, world_size: Unless given, found from XLA or `torch.distributed` as a pass starts.
        steps: Makes a pass exactly this many batches, running through as many epochs as that takes.
        pad_last: Yields `(batch, mask)` with one shape throughout; the mask marks real rows.
        executor: "thread", "process", "ray", or "auto" to choose by the dataset.
        input_sharding: For "xla" under SPMD or for "jax", a sharding or a dict of them.
        batches_per_execution: How many batches make one XLA step.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Device = None,
        seed: int | None = None,
        global_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        pad_last: bool = False,
        executor: str = "auto",
        input_sharding: Any = None,
        batches_per_execution: int = 1,
        steps: int | None = None,
    ) -> None:
        self._given = {name: value for name, value in locals().items() if name in _PARAMETERS}
        check_arguments(self._given)
        self._outer_share: Share | None = None
        self._batching = batching = find_batching(self._given, starting=False)
        self._ours = ours = our_dataset(dataset)
        has_samplers = sampler is not None or batch_sampler is not None
        seeded = ours is not None or seed is not None or batching.sharded
        indexed = not isinstance(dataset, IterableDataset)
        keeps_order = isinstance(dataset, Stream) or (indexed and seeded and not has_samplers)
        if num_workers is None:
            num_workers = default_workers(ours is not None, executor)
        if ours is not None and collate_fn is None and (batching.size or batch_sampler is not None):
            collate_fn = collate
        try:
            super().__init__(
                dataset,
                batching.size if batching.sharded else batch_size,
                None if keeps_order else shuffle,
                sampler,
                batch_sampler,
                whole_number("num_workers", num_workers, 0),
                collate_fn,
                pin_memory,
                drop_last,
                timeout,
                worker_init_fn,
                multiprocessing_context,
                generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                pin_memory_device=pin_memory_device,
                in_order=in_order,
            )
        except ValueError as error:
            raise error if isinstance(error, XlaDataError) else UsageError(*error.args) from None
        self._default_prefetch = None if prefetch_factor is not None else self.prefetch_factor
        self._position = Position(Start(self._first_seed(seed), 0), steps and int(steps))
        self._loaded: resume.Loaded | None = None
        self._epoch_sampler = EpochSampler(self._position)
        if keeps_order:
            self._install_sampler(self._epoch_sampler)
        self._reset()
        self._source()

    @property
    @per_replica
    def device(self) -> Any:
        """Where batches go. A subclass may assign it for its own use, which moves no batch."""
        if "device" in vars(self):
            return vars(self)["device"]
        return self._backend.device

    @device.setter
    def device(self, device: Any) -> None:
        vars(self)["device"] = device

    @per_replica
    def __iter__(self) -> Batches:  # type: ignore[override]
        return self._wrapper.iterate(self._get_iterator)

    @per_replica
    def __len__(self) -> int:
        """Batches in a whole pass, on this rank."""
        if self._position.steps is not None:
            return self._position.steps
        source = self._source()
        if isinstance(self.dataset, IterableDataset) and self._ours is None:
            self._IterableDataset_len_called = len(self.dataset)  # type: ignore[arg-type, assignment]
        return source.steps()

    @per_replica
    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, and tells a foreign sampler or dataset that listens.

        Setting the epoch of a state that was just loaded keeps its step. Under `steps`, this
        numbers the passes.
        """
        source = self._source()
        self._position.set_epoch(epoch)
        if self._position.steps is None:
            source.set_epoch(epoch)

    @per_replica
    def state_dict(self, *, all_ranks: bool = False) -> Any:
        """The position after the last batch that was handed over, as a dict of JSON-safe values.

        With `all_ranks`, which every rank must ask for at the same step, it is a list of them all.
        A stream resumes from that at once, on any number of ranks.
        """
        self._wrapper.refuse_state_if_ahead()
        state = resume.save(self).to_dict()
        return gather(state) if all_ranks else state

    @per_replica
    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass continue from a saved position, or says why it cannot.

        It takes one rank's state, or a list of all ranks' states in the order of their ranks.
        """
        resume.load(self, state)

    @per_replica
    def stats(self) -> dict[str, Any]:
        """JSON-safe totals for the batches handed over so far. It never waits for the device."""
        if self._stats.executor is None:
            settings = self._choose_workers(self._source().reader(self.collate_fn))
            self._stats.describe(settings.kind, self._idle.tuner(settings, settings.count or 0))
        sources = self._source().mixture_stats(self._position.here())
        return self._stats.summary() | ({} if sources is None else {"sources": sources})

    @per_replica
    def log_stats(self, writer: Any, *, every: int = 100) -> None:
        """Calls `writer.add_scalar`, as on TensorBoard's `SummaryWriter`, every so many batches.

        `None` stops that.
        """
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise UsageError(f"{writer!r:.80} has no add_scalar(). Pass a SummaryWriter.")
        self._stats.log_to(writer, whole_number("every", every, 1))

    @per_replica
    def close(self) -> None:
        """Ends every thread and process of the loader. It can be iterated over again."""
        for iterator in list(self._iterators):
            iterator.close()
        self._idle.close()

    def check_worker_number_rationality(self) -> None:
        """torch's warning about too many worker processes, unless the workers are not those."""
        executor = self._given["executor"]
        if executor == "process" or (executor == "auto" and self._ours is None):
            super().check_worker_number_rationality()

    def __enter__(self) -> "DataLoader[T_co]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()
        self._source()

    def __copy__(self) -> "DataLoader[T_co]":
        """Shares the dataset and any sampler that was passed in, and has a position of its own."""
        clone, own = type(self).__new__(type(self)), copy.copy(self._position)
        vars(clone).update(self.__getstate__(), _position=own, _epoch_sampler=EpochSampler(own))
        if self.sampler is self._epoch_sampler:
            vars(clone)["batch_sampler"] = copy.copy(self.batch_sampler)
            if getattr(self.batch_sampler, "sampler", self.sampler) is self.sampler:
                clone._install_sampler(clone._epoch_sampler)
        clone.__setstate__({})
        return clone

    # Starting a pass.

    @per_replica
    def _get_iterator(self) -> Batches:  # type: ignore[override]
        self._source(starting=True)
        # Like torch's, a loader with persistent workers has one iterator, which starts over.
        iterator = next(iter(self._iterators), None) if self._persists_as_torch else None
        if iterator is not None:
            iterator.close()
        self._position.begin_pass()
        if self._position.steps is not None:
            iterator = CountedBatches(
                functools.partial(open_epoch, self), self._position, self._backend_in_use
            )
        elif iterator is None:
            iterator = Batches(open_epoch(self))
        else:
            iterator._hold(open_epoch(self))
        self._iterators.add(iterator)
        return iterator

    def _choose_workers(self, reader: Reader) -> WorkerSettings:
        return choose_workers(self, reader, stateful=bool(self._stateful_parts()))

    @property
    def _persists_as_torch(self) -> bool:
        return self.persistent_workers and not self._position.source.seeks

    # The source, which follows the loader's attributes and the job's ranks.

    def _reset(self) -> None:
        self._stats = Stats()
        self._wrapper = StockWrapper()
        self._idle = IdleWorkers()
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()
        self._inputs: list[Any] = []
        self._in_replica_thread = replicas_are_threads()
        self._replicas: dict[int, tuple[int, DataLoader[T_co]]] = {}

    def _source(self, *, starting: bool = False) -> Source:
        """Unless a pass is `starting`, this leaves the device's runtime alone."""
        # A thread that a replica's thread starts would find the rank of the first replica.
        looks_again = not self._in_replica_thread and (starting or self._batching.world_size == 1)
        if looks_again or not self._inputs:
            outer = self._outer_share
            self._use_batching(find_batching(self._given, starting=starting, outer=outer))
        inputs = [self._batching, *source_inputs(self)]
        if self._inputs and not starting:
            inputs.append(self._inputs[-1])  # Reading a `Subset`'s indices is too slow for here.
        else:
            inputs.append(None if self._ours is None else arrangement(self.dataset))
        if inputs != self._inputs:
            if self._inputs:
                self._ours = our_dataset(self.dataset)
            self._position.source = choose_source(self, self._batching)
            self._inputs = inputs
            resume.follow_rank(self)
        return self._position.source

    @per_replica
    def _share_under(self, outer: Share | None) -> Share | None:
        """For a loader around this one, whose devices hold `outer`: the rows that it will get."""
        self._outer_share = outer
        self._source(starting=True)
        return self._batching.share if self._batching.sharded else None

    def _use_batching(self, batching: Batching) -> None:
        if batching == self._batching:
            return
        for sampler in Samplers(self.sampler, self.batch_sampler, None).all:
            if type(sampler) is BatchSampler and sampler.batch_size == self._batching.size:
                sampler.batch_size = batching.size or 1
        self._batching, vars(self)["batch_size"] = batching, batching.size
        vars(self).pop("_backend", None)

    def _install_sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler  # torch forbids the plain assignment.
        if isinstance(self.batch_sampler, BatchSampler):
            self.batch_sampler.sampler = sampler
            vars(self.batch_sampler).pop("set_epoch", None)
            if isinstance(sampler, EpochSampler):
                # After skip_first_batches, the Transformers Trainer tells only this of the epoch.
                vars(self.batch_sampler)["set_epoch"] = sampler.set_epoch

    def _first_seed(self, seed: int | None) -> int:
        ours = self._ours
        if seed is not None:
            return whole_number("seed", seed)
        # Ranks must agree without talking, and their generators are often seeded apart.
        if self._batching.sharded or (ours is None and isinstance(self.dataset, IterableDataset)):
            return 0
        if ours is None:  # torch's loader draws nothing here.
            return (self.generator or torch.default_generator).initial_seed() % 2**53
        if self._batching.shuffle or ours._runs_python or ours._is_random:
            return _randomness.draw_seed(self.generator) >> 10  # JSON readers keep 53 bits.
        return 0

    @functools.cached_property
    def _backend(self) -> Backend:
        """Opened on first use, since loaders are often built before SPMD is switched on."""
        backend = open_backend(
            self._given["device"],
            self._given["input_sharding"],
            share=self._batching.share if self._batching.sharded else None,
            copy=self._ours is None,
        )
        if isinstance(self._ours, Dataset) and self._ours._shapes_vary:
            backend.shapes.enabled = False
        return backend

    @property
    def _backend_in_use(self) -> Backend | None:
        return None if self._given["device"] is None else self._backend

    def _stateful_parts(self) -> list[Any]:
        return worker_state.stateful_parts(self.dataset)

    @functools.cached_property
    def _content(self) -> str | None:
        """Kept for an epoch, since a state may be saved at every step."""
        return self._position.source.content_digest()


_PARAMETERS = frozenset(inspect.signature(DataLoader.__init__).parameters) - {"self"}
