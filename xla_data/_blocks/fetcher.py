"""Brings pieces of a dataset into the cache, each once, for its readers and its lookahead."""

import enum
import mmap
import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from xla_data._blocks.table import Piece, Table
from xla_data._errors import XlaDataWarning
from xla_data._order.order import Indices
from xla_data._parallel import Task, submit
from xla_data._storage.cache_space import CacheFullError
from xla_data._storage.file_cache import FileCache
from xla_data._storage.sizes import format_size
from xla_data._timing import Trace, count

MEMORY_BYTES = 1 << 30
"""What a process keeps of the inflated files that the cache has no room for."""
ENTRY_BYTES = 512
"""What the cache spends on a piece beyond its size, roughly."""
_MOST_BUDGET_BYTES = 16 << 20
"""Larger pieces are streamed to the cache, so they hold no more memory than this."""
_MOST_WASTE = 4


class Unit(enum.IntEnum):
    """What is downloaded for a row that is not on this host."""

    UNPLANNED = 0
    """No lookahead is running, so each batch decides for itself."""
    BLOCK = 1
    CHUNK = 2
    SPAN = 3


class Copy(NamedTuple):
    """The rows of `piece`, in the cache."""

    piece: Piece
    path: str
    size: int
    pin: object = None
    """No process evicts the copy while this lives."""


class Plan:
    """What the lookahead tells the readers. Forked workers see it change; others get a copy."""

    unit = property(lambda self: Unit(self._values[0]), lambda self, unit: self._set(0, unit))
    first_row = property(lambda self: self._values[1] - 1, lambda self, row: self._set(1, row + 1))
    """The first row of the pass's first batch, or -1."""
    no_room = property(lambda self: bool(self._values[2]), lambda self, flag: self._set(2, flag))

    def __init__(self, values: tuple[int, ...] = (0, 0, 0)) -> None:
        self._values = memoryview(mmap.mmap(-1, 24)).cast("q")
        for place, value in enumerate(values):
            self._set(place, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (tuple(self._values),)

    def _set(self, place: int, value: int) -> None:
        self._values[place] = int(value)


_fetchers: "weakref.WeakValueDictionary[int, Fetcher]" = weakref.WeakValueDictionary()


class Fetcher:
    """One for each process. `fetch` puts a piece in the cache, or raises CacheFullError."""

    def __init__(
        self, table: Table, cache: FileCache, plan: Plan, fetch: Callable[[Piece], Copy]
    ) -> None:
        self.table, self.cache, self.plan = table, cache, plan
        self._fetch = weakref.WeakMethod(fetch)
        # A task stays listed, and its copy pinned, for as long as anybody holds it.
        self._tasks: weakref.WeakValueDictionary[Piece, Task[Copy | None]] = (
            weakref.WeakValueDictionary()
        )
        self._pid = os.getpid()
        self.unreported: deque[dict[str, int]] = deque(maxlen=1 << 16)
        """What I/O threads have counted, for the next batch's statistics."""
        self.used_bytes = self._fetched_bytes = 0
        self._capacity: int | None = None
        self._retry_at = 0.0
        self._refusal = ""
        self._warned = False
        _fetchers[id(self)] = self

    @property
    def capacity(self) -> int:
        if self._capacity is None:
            self._capacity = self.cache._capacity()
        return self._capacity

    @property
    def fits(self) -> bool:
        """Whether the cache keeps all of the dataset. Fetching it all twice disproves that."""
        return self._total_bytes <= self.capacity and self._fetched_bytes <= 2 * self._total_bytes

    @property
    def _total_bytes(self) -> int:
        return self.table.copied_bytes + ENTRY_BYTES * len(self.table.chunks.sizes)

    def own_capacity(self) -> tuple[int, bool]:
        """Its part of a cache that other datasets of this process use too, and whether all fit."""
        others = (each() for each in _fetchers.valuerefs())
        sizes = {
            each.table.first_url: each._total_bytes
            for each in others
            if each and each.cache._path == self.cache._path and each.table.copied_bytes
        }
        return self.capacity // max(len(sizes), 1), sum(sizes.values()) <= self.capacity

    @property
    def is_small(self) -> bool:
        """Whether the dataset takes so little of the cache that it need not spare or guard it."""
        return self.fits and 8 * self.table.copied_bytes <= self.capacity

    @property
    def window_bytes(self) -> int:
        """What the block order has in use at a time, on all ranks together."""
        sizes = self.table.blocks.sizes
        return self.table.window * (int(sizes.mean()) + ENTRY_BYTES)

    def begin_pass(self, first_row: int) -> None:
        self._capacity, self._retry_at = None, 0.0
        self.used_bytes = self._fetched_bytes = 0
        self.plan.first_row, self.plan.no_room = first_row, False

    def pieces(self, unit: Unit, rows: Indices) -> list[Piece]:
        if unit is Unit.SPAN:
            return self.table.spans(rows)
        partition = self.table.blocks if unit is Unit.BLOCK else self.table.chunks
        return partition.pieces(np.unique(partition.part_of(rows)))

    def running(self, piece: Piece) -> Task[Copy | None] | None:
        """The task that is fetching the piece, or that has fetched a copy which is still there."""
        if self._pid != os.getpid():
            self._pid, self._tasks = os.getpid(), weakref.WeakValueDictionary()
        task = self._tasks.get(piece)
        if task is None or not task.done():
            return task
        with suppress(Exception):  # Whoever needs the piece tries again, and gets the error then.
            if (copy := task.result()) and os.path.exists(copy.path):
                return task
        return None

    def forget(self, piece: Piece) -> None:
        self._tasks.pop(piece, None)

    def start(self, piece: Piece) -> Task[Copy | None]:
        """The task gives None where the cache has no room."""
        if (task := self.running(piece)) is None:
            size = min(max(self.table.size_of(piece), 1), _MOST_BUDGET_BYTES)
            task = submit(self.counted, self._fetch_if_room, piece, size=size, detached=True)
            self._tasks[piece] = task
        return task

    def wait(self, piece: Piece, task: Task[Copy | None]) -> Copy | None:
        try:
            return task.result()
        except CancelledError:  # The lookahead that started it was closed.
            return self.start(piece).result()

    def counted(self, call: Callable[[Any], Any], argument: Any) -> Any:
        with Trace() as trace:
            try:
                return call(argument)
            finally:
                self.unreported.append(trace.counts)

    def report(self) -> None:
        with suppress(IndexError):
            while True:
                for name, amount in self.unreported.popleft().items():
                    count(name, amount)

    def check_room(self, size: int) -> None:
        """Called before a piece is downloaded."""
        if time.monotonic() < self._retry_at:
            raise CacheFullError(self._refusal)
        self._fetched_bytes += size

    @property
    def is_wasteful(self) -> bool:
        """Whether pieces leave the cache mostly unread, as under a shuffle without locality."""
        return self._fetched_bytes > self.capacity + _MOST_WASTE * self.used_bytes

    def _fetch_if_room(self, piece: Piece) -> Copy | None:
        started, fetch = time.monotonic(), self._fetch()
        try:
            return fetch(piece) if fetch else None
        except CacheFullError as error:
            # A refusal looks at every entry of the cache, so it must not take most of the time.
            now = time.monotonic()
            if started >= self._retry_at:
                self._retry_at = now + min(10 * (now - started), 2.0)
            self._refusal, self.plan.no_room = str(error), True
            return None

    def warn_once(self, batch_bytes: float = 0) -> None:
        """`batch_bytes` is the size of a batch, of which a few are in the cache at a time."""
        if self._warned:
            return
        self._warned = True
        in_use = self._total_bytes if self.is_wasteful else self.window_bytes + 8 * batch_bytes
        if self.plan.unit is not Unit.BLOCK:  # A pass in order holds the last, this and the next.
            in_use = max(in_use, 3 * int(self.table.chunks.sizes.max()))
        needed = 1.25 * min(in_use, self._total_bytes)
        cause = self._refusal or f"The cache at {self.cache._path} is too small."
        warnings.warn(
            f"{cause} Until then, what does not fit is read without the cache: the batches are the "
            f"same, but slower. This dataset needs {format_size(needed)} of cache, which the hosts "
            "of a job divide among them.",
            XlaDataWarning,
            stacklevel=2,
        )
