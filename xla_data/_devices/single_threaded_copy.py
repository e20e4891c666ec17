"""Keeps a small copy on the calling thread.

torch shares any copy of 32,768 elements or more among an OpenMP team. Waking a team costs more
than such a copy, its members then spin on the cores that load and train, and one that is
descheduled holds the copy up for milliseconds.
"""

import ctypes
from collections.abc import Callable

import torch

# About a millisecond of copying. Larger copies are faster on several threads.
_SMALL_BYTES = 8 * 2**20


def _find_setter() -> Callable[[int], object] | None:
    # OpenMP's limit is the calling thread's own; `torch.set_num_threads` would set everyone's.
    try:
        return ctypes.PyDLL(torch._C.__file__).omp_set_num_threads
    except (OSError, AttributeError):
        return None


_set_team_size = _find_setter()


class SingleThreadedCopy:
    """Context manager under which torch copies `nbytes` on this thread alone, if they are few."""

    __slots__ = ("_before",)

    def __init__(self, nbytes: int) -> None:
        # torch sets a thread's limit on its first use. This call makes that precede our change.
        self._before = torch.get_num_threads() if nbytes < _SMALL_BYTES else 1

    def __enter__(self) -> None:
        if self._before > 1 and _set_team_size is not None:
            _set_team_size(1)

    def __exit__(self, *_: object) -> None:
        if self._before > 1 and _set_team_size is not None:
            _set_team_size(self._before)
