"""The shuffle buffer: it is filled, shuffled and emptied a whole window at a time.

A buffer that is refilled record by record holds a few records of every shard that it has ever
seen, so it cannot be restored without reading them all again. A window is restored from the
position in the files when it began.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_data._errors import UsageError
from xla_data._formats.tfrecord.stream.interleave import Interleaver
from xla_data._formats.tfrecord.stream.rows import Rows
from xla_data._order.permutation import permute

_DEFAULT_BYTES = 128 << 20
_DEFAULT_RECORDS = 32_768


@dataclass(frozen=True)
class Window:
    number: int
    rows: Rows
    """A whole number of steps, unless the stream ends here."""
    skipped: int
    before: dict[str, Any]
    after: dict[str, Any]


def windows(
    records: Interleaver,
    *,
    step: int,
    size: int | None,
    key: tuple[int, ...] | None,
    first: int,
    endless: bool,
) -> Generator[Window, None, None]:
    """Windows of about `size` records, numbered from `first`, and shuffled if there is a `key`."""
    number = first
    while endless or not records.finished:
        before = records.cursor()
        rows = _fill(records, step, size)
        # Repeats come after the shuffle, so that no record repeats before all are seen.
        missing = (-len(rows) % step if len(rows) else step) if endless else 0
        if key is not None and len(rows):
            rows = rows.take(permute(np.arange(len(rows)), len(rows), *key, number))
        if missing:
            rows = Rows.join([rows, _from_next_passes(records, missing)])
        yield Window(number, rows, records.report_damage(), before, records.cursor())
        number += 1


def _fill(records: Interleaver, step: int, size: int | None) -> Rows:
    if size is not None:
        return records.take(-(-size // step) * step)
    probe = records.take(step)
    steps = min(_DEFAULT_BYTES // max(probe.nbytes, 1), _DEFAULT_RECORDS // step)
    return Rows.join([probe, records.take(max(steps - 1, 0) * step)])


def _from_next_passes(records: Interleaver, wanted: int) -> Rows:
    pieces = []
    while wanted:
        records.rewind()
        pieces.append(records.take(wanted))
        if not len(pieces[-1]):
            raise UsageError(
                "This rank's share of the stream has no records, so it cannot fill "
                "steps_per_epoch. Use fewer ranks, or pad_last=True."
            )
        wanted -= len(pieces[-1])
    return Rows.join(pieces)
