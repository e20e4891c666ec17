"""Starts worker processes from a clean server, for a parent that must not fork.

A fork keeps the locks of JAX's threads but not the threads, and JAX warns of that. Python's own
fork server would run the user's script again in every worker. This one does not, so the user's
code travels in a `JobCopy`.
"""

import io
import os
import sys
from multiprocessing import context, forkserver, popen_forkserver, reduction, spawn, util
from typing import Any

_server = forkserver.ForkServer()
_server.set_forkserver_preload(["xla_data"])  # Workers then start without importing torch.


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
        # Without it, a worker would cut the 64-bit values of JAX's arrays.
        x64 = str(sys.modules["jax"].config.jax_enable_x64)
        self._environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": x64}

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        super().run()
