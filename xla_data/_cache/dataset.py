"""`CachedDataset`: reads what is stored, and computes and stores the rest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from xla_data._arguments import ExecutorName
from xla_data._cache import manifest, warmup
from xla_data._cache.codec import stack
from xla_data._cache.codec.decode import decode, inflate
from xla_data._cache.codec.encode import deflate
from xla_data._cache.codec.layout import Layout
from xla_data._cache.codec.unstack import unstack, unstacks
from xla_data._cache.folders import CachePath
from xla_data._cache.opening import Options, open_alone, open_for
from xla_data._cache.source import Source
from xla_data._cache.store import Damage, Found
from xla_data._cache.torch_xla_store import TorchXlaStore
from xla_data._cache.warn_once import WarnOnce
from xla_data._cache.watch import SourceWatch
from xla_data._errors import CorruptRecordError, NotFoundError, StorageError, UsageError, printable
from xla_data._fingerprint.digest import fingerprint
from xla_data._fingerprint.keys import survey
from xla_data._native import _core
from xla_data._ops.dataset import Dataset
from xla_data._ops.error_context import describe
from xla_data._ops.indices import end_to_end
from xla_data._ops.lookahead import Lookahead, Upcoming, joined, translated
from xla_data._ops.rng import NO_EPOCH, RngKey
from xla_data._order import blocks
from xla_data._order.choice import choose_order
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._order.released import CACHE_LANES
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, normalize
from xla_data._storage.store import Storage
from xla_data._timing import count, stage


class CachedDataset(Dataset):
    """Stores each sample of `data_set` under `path` on first use, and reads it from there after.

    Args:
        data_set: Any map-style dataset, or None to open a full cache alone.
        path: A folder, local or such as `gs://bucket/folder`. Processes and hosts may share it.
        max_files_per_folder: Accepted for torch_xla's sake; samples are packed into segments.
        compress: Whether to deflate new samples. None follows the cache, and is off for a new one.
        version: Part of the key. Required where the source reads from a server or the like.
        freeze: Whether to accept a random source, and keep one draw of each sample.
        spot_check: Whether opening recomputes a few samples, to catch what the key cannot see.
        cache: The `FileCache` that holds local copies when `path` is remote.
        storage_options: For the remote file system.
    """

    def __init__(
        self,
        data_set: Any,
        path: PathLike,
        max_files_per_folder: int = 1000,
        compress: bool | None = None,
        *,
        version: Any = None,
        freeze: bool = False,
        spot_check: bool = True,
        cache: FileCache | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if compress not in (None, True, False):
            raise UsageError(f"compress must be True, False or None, not {compress!r}.")
        if freeze not in (True, False):
            raise UsageError(f"freeze must be True or False, not {freeze!r}.")
        if not isinstance(cache, FileCache | None):
            raise UsageError(f"cache must be a FileCache(path, limit) or None, not {cache!r}.")
        version = manifest.version_text(version)
        self._source = None if data_set is None else Source(data_set)
        self._storage = Storage(storage_options)
        place = CachePath(normalize(path), self._storage, cache)
        if self._source is None:
            opened, self._watch = open_alone(place, version), SourceWatch()
        else:
            options = Options(version, bool(compress), spot_check, freeze)
            found = survey(self._source.dataset._fingerprint, self._storage)
            opened = open_for(place, self._source, found, options)
            self._watch = SourceWatch(self._source.dataset, found.code_digest)
        self._folder, self._manifest, self._store = opened.folder, opened.manifest, opened.store
        self._created_at = opened.created if isinstance(opened.store, TorchXlaStore) else None
        self._rules = opened.manifest.collate
        self._compress = opened.manifest.compress if compress is None else bool(compress)
        self._last_layout: Layout | None = None
        """Of the last batch, if one gather could have made it: the guess for the next."""
        self._writable = True
        self._has_manifest = opened.unwritable is None
        self._write_warning, self._damage_warning = WarnOnce(), WarnOnce()
        if opened.unwritable is not None:
            self._stop_writing(opened.unwritable)

    def __len__(self) -> int:
        return self._manifest.length

    def __repr__(self) -> str:
        return f"<CachedDataset of {len(self)} samples in {printable(self._folder)}>"

    def warmup(
        self,
        *,
        executor: ExecutorName = "auto",
        num_workers: int | None = None,
    ) -> None:
        """Computes and stores every sample that is missing. Run it again after an interruption.

        Args:
            executor: "auto" takes processes for Python code and threads for native code.
            num_workers: By default one for each core, or for each CPU of the Ray cluster.
        """
        self._watch.check()
        if not self._has_manifest:  # The disk was full or absent when the cache was opened.
            manifest.write(self._storage, self._folder, self._manifest)
            self._has_manifest = self._writable = True
        warmup.run(self._folder, self._store, self._source, self._compress, executor, num_workers)

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        self._watch.check()
        with stage("read"):
            payloads = self._payloads(indices, self._store.read_each(indices))
        with stage("collate"):
            return list(map(decode, payloads))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        gathered = self._gathered([indices])
        return self._with_ragged(self._collated(indices)) if gathered is None else gathered[0]

    def _batches(self, batches: Sequence[Indices], rng_key: RngKey) -> list[Any]:
        return self._gathered(batches) or super()._batches(batches, rng_key)

    @property
    def _reads_many(self) -> bool:
        return not self._compress

    def _gathered(self, batches: Sequence[Indices]) -> list[Any] | None:
        """By one native call, if every sample is stored and has the last batch's layout."""
        layout, sizes = self._last_layout, list(map(len, batches))
        if layout is None or not all(sizes):
            return None
        indices = end_to_end(batches)
        with stage("read"):
            columns = self._store.read_all(indices, lambda s: stack.gather(s, layout, indices))
            if columns is None:
                return None
            count("cache_hits", len(indices))
            return list(map(self._with_ragged, stack.stack(columns, layout, sizes, self._rules)))

    def _with_ragged(self, batch: Any) -> Any:
        for key in self._manifest.ragged:
            if key in batch and isinstance(batch[key], torch.Tensor):
                batch[key] = list(batch[key].unbind())
        return batch

    def _collated(self, indices: Indices) -> Any:
        with stage("read"):
            guess = self._last_layout
            found = self._store.read_each(indices)
            if guess is not None and found and not any(found):
                batch = self._fill_whole(indices, guess)
                if batch is not None:
                    return batch
            # Misses pass through their payloads too, so that they cannot differ from hits.
            payloads = self._payloads(indices, found)
            layout = stack.shared_layout(payloads, self._rules)
            self._last_layout = None if self._compress else layout
            if layout is None:
                return stack.collate_each(payloads, self._rules)
            columns = stack.gather(_core.Selection.of_payloads(payloads), layout, indices)
            assert columns is not None
            return stack.stack(columns, layout, [len(indices)], self._rules)[0]

    def _payloads(self, indices: Indices, stored: list[Found]) -> list[bytes]:
        """In plain form."""
        wanted = indices.tolist()
        found = dict(zip(wanted, stored, strict=True))
        ready = {index: inflate(one) for index, one in found.items() if isinstance(one, bytes)}
        missing = [index for index in found if index not in ready]
        count("cache_hits", len(wanted) - len(missing))
        if missing:
            count("cache_misses", len(missing))
            for index in missing:
                self._allow_miss(index, found[index])
            ready.update(zip(missing, self._fill(np.array(missing, np.int64)), strict=True))
        return [ready[index] for index in wanted]

    def _allow_miss(self, index: int, damage: Found) -> None:
        if isinstance(damage, Damage):
            what = f"Cached sample {index} is damaged: {damage.reason}."
            if self._source is None:
                raise CorruptRecordError(
                    f"{what} Open the cache with its source dataset and read that sample, which "
                    "recomputes it, or copy the cache again."
                )
            self._damage_warning.warn(f"{what} It is recomputed, as any others will be.")
        elif self._source is None:
            raise NotFoundError(
                f"Sample {index} is not stored in {self._folder}, and there is no source to "
                "compute it from. Open the cache with its source dataset and call warmup()."
            )

    def _fill(self, indices: Indices) -> list[bytes]:
        assert self._source is not None
        payloads = self._source.payloads(indices)
        self._save(indices, payloads)
        return payloads

    def _fill_whole(self, indices: Indices, layout: Layout) -> Any:
        """The source's own batch, stored on its way by; None where samples must be made instead."""
        if self._source is None or not (self._source.reads_batches and unstacks(layout)):
            return None
        batch = self._source.dataset._batch(indices, NO_EPOCH)
        runs = unstack(batch, layout, indices)
        if runs is None:
            self._source.reads_batches = False  # Or every batch might be computed twice.
            return None
        count("cache_misses", len(indices))
        for run in runs:
            self._save(*run)
        return batch

    def _save(self, indices: Indices, payloads: list[bytes]) -> None:
        if self._writable:
            try:
                stored = list(map(deflate, payloads)) if self._compress else payloads
                self._store.append(indices, stored)
            except (OSError, StorageError) as error:
                self._stop_writing(error)

    def _stop_writing(self, error: Exception) -> None:
        self._writable = False
        self._write_warning.warn(
            f"Cannot write to the cache {self._folder}: {str(error).rstrip('.')}. Training goes "
            "on, and samples that are not stored yet come from the source in every epoch."
        )

    @property
    def _runs_python(self) -> bool:
        if isinstance(self._store, TorchXlaStore):
            return True
        source = self._source
        return source is not None and source.dataset._runs_python and not self._store.stored().all()

    @property
    def _shapes_vary(self) -> bool:
        return self._source is not None and self._source.dataset._shapes_vary

    def _origin(self, index: int) -> str | None:
        return describe(self._source and self._source.dataset, index)

    def _identity(self) -> dict[str, Any]:
        return self._manifest.identity

    def _content_digest(self) -> str | None:
        if self._manifest.content is None and self._source is not None:
            return self._source.dataset._content_digest()
        return self._manifest.content

    def _fingerprint(self) -> str:
        facts = self._manifest
        # Frozen samples are those of this very cache, and so are any whose key says too little.
        keyed = facts.key_version > 1 and not facts.random
        return fingerprint(
            "cached", facts.key, facts.fingerprint if keyed else (facts.id, self._created_at)
        )

    def _user_objects(self) -> list[Any]:
        return [] if self._source is None else self._source.dataset._user_objects()

    def _layout(self) -> BlockLayout | None:
        if (layout := self._store.layout()) is not None:
            return layout
        if self._source is None:
            return self._manifest.source_layout(local=True)
        return self._source.dataset._layout()

    def _order(self, request: OrderRequest) -> Order | None:
        """The same whether the cache is full or not, since a run may resume after it has filled."""
        saved_kind = request.shuffle and request.saved and request.saved.get("kind")
        if saved_kind == CACHE_LANES:
            return self._store.released_order(request)
        layout = self._store.layout()
        if self._source is not None and (layout is None or saved_kind != blocks.KIND):
            if request.indices == "aliases":  # The store has no place for those.
                request = replace(request, indices="repeats")
            order = self._source.dataset._order(request)
            if layout is None or (order and order.settings()["kind"] != blocks.KIND):
                return order
        return choose_order(request, self._layout(), self._shard_counts)

    def _shard_counts(self) -> Indices:
        return (
            super()._shard_counts()
            if self._source is None
            else self._source.dataset._shard_counts()
        )

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        self._watch.check()
        source = self._source
        if source is None or isinstance(self._store, TorchXlaStore) or self._store.stored().all():
            self._flush()  # What a killed run left on this host.
            return self._store.lookahead(upcoming)

        misses = translated(upcoming, lambda indices: indices[self._store.missing(indices)])

        def both_sides() -> Iterator[Lookahead | None]:
            yield self._store.lookahead(upcoming)
            yield source.dataset._lookahead(misses)

        return joined(both_sides(), at_close=self._flush)

    def _flush(self) -> None:
        if self._writable:
            try:
                self._store.flush()
            except (OSError, StorageError) as error:
                self._stop_writing(error)
