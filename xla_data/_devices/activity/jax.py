"""Times JAX's executions by when a step's arrays become ready, and hears of its compiles."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax

from xla_data._devices.activity.protocol import Interval, Observed

_compiles: list[Interval] = []


def _note(event: str, duration_secs: float, **_: Any) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        now = time.monotonic()
        _compiles.append((now - duration_secs, now))


jax.monitoring.register_event_duration_secs_listener(_note)


class JaxActivity:
    """A jitted call returns before it has run, so a thread waits for each step's arrays in turn."""

    method = "from each step's dispatch until its arrays are ready"

    def __init__(self) -> None:
        self.name = f"jax ({jax.default_backend().upper()} plugin, {jax.device_count()} devices)"
        self._compiles_seen = len(_compiles)
        self._launched: queue.Queue[tuple[float, list[Any]] | None] = queue.Queue()
        self._executions: list[Interval] = []
        self._thread = threading.Thread(target=self._watch, name="xla_data-watch", daemon=True)
        self._thread.start()

    def run(self, step: Callable[[Any], object], batch: Any) -> None:
        start, cpu_start = time.monotonic(), time.thread_time()
        result = step(batch)
        end, cpu = time.monotonic(), time.thread_time() - cpu_start
        # A step may keep its new state to itself, or wrap it as torchax does.
        arrays: list[Any] = [
            leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)
        ]
        pending = [a for a in arrays or jax.live_arrays() if not (a.is_deleted() or a.is_ready())]
        if pending:
            self._launched.put((end, pending))
        else:
            # The step waited for the device itself, when it was not computing on the host.
            compiled = _compiles[-1][1] if _compiles else start
            self._executions.append((min(end, max(start + cpu, compiled)), end))

    def _watch(self) -> None:
        since = None
        while (launch := self._launched.get()) is not None:
            since = since or launch[0]
            # Arrays that were donated to the next step cannot be waited for. That step was
            # dispatched before this one ended, so the two make one execution.
            if any([_wait_for(array) for array in launch[1]]):  # noqa: C419
                self._executions.append((since, time.monotonic()))
                since = None
            del launch
            self._launched.task_done()

    def end_step(self) -> None: ...

    def wait(self) -> None:
        self._launched.join()

    def take(self) -> Observed:
        executions, self._executions = self._executions, []
        compiles, self._compiles_seen = _compiles[self._compiles_seen :], len(_compiles)
        return Observed(executions, compiles)

    def close(self) -> None:
        self._launched.put(None)
        self._thread.join()


def compiled_so_far() -> tuple[int, float]:
    return len(_compiles), sum(end - start for start, end in _compiles)


def _wait_for(array: jax.Array) -> bool:
    # A failed execution is raised again where the training loop uses its result.
    with suppress(RuntimeError, ValueError):
        array.block_until_ready()
        return True
    return False
