"""A cache in a bucket: each object holds a fixed run of indices, so hosts need not coordinate.

Objects cannot grow. A host therefore gathers a shard's samples in a local spool, and uploads it
when the last one is in. The order gives a shard to one rank, so that is the usual end. A shard that
several hosts share is finished through pieces: at the end of a pass each uploads what it has and
then takes in the others', so whichever comes last sees them all.
"""

import contextlib
import os
import random
import re
import secrets
import shutil
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from xla_data._cache import segment
from xla_data._cache.locality import Locality
from xla_data._cache.manifest import Manifest
from xla_data._cache.remote_segments import Segments
from xla_data._cache.segment import CONTENTS, SEGMENT
from xla_data._cache.spool import Spool
from xla_data._cache.store import Damage, Found, Mask, Store, T
from xla_data._errors import StorageError
from xla_data._native import _core
from xla_data._ops.dataset import Dataset, Lookahead, Upcoming
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._storage.file_cache import FileCache, cache_root
from xla_data._storage.files import StoredFile, basename, join
from xla_data._storage.store import Storage

SHARD_BYTES = 64 << 20
_PIECE = ".part"
_NAME = re.compile(r"0-(\d+)-(\d+)-(\d+)-\w+(\.seg|\.part)")
"""The first index, the one past the last, and how many times the shard was repaired."""
_OPEN_SPOOLS = 1024


def shard_samples(stored: list[StoredFile], sample_bytes: Callable[[], int]) -> int:
    """A power of two, so that hosts which measure a little differently still agree."""
    names = [name for file in stored if (name := _NAME.fullmatch(basename(file.url)))]
    if full := [size for name in names if (size := int(name[2]) - int(name[1])).bit_count() == 1]:
        return max(full)
    return 1 << max(SHARD_BYTES // (sample_bytes() + segment.FRAMING), 1).bit_length() - 1


class RemoteStore(Store):
    shard_samples: int

    def __init__(self, storage: Storage, cache: FileCache, folder: str, manifest: Manifest) -> None:
        assert manifest.shard_samples is not None
        self._arguments = storage, cache, folder, manifest
        self._storage, self._folder, self._manifest = storage, folder, manifest
        self._cache = cache
        self.shard_samples = manifest.shard_samples
        self._edges = np.append(np.arange(0, manifest.length, self.shard_samples), manifest.length)
        self._spool_root = os.path.join(cache_root(), "filling", manifest.id)
        self._spools: dict[int, Spool] = {}
        self._uploaded: dict[int, StoredFile] = {}
        self._is_uploaded = np.zeros(len(self._edges) - 1, bool)
        self._pieces: dict[int, dict[str, StoredFile]] = {}
        self._damaged: set[int] = set()
        self._being_replaced: dict[int, StoredFile] = {}
        self._view: tuple[Segments, Indices] | None = None
        self._listed = False
        # By the nominal size of a shard, which does not change as the cache fills.
        self._locality = Locality(np.diff(self._edges), cache._limit // SHARD_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, self._arguments

    def stored(self) -> Mask:
        if not self._is_uploaded.all():
            self._list()
        stored = np.repeat(self._is_uploaded, np.diff(self._edges))
        for shard in self._spooled():
            spool = self._spool(shard)
            stored[spool.indices] |= spool.store.stored()
        return stored

    def missing(self, indices: Indices, *, look: bool = False) -> Mask:
        if look:
            self._look(indices, again=True)
        return ~self._is_uploaded[indices // self.shard_samples]

    def read_all(self, indices: Indices, consume: Callable[[_core.Selection], T]) -> T | None:
        if self.missing(indices).any():
            return None
        segments, positions = self._locate(indices)
        return segments.read_all(positions, consume)

    def read_each(self, indices: Indices) -> list[Found]:
        self._look(indices)
        found = self._read(indices, Segments.read_each)
        if damaged := [row for row, one in enumerate(found) if isinstance(one, Damage)]:
            self._list(np.unique(indices[damaged] // self.shard_samples).tolist())
            found = self._read(indices, Segments.read_each)  # Someone may have repaired it.
            self._damaged.update(int(indices[r]) for r in damaged if isinstance(found[r], Damage))
        return found

    def append(self, indices: Indices, payloads: list[bytes]) -> None:
        for index in self._damaged.intersection(indices.tolist()):
            self._reopen(index // self.shard_samples)
            self._damaged.discard(index)
        self._look(indices)
        shards = indices // self.shard_samples
        for shard in np.unique(shards[self.missing(indices)]).tolist():
            rows = np.flatnonzero(shards == shard)
            spool = self._spool(shard)
            try:
                spool.store.append(indices[rows], [payloads[row] for row in rows])
            except FileNotFoundError:
                continue  # Another process has just uploaded the shard.
            if spool.store.stored().all():
                self._upload(shard)

    def flush(self) -> None:
        if not (shards := self._spooled()):
            return
        # So that hosts which get here together finish different ones.
        random.SystemRandom().shuffle(shards)
        self._list(shards)
        for shard in self._unfinished(shards):
            self._upload(shard)
        self._list(self._unfinished(shards))
        for shard in self._unfinished(shards):
            if self._take_in_pieces(shard):
                self._upload(shard)

    def merge_parts(self) -> None:
        self._list()
        for shard in self._unfinished(list(self._pieces)):
            self._take_in_pieces(shard)

    def clean_up(self) -> None:
        files = self._storage.list(self._folder, "0-")
        self._learn(files)
        self._unfinished(self._spooled())
        spent = [
            piece.url
            for shard, pieces in self._pieces.items()
            for piece in pieces.values()
            if _repairs(piece) <= _repairs(self._uploaded.get(shard))
        ]
        if self._is_uploaded.all():  # Until then, a table's segment may be on its way.
            urls = {file.url for file in files}
            tables = (url for url in urls if url.endswith(CONTENTS))
            spent += [url for url in tables if url.removesuffix(CONTENTS) + SEGMENT not in urls]
            with contextlib.suppress(OSError):
                os.rmdir(self._spool_root)
        with contextlib.suppress(StorageError):
            for url in spent:
                self._storage.remove(url)

    def lock_folder(self) -> str:
        os.makedirs(self._spool_root, exist_ok=True)
        return self._spool_root

    def order(self, request: OrderRequest, source: Dataset | None) -> Order | None:
        return self._locality.order(request, source)

    def lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        if not self._is_uploaded.all():
            self._list()
        if not self._uploaded:
            return None
        segments, shifts = self._segments()

        def positions(batch: int) -> Indices | None:
            if (indices := upcoming(batch)) is None:
                return None
            shift = shifts[indices // self.shard_samples]
            return (indices - shift)[shift >= 0]

        return self._locality.lookahead(segments.shards, positions)

    def _read(
        self, indices: Indices, read: Callable[[Segments, Indices, Indices], list[Found]]
    ) -> list[Found]:
        found: dict[int, Found] = {}
        lacking = self.missing(indices)
        if len(uploaded := indices[~lacking]):
            segments, positions = self._locate(uploaded)
            found.update(zip(uploaded.tolist(), read(segments, uploaded, positions), strict=True))
        shards = indices // self.shard_samples
        for shard in np.unique(shards[lacking]).tolist():
            asked = indices[shards == shard]
            pairs = zip(asked.tolist(), self._spool(shard).store.read_each(asked), strict=True)
            found.update(pair for pair in pairs if isinstance(pair[1], bytes))
        return [found.get(index) for index in indices.tolist()]

    def _locate(self, indices: Indices) -> tuple[Segments, Indices]:
        segments, shifts = self._segments()
        if (shifts[indices // self.shard_samples] < 0).any():
            segments, shifts = self._segments(renew=True)
        return segments, indices - shifts[indices // self.shard_samples]

    def _segments(self, renew: bool = False) -> tuple[Segments, Indices]:
        """The uploaded shards, and for each shard its first index less its first position."""
        view = self._view
        if view is None or renew or (self._is_uploaded.all() and (view[1] < 0).any()):
            uploaded = dict(self._uploaded)
            shards = sorted(uploaded)
            files, counts = [uploaded[shard] for shard in shards], np.diff(self._edges)[shards]
            segments = Segments(self._storage, self._cache, files, counts.tolist())
            shifts = np.full(len(self._is_uploaded), -1)
            shifts[shards] = self._edges[shards] - segments.firsts[:-1]
            view = self._view = segments, shifts
        return view

    def _look(self, indices: Indices, again: bool = False) -> None:
        """Asks the bucket about these samples' shards, unless this process just has."""
        shards = np.unique(indices[self.missing(indices)] // self.shard_samples).tolist()
        spools = {shard: self._spools.get(shard) for shard in shards}
        stale = [shard for shard, spool in spools.items() if not (spool and spool.is_current())]
        self._list(shards if again else stale)
        for shard in self._unfinished(stale):
            self._spools.pop(shard, None)
            with contextlib.suppress(OSError, StorageError):  # Neither may stop a read.
                self._take_in_pieces(shard)

    def _list(self, shards: list[int] | None = None) -> None:
        if shards == []:
            return
        prefixes = ["0-"]
        if self._listed and shards and len(shards) <= 2 + len(self._edges) // 200:
            prefixes = [self._stem(shard) for shard in shards]
        for prefix in prefixes:
            self._learn(self._storage.list(self._folder, prefix))
        self._listed = True

    def _learn(self, files: Iterable[StoredFile]) -> None:
        for file in files:
            name = _NAME.fullmatch(basename(file.url))
            shard = int(name[1]) // self.shard_samples if name else len(self._edges)
            if shard >= len(self._is_uploaded) or self._stem(shard) not in file.url:
                continue
            known = self._uploaded.get(shard)
            if file.url.endswith(_PIECE):
                self._pieces.setdefault(shard, {})[basename(file.url)] = file
            elif _repairs(file) > _repairs(self._being_replaced.get(shard, known)) or (
                known and known.url == file.url and known != file
            ):
                self._uploaded[shard] = file
                self._view = None if known else self._view
                self._being_replaced.pop(shard, None)
                self._is_uploaded[shard] = True

    def _stem(self, shard: int) -> str:
        return f"0-{self._edges[shard]:012d}-{self._edges[shard + 1]:012d}-"

    def _spooled(self) -> list[int]:
        with contextlib.suppress(OSError):
            return sorted(int(name) for name in os.listdir(self._spool_root) if name.isdigit())
        return []

    def _spool(self, shard: int) -> Spool:
        if (spool := self._spools.get(shard)) is None:
            folder = os.path.join(self._spool_root, str(shard))
            made = Spool(folder, *self._edges[shard : shard + 2].tolist())
            spool = self._spools.setdefault(shard, made)
            for old in list(self._spools)[:-_OPEN_SPOOLS]:
                self._spools.pop(old, None)
        return spool

    def _unfinished(self, shards: list[int]) -> list[int]:
        """Those not uploaded. The others' spools have no more use, and are removed."""
        for shard in shards:
            if self._is_uploaded[shard]:
                self._spools.pop(shard, None)
                shutil.rmtree(os.path.join(self._spool_root, str(shard)), ignore_errors=True)
        return [shard for shard in shards if not self._is_uploaded[shard]]

    def _take_in_pieces(self, shard: int) -> bool:
        """Tells whether the spool is complete."""
        spool = self._spool(shard)
        for name, piece in list(self._pieces.get(shard, {}).items()):
            if not spool.noted(name):
                with contextlib.suppress(FileNotFoundError):  # This host has just finished it.
                    spool.take_in(self._read_if_there(piece))
                    spool.note(name)
        return bool(spool.store.stored().all())

    def _reopen(self, shard: int) -> None:
        """Puts the sound samples of a damaged shard back in a spool, to be uploaded anew."""
        if self._is_uploaded[shard]:
            file = self._being_replaced[shard] = self._uploaded[shard]
            self._is_uploaded[shard] = False
            self._spools.pop(shard, None)
            self._spool(shard).take_in(self._read_if_there(file))

    def _read_if_there(self, file: StoredFile) -> bytes:
        """Whoever finishes a shard deletes its pieces, at any time after we listed them."""
        try:
            return self._storage.read(file)
        except StorageError:
            if self._storage.find(file.url) is not None:
                raise
            return b""

    def _upload(self, shard: int) -> None:
        """Uploads the spool: as the shard if it is complete, else as a piece if it has grown."""
        spool = self._spool(shard)
        with spool.locked() as there:
            size = f"{spool.store.stored().sum()}.shared"
            if spool.store.stored().all():
                self._list([shard])
            elif spool.noted(size):
                return
            if not there or not self._unfinished([shard]):
                return
            indices, payloads = spool.contents()
            repairs = _repairs(self._being_replaced.get(shard)) + 1
            name = f"{self._stem(shard)}{repairs:03d}-{secrets.token_hex(4)}"
            if len(indices) == len(spool.indices):
                self._put(
                    name + CONTENTS, segment.frame_entries(segment.entries_for(indices, payloads))
                )
                self._put(name + SEGMENT, _core.frame(payloads))
                self._list([shard])
                self._unfinished([shard])
                for piece in self._pieces.pop(shard, {}).values():
                    self._storage.remove(piece.url)
            elif payloads:
                self._put(name + _PIECE, _core.frame(payloads))
                spool.note(name + _PIECE)
                spool.note(size)

    def _put(self, name: str, data: bytes) -> None:
        with self._storage.writer(join(self._folder, name)) as file:
            file.write(data)


def _repairs(file: StoredFile | None) -> int:
    name = file and _NAME.fullmatch(basename(file.url))
    return int(name[3]) if name else -1
