"""Runs generators ahead on threads, each within a budget, and stops them all together."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from time import monotonic
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_JOIN_SECONDS = 2.0
"""A thread that waits on a stalled server ends by itself later; closing does not wait that long."""


class _Stopped(Exception):
    """Unwinds a thread that was waiting for another when the crew closed."""


class Crew:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.closed = False
        self.feeds: set[Feed[Any]] = set()
        self._pid = os.getpid()
        _crews.add(self)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child has none of the threads, and may have the lock taken for good.
        with self.lock:
            self.closed = True
            feeds = list(self.feeds)
            for feed in feeds:
                feed.changed.notify_all()
        deadline = monotonic() + _JOIN_SECONDS
        for feed in feeds:
            if feed.thread is not threading.current_thread():
                feed.thread.join(max(0.0, deadline - monotonic()))


class Feed(Generic[T]):
    """A generator's items and then its error, in order. It pauses while `budget` is queued."""

    def __init__(
        self, crew: Crew, items: Generator[T, None, None], weigh: Callable[[T], int], budget: int
    ) -> None:
        self._crew, self._weigh, self._room = crew, weigh, budget
        self._queue: deque[T] = deque()
        self._ended = False
        self._error: BaseException | None = None
        self.changed = threading.Condition(crew.lock)
        self.thread = threading.Thread(
            target=self._run, args=(items,), name="xla_data-stream", daemon=True
        )
        with crew.lock:
            if crew.closed:
                raise _Stopped
            crew.feeds.add(self)
            self.thread.start()

    def __iter__(self) -> "Feed[T]":
        return self

    def __next__(self) -> T:
        with self.changed:
            self.changed.wait_for(lambda: self._queue or self._ended or self._crew.closed)
            if self._crew.closed:
                raise _Stopped
            if not self._queue:
                raise self._error or StopIteration
            item = self._queue.popleft()
            self._room += self._weigh(item)
            self.changed.notify_all()
            return item

    def _run(self, items: Generator[T, None, None]) -> None:
        try:
            with closing(items):
                for item in items:
                    with self.changed:
                        self._queue.append(item)
                        self._room -= self._weigh(item)
                        del item
                        self.changed.notify_all()
                        self.changed.wait_for(lambda: self._room > 0 or self._crew.closed)
                        if self._crew.closed:
                            return
        except BaseException as error:
            self._error = error
        finally:
            with self.changed:
                self._ended = True
                self._crew.feeds.discard(self)
                self.changed.notify_all()


_crews: "weakref.WeakSet[Crew]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A daemon thread that returns from native code into a dying interpreter aborts the process.
    for crew in list(_crews):
        crew.close()
