"""Where a host gathers the samples of one shard until it can be uploaded whole."""

import contextlib
import os
import time
from collections.abc import Iterator

import numpy as np

from xla_data._cache import segment
from xla_data._cache.local import LocalStore
from xla_data._order.order import Indices
from xla_data._storage.locks import LockedFile

_RECHECK_SECONDS = 60.0


class Spool:
    """A local store that the host's processes share, with notes of what was done with it."""

    def __init__(self, folder: str, first: int, stop: int) -> None:
        self.indices = np.arange(first, stop)
        self.store = LocalStore(folder, stop - first, first)
        self._folder = folder
        self._opened = time.monotonic()
        with contextlib.suppress(OSError):  # The first append reports that.
            os.makedirs(folder, exist_ok=True)
        self._made = os.path.isdir(folder)

    def is_current(self) -> bool:
        """False when the shard may have been uploaded since, by this host or by another."""
        recent = time.monotonic() - self._opened < _RECHECK_SECONDS
        return recent and self._made == os.path.isdir(self._folder)

    def take_in(self, data: bytes) -> None:
        """Adds the sound records in these bytes."""
        indices, payloads = segment.records_in(data)
        new = np.isin(indices, self.indices[~self.store.stored()])
        self.store.append(indices[new], [payloads[row] for row in np.flatnonzero(new)])

    def contents(self) -> tuple[Indices, list[bytes]]:
        """In the order of their indices."""
        found = self.store.read_each(self.indices)
        sound = np.array([isinstance(one, bytes) for one in found])
        return self.indices[sound], [one for one in found if isinstance(one, bytes)]

    def noted(self, fact: str) -> bool:
        return os.path.exists(os.path.join(self._folder, fact))

    def note(self, fact: str) -> None:
        # The folder goes when any process of this host finds the shard uploaded.
        with contextlib.suppress(FileNotFoundError), open(os.path.join(self._folder, fact), "w"):
            pass

    @contextlib.contextmanager
    def locked(self) -> Iterator[bool]:
        """Tells whether the spool is still there once this process has it to itself."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(LockedFile(self._folder, os.O_RDONLY)).lock()
            yield os.path.isdir(self._folder)
