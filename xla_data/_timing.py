"""Records which stage a batch spends its time in, on whichever thread prepares it.

Whoever prepares a batch opens a `Trace`; code at any depth below marks its `stage`. Outside a
trace the marks do nothing. Times are `time.monotonic()` seconds, which a host's processes share.
"""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Literal, NamedTuple

Stage = Literal["read", "transform", "collate", "upload"]
"""Collating includes the reverse: building single samples from data that is read in columns."""

RawSpan = tuple[Stage, float, float]
"""A `Span` without its field names, which is several times cheaper to make and to pickle."""


class Span(NamedTuple):
    stage: Stage
    start: float
    end: float


class _Active(threading.local):
    trace: "Trace | None" = None


_active = _Active()


class Trace:
    """The spans and counts of one batch. Spans never overlap: an inner stage pauses the outer.

    `on_switch` hears of each change of stage, so that a stall can be named from another process.
    """

    __slots__ = ("_on_switch", "_outer", "_since", "counts", "current", "spans")

    def __init__(self, on_switch: Callable[[Stage | None], None] | None = None) -> None:
        self.spans: list[RawSpan] = []
        self.counts: dict[str, int] = {}
        self.current: Stage | None = None
        self._since = 0.0
        self._on_switch = on_switch

    def __enter__(self) -> "Trace":
        self._outer, _active.trace = _active.trace, self
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _active.trace = self._outer

    def switch(self, name: Stage | None) -> None:
        current = self.current
        if name == current:
            return
        now = monotonic()
        if current is not None:
            self.spans.append((current, self._since, now))
        self.current, self._since = name, now
        if self._on_switch is not None:
            self._on_switch(name)


class stage:
    """Books the time inside its block to `name` in this thread's trace, or to no stage."""

    __slots__ = ("_name", "_outer", "_trace")

    def __init__(self, name: Stage | None) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._trace = trace = _active.trace
        if trace is not None:
            self._outer = trace.current
            trace.switch(self._name)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._trace is not None:
            self._trace.switch(self._outer)


def count(name: str, amount: int = 1) -> None:
    """Adds to a counter, such as "cache_hits", in this thread's trace."""
    trace = _active.trace
    if trace is not None:
        trace.counts[name] = trace.counts.get(name, 0) + amount
