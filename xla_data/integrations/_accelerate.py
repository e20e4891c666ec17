"""Accelerate's `prepare`, `skip_first_batches`, `save_state` and `load_state` for our loaders.

`_hooks` calls these functions with Accelerate's own as `stock`.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.utils.data
from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import DistributedType, PartialState
from torch.utils.data import IterableDataset

from xla_data._devices.gather import gather
from xla_data._errors import UsageError
from xla_data._loader import frameworks
from xla_data._loader.frameworks import Loader
from xla_data._ops.streams.groups import FileStream
from xla_data._order.plan import LastBatch
from xla_data._order.share import WHOLE, Share
from xla_data.integrations import _rank_files
from xla_data.integrations._prepared import DispatchedLoader, PreparedLoader
from xla_data.integrations._stand_in import StandIn, innermost

Stock = Callable[..., Any]


def prepare(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    options = bound.arguments
    original = options.pop("dataloader")
    if isinstance(original, StandIn):
        return original
    loader = frameworks.for_this_replica(original)
    stateful = options.get("use_stateful_dataloader", False)
    rebuild = functools.partial(_rebuild, stock, options)
    # What Accelerate makes of an empty loader tells which ranks get the same samples.
    blank = rebuild(torch.utils.data.DataLoader([]), split_batches=False, dispatch_batches=False)  # type: ignore[arg-type]
    share = WHOLE
    if hasattr(shard := blank.batch_sampler, "num_processes"):
        share = Share((shard.process_index,), shard.num_processes)
    dispatch = options["dispatch_batches"]
    if dispatch is None:
        dispatch = options["put_on_device"] and isinstance(loader.dataset, IterableDataset)
    dispatch = dispatch and share.count > 1 and loader._position.steps is None
    places = options["put_on_device"] or PartialState().distributed_type == DistributedType.XLA
    device = options["device"] if places else None

    rebuilt = None
    if frameworks.shards_itself(loader):
        pass
    elif frameworks.keeps_order(loader) and not (dispatch and _may_end_short(loader)):
        loader = _with_share(frameworks.with_device(loader, device), share, options, dispatch)
    elif dispatch:
        rebuilt = rebuild(frameworks.as_torch(loader), dispatch_batches=True)
        if not isinstance(loader.dataset, IterableDataset):
            rebuilt.base_dataloader.generator = loader.generator
            loader = frameworks.with_samplers(loader, rebuilt.base_dataloader)
        return DispatchedLoader(loader, original, rebuilt, stateful)
    elif share.count > 1 or (options["use_seedable_sampler"] and not loader._source().seeks):
        rebuilt = rebuild(frameworks.as_torch(loader), dispatch_batches=False)
        loader = frameworks.with_samplers(loader, rebuilt.base_dataloader)
        if isinstance(sampler := rebuilt.get_sampler(), SeedableRandomSampler) and share.count > 1:
            sampler.initial_seed = gather(sampler.initial_seed)[0]  # Ranks may be seeded apart.
    loader = frameworks.with_device(loader, device)
    return PreparedLoader(loader, original, blank if rebuilt is None else rebuilt, stateful)


def _rebuild(stock: Stock, options: dict[str, Any], loader: Any, **changes: Any) -> Any:
    """Accelerate's own `DataLoaderShard` or `DataLoaderDispatcher` around torch's `loader`."""
    rng_types = options["rng_types"] and list(options["rng_types"])  # It edits the list.
    changes |= {"rng_types": rng_types, "use_stateful_dataloader": False}
    rebuilt = stock(loader, **options | changes)
    if PartialState().distributed_type == DistributedType.XLA:
        rebuilt.dataloader.rng_types, rebuilt = rebuilt._rng_types, rebuilt.dataloader
    sampler = rebuilt.get_sampler()
    if isinstance(sampler, SeedableRandomSampler) and sampler.generator is None:
        sampler.generator = torch.Generator()  # It would make one later, which a state would show.
    return rebuilt


def _may_end_short(loader: Loader) -> bool:
    """Whether it reads a stream whose last batch only one reader could fill up."""
    batching, stream = loader._batching, loader.dataset
    ends_evenly = batching.sharded or batching.drop_last or batching.pad_last
    return isinstance(stream, FileStream) and stream._steps is None and not ends_evenly


def _with_share(loader: Loader, share: Share, options: dict[str, Any], dispatch: bool) -> Loader:
    seed, batching = options["data_seed"] or 0, loader._batching
    drew_seed = loader._given["seed"] is None and batching.shuffle and not batching.sharded
    if drew_seed and share.count > 1 and options["data_seed"] is None:
        seed = gather(loader._position.start.seed)[0]
    last_batch = LastBatch(spread=dispatch, filled=dispatch or options["even_batches"])
    return frameworks.with_share(
        loader, share, last_batch, seed=seed, split=options["split_batches"]
    )


def skip(stock: Stock, dataloader: Any, num_batches: int = 0) -> Any:
    if num_batches < 0:
        raise UsageError(f"skip_first_batches cannot skip {num_batches} batches. Pass 0 or more.")
    if isinstance(dataloader, _Skipping):
        return _Skipping(dataloader._loader, dataloader._count + num_batches)
    return _Skipping(dataloader, num_batches)


class _Skipping(StandIn):
    """Counts from the start of the pass, so batches that a loaded state has passed are included."""

    def __init__(self, loader: Any, count: int) -> None:
        super().__init__(loader)
        self._count = count

    def __len__(self) -> int:
        return max(0, len(self._loader) - self._count)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._loader, DispatchedLoader):
            done = self._loader.steps_done()
        else:
            frameworks.seek(innermost(self), self._count)
            done = frameworks.steps_done(innermost(self))
        return itertools.islice(self._loader, max(0, self._count - done), None)


def prepare_and_register(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate would save only the first rank's state, so each rank adds a file of its own."""
    if not getattr(accelerator, "_saves_xla_data", False):
        accelerator._saves_xla_data = True
        accelerator.register_save_state_pre_hook(functools.partial(_save, accelerator))
        accelerator.register_load_state_pre_hook(functools.partial(_load, accelerator))
    return stock(accelerator, *args, **kwargs)


def _checkpointed(accelerator: Any, folder: str) -> Iterator[tuple[PreparedLoader, Path]]:
    registered = accelerator._custom_objects
    for number, loader in enumerate(accelerator._dataloaders):
        if isinstance(loader, PreparedLoader) and (
            loader._stateful or loader in registered or loader._original in registered
        ):
            yield loader, Path(folder) / f"xla_data_loader_{number}_state"


def _save(accelerator: Any, models: Any, weights: Any, folder: str) -> None:
    rank, world_size = accelerator.process_index, accelerator.num_processes
    for loader, stem in _checkpointed(accelerator, folder):
        _rank_files.save(stem, loader.state_dict(), rank, world_size)


def _load(accelerator: Any, models: Any, folder: str) -> None:
    for loader, stem in _checkpointed(accelerator, folder):
        if states := _rank_files.load(stem, accelerator.process_index):
            loader.load_state_dict(states)
            if loader in accelerator._custom_objects:
                loader._superseded = states[0]
