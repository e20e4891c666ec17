"""What the adapters for training frameworks ask of a loader, and change in it.

A framework shards torch's loader by rebuilding it around a sampler of its own. Where our loader
keeps the order, `with_share` shards it instead. Otherwise the framework rebuilds `as_torch`, and
`with_samplers` takes over the result.
"""

import copy
from dataclasses import replace
from typing import Any

import torch.utils.data
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler

from xla_data._devices.backend import find_share, parse_device
from xla_data._errors import UsageError
from xla_data._loader.choose_source import our_dataset
from xla_data._loader.loader import DataLoader
from xla_data._loader.replicas import per_replica
from xla_data._ops.streams.groups import FileStream, MappedStream
from xla_data._order.plan import LastBatch
from xla_data._order.share import Share
from xla_data._sources.planned import PlannedSource
from xla_data._torch_compat import hugging_face
from xla_data._torch_compat.sampled import SampledSource
from xla_data._torch_compat.samplers import Samplers

Loader = DataLoader[Any]
TorchLoader = torch.utils.data.DataLoader[Any]


@per_replica
def for_this_replica(loader: Loader) -> Loader:
    """Itself, unless replicas that are threads share it."""
    return loader


def keeps_order(loader: Loader) -> bool:
    """Whether it makes its batches without a sampler, so that it can shard them by itself."""
    batching = loader._batching
    if batching.pad_last and not (
        has_sampler(loader) or isinstance(loader.dataset, IterableDataset)
    ):
        return True  # A framework's sampler would add repeats that the mask does not mark.
    return batching.sharded or (loader._source().seeks and batching.size is not None)


def has_sampler(loader: Loader) -> bool:
    return any(loader._given[name] is not None for name in ("sampler", "batch_sampler"))


def shards_itself(loader: Loader) -> bool:
    """Whether its sampler or dataset gives each rank a part already."""
    dataset = loader.dataset
    while isinstance(dataset, MappedStream):
        dataset = dataset._source
    if isinstance(dataset, FileStream):
        return getattr(dataset, "_world_size", 1) > 1
    ranks = Samplers(loader.sampler, loader.batch_sampler, None).world_size or 1
    return ranks > 1 or hugging_face.is_split_by_node(dataset)


def same_state_on_all_ranks(loader: Loader) -> bool:
    return isinstance(loader._source(), PlannedSource) and not loader._stateful_parts()


def with_share(
    loader: Loader, share: Share, last_batch: LastBatch, *, seed: int = 0, split: bool = False
) -> Loader:
    """A loader of this `share` of each global batch: the same one, if it has `global_batch_size`.

    `seed` stands in for one that each rank drew for itself. With `split`, `batch_size` is taken as
    that of the global batch.
    """
    given = loader._given
    if loader._batching.sharded:
        # A mesh knows better, and so does XLA, where one rank may drive many devices.
        on_xla = getattr(parse_device(given["device"]), "type", None) == "xla"
        if not on_xla and find_share(given["device"], given["input_sharding"]) is None:
            loader._share_under(share)
        return loader
    if share.count == 1:
        return loader
    loader = _copy(loader)
    if given["seed"] is None and loader._loaded is None:
        loader._position.start = replace(loader._position.start, seed=seed)
    if not isinstance(loader.dataset, IterableDataset):
        vars(loader)["batch_sampler"] = copy.copy(loader.batch_sampler)
        loader._install_sampler(loader._epoch_sampler)
    total = (loader.batch_size or 1) * (1 if split else share.count)
    place = {"rank": share.parts[0], "world_size": share.count, "last_batch": last_batch}
    return _change(loader, batch_size=1, global_batch_size=total, **place)


def with_arguments(loader: Loader, **arguments: Any) -> Loader:
    """A copy, as if it had been given these."""
    loader = _copy(loader)
    if "drop_last" in arguments and type(loader.batch_sampler) is BatchSampler:
        vars(loader)["batch_sampler"] = batches = copy.copy(loader.batch_sampler)
        vars(loader)["drop_last"] = batches.drop_last = arguments["drop_last"]
    return _change(loader, **arguments)


def fill_last_batch(loader: Loader, filled: bool) -> None:
    """Changes that for a loader from `with_share`."""
    last_batch = loader._batching.last_batch
    if last_batch is not None and last_batch.filled != filled:
        _change(loader, last_batch=replace(last_batch, filled=filled))


def with_device(loader: Loader, device: torch.device | None) -> Loader:
    """A loader that uploads to the framework's device, unless it has one of its own."""
    if loader._given["device"] is not None or device is None or device.type == "cpu":
        return loader
    return _change(loader if loader._batching.sharded else _copy(loader), device=device)


def as_torch(loader: Loader) -> TorchLoader:
    """torch's loader with the same samplers, to be rebuilt and never read."""
    dataset, sampler, batches = loader.dataset, loader.sampler, loader.batch_sampler
    batching: dict[str, Any]
    if isinstance(dataset, IterableDataset):
        batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif batches is None:
        if sampler is loader._epoch_sampler:
            data: Any = dataset
            sampler = RandomSampler(data) if loader._batching.shuffle else SequentialSampler(data)
        batching = {"batch_size": None, "sampler": sampler}
    elif any(each is loader._epoch_sampler for each in Samplers(sampler, batches, None).all):
        raise UsageError(
            "The framework cannot shard a sampler that wraps the loader's own. Leave the loader's "
            "samplers as they are, or pass it a batch_sampler over a sampler of torch's."
        )
    elif type(batches) is BatchSampler:
        batching = {name: getattr(batches, name) for name in ("sampler", "batch_size", "drop_last")}
    else:
        batching = {"batch_sampler": batches}
    rest = {name: getattr(loader, name) for name in ("generator", "num_workers", "worker_init_fn")}
    return torch.utils.data.DataLoader(dataset, **batching, **rest)


def with_samplers(loader: Loader, rebuilt: TorchLoader) -> Loader:
    """A copy that reads what `rebuilt` would."""
    loader = _copy(loader)
    names = ["dataset", "generator", "worker_init_fn"]
    if not isinstance(rebuilt.dataset, IterableDataset):
        names += ["sampler", "batch_sampler"]
    vars(loader).update({name: getattr(rebuilt, name) for name in names})
    loader._ours = our_dataset(loader.dataset)
    if isinstance(rebuilt.dataset, IterableDataset):
        return _change(loader, batch_size=rebuilt.batch_size)
    return _change(loader)


def steps_done(loader: Loader) -> int:
    """How many batches of the coming pass lie behind it, as they do after a state is loaded."""
    position = loader._position
    loader._source()
    position.begin_pass()
    return position.start.step if position.steps is None else position.pass_steps


def seek(loader: Loader, step: int) -> None:
    """Makes the coming pass begin no sooner than at `step`, if it can do that without reading."""
    source, position = loader._source(), loader._position
    planned = isinstance(source, PlannedSource)
    if planned and position.steps is None and 0 < position.here().step == step < source.steps():
        position.jump(position.here())  # The rest of a pass that was left there.
    done, start = steps_done(loader), position.start
    if done >= step:
        return
    if position.steps is None and (planned or (isinstance(source, SampledSource) and not done)):
        position.jump(replace(start, step=min(step, source.steps()) if planned else step))
    elif position.steps is not None and planned:
        start = source.start_of_pass(start.seed, 1, source.steps_before(start) + step - done)
        position.jump(start, position.pass_number, min(step, position.steps))


def _copy(loader: Loader) -> Loader:
    """It begins where the original's next pass would, and adds to the original's statistics."""
    clone = copy.copy(loader)
    for name in ("start", "_first_pass_step", "_pass_used"):
        setattr(clone._position, name, getattr(loader._position, name))
    clone._stats = loader._stats
    return clone


def _change(loader: Loader, **arguments: Any) -> Loader:
    loader._given = loader._given | arguments
    loader._inputs = []
    vars(loader).pop("_backend", None)
    loader._source()
    return loader
