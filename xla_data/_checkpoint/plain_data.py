"""What training state commonly holds beyond torch's own list of types that are safe to load.

NumPy's constructors are not listed themselves, because with them a file could have its own bytes
taken for pointers to Python objects. Narrower functions answer to their names.
"""

import argparse
import datetime
import importlib
import pathlib
import pickle
import secrets
from typing import Any

import numpy as np
import torch

_CODES = "?bBhHiIlLqQefdFDSU"


def _dtype(code: str, *_: object) -> np.dtype[Any]:
    dtype = np.dtype(code, copy=True)
    if dtype.char not in _CODES:
        raise pickle.UnpicklingError(f"Unsupported GLOBAL numpy.{dtype.type.__name__}")
    return dtype


def _empty_array(*_: object) -> np.ndarray[Any, Any]:
    return np.empty(0)


def _array_type() -> None:
    """Only ever passed to `_empty_array`."""


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0] if data else dtype.type()


def array_of(
    storage: torch.TypedStorage, name: str, shape: tuple[int, ...]
) -> np.ndarray[Any, Any]:
    """What a JAX array loads as. Checkpoints name this function, so it cannot move."""
    dtype = np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name)
    raw = torch.empty(0, dtype=torch.uint8).set_(storage._untyped_storage)
    return np.frombuffer(raw.numpy(), dtype).reshape(shape)


PLAIN_DATA: list[Any] = [
    array_of,
    bytes,
    frozenset,
    range,
    slice,
    argparse.Namespace,
    # Python 3.13 alone has the class in another module, and a file may come from any version.
    *((pathlib.PosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
    datetime.date,
    datetime.datetime,
    datetime.timedelta,
    datetime.timezone,
    (_dtype, "numpy.dtype"),
    (_array_type, "numpy.ndarray"),
    # NumPy 2 renamed the module, and a file may come from either version.
    *((_empty_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    # torch restores the state of listed types only. No file can know these names, to call them.
    *((kind, secrets.token_hex()) for kind in {np.ndarray, *(type(np.dtype(c)) for c in _CODES)}),
]
