"""Makes a program exit with status 1 if it lost a file by never closing its writer."""

import atexit
import contextlib
import ctypes
import hashlib
import json
import multiprocessing
import multiprocessing.util
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable

from xla_data._errors import XlaDataWarning, printable

_NEVER_CLOSED = "its writer was never closed. Use `with`, or call close()."

_open: dict[object, tuple[str, Callable[[], object]]] = {}
_lost: dict[str, str] = {}
"""Why each URL was not written."""
_worker_hook: object = None


def watch(writer: object, url: str, discard: Callable[[], object]) -> Callable[[], object]:
    """Gives a function to call on closing. If `writer` or the process ends first, `url` is lost.

    `discard` then frees what was written. It must not refer to `writer`.
    """
    key = object()
    _open[key] = url, discard
    _hook_worker_exit()
    weakref.finalize(writer, _collected, key).atexit = False
    return lambda: _open.pop(key, None)


def _collected(key: object) -> None:
    if entry := _open.pop(key, None):
        url, discard = entry
        discard()
        report_lost(url, _NEVER_CLOSED)


def report_lost(url: str, cause: str) -> None:
    """For a failure that has no caller to be raised in."""
    _record(url, cause)
    _hook_worker_exit()
    warnings.warn(f"{url} was not written: {cause}", XlaDataWarning, stacklevel=1)


def report_written(url: str) -> None:
    """A later writer makes up for one that was lost."""
    _record(url, None)


def _record(url: str, cause: str | None) -> None:
    _remember(url, cause)
    with contextlib.suppress(OSError):
        if (cause and multiprocessing.parent_process()) or os.path.exists(_journal()):
            with open(_journal(), "a") as journal:
                print(json.dumps([url, cause]), file=journal)


def _remember(url: str, cause: str | None) -> None:
    _lost.pop(url, None)
    if cause:
        _lost[url] = cause


def _journal() -> str:
    """Where workers tell the main process of losses, since a pool ignores their exit status."""
    # A process hands its random key down to its workers.
    family = hashlib.sha256(b"unclosed" + multiprocessing.current_process().authkey).hexdigest()
    return os.path.join(tempfile.gettempdir(), f"xla_data-unclosed-{family[:32]}")


def has_crashed() -> bool:
    """Whether an uncaught exception is ending the program."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _settle_losses() -> bool:
    for url, discard in list(_open.values()):
        discard()
        _record(url, _NEVER_CLOSED)
    for url, cause in _lost.items():
        print(printable(f"xla_data: {url} was not written: {cause}"), file=sys.stderr, flush=True)
    return bool(_lost)


def _hook_worker_exit() -> None:
    global _worker_hook
    if _worker_hook is None and multiprocessing.parent_process() is not None:
        # Such a process may end without running `atexit`.
        _worker_hook = multiprocessing.util.Finalize(None, _fail_worker, exitpriority=-1000)


def _fail_worker() -> None:
    if _settle_losses():
        sys.stdout.flush()
        os._exit(1)


@atexit.register
def _fail_at_exit() -> None:
    if multiprocessing.parent_process() is None:
        with contextlib.suppress(OSError, ValueError), open(_journal()) as journal:
            os.unlink(journal.name)
            for line in journal:
                _remember(*json.loads(line))
    if _settle_losses() and not has_crashed():
        # Python ignores what an exit handler raises, and `os._exit` here would lose the buffers of
        # the program's other files. So the C library calls _exit(1) once Python has shut down.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _reset_after_fork() -> None:
    global _worker_hook
    _worker_hook = None
    _open.clear()
    _lost.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
