"""Indexes files ahead of training, here or on a Ray cluster: the work of `xla-data index`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from xla_data._errors import UsageError
from xla_data._executors.parallel_map import parallel_map
from xla_data._formats.tfrecord.copies import Copies
from xla_data._formats.tfrecord.index.build import SCANS_AT_ONCE, IndexTask
from xla_data._formats.tfrecord.index.index_set import IndexSet
from xla_data._formats.tfrecord.index.store import IndexStore
from xla_data._formats.tfrecord.index.text import render
from xla_data._parallel import in_parallel
from xla_data._progress import progress
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile, basename, join
from xla_data._storage.store import Storage


def publish(
    storage: Storage,
    files: Sequence[StoredFile],
    *,
    cache: FileCache | None = None,
    index_dir: PathLike | None = None,
    text: bool = False,
    force: bool = False,
    on_ray: bool = False,
) -> dict[str, Any]:
    """Stores an index for each file, and reports on them. Text indexes are never relied on here.

    With `text`, a `.index` file is written too: in `index_dir`, or else beside each plain file.
    """
    files = list(dict.fromkeys(files))
    copies, store = Copies(storage, cache), IndexStore(storage, index_dir, strict=True)
    if text and store.index_dir is not None:
        name, times = Counter(basename(file.url) for file in files).most_common(1)[0]
        if times > 1:
            raise UsageError(
                f"{times} files are named {name}, so their text indexes would overwrite each "
                "other. Index one folder at a time, each with its own --index-dir."
            )
    if force:
        in_parallel(store.remove, files, SCANS_AT_ONCE)
    scanned = _scan_on_ray(files, copies, store) if on_ray else set()
    indexes = IndexSet(files, copies, store, trust_text=False)

    def finish(slot: int) -> dict[str, Any]:
        # Reading all of a published index finds damage that its header does not show.
        file, index, text_url = files[slot], indexes.exact(slot), None
        if text and not index.compressed:
            place = join(store.index_dir, basename(file.url)) if store.index_dir else file.url
            with storage.writer(text_url := place + ".index") as stream:
                stream.write(render(index.offsets))
        return {
            "url": file.url,
            "records": index.summary.records,
            "bytes": file.size,
            "compressed": index.compressed,
            "scanned": slot in scanned or slot in indexes.scanned,
            "text_index": text_url,
        }

    rows = in_parallel(finish, range(len(files)), SCANS_AT_ONCE)
    return {"records": int(indexes.counts.sum()), "index_dir": store.folder, "files": rows}


def _scan_on_ray(files: list[StoredFile], copies: Copies, store: IndexStore) -> set[int]:
    lacking = in_parallel(lambda file: store.load(file) is None, files, SCANS_AT_ONCE)
    slots = [slot for slot in range(len(files)) if lacking[slot]]
    # The nodes only read. Their disks are not the ones that training will use.
    task = IndexTask(copies, fill_cache=False)
    with (
        progress("Indexing", sum(files[slot].size for slot in slots), in_bytes=True) as advance,
        closing(parallel_map(task, [files[slot] for slot in slots], "ray")) as results,
    ):
        for slot, index in zip(slots, results, strict=True):
            store.save(files[slot], index)
            advance(files[slot].size)
    return set(slots)
