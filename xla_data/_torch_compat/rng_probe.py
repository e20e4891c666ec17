"""Decides whether a foreign dataset without workers may be read ahead on a thread.

torch's loader reads it on the training loop's thread. Another thread would race with the loop for
the global generators, so the first batch is read there too, while those are watched.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from xla_data import _randomness
from xla_data._sources.protocol import Reader

T = TypeVar("T")


class RngProbe:
    def __init__(self, reader: Reader, on_xla: bool) -> None:
        self.done = False
        self._reader = reader
        self._on_xla = on_xla
        self._left_by_dataset: dict[str, Any] = {}

    def watch(self, next_batch: Callable[[], T], read_ahead: Callable[[], None]) -> T:
        """Gives `next_batch()`, and calls `read_ahead` as soon as that is known to be safe."""
        if self._left_by_dataset:
            self.done = True
            if not _randomness.used_since(self._left_by_dataset):
                read_ahead()
            return next_batch()
        before = _randomness.save()
        batch = next_batch()
        used, seeded = _randomness.used_since(before), self._reader.has_seeded
        if used and not seeded and self._on_xla:
            # torch_xla's loader would read on regardless, so keep up with it unless the first step
            # draws from the same generators. Elsewhere we stand in for torch's, which never races.
            self._left_by_dataset = {name: _randomness.GLOBAL_RNGS[name].save() for name in used}
        else:
            self.done = True
            if not (used or seeded):
                read_ahead()
        return batch
