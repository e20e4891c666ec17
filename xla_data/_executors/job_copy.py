"""Copies a job to workers that are not forked, keeping what a fork would have given them.

The user's code travels by value, since a worker that imported it anew would miss what was set in
it since. Arrays lie in one file that all workers map, so memory does not grow with their number.
"""

import ctypes
import io
import mmap
import os
import pickle
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from xla_data._executors.channel import ByValuePickler, read_file, write_file

_MAX_SHARED = 200  # A fork server takes some 250 descriptors with a request.
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}

_shared: list[int] = []
"""In a worker, the descriptors of the job's tensors in shared memory."""


@dataclass
class JobCopy:
    descriptors: list[Any]
    """Of the pickle's file, and then of the tensors in shared memory."""

    def __getstate__(self) -> dict[str, Any]:
        return {"descriptors": list(map(DupFd, self.descriptors))}

    def load(self) -> Any:
        """In the worker."""
        own, *_shared[:] = (descriptor.detach() for descriptor in self.descriptors)
        pickled, *buffers = read_file(own)
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        os.close(self.descriptors[0])


def copy_job(job: object) -> JobCopy | None:
    """None for a job that only a fork can copy, such as one whose dataset holds a connection."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.shared = []
    with ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in sys.modules.copy().items():
            if name not in registered and _is_users(name, module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickler.dump(job)
        except Exception:
            return None
    if len(pickler.shared) > _MAX_SHARED:
        return None
    parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    return JobCopy([write_file(parts), *pickler.shared])


def _is_users(name: str, module: object) -> bool:
    """Whether it is a top-level module or package beside the script."""
    if "." in name or name == "xla_data" or type(module) is not ModuleType:
        return False
    places = [vars(module).get("__file__") or "", *vars(module).get("__path__", ())]
    here = {os.path.abspath(sys.path[0]), os.getcwd()}
    return module.__name__ == name and any(os.path.dirname(place) in here for place in places)


class _Pickler(ByValuePickler):
    shared: list[int]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in _LOCKS:
            return _LOCKS[kind], ()
        if kind is threading.local:
            return kind, (), vars(value)
        if kind in (io.FileIO, io.BufferedReader, io.TextIOWrapper):
            return _reduce_file(value)
        if kind in (np.ndarray, np.memmap):
            return _reduce_array(value)
        if kind is torch.Tensor and value.is_cpu and not value.is_sparse and value.is_shared():
            storage = value.untyped_storage()
            self.shared.append(storage._get_shared_fd())
            view = value.dtype, value.storage_offset(), value.shape, value.stride()
            return _shared_tensor, (len(self.shared) - 1, storage.nbytes(), *view)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and _forwards_attributes(kind):
            # Asked for `__setstate__` while still empty, such an object recurses without end.
            make, arguments, state, *items = (*value.__reduce_ex__(5), None, None, None)[:5]
            return make, arguments, state, *items, _set_attributes if type(state) is dict else None
        return reduced


def _shared_tensor(number: int, nbytes: int, dtype: torch.dtype, *view: Any) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared_fd_cpu(_shared[number], nbytes)  # type: ignore[attr-defined]
    return torch.empty(0, dtype=dtype).set_(storage, *view)


def _reduce_file(file: Any) -> Any:
    if file is sys.stdout or file is sys.stderr:
        return NotImplemented
    plain = getattr(file, "buffer", file)
    named = type(getattr(plain, "raw", plain)) is io.FileIO and not isinstance(file.name, int)
    if file.writable() or not named or not os.path.samefile(file.name, file.fileno()):
        raise pickle.PicklingError("It cannot be opened again.")
    if plain is not file:
        return _reopen, (file.name, file.tell(), "r", -1, file.encoding, file.errors)
    return _reopen, (file.name, file.tell(), "rb")


def _reopen(name: str, position: int, *how: Any) -> Any:
    file = open(name, *how)  # noqa: SIM115
    file.seek(position)
    return file


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    owner = root.base.obj if isinstance(root.base, memoryview) else root.base
    if isinstance(root, np.memmap) and root.mode != "c" and os.path.exists(root.filename or ""):
        mode = "r" if root.mode == "r" else "r+"
        mapping = root.filename, np.uint8, mode, root.offset, root.nbytes
        start = array.ctypes.data - root.ctypes.data
        return _remap, (mapping, array.shape, array.dtype, start, array.strides)
    if isinstance(owner, mmap.mmap | ctypes.Array) and root.flags.writeable:
        raise pickle.PicklingError("A copy would not see what other processes write.")
    return NotImplemented


def _remap(mapping: tuple[Any, ...], shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(*mapping), start, strides)


def _forwards_attributes(kind: type) -> bool:
    plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    special = hasattr(kind, "__setstate__") or issubclass(kind, type | ModuleType)
    return plain and not special and hasattr(kind, "__getattr__")


def _set_attributes(value: object, state: dict[str, Any]) -> None:
    vars(value).update(state)
