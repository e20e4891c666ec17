"""`mix` over streams: each lane draws on the same lane of every source."""

import itertools
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from xla_data._ops.collate import collate
from xla_data._ops.contract import BaseDataset
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.chunks import (
    Chunk,
    ChunkTask,
    Cursor,
    Lane,
    LazyChunk,
    checksum_of,
    samples_of,
)
from xla_data._ops.streams.endless import EndlessStream, Leaf
from xla_data._ops.streams.readers import LaneReader, MixReader, Position, Submit, end_of, fill_all
from xla_data._ops.transform import Rows
from xla_data._order.mixing import Interleaving
from xla_data._order.schedule import Schedule
from xla_data._order.stream_lanes import LaneRequest


class MixedStream(EndlessStream):
    """`sources` are in the order of `schedule.names`."""

    def __init__(self, sources: Sequence[EndlessStream], schedule: Schedule, seed: int) -> None:
        self._sources, self._schedule, self._pattern_seed = list(sources), schedule, seed
        self._is_random = any(source._is_random for source in sources)
        self._random_depth = max(source._random_depth for source in sources)
        self._patterns: dict[tuple[int, int], Interleaving] = {}

    def __repr__(self) -> str:
        return f"mix({self._sources})"

    def map(
        self, fn: Callable[..., Any], *, random: bool = False, batched: bool = False
    ) -> EndlessStream:
        # Mapping the sources gives the same rows, and leaves each source its own chunks.
        sources = [source.map(fn, random=random, batched=batched) for source in self._sources]
        return MixedStream(sources, self._schedule, self._pattern_seed)

    @property
    def _runs_python(self) -> bool:
        return any(source._runs_python for source in self._sources)

    def _user_objects(self) -> list[Any]:
        return [each for source in self._sources for each in source._user_objects()]

    def _datasets(self) -> list[BaseDataset]:
        first = itertools.compress(self._sources, self._schedule.stages[0].shares)
        return [dataset for source in first for dataset in source._datasets()]

    def _identity(self) -> dict[str, Any]:
        return {
            "kind": "mix",
            "seed": self._pattern_seed,
            "weights": self._schedule.to_json(),
            "sources": {str(n): source._identity() for n, source in enumerate(self._sources)},
        }

    def _identity_at(self, saved: dict[str, Any], positions: Sequence[Position]) -> dict[str, Any]:
        if saved.get("kind") != "mix":
            return self._identity()
        drawn = max((end_of(position).get("all_drawn", 0) for position in positions), default=0)
        sources = dict(saved["sources"])
        for number in range(self._schedule.require_same_past(saved["weights"], drawn)):
            own = _of_source(positions, number)
            sources[str(number)] = self._sources[number]._identity_at(sources[str(number)], own)
        return {**self._identity(), "weights": saved["weights"], "sources": sources}

    def _leaves(self, lane: Lane, position: Position) -> list[Leaf]:
        return [
            leaf
            for n, source in enumerate(self._sources)
            for leaf in source._leaves(lane.of_source(n), _of_source([position], n)[0])
        ]

    def _source_stats(self, positions: Sequence[Position], request: LaneRequest) -> dict[Any, Any]:
        """Other ranks' lanes are taken to be as far as these."""
        drawn = round(fmean(end_of(position).get("drawn", 0) for position in positions))
        samples = self._pattern(request).counts(np.full(request.lanes, drawn)).sum(axis=1)
        passes = [
            fmean(_passes(source, Lane(0, request), at) for at in _of_source(positions, number))
            for number, source in enumerate(self._sources)
        ]
        return self._schedule.stats(samples.tolist(), passes)

    def _reader(self, lane: Lane, position: Position, submit: Submit, ahead: bool) -> LaneReader:
        readers = [
            source._reader(lane.of_source(n), _of_source([position], n)[0], submit, ahead)
            for n, source in enumerate(self._sources)
        ]
        return MixReader(self._pattern(lane.request), lane, readers, position.get("drawn", 0))

    def _run(self, task: ChunkTask, depth: int = 0) -> Chunk:
        return self._sources[task.lane.path[depth]]._run(task, depth + 1)

    def _chunk(self, lane: Lane, start: Cursor, wanted: int) -> LazyChunk:
        """For a filter or `pack` over the mixture, which reads the sources within its own task."""
        depth = len(lane.path)
        reader = self._reader(lane, start, lambda task: lambda: self._run(task, depth), False)
        fill_all([reader], wanted)
        pieces = reader.take(np.arange(wanted))
        samples = samples_of(pieces, wanted)
        slots = start.get("drawn", 0) + np.arange(wanted)
        rows = Rows(
            slots * lane.request.lanes + lane.number,
            RngKey(lane.request.seed),
            self._random_depth,
            samples=lambda: samples,
            batch=lambda: collate(samples),
            name=lambda row: f"a sample of {self._name_at(lane, int(slots[row]))}",
        )
        checksum = checksum_of([piece.chunk.checksum for piece in pieces])
        return LazyChunk(rows, reader.position(), wanted, math.inf, checksum, rows.samples)

    def _name_at(self, lane: Lane, slot: int) -> str:
        ((source, _, _),) = self._pattern(lane.request).split(
            np.array([slot]), np.array([lane.number])
        )
        return f"datasets[{self._schedule.names[source]!r}]"

    def _pattern(self, request: LaneRequest) -> Interleaving:
        shape = request.lanes * request.width, request.lanes
        if shape not in self._patterns:
            self._patterns[shape] = Interleaving(self._schedule, self._pattern_seed, *shape)
        return self._patterns[shape]


def _passes(source: EndlessStream, lane: Lane, position: Position) -> float:
    """Counts the part of the current chunk that was taken."""
    before, after = (
        fmean(leaf.passes for leaf in source._leaves(lane, at))
        for at in (position.get("start", position), position)
    )
    return float(before + (after - before) * position.get("taken", 1) / position.get("rows", 1))


def _of_source(positions: Sequence[Position], number: int) -> list[Position]:
    return [end_of(position).get("sources", {}).get(str(number), {}) for position in positions]
