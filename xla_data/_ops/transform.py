"""Applies one function to the rows of a batch, for datasets and streams alike."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from xla_data._errors import UsageError
from xla_data._native import _core
from xla_data._ops.collate import collate
from xla_data._ops.error_context import add_note
from xla_data._ops.rng import RngKey
from xla_data._ops.uncollate import Path, RowCountError, holds_tuple, row_counts, uncollate
from xla_data._order.order import Indices
from xla_data._timing import stage


@dataclass(frozen=True)
class Rows:
    """The input of a transform: a batch's rows, read on demand in the form that it prefers."""

    keys: Indices
    rng_key: RngKey
    depth: int
    """Random transforms below this one, so that no two in a chain draw the same numbers."""
    samples: Callable[[], list[Any]]
    batch: Callable[[], Any]
    name: Callable[[int], str]
    """Names a row in an error."""

    def rng(self, row: int) -> np.random.Generator:
        return self._generator(int(self.keys[row]))

    def uniforms(self, count: int) -> NDArray[np.float64]:
        """`count` numbers in [0, 1) for each row, keyed like `rng` but far cheaper."""
        prefix = f"{self.rng_key.seed},{self.rng_key.epoch},{self.depth},"
        return _core.uniforms(prefix, self.keys, count).reshape(len(self.keys), count)

    def batch_rng(self) -> np.random.Generator:
        if len(self.keys) == 1:
            return self.rng(0)
        digest = hashlib.blake2b(self.keys.astype("<i8").tobytes(), digest_size=8).digest()
        return self._generator(int.from_bytes(digest, "little"))

    def _generator(self, key: int) -> np.random.Generator:
        spawn_key = (self.depth, self.rng_key.epoch % 2**32, key % 2**64)
        seeds = np.random.SeedSequence(self.rng_key.seed % 2**64, spawn_key=spawn_key)
        return np.random.Generator(np.random.PCG64(seeds))


class NativeTransform(ABC):
    """One of our own transforms: it does its work without the GIL, a whole batch at a time."""

    _needs_rng = False

    @abstractmethod
    def _fingerprint(self) -> Any:
        """Plain values that decide its results, and key the caches of them in every release."""

    @abstractmethod
    def _map_samples(self, rows: Rows) -> list[Any]: ...

    @abstractmethod
    def _map_batches(self, rows: Rows, batches: list[Any], sizes: list[int]) -> list[Any]:
        """What collating `_map_samples` would give, for the batches that `rows` consists of."""


class Transform:
    """A function together with the way `map` was told to call it."""

    def __init__(self, fn: Callable[..., Any], random: bool, batched: bool) -> None:
        if not callable(fn):
            raise UsageError(f"map() needs a function, not {fn!r:.80}.")
        self.fn, self.random, self.batched = fn, random, batched
        self.native = fn if isinstance(fn, NativeTransform) else None
        if self.native is not None and self.native._needs_rng and not random:
            raise UsageError(f"{self.label} draws random numbers. Pass random=True to map().")

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle refuses lambdas and closures, which is what most transforms are.
        return _unpickled, (cloudpickle.dumps(self.fn), self.random, self.batched)

    @property
    def label(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)

    def samples(self, rows: Rows) -> list[Any]:
        if not len(rows.keys):
            return []
        if self.native is not None:
            return self.native._map_samples(rows)
        if self.batched:
            return self._split(rows)
        samples, results = rows.samples(), []
        with stage("transform"):
            for row, sample in enumerate(samples):
                try:
                    result = self.fn(sample, rows.rng(row)) if self.random else self.fn(sample)
                except Exception as error:
                    add_note(error, f"Raised by map({self.label}) on {rows.name(row)}.")
                    raise
                results.append(self._checked(result, rows, row))
        return results

    def batch(self, rows: Rows) -> Any:
        if self.native is not None:
            return self.native._map_batches(rows, [rows.batch()], [len(rows.keys)])[0]
        if not self.batched:
            return collate(self.samples(rows))
        batch = rows.batch()
        with stage("transform"):
            try:
                result = self.fn(batch, rows.batch_rng()) if self.random else self.fn(batch)
            except Exception as error:
                which = f"the batch of {len(rows.keys)} that starts with {rows.name(0)}"
                add_note(error, f"Raised by map({self.label}) on {which}.")
                raise
        # One column of the right length is enough, since others may describe the whole batch.
        count = len(rows.keys)
        if count not in row_counts(result, count) and (found := list(row_counts(result, count))):
            raise self._miscounted(found[0], rows)
        return self._checked(result, rows, 0)

    def _checked(self, result: Any, rows: Rows, row: int) -> Any:
        if result is None:
            raise UsageError(
                f"map({self.label}) returned None for {rows.name(row)}. Return the new sample: "
                "map cannot drop one, because every rank must take the same number of steps."
            )
        return result

    def _split(self, rows: Rows) -> list[Any]:
        first_input = functools.cache(lambda: rows.samples()[0])

        def is_tuple(path: Path) -> bool:
            # Below the top, a function that makes fields writes a tuple: a list was passed through.
            return not path or (len(rows.keys) > 1 and holds_tuple(first_input(), path))

        try:
            return uncollate(self.batch(rows), len(rows.keys), is_tuple)
        except RowCountError as found:
            raise self._miscounted(found.args[0], rows) from None

    def _miscounted(self, found: int, rows: Rows) -> UsageError:
        return UsageError(
            f"map({self.label}, batched=True) returned {found} rows for a batch of "
            f"{len(rows.keys)}. It must return one row for each sample."
        )


def _unpickled(fn: bytes, random: bool, batched: bool) -> Transform:
    return Transform(cloudpickle.loads(fn), random, batched)
