"""`dataset.stream()`, and `map` and `filter` over it."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch.utils.data

from xla_data._errors import UsageError
from xla_data._ops.collate import collate
from xla_data._ops.contract import BaseDataset
from xla_data._ops.filter import Predicate
from xla_data._ops.mapped import rows_of
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.base import Stream, not_endless
from xla_data._ops.streams.chunks import (
    Chunk,
    ChunkTask,
    Cursor,
    Lane,
    LazyChunk,
    checksum_of,
    samples_of,
)
from xla_data._ops.streams.readers import (
    ChunkReader,
    LaneReader,
    Position,
    Submit,
    end_of,
    fill_all,
)
from xla_data._ops.transform import Rows, Transform
from xla_data._order.permutation import derive_seed
from xla_data._order.stream_lanes import LaneRequest, LaneShares, count_lanes

_LEAST_PATIENCE, _MOST_PATIENCE = 4096, 100_000
# A lane meets a given sample about once for each epoch's worth that it reads, but only by chance.
_PATIENCE_IN_EPOCHS = 32


class Leaf(NamedTuple):
    """Where a lane stands in one dataset."""

    stream: "DatasetStream"
    lane: Lane
    epoch: int
    offset: int

    @property
    def passes(self) -> float:
        samples, lanes = len(self.stream._dataset), self.lane.request.lanes
        return self.epoch * -(-lanes // samples) + self.offset * lanes / samples


class EndlessStream(Stream):
    """A stream that is read in lanes of chunks. The loader's `shuffle` and `seed` order it."""

    @abstractmethod
    def _chunk(self, lane: Lane, start: Cursor, wanted: int) -> LazyChunk:
        """A pure function of its arguments."""

    @abstractmethod
    def _datasets(self) -> list[BaseDataset]:
        """Those that it reads from the start. Later ones must not bear on the earlier rows."""

    @abstractmethod
    def _identity_at(self, saved: dict[str, Any], positions: Sequence[Position]) -> dict[str, Any]:
        """`_identity()`, with that of `saved` for whatever lies beyond these positions."""

    @abstractmethod
    def _leaves(self, lane: Lane, position: Position) -> list[Leaf]:
        """How far a lane has read each dataset."""

    def _source_stats(self, positions: Sequence[Position], request: LaneRequest) -> dict[Any, Any]:
        """For a mixture, each source's samples and passes."""
        return {}

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> "EndlessStream":
        return _Mapped(self, Transform(fn, random, batched))

    def filter(self, fn: Callable[[Any], Any], *, batched: bool = False) -> "EndlessStream":
        return _Filtered(self, Predicate(fn, batched))

    def _count_lanes(self, batch_size: int) -> int:
        largest = max(self._datasets(), key=len)
        return count_lanes(batch_size, len(largest), largest._layout())

    def _reader(self, lane: Lane, position: Position, submit: Submit, ahead: bool) -> LaneReader:
        return ChunkReader(self, lane, position, submit, ahead=ahead, patience=self._patience)

    def _run(self, task: ChunkTask, depth: int = 0) -> Chunk:
        """Does a task of one of this stream's readers, which is `depth` mixtures deep."""
        return self._chunk(*task).compute(task.lane.path)

    @functools.cached_property
    def _patience(self) -> int:
        """How many samples in a row may give no row, before that is an error."""
        samples = sum(map(len, self._datasets()))
        return min(max(_PATIENCE_IN_EPOCHS * samples, _LEAST_PATIENCE), _MOST_PATIENCE)

    def _iterate(self, rng_key: RngKey, variant: int) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        number, lanes = (0, 1) if worker is None else (worker.id, worker.num_workers)
        seed = derive_seed(rng_key.seed, rng_key.epoch, variant)
        lane = Lane(number, LaneRequest(lanes, 1, seed, shuffle=False))
        reader = self._reader(lane, {}, lambda task: lambda: self._run(task), True)
        places = np.arange(1)
        while True:
            fill_all([reader], 1)
            yield from samples_of(reader.take(places), 1)


def as_endless(stream: Stream, operation: str) -> EndlessStream:
    if not isinstance(stream, EndlessStream):
        raise not_endless(stream, operation)
    return stream


class DatasetStream(EndlessStream):
    """The samples of a dataset, epoch after epoch."""

    def __init__(self, dataset: BaseDataset) -> None:
        if not len(dataset):
            raise UsageError(f"{dataset!r} is empty, so its stream would never give a sample.")
        self._dataset = dataset
        self._is_random, self._random_depth = dataset._is_random, dataset._random_depth
        self._shares: dict[LaneRequest, LaneShares] = {}

    def __repr__(self) -> str:
        return f"{self._dataset!r}.stream()"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shares": {}}

    @property
    def _runs_python(self) -> bool:
        return self._dataset._runs_python

    def _user_objects(self) -> list[Any]:
        return self._dataset._user_objects()

    def _datasets(self) -> list[BaseDataset]:
        return [self._dataset]

    @functools.cached_property
    def _content(self) -> str | None:
        return self._dataset._content_digest()

    def _identity(self) -> dict[str, Any]:
        # Here and not in `_content_digest`, so that a mixture may gain a source.
        return {"kind": "stream", "dataset": self._dataset._identity(), "content": self._content}

    def _identity_at(self, saved: dict[str, Any], positions: Sequence[Position]) -> dict[str, Any]:
        return self._identity()

    def _leaves(self, lane: Lane, position: Position) -> list[Leaf]:
        cursor = end_of(position)
        return [Leaf(self, lane, cursor.get("epoch", 0), cursor.get("offset", 0))]

    def _chunk(self, lane: Lane, start: Cursor, wanted: int) -> LazyChunk:
        dataset, shares = self._dataset, self._shares_for(lane.request)
        epoch, offset = start.get("epoch", 0), start.get("offset", 0)
        length = shares.length(epoch, lane.number)
        stop = min(offset + wanted, length)
        indices = shares.take(epoch, lane.number, np.arange(offset, stop))
        end = {"epoch": epoch + stop // length, "offset": stop % length}
        rows = rows_of(dataset, indices, RngKey(lane.request.seed, epoch))
        documents = functools.partial(dataset._documents, indices, rows.rng_key)
        return LazyChunk(rows, end, len(indices), length - stop, checksum_of(indices), documents)

    def _shares_for(self, request: LaneRequest) -> LaneShares:
        if (shares := self._shares.get(request)) is None:
            shares = LaneShares(len(self._dataset), self._dataset._layout(), request)
            # One stream may stand in a mixture more than once, or serve two loaders.
            self._shares = dict([*self._shares.items(), (request, shares)][-8:])
        return shares


class Operation(EndlessStream):
    """A stream whose chunks are made from those of one other, with the same cursors."""

    def __init__(self, source: EndlessStream, facts: dict[str, Any]) -> None:
        self._source, self._facts = source, facts
        self._is_random, self._random_depth = source._is_random, source._random_depth

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python

    def _user_objects(self) -> list[Any]:
        return self._source._user_objects()

    def _datasets(self) -> list[BaseDataset]:
        return self._source._datasets()

    def _identity(self) -> dict[str, Any]:
        return {**self._source._identity(), **self._facts}

    def _identity_at(self, saved: dict[str, Any], positions: Sequence[Position]) -> dict[str, Any]:
        return {**self._source._identity_at(saved, positions), **self._facts}

    def _leaves(self, lane: Lane, position: Position) -> list[Leaf]:
        return self._source._leaves(self._source_lane(lane), position)

    def _source_lane(self, lane: Lane) -> Lane:
        """Those that have `facts` change the number of samples."""
        return lane.scattered() if self._facts else lane

    def _source_stats(self, positions: Sequence[Position], request: LaneRequest) -> dict[Any, Any]:
        return self._source._source_stats(positions, request)


class _Mapped(Operation):
    def __init__(self, source: EndlessStream, transform: Transform) -> None:
        super().__init__(source, {})
        self._transform = transform
        self._is_random |= transform.random
        self._random_depth += transform.random

    def __repr__(self) -> str:
        return f"{self._source!r}.map({self._transform.label})"

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python or self._transform.native is None

    def _user_objects(self) -> list[Any]:
        return [*self._source._user_objects(), self._transform.fn]

    def _chunk(self, lane: Lane, start: Cursor, wanted: int) -> LazyChunk:
        chunk, transform = self._source._chunk(lane, start, wanted), self._transform
        rows = replace(
            chunk.rows,
            depth=self._random_depth,
            samples=lambda: transform.samples(chunk.rows),
            batch=lambda: transform.batch(chunk.rows),
        )
        documents = rows.batch if transform.batched else rows.samples
        return replace(chunk, rows=rows, documents=documents, packed=None)


class _Filtered(Operation):
    def __init__(self, source: EndlessStream, predicate: Predicate) -> None:
        super().__init__(source, {"filtered": True})
        self._predicate = predicate

    def __repr__(self) -> str:
        return f"{self._source!r}.{self._predicate.label}"

    @property
    def _runs_python(self) -> bool:
        return True

    def _user_objects(self) -> list[Any]:
        return [*self._source._user_objects(), self._predicate.fn]

    def _chunk(self, lane: Lane, start: Cursor, wanted: int) -> LazyChunk:
        chunk = self._source._chunk(self._source_lane(lane), start, wanted)
        if not len(chunk.rows.keys):
            return chunk
        samples = chunk.rows.samples()
        mask = self._predicate(in_memory(chunk.rows, samples))
        kept = np.flatnonzero(mask)
        rows = replace(
            in_memory(chunk.rows, list(itertools.compress(samples, mask))),
            keys=chunk.rows.keys[kept],
            name=lambda row: chunk.rows.name(int(kept[row])),
        )
        checksum = checksum_of(kept, chunk.checksum)
        return replace(chunk, rows=rows, checksum=checksum, documents=rows.samples, packed=None)


def in_memory(rows: Rows, samples: list[Any]) -> Rows:
    return replace(rows, samples=lambda: samples, batch=lambda: collate(samples))
