"""The splits in `dataset_info.json`, and expressions such as "train[:80%]+test" over them."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xla_data._errors import UsageError

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_TERM = re.compile(rf"([\w-]+)(?:\[{_BOUND}(?:(:){_BOUND})?\])?")


@dataclass(frozen=True)
class Shard:
    name: str
    """Relative to the folder."""
    count: int


@dataclass(frozen=True)
class Piece:
    """Records `start:stop` of a shard."""

    shard: Shard
    start: int
    stop: int


def splits_of(info: Mapping[str, Any], file_format: str) -> dict[str, list[Shard]]:
    splits = {}
    for split in info.get("splits", []):
        counts = [int(count) for count in split.get("shardLengths", [])]
        digits = max(5, len(str(len(counts))))
        total = f"{len(counts):0{digits}}"
        template = split.get("filepathTemplate") or _DEFAULT_TEMPLATE
        splits[split["name"]] = [
            Shard(
                template.format(
                    DATASET=info["name"],
                    SPLIT=split["name"],
                    FILEFORMAT=file_format,
                    SHARD_INDEX=f"{index:0{digits}}",
                    NUM_SHARDS=total,
                    SHARD_X_OF_Y=f"{index:0{digits}}-of-{total}",
                ),
                count,
            )
            for index, count in enumerate(counts)
        ]
    return splits


def select(splits: Mapping[str, list[Shard]], expression: str, url: str) -> list[Piece]:
    if not isinstance(expression, str):
        raise UsageError(f"split must be a string such as 'train', not {expression!r}.")
    pieces = []
    for term in "".join(expression.split()).split("+"):
        match = _TERM.fullmatch(term)
        if match is None:
            raise _unreadable(expression)
        name, first, first_unit, colon, last, last_unit = match.groups()
        if name in splits:
            shards = splits[name]
        elif name == "all":
            shards = [shard for split in splits.values() for shard in split]
        else:
            raise UsageError(
                f"{url} has no split {name!r}. Choose from: {', '.join(splits) or 'none'}."
            )
        edges = [0, *itertools.accumulate(shard.count for shard in shards)]
        unit = first_unit or last_unit
        try:
            number = float if unit == "%" else int
            bounds = [None if text is None else number(text) for text in (first, last)]
        except ValueError:
            raise _unreadable(expression) from None
        if "[" in term and not colon:
            if unit != "shard":
                raise UsageError(f"The slice in {term!r} needs a colon, as in '{name}[:100]'.")
            bounds[1] = int(first) + 1
        start, stop = _records(bounds, unit, edges, term)
        for shard, edge in zip(shards, edges, strict=False):
            low, high = max(start - edge, 0), min(stop - edge, shard.count)
            if low < high:
                pieces.append(Piece(shard, low, high))
    if not pieces:
        raise UsageError(f"The split {expression!r} of {url} has no records. Choose a wider one.")
    return pieces


def _records(bounds: list[Any], unit: str | None, edges: list[int], term: str) -> tuple[int, int]:
    """As in TensorFlow Datasets, where the first unit that is given counts for both bounds."""
    total, shards = edges[-1], range(len(edges) - 1)
    first, last = bounds
    if unit == "shard":
        # There, a last shard of 0 is the end, which makes "train[-1shard]" the last shard.
        last = last + len(shards) if last is not None and last <= 0 else last
        return edges[len(shards[: first or 0])], edges[len(shards[:last])]
    if any(abs(bound or 0) > (100 if unit == "%" else total) for bound in bounds):
        raise UsageError(
            f"{term!r} reaches past its split, which has {total:,} records in "
            f"{len(shards):,} shards. Narrow the slice."
        )
    if unit == "%":
        first, last = (None if bound is None else round(bound * total / 100) for bound in bounds)
    start, stop, _ = slice(first, last).indices(total)
    return start, stop


def _unreadable(expression: str) -> UsageError:
    return UsageError(
        f"Cannot read the split {expression!r}. Write it like 'train', 'train[:80%]', "
        "'train[100:200]' or 'train+test'."
    )
