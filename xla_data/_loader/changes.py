"""Tells whether users' transforms and datasets have changed since workers took copies of them.

A cache's fingerprint will not do: it leaves out counters and memos on purpose, and reads data of
any size. This digest holds within one process only, and gives up rather than guess.
"""

import hashlib
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from xla_data._ops.contract import BaseDataset

# Looking at more than this takes longer than starting new workers does.
_MAX_BYTES, _MAX_OBJECTS = 16 << 20, 5000


def digest_of(objects: list[Any]) -> bytes | None:
    """Covers attributes, closures, the globals and files that they name, and the environment.

    None if the objects are large, or hold what cannot be looked into, such as shared memory.
    """
    sink = _Sink()
    try:
        _Walker(sink, pickle.HIGHEST_PROTOCOL).dump([objects, dict(os.environ)])
    except Exception:
        return None
    return sink.hasher.digest()


class _Sink:
    def __init__(self) -> None:
        self.hasher = hashlib.sha256()
        self._size = 0

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._size += view.nbytes
        if self._size > _MAX_BYTES:
            raise OverflowError
        self.hasher.update(view)


class _Walker(pickle.Pickler):
    """Its output is never loaded, so `tuple` stands for every constructor."""

    _objects = 0

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        self._objects += 1
        if self._objects > _MAX_OBJECTS:
            raise OverflowError
        if obj is tuple:
            return NotImplemented
        if isinstance(obj, np.ndarray | torch.Tensor) and obj.nbytes > _MAX_BYTES:
            if isinstance(obj, torch.Tensor) or obj.flags.writeable:
                raise OverflowError
            return tuple, (), [id(obj)]
        if isinstance(obj, torch.Tensor):
            if not obj.is_cpu or obj.is_shared():
                raise TypeError
            return tuple, (), [obj.detach().numpy()]
        if isinstance(obj, types.FunctionType):
            return (
                tuple,
                (),
                [id(obj), obj.__defaults__, obj.__kwdefaults__, _with_files(_scope(obj))],
            )
        if isinstance(obj, types.MethodType):
            return tuple, (), [obj.__func__, obj.__self__]
        if isinstance(obj, staticmethod | classmethod | property):
            return tuple, (), [obj.fget if isinstance(obj, property) else obj.__func__]
        if isinstance(obj, type) and not _is_library(obj.__module__):
            members = {name: member for name, member in vars(obj).items() if name not in _INTERNAL}
            return tuple, (), [obj.__bases__, _with_files(members)]
        if isinstance(obj, _BY_IDENTITY):
            return tuple, (), [id(obj)]
        if isinstance(obj, BaseDataset) and _is_library(kind.__module__):
            return tuple, (), [id(obj), obj._user_objects()]
        if not _is_library(kind.__module__) and hasattr(obj, "__dict__"):
            # Not its `__getstate__`, which a fork passes over.
            items = list(obj.items()) if isinstance(obj, dict) else None
            if not isinstance(obj, list | tuple | set | np.ndarray):
                return tuple, (), [kind, items, _with_files(vars(obj))]
        return NotImplemented


_INTERNAL = frozenset(["_abc_impl", "__dataclass_fields__", "__annotations__", "__slotnames__"])
_BY_IDENTITY = (type, types.ModuleType, types.GetSetDescriptorType, types.MemberDescriptorType)


def _scope(function: types.FunctionType) -> dict[str, Any]:
    """The variables that a function can read from outside itself."""
    scope = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    if _is_library(function.__globals__.get("__name__", "")):
        return scope
    names = sorted(set(_names(function.__code__)))
    scope |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    modules = [value for value in scope.values() if isinstance(value, types.ModuleType)]
    for module in modules:
        for name in filter(vars(module).__contains__, names):
            scope[f"{module.__name__}.{name}"] = member = vars(module)[name]
            if isinstance(member, types.ModuleType) and member not in modules:
                modules.append(member)
    return scope


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _with_files(variables: Mapping[str, Any]) -> list[Any]:
    """A worker may have read a file once, and kept what it found."""
    found: list[Any] = list(variables.items())
    for value in variables.values():
        if isinstance(value, str | os.PathLike):
            with suppress(OSError, ValueError):
                found.append(os.stat(value).st_mtime_ns)
    return found


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = "site-packages" in file or "dist-packages" in file
    return package != "__main__" and (
        installed or package == "xla_data" or package in sys.stdlib_module_names
    )
