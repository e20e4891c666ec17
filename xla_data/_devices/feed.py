"""The prefetcher's thread, and the queue of uploaded batches that it keeps full."""

import atexit
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NamedTuple

from xla_data._devices.protocol import UPLOAD_THREAD, Backend
from xla_data._devices.trees import flatten
from xla_data._profiler import annotate
from xla_data._timing import Span

# Nothing can interrupt a foreign source, so closing waits only this long for its `next`.
GRACE_SECONDS = 5.0


class _Ready(NamedTuple):
    batch: Any
    tag: Any
    nbytes: int
    upload: Span
    shape_change: str | None


class Feed:
    """Holds no reference to its `Prefetcher`, so that dropping the prefetcher stops the thread."""

    def __init__(
        self,
        source: Iterator[tuple[Any, Any]],
        backend: Backend,
        depth: int,
        max_bytes: int,
        interrupt: Callable[[], None] | None,
    ) -> None:
        self.ready: deque[_Ready] = deque()
        self.stopped = False
        self.uploading_since: float | None = None
        self._thread: threading.Thread | None = None
        self._source: Iterator[tuple[Any, Any]] | None = source
        self._backend = backend
        self._depth = depth
        self._max_bytes = max_bytes
        self._interrupt = interrupt
        self._nbytes = 0
        self._running = False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self._pid = os.getpid()
        _feeds.add(self)
        _stop_feeds_at_exit(type(backend))

    def start(self) -> None:
        self._running = True
        self._thread = threading.Thread(target=self._run, name=UPLOAD_THREAD, daemon=True)
        self._thread.start()

    def wait(self, timeout: float) -> bool:
        """Waits for a batch, an error or the end. False if none came in time."""
        with self._changed:
            if self._source is not None and not (
                self._running or self.ready or self._failure is not None or self.stopped
            ):
                self.start()
            return self._changed.wait_for(
                lambda: bool(self.ready) or self.stopped or not self._running, timeout
            )

    def take(self) -> _Ready | None:
        with self._changed:
            if not self.ready:
                return None
            item = self.ready.popleft()
            self._nbytes -= item.nbytes
            self._changed.notify()
            return item

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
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
            while self._has_room() and self.load_one():
                pass
            self._close_source()
        except BaseException as error:
            if not self.stopped:
                self._failure = error
        with self._changed:
            self.uploading_since, self._running = None, False
            stopped = self.stopped
            self._changed.notify_all()
        if stopped:
            self._close_source()

    def _has_room(self) -> bool:
        with self._changed:
            while not self.stopped and (
                len(self.ready) >= self._depth or self._nbytes >= self._max_bytes
            ):
                self._changed.wait()
        return not self.stopped

    def load_one(self) -> bool:
        """Reads and uploads one batch on this thread. False if there is none."""
        pair = next(self._source, None) if self._source is not None else None
        if pair is None or self.stopped:
            return False
        batch, tag = pair
        backend = self._backend
        start = self.uploading_since = monotonic()
        flat = flatten(batch)
        change = backend.shapes.change_in(flat)
        try:
            with annotate("upload"):
                batch = backend.upload(batch if backend.device is None else flat)
        except StopIteration as error:
            # From a DataWrapper's code, say. In the consumer it would pass for the epoch's end.
            raise RuntimeError("Uploading a batch raised StopIteration") from error
        self.uploading_since = None
        item = _Ready(batch, tag, flat.nbytes, Span("upload", start, monotonic()), change)
        with self._changed:
            if not self.stopped:
                self.ready.append(item)
                self._nbytes += item.nbytes
                self._changed.notify()
        return True

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if close := getattr(source, "close", None):
            close()


_feeds: "weakref.WeakSet[Feed]" = weakref.WeakSet()


@functools.cache
def _stop_feeds_at_exit(backend_type: type) -> None:
    """Once for each kind of backend, so as to run before the exit handler of its runtime."""
    atexit.register(_stop_feeds)


def _stop_feeds() -> None:
    for feed in list(_feeds):
        feed.stop()
