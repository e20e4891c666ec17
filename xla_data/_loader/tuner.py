"""Sets the threads, the read-ahead and the batches to a task from what the batches so far cost.

None of these changes a batch or the order of batches.
"""

import math
from time import monotonic

from xla_data._sources.protocol import Outcome

MAX_BYTES = 2**30
"""Of the batches that are loaded ahead on the host."""

_REVIEW_BATCHES = 8
_INTERVAL_SECONDS = 0.1
# Threads for this many times the work that was seen. All being busy therefore doubles them.
_HEADROOM = 2.0
_FIRST_THREADS = 8
_MOST_DEEPENING = 8
_CALM_INTERVALS = 50
# A thread waits up to 5 ms for the GIL after each native call, so one call reads several batches.
_GROUP_BATCHES, _GROUP_BYTES, _GROUP_SECONDS = 8, 16 << 20, 0.01


class Tuner:
    """It lasts from epoch to epoch. What the user has fixed, it leaves alone."""

    def __init__(
        self, workers: int, factor: int, *, tunes_workers: bool = False, tunes_factor: bool = False
    ) -> None:
        self.workers = min(workers, _FIRST_THREADS) if tunes_workers else workers
        self.group = 1
        """How many batches one call of the dataset should read."""
        self._most_workers = workers
        self._factor = factor
        self._tunes_workers = tunes_workers
        self._tunes_factor = tunes_factor
        self._deepening = 1
        self._largest = -1.0
        self._batches = 0
        self._calm = 0
        self._downloads = False
        self.window = min(self.workers, self.prefetch)
        """`prefetch`, within `MAX_BYTES`. Until a batch's size is known, no worker has a second."""
        self.restart()

    @property
    def prefetch(self) -> int:
        """The most batches to load ahead, whatever their size."""
        factor = max(self._factor, 2 * self.group) if self._tunes_factor else self._factor
        return self.workers * factor * self._deepening

    def restart(self) -> None:
        """Begins an interval."""
        self._since, self._busy, self._starved = monotonic(), 0.0, False

    def observe(self, outcome: Outcome, *, loop_waited: bool) -> bool:
        """Takes note of a batch. True if the settings were looked at, and so may differ."""
        self._busy += outcome.seconds
        self._starved |= loop_waited
        self._downloads |= "bytes_downloaded" in outcome.counts
        self._batches += 1
        if outcome.error is not None or (
            self._batches % _REVIEW_BATCHES and outcome.nbytes <= self._largest
        ):
            return False
        # One small batch among large ones must not open the window wide.
        self._largest = max(outcome.nbytes, 1.0, self._largest * 0.7)
        if outcome.cpu_seconds:
            fits = min(_GROUP_SECONDS / outcome.cpu_seconds, _GROUP_BYTES / self._largest)
            most = _GROUP_BATCHES if self._tunes_factor else min(_GROUP_BATCHES, self._factor // 2)
            self.group = max(1, min(most, int(fits)))
        elapsed = monotonic() - self._since
        # Slow batches finish together, so an interval must span several for each thread.
        if elapsed >= max(_INTERVAL_SECONDS, 3 * outcome.seconds * self.group):
            self._adjust(self._busy / elapsed)
            self.restart()
        self.window = min(self.prefetch, max(1, int(MAX_BYTES / self._largest)))
        return True

    def _adjust(self, busy_workers: float) -> None:
        # Blocks are fetched ahead whatever the window is, so a wider one would only hold memory.
        may_deepen = self._tunes_factor and not self._downloads
        if self._starved and may_deepen and busy_workers < 0.7 * self.workers:
            # Workers stood idle behind one slow batch, for lack of tasks.
            self._deepening = min(2 * self._deepening, _MOST_DEEPENING)
        self._calm = 0 if self._starved else self._calm + 1
        if self._calm >= _CALM_INTERVALS:
            self._deepening, self._calm = max(1, self._deepening // 2), 0
        if self._tunes_workers:
            wanted = max(1, math.ceil(_HEADROOM * busy_workers))
            fewest = self.workers if self._starved else self.workers // 2
            self.workers = min(self._most_workers, max(wanted, fewest))
