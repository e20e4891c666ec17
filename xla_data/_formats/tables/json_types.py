"""JSON has no schema, so a column's type follows from the kinds of value that it holds anywhere."""

from typing import Any

import numpy as np
import pyarrow as pa

from xla_data._formats.tables.columns import Column, Spec, type_conflict

MAX_NESTING = 200

# Kinds are stored in indexes, and shown in errors.
_NULL, _TEXT, _OTHER, _EMPTY = "nulls", "text", "objects or other lists", "empty lists"
_BOOL, _INT, _FLOAT = "booleans", "integers", "floats"
_WIDE, _HUGE = "integers beyond 53 bits", "integers beyond 64 bits"
_LISTS = "lists of "
_NUMBERS = {_BOOL, _INT, _FLOAT, _WIDE, _HUGE}
_SIMPLE = {type(None): _NULL, str: _TEXT, bool: _BOOL, float: _FLOAT}


def kind_of(value: Any) -> str:
    """Raises RecursionError beyond `MAX_NESTING`."""
    kind = type(value)
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if kind is int:
        return _INT if abs(value) <= 2**53 else _WIDE if -(2**63) <= value < 2**63 else _HUGE
    if kind is list:
        types = set(map(type, value))
        if type(None) in types:
            value = [item for item in value if item is not None]
            types.remove(type(None))
        if not types:
            return _EMPTY
        if types == {int}:
            return _LISTS + kind_of(max(max(value), -min(value) - 1))
        if types == {bool} or types <= {int, float}:
            return _LISTS + (_BOOL if bool in types else _FLOAT)
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (each.values() if type(each) is dict else each for each in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return _OTHER
    raise RecursionError


def settled_column(name: str, spec: Spec, places: dict[str, str]) -> Column:
    """`places` says where each kind of value was first seen."""
    kinds = [kind for kind in places if kind != _NULL]
    numbers = [kind for kind in kinds if kind in _NUMBERS]
    if spec is None:
        for other in kinds if numbers else ():
            if other not in _NUMBERS or (other == _BOOL) != (numbers[0] == _BOOL):
                pair = sorted([numbers[0], other], key=kinds.index)
                raise type_conflict(name, *((places[kind], kind) for kind in pair))
    is_list = not numbers
    inner = {kind.removeprefix(_LISTS) for kind in kinds if not (is_list and kind == _EMPTY)}
    dtype = None
    if is_list or len(numbers) == len(kinds):
        # What no dtype holds exactly stays in Python's numbers.
        for exact, holds in (bool, {_BOOL}), (np.int64, {_INT, _WIDE}), (float, {_INT, _FLOAT}):
            if dtype is None and inner and inner <= holds:
                dtype = np.dtype(exact)
    return Column(name, spec, dtype, is_list and dtype is not None)


def arrow_type(column: Column, places: dict[str, str]) -> pa.DataType | None:
    """The type as which Arrow reads the column just as json does, if there is one."""
    if column.dtype is None:
        return pa.string() if places.keys() <= {_TEXT, _NULL} else None
    kind = pa.from_numpy_dtype(column.dtype)
    return pa.list_(kind) if column.is_list else kind
