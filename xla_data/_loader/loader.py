"""`DataLoader`: torch's loader, with sharding, exact resume and an upload to the device."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.data
from torch.utils.data import IterableDataset

from xla_data import _randomness
from xla_data._arguments import EXECUTORS, one_of, whole_number
from xla_data._devices.backend import Device, open_backend, parse_device
from xla_data._devices.protocol import Backend
from xla_data._errors import UsageError, XlaDataError
from xla_data._loader.arguments import find_batching
from xla_data._loader.frameworks import FrameworkGuard
from xla_data._loader.job import Job
from xla_data._loader.passes import Batches, Pass, Setting
from xla_data._loader.position import EpochSampler, Position
from xla_data._loader.sources.base import Crew, Source, Start
from xla_data._loader.sources.iterated import IteratedSource
from xla_data._loader.sources.planned import PlannedSource
from xla_data._loader.sources.sampled import SampledSource
from xla_data._loader.sources.samplers import Samplers
from xla_data._loader.sources.streamed import StreamedSource
from xla_data._loader.staffing import Reserve, default_workers, staff
from xla_data._loader.state import State, require_same
from xla_data._loader.stats import Stats
from xla_data._ops.collate import collate
from xla_data._ops.dataset import Dataset, Stream


class DataLoader(FrameworkGuard, torch.utils.data.DataLoader[Any]):
    """Loads batches ahead of the training loop, in order, and puts them on a device.

    Given a dataset that is not ours and only torch's arguments, it yields the batches that torch's
    loader would. For our datasets, no `num_workers` means as many as pay off.

    Args:
        device: Where batches go. On XLA the loader also ends each step. None leaves them as
            they were collated.
        seed: Keys the shuffle and the random transforms, whatever the workers. Without it a
            sharded loader uses 0, and any other draws from torch's generator.
        global_batch_size: Shards the data: rank r gets the r-th slice of each global batch.
        rank, world_size: Found from XLA or `torch.distributed` unless given.
        pad_last: Yields `(batch, mask)` with one shape throughout; the mask marks real rows.
        executor: "thread", "process", "ray", or "auto" to choose by the dataset.
        input_sharding: Under SPMD, a `ShardingSpec` or a dict of them.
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
    ) -> None:
        self._given = {name: value for name, value in locals().items() if name in _PARAMETERS}
        self._executor = one_of("executor", executor, EXECUTORS)
        self._batches_per_execution = whole_number(
            "batches_per_execution", batches_per_execution, 1
        )
        self._batching = batching = find_batching(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            shuffle=bool(shuffle),
            drop_last=drop_last,
            pad_last=pad_last,
            rank=rank,
            world_size=world_size,
            device=device,
            has_sampler=sampler is not None,
            has_batch_sampler=batch_sampler is not None,
        )
        ours = isinstance(dataset, Dataset | Stream)
        seeded = seed is not None or batching.sharded
        indexed = not isinstance(dataset, IterableDataset)
        planned = indexed and (ours or seeded) and sampler is None and batch_sampler is None
        if num_workers is None:
            num_workers = default_workers(dataset, executor)
        if ours and collate_fn is None and (batching.size or batch_sampler is not None):
            collate_fn = collate
        try:
            super().__init__(
                dataset,
                batching.size if batching.sharded else batch_size,
                None if planned or isinstance(dataset, Stream) else shuffle,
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
        self._host_local = batching.world_size > 1
        if parse_device(device) is None:
            open_backend(None, input_sharding)  # It refuses a sharding without a device.
        self._position = Position(self._first_seed(seed))
        self._samplers = None
        self._source: Source
        if planned:
            self._source = PlannedSource(dataset, batching, self._position.start.seed)
        elif indexed:
            self._samplers = Samplers(self.sampler, self.batch_sampler, generator)
            self._source = SampledSource(dataset, self._samplers, batching, seeded)
        elif isinstance(dataset, Stream):
            self._source = StreamedSource(dataset, batching)
        else:
            copies = 1 if executor == "thread" else max(1, self.num_workers)
            self._source = IteratedSource(self.dataset, batching, generator, seeded, copies)
        if planned or isinstance(dataset, Stream):
            self._show_sampler(EpochSampler(self._position, self._source))
        self._stats = Stats()
        self._reserve = Reserve()
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()

    @property
    def device(self) -> torch.device | None:
        return self._backend.device

    def __iter__(self) -> Batches:  # type: ignore[override]
        backend = None if self.device is None else self._backend
        reader = self._source.reader(self.collate_fn)
        staffing = staff(self, reader, self._executor, self._given["num_workers"] is not None)
        # Like torch's, a loader with persistent workers has one iterator, which starts over.
        iterator = next(iter(self._iterators), None) if self._like_torch_persistent else None
        if iterator is not None:
            iterator.close()
        copies = staffing.workers or 1 if staffing.kind != "thread" else 1
        crew = Crew(self.num_workers, copies, self._reserve.base_seed, staffing.kind == "ray")
        schedule = self._source.open(self._position.next_start(), crew)
        if self._like_torch_persistent:
            self._reserve.base_seed = schedule.base_seed
        setting = Setting(
            self._position,
            self._stats,
            self._reserve,
            backend,
            self._batches_per_execution,
            self.timeout,
            self.pin_memory,
            self.multiprocessing_context,
            sampler_lead=self.num_workers * (self.prefetch_factor or 0),
            terms=(staffing, self.collate_fn, self.worker_init_fn),
        )
        job = Job(reader, schedule.base_seed, self.worker_init_fn)
        one_pass = Pass(setting, schedule, job, staffing)
        if iterator is None:
            self._iterators.add(iterator := Batches(one_pass))
        else:
            iterator._adopt(one_pass)
        return iterator

    def __len__(self) -> int:
        """Batches in a whole epoch, on this rank."""
        if isinstance(self._source, PlannedSource):
            return self._source.plan.steps
        if self._samplers is not None:
            return super().__len__()
        whole, rest = divmod(len(self.dataset), self._batching.global_size)  # type: ignore[arg-type]
        return whole + (rest > 0 and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, and tells a foreign sampler or dataset that listens.

        Setting the epoch of a state that was just loaded keeps its step.
        """
        self._position.set_epoch(epoch)
        if self._samplers is not None:
            self._samplers.set_epoch(epoch)
        dataset: Any = self.dataset
        if not isinstance(dataset, Dataset | Stream) and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over, as JSON-safe values."""
        return self._position.state(self._source).to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next pass continue from a saved position, or says why it cannot."""
        saved = State.from_dict(state)
        if self._given["seed"] is not None:
            require_same({"seed": saved.seed}, {"seed": self._position.start.seed})
        self._source.restore(saved)
        self._position.jump(Start(saved.seed, saved.epoch, saved.step, saved.cursor))
        if self._like_torch_persistent:
            self.close()  # Its workers' generators belong to the position that was left.

    def stats(self) -> dict[str, Any]:
        """JSON-safe totals for the batches handed over so far. It never waits for the device."""
        if not self._stats.setup:
            reader = self._source.reader(self.collate_fn)
            staffing = staff(self, reader, self._executor, True)
            workers = staffing.workers or 0
            self._stats.describe(staffing.kind, workers, workers * staffing.prefetch_factor)
        return self._stats.summary()

    def log_stats(self, writer: Any, *, every: int = 100) -> None:
        """Calls `writer.add_scalar`, as on TensorBoard's `SummaryWriter`, every so many batches.

        `None` stops that.
        """
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise UsageError(f"{writer!r:.80} has no add_scalar(). Pass a SummaryWriter.")
        self._stats.log_to(writer, whole_number("every", every, 1))

    def close(self) -> None:
        """Ends every thread and process of the loader. It can be iterated over again."""
        for iterator in list(self._iterators):
            iterator.close()
        self._reserve.dismiss()

    def check_worker_number_rationality(self) -> None:
        """torch's warning about too many worker processes, unless the workers are not those."""
        ours = isinstance(self.dataset, Dataset | Stream)
        if self._executor == "process" or (self._executor == "auto" and not ours):
            super().check_worker_number_rationality()

    def __enter__(self) -> "DataLoader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # Threads, workers and the device's handle stay behind; the copy makes its own.
        return _rebuild, (type(self), self._arguments(), self.state_dict())

    @functools.cached_property
    def _backend(self) -> Backend:
        """Opened on first use, since loaders are often built before SPMD is switched on."""
        backend = open_backend(
            self._given["device"],
            self._given["input_sharding"],
            host_local=self._host_local,
            copy=not isinstance(self.dataset, Dataset | Stream),
        )
        if isinstance(self.dataset, Dataset) and self.dataset._shapes_vary:
            backend.shapes.enabled = False
        return backend

    @property
    def _like_torch_persistent(self) -> bool:
        return self.persistent_workers and isinstance(self._source, SampledSource | IteratedSource)

    @property
    def _prefetch_given(self) -> bool:
        return self.prefetch_factor != self._default_prefetch

    def _arguments(self) -> dict[str, Any]:
        """Arguments that would make this loader again, from any thread."""
        arguments = {**self._given, "device": self.device, "collate_fn": self.collate_fn}
        if self._batching.sharded:
            arguments.update(rank=self._batching.rank, world_size=self._batching.world_size)
        return arguments

    def _first_seed(self, seed: int | None) -> int:
        if seed is not None:
            return whole_number("seed", seed)
        dataset = self.dataset
        # Ranks must agree without talking, and their generators are often seeded apart.
        if self._batching.sharded or not isinstance(dataset, Dataset | Stream):
            return 0
        if self._batching.shuffle or dataset._runs_python or dataset._is_random:
            return _randomness.draw_seed(self.generator) >> 10  # JSON readers keep 53 bits.
        return 0

    def _show_sampler(self, sampler: EpochSampler) -> None:
        vars(self)["sampler"] = sampler  # torch forbids the plain assignment.
        if isinstance(self.batch_sampler, torch.utils.data.BatchSampler):
            self.batch_sampler.sampler = sampler
            # After skip_first_batches, the Transformers Trainer tells only this of the epoch.
            vars(self.batch_sampler)["set_epoch"] = sampler.set_epoch


_PARAMETERS = frozenset(inspect.signature(DataLoader.__init__).parameters) - {"self"}


def _rebuild(
    kind: type[DataLoader], arguments: dict[str, Any], state: dict[str, Any]
) -> DataLoader:
    loader = kind.__new__(kind)
    with _randomness.borrowed():
        DataLoader.__init__(loader, **arguments)
    loader.load_state_dict(state)
    return loader
