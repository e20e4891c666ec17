"""The ways to name many files, as pure functions of the text."""

import itertools
import math
import re
from collections.abc import Sequence

from xla_data._errors import UsageError

MAX_NAMES = 1_000_000

_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_SHARDED = re.compile(r"(.*[^/])@(\d+)((?:\.[^/@]*)?)")
_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")


def is_expandable(pattern: str) -> bool:
    return bool(_BRACES.search(pattern) or _SHARDED.fullmatch(pattern))


def expand(pattern: str) -> list[str]:
    """Spells out `{00..15}`, `{a,b}` and `name@N`, each name of which must then exist."""
    # The split alternates between literal text and the insides of braces.
    pieces = _BRACES.split(pattern)
    choices = [_choices(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
    _check_count(math.prod(map(len, choices)), pattern)
    names: list[str] = []
    for name in map("".join, itertools.product(*choices)):
        if match := _SHARDED.fullmatch(name):
            count = int(match[2])
            _check_count(count and count + len(names), pattern)
            names += [f"{match[1]}-{i:05}-of-{count:05}{match[3]}" for i in range(count)]
        else:
            names.append(name)
    return names


def _choices(inside: str) -> Sequence[str]:
    if "," in inside:
        return inside.split(",")
    ends = inside.split("..")
    low, high = sorted(map(int, ends))
    _check_count(high - low + 1, f"{{{inside}}}")
    padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    width = max(map(len, ends)) if padded else 0
    return [str(number).zfill(width) for number in range(low, high + 1)]


def _check_count(count: int, pattern: str) -> None:
    if not 0 < count <= MAX_NAMES:
        raise UsageError(
            f"{pattern} names {count:,} files; it must name from 1 to {MAX_NAMES:,}. "
            "Check the numbers, or use a pattern with *."
        )


def has_wildcard(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


def split_glob(pattern: str) -> tuple[str, str, str]:
    """The folder above the first wildcard, the literal start of the next name, and the rest."""
    match = _WILDCARD.search(pattern)
    head = pattern[: match.start()] if match else pattern
    folder, _, prefix = head.rpartition("/")
    rest = pattern[len(folder) + 1 :]
    return folder + "/" if folder.endswith(":/") else folder, prefix, rest


def compile_glob(glob: str) -> re.Pattern[str]:
    """`*`, `?` and `[...]` stay within one name; `**` crosses folders."""
    from fsspec.utils import glob_translate

    # People write "**.tfrecord" too, which fsspec refuses.
    glob = re.sub(r"(^|/)\*\*(?=[^/*])", r"\1**/*", glob)
    try:
        return re.compile(glob_translate(glob))
    except (ValueError, re.error) as error:
        raise UsageError(f"{glob} is not a valid pattern: {error}.") from None
