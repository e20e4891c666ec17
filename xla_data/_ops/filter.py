"""`filter`: asks a function about every sample once, and stores which it kept.

The stored index is a header of magic, version, CRC-32 of the rest and the count of all samples,
little-endian, then a bit for each sample, lowest bit first.
"""

import functools
import struct
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from xla_data._arguments import ExecutorName
from xla_data._cores import host_cores
from xla_data._errors import UsageError
from xla_data._executors.parallel_map import parallel_map
from xla_data._fingerprint.keys import storage_key
from xla_data._ops.contract import BaseDataset
from xla_data._ops.error_context import add_note
from xla_data._ops.mapped import rows_of
from xla_data._ops.rng import NO_EPOCH, RngKey
from xla_data._ops.transform import Rows
from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed
from xla_data._progress import progress
from xla_data._randomness import borrowed, reseed
from xla_data._storage.indexes import IndexStore

Mask = NDArray[np.bool_]

VERSION = 1
_MAGIC = b"XDFILTER"
_HEADER = struct.Struct("<8sIIQ")


@dataclass(frozen=True)
class Predicate:
    """A function together with the way `filter` was told to call it."""

    fn: Callable[[Any], Any]
    batched: bool

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"filter() needs a function, not {self.fn!r:.80}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps(self.fn), self.batched)

    @property
    def label(self) -> str:
        return f"filter({getattr(self.fn, '__name__', type(self.fn).__name__)})"

    def __call__(self, rows: Rows) -> Mask:
        return self._of_batch(rows) if self.batched else self._of_samples(rows)

    def _of_samples(self, rows: Rows) -> Mask:
        mask = np.empty(len(rows.keys), bool)
        for row, sample in enumerate(rows.samples()):
            try:
                mask[row] = bool(self.fn(sample))
            except Exception as error:
                add_note(error, f"Raised by {self.label} on {rows.name(row)}.")
                raise
        return mask

    def _of_batch(self, rows: Rows) -> Mask:
        batch, count = rows.batch(), len(rows.keys)
        try:
            result = self.fn(batch)
        except Exception as error:
            add_note(error, f"Raised by {self.label} on the batch that starts with {rows.name(0)}.")
            raise
        values = np.asarray(result.detach().cpu() if isinstance(result, torch.Tensor) else result)
        if values.shape not in [(count,), (count, 1)]:
            found = f"shape {values.shape}" if values.ndim else f"one {type(result).__name__}"
            raise UsageError(
                f"{self.label} returned {found} for a batch of {count}. With batched=True it must "
                "return one bool for each sample."
            )
        return values.astype(bool).ravel()


def _unpickled(fn: bytes, batched: bool) -> Predicate:
    return Predicate(cloudpickle.loads(fn), batched)


def _ask(
    predicate: Predicate, source: BaseDataset, indices: Indices, rng_key: RngKey = NO_EPOCH
) -> Mask:
    # Hosts evaluate it apart, and must keep the same samples even if it draws random numbers.
    with borrowed():
        reseed(derive_seed(int(indices[0])))
        return predicate(rows_of(source, indices, rng_key))


def kept_indices(
    predicate: Predicate,
    source: BaseDataset,
    store: IndexStore,
    executor: ExecutorName,
    workers: int | None,
) -> Indices:
    evaluate = functools.partial(_evaluate, predicate, source, executor, workers)
    key = storage_key(source, "filter", predicate.fn, predicate.batched)
    if key is None:
        mask = evaluate()
    else:
        read = functools.partial(decode, count=len(source))
        mask = store.load_or_build(f"{key}.filter", read, lambda: encode(evaluate()))
    if not mask.any():
        raise UsageError(
            f"{predicate.label} kept none of the {len(source):,} samples of {source!r}. Check "
            "that it returns True for a sample to keep."
        )
    return np.flatnonzero(mask)


def _evaluate(
    predicate: Predicate, source: BaseDataset, executor: ExecutorName, workers: int | None
) -> Mask:
    ask, count = functools.partial(_ask, predicate, source), len(source)
    size = min(max(count // 32, 16), 1024)
    chunks = -(-count // size)
    layout = source._layout()
    stored = None if layout is None or layout.local else layout.stored

    def chunk(number: int) -> Indices | None:
        places = np.arange(number * size, min((number + 1) * size, count))
        return None if not len(places) else places if stored is None else stored[places]

    if source._is_random and (first := chunk(0)) is not None:
        _refuse_if_random(predicate, source, first)
    if executor == "auto":
        executor = "process"
    if workers is None and executor != "ray":
        workers = min(host_cores(), chunks) if chunks > 1 else 0
    mask = np.empty(count, bool)
    with ExitStack() as stack:
        stack.enter_context(borrowed())  # Threads put back each other's seeds, not the caller's.
        advance = stack.enter_context(progress("Filtering", count))
        lookahead = None if executor == "ray" else source._lookahead(chunk)
        if lookahead is not None:
            stack.enter_context(closing(lookahead)).reached(0, chunks)
        tasks: Any = map(chunk, range(chunks))
        results = stack.enter_context(closing(parallel_map(ask, tasks, executor, workers)))
        for number, kept in enumerate(results):
            mask[chunk(number)] = kept
            advance(len(kept))
            if lookahead is not None:
                lookahead.reached(number + 1, chunks)
    return mask


def _refuse_if_random(predicate: Predicate, source: BaseDataset, indices: Indices) -> None:
    first, second = (
        _ask(predicate, source, indices, RngKey(seed, assigned=False)) for seed in (0, 1)
    )
    if (first != second).any():
        raise UsageError(
            f"{predicate.label} depends on a random transform, but is evaluated only once, so it "
            "would not hold in training. Apply filter() before map(random=True)."
        )


def encode(mask: Mask) -> bytes:
    body = np.packbits(mask, bitorder="little").tobytes()
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(body), len(mask)) + body


def decode(data: bytes, url: str, count: int) -> Mask | None:
    """None for a damaged index, which is then evaluated again."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        return None
    _, version, checksum, stored_count = _HEADER.unpack_from(data)
    if version > VERSION:
        raise UsageError(
            f"{url} is a filter index of version {version}, and this xla_data reads up to "
            f"{VERSION}. Upgrade xla_data, or pass another index_dir."
        )
    body = np.frombuffer(data, np.uint8, offset=_HEADER.size)
    if stored_count != count or len(body) != -(-count // 8) or zlib.crc32(body.data) != checksum:
        return None
    return np.unpackbits(body, count=count, bitorder="little").view(bool)
