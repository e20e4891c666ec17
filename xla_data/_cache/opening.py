"""Chooses the folder that a `CachedDataset` uses, and makes sure that it is not stale."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from xla_data._cache import freshness, manifest
from xla_data._cache.legacy import LegacyStore
from xla_data._cache.local import LocalStore
from xla_data._cache.manifest import Manifest
from xla_data._cache.remote import RemoteStore, shard_samples
from xla_data._cache.source import Source
from xla_data._cache.store import Store
from xla_data._cache.uploaded import UploadedStore
from xla_data._errors import (
    CorruptRecordError,
    NotFoundError,
    StaleCacheError,
    StorageError,
    UsageError,
    XlaDataWarning,
)
from xla_data._storage.file_cache import FileCache, default_cache
from xla_data._storage.files import is_local
from xla_data._storage.store import Storage


@dataclass(frozen=True)
class Opened:
    folder: str
    manifest: Manifest
    store: Store
    unwritable: Exception | None = None


@dataclass(frozen=True)
class Place:
    """A cache's path, and the means to reach it."""

    path: str
    storage: Storage
    file_cache: FileCache | None = None

    def open(self, folder: str, facts: Manifest) -> Opened:
        if is_local(folder):
            return Opened(folder, facts, LocalStore(folder, facts.length))
        cache = self.file_cache or default_cache()
        if facts.shard_samples is None:
            return Opened(folder, facts, UploadedStore(self.storage, cache, folder, facts.length))
        return Opened(folder, facts, RemoteStore(self.storage, cache, folder, facts))

    def open_legacy(self) -> Opened | None:
        store = LegacyStore.find(self.storage, self.path)
        return None if store is None else Opened(self.path, store.manifest(), store)

    def open_all(self) -> list[Opened]:
        found = manifest.find_all(self.storage, self.path).items()
        return [self.open(folder, manifest.read(self.storage, file)) for folder, file in found]


def open_alone(place: Place, version: str | None) -> Opened:
    """The one full cache at a path. Guessing among several could serve stale samples."""
    every = place.open_all()
    if not every and (legacy := place.open_legacy()):
        every = [legacy]
    matching = [one for one in every if version in (None, one.manifest.version)]
    listing = ", ".join(f"{one.folder} (version={one.manifest.version!r})" for one in every)
    if not matching:
        wanted = "cache" if version is None else f"cache of version {version!r}"
        others = f", only {listing}" if every else ""
        raise NotFoundError(
            f"{place.path} holds no {wanted}{others}. Check the path, or pass the source dataset "
            "and call warmup()."
        )
    if len(matching) > 1:
        raise UsageError(
            f"{place.path} holds caches of several sources: {listing}. Pass the source dataset, "
            "its version=, or one of those folders as the path."
        )
    (opened,) = matching
    # Listing a file for each sample would take minutes, so those are missed when they are read.
    if not isinstance(opened.store, LegacyStore) and not (held := opened.store.held()).all():
        raise NotFoundError(
            f"{opened.folder} holds {held.sum()} of its {len(held)} samples (the first one "
            f"missing is {held.argmin()}), so it cannot be opened with data_set=None. Pass the "
            "source dataset and call warmup()."
        )
    return opened


def open_for(place: Place, source: Source, wanted: Manifest, spot_check: bool) -> Opened:
    if os.path.isfile(place.path):
        raise UsageError(f"{place.path} is a file. Give CachedDataset the path of a folder.")
    found = manifest.find_all(place.storage, place.path)
    opened = None
    for folder in found.keys() & {place.path, wanted.folder_under(place.path)}:
        with contextlib.suppress(CorruptRecordError):  # It is written again below.
            facts = manifest.read(place.storage, found[folder])
            if facts.key == wanted.key:
                opened = place.open(folder, facts)
    others = sorted(found.keys() - {wanted.folder_under(place.path)})
    if opened is None and (legacy := place.open_legacy()):
        if (legacy.manifest.length, None) == (wanted.length, wanted.version):
            opened = dataclasses.replace(legacy, manifest=wanted)
        others.append(f"{place.path} (torch_xla's files)")
    if opened is None:
        opened, random = _begin(place, source, wanted, spot_check)
        if others:
            _warn(
                f"The dataset's length, version, files or functions are not those of "
                f"{', '.join(others)}, so it is cached afresh in {opened.folder}. Delete what you "
                "no longer need."
            )
    else:
        random = spot_check and _check(opened, source)
        opened.store.tidy()
    if random or source.dataset._is_random:
        _warn(
            f"The dataset cached in {place.path} is random, and the cache would freeze it: every "
            "epoch would see the same augmentation, and a change to the dataset could go "
            "unnoticed. Cache the steps before it, then add it with "
            "cached.map(augment, random=True)."
        )
    return opened


def _begin(place: Place, source: Source, facts: Manifest, spot_check: bool) -> tuple[Opened, bool]:
    made: tuple[bytes, ...] = ()
    facts = dataclasses.replace(facts, ragged=source.ragged(), threads=torch.get_num_threads())
    # Samples outlive a manifest that was lost or damaged.
    if (
        spot_check
        and (orphans := place.open(facts.folder_under(place.path), facts)).store.held().any()
    ):
        facts = dataclasses.replace(facts, random=_check(orphans, source))
    elif spot_check:
        probed = freshness.probe(source.payload, facts.length)
        facts = dataclasses.replace(facts, random=probed.random, probe=probed.digest)
        made = probed.payloads

    def sample_bytes() -> int:
        return len(made[0] if made else source.payload(0) if facts.length else b"")

    return create(place, facts, sample_bytes), bool(facts.random)


def create(place: Place, facts: Manifest, sample_bytes: Callable[[], int]) -> Opened:
    folder = facts.folder_under(place.path)
    if not is_local(folder):
        size = shard_samples(place.storage.list(folder, "0-"), sample_bytes)
        facts = dataclasses.replace(facts, shard_samples=size)
    try:
        facts = manifest.establish(place.storage, folder, facts)
    except (OSError, StorageError) as error:
        return dataclasses.replace(place.open(folder, facts), unwritable=error)
    return place.open(folder, facts)


def _check(opened: Opened, source: Source) -> bool:
    """Raises if the cache is stale; else tells whether the source is random."""
    facts = opened.manifest
    if isinstance(opened.store, LegacyStore):
        stored = freshness.choose(np.ones(facts.length, bool))
        if not any(opened.store.peek(stored)):
            stored = freshness.choose(opened.store.held())
    else:
        stored = freshness.choose(opened.store.held())
    if len(stored):
        finding = freshness.compare(source.payload, opened.store, stored, facts.threads)
        what = None if finding.changed is None else f"sample {finding.changed}"
    else:
        finding = freshness.probe(source.payload, facts.length)
        comparable = facts.probe is not None and facts.threads == torch.get_num_threads()
        what = "the first or last sample" if comparable and facts.probe != finding.digest else None
    if what is None or (finding.random and facts.random is not False):
        return finding.random or bool(facts.random)
    cause = "the source has become random" if finding.random else "the source has changed"
    raise StaleCacheError(
        f"{opened.folder} is stale: {what} is not what it was when cached, so {cause}. Pass a new "
        "version= to cache it afresh, or delete that folder. If the difference does not matter, "
        "pass spot_check=False."
    )


def _warn(message: str) -> None:
    warnings.warn(message, XlaDataWarning, stacklevel=4)
