"""Makes a program fail if it lost a file by never closing its writer.

The file cannot be finished on its behalf, since nothing tells whether all of it was written.
"""

import atexit
import ctypes
import itertools
import multiprocessing
import multiprocessing.util
import os
import sys
import warnings

from xla_data._errors import XlaDataWarning, printable

_MESSAGE = "{} was not written: its writer was never closed. Use `with`, or call close()."

_numbers = itertools.count()
_open: dict[int, str] = {}
_lost: set[str] = set()


def opened(url: str) -> int:
    number = next(_numbers)
    _open[number] = url
    if number == 0 and multiprocessing.parent_process() is not None:
        # Such a process may leave without running `atexit`.
        multiprocessing.util.Finalize(None, _fail_worker, exitpriority=-1000)
    return number


def closed(number: int) -> None:
    _open.pop(number, None)


def dropped(number: int) -> None:
    if (url := _open.pop(number, None)) is not None:
        _lost.add(url)
        warnings.warn(_MESSAGE.format(url), XlaDataWarning, stacklevel=1)


def written(url: str) -> None:
    """A later writer has made up for any that was dropped."""
    _lost.discard(url)


def _report() -> bool:
    urls = sorted({*_open.values(), *_lost})
    _open.clear()
    _lost.clear()
    for url in urls:
        print("xla_data:", printable(_MESSAGE.format(url)), file=sys.stderr, flush=True)
    return bool(urls)


def _fail_worker() -> None:
    if _report():
        sys.stdout.flush()
        os._exit(1)


@atexit.register
def _fail_at_exit() -> None:
    # After an uncaught exception the status is a failure already.
    if _report() and not hasattr(sys, "last_value"):
        # Python ignores what an exit handler raises, and `os._exit` here would lose the buffers of
        # the program's other files. So the C library calls _exit(1) once Python has shut down.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _forget_the_parents() -> None:
    global _numbers
    _numbers = itertools.count()
    _open.clear()
    _lost.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
