"""Digests of functions and values that are equal in every process that builds them alike.

The user's own code counts by its bytecode, defaults, closure and the globals that it names, but not
by its file, line numbers or comments. Installed code is not followed any further. Pickles
will not do: they hold file names, and order sets by hashes that differ between processes.

Caches are stored under these digests, so our own code counts by nothing that a release may change:
classes and functions by their bare names, and objects by their `_fingerprint`.
"""

import copyreg
import dis
import functools
import hashlib
import io
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

from xla_data._fingerprint.counters import GLOBAL_LOADS, is_tally, steps_of, without_tallies

_ATOMS = (type(None), bool, int, float, complex, str, range, type(Ellipsis))
_PLAIN = frozenset(_ATOMS)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


def fingerprint(*values: Any) -> str:
    """32 hexadecimal digits."""
    return _Walk().digest(values).hex()


def _hash(tag: str, parts: Iterable[Any]) -> bytes:
    hasher = hashlib.sha256(tag.encode() + b"\0")
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest()[:16]


class _Walk:
    def __init__(self) -> None:
        # Each value is kept with its digest, so that no other can take over its id.
        self._seen: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return _hash("atom", [ascii(value).encode()])
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            self._seen[id(value)] = value, self._compound(value)
        return self._seen[id(value)][1]

    def _all(self, tag: str, values: Iterable[Any]) -> bytes:
        return _hash(tag, map(self.digest, values))

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (bytes, bytearray):
            return _hash("bytes", [value])
        if kind in (list, tuple):
            if _PLAIN.issuperset(map(type, value)):
                return _hash(kind.__name__, [ascii(value).encode()])
            return self._all(kind.__name__, value)
        if kind in (set, frozenset):
            return _hash("set", sorted(map(self.digest, value)))
        if kind in (dict, types.MappingProxyType):
            # Sorted, since a dict filled from a set has that set's order.
            return _hash("dict", sorted(self._all("item", item) for item in value.items()))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            plain = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = plain.reshape(-1).view(torch.uint8).numpy()
            return _hash(f"tensor {value.dtype} {tuple(value.shape)}", [data])
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, types.CodeType):
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_names, value.co_varnames
            handlers = getattr(value, "co_exceptiontable", b"")
            return self._all("code", [value.co_code, value.co_consts, shape, handlers])
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return self._all("method", [value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod):
            return self.digest(value.__func__)
        if isinstance(value, property):
            return self.digest(value.fget)
        if isinstance(value, functools.cached_property):
            return self.digest(value.func)
        if isinstance(value, types.ModuleType):
            return self._all("module", [value.__name__])
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value)

    def _array(self, array: np.ndarray) -> bytes:
        tag = f"array {array.dtype} {array.shape}"
        if array.dtype.hasobject:
            return self._all(tag, array.ravel().tolist())
        return _hash(tag, [np.ascontiguousarray(array).reshape(-1).view(np.uint8)])

    def _function(self, function: types.FunctionType) -> bytes:
        if _is_ours(function.__globals__.get("__name__")):
            return self._all("xla_data", [function.__name__])
        code = function.__code__
        scope = dict(_closure(function))
        if _is_installed(function.__globals__.get("__name__")):
            # A decorator from a library holds the user's function in its closure.
            return self._all("installed", [function.__module__, code, function.__defaults__, scope])
        steps = steps_of(code)
        for step in steps:
            if step.opname in GLOBAL_LOADS and step.argval in function.__globals__:
                scope[step.argval] = function.__globals__[step.argval]
        attributes = sorted({step.argval for step in steps if step.opcode in dis.hasname})
        for name, value in list(scope.items()):
            if is_tally(name, value, steps):
                del scope[name]
            elif isinstance(value, types.ModuleType):
                scope.update(_members(name, value, attributes))
        return self._all("function", [code, function.__defaults__, function.__kwdefaults__, scope])

    def _class(self, kind: type) -> bytes:
        if _is_ours(kind.__module__):
            return self._all("xla_data", [kind.__name__])
        if _is_installed(kind.__module__):
            return self._all("installed", [kind.__module__, kind.__qualname__])
        members = {
            name: member
            for name, member in vars(kind).items()
            if name != "_abc_impl" and (not name.startswith("__") or isinstance(member, _METHODS))
        }
        return self._all("class", [kind.__name__, kind.__bases__, without_tallies(members, kind)])

    def _instance(self, value: Any) -> bytes:
        kind = type(value)
        if kind.__module__.startswith(("xla_data.", "datasets.")):
            # Our datasets, and those of Hugging Face, know their content without reading it.
            known = getattr(value, "_fingerprint", None)
            if known is not None:
                return self._all("dataset", [known() if callable(known) else known])
        if _is_ours(kind.__module__) and not isinstance(value, tuple):
            # A feature spec shows as the code that makes it. Loaders, caches and the like, which a
            # method's `self` often holds, have no say in what a function returns.
            return self._all("xla_data", [repr(value) if is_dataclass(kind) else None])
        if isinstance(value, io.IOBase):
            return self._all("file", [kind])
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            # Locks, sockets and the like: handles to the outside, with no content of their own.
            return self._all("opaque", [kind])
        if isinstance(recipe, str):
            return self._all("global", [kind, recipe, getattr(value, "__wrapped__", None)])
        parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
        if len(parts) > 2 and type(parts[2]) is dict and not _is_installed(kind.__module__):
            parts[2] = without_tallies(parts[2], kind)
        return self._all("object", [kind, *parts])


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue


def _members(
    path: str, module: types.ModuleType, attributes: list[str], depth: int = 4
) -> Iterator[tuple[str, Any]]:
    """What code that uses these attribute names can reach in one of the user's own modules."""
    if not depth or _is_installed(module.__name__):
        return
    for name in attributes:
        if name in vars(module):
            member = vars(module)[name]
            yield f"{path}.{name}", member
            if isinstance(member, types.ModuleType):
                yield from _members(f"{path}.{name}", member, attributes, depth - 1)


def _is_ours(module_name: str | None) -> bool:
    return module_name is not None and module_name.partition(".")[0] == "xla_data"


def _is_installed(module_name: str | None) -> bool:
    if module_name is None or module_name in ("__main__", "__mp_main__"):
        return False
    if _is_ours(module_name) or module_name in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return file is not None and file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(f"{folder}/" for folder in [*folders, *site.getsitepackages(), site.USER_SITE])
