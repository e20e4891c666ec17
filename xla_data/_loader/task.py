"""What goes to a worker for each batch, and what comes back."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_data._order.plan import Mask
from xla_data._timing import RawSpan


class Task(NamedTuple):
    seed: int
    epoch: int
    step: int
    keys: Any
    """What the reader needs to find the samples: indices, a stream's group, or an `Opening`."""
    mask: Mask | None = None
    """Under `pad_last`, which rows are real."""
    worker: int | None = None
    """The only worker that can do this task, if there is one. Otherwise they take turns."""


@dataclass(slots=True)
class Outcome:
    spans: list[RawSpan] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    worker: Hashable = None
    batch: Any = None
    error: BaseException | None = None
    samples: int = 0
    """Real rows, without padding."""
    nbytes: int = 0
    exhausted: bool = False
    """The worker's iterable had no more samples, so there is no batch."""
    progress: Any = None
    """Where the worker's iterable stands after this batch."""
