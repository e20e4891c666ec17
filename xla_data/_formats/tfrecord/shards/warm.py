"""Fills a cache before training starts."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from xla_data._formats.tfrecord.copies import Copies
from xla_data._formats.tfrecord.index.build import SCANS_AT_ONCE, Stopped
from xla_data._formats.tfrecord.index.index_set import IndexSet
from xla_data._formats.tfrecord.index.store import IndexStore
from xla_data._parallel import in_parallel
from xla_data._progress import progress
from xla_data._storage.file_cache import CacheFullError, FileCache
from xla_data._storage.files import PathLike
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage


def warm(
    paths: Paths,
    cache: FileCache | None = None,
    *,
    index_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """Indexes the files, and caches as many of the remote or compressed ones as there is room for.

    Gives the numbers of "files" and "records", of files "in_place" (which need no copy), "cached"
    and "no_room", and the "bytes" of the cached ones.
    """
    storage = Storage(storage_options)
    files, copies = storage.resolve(paths), Copies(storage, cache)
    indexes = IndexSet(files, copies, IndexStore(storage, index_dir))
    slots = [
        slot
        for slot, file in enumerate(files)
        if not file.is_local or indexes.summary(slot).compressed
    ]
    stop = threading.Event()

    def watch(*_: object) -> None:
        if stop.is_set():
            raise Stopped

    def fetch(slot: int) -> None:
        with (
            contextlib.suppress(CacheFullError),
            copies.fetch(files[slot], indexes.copy_size(slot), watcher=watch),
        ):
            indexes.exact(slot)
        advance(files[slot].size)

    # Any more would evict the first of them.
    wanted = [(copies.key(files[s]), indexes.summary(s).data_bytes) for s in slots]
    fitting = slots[: copies.cache._count_fitting(wanted)]
    with progress("Caching", sum(files[slot].size for slot in fitting), in_bytes=True) as advance:
        in_parallel(fetch, fitting, SCANS_AT_ONCE, stop)
    sizes = [size for key, size in wanted if copies.cache._has(key)]
    return {
        "files": len(files),
        "records": int(indexes.counts.sum()),
        "in_place": len(files) - len(slots),
        "cached": len(sizes),
        "no_room": len(slots) - len(sizes),
        "bytes": sum(sizes),
    }
