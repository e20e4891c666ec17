"""Replaces a set of shards so that old and new ones never make up a whole set together."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xla_data._blocks.dataset import FileDataset
from xla_data._errors import StorageError, UsageError
from xla_data._formats.tfrecord.indexes import INDEX_ENDINGS
from xla_data._ops.contract import BaseDataset
from xla_data._parallel import in_parallel
from xla_data._storage.files import basename, redact
from xla_data._storage.store import Storage

REQUESTS_AT_ONCE = 16


class Replacement(NamedTuple):
    folder: str
    """For temporary files. Readers pass over it, and a later write removes any leftovers."""
    targets: list[str]
    """Where to write each shard."""
    clear: Callable[[], object]
    """To be called before the first shard is written."""


@contextmanager
def replacing(storage: Storage, urls: list[str], source: BaseDataset) -> Iterator[Replacement]:
    """Local shards are renamed into place at the end. A bucket's old shards must go first."""
    parent, _, name = urls[0].rpartition("/")
    folder = f"{parent}/_temporary-{name}"

    def remove(urls: list[str]) -> None:
        in_parallel(storage.remove, urls, REQUESTS_AT_ONCE)

    old = [url + ending for ending in ("", *INDEX_ENDINGS) for url in urls]

    if not folder.startswith("/"):
        _refuse_own_source(source, set(map(redact, urls)))
        try:
            yield Replacement(folder, urls, lambda: remove(old))
        finally:
            if source._layout() is not None:
                remove([file.url for file in storage.list(folder)])
        return
    targets = [f"{folder}/{number}-{basename(url)}" for number, url in enumerate(urls)]
    try:
        yield Replacement(folder, targets, lambda: None)
        if not all(map(os.path.exists, targets)):
            raise StorageError(
                f"The shards are not in {folder}, so Ray's nodes wrote them to disks of their own. "
                "Write to a bucket, or to a folder that all nodes share."
            )
        remove(old)
        for target, url in zip(targets, urls, strict=True):
            os.renames(target, url)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _refuse_own_source(source: BaseDataset, urls: set[str]) -> None:
    for file in source._files if isinstance(source, FileDataset) else ():
        if file.url in urls:
            raise UsageError(
                f"{file.url} is read by the dataset that would replace it. Write to another name."
            )
    for parent in source._parents():
        _refuse_own_source(parent, urls)
