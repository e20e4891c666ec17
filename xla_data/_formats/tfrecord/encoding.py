"""Turns a dict of Python, NumPy and torch values into an `Example` or a `SequenceExample`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._formats.tfrecord.protos import message_class

_TEXT = (bytes, bytearray, memoryview, str)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
# The tfrecord package's writer takes (value, "int") pairs.
_NAMED_KINDS = {"byte": "bytes_list", "float": "float_list", "int": "int64_list"}


def encode(sample: Mapping[str, Any]) -> bytes:
    """A mapping under "feature_lists", of name to steps, makes it a `SequenceExample`."""
    # The two messages share their first field, so one without lists is an Example byte for byte.
    message = message_class("SequenceExample")()
    message.context.SetInParent()
    for name, value in sample.items():
        if name == "feature_lists" and isinstance(value, Mapping):
            for list_name, steps in value.items():
                _fill_steps(message.feature_lists.feature_list[_key(list_name)], list_name, steps)
        else:
            _fill(message.context.feature[_key(name)], name, value)
    return message.SerializeToString(deterministic=True)


def _key(name: Any) -> str:
    if not isinstance(name, str):
        raise UsageError(f"Feature names must be strings, not {name!r:.80}.")
    return name


def _fill_steps(feature_list: Any, name: str, steps: Any) -> None:
    if _is_pair(steps):
        steps = [(step, steps[1]) for step in steps[0]]
    elif not isinstance(steps, list | tuple) and not getattr(steps, "ndim", 0):
        raise UsageError(
            f"Feature list {name!r} is {steps!r:.80}. Give a list with one value for each step."
        )
    for step in steps:
        _fill(feature_list.feature.add(), name, step)


def _fill(feature: Any, name: str, value: Any) -> None:
    if value is None:
        return
    wanted = None
    if _is_pair(value):
        value, wanted = value[0], _NAMED_KINDS[value[1]]
    kind, values = _flatten(name, value)
    if wanted is not None:
        if values and kind != wanted and (kind, wanted) != ("int64_list", "float_list"):
            raise UsageError(
                f"Feature {name!r} holds {value!r:.80}, which is no {wanted}. Correct its kind."
            )
        kind = wanted
    if kind is None:
        return
    if kind == "float_list" and any(_FLOAT32_MAX < abs(item) < np.inf for item in values):
        raise UsageError(
            f"Feature {name!r} holds a number too large for float32, the only float that an "
            "Example has. Scale it, or store the array's bytes."
        )
    field = getattr(feature, kind)
    field.SetInParent()
    try:
        field.value.extend(values)
    except ValueError:
        raise UsageError(
            f"Feature {name!r} holds an integer outside int64, the only integer that an Example "
            "has. Store its bytes instead."
        ) from None


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) == 2
        and isinstance(value[1], str)
        and value[1] in _NAMED_KINDS
    )


def _flatten(name: str, value: Any) -> tuple[str | None, list[Any]]:
    """The field that suits a value, and its items in row-major order. `[]` suits none."""
    kinds, values = set(), []
    for kind, items in _runs(name, value):
        kinds.add(kind)
        values += items
    if kinds == {"int64_list", "float_list"}:
        return "float_list", values
    if len(kinds) > 1:
        raise UsageError(f"Feature {name!r} mixes text and numbers. Split it into two features.")
    return (kinds.pop() if kinds else None), values


def _runs(name: str, value: Any) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        # NumPy has no bfloat16 or float8.
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, _TEXT):
        yield "bytes_list", [value.encode() if isinstance(value, str) else bytes(value)]
    elif isinstance(value, int):
        yield "int64_list", [int(value)]
    elif isinstance(value, float):
        yield "float_list", [float(value)]
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        flat = value.astype(np.uint8).ravel() if value.dtype.kind == "b" else value.ravel()
        yield ("float_list" if value.dtype.kind == "f" else "int64_list"), flat.tolist()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "SUOT":
        if value.dtype.kind != "O":
            yield "bytes_list", []  # an empty array still has a kind
        yield from _runs(name, value.ravel().tolist())
    elif isinstance(value, list | tuple | range):
        if value and set(map(type, value)) == {int}:
            yield "int64_list", list(value)
        else:
            for item in value:
                yield from _runs(name, item)
    else:
        advice = (
            "Give nested values flat names such as 'image/height'."
            if isinstance(value, Mapping)
            else "Give numbers, bytes, strings, or lists, arrays or tensors of them."
        )
        held = getattr(value, "dtype", type(value).__name__)
        raise UsageError(f"Feature {name!r} holds a {held}, which an Example cannot. {advice}")
