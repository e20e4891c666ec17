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
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from xla_data._executors.channel import ByValuePickler, is_plain, read_file, write_file

_MAX_SHARED = 200  # A fork server takes some 250 descriptors with a request.
_MAX_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}

_shared: list[int] = []
"""In a worker, the descriptors of the job's tensors in shared memory."""
_sent_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
"""In the parent, the classes that went by value, under their addresses."""
_received_classes: dict[type, int] = {}
"""In a worker, its copies of those, with the same addresses."""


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
        unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
        job = unpickler.load()
        _received_classes.update(unpickler.load())
        return job

    def close(self) -> None:
        os.close(self.descriptors[0])


class MessagePickler(ByValuePickler):
    """For tasks and outcomes. A class of the parent's returns to it by address.

    By value, it would replace the original's methods with copies that have globals of their own.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _received_classes:
            return _sent_class, (_received_classes[value],)
        return super().reducer_override(value)


def _sent_class(address: int) -> type:
    return _sent_classes[address]


def copy_job(job: object) -> JobCopy | None:
    """None for a job that only a fork can copy, such as one that holds a connection or is huge."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.shared, pickler.classes = [], {}
    with ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in sys.modules.copy().items():
            if name not in registered and _is_users(name, module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickler.dump(job)
            pickler.dump(pickler.classes.copy())
        except Exception:
            return None
    parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    if len(pickler.shared) > _MAX_SHARED or sum(part.nbytes for part in parts) > _MAX_BYTES:
        return None
    return JobCopy([write_file(parts), *pickler.shared])


def _is_users(name: str, module: object) -> bool:
    """Whether it is a top-level module or package beside the script."""
    if "." in name or name == "xla_data" or type(module) is not ModuleType:
        return False
    places = [vars(module).get("__file__") or "", *vars(module).get("__path__", ())]
    here = {os.path.abspath(sys.path[0]), os.getcwd()}
    return module.__name__ == name and any(os.path.dirname(place) in here for place in places)


class _Pickler(cloudpickle.Pickler):
    shared: list[int]
    classes: dict[type, int]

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
        if kind is torch.Tensor and is_plain(value):
            # By its storage, since a copy of overlapping windows can be far larger than that.
            view = value.dtype, value.storage_offset(), value.shape, value.stride()
            return _tensor, (value.untyped_storage(), *view)
        if kind is torch.UntypedStorage and value.device.type == "cpu" and value.nbytes():
            return self._reduce_storage(value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[value], _sent_classes[id(value)] = id(value), value
        if reduced is NotImplemented and _forwards_attributes(kind):
            # Asked for `__setstate__` while still empty, such an object recurses without end.
            make, arguments, state, *items = (*value.__reduce_ex__(5), None, None, None)[:5]
            return make, arguments, state, *items, _set_attributes if type(state) is dict else None
        return reduced

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if not storage.is_shared():
            memory: Any = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            return _storage, (pickle.PickleBuffer(memory),)
        if (descriptor := storage._get_shared_fd()) < 0:  # type: ignore[attr-defined]
            raise pickle.PicklingError("Its file is no longer open.")
        self.shared.append(descriptor)
        return _shared_storage, (len(self.shared) - 1, storage.nbytes())


def _storage(memory: Any) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _shared_storage(number: int, nbytes: int) -> Any:
    return torch.UntypedStorage._new_shared_fd_cpu(_shared[number], nbytes)  # type: ignore[attr-defined]


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *view: Any) -> torch.Tensor:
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
    """A file is mapped again, and a strided view goes as the array that it looks into."""
    root = array
    base: Any = array.base
    while hasattr(base, "base"):
        root, base = base if isinstance(base, np.ndarray) else root, base.base
    owner = base.obj if isinstance(base, memoryview) else base
    if isinstance(root, np.memmap) and root.mode != "c" and os.path.exists(root.filename or ""):
        if array is root:
            mode, order = "r" if root.mode == "r" else "r+", "F" if root.flags.fnc else "C"
            return np.memmap, (root.filename, root.dtype, mode, root.offset, root.shape, order)
    elif root.flags.writeable and (
        isinstance(owner, mmap.mmap | ctypes.Array)
        or (isinstance(owner, torch.Tensor) and owner.is_shared())
    ):
        raise pickle.PicklingError("A copy would not see what other processes write.")
    elif array.flags.forc or array.dtype.hasobject or not root.flags.forc:
        return NotImplemented
    start = array.ctypes.data - root.ctypes.data
    return np.ndarray, (array.shape, array.dtype, root, start, array.strides)


def _forwards_attributes(kind: type) -> bool:
    plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    special = hasattr(kind, "__setstate__") or issubclass(kind, type | ModuleType)
    return plain and not special and hasattr(kind, "__getattr__")


def _set_attributes(value: object, state: dict[str, Any]) -> None:
    vars(value).update(state)
