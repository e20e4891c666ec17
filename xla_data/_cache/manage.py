"""What `xla-data cache` does with the folders of a `CachedDataset`. Results are JSON-safe."""

import dataclasses
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xla_data._cache import manifest
from xla_data._cache.codec.decode import inflate
from xla_data._cache.codec.encode import deflate
from xla_data._cache.folders import CachePath, Opened
from xla_data._cache.store import Damage, Found, Store
from xla_data._cache.torch_xla_store import TorchXlaStore
from xla_data._errors import NotFoundError, StaleCacheError
from xla_data._order.order import Indices
from xla_data._progress import progress
from xla_data._storage.files import PathLike, normalize
from xla_data._storage.store import Storage

Options = Mapping[str, Any] | None
_READ_BYTES = 32 << 20


def describe(path: PathLike, storage_options: Options = None) -> list[dict[str, Any]]:
    """One row for each cache at `path`; none if it is not such a folder."""
    place = CachePath(normalize(path), Storage(storage_options))
    return [_row(place, opened) for opened in _every(place)]


def verify(path: PathLike, storage_options: Options = None) -> list[dict[str, Any]]:
    """Reads every sample. Each row gains the indices that are "damaged" and a count "missing"."""
    place = CachePath(normalize(path), Storage(storage_options))
    rows = []
    for opened in _every(place):
        row = _row(place, opened)
        damaged = [
            index
            for indices, found in _read(opened.store, opened.store.stored(), "Verifying")
            for index, one in zip(indices.tolist(), found, strict=True)
            if not isinstance(one, bytes)
        ]
        rows.append({**row, "damaged": damaged, "missing": row["samples"] - row["stored"]})
    return rows


def convert(
    source: PathLike,
    destination: PathLike | None = None,
    *,
    compress: bool = False,
    storage_options: Options = None,
) -> dict[str, Any]:
    """Copies a folder of torch_xla's into our format, beside its files unless told where.

    It deletes nothing, and a second run does only what the first left undone.
    """
    storage = Storage(storage_options)
    legacy = TorchXlaStore.find(storage, normalize(source))
    if legacy is None:
        raise NotFoundError(
            f"{normalize(source)} has no METADATA file, so it is not a folder of torch_xla's "
            "CachedDataset. Check the path."
        )
    place = CachePath(normalize(destination or source), storage)
    stored = legacy.stored()
    opened = _target(
        place,
        legacy,
        dataclasses.replace(legacy.manifest(), compress=compress, id=secrets.token_hex(8)),
    )
    damaged: dict[int, str] = {}
    for indices, found in _read(legacy, stored & ~opened.store.stored(), "Converting"):
        payloads = [one for one in found if isinstance(one, bytes)]
        sound = np.array([isinstance(one, bytes) for one in found])
        opened.store.append(indices[sound], list(map(deflate, payloads)) if compress else payloads)
        pairs = zip(indices.tolist(), found, strict=True)
        damaged |= {index: one.reason for index, one in pairs if isinstance(one, Damage)}
    opened.store.flush()
    row = _row(place, opened)
    return {
        **row,
        "damaged": list(damaged),
        "missing": int((~stored & ~opened.store.stored()).sum()),
        "reason": next(iter(damaged.values()), None),
    }


def _target(place: CachePath, legacy: TorchXlaStore, facts: manifest.Manifest) -> Opened:
    from_before = [one for one in place.open_all() if one.manifest.key == facts.key]
    if not from_before:
        first = legacy.read_each(np.flatnonzero(legacy.stored())[:1])
        size = len(first[0]) if first and isinstance(first[0], bytes) else 1 << 16
        opened = place.create(facts, lambda: size)
        if opened.unwritable is not None:
            raise opened.unwritable
        return opened
    (opened,) = from_before
    shared = np.flatnonzero(opened.store.stored() & legacy.stored())[:4]
    for ours, theirs in zip(opened.store.read_each(shared), legacy.read_each(shared), strict=True):
        if isinstance(ours, bytes) and isinstance(theirs, bytes) and inflate(ours) != theirs:
            raise StaleCacheError(
                f"{opened.folder} holds other samples than {legacy.folder}. Convert into another "
                "folder."
            )
    return opened


def _every(place: CachePath) -> list[Opened]:
    return [one for one in [*place.open_all(), place.open_torch_xla()] if one]


def _row(place: CachePath, opened: Opened) -> dict[str, Any]:
    files = place.storage.list(opened.folder, recursive=True)
    legacy = isinstance(opened.store, TorchXlaStore)
    return {
        "folder": opened.folder,
        "format": "torch_xla" if legacy else f"xla_data {manifest.FORMAT}",
        "version": opened.manifest.version,
        "samples": opened.manifest.length,
        "stored": int(opened.store.stored().sum()),
        "bytes": sum(file.size for file in files if file.url.endswith(".pt") == legacy),
    }


def _read(store: Store, which: Any, doing: str) -> Iterator[tuple[Indices, list[Found]]]:
    rest, size = np.flatnonzero(which), 1
    with progress(doing, len(rest)) as advance:
        while len(rest):
            indices, rest = rest[:size], rest[size:]
            found = store.read_each(indices)
            yield indices, found
            advance(len(indices))
            largest = max((len(one) for one in found if isinstance(one, bytes)), default=1 << 20)
            size = max(1, min(_READ_BYTES // largest, 4 * size, 4096))
