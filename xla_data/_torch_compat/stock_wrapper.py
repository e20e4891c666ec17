"""Keeps our loader truthful inside torch_xla's own `MpDeviceLoader`.

That reads on a thread which takes an error for the end of the epoch, and it holds batches which
the training loop has yet to see.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from xla_data._errors import UsageError


class StockWrapper:
    """Knows whether such a loader reads our loader's current pass."""

    def __init__(self) -> None:
        self._wrapper: weakref.ref[Any] | None = None

    def iterate(self, start: Callable[[], Any]) -> Any:
        """The iterator from `start`, whose errors reach the training loop whoever reads it."""
        wrapper = _reading_here()
        self._wrapper = None if wrapper is None else weakref.ref(wrapper)
        return start() if wrapper is None else _reporting(start, wrapper._exception_queue.put)

    def refuse_state_if_ahead(self) -> None:
        wrapper = None if self._wrapper is None else self._wrapper()
        if wrapper is None or wrapper._done or wrapper is _reading_here():
            return
        uploaded = [each.queue for each in wrapper._queues.values()]
        if any(queue._items or not queue._close_write for queue in uploaded):
            raise UsageError(
                "torch_xla's MpDeviceLoader has read ahead of the training loop, so a resume from "
                "this state would skip batches. Use xla_data.MpDeviceLoader, or pass device='xla'."
            )


def _reading_here() -> Any:
    """torch_xla's `ParallelLoader`, if this is its reading thread."""
    owner = getattr(getattr(threading.current_thread(), "_target", None), "__self__", None)
    return owner if hasattr(owner, "_exception_queue") and hasattr(owner, "_queues") else None


def _reporting(start: Callable[[], Any], report: Callable[[Exception], None]) -> Iterator[Any]:
    try:
        yield from start()
    except Exception as error:
        report(error)
