"""Warns when the training loop has long been waiting for a batch, and says where the batch is."""

import math
import threading
import warnings

from xla_data._errors import XlaDataWarning
from xla_data._loader.pipeline import Pipeline


class Watchdog:
    """A thread, since the waiting one may itself be stuck in the dataset. It warns once a stall."""

    def __init__(self, pipeline: Pipeline, seconds: float) -> None:
        self._pipeline = pipeline
        self._seconds = seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="xla_data-watchdog", daemon=True)
        if seconds < math.inf:
            self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        pause, reported = self._seconds, None
        while not self._stopped.wait(pause):
            pause = self._seconds - self._pipeline.waited()
            if pause > 0:
                continue
            pause = self._seconds
            if reported != (reported := self._pipeline.asked):
                warnings.warn(
                    f"No batch for {self._seconds:g} s: the loader has stalled "
                    f"{self._pipeline.describe_wait()}. Look for what blocks there, or pass "
                    "timeout to make this an error.",
                    XlaDataWarning,
                    stacklevel=1,
                )
