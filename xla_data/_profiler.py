"""Shows our stages as spans in torch_xla's profiler, while it is recording.

These are bare TraceMe events. `xp.Trace` would also name the IR of the thread that enters it and
forbid `torch_xla.sync()` inside it.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from xla_data._timing import Stage

_NOTHING = nullcontext()
_event: Any = None


def _recording() -> Any:
    """The profiler's event class if a profile is being taken. It never imports torch_xla."""
    global _event
    if _event is None:
        native = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
        if native is None:
            return None
        _event = native.profiler.TraceMe
    return _event if _event.is_enabled(1) else None  # 1 is the level of our events


def annotate(name: str) -> AbstractContextManager[Any]:
    """A span called `xla_data.<name>`, which begins with this call."""
    event = _recording()
    return _NOTHING if event is None else event(f"xla_data.{name}")


def annotator() -> Callable[[Stage | None], None] | None:
    """An `on_switch` for one `Trace` that mirrors its stages, or None with no profile running."""
    if _recording() is None:
        return None
    span: AbstractContextManager[Any] = _NOTHING

    def on_switch(name: Stage | None) -> None:
        nonlocal span
        span.__exit__(None, None, None)
        span = _NOTHING if name is None else annotate(name)
        span.__enter__()

    return on_switch
