"""The splits in `dataset_info.json`, and expressions such as "train[:80%]+test" over them."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xla_data._errors import UsageError

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_BOUND = r"(-?\d[\d_]*(?:\.\d+(?=%))?(?:%|shard)?)?"
_TERM = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:)?{_BOUND}\])?")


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


def splits_of(info: Mapping[str, Any]) -> dict[str, list[Shard]]:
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
                    FILEFORMAT="tfrecord",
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
    for term in expression.replace(" ", "").split("+"):
        match = _TERM.fullmatch(term)
        if match is None:
            raise UsageError(
                f"Cannot read the split {expression!r}. Write it like 'train', 'train[:80%]', "
                "'train[100:200]' or 'train+test'."
            )
        name, first, colon, last = match.groups()
        if name in splits:
            shards = splits[name]
        elif name == "all":
            shards = [shard for split in splits.values() for shard in split]
        else:
            raise UsageError(
                f"{url} has no split {name!r}. Choose from: {', '.join(splits) or 'none'}."
            )
        edges = [0, *itertools.accumulate(shard.count for shard in shards)]
        if "[" in term and not colon:
            if not (first or "").endswith("shard") or first.startswith("-") or last:
                raise UsageError(f"The slice in {term!r} needs a colon, as in '{name}[:100]'.")
            last = f"{int(first.removesuffix('shard')) + 1}shard"
        start, stop = _bound(first, 0, edges, term), _bound(last, edges[-1], edges, term)
        for shard, edge in zip(shards, edges, strict=False):
            low, high = max(start - edge, 0), min(stop - edge, shard.count)
            if low < high:
                pieces.append(Piece(shard, low, high))
    if not pieces:
        raise UsageError(f"The split {expression!r} of {url} has no records. Choose a wider one.")
    return pieces


def _bound(text: str | None, default: int, edges: list[int], term: str) -> int:
    if text is None:
        return default
    total = edges[-1]
    if text.endswith("shard"):
        value, limit = int(text.removesuffix("shard")), len(edges) - 1
    else:
        value = round(float(text[:-1]) * total / 100) if text.endswith("%") else int(text)
        limit = total
    if abs(value) > limit:
        raise UsageError(
            f"{term!r} reaches past its split, which has {total:,} records in "
            f"{len(edges) - 1:,} shards. Narrow the slice."
        )
    value += limit if value < 0 else 0
    return edges[value] if text.endswith("shard") else value
