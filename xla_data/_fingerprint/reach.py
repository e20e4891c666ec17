"""Which code runs when a sample is read.

Methods are matched by name, so more code may count as reached than ever runs.
"""

import contextlib
import functools
import importlib
import importlib.util
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from xla_data._fingerprint.bytecode import Usage, nested, usage_of

ENTRY_POINTS = ("__getitem__", "__getitems__", "__call__", "read", "forward")
CONSTRUCTORS = ("__init__", "__post_init__")
_NOT_FOR_SAMPLES = re.compile(r"__(init|post_init|new|del|repr|str|[gs]et(state|attr)|reduce.*)__")
_CONTAINER_METHODS = (".add", ".append", ".extend", ".update", ".insert", ".pop", ".clear")


class Reach:
    def __init__(self) -> None:
        self.usage = Usage()
        """Of all the code reached so far."""
        self.own = Usage()
        """Of the part that is the user's."""
        self.codes: set[types.CodeType] = set()
        self._functions: set[types.FunctionType] = set()
        self.classes: dict[type, Usage] = {}
        """Of each class's methods that are reached, its constructor apart."""

    def add_function(self, function: types.FunctionType) -> None:
        if function in self._functions or is_ours(function.__globals__.get("__name__")):
            return
        self._functions.add(function)
        self.codes.update(nested(function.__code__))
        self.usage.update(usage := usage_of(function.__code__))
        if not is_installed(function.__globals__.get("__name__")):
            self.own.update(usage)
        for value in scope_of(function).values():
            if isinstance(value, type) and not is_installed(value.__module__):
                self.add_class(value, constructed=True)
            for inner in _functions_in(value):
                self.add_function(inner)

    def add_class(self, kind: type, *, constructed: bool = False) -> Usage:
        """Follows the methods that reached code names. Gives what they do between them."""
        usage = self.classes.setdefault(kind, Usage())
        waiting = methods_of(kind)
        while True:
            # A method such as `add` is mostly a set's, and taken for this class's it would make
            # what it stores look like a memo.
            names = self.usage.loaded.difference(_CONTAINER_METHODS)
            due = [
                (name, function)
                for name, function in waiting
                if (constructed and name == "__init__")
                or name in ENTRY_POINTS
                or (
                    not _NOT_FOR_SAMPLES.fullmatch(name)
                    and (name[:2] == "__" or f".{name}" in names)
                )
            ]
            if not due:
                return usage
            waiting = [method for method in waiting if method not in due]
            for name, function in due:
                self.add_function(function)
                if name != "__init__":
                    usage.update(usage_of(function.__code__))

    def settle(self) -> None:
        """Code that was found late may call methods of a class that was seen early."""
        count = -1
        while count != len(self._functions):
            count = len(self._functions)
            for kind in list(self.classes):
                self.add_class(kind)

    def reads(self, variable: str) -> bool:
        """Where the user's code looks attributes up by name, all but outputs count as read."""
        by_name = not self.own.read.isdisjoint(["getattr", "vars", ".__dict__", "asdict"])
        return variable in self.usage.read or (by_name and variable not in self.usage.output)

    def runs(self, code: types.CodeType) -> bool:
        constructs = code.co_name in CONSTRUCTORS
        return code in self.codes or (not constructs and self.reads(f".{code.co_name}"))


def methods_of(kind: type) -> list[tuple[str, types.FunctionType]]:
    return [
        (name, function)
        for base in kind.__mro__
        if not is_ours(base.__module__)
        for name, member in vars(base).items()
        for function in _functions_in(member)
    ]


def _functions_in(member: Any) -> Iterator[types.FunctionType]:
    """Looks through methods, properties and decorators."""
    if isinstance(member, types.FunctionType):
        yield member
    if type(member).__module__ in ("builtins", "functools") and not isinstance(member, type):
        for name in ("__wrapped__", "__func__", "fget", "func"):
            if type(member) is not types.ModuleType and callable(inner := getattr(member, name, 0)):
                yield from _functions_in(inner)


def scope_of(function: types.FunctionType) -> dict[str, Any]:
    """Its closure, and for the user's code the globals and the members of modules that it names."""
    code, scope = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    if is_installed(function.__globals__.get("__name__")):
        return scope
    usage, names = usage_of(code), sorted({name for each in nested(code) for name in each.co_names})
    for name in (usage.loaded - scope.keys()).intersection(names, function.__globals__):
        scope[name] = function.__globals__[name]
    for name in sorted(usage.imports):
        scope.update(_imported(name, function.__globals__.get("__package__"), names))
    for name, value in list(scope.items()):
        if isinstance(value, types.ModuleType):
            scope.update(_members(name, value, names))
    return scope


def _imported(name: str, package: str | None, members: list[str]) -> dict[str, Any]:
    """The user's modules that a function imports, whether or not it has run yet."""
    found = {}
    with contextlib.suppress(ImportError, ValueError):
        name = importlib.util.resolve_name(name, package)
        top = name.partition(".")[0]
        spec = None if top in sys.modules else importlib.util.find_spec(top)
        where = spec and (spec.origin or next(iter(spec.submodule_search_locations or "-")))
        if is_installed(top) or (
            where and (where.startswith(library_folders()) or where[0] != "/")
        ):
            return {}
        found[f"import {name}"] = __import__(name, fromlist=members)
        found[f"import {top}"] = sys.modules[top]
    return found


def _members(
    path: str, module: types.ModuleType, attributes: list[str], depth: int = 4
) -> Iterator[tuple[str, Any]]:
    """What code that uses these attribute names can reach in one of the user's own modules."""
    if not depth or is_installed(module.__name__):
        return
    for name in attributes:
        if name in vars(module):
            member = vars(module)[name]
            yield f"{path}.{name}", member
            if isinstance(member, types.ModuleType):
                yield from _members(f"{path}.{name}", member, attributes, depth - 1)


def is_ours(module_name: str | None) -> bool:
    return module_name is not None and module_name.partition(".")[0] == "xla_data"


def is_installed(module_name: str | None) -> bool:
    if module_name is None or module_name in ("__main__", "__mp_main__"):
        return False
    if is_ours(module_name) or module_name in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return file is not None and file.startswith(library_folders())


@functools.cache
def library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(f"{folder}/" for folder in [*folders, *site.getsitepackages(), site.USER_SITE])
