"""Where a host's processes gather samples until they are uploaded.

Each subfolder is a local store. Writers hold a shared lock on the one that they append to. Whoever
uploads one holds an exclusive lock until it is deleted, so writers move on to a new one meanwhile.
"""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable

from xla_data._cache.local import LocalStore
from xla_data._order.order import Indices
from xla_data._storage.locks import LockedFile

MOST_BYTES = 4 << 30
"""About what the block order has in use at a time, so that most blocks are uploaded in one run."""
_MOST_SECONDS = 1800


class Spool:
    def __init__(self, root: str, length: int) -> None:
        self.root, self._length = root, length
        self._stores: dict[str, LocalStore] = {}

    def stores(self) -> dict[str, LocalStore]:
        """By folder."""
        try:
            folders = [os.path.join(self.root, name) for name in sorted(os.listdir(self.root))]
        except OSError:
            folders = []
        known = self._stores
        self._stores = {each: known.get(each) or LocalStore(each, self._length) for each in folders}
        return self._stores

    def version(self) -> object:
        """Changes when a process of this host has uploaded."""
        with contextlib.suppress(OSError):
            return os.stat(self.root).st_mtime_ns, sorted(os.listdir(self.root))
        return None

    def append(self, indices: Indices, payloads: list[bytes]) -> bool:
        """Tells whether it is time to upload."""
        while True:
            for folder, store in self.stores().items():
                with (
                    contextlib.suppress(FileNotFoundError),
                    LockedFile(folder, os.O_RDONLY) as file,
                ):
                    if file.lock(shared=True, wait=False):
                        store.append(indices, payloads)
                        room = min(MOST_BYTES, shutil.disk_usage(folder).free // 4)
                        return store.size > room or time.monotonic() - store.opened > _MOST_SECONDS
            os.makedirs(os.path.join(self.root, secrets.token_hex(8)))

    def drain(self, upload: Callable[[LocalStore], None]) -> None:
        """Also waits for what other processes are uploading."""
        for folder, store in self.stores().items():
            with contextlib.suppress(FileNotFoundError), LockedFile(folder, os.O_RDONLY) as file:
                file.lock()
                if os.path.isdir(folder):
                    upload(store)
                    shutil.rmtree(folder)
