"""What a cache's folder says about itself, and how the folders under a path are found.

Each version of a source has a folder of its own, named by its key, so a change starts afresh and
deletes nothing.
"""

import base64
import contextlib
import dataclasses
import hashlib
import json
import secrets
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xla_data._cache.codec.stack import Rules
from xla_data._errors import CorruptRecordError, StorageError, UsageError
from xla_data._native import _core
from xla_data._order.layout import BlockLayout
from xla_data._storage.files import StoredFile, basename, join
from xla_data._storage.store import Storage

FORMAT = 1
KEY_VERSION = 2
NAME = "cache.json"
_PREFIX = "cache-"


@dataclass(frozen=True)
class Manifest:
    length: int
    version: str | None
    fingerprint: str | None
    identity: dict[str, Any]
    collate: Rules
    ragged: list[str] = field(default_factory=list)
    """Keys whose rows the source never stacks, even when their shapes happen to agree."""
    compress: bool = False
    random: bool | None = None
    """Whether the source was found to be random; None if that was not looked into."""
    content: str | None = None
    """The source's `_content_digest`."""
    threads: int | None = None
    """Torch's, in the process that made the cache."""
    shard_samples: int | None = None
    """Of a cache made in a bucket: about how many samples fill a segment."""
    blocks: str | None = None
    """Of a remote source, from `pack_blocks`. The shuffle follows them, with or without it."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    """Tells this cache from one that is later made in its place."""
    key_version: int = 1
    """With 1, the key covers neither a foreign source nor the files that code opens."""

    @property
    def key(self) -> str:
        facts = [self.length, self.version, self.fingerprint]
        facts += [self.key_version] * (self.key_version > 1)
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def folder_under(self, path: str) -> str:
        return join(path, _PREFIX + self.key)

    def source_layout(self, *, local: bool) -> BlockLayout | None:
        if self.blocks is None:
            return None
        words = np.frombuffer(zlib.decompress(base64.b64decode(self.blocks)), "<i8")
        counts, sizes = words.reshape(2, -1).copy()
        return BlockLayout(counts, sizes, local=local)


def pack_blocks(layout: BlockLayout | None) -> str | None:
    """None unless the blocks are remote, and each is a run of indices."""
    if layout is None or layout.local or layout.stored is not None:
        return None
    words = np.concatenate([layout.counts, layout.sizes]).astype("<i8")
    return base64.b64encode(zlib.compress(words.tobytes())).decode()


def version_text(version: Any) -> str | None:
    if version is None or isinstance(version, str):
        return version
    try:
        return json.dumps(version, sort_keys=True)
    except TypeError:
        raise UsageError(
            f"version={version!r:.80} cannot be stored. Pass a string, a number, or a list or "
            "dict of those."
        ) from None


def find_all(storage: Storage, path: str) -> dict[str, StoredFile]:
    """The manifests at `path` or one level below it, by folder."""
    own = storage.find(join(path, NAME))
    below = [
        file
        for file in storage.list(path, _PREFIX, recursive=True)
        if basename(file.url) == NAME and file.url.count("/") == join(path, NAME).count("/") + 1
    ]
    return {file.url.removesuffix("/" + NAME): file for file in [own, *below] if file}


def read(storage: Storage, file: StoredFile) -> Manifest:
    damaged = CorruptRecordError(
        f"{file.url} is damaged. Open the cache with its source dataset, which writes that file "
        "again and keeps the samples, or delete its folder."
    )
    try:
        facts = json.loads(_latest(storage, file))
        number, checksum = facts["format"], facts.pop("crc32c", None)
        newer = number > FORMAT
    except (ValueError, TypeError, KeyError):
        raise damaged from None
    # A checksum that fits our own number shows that it is the number that was damaged.
    if newer and checksum != _checksum({**facts, "format": FORMAT}):
        raise UsageError(
            f"{file.url} is in cache format {number}, and this xla_data reads up to {FORMAT}. "
            "Upgrade xla-data, or give CachedDataset another path."
        )
    if checksum != _checksum(facts):
        raise damaged
    names = facts.keys() & {known.name for known in dataclasses.fields(Manifest)}
    return Manifest(**{name: facts[name] for name in names})


def _latest(storage: Storage, file: StoredFile) -> bytes:
    """Where a store cannot refuse a second writer, each rank that starts may replace the file."""
    while True:
        try:
            return storage.read(file)
        except StorageError:
            newer = storage.find(file.url)
            if newer is None or newer == file:
                raise
            file = newer


def write(storage: Storage, folder: str, manifest: Manifest) -> None:
    with storage.writer(join(folder, NAME)) as file:
        file.write(_encode(manifest))


def establish(storage: Storage, folder: str, manifest: Manifest) -> Manifest:
    """Writes the manifest unless a sound one is there by now, and gives the one that counts.

    Ranks start together, and must agree on the `id`, which names a host's unfinished work.
    """
    url = join(folder, NAME)
    if (stored := storage.find(url)) is None:
        try:
            with storage.first_writer(url) as file:
                file.write(_encode(manifest))
            return manifest
        except StorageError:
            if (stored := storage.find(url)) is None:
                raise
    with contextlib.suppress(CorruptRecordError):
        if (theirs := read(storage, stored)).key == manifest.key:
            return theirs
    write(storage, folder, manifest)
    return manifest


def _encode(manifest: Manifest) -> bytes:
    facts = {"format": FORMAT, **dataclasses.asdict(manifest)}
    return json.dumps({**facts, "crc32c": _checksum(facts)}, indent=1).encode() + b"\n"


def _checksum(facts: dict[str, Any]) -> int:
    return _core.crc32c(json.dumps(facts, sort_keys=True).encode())
