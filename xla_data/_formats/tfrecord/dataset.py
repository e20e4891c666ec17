"""Random access to the records of TFRecord files."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from xla_data._errors import CorruptRecordError, UsageError, XlaDataWarning
from xla_data._formats.tfrecord.features import Features
from xla_data._formats.tfrecord.parser import Parser
from xla_data._formats.tfrecord.shards import ShardSet
from xla_data._native import _core
from xla_data._ops.collate import collate
from xla_data._ops.dataset import Dataset, Lookahead, RngKey, Upcoming
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._order.permutation import derive_seed
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage
from xla_data._timing import count

OnDamage = Literal["raise", "skip"]

_Result = TypeVar("_Result")

# A stand-in from the same file needs no other download.
_TRIES_IN_FILE = 8
_TRIES = 64


class TFRecordDataset(Dataset):
    """The records of TFRecord files, plain or compressed, local or remote, in sorted file order.

    Args:
        paths: A file, folder, glob, `name@N`, brace range, or a list of them.
        features: What to parse, by name. Without it, a sample holds every feature that is set.
        cache: Where copies of remote or compressed files go. None is the default cache.
        index_dir: A folder, local or remote, in which indexes are looked for and published.
            Without it they stay in this host's cache folder.
        storage_options: For fsspec or gcsfs.
        on_damage: "skip" puts another record in place of a damaged one, with a warning, and
            counts it in the loader's `stats()`. The length stays the same on every rank.
    """

    def __init__(
        self,
        paths: Paths,
        features: Features | None = None,
        *,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_damage: OnDamage = "raise",
    ) -> None:
        self._configure(features, on_damage)
        storage = Storage(storage_options)
        self._shards = ShardSet(
            storage, storage.resolve(paths), cache, index_dir=index_dir, skip_damage=self._skips
        )

    @classmethod
    def _with_counts(
        cls,
        files: Sequence[StoredFile],
        counts: Sequence[int],
        features: Features | None,
        *,
        storage: Storage,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        on_damage: OnDamage = "raise",
    ) -> "TFRecordDataset":
        """Scans nothing now. Each file is indexed, and held to its count, when it is first read."""
        self = cls.__new__(cls)
        self._configure(features, on_damage)
        self._shards = ShardSet(
            storage, files, cache, index_dir=index_dir, counts=counts, skip_damage=self._skips
        )
        return self

    def _configure(self, features: Features | None, on_damage: OnDamage) -> None:
        if on_damage not in ("raise", "skip"):
            raise UsageError(f"on_damage must be 'raise' or 'skip', not {on_damage!r}.")
        self._parser = Parser(features)
        self._skips = on_damage == "skip"
        self._reported: set[int] = set()

    def __len__(self) -> int:
        return len(self._shards)

    def __repr__(self) -> str:
        files = self._shards.files
        where = files[0].url if len(files) == 1 else f"{len(files)} files"
        return f"<TFRecordDataset of {len(self)} records in {where}>"

    @property
    def _collates_like_torch(self) -> bool:
        return self._parser.collates_like_torch

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._read(indices, self._parser.samples)

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        if self._parser.stacks:
            return self._read(indices, self._parser.batch)
        return collate(self._samples(indices, rng_key))

    def _read(self, indices: Indices, parse: Callable[[_core.Selection], _Result]) -> _Result:
        if not self._skips:
            return self._shards.read(indices, parse)
        chosen, tries = indices, Counter[int]()
        while True:
            try:
                result = self._shards.read_unexplained(chosen, parse)
            except _core.RecordError as error:
                failure = self._shards.explain(error, chosen)
                if not self._shards.is_damage(error, chosen):
                    raise failure from None
                row = error.args[0]
                if tries[row] == _TRIES:
                    raise CorruptRecordError(
                        f"{failure} The {_TRIES} other records tried in its place are damaged too, "
                        "which is more than on_damage='skip' passes over."
                    ) from None
                self._report(int(chosen[row]), failure)
                chosen = chosen.copy()
                chosen[row] = self._stand_in(int(indices[row]), tries[row])
                tries[row] += 1
            else:
                if tries:
                    count("skipped_records", len(tries))
                return result

    def _stand_in(self, index: int, attempt: int) -> int:
        """Depends on nothing but the index, so every rank, batch size and resumed run agrees."""
        slot, record = self._shards.locate(index)
        records, pick = int(self._shards.counts[slot]), derive_seed(index, attempt)
        if attempt < _TRIES_IN_FILE and records > 1:
            return index - record + (record + 1 + pick % (records - 1)) % records
        return pick % len(self)

    def _report(self, index: int, failure: Exception) -> None:
        slot, _ = self._shards.locate(index)
        if slot not in self._reported:
            self._reported.add(slot)
            warnings.warn(
                f"{failure} Another record takes its place, as with any more damage in this file.",
                XlaDataWarning,
                stacklevel=2,
            )

    def _origin(self, index: int) -> str:
        return self._shards.origin(index)

    def _shard_counts(self) -> Indices:
        return self._shards.counts

    def _identity(self) -> dict[str, Any]:
        return {"kind": "tfrecord", **self._shards.identity()}

    def _fingerprint(self) -> str:
        parts = (self._shards.fingerprint(), self._parser.fingerprint, self._skips)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _order(self, request: OrderRequest) -> Order | None:
        return self._shards.order(request)

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return self._shards.lookahead(upcoming)
