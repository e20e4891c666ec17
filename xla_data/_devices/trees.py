"""Takes a batch apart into its tensors, and puts it together again around other tensors.

torch's pytree will not do: it walks a list of bytes item by item in Python, and treats every
unregistered class as a leaf, where torch_xla's loader looks inside.
"""

import copy
import enum
import operator
import sys
import types
from collections import UserDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from xla_data._ops.collate import jax_to_tensor
from xla_data._running import is_jax_array

Path = tuple[Hashable, ...]
_Build = Callable[[Iterator[torch.Tensor]], Any]

_TEXT = frozenset({bytes, str})
_ATOMS = _TEXT | {int, float, bool, complex, type(None)}
_SIZES = torch.Tensor.numel, torch.Tensor.element_size
_OPAQUE = (
    type,
    enum.Enum,
    torch.nn.Module,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    np.generic,
)


class _Attribute(str):
    """A step of a path that is written `.name` rather than `['name']`."""


def field_name(path: Path) -> str:
    """The expression that reaches a field, such as `batch['image']`."""
    steps = (f".{step}" if isinstance(step, _Attribute) else f"[{step!r}]" for step in path)
    return "batch" + "".join(steps)


class Flat:
    """A batch's tensors with their paths. Numeric NumPy arrays count as tensors.

    The containers are read at once, so the source may refill them afterwards. `nbytes` covers
    the tensors and any text. `edit_column` may replace each list that holds only plain values.
    """

    def __init__(
        self,
        batch: Any,
        edit_column: Callable[[list[Any]], list[Any]] | None = None,
        *,
        fetch: bool = False,
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.paths: list[Path] = []
        self.jax_arrays: dict[Path, Any] = {}
        """These stay where they are, unless `fetch` makes tensors of them."""
        self.nbytes = 0
        self._edit_column = edit_column
        self._fetch = fetch
        self._inside: set[int] = set()
        self._build = self._visit(batch, ())

    def rebuild(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The batch, in containers of its own types, with `tensors` in place of its own."""
        return self._build(iter(tensors))

    def _visit(self, node: Any, path: Path) -> _Build:
        kind = type(node)
        if isinstance(node, torch.Tensor):
            self.tensors.append(node)
            self.paths.append(path)
            self.nbytes += node.numel() * node.element_size()
            return next
        if kind in _ATOMS:
            self.nbytes += len(node) if kind in _TEXT else 0
            return _constant(node)
        if isinstance(node, np.ndarray):
            return self._visit_array(node, path)
        if isinstance(node, dict | UserDict):
            return self._visit_mapping(node, path)
        if isinstance(node, PackedSequence):
            return self._visit_packed(node, path)
        if isinstance(node, list | tuple | set | frozenset | deque):
            return self._visit_items(node, path)
        if kind is types.MappingProxyType:
            build = self._visit_mapping(dict(node), path)
            return lambda tensors: types.MappingProxyType(build(tensors))
        if kind is bytearray:
            self.nbytes += len(node)
            return _constant(node.copy())
        if _is_data_wrapper(node):
            parts = self._visit_items(list(node.get_tensors()), path)
            return lambda tensors: node.from_tensors(parts(tensors))
        if is_jax_array(node):
            if self._fetch:
                return self._visit_array(np.asarray(node), path)
            self.jax_arrays[path] = node
            self.nbytes += node.nbytes
            return _constant(node)
        if isinstance(node, _OPAQUE) or id(node) in self._inside:
            return _constant(node)
        return self._visit_object(node, path)

    def _visit_array(self, array: np.ndarray, path: Path) -> _Build:
        if (tensor := jax_to_tensor(array)) is not array:
            return self._visit(tensor, path)
        if array.dtype.kind not in "biufc":
            self.nbytes += array.nbytes
            return _constant(array.copy())
        native = array.dtype.newbyteorder("=")
        return self._visit(torch.from_numpy(np.require(array, native, ["C", "W"])), path)

    def _visit_mapping(self, mapping: Any, path: Path) -> _Build:
        if type(mapping) is dict and set(map(type, mapping.values())) == {torch.Tensor}:
            return self._visit_columns(mapping, path)
        parts = [(key, self._visit(value, (*path, key))) for key, value in mapping.items()]
        if type(mapping) is dict:
            return lambda tensors: {key: part(tensors) for key, part in parts}
        shell = copy.copy(mapping)

        def build(tensors: Iterator[torch.Tensor]) -> Any:
            for key, part in parts:
                shell[key] = part(tensors)
            return shell

        return build

    def _visit_columns(self, columns: dict[Any, torch.Tensor], path: Path) -> _Build:
        """The usual batch, with no call of Python for each column."""
        names = list(columns)
        self.tensors += columns.values()
        self.paths += [(*path, name) for name in names]
        self.nbytes += sum(map(operator.mul, *(map(f, columns.values()) for f in _SIZES)))
        return lambda tensors: dict(zip(names, tensors, strict=False))

    def _visit_packed(self, packed: PackedSequence, path: Path) -> _Build:
        # torch insists that `batch_sizes` stay on the CPU.
        sizes = packed.batch_sizes.clone()
        data, order, inverse = (
            self._visit(getattr(packed, name), (*path, _Attribute(name)))
            for name in ("data", "sorted_indices", "unsorted_indices")
        )
        return lambda tensors: type(packed)(data(tensors), sizes, order(tensors), inverse(tensors))

    def _visit_items(self, items: Any, path: Path) -> _Build:
        kind = type(items)
        fields = getattr(items, "_fields", None)
        make = (lambda values: kind(*values)) if fields is not None else kind
        held = set(map(type, items))
        if held <= _ATOMS:
            if held <= _TEXT:
                self.nbytes += sum(map(len, items))
            if self._edit_column is not None and kind in (list, tuple):
                items = self._edit_column(list(items))
            return _constant(make(items))
        steps = range(len(items)) if fields is None else map(_Attribute, fields)
        parts = [self._visit(item, (*path, step)) for step, item in zip(steps, items, strict=True)]
        return lambda tensors: make([part(tensors) for part in parts])

    def _visit_object(self, node: Any, path: Path) -> _Build:
        before = len(self.tensors)
        self._inside.add(id(node))
        parts = [
            (name, self._visit(value, (*path, _Attribute(name))))
            for name, value in _attributes(node).items()
        ]
        self._inside.remove(id(node))
        if len(self.tensors) == before:
            return _constant(node)
        shell = copy.copy(node)

        def build(tensors: Iterator[torch.Tensor]) -> Any:
            for name, part in parts:
                # Frozen dataclasses refuse a plain assignment.
                object.__setattr__(shell, name, part(tensors))
            return shell

        return build


def flatten(batch: Any) -> Flat:
    return batch if isinstance(batch, Flat) else Flat(batch)


def _constant(value: Any) -> _Build:
    return lambda _: value


def _attributes(node: Any) -> dict[str, Any]:
    found = dict(getattr(node, "__dict__", {}))
    for cls in type(node).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(node, name):
                    found[name] = getattr(node, name)
    return found


def _is_data_wrapper(node: Any) -> bool:
    # Nobody can hold a DataWrapper before torch_xla is loaded, so this need not load it.
    module = sys.modules.get("torch_xla.utils.utils")
    return module is not None and isinstance(node, module.DataWrapper)
