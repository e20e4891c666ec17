"""Digests of functions and values that are equal in every process that builds them alike.

The user's own code counts by its bytecode, defaults, closure and the globals that it names, but not
by its file, line numbers or comments. Installed code is not followed any further. Pickles
will not do: they hold file names, and order sets by hashes that differ between processes.

Caches are stored under these digests, so our own code counts by nothing that a release may change:
classes and functions by their bare names, and objects by their `_fingerprint`.
"""

import argparse
import contextlib
import copyreg
import functools
import hashlib
import os
import pathlib
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from xla_data._fingerprint import libraries, memos
from xla_data._fingerprint.bytecode import Usage, usage_of
from xla_data._fingerprint.findings import Conditional, Deferred, Opaque, Opened, flatten
from xla_data._fingerprint.reach import ENTRY_POINTS, Reach, is_installed, is_ours, scope_of

_ATOMS = (type(None), bool, int, float, complex, str, range, type(Ellipsis))
_PLAIN = frozenset(_ATOMS)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_PATHS = (str, pathlib.PurePath)
_OUTPUT_NAME = re.compile(
    r"(^|_)(log|logging|ckpt|checkpoint|output|out|save|run|exp|experiment|work|cache|result"
    r"|resume|tensorboard|wandb)s?(_?(dir|path|file|folder|root|name|id)|$)",
    re.IGNORECASE,
)
_PER_PROCESS_NAME = re.compile(
    r"_*(host(name)?|(local_)?rank|gpu|created(_at)?|start_time|timestamp)"
)
_OUR_ATTRIBUTES = ("_Dataset__epoch", "_Dataset__setter", "_is_random")
_FOLDER_NAME = re.compile(r"dir|root|path|folder|base", re.IGNORECASE)


def fingerprint(*values: Any) -> str:
    """32 hexadecimal digits. It looks at no files; `keys.code_fingerprint` does."""
    walk = Walk()
    digest = walk.fingerprint(values)
    deferred = [each.value for each in walk.findings() if isinstance(each, Deferred)]
    return fingerprint(digest, set(deferred)) if deferred else digest


def _hash(tag: str, parts: Iterable[Any]) -> bytes:
    hasher = hashlib.sha256(tag.encode() + b"\0")
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest()[:16]


class Walk:
    """Digests values, and on the way gathers the strings, generators and handles in them."""

    def __init__(self) -> None:
        self.reach = Reach()
        self.outputs: set[str] = set()
        """Paths that the code writes to."""
        self.variables: set[str] = set()
        """Strings that are the whole value of a variable, as opposed to words among the data."""
        self.calls = False
        """Whether it met anything that could open a file."""
        self.random = False
        """Whether it met a dataset of ours that draws random numbers."""
        # Each value is kept with its digest, so that no other can take over its id.
        self._seen: dict[int, tuple[Any, bytes, list[Any]]] = {}
        self._found: list[Any] = []
        self._usages: dict[type, Usage] = {}
        self._memos: dict[tuple[type, str], bool] = {}
        self._in_class = self._in_rows = False

    def fingerprint(self, values: tuple[Any, ...]) -> str:
        """Strings among `values` themselves are labels, never paths."""
        outer, self._seen = self._seen, {}
        before = self._in_class, self._in_rows
        self._in_class = self._in_rows = False
        try:
            if _PLAIN.issuperset(map(type, values)):
                return _hash("tuple", [ascii(values).encode()]).hex()
            parts = [_atom(each) if type(each) is str else self._digest(each) for each in values]
            return _hash("tuple", parts).hex()
        finally:
            self._seen = outer
            self._in_class, self._in_rows = before

    def findings(self) -> Iterator[Any]:
        """The strings, generators, library classes, `Opaque` and `Deferred` that reading uses."""
        self.reach.settle()
        return flatten(self._found)

    def _digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            if type(value) is str:
                self._found.append(value)
            return _atom(value)
        if callable(value) and not isinstance(value, type):
            self.calls = True
            if isinstance(value, types.FunctionType) and not self._in_class:
                self.reach.add_function(value)
        if id(value) not in self._seen:
            outer, self._found = self._found, []
            self._seen[id(value)] = value, b"cycle", self._found
            self._seen[id(value)] = value, self._compound(value), self._found
            self._found = outer
        _, digest, found = self._seen[id(value)]
        self._found.append(found)
        return digest

    @contextlib.contextmanager
    def _only_if(self, holds: Callable[[], bool]) -> Iterator[None]:
        outer, self._found = self._found, []
        yield
        outer.append(Conditional(holds, self._found))
        self._found = outer

    def _all(self, tag: str, values: Iterable[Any]) -> bytes:
        return _hash(tag, map(self._digest, values))

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (bytes, bytearray):
            return _hash("bytes", [value])
        if kind in (list, tuple):
            return self._sequence(value)
        if kind in (set, frozenset):
            return _hash("set", sorted(map(self._digest, value)))
        if kind in (dict, types.MappingProxyType):
            with self._among_rows(_are_rows(value.values())):
                return self._mapping(value.items(), self._key_condition)
        if kind is _Attributes:
            self._note_variables(value.items)
            return self._mapping(value.items.items(), value.condition)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            return self._tensor(value)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, types.CodeType):
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_names, value.co_varnames
            handlers = getattr(value, "co_exceptiontable", b"")
            with self._only_if(_never):  # `Usage` tells which of its constants are read.
                return self._all("code", [value.co_code, value.co_consts, shape, handlers])
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return self._all("method", [value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod):
            return self._digest(value.__func__)
        if isinstance(value, property):
            return self._digest(value.fget)
        if isinstance(value, functools.cached_property):
            return self._digest(value.func)
        if isinstance(value, types.ModuleType):
            return _labels("module", value.__name__)
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value)

    def _sequence(self, items: list[Any] | tuple[Any, ...]) -> bytes:
        kinds = set(map(type, items))
        if kinds <= _PLAIN:
            self._found += [items] if str in kinds else []
            return _hash(type(items).__name__, [ascii(items).encode()])
        if kinds == {tuple} and _PLAIN.issuperset(map(type, chain.from_iterable(items))):
            # The same digest, sooner: a dataset may list millions of (path, label).
            self._found.append(list(chain.from_iterable(items)))
            rows = (_hash("tuple", [ascii(row).encode()]) for row in items)
            return _hash(type(items).__name__, rows)
        with self._among_rows(type(items) is list or _are_rows(items)):
            return self._all(type(items).__name__, items)

    @contextlib.contextmanager
    def _among_rows(self, rows: bool) -> Iterator[None]:
        """A row's field is data, even under a name such as "output" or "timestamp"."""
        before, self._in_rows = self._in_rows, self._in_rows or rows
        yield
        self._in_rows = before

    def _mapping(
        self,
        items: Iterable[tuple[Any, Any]],
        condition: Callable[[Any], Callable[[], bool] | None],
    ) -> bytes:
        digests = []
        for item in items:
            if (holds := condition(item[0])) is None:
                digests.append(self._all("item", item))
            else:
                with self._only_if(holds):
                    digests.append(_hash("item", [_atom(item[0]), self._digest(item[1])]))
        # Sorted, since a dict filled from a set has that set's order.
        return _hash("dict", sorted(digests))

    def _note_variables(self, items: dict[str, Any]) -> None:
        for name, value in items.items():
            # "." is more often a separator than the working directory.
            if type(value) is str and (value.strip("./") or _FOLDER_NAME.search(name)):
                self.variables.add(value)

    def _key_condition(self, key: Any) -> Callable[[], bool] | None:
        if type(key) is str and not self._in_rows and _OUTPUT_NAME.search(key):
            return lambda: self.reach.reads(f"'{key}") or self.reach.reads(f".{key}")
        return None

    def _tensor(self, tensor: torch.Tensor) -> bytes:
        if tensor.is_nested or tensor.is_quantized:
            parts = tensor.unbind() if tensor.is_nested else [tensor.dequantize()]
            return self._all(f"tensors {tensor.dtype}", parts)
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        data = plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy()
        return _hash(f"tensor {tensor.dtype} {tuple(tensor.shape)}", [data])

    def _array(self, array: np.ndarray[Any, Any]) -> bytes:
        tag = f"array {array.dtype} {array.shape}"
        if array.dtype.hasobject or array.dtype.kind == "T":
            return self._all(tag, array.ravel().tolist())
        if contents := libraries.mapped_file(array):
            return self._contents(contents)
        if array.dtype.kind in "US":
            self._found.append(list(map(os.fsdecode, array.ravel().tolist())))
        digest = _hash(tag, [np.ascontiguousarray(array).reshape(-1).view(np.uint8)])
        masked = isinstance(array, np.ma.MaskedArray)
        return _hash("masked", [digest, np.ma.getmaskarray(array).tobytes()]) if masked else digest

    def _function(self, function: types.FunctionType) -> bytes:
        module, code = function.__globals__.get("__name__"), function.__code__
        if is_ours(module):
            return _labels("xla_data", function.__name__)
        scope = scope_of(function)
        if is_installed(module):
            # A decorator from a library holds the user's function in its closure.
            parts = [code, function.__defaults__, scope]
            return _hash("installed", [_atom(function.__module__), *map(self._digest, parts)])
        usage = usage_of(code)
        for name, value in list(scope.items()):
            if usage.only_adds_to(name, value) or memos.is_variable_memo(
                self.reach, function, name
            ):
                del scope[name]
            elif isinstance(value, _PATHS) and usage.only_writes_to(name):
                self.outputs.add(os.fspath(scope.pop(name)))
        for name, value in vars(function).items():
            if f".{name}" in usage.read:
                scope[f".{name}"] = value
        variables = _Attributes(scope, lambda name: _never if name == "__file__" else _always)
        with self._only_if(lambda: self.reach.runs(code)):
            defaults = function.__defaults__, function.__kwdefaults__
            return self._all("function", [code, *defaults, variables])

    def _class(self, kind: type) -> bytes:
        if is_ours(kind.__module__):
            return _labels("xla_data", kind.__name__)
        if is_installed(kind.__module__):
            self._found.append(kind)
            return _labels("installed", kind.__module__, kind.__qualname__)
        usage = self._usage_in(kind)
        members = {
            name: member
            for name, member in vars(kind).items()
            if name != "_abc_impl"
            and (not name.startswith("__") or _is_method(member))
            and not usage.only_adds_to(f".{name}", member)
            and (_is_method(member) or not memos.is_class_memo(self.reach, kind, name))
        }
        before, self._in_class = self._in_class, True
        parts = [self._digest(kind.__bases__), self._digest(self._attributes(kind, members))]
        self._in_class = before
        return _hash("class", [_atom(kind.__name__), *parts])

    def _usage_in(self, kind: type) -> Usage:
        if kind not in self._usages:
            self._usages[kind] = self.reach.add_class(kind)
        return self._usages[kind]

    def _attributes(self, kind: type, items: dict[str, Any]) -> "_Attributes":
        """A dataset's own code shows which attributes it reads. A row's may be read anywhere."""
        runs = any(hasattr(kind, name) for name in ENTRY_POINTS)
        settings = not self._in_rows or issubclass(kind, argparse.Namespace)

        def condition(name: str) -> Callable[[], bool]:
            if _is_method(items[name]) or not (runs or (settings and _OUTPUT_NAME.search(name))):
                return _always
            # A module keeps its parts in private dicts, and hands them out by their own names.
            return lambda: self.reach.reads(f".{name}") or hasattr(kind, "__getattr__")

        for name, value in items.items():
            if self._stand_in_for_process_state(items, name) or not isinstance(value, _PATHS):
                continue
            written = self.reach.usage.only_writes_to(f".{name}")
            if written or (settings and _OUTPUT_NAME.search(name) and not _is_library_object(kind)):
                # A run's folder often has the time in its name.
                items[name], text = "output", os.fspath(value)
                self.outputs.add(text)
                reads = functools.partial(self.reach.reads, f".{name}")
                self._found.append(Conditional(reads, [text, Deferred(f"{name}={text}")]))
        return _Attributes(items, condition)

    def _stand_in_for_process_state(self, items: dict[str, Any], name: str) -> bool:
        """Replaces a value that differs in each process, although the samples do not."""
        value = items[name]
        if path := libraries.descriptor_path(name, value):
            self._found.append(Opened(path))
        elif _PER_PROCESS_NAME.fullmatch(name) and type(value) in _PLAIN and not self._in_rows:

            def is_used() -> bool:
                return self.reach.reads(f".{name}") or f".{name}" in self.reach.usage.tested

            self._found.append(Conditional(is_used, [value, Deferred(f"{name}={value!r}")]))
        elif not (name.endswith("pid") and type(value) is int and value == os.getpid()):
            return False
        items[name] = None
        return True

    def _instance(self, value: Any) -> bytes:
        kind = type(value)
        if _knows_its_fingerprint(value):
            known = value._fingerprint
            return self._dataset(value, known() if callable(known) else known)
        if is_ours(kind.__module__) and not isinstance(value, tuple):
            # A feature spec shows as the code that makes it. Loaders, caches and the like, which a
            # method's `self` often holds, have no say in what a function returns.
            return _labels("xla_data", repr(value) if is_dataclass(kind) else None)
        if isinstance(value, libraries.GENERATORS):
            self._found.append(value)
        if contents := libraries.contents_of(value):
            return self._contents(contents)
        if isinstance(value, os.PathLike):
            self._found.append(str(value))
            self.variables.add(str(value))
            with self._only_if(_never):  # Its pickle holds the path's parts.
                return self._reduced(value)
        if kind.__module__.startswith("pyarrow"):
            self._add_paths(libraries.arrow_paths(value))
        return self._reduced(value)

    def _dataset(self, dataset: Any, known: Any) -> bytes:
        self.random |= getattr(dataset, "_is_random", False)
        self._add_paths(libraries.arrow_paths(dataset))
        transform = getattr(dataset, "_format_kwargs", {}).get("transform")
        with self._only_if(_never):
            parts = [self._digest(known)]
        return _hash("dataset", parts + ([self._digest(transform)] if transform else []))

    def _contents(self, contents: libraries.Contents) -> bytes:
        self._add_paths(contents)
        if contents.settings is not None:
            setters = [".enable_truncation", ".enable_padding", ".no_truncation", ".no_padding"]
            settings = [Deferred(repr(contents.settings))]
            self._found.append(
                Conditional(lambda: self.reach.own.read.isdisjoint(setters), settings)
            )
        with self._only_if(_never if contents.tag in ("tokenizer", "buffer") else _always):
            return self._all(contents.tag, contents.values)

    def _add_paths(self, contents: libraries.Contents) -> None:
        self._found += [Opened(os.fsdecode(path)) for path in contents.paths if path]
        for name, paths in contents.columns.items():
            self._found.append(Conditional(functools.partial(self.reach.reads, f"'{name}"), paths))

    def _reduced(self, value: Any) -> bytes:
        kind = type(value)
        own = not is_installed(kind.__module__)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            if not (own and getattr(value, "__dict__", None)):
                self._found.append(Opaque(kind))
                return self._all("opaque", [kind])
            recipe = (None, None, None)
        if isinstance(recipe, str):
            wrapped = self._digest(getattr(value, "__wrapped__", None))
            return _hash("global", [self._digest(kind), _atom(recipe), wrapped])
        parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
        if own and getattr(value, "__dict__", None) and not hasattr(kind, "__slots__"):
            parts[2:3] = [vars(value)]  # `__getstate__` may leave out what is large.
        state = parts[2] if len(parts) > 2 else None
        self._usage_in(kind)
        if type(state) is dict:
            parts[2] = self._state(kind, state)
        elif type(state) is tuple and own and len(state) == 2 and type(state[1]) is dict:
            parts[2] = (state[0] and self._state(kind, state[0]), self._state(kind, state[1]))
        with self._only_if(_never):
            maker = [self._digest(parts[0])]
        return _hash("object", [self._digest(kind), *maker, *map(self._digest, parts[1:])])

    def _state(self, kind: type, state: dict[Any, Any]) -> Any:
        """Without the counters, memos and handles that reading samples leaves in it."""
        if not all(type(name) is str for name in state):
            return state
        usage, kept = self._usage_in(kind), {}
        for name, value in state.items():
            if (kind, name) not in self._memos:
                self._memos[kind, name] = memos.is_instance_memo(self.reach, kind, name)
            counts = usage.only_adds_to(f".{name}", value) and f".{name}" not in self.reach.own.read
            if not (counts or self._memos[kind, name] or name in _OUR_ATTRIBUTES):
                kept[name] = value
            elif isinstance(value, libraries.GENERATORS):
                self._found.append(value)
        return self._attributes(kind, kept) if kept else None


@dataclass(frozen=True)
class _Attributes:
    """Digested as a dict. `condition` tells, for a name, when the findings in its value matter."""

    items: dict[str, Any]
    condition: Callable[[str], Callable[[], bool]]


def _are_rows(items: Collection[Any]) -> bool:
    kinds = set(map(type, items))
    return len(items) > 1 and len(kinds) == 1 and not kinds & {*_PLAIN, dict, _Attributes}


def _is_library_object(kind: type) -> bool:
    holds_settings = issubclass(kind, argparse.Namespace | types.SimpleNamespace)
    return is_installed(kind.__module__) and not (holds_settings or is_dataclass(kind))


def _knows_its_fingerprint(value: Any) -> bool:
    """Our datasets and those of Hugging Face do. A user's class with its own `read` does not."""
    kind = type(value)
    if kind.__module__.startswith(("xla_data.", "datasets.")):
        return getattr(value, "_fingerprint", None) is not None
    return hasattr(kind, "_has_own_read") and not value._has_own_read()


def _is_method(member: Any) -> bool:
    return isinstance(member, (*_METHODS, functools._lru_cache_wrapper))


def _atom(value: Any) -> bytes:
    return _hash("atom", [ascii(value).encode()])


def _labels(tag: str, *names: str | None) -> bytes:
    return _hash(tag, map(_atom, names))


def _always() -> bool:
    return True


def _never() -> bool:
    return False
