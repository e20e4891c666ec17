"""Gives the loader's seed and epoch to a user's dataset that stands inside one of ours."""

import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from xla_data import _randomness
from xla_data._ops.rng import RngKey, rng_scope
from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed

Result = TypeVar("Result")

# Sets the numbers drawn inside a user's dataset apart from those of a `map` over it.
_INSIDE = -1


class EpochSetter:
    """Calls a dataset's own `set_epoch` wherever it is read, once for each change of epoch."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._changed = threading.Condition()
        self._readers = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochSetter, ()

    @contextmanager
    def reading(self, set_epoch: Callable[[int], object] | None, key: RngKey) -> Iterator[None]:
        """Threads that still read another epoch finish first."""
        if set_epoch is None or not key.assigned:
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: self._epoch == key.epoch or not self._readers)
            if self._epoch != key.epoch:
                set_epoch(key.epoch)
                self._epoch = key.epoch
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()


class Seeder:
    """Runs reads in an `rng_scope`, with the global generators seeded and afterwards put back.

    Seeding all three costs more than many samples do, so after the first batch it seeds only
    those that were used. When another turns out to be used, it reads that batch again.
    """

    def __init__(self) -> None:
        self._used: set[str] | None = None

    def run(
        self, read: Callable[[int], Result], numbers: Sequence[int], key: RngKey
    ) -> list[Result]:
        """`read` of each number, which together with the key decides what it draws."""
        if not key.assigned:
            return list(map(read, numbers))
        inner, owned = key.derive(_INSIDE), _owns_generators()

        def seeded(number: int, names: Collection[str]) -> Result:
            if names:
                _randomness.reseed(derive_seed(key.seed, key.epoch, number), names)
            with rng_scope(inner):
                return read(number)

        if not owned:
            return [seeded(number, ()) for number in numbers]
        if self._used is None:
            return self._first(seeded, numbers, key)
        while True:
            with _randomness.borrowed() as found:
                results = [seeded(number, self._used) for number in numbers]
            if found <= self._used:
                return results
            self._used |= found

    def _first(
        self, read: Callable[[int, Collection[str]], Result], numbers: Sequence[int], key: RngKey
    ) -> list[Result]:
        """Seeds all three, to learn which are used without reading anything twice."""
        results, used = [], set[str]()
        with _randomness.borrowed():
            for number in numbers:
                _randomness.reseed(derive_seed(key.seed, key.epoch, number))
                seeded = _randomness.save()
                results.append(read(number, ()))
                used.update(_randomness.used_since(seeded))
        self._used = used
        return results


def read_batch(read: Callable[[], Result], indices: Indices, key: RngKey) -> Result:
    """As `Seeder.run`, for a dataset that reads all of `indices` in one call."""
    if not key.assigned:
        return read()
    with rng_scope(key.derive(_INSIDE)):
        if not _owns_generators():
            return read()
        with _randomness.borrowed():
            _randomness.reseed(derive_seed(key.seed, key.epoch, zlib.crc32(indices.tobytes())))
            return read()


def _owns_generators() -> bool:
    """Worker processes read on their main thread. Any other runs beside the training loop."""
    return threading.current_thread() is threading.main_thread()
