"""Our exceptions. Each message names the thing, the cause and the next step.

They take the message alone, so they cross process boundaries by plain pickling.
"""

import difflib
from collections.abc import Iterable


def printable(text: str) -> str:
    """With escapes for the control characters that a file or feature name might carry."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def nearest_name(name: str, names: Iterable[str]) -> str:
    """A sentence for an error about a name that is not among `names`."""
    nearest = difflib.get_close_matches(name, sorted(names), 1, cutoff=0)
    return f"The nearest name is {nearest[0]!r}." if nearest else "There are no names at all."


class _Printable(Exception):
    """Messages end up in terminals, which obey the escape sequences in them."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(arg) if isinstance(arg, str) else arg for arg in args))


class XlaDataError(_Printable):
    """Base of every error that xla_data raises. The user's own exceptions keep their type."""


class UsageError(XlaDataError, ValueError):
    """An argument, or a combination of arguments, cannot work."""


class OutOfRangeError(UsageError, IndexError):
    """An index names no sample. Being an IndexError, it also ends a `for` loop over a dataset."""


class StorageError(XlaDataError):
    """A file or object cannot be listed, read or written."""


class NotFoundError(StorageError, FileNotFoundError):
    """A path or pattern matches nothing."""


class CorruptRecordError(XlaDataError):
    """A file is damaged, cut short, or not in the expected format."""


class SchemaError(XlaDataError):
    """A sound record does not hold what the features ask for."""


class StaleCacheError(XlaDataError):
    """A cache holds other samples than its source now gives."""


class WorkerError(XlaDataError, RuntimeError):
    """A worker died, or could not hand over what it had loaded. torch raises RuntimeError too."""


class BatchTimeoutError(XlaDataError, TimeoutError, RuntimeError):
    """A batch did not arrive within the loader's `timeout`."""


class XlaDataWarning(_Printable, UserWarning):
    """Category of every warning that xla_data gives."""
