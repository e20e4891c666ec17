"""Random access to the records of TFRecord files."""

import functools
import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from xla_data._blocks.dataset import FileDataset
from xla_data._errors import CorruptRecordError, UsageError, XlaDataError, XlaDataWarning
from xla_data._formats.tfrecord.failures import DAMAGE, explain
from xla_data._formats.tfrecord.features import Features
from xla_data._formats.tfrecord.format import DAMAGED, TFRecordFormat
from xla_data._formats.tfrecord.indexes import TFRecordIndexes
from xla_data._formats.tfrecord.inference import feature_names
from xla_data._formats.tfrecord.parser import Parser
from xla_data._native import _core
from xla_data._ops.collate import collate
from xla_data._ops.contract import ReadBatches
from xla_data._ops.indices import end_to_end
from xla_data._ops.rng import RngKey
from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage
from xla_data._timing import count, stage

OnDamage = Literal["raise", "skip"]

_Result = TypeVar("_Result")

# A stand-in from the same file needs no other download.
_TRIES_IN_FILE = 8
_TRIES = 64


class TFRecordDataset(FileDataset):
    """The records of TFRecord files, plain or compressed, local or remote, in sorted file order.

    Args:
        paths: A file, folder, glob, `name@N`, brace range, or a list of them.
        features: What to parse, by name. Without it, a sample holds every feature that is set.
        cache: Where remote or compressed blocks go. None is the default cache.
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
        storage = Storage(storage_options)
        files = storage.resolve(paths)
        format = self._configure(storage, files, features, on_damage)
        indexes = TFRecordIndexes(storage, files, format, cache, index_dir)
        indexes.find_facts()
        self._open(indexes)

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
        format = self._configure(storage, files, features, on_damage)
        indexes = TFRecordIndexes(storage, files, format, cache, index_dir)
        for number, rows in enumerate(counts):
            indexes.claim(number, rows)
        # Finding any record may take a download of its whole file, so a file goes to one host.
        self._open(indexes, by_file=True)
        return self

    def _configure(
        self,
        storage: Storage,
        files: Sequence[StoredFile],
        features: Features | None,
        on_damage: OnDamage,
    ) -> TFRecordFormat:
        if on_damage not in ("raise", "skip"):
            raise UsageError(f"on_damage must be 'raise' or 'skip', not {on_damage!r}.")
        self._parser = Parser(features, functools.partial(feature_names, storage, files))
        self._skips = on_damage == "skip"
        self._reported: set[int] = set()
        return TFRecordFormat(self._parser, self._skips)

    @property
    def _collates_like_torch(self) -> bool:
        return self._parser.collates_like_torch

    def _shard_counts(self) -> Indices:
        return self._table.counts

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._read(indices, self._parser.samples)

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        if self._parser.stacks:
            return self._read(indices, self._parser.batch)
        return collate(self._samples(indices, rng_key))

    def _batches(self, batches: Sequence[Indices], rng_key: RngKey) -> list[Any]:
        if not self._reads_many:
            return super()._batches(batches, rng_key)
        parse = functools.partial(self._parser.batches, list(map(len, batches)))
        return self._read(end_to_end(batches), parse)

    @property
    def _reads_many(self) -> bool:
        return self._parser.stacks

    def _joint_reader(self, others: Sequence[Any]) -> ReadBatches | None:
        parser = self._parser
        if not parser.stacks or not all(
            isinstance(other, TFRecordDataset) and other._parser.features == parser.features
            for other in others
        ):
            return None
        everything, readers = [self, *others], [other._reader for other in others]
        size = sum(len(each) * each._row_bytes for each in everything)
        row_bytes = size / max(sum(map(len, everything)), 1)

        def read(batches: Sequence[Indices]) -> list[Any]:
            indices, sizes = end_to_end(batches), list(map(len, batches))
            with stage("read"):
                parse = functools.partial(parser.batches, sizes)
                result = self._reader.read_joined(readers, indices, parse)
            count("bytes_read", round(len(indices) * row_bytes))
            return result

        return read

    def _read(self, indices: Indices, parse: Callable[[_core.Selection], _Result]) -> _Result:
        try:
            return self._read_rows(indices, parse)
        except _core.RecordError as error:
            if not self._skips:
                raise self._explain(error, indices) from None
        chosen, tries = indices, Counter[int]()
        while True:
            try:
                result = self._read_rows(chosen, parse)
            except _core.RecordError as error:
                failure = self._explain(error, chosen)
                if self._diagnose(error, chosen)[0] not in DAMAGE:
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
        file, record = self._locate(index)
        records, pick = int(self._table.counts[file]), derive_seed(index, attempt)
        if attempt < _TRIES_IN_FILE and records > 1:
            return index - record + (record + 1 + pick % (records - 1)) % records
        return pick % len(self)

    def _report(self, index: int, failure: Exception) -> None:
        file, _ = self._locate(index)
        if file not in self._reported:
            self._reported.add(file)
            warnings.warn(
                f"{failure} Another record takes its place, as with any more damage in this file.",
                XlaDataWarning,
                stacklevel=2,
            )

    def _explain(self, error: _core.RecordError, indices: Indices) -> XlaDataError:
        return explain(*self._diagnose(error, indices))

    def _diagnose(
        self, error: _core.RecordError, indices: Indices
    ) -> tuple[str, str, str, int, int]:
        """The code and its detail, the file's URL, the record's number there, and its offset."""
        row, code, detail = error.args
        number, record = self._locate(int(indices[row]))
        file, offsets = self._files[number], self._reader.offsets(number)
        doubtful = code in (*DAMAGE, "misplaced") and self._table.in_place[number]
        if doubtful and (now := self._indexes.copies.storage.find(file.url)) != file:
            how = "was cut short" if now and now.size < file.size else "was written again"
            code, detail = "changed", f"it {how}"
        if code == "misplaced" and self._meta(number) == DAMAGED:
            code = "truncated" if offsets[record + 1] == offsets[-1] else "length_crc"
        return code, detail, file.url, record, int(offsets[record])

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"kind": "tfrecord"}

    def _fingerprint(self) -> str:
        """Stored caches and length indexes rely on this exact value."""
        versions = json.dumps([(file.url, file.size, file.version) for file in self._files])
        parts = hashlib.sha256(versions.encode()).hexdigest(), self._parser.fingerprint, self._skips
        return hashlib.sha256(repr(parts).encode()).hexdigest()
