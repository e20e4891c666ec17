"""Keeps the tables of the last few epochs, for orders that cannot do without one."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Table = TypeVar("Table")

# A lookahead reads into the next epoch while the loader is still in this one.
_KEPT = 3


class RecentEpochs(Generic[Table]):
    def __init__(self) -> None:
        self._tables: dict[int, Table] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentEpochs, ()

    def get(self, epoch: int, build: Callable[[], Table]) -> Table:
        if (table := self._tables.get(epoch)) is not None:
            return table
        # One lock for each process, since a fork may copy one that is held.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if epoch not in self._tables:
                self._tables = dict(list(self._tables.items())[1 - _KEPT :]) | {epoch: build()}
            return self._tables[epoch]
