"""Puts together what one epoch needs: its tasks, its reader, and its workers' settings."""

import functools
from typing import Any

from xla_data._devices.backend import find_rank
from xla_data._loader.batch_worker import BatchWorker
from xla_data._loader.changes import digest_of
from xla_data._loader.iterator import EpochContext, EpochIterator
from xla_data._sources.protocol import WorkerLayout
from xla_data._torch_compat import worker_state


def open_epoch(loader: Any) -> EpochIterator:
    """Starts reading where the loader's position says, from its current source."""
    position, idle, backend = loader._position, loader._idle, loader._backend_in_use
    source, start = position.source, position.start
    if position.steps is not None and not start.step:
        source.set_epoch(start.epoch)  # The loop cannot, since it sees no epochs.
    if source is not loader._epoch_sampler._source:
        loader._epoch_sampler._count_from(start.epoch)
    vars(loader).pop("_content", None)
    reader = source.reader(loader.collate_fn)
    settings, parts = loader._choose_workers(reader), loader._stateful_parts()
    inline = settings.kind == "inline" and not loader.timeout
    layout = WorkerLayout(
        loader.num_workers,
        settings.copies,
        idle.base_seed if loader._persists_as_torch else None,
        remote=settings.kind == "ray",
        inline_reader=reader if inline else None,
    )
    reader.may_seed = inline
    epoch = source.open(start, layout)
    if loader._persists_as_torch:
        idle.base_seed = epoch.base_seed
    reporter = worker_state.begin_epoch(
        parts,
        idle.states,
        epoch,
        processes=0 if settings.kind in ("inline", "thread") else settings.copies,
        reads_ahead=not inline or backend is not None,
        persistent=loader.persistent_workers,
        carries_generators=not (reader.stateless or reader.has_position),
    )
    functions = [loader.collate_fn, loader.worker_init_fn]
    digest = None
    if loader._ours is not None and settings.kind != "inline" and not (parts or source.endless):
        digest = digest_of([*loader._ours._user_objects(), *functions])
    persistent = loader.persistent_workers and settings.kind in ("process", "ray")
    context = EpochContext(
        position,
        loader._stats,
        idle,
        settings,
        keep_workers="always" if persistent else "never" if digest is None else "finished",
        reuse_key=[settings, source, *functions, digest],
        reads_next_epoch=digest is not None,
        backend=backend,
        batches_per_execution=loader._given["batches_per_execution"],
        timeout=loader.timeout,
        pin_memory=loader.pin_memory,
        sampler_lead=loader.num_workers * (loader.prefetch_factor or 0),
        reported_length=loader._IterableDataset_len_called,
        empty_error=functools.partial(source.empty_error, position.steps is not None),
    )
    has_peers = loader._batching.world_size > 1 or find_rank()[1] > 1
    reading = position.begin_epoch(epoch, has_peers=has_peers)
    job = BatchWorker(reader, epoch.base_seed, loader.worker_init_fn, reporter)
    return EpochIterator(context, reading, job)
