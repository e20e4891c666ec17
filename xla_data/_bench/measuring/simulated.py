"""A simulated device."""

import time
from collections.abc import Callable
from typing import Any

from xla_data._devices.activity.protocol import Interval, Observed

RUN_AHEAD = 4
"""Steps that may be queued. A late wake-up of the host then leaves no gap, as on a real device."""


class SimulatedActivity:
    """An `Activity` whose every step takes a fixed time, asynchronously and on no CPU."""

    method = "simulated"

    def __init__(self, step_ms: float) -> None:
        self.name = f"simulated, {step_ms:g} ms a step"
        self._seconds = step_ms / 1e3
        self._executions: list[Interval] = []

    def run(self, step: Callable[[Any], object], batch: Any) -> None:
        if len(self._executions) >= RUN_AHEAD:
            _sleep_until(self._executions[-RUN_AHEAD][1])
        start = max(time.monotonic(), self._free_at())
        self._executions.append((start, start + self._seconds))

    def _free_at(self) -> float:
        return self._executions[-1][1] if self._executions else 0.0

    def end_step(self) -> None: ...

    def wait(self) -> None:
        _sleep_until(self._free_at())

    def take(self) -> Observed:
        executions, self._executions = self._executions, []
        return Observed(executions)

    def close(self) -> None: ...


def _sleep_until(moment: float) -> None:
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)
