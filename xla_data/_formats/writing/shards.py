"""Divides a dataset among shards, and writes them in parallel."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xla_data._arguments import EXECUTORS, ExecutorName, one_of, whole_number
from xla_data._cores import host_cores
from xla_data._errors import UsageError
from xla_data._executors.parallel_map import parallel_map
from xla_data._formats.tfrecord.framing import FRAMING_BYTES
from xla_data._formats.tfrecord.indexes import publish_index
from xla_data._formats.tfrecord.writer import TFRecordWriter
from xla_data._formats.writing.examples import encode_samples
from xla_data._formats.writing.external_shuffle import ExternalShuffle
from xla_data._formats.writing.replacing import REQUESTS_AT_ONCE, replacing
from xla_data._ops.foreign import as_dataset
from xla_data._ops.rng import RngKey
from xla_data._order.edges import edges_of
from xla_data._order.order import Indices
from xla_data._order.permutation import permute
from xla_data._parallel import in_parallel
from xla_data._progress import progress
from xla_data._storage.files import PathLike, normalize, redact
from xla_data._storage.patterns import expand
from xla_data._storage.store import Storage

_OTHER_FORMATS = (".parquet", ".arrow", ".json", ".jsonl", ".tar", ".npy", ".array_record")
_BATCH_ROWS, _BATCH_BYTES = 2048, 8 << 20
_LEAST_RUN_BYTES = 64 << 20
_RANGE_BYTES = 256 << 10
"""Runs grow with the data, so that an external shuffle reads at least this much at a time."""


def write(
    dataset: Any,
    path: PathLike,
    *,
    shuffle: bool = False,
    seed: int = 0,
    compression: str | None = None,
    executor: ExecutorName = "auto",
    num_workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Writes a dataset as TFRecord shards of equal counts, with their indexes, and returns them.

    Args:
        dataset: Ours, or anything that `as_dataset` takes. Its samples are dicts or bytes.
        path: "name@N" stands for name-00000-of-0000N and so on, local or in a bucket. Shards of
            these names are replaced. Until the last is written, reading the set is an error.
        seed: Of the shuffle, and of any random transform.
        compression: As for `TFRecordWriter`.
        executor: "process", which "auto" is too, "thread" or "ray".
        num_workers: None is every core of the host or cluster, and 0 the calling thread.
    """
    source, storage = as_dataset(dataset), Storage(storage_options)
    urls, seed = expand(normalize(path)), whole_number("seed", seed)
    _check_name(urls[0])
    one_of("executor", executor, EXECUTORS)
    workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
    if not len(source):
        raise UsageError(f"{source!r} is empty, so there is nothing to write to {redact(urls[0])}.")
    run = functools.partial(
        parallel_map, executor="process" if executor == "auto" else executor, workers=workers
    )
    encode = functools.partial(encode_samples, source, RngKey(seed))
    # Before anything is replaced, this also shows that the samples can be written.
    first = encode(np.arange(min(len(source), 16)))
    record_bytes = sum(map(len, first)) // len(first) + FRAMING_BYTES
    rows = min(max(_BATCH_BYTES // record_bytes, 1), _BATCH_ROWS)
    with replacing(storage, urls, source) as (folder, targets, clear):
        job = _Job(
            encode,
            len(source),
            rows,
            seed if shuffle else None,
            targets,
            compression,
            storage_options,
        )
        layout = source._layout()
        if shuffle and layout is not None and not layout.local:
            job = _reading_sorted_runs(job, layout.stored, record_bytes, folder, run)
        clear()
        offsets = _write_shards(job, run, workers or host_cores())
    in_parallel(
        lambda shard: publish_index(storage, urls[shard], offsets[shard]),
        range(len(urls)),
        REQUESTS_AT_ONCE,
    )
    return [redact(url) for url in urls]


def _check_name(url: str) -> None:
    if os.path.isdir(url) or "*" in url:
        cause = "it is a folder or a pattern"
    elif url.removesuffix(".gz").endswith(_OTHER_FORMATS):
        cause = "write() makes TFRecords, but this ending is another format's"
    else:
        return
    raise UsageError(f"Cannot write {redact(url)}: {cause}. Name the shards, as in 'out/train@8'.")


@dataclass(frozen=True)
class _Job:
    payloads: Callable[[Indices], list[bytes]]
    length: int
    batch_rows: int
    shuffle_seed: int | None
    urls: list[str]
    compression: str | None
    storage_options: Mapping[str, Any] | None

    def indices(self, start: int, stop: int) -> Indices:
        """The samples at these places of the output."""
        places = np.arange(start, stop)
        return (
            places if self.shuffle_seed is None else permute(places, self.length, self.shuffle_seed)
        )

    def write_shard(self, shard: int, run: Callable[..., Iterable[list[bytes]]] = map) -> Indices:
        """Gives the offsets of its records."""
        start, stop = (self.length * edge // len(self.urls) for edge in (shard, shard + 1))
        firsts = range(start, stop, self.batch_rows)
        batches = (self.indices(first, min(first + self.batch_rows, stop)) for first in firsts)
        url, sizes = self.urls[shard], [np.zeros(0, np.int64)]
        with TFRecordWriter(url, self.compression, storage_options=self.storage_options) as writer:
            for payloads in run(self.payloads, batches):
                writer._write_all(payloads)
                sizes.append(np.fromiter(map(len, payloads), np.int64) + FRAMING_BYTES)
        return edges_of(np.concatenate(sizes))

    def in_batches(self, indices: Indices) -> list[bytes]:
        batches = np.split(indices, range(self.batch_rows, len(indices), self.batch_rows))
        return [payload for batch in batches for payload in self.payloads(batch)]


def _write_shards(job: _Job, run: Callable[..., Any], workers: int) -> list[Indices]:
    shards, offsets = range(len(job.urls)), []
    if len(shards) >= workers:
        results = run(job.write_shard, shards)
    else:  # Too few shards to keep the workers busy, so they take batches.
        results = (job.write_shard(shard, run) for shard in shards)
    with progress("Writing", job.length) as advance, closing(results):
        for of_shard in results:
            offsets.append(of_shard)
            advance(len(of_shard) - 1)
    return offsets


def _reading_sorted_runs(
    job: _Job, stored: Indices | None, record_bytes: int, folder: str, run: Callable[..., Any]
) -> _Job:
    """Sorts the source into runs in `folder`, and gives the same job over those."""
    run_bytes = max(_LEAST_RUN_BYTES, math.isqrt(job.length * record_bytes * _RANGE_BYTES))
    rows = max(run_bytes // record_bytes, 1)
    runs = np.split(
        np.arange(job.length) if stored is None else stored, range(rows, job.length, rows)
    )
    shuffle = ExternalShuffle(
        Storage(job.storage_options), folder, job.indices(0, job.length), runs
    )
    results = run(functools.partial(shuffle.sort_run, job.in_batches), range(len(runs)))
    with progress("Shuffling", job.length) as advance, closing(results):
        for file, sizes in results:
            shuffle.add(file, sizes)
            advance(len(sizes))
    return replace(job, payloads=shuffle.read, batch_rows=rows)
