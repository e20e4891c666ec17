"""Finds the variables that only reading samples gives a value, such as a memo or a lazy handle.

They stay out of a digest, which must be the same before and after samples are read.
"""

import contextlib
import functools
import linecache
import re
import types
from collections.abc import Iterable

from xla_data._fingerprint.bytecode import Usage, nested, own_usage, usage_of
from xla_data._fingerprint.reach import CONSTRUCTORS, Reach, methods_of

_MEMO_NAME = re.compile(r"^_|cache|memo(?!ry)", re.IGNORECASE)


def is_instance_memo(reach: Reach, kind: type, name: str) -> bool:
    if isinstance(getattr(kind, name, None), functools.cached_property):
        return True
    if f".{name}" not in reach.classes[kind].filled:
        return False
    methods = [function.__code__ for _, function in methods_of(kind)]
    constructing = [code for code in methods if code.co_name in CONSTRUCTORS]
    for code in constructing:  # The list grows by the methods that these call.
        called = (each for each in methods if each.co_name in code.co_names)
        constructing += [each for each in called if each not in constructing]
    others = [code for code in methods if code in constructing or code not in reach.codes]
    return not _fills(f".{name}", map(usage_of, others))


def is_class_memo(reach: Reach, kind: type, name: str) -> bool:
    return (
        f".{name}" in reach.classes[kind].filled
        and is_instance_memo(reach, kind, name)
        and _starts_empty(reach, name, methods_of(kind)[0][1].__code__, kind.__name__)
    )


def is_variable_memo(reach: Reach, function: types.FunctionType, name: str) -> bool:
    """For one of a function's global or closure variables."""
    return name in reach.own.filled and _starts_empty(reach, name, function.__code__)


def _starts_empty(reach: Reach, name: str, code: types.CodeType, in_class: str = "") -> bool:
    """The code that defined the variable has ended, so this compiles its file again."""
    module = _compiled("".join(linecache.getlines(code.co_filename)))
    if module is None:
        return bool(_MEMO_NAME.search(name))
    scopes = [each for each in nested(module) if _place(code) in map(_place, nested(each))]
    if in_class:
        scopes = [each for each in scopes if each.co_name == in_class]
    elif name in code.co_freevars:
        scopes = [each for each in scopes if name in each.co_cellvars][-1:]
    reached = set(map(_place, reach.codes))
    others = [each for scope in scopes[:1] for each in nested(scope) if _place(each) not in reached]
    return bool(others) and not _fills(name, map(own_usage, others))


def _fills(variable: str, usages: Iterable[Usage]) -> bool:
    return any(variable in each.filled | each.appended | each.counted for each in usages)


def _place(code: types.CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> types.CodeType | None:
    with contextlib.suppress(SyntaxError, ValueError):
        return compile(source, "<source>", "exec", dont_inherit=True) if source else None
    return None
