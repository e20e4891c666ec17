"""What a walk gathers besides its digest: strings, generators, library classes and the below."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any


class Opened(str):
    """A path that a library opens, whatever the user's code does."""


@dataclass(frozen=True)
class Deferred:
    """Part of a digest that was held back until it was known whether any code reads it."""

    value: str


@dataclass(frozen=True)
class Opaque:
    """An object whose contents cannot be looked at."""

    kind: type


@dataclass(frozen=True)
class Conditional:
    """Findings that matter only if a condition holds once all the code is known."""

    holds: Callable[[], bool]
    findings: Iterable[Any]


def flatten(findings: list[Any]) -> Iterator[Any]:
    """Enters the lists, which may be shared or form cycles, and the conditions that hold."""
    waiting: list[Iterable[Any]] = [findings]
    entered = set()
    while waiting:
        for each in waiting.pop():
            if type(each) is Conditional:
                waiting += [each.findings] if each.holds() else []
            elif type(each) not in (list, tuple):
                yield each
            elif id(each) not in entered:
                entered.add(id(each))
                waiting.append(each)
