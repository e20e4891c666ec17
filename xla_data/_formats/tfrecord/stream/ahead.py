"""Runs a generator one item ahead of its consumer, on the I/O pool."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

from xla_data._parallel import Task, submit

T = TypeVar("T")


class OneAhead(Generic[T]):
    """The generator's items, none of which may be None, and then its error. It starts at once."""

    def __init__(self, items: Iterator[T]) -> None:
        self._pending = [(items, submit(next, items, None))]
        # Also at exit, since a generator cannot be closed once the modules are torn down.
        self._finalizer = weakref.finalize(self, _cancel, self._pending)

    def __iter__(self) -> "OneAhead[T]":
        return self

    def __next__(self) -> T:
        for items, task in self._pending[:]:
            if (item := task.result()) is not None and self._finalizer.alive:
                self._pending[:] = [(items, submit(next, items, None))]
                return item
        raise StopIteration

    def close(self) -> None:
        self._finalizer()


def _cancel(pending: list[tuple[Iterator[T], Task[T | None]]]) -> None:
    # A running generator cannot be closed, so that is left to whoever drops it last.
    while pending:
        pending.pop()[1].cancel()
