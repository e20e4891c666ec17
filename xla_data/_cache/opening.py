"""Chooses the folder that a `CachedDataset` uses, and makes sure that it is not stale."""

import contextlib
import os
import warnings
from dataclasses import dataclass, replace

import torch

from xla_data._cache import checks
from xla_data._cache.adoption import adopt
from xla_data._cache.folders import CachePath, Opened
from xla_data._cache.manifest import KEY_VERSION, Manifest, pack_blocks
from xla_data._cache.source import Source
from xla_data._cache.torch_xla_store import TorchXlaStore
from xla_data._errors import (
    CorruptRecordError,
    NotFoundError,
    StaleCacheError,
    UsageError,
    XlaDataWarning,
)
from xla_data._fingerprint.keys import Survey
from xla_data._fingerprint.opened import files_opened_besides


@dataclass(frozen=True)
class Options:
    version: str | None
    compress: bool
    spot_check: bool
    freeze: bool


def open_alone(place: CachePath, version: str | None) -> Opened:
    """The one full cache at a path. Guessing among several could serve stale samples."""
    every = place.open_all()
    if not every and (legacy := place.open_torch_xla()):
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
    if not isinstance(opened.store, TorchXlaStore) and not (stored := opened.store.stored()).all():
        raise NotFoundError(
            f"{opened.folder} holds {stored.sum()} of its {len(stored)} samples (the first one "
            f"missing is {stored.argmin()}), so it cannot be opened with data_set=None. Pass the "
            "source dataset and call warmup()."
        )
    return opened


def open_for(place: CachePath, source: Source, found: Survey, options: Options) -> Opened:
    """The cache under this source's key, an older one that agrees with it, or a new one."""
    if os.path.isfile(place.path):
        raise UsageError(f"{place.path} is a file. Give CachedDataset the path of a folder.")
    dataset = source.dataset
    _require_version(source, found, options)
    wanted = Manifest(
        len(dataset),
        options.version,
        found.digest,
        dataset._identity(),
        source.rules,
        compress=options.compress,
        threads=torch.get_num_threads(),
        key_version=KEY_VERSION,
    )
    opened = _under_key(place, wanted)
    others: list[str] = []
    with contextlib.ExitStack() as stack:
        if opened is None and found.opens_files and options.version is None:
            others = stack.enter_context(files_opened_besides(found.files))
        random = _is_random(source, found, opened, options.spot_check)
    if random and not options.freeze:
        raise UsageError(
            f"{dataset!r} is random or changes with the epoch, and a cache would freeze it: every "
            "epoch would see the same augmentation. Cache the steps before the random one, and add "
            "that with cached.map(augment, random=True). To keep one draw of each sample, pass "
            "freeze=True."
        )
    if opened is None:
        unnamed = [f"files that it does not name, such as {path}" for path in others]
        found = replace(found, unknown=found.unknown or _files_in_records(source, found) + unnamed)
        _require_version(source, found, options)
        wanted = replace(wanted, random=random)
        opened = _adopted(place, source, found, wanted) or _create(place, source, wanted)
    if options.spot_check and not options.freeze:
        _spot_check(opened, source, found)
    opened.store.clean_up()
    facts = replace(opened.manifest, collate=wanted.collate, identity=wanted.identity)
    return replace(opened, manifest=facts)


def _is_random(source: Source, found: Survey, opened: Opened | None, probe: bool) -> bool | None:
    """None if that was not looked into."""
    if source.dataset._is_random or found.random or source.follows_epochs():
        return True
    if opened is not None and opened.manifest.random is not None:
        return opened.manifest.random
    return checks.is_random(source, found) if probe or found.may_draw else None


def _require_version(source: Source, found: Survey, options: Options) -> None:
    if found.unknown and options.version is None:
        raise UsageError(
            f"{source.dataset!r} reads from {found.unknown[0]}, so the cache cannot tell when its "
            'samples change. Pass version=, such as version="1", and change it with the data.'
        )


def _files_in_records(source: Source, found: Survey) -> list[str]:
    """Finding every path that is stored in records would take a pass over all of them."""
    return [
        f"the files that its records name in {key!r}"
        for key, path in (source.paths_in_records() if found.opens_files else ())
        if key in found.constants and os.path.abspath(path) not in map(os.path.abspath, found.files)
    ]


def _under_key(place: CachePath, wanted: Manifest) -> Opened | None:
    for folder in (wanted.folder_under(place.path), place.path):
        with contextlib.suppress(CorruptRecordError):  # `_create` writes it again.
            opened = place.find(folder)
            if opened and opened.manifest.key == wanted.key:
                return opened
    return None


def _adopted(place: CachePath, source: Source, found: Survey, wanted: Manifest) -> Opened | None:
    others = place.manifests()
    others.pop(wanted.folder_under(place.path), None)
    for folder, file in others.items():
        with contextlib.suppress(CorruptRecordError):
            if adopt(place.storage, old := place.open(folder, file), source, found, wanted):
                return old
    if torch_xla := place.open_torch_xla():
        if adopt(place.storage, torch_xla, source, found, wanted):
            return torch_xla
        if (torch_xla.manifest.length, None) == (wanted.length, wanted.version):
            raise _stale(place.path, "torch_xla's files there were made from another dataset")
    if others or torch_xla:
        warnings.warn(
            f"The dataset's data, files, code or version are not those of "
            f"{', '.join(others) or place.path}, so it is cached afresh in "
            f"{wanted.folder_under(place.path)}. Delete what you no longer need.",
            XlaDataWarning,
            stacklevel=4,
        )
    return None


def _create(place: CachePath, source: Source, wanted: Manifest) -> Opened:
    content, blocks = source.dataset._content_digest(), pack_blocks(source.dataset._layout())
    facts = replace(wanted, ragged=source.ragged(), content=content, blocks=blocks)
    return place.create(facts, lambda: checks.sample_bytes(source))


def _spot_check(opened: Opened, source: Source, found: Survey) -> None:
    """For what no key can see, such as an upgraded library."""
    if isinstance(opened.store, TorchXlaStore):  # Listing a file for each sample takes minutes.
        indices = checks.spread(opened.manifest.length, min(opened.manifest.length, 5))
    else:
        indices = checks.spot_check_indices(opened.store.stored())
    changed = checks.first_change(source, found, opened.store, [indices], opened.manifest.threads)
    if changed is not None:
        raise _stale(
            opened.folder,
            f"sample {changed} is not what it was when cached, so the source has changed or is "
            "random",
        )


def _stale(folder: str, cause: str) -> StaleCacheError:
    return StaleCacheError(
        f"{folder} is stale: {cause}. Pass a new version= to cache it afresh, or delete the folder."
    )
