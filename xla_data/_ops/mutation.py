"""Finds what a user's dataset changes as it is read: memos, counters and each epoch's order."""

import dis
import inspect
import types
from collections.abc import Iterator
from typing import NamedTuple

_ENTRIES = ("__getitem__", "__getitems__", "read", "set_epoch")
_MUTATORS = {"append", "extend", "add", "insert", "pop", "sort", "shuffle", "update", "setdefault"}
_WRITERS = {"write", "write_text", "write_bytes", "touch", "print", "save", "dump"}


class Effects(NamedTuple):
    assigned: set[str]
    """Attributes that it may set or edit in place."""
    writes_files: bool
    names: set[str]
    """The attributes and globals that it mentions."""


def effects_of_reading(kind: type) -> Effects:
    assigned: set[str] = set()
    names: set[str] = set()
    for code in _reachable(kind):
        names.update(code.co_names)
        assigned.update(_assigned(code))
    return Effects(assigned, not names.isdisjoint(_WRITERS), names)


def _reachable(kind: type) -> set[types.CodeType]:
    """The code of the methods that reading calls, overridden ones included."""
    found: set[types.CodeType] = set()

    def visit_name(name: str) -> None:
        for base in kind.__mro__:
            member = vars(base).get(name)
            member = getattr(member, "fget", None) or getattr(member, "func", member)
            if inspect.isroutine(member) and not base.__module__.startswith("xla_data."):
                visit(getattr(inspect.unwrap(member), "__code__", None))

    def visit(code: object) -> None:
        if isinstance(code, types.CodeType) and code not in found:
            found.add(code)
            for constant in code.co_consts:
                visit(constant)
            for name in code.co_names:
                visit_name(name)

    for entry in _ENTRIES:
        visit_name(entry)
    return found


def _assigned(code: types.CodeType) -> Iterator[str]:
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.opname == "STORE_ATTR":
            yield step.argval
        elif step.opname == "LOAD_ATTR":
            # self.name[key] = x, self.name[key] += x, self.name.append(x), shuffle(self.name)
            after = steps[at + 1 : at + 3]
            nearby = [*steps[max(at - 2, 0) : at], *after[:1]]
            if any(each.opname in ("STORE_SUBSCR", "COPY", "DUP_TOP_TWO") for each in after) or any(
                each.argval in _MUTATORS and (each in after or each.argval == "shuffle")
                for each in nearby
                if each.opcode in dis.hasname
            ):
                yield step.argval
