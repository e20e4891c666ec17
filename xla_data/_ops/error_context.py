"""Says which sample an exception came from, without changing its type."""

import sys
from collections.abc import Callable

from xla_data._errors import XlaDataError, printable


def describe(holder: object, position: int) -> str | None:
    """Where a dataset's sample or a group's row is stored, as "FILE, record N", if it knows."""
    origin: Callable[[int], str | None] | None = getattr(holder, "_origin", None)
    if origin is None:
        return None
    try:
        return origin(position)
    except (XlaDataError, OSError):
        return None  # The exception being explained matters more than this one.


def name_sample(dataset: object, index: int) -> str:
    origin = describe(dataset, index)
    return f"sample {index} ({origin})" if origin else f"sample {index}"


def add_note(error: BaseException, note: str) -> None:
    note = printable(note)
    if sys.version_info >= (3, 11):
        error.add_note(note)
        return
    error.__notes__ = [*getattr(error, "__notes__", ()), note]
    # Python 3.10 prints no notes, but it does print an exception's context.
    if error.__cause__ is None and error.__context__ is None:
        error.__context__ = XlaDataError(note)
