"""Starts worker processes from a clean server, for a parent that must not fork.

A fork keeps the locks of JAX's threads but not the threads, and JAX warns of that. Python's own
fork server would run the user's script again in every worker. This one does not, so the user's
code travels by value, with cloudpickle.
"""

import io
import os
import pickle
import sys
import threading
from contextlib import ExitStack
from multiprocessing import context, forkserver, popen_forkserver, reduction, spawn, util
from types import ModuleType
from typing import Any

import cloudpickle

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}

_server = forkserver.ForkServer()
_server.set_forkserver_preload(["xla_data"])  # Workers then start without importing torch.


def pickle_by_value(job: object) -> bytes | None:
    """None for a job that only a fork can copy, such as one whose dataset holds a connection.

    A worker that imported the user's modules anew would miss what was set in them since.
    """
    file = io.BytesIO()
    with ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in sys.modules.copy().items():
            if name not in registered and _is_users(name, module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(file).dump(job)
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
            return None
    return file.getvalue()


def _is_users(name: str, module: object) -> bool:
    """Whether it is a top-level module or package beside the script."""
    if "." in name or name == "xla_data" or type(module) is not ModuleType:
        return False
    places = [vars(module).get("__file__") or "", *vars(module).get("__path__", ())]
    here = {os.path.abspath(sys.path[0]), os.getcwd()}
    return module.__name__ == name and any(os.path.dirname(place) in here for place in places)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()  # As after a fork, each worker has its own.
        return super().reducer_override(value)


class _Popen(popen_forkserver.Popen):
    def _launch(self, process: Any) -> None:
        setup = spawn.get_preparation_data(process.name)
        setup = {key: value for key, value in setup.items() if not key.startswith("init_main")}
        message = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(setup, message)
            reduction.dump(process, message)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, pipe = _server.connect_to_new_process(self._fds)  # type: ignore[attr-defined]
        close = util.close_fds  # type: ignore[attr-defined]
        self.finalizer = util.Finalize(self, close, (pipe, self.sentinel))
        with open(pipe, "wb", closefd=False) as stream:
            stream.write(message.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)


class ServedProcess(context.ForkServerProcess):
    """It has the parent's present environment, as a fork would, but leaves the parent its TPU."""

    _Popen = _Popen

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._environment = {**os.environ, "JAX_PLATFORMS": "cpu"}

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        super().run()
