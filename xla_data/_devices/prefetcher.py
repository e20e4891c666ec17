"""Uploads batches ahead of the training loop, on one thread, in order."""

import math
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from xla_data._devices.feed import Feed, Several, stop_feeds_at_exit
from xla_data._devices.protocol import UPLOAD_THREAD, Backend
from xla_data._devices.stalls import stall_seconds, timeout_error
from xla_data._devices.trees import Flat, flatten
from xla_data._errors import UsageError, XlaDataWarning
from xla_data._profiler import annotate
from xla_data._timing import Span

Tag = TypeVar("Tag")

MAX_BYTES = 256 * 2**20
_ABORT_JOIN_SECONDS = 0.5
# Each upload takes the GIL from the training loop twice, so small batches go several at a time.
_GROUP_BATCHES, _GROUP_BYTES = 4, 8 << 20
# XLA's step marker visits every live tensor, on the training loop's thread.
_QUEUED_TENSORS = 64


class _Uploaded(NamedTuple):
    batch: Any
    tag: Any
    nbytes: int
    span: Span
    shape_change: str | None
    host: Flat | None
    """Kept for the consumer to free, where that would cost the uploading thread the GIL."""


def _weight(max_bytes: int, item: _Uploaded) -> int:
    """What a batch counts for in the queue's budget of bytes."""
    tensors = 0 if item.host is None else len(item.host.tensors)
    return max(item.nbytes, tensors * max_bytes // _QUEUED_TENSORS)


class _Uploader:
    """Uploads each batch of a source. Not a generator, since it must go on after an error."""

    def __init__(
        self,
        source: Iterator[tuple[Any, Any]],
        backend: Backend,
        has_ready: Callable[[], bool] | None,
    ) -> None:
        self.busy_since: float | None = None
        self.cancelled = False
        self._source = source
        self._backend = backend
        self._group_size = 1
        self._has_ready = has_ready if hasattr(backend, "upload_many") else None
        self._singly: deque[tuple[Any, Any]] = deque()

    def __iter__(self) -> "_Uploader":
        return self

    def __next__(self) -> Several[_Uploaded]:
        if self._singly:
            return self._upload([self._singly.popleft()])
        group, has_ready = [next(self._source)], self._has_ready
        while has_ready and len(group) < self._group_size and has_ready():
            group.append(next(self._source))
        if self.cancelled:
            raise StopIteration
        try:
            return self._upload(group)
        except Exception:
            if len(group) == 1:
                raise
        self._singly += group  # So that the error comes in its batch's turn.
        return next(self)

    def _upload(self, group: list[tuple[Any, Any]]) -> Several[_Uploaded]:
        backend: Any = self._backend
        start = self.busy_since = monotonic()
        try:
            flats = [flatten(batch) for batch, _ in group]
            changes = list(map(backend.shapes.change_in, flats))
            with annotate("upload"):
                if len(group) > 1:
                    batches = backend.upload_many(flats)
                else:
                    batches = [backend.upload(group[0][0] if backend.device is None else flats[0])]
        except StopIteration as error:
            # From a DataWrapper's code, say. In the consumer it would pass for the epoch's end.
            raise RuntimeError("Uploading a batch raised StopIteration") from error
        finally:
            self.busy_since = None
        each = (monotonic() - start) / len(group)
        uploaded: Several[_Uploaded] = Several()
        for number, flat in enumerate(flats):
            span = Span("upload", start + number * each, start + (number + 1) * each)
            # Freeing a tensor releases the GIL, which a busy training loop then keeps for 5 ms.
            host = flat if self._has_ready and flat.nbytes <= _GROUP_BYTES else None
            tag = group[number][1]
            uploaded.append(
                _Uploaded(batches[number], tag, flat.nbytes, span, changes[number], host)
            )
        self._group_size = min(_GROUP_BATCHES, _GROUP_BYTES // max(1, flats[-1].nbytes))
        return uploaded

    def cancel(self, interrupt: Callable[[], None] | None) -> None:
        self.cancelled = True
        if interrupt is not None:
            interrupt()

    def close(self) -> None:
        self._singly.clear()
        source, self._source, self._has_ready = self._source, iter(()), None
        if close := getattr(source, "close", None):
            close()


class Prefetcher(Generic[Tag]):
    """Turns an iterator of (batch, tag) into one of (batch on the device, tag).

    - The thread starts at once. It reads on while fewer than `depth` batches and fewer than
      `max_bytes` are waiting, and uploads each batch before it asks for the next.
    - With `ahead=False` there is no thread until `read_ahead()`: the caller reads and uploads each
      batch as it asks for it, while the device runs the step before.
    - `has_ready` says that the source would give a batch at once, in memory of its own. Small
      batches then go several to an upload, where the backend has `upload_many`.
    - `timeout` covers uploads only. The source times its own reads, since it knows their stages.
    - A step is ended before every `batches_per_execution`-th batch and after the last.
    - An error is raised after the batches that precede it, and stops the thread. The next call
      reads on from the source.
    - `close()`, Ctrl-C, dropping the last reference and exit all stop the thread, which calls the
      source's `close`, if any. `interrupt` is called first, to wake a source that is blocked.
      Neither it nor the source may hold a reference to the prefetcher.
    """

    def __init__(
        self,
        source: Iterator[tuple[Any, Tag]],
        backend: Backend,
        *,
        depth: int = 4,
        max_bytes: int = MAX_BYTES,
        batches_per_execution: int = 1,
        interrupt: Callable[[], None] | None = None,
        source_reports_stalls: bool = False,
        timeout: float = 0,
        ahead: bool = True,
        has_ready: Callable[[], bool] | None = None,
    ) -> None:
        self.last_upload = Span("upload", 0.0, 0.0)
        """When the batch that was handed over last was uploaded."""
        self.last_wait = 0.0
        """Seconds that the caller waited for it, not counting the end of the step."""
        self.exhausted = False
        """Whether every batch was handed over, as opposed to the pass being closed early."""
        self._backend = backend
        self._batches_per_execution = batches_per_execution
        self._batches_in_step = batches_per_execution
        self._source_reports_stalls = source_reports_stalls
        self._stall_seconds = stall_seconds()
        self._timeout = timeout or math.inf
        self._ahead = False
        self._interrupted = False
        self._uploader = uploader = _Uploader(source, backend, has_ready)
        cancel = partial(uploader.cancel, interrupt)
        feed = Feed(uploader, depth, max_bytes, partial(_weight, max_bytes), cancel, UPLOAD_THREAD)
        self._feed = feed
        stop_feeds_at_exit(type(backend))
        weakref.finalize(self, feed.stop).atexit = False
        if ahead:
            self.read_ahead()

    def __iter__(self) -> "Prefetcher[Tag]":
        return self

    def __next__(self) -> tuple[Any, Tag]:
        return self.take()

    def take(self, *, end_steps: bool = True) -> tuple[Any, Tag]:
        if self._interrupted:
            raise UsageError("This pass was stopped by Ctrl-C. Iterate over the loader again.")
        if self._feed.stopped:
            raise StopIteration
        try:
            return self._next_batch(end_steps)
        except KeyboardInterrupt:
            self._interrupted = True
            self._feed.stop(_ABORT_JOIN_SECONDS)
            raise

    @property
    def waiting(self) -> int:
        """How many batches are on the device and not yet handed over."""
        return len(self._feed.ready)

    def read_ahead(self) -> None:
        self._ahead = True
        self._feed.wait(0)

    def close(self) -> None:
        self._feed.stop()

    def _next_batch(self, end_steps: bool) -> tuple[Any, Tag]:
        feed, backend = self._feed, self._backend
        # End the step before waiting, so that the device works meanwhile.
        if end_steps and self._batches_in_step >= self._batches_per_execution:
            self._end_step()
        asked = monotonic()
        if not self._ahead:
            feed.read_here()
        elif not feed.ready:
            self._wait(asked)
        self.last_wait = monotonic() - asked
        item = feed.take()
        if item is None:
            self.exhausted = not feed.stopped
            feed.stop()
            if end_steps and self._batches_in_step:
                self._end_step()
            raise StopIteration
        if item.shape_change is not None and backend.shapes.enabled:
            backend.shapes.enabled = False
            warnings.warn(item.shape_change, XlaDataWarning, stacklevel=4)
        backend.record_use(item.batch)
        self._batches_in_step += 1
        self.last_upload = item.span
        return item.batch, item.tag

    def _end_step(self) -> None:
        self._batches_in_step = 0
        self._backend.end_step()

    def _wait(self, asked: float) -> None:
        feed, warn_after, timeout = self._feed, self._stall_seconds, self._timeout
        uploading = 0.0
        while not feed.wait(min(warn_after, timeout, threading.TIMEOUT_MAX) - uploading):
            since, now = self._uploader.busy_since, monotonic()
            uploading = 0.0 if since is None else now - max(asked, since)
            if uploading >= timeout:
                feed.stop(_ABORT_JOIN_SECONDS)
                raise timeout_error(timeout, "in the stage 'upload'")
            if uploading >= warn_after:
                where = "'upload'. The device may be out of memory or stuck in a collective"
            elif since is None and now - asked >= warn_after and not self._source_reports_stalls:
                where = "'read'. The wrapped loader has not returned; check its storage and workers"
            else:
                continue
            message = f"No batch for {warn_after:g} s: stalled in the stage {where}."
            warnings.warn(message, XlaDataWarning, stacklevel=5)
            warn_after = math.inf
