"""The read-ahead queue: one thread that keeps a bounded number of items ready, in order."""

import atexit
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Nothing can interrupt a foreign source, so closing waits only this long for its `next`.
GRACE_SECONDS = 5.0


class Several(list[T]):
    """Items that a source gives in one go. All of them are queued, even beyond the depth."""


class Feed(Generic[T]):
    """Reads `source` while fewer than `depth` items and fewer than `max_bytes` are waiting.

    - Items are never None. The thread starts with `start()` or the first `wait()`.
    - An error of the source stops the thread, and `take` raises it after the items before it.
      The next `wait` reads on from the source.
    - `stop()` and the interpreter's exit end the thread, which calls the source's `close`, if
      any. `interrupt` is called first, to wake a source that is blocked.
    """

    def __init__(
        self,
        source: Iterator[T | Several[T]],
        depth: int,
        max_bytes: int,
        size_of: Callable[[T], int],
        interrupt: Callable[[], None] | None = None,
        name: str = "xla_data-read-ahead",
    ) -> None:
        self.ready: deque[tuple[T, int]] = deque()
        self.stopped = False
        self._thread: threading.Thread | None = None
        self._source: Iterator[T | Several[T]] | None = source
        self._depth = depth
        self._max_bytes = max_bytes
        self._size_of = size_of
        self._interrupt = interrupt
        self._name = name
        # Each is written by one thread only, so that `take` needs no lock.
        self._bytes_put = self._bytes_taken = 0
        self._waits_for_room = False
        self._running = False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self._pid = os.getpid()
        _feeds.add(self)
        stop_feeds_at_exit(Feed)

    @property
    def has_result(self) -> bool:
        """Whether `take` would give an item or raise an error now."""
        return bool(self.ready) or self._failure is not None

    def start(self) -> None:
        self._running = True
        self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for an item, an error or the end. False if none came in time."""
        with self._changed:
            if self._source is not None and not (self._running or self.has_result or self.stopped):
                self.start()
            return self._changed.wait_for(
                lambda: bool(self.ready) or self.stopped or not self._running, timeout
            )

    def read_here(self) -> None:
        """In place of `wait`, where no thread is wanted: reads one item on the caller's."""
        try:
            if not (self.has_result or self._read_one()):
                self._close_source()
        except Exception as error:
            self._failure = error

    def take(self) -> T | None:
        """Call this after `wait`. None marks the end."""
        try:
            item, nbytes = self.ready.popleft()
        except IndexError:
            self._raise_failure()
            return None
        self._bytes_taken += nbytes
        if self._waits_for_room and not self._is_full():
            with self._changed:
                self._changed.notify()
        return item

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is None:
            return
        self._join(None)
        try:
            raise failure
        finally:
            # The traceback holds this frame; a cycle would keep the source's workers alive.
            del failure

    def stop(self, grace: float = GRACE_SECONDS) -> None:
        if self.stopped or os.getpid() != self._pid:
            return
        with self._changed:
            self.stopped = True
            self.ready.clear()
            self._failure = None
            running = self._running
            self._changed.notify_all()
        interrupt, self._interrupt = self._interrupt, None
        if not running:
            self._close_source()
        elif interrupt is not None:
            interrupt()
        self._join(grace)

    def _join(self, seconds: float | None) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _run(self) -> None:
        try:
            while self._has_room() and self._read_one():
                pass
            self._close_source()
        except BaseException as error:
            if not self.stopped:
                self._failure = error
        with self._changed:
            self._running = False
            stopped = self.stopped
            self._changed.notify_all()
        if stopped:
            self._close_source()

    def _is_full(self) -> bool:
        nbytes = self._bytes_put - self._bytes_taken
        return len(self.ready) >= self._depth or nbytes >= self._max_bytes

    def _has_room(self) -> bool:
        with self._changed:
            self._waits_for_room = True
            while not self.stopped and self._is_full():
                self._changed.wait()
            self._waits_for_room = False
        return not self.stopped

    def _read_one(self) -> bool:
        item = next(self._source, None) if self._source is not None else None
        if item is None:
            return False
        sized = [
            (one, self._size_of(one)) for one in (item if isinstance(item, Several) else [item])
        ]
        with self._changed:
            if not self.stopped:
                self._bytes_put += sum(nbytes for _, nbytes in sized)
                self.ready += sized
                self._changed.notify()
        return True

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if close := getattr(source, "close", None):
            close()


_feeds: "weakref.WeakSet[Feed[Any]]" = weakref.WeakSet()


@functools.cache
def stop_feeds_at_exit(kind: type) -> None:
    """Registers once per `kind`. Handlers run last first, so ours precedes its runtime's."""
    atexit.register(_stop_feeds)


def _stop_feeds() -> None:
    for feed in list(_feeds):
        feed.stop()
