"""Sees which files the user's code really opens, to catch those that no string of its names."""

import contextlib
import functools
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any

from xla_data._fingerprint.reach import is_installed, is_ours, library_folders

_SYSTEM = ("/dev/", "/etc/", "/proc/", "/sys/", "/usr/lib", "/usr/share/")
_opened: ContextVar[Counter[str] | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def files_opened_besides(known: Collection[str]) -> Iterator[list[str]]:
    """A list that is filled when the block ends. The block must read each sample twice.

    What is opened only once is a library setting itself up, and what was written meanwhile is no
    input. Files that native code opens are not seen.
    """
    _install_hook()
    others: list[str] = []
    opened: Counter[str] = Counter()
    start, token = time.time(), _opened.set(opened)
    try:
        yield others
    finally:
        _opened.reset(token)
    inputs = {
        path
        for path, count in opened.items()
        if count > 1 and os.path.isfile(path) and os.path.getmtime(path) < start
    }
    for spelling in os.path.abspath, os.path.realpath:  # The second is slow.
        if inputs:
            inputs = {spelling(path) for path in inputs} - {spelling(path) for path in known}
    others += sorted(path for path in inputs if not path.startswith(_SYSTEM + library_folders()))


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (opened := _opened.get()) is None:
        return
    path, _, flags = arguments
    if isinstance(path, int) or flags & (os.O_WRONLY | os.O_CREAT):
        return
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__")
        if is_ours(module):  # Our datasets put their own files in the key.
            return
        if not is_installed(module):
            opened[os.fsdecode(path)] += 1
            return
