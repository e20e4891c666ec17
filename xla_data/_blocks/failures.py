"""Turns whatever a format raises into an error that names the file and the row."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError

from xla_data._blocks.format import BaseFormat, RowError
from xla_data._errors import CorruptRecordError, StorageError, XlaDataError
from xla_data._ops.error_context import add_note
from xla_data._storage.cache_space import NO_SPACE


def explained(error: Exception, format: BaseFormat, place: str) -> Exception:
    """The exception of a user's format keeps its type. One of our formats' libraries is damage."""
    if isinstance(error, RowError):
        return error.kind(f"{place}: {error.cause.rstrip('.')}.")
    if isinstance(error, XlaDataError | CancelledError | MemoryError):
        return error
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return StorageError(
            f"{place} cannot be read without temporary files: {error.strerror}. Free some space, "
            "or point TMPDIR at another disk."
        )
    if type(format).__module__.startswith("xla_data."):
        return CorruptRecordError(f"{place} cannot be read: {error}. Copy the file again.")
    add_note(error, f"Raised by {type(format).__name__} on {place}.")
    return error


@contextlib.contextmanager
def naming(format: BaseFormat, url: str, describe: Callable[[int], str]) -> Iterator[None]:
    """For work on the file `url`, in which `describe` names a row."""
    try:
        yield
    except Exception as error:
        place = f"{url}, {describe(error.row)}" if isinstance(error, RowError) else url
        if (failure := explained(error, format, place)) is error:
            raise
        raise failure from (None if isinstance(error, RowError) else error)
