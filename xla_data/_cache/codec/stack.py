"""Turns payloads into the batch that collating their samples would give.

A cache collates as its source would in the same loader: by torch's rules for a foreign dataset,
and by ours for one of ours. Where all payloads share a layout, that takes one native gather.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import default_collate

from xla_data._cache.codec import classes
from xla_data._cache.codec.decode import as_string, as_tensor, as_user_dict, decode, keys_of
from xla_data._cache.codec.layout import (
    INDEX,
    SCALARS,
    Layout,
    Node,
    layout_of,
    numpy_dtype,
)
from xla_data._native import _core
from xla_data._ops.collate import collate
from xla_data._order.order import Indices
from xla_data._timing import stage

Rules = Literal["torch", "xla_data"]
Columns = list[np.ndarray[Any, Any]]

_STRINGS = ("bytes", "str")
_CONTAINERS = ("dict", "OrderedDict", "UserDict", "tuple", "namedtuple")


def shared_layout(payloads: list[bytes], rules: Rules) -> Layout | None:
    """The layout of all these payloads, if they have one that `stack` can handle."""
    if not payloads:
        return None
    layout = layout_of(payloads[0])
    same = all(payload.startswith(layout.head, INDEX.size) for payload in payloads)
    return layout if same and _stacks(layout.root, rules) else None


def gather(selection: _core.Selection, layout: Layout, indices: Indices) -> Columns | None:
    """The fields and the tail, or None if a record has another layout or is another sample."""
    found, heads, *columns = _core.gather(selection, (INDEX.size, len(layout.head), *layout.widths))
    if heads.tobytes() != layout.head * len(indices) or found.tobytes() != indices.tobytes():
        return None
    return columns


def stack(columns: Columns, layout: Layout, sizes: list[int], rules: Rules) -> list[Any]:
    """Batches of these sizes, from the columns of all their rows."""
    *fields, tail = columns
    strings = (
        _string_columns(fields, tail, layout)
        if any(kind in _STRINGS for kind in layout.kinds)
        else []
    )
    batches = []
    for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        own = (
            field[start * width : stop * width]
            for field, width in zip(fields, layout.widths, strict=True)
        )
        own_strings = (column[start:stop] for column in strings)
        batches.append(
            _Stacker(own, own_strings, stop - start, rules == "torch").column(layout.root)
        )
    return batches


def _string_columns(fields: Columns, tail: Any, layout: Layout) -> list[list[memoryview]]:
    """The rows of each. The tail holds them sample by sample."""
    leaves = zip(layout.kinds, fields, strict=True)
    sizes = [field.view("<i8") for kind, field in leaves if kind in _STRINGS]
    ends = np.stack(sizes, axis=1).cumsum().tolist()  # [rows * string columns]
    data = tail.data
    pieces = [data[start:end] for start, end in itertools.pairwise([0, *ends])]
    return [pieces[column :: len(sizes)] for column in range(len(sizes))]


def collate_each(payloads: list[bytes], rules: Rules) -> Any:
    samples = [decode(payload) for payload in payloads]
    if rules == "torch" and samples:
        with stage("collate"):
            try:
                return default_collate(samples)
            except (TypeError, RuntimeError, KeyError):
                pass  # Torch cannot batch these at all, so lists of rows contradict nothing.
    return collate(samples)


def _stacks(node: Node, rules: Rules) -> bool:
    kind, detail, *children = node
    if kind in ("array", "scalar"):
        dtype = numpy_dtype(detail[0])
        if kind == "scalar":
            return dtype.name in ("bool", "uint8", "int32", "int64", "float32", "float64")
        return dtype.kind in "biufc" and dtype.isnative and dtype.char not in "gG"
    if kind in _CONTAINERS or (kind, rules) == ("list", "torch"):
        return all(_stacks(child, rules) for child in children)
    return kind in ("tensor", "numbers", *SCALARS, *_STRINGS)


@dataclass
class _Stacker:
    _fields: Iterator[np.ndarray[Any, Any]]
    _strings: Iterator[list[memoryview]]
    _rows: int
    _torch: bool

    def column(self, node: Node, in_sequence: bool = False) -> Any:
        kind, detail, *children = node
        if kind == "tensor":
            return as_tensor(next(self._fields), detail[0], [self._rows, *detail[1:]])
        if kind in ("array", "scalar"):
            return as_tensor(
                next(self._fields), numpy_dtype(detail[0]).name, [self._rows, *detail[1:]]
            )
        if kind in SCALARS:
            return torch.from_numpy(next(self._fields).view(SCALARS[kind]))
        if kind == "numbers":
            table = next(self._fields).view(SCALARS[detail[0]]).reshape(self._rows, -1)
            return list(map(torch.from_numpy, table.T.copy())) if self._torch else table.tolist()
        if kind in _STRINGS:
            next(self._fields)
            strings = [as_string(kind, data) for data in next(self._strings)]
            # Torch transposes sequences with zip, and leaves its tuples of strings as they are.
            return tuple(strings) if self._torch and in_sequence else strings
        if kind == "UserDict":
            data = self.column(children[0])
            return as_user_dict(detail, data) if self._torch else data
        if kind in ("dict", "OrderedDict"):
            mapping = OrderedDict if self._torch and kind == "OrderedDict" else dict
            return mapping(zip(keys_of(detail), map(self.column, children), strict=True))
        fields = [self.column(child, in_sequence=True) for child in children]
        return (
            classes.named_tuple(detail[0], detail[1:], fields) if kind == "namedtuple" else fields
        )
