"""Fills a cache before training starts."""

import numpy as np

from xla_data._blocks.dataset import FileDataset
from xla_data._blocks.fetcher import ENTRY_BYTES
from xla_data._blocks.format import RecordFormat
from xla_data._blocks.indexes import SCANS_AT_ONCE
from xla_data._blocks.table import Piece
from xla_data._parallel import in_parallel
from xla_data._progress import progress

_MOST_PINS = 30_000
"""Each is a mapping, of which Linux allows a process 65,530."""


def warm(dataset: FileDataset) -> dict[str, int]:
    """Caches as many of the remote, compressed or decoded files as there is room for.

    Gives the numbers of "files" and "records", of files "in_place" (which need no copy), "cached"
    and "no_room", and the "bytes" that are cached.
    """
    table, fetcher = dataset._table, dataset._reader.fetcher
    if isinstance(dataset._format, RecordFormat):
        pieces = [table.whole(file) for file in np.flatnonzero(~table.in_place).tolist()]
    else:
        pieces = table.blocks.pieces(np.arange(len(table.blocks.sizes)))
    pieces = [piece for piece in pieces if piece.stop > piece.first]
    sizes = list(map(table.size_of, pieces))
    fitting = int(np.cumsum(np.add(sizes, ENTRY_BYTES)).searchsorted(fetcher.capacity, "right"))
    no_room = {piece.file for piece in pieces[fitting:]}
    # The pins keep later pieces from evicting earlier ones.
    pins: list[object] = []

    def fetch(piece: Piece) -> int:
        if (copy := fetcher.start(piece).result()) is None:
            no_room.add(piece.file)
            return 0
        if len(pins) < _MOST_PINS:
            pins.append(copy.pin)
        advance(table.size_of(piece))
        return int(copy.size)

    with progress("Caching", sum(sizes[:fitting]), in_bytes=True) as advance:
        cached_bytes = sum(in_parallel(fetch, pieces[:fitting], SCANS_AT_ONCE))
    in_place = int(table.in_place.sum())
    return {
        "files": len(table.counts),
        "records": table.length,
        "in_place": in_place,
        "cached": len(table.counts) - in_place - len(no_room),
        "no_room": len(no_room),
        "bytes": cached_bytes,
    }
