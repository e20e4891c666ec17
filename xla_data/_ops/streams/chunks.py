"""A chunk of a lane: as operations pass it on, and as it leaves a worker."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from xla_data._ops.collate import collate
from xla_data._ops.merge import UnlikeError, merged, scattered
from xla_data._ops.tokens.packer import Packer
from xla_data._ops.transform import Rows
from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed
from xla_data._order.stream_lanes import LaneRequest
from xla_data._timing import stage

Cursor = dict[str, Any]
"""Where a chunk starts, as JSON values. Empty at the start of a lane."""


@dataclass(frozen=True)
class Lane:
    number: int
    request: LaneRequest
    path: tuple[int, ...] = ()
    """The source's number in each mixture that it stands in, from the outermost."""

    def of_source(self, source: int) -> "Lane":
        request = replace(self.request, seed=derive_seed(self.request.seed, source))
        return Lane(self.number, request, (*self.path, source))

    def scattered(self) -> "Lane":
        return replace(self, request=replace(self.request, scatter=True))


class ChunkTask(NamedTuple):
    lane: Lane
    start: Cursor
    wanted: int
    """Roughly how many rows. A filter gives fewer, and `pack` more."""


class Packed(NamedTuple):
    """Rows in the packer's compact form."""

    packer: Packer
    columns: dict[str, np.ndarray]


@dataclass(frozen=True)
class LazyChunk:
    """Its rows are computed when the next operation asks, in the form that this prefers."""

    rows: Rows
    end: Cursor
    read: int
    """Samples of the dataset that went into it."""
    left: float
    """Samples before the end of the lane's epoch. No chunk of a dataset spans two."""
    checksum: int
    """Of all that decides which samples stand in which row."""
    documents: Callable[[], Any]
    """The same rows for `pack`: `rows.samples` or `rows.batch`, or whatever is cheaper."""
    packed: Packed | None = None

    def compute(self, path: tuple[int, ...]) -> "Chunk":
        size = len(self.rows.keys)
        data = self.packed or (self.rows.samples() if size else [])
        return Chunk(data, size, self.end, self.read, self.checksum, path)


@dataclass(frozen=True)
class Chunk:
    data: list[Any] | Packed
    size: int
    end: Cursor
    read: int
    checksum: int
    path: tuple[int, ...]


class Piece(NamedTuple):
    """The `rows` of a chunk that stand at these `places` of a batch."""

    chunk: Chunk
    rows: slice
    places: Indices

    def without_gaps(self) -> list["Piece"]:
        """Leaves out the rows whose place is negative."""
        edges = np.flatnonzero(np.diff(self.places >= 0, prepend=False, append=False)).tolist()
        first = self.rows.start
        return [
            Piece(self.chunk, slice(first + start, first + stop), self.places[start:stop])
            for start, stop in zip(edges[::2], edges[1::2], strict=True)
        ]


def checksum_of(values: Any, earlier: int = 0) -> int:
    return zlib.crc32(np.asarray(values, "<i8").tobytes(), earlier)


def samples_of(pieces: Sequence[Piece], count: int) -> list[Any]:
    return scattered([(places, _samples(own)) for places, own in _by_source(pieces)], count)


def batch_of(pieces: Sequence[Piece], count: int) -> Any:
    """What collating `samples_of` would give."""
    if not any(isinstance(piece.chunk.data, Packed) for piece in pieces):
        return collate(samples_of(pieces, count))
    with stage("collate"):
        parts = [(places, _batch(own)) for places, own in _by_source(pieces)]
    try:
        return merged(parts, count)
    except UnlikeError:
        return collate(samples_of(pieces, count))


def _by_source(pieces: Sequence[Piece]) -> list[tuple[Indices, list[Piece]]]:
    """Each source's places and pieces, which are in the order of those places."""
    sources: dict[tuple[int, ...], list[Piece]] = {}
    for piece in pieces:
        sources.setdefault(piece.chunk.path, []).append(piece)
    return [(np.concatenate([piece.places for piece in own]), own) for own in sources.values()]


def _samples(pieces: list[Piece]) -> list[Any]:
    data, parts = pieces[0].chunk.data, map(_rows, pieces)
    return data.packer.samples(*parts) if isinstance(data, Packed) else list(chain(*parts))


def _batch(pieces: list[Piece]) -> Any:
    data, parts = pieces[0].chunk.data, map(_rows, pieces)
    return data.packer.batch(*parts) if isinstance(data, Packed) else collate(list(chain(*parts)))


def _rows(piece: Piece) -> Any:
    if isinstance(data := piece.chunk.data, Packed):
        return {key: column[piece.rows] for key, column in data.columns.items()}
    return data[piece.rows]
