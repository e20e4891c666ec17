"""Writes the states of generators, samplers and datasets as JSON values, and reads them back.

What JSON lacks becomes `{"$": kind, "value": ...}`. Nothing is pickled, so a state runs no code.
"""

import base64
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from xla_data._errors import UsageError


def to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return to_json(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return _tagged("float", repr(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != "$" for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return _tagged("dict", [[to_json(key), to_json(item)] for key, item in value.items()])
    if isinstance(value, tuple | set):
        return _tagged("set" if isinstance(value, set) else "tuple", to_json(list(value)))
    if isinstance(value, bytes):
        return _tagged("bytes", base64.b64encode(zlib.compress(value)).decode())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU":
        return _tagged("array", to_json([value.dtype.str, list(value.shape), value.tobytes()]))
    if isinstance(value, torch.Tensor):
        return _tagged("tensor", to_json(value.detach().cpu().numpy()))
    raise UsageError(
        f"The state of the dataset or sampler holds a {type(value).__name__}, which cannot be "
        "saved as JSON. Let its state_dict() return numbers, strings, bytes, arrays and containers."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "$" not in value:
        return {key: from_json(item) for key, item in value.items()}
    return _READERS[value["$"]](from_json(value["value"]))


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {"$": kind, "value": value}


_READERS: dict[str, Any] = {
    "float": float,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "bytes": lambda text: zlib.decompress(base64.b64decode(text)),
    "array": lambda parts: np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy(),
    "tensor": torch.from_numpy,
}
