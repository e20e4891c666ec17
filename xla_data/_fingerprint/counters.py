"""Finds the counters and logs that code only adds to. They cannot change what it returns."""

import collections
import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

Steps = list[dis.Instruction]

GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_NAMED_LOADS = (*GLOBAL_LOADS, "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PER_SAMPLE = ("__call__", "__getitem__", "__getitems__")


@functools.lru_cache(maxsize=256)
def steps_of(code: types.CodeType) -> Steps:
    """Its instructions, and those of the functions defined in it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            steps += steps_of(constant)
    return steps


def is_tally(name: str, value: Any, steps: Steps) -> bool:
    """Whether these steps only add to the global or closure variable `name`."""
    uses = [steps[at + 1 : at + 5] for at in _loads(name, _NAMED_LOADS, steps)]
    return bool(uses) and all(_adds_to(value, use) or _raises(name, value, use) for use in uses)


def without_tallies(attributes: dict[str, Any], kind: type) -> dict[str, Any]:
    """Leaves out what `kind` adds to with each sample, unless one of its methods reads it."""
    per_sample = tuple(_codes(getattr(kind, name, None) for name in _PER_SAMPLE))

    def is_only_added_to(name: str, value: Any) -> bool:
        members = (member for base in kind.__mro__ for member in vars(base).values())
        return (
            any(name in code.co_names for code in per_sample)
            and _additions(name, value, per_sample) == {True}
            and False not in _additions(name, value, _codes(members))
        )

    return {name: value for name, value in attributes.items() if not is_only_added_to(name, value)}


def _additions(name: str, value: Any, codes: Iterable[types.CodeType]) -> set[bool]:
    """For each use of the attribute, whether it only adds to it."""
    return {
        _copies(steps[at - 1 : at], 1) or _adds_to(value, steps[at + 1 : at + 5])
        for steps in map(steps_of, codes)
        for at in _loads(name, _ATTRIBUTE_LOADS, steps)
    }


def _codes(members: Iterable[Any]) -> Iterator[types.CodeType]:
    """Looks through properties and decorators."""
    for member in members:
        if isinstance(member, types.FunctionType):
            yield member.__code__
        inside = (getattr(member, name, None) for name in ("__wrapped__", "fget", "func"))
        yield from _codes(each for each in inside if isinstance(each, types.FunctionType))


def _loads(name: str, opnames: tuple[str, ...], steps: Steps) -> list[int]:
    return [at for at, step in enumerate(steps) if step.opname in opnames and step.argval == name]


def _adds_to(value: Any, use: Steps) -> bool:
    """`value.append(x)`, `value.name += x` or `value[key] += x`."""
    if use[0].opname in _ATTRIBUTE_LOADS:
        is_log = type(value) in (list, set, collections.deque)
        return is_log and use[0].argval in ("append", "add", "extend")
    if _copies(use, 1):
        return use[1].opname == "LOAD_ATTR"
    return use[0].opname.startswith("LOAD_") and _copies(use[1:], 2)


def _raises(name: str, value: Any, use: Steps) -> bool:
    """`name += x`."""
    return (
        type(value) is int
        and len(use) >= 3
        and (use[1].opname == "INPLACE_ADD" or use[1].argrepr == "+=")
        and use[2].opname in ("STORE_GLOBAL", "STORE_DEREF")
        and use[2].argval == name
    )


def _copies(steps: Steps, count: int) -> bool:
    """Whether they start by copying the top of the stack, as an augmented assignment does."""
    found = [(step.opname, step.arg) for step in steps[:count]]
    in_python_3_10 = ("DUP_TOP" if count == 1 else "DUP_TOP_TWO", None)
    return found[:1] == [in_python_3_10] or found == [("COPY", count)] * count
