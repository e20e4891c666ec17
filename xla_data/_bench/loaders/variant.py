"""Copies a loader with other arguments, so that it can be measured without being moved."""

import copy
from typing import Any

from xla_data import _randomness
from xla_data._errors import UsageError
from xla_data._loader.loader import DataLoader
from xla_data._loader.workers import default_workers
from xla_data._sources.state import is_stateful


def variant_of(loader: DataLoader, **overrides: Any) -> DataLoader:
    """An independent loader with some arguments changed, at this position if it can be."""
    arguments = {**loader._given, "collate_fn": loader.collate_fn, **overrides}
    batching = loader._batching
    several_parts = len(batching.share.parts) > 1  # A mesh's host may hold more than a rank's rows.
    if batching.world_size > 1 and not several_parts:
        arguments.update(rank=batching.rank, world_size=batching.world_size)
    if arguments["device"] is not None and "device" not in overrides:
        arguments["device"] = loader._backend.device  # Another thread may find another.
    dataset = loader.dataset
    if is_stateful(dataset):
        arguments["dataset"] = copy.deepcopy(dataset)
    movable = {name: arguments[name] for name in ("sampler", "batch_sampler", "generator")}
    arguments |= copy.deepcopy(movable, {id(dataset): dataset})
    if arguments["device"] is None:
        arguments["input_sharding"] = None
    workers = arguments["num_workers"]
    if not (
        default_workers(loader._ours is not None, arguments["executor"])
        if workers is None
        else workers
    ):
        arguments.update(prefetch_factor=None, persistent_workers=False)
        arguments.update(multiprocessing_context=None)
    with _randomness.borrowed():
        variant = DataLoader(**arguments)
    if several_parts:
        variant._share_under(batching.share)
    try:
        variant.load_state_dict(loader.state_dict())
    except UsageError:  # The overrides change the batches, so only the epoch carries over.
        variant._position.set_epoch(loader._position.start.epoch)
    return variant
