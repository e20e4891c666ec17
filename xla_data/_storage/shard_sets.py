"""Checks that files named like `train-00003-of-00128` are one whole set."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from xla_data._errors import NotFoundError, UsageError
from xla_data._storage.data_files import without_compression
from xla_data._storage.patterns import MAX_NAMES

_NAME = re.compile(r"(.*\D|)(\d{1,9})([-_]of[-_])(\d{1,9})(\D.*|)", re.ASCII | re.DOTALL)
# Hugging Face ends each shard's name with a hash of its own.
_HASH = re.compile(r"-[0-9a-f]{16,}")


class MissingShardError(NotFoundError):
    """A pattern matches files, but not the whole of their set."""


class _Shard(NamedTuple):
    folder: str
    prefix: str
    number: str
    of: str
    total: str
    suffix: str

    @property
    def url(self) -> str:
        return f"{self.folder}/{self.sibling(int(self.number))}"

    @property
    def family(self) -> tuple[str, str]:
        """What the shards of one set, and of its earlier versions, have in common."""
        return self.prefix, without_compression(_HASH.sub("", self.suffix))

    def sibling(self, number: int) -> str:
        return f"{self.prefix}{number:0{len(self.number)}}{self.of}{self.total}{self.suffix}"


def check_sets(
    pattern: str,
    urls: Iterable[str],
    would_match: Callable[[str], bool],
    exists: Callable[[str], bool],
) -> None:
    """Raises if `urls`, which `pattern` matched, mix two sets or lack a name that `would_match`."""
    families: dict[tuple[str, str], dict[str, list[_Shard]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for url in sorted(urls):
        folder, _, name = url.rpartition("/")
        if (match := _NAME.fullmatch(name)) and int(match[2]) <= int(match[4]) <= MAX_NAMES:
            shard = _Shard(folder, *match.groups())
            families[shard.family][folder].append(shard)
    would_match = functools.cache(would_match)
    for folders in families.values():
        for shards in folders.values():
            _refuse_mixed(pattern, shards)
        if not _is_one_set(list(itertools.chain(*folders.values()))):
            for shards in folders.values():
                _refuse_gaps(pattern, shards, would_match, exists)


def _is_one_set(shards: list[_Shard]) -> bool:
    """Also true of a set that is spread over several folders."""
    total, numbers = int(shards[0].total), sorted(int(shard.number) for shard in shards)
    same_total = all(int(shard.total) == total for shard in shards)
    return same_total and numbers == list(range(numbers[0], numbers[0] + total))


def _refuse_mixed(pattern: str, shards: list[_Shard]) -> None:
    for one, other in itertools.pairwise(sorted(shards, key=lambda shard: int(shard.number))):
        if int(one.total) != int(other.total) or int(one.number) == int(other.number):
            ending = f"{other.of}{other.total}{_HASH.sub('-*', other.suffix)}"
            raise UsageError(
                f"{pattern} matches two sets of shards, such as {one.url} and {other.url}, so "
                "samples would repeat. Remove the older set, or use a pattern that matches only "
                f"one, such as {other.prefix}*{ending}."
            )


def _refuse_gaps(
    pattern: str,
    shards: list[_Shard],
    would_match: Callable[[str], bool],
    exists: Callable[[str], bool],
) -> None:
    model = min(shards, key=lambda shard: len(shard.number))
    total, present = int(model.total), {int(shard.number) for shard in shards}

    def missing(numbers: Iterable[int]) -> list[str]:
        names = (model.sibling(number) for number in numbers if number not in present)
        return list(itertools.islice(filter(would_match, names), 4))

    names = missing(range(1, total))
    # Some tools number their shards from 1.
    last = f"{model.folder}/{model.sibling(total)}"
    if missing([0]) and total not in present and not exists(last):
        names = missing([0]) + names
    if names:
        shown = ", ".join(f"{model.folder}/{_HASH.sub('-*', name)}" for name in names[:3])
        raise MissingShardError(
            f"{pattern} matches {len(present):,} of a set of {total:,} shards, and these are "
            f"missing: {shown}{' and more' * (len(names) > 3)}. Finish writing or copying them. "
            "To read part of a set, pass a list of its files, or a pattern that matches only those."
        )
