"""Finds the classes that a cache names, without importing or calling anything that it names."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

_seen: dict[str, type] = {}
"""Classes that the source has produced here. Those made inside a function have no other home."""


def name_of(cls: type) -> str:
    # A spawned worker knows the user's script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    # Nor does a class that was made in a function keep its full name on the way to a Ray node.
    name = f"{module}:{cls.__qualname__.rpartition('<locals>.')[2]}"
    _seen[name] = cls
    return name


def _find(name: str) -> Any:
    if name in _seen:
        return _seen[name]
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        # Not getattr: a lazy module would import on it.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def named_tuple(name: str, fields: Sequence[str], values: Sequence[Any]) -> Any:
    cls = _find(name)
    if not (cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(fields)):
        cls = _tuple_stand_in(name, tuple(fields))
    return tuple.__new__(cls, values)


def data_class(name: str, fields: Sequence[str], values: Sequence[Any]) -> Any:
    cls = _find(name)
    if not (
        dataclasses.is_dataclass(cls) and {f.name for f in dataclasses.fields(cls)} <= {*fields}
    ):
        cls = _dataclass_stand_in(name, tuple(fields))
    # __init__ and __post_init__ ran when the source made the sample, and must not run twice.
    instance = object.__new__(cls)
    for field, value in zip(fields, values, strict=True):
        object.__setattr__(instance, field, value)
    return instance


def user_dict(name: str, attributes: dict[str, Any], data: dict[Any, Any]) -> Any:
    cls = _find(name)
    if not (cls and issubclass(cls, collections.UserDict)):
        return data
    instance = object.__new__(cls)
    vars(instance).update(attributes, data=data)
    return instance


def tensor_subclass(name: str, tensor: torch.Tensor) -> torch.Tensor:
    cls = _find(name)
    return tensor.as_subclass(cls) if cls and issubclass(cls, torch.Tensor) else tensor


def _short(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


@functools.cache
def _tuple_stand_in(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    cls = make(_short(name), fields, rename=True)
    cls.__reduce__ = lambda self: (named_tuple, (name, fields, tuple(self)))
    return cls


@functools.cache
def _dataclass_stand_in(name: str, fields: tuple[str, ...]) -> Any:
    def reduce(self: object) -> tuple[Any, ...]:
        return data_class, (name, fields, [getattr(self, field) for field in fields])

    return dataclasses.make_dataclass(_short(name), fields, namespace={"__reduce__": reduce})
