"""`FileDataset`: random access to the rows of files in any format, wherever they are stored."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from xla_data._blocks.copies import Copies, stamped
from xla_data._blocks.decoded import BlockReader
from xla_data._blocks.digest import checksum, sampled_digest
from xla_data._blocks.failures import explained
from xla_data._blocks.fetcher import Plan
from xla_data._blocks.format import BaseFormat, Format, RecordFormat, RowError
from xla_data._blocks.indexes import Indexes, format_key
from xla_data._blocks.lookahead import BlockLookahead
from xla_data._blocks.records import BatchRecords, RecordReader
from xla_data._blocks.table import Table
from xla_data._errors import StorageError, UsageError, XlaDataError, printable
from xla_data._fingerprint.keys import code_fingerprint
from xla_data._native import _core
from xla_data._ops.columns import as_batch, as_samples, check_rows
from xla_data._ops.dataset import Dataset
from xla_data._ops.lookahead import Lookahead, Upcoming
from xla_data._ops.rng import RngKey
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile, basename
from xla_data._storage.indexes import IndexStore
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage
from xla_data._timing import count, stage

_DEFAULT_READ_SAMPLES = (Format.read_samples, RecordFormat.read_samples)


class FileDataset(Dataset):
    """The rows of files, plain or compressed, local or remote, in sorted file order.

    Args:
        paths: A file, folder, glob, `name@N`, brace range, or a list of them.
        format: A `Format` or a `RecordFormat`, which says where rows lie and how to read them.
        cache: Where remote, compressed or decoded blocks go. None is the default cache.
        index_dir: A folder, local or remote, in which indexes are looked for and published.
            Without it they stay in this host's cache folder.
        storage_options: For fsspec or gcsfs.
    """

    def __init__(
        self,
        paths: Paths | Sequence[StoredFile],
        format: Format | RecordFormat,
        *,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(format, Format | RecordFormat):
            raise UsageError(
                f"format must be an instance of a subclass of xla_data.Format or RecordFormat, "
                f"not {format!r:.80}."
            )
        storage = Storage(storage_options)
        files = listed(storage, paths, format)
        indexes = Indexes(
            files, Copies(storage, cache, format, files), IndexStore(storage, index_dir)
        )
        if not getattr(format, "whole_files", False):
            indexes.find_facts()
        self._open(indexes)

    def _open(self, indexes: Indexes, *, by_file: bool = False) -> None:
        self._indexes, self._files = indexes, indexes.files
        self._table = Table(indexes, by_file=by_file)
        metas = [(file.url, self._meta(number)) for number, file in enumerate(self._files)]
        self._format: Any = indexes.copies.format.combine(metas)
        """The format as `combine` settled it for these files."""
        if not isinstance(self._format, BaseFormat):
            name = type(indexes.copies.format).__name__
            raise UsageError(f"{name}.combine must return a format, not {self._format!r:.80}.")
        self._decode_key = ""
        if isinstance(self._format, Format):
            self._decode_key = _digest(
                [format_key(indexes.copies.format), format_key(self._format)]
            )
        self._row_bytes = int(self._table.sizes.sum()) / max(len(self), 1)
        self._plan = Plan()
        self._reader = self._new_reader()

    def _new_reader(self) -> Any:
        if isinstance(self._format, Format):
            return BlockReader(
                self._indexes, self._table, self._plan, self._format, self._decode_key
            )
        return RecordReader(self._indexes, self._table, self._plan)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reader = self._new_reader()

    def __len__(self) -> int:
        return self._table.length

    def __repr__(self) -> str:
        where = self._files[0].url if len(self._files) == 1 else f"{len(self._files)} files"
        return f"<{type(self).__name__} of {len(self)} records in {printable(where)}>"

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        if not len(indices):
            return []
        return as_samples(self._read_with(self._format.read_samples, indices), len(indices))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        batch = self._read_with(self._format.read, indices) if len(indices) else []
        # A format that gives samples apart has chosen the form of its batches itself.
        finished = type(self._format).read_samples not in _DEFAULT_READ_SAMPLES
        return batch if finished and isinstance(batch, Mapping) else as_batch(batch)

    def _documents(self, indices: Indices, rng_key: RngKey) -> Any:
        read = getattr(self._format, "_read_documents", None)
        return self._read_with(read, indices) if read else self._batch(indices, rng_key)

    def _read_rows(self, indices: Indices, consume: Callable[..., Any]) -> Any:
        """`consume` of a `RecordFormat`'s selection, or of a `Format`'s (blocks, which, rows).

        A record that cannot be read raises `_core.RecordError`.
        """
        with stage("read"):
            result = self._reader.read(indices, consume)
        # By the mean size, which is exact over an epoch: true sizes would cost a pass in Python.
        count("bytes_read", round(len(indices) * self._row_bytes))
        return result

    def _read_with(self, method: Callable[..., Any], indices: Indices) -> Any:
        failed = False

        def consume(*rows: Any) -> Any:
            nonlocal failed
            if isinstance(self._format, RecordFormat):
                rows = (BatchRecords(rows[0], self._table, indices),)
            try:
                return method(*rows)
            except Exception as error:
                failed = not isinstance(error, _core.RecordError)
                raise

        try:
            result = self._read_rows(indices, consume)
        except _core.RecordError as error:
            raise self._explain(error, indices) from None
        except RowError as error:
            raise explained(error, self._format, self._origin(int(indices[error.row]))) from None
        except Exception as error:
            if not failed or isinstance(error, XlaDataError):
                raise
            # Whichever half of the batch holds the row to blame raises in turn.
            for half in np.array_split(indices, 2) if len(indices) > 1 else ():
                self._read_with(method, half)
            place = "the batch of " * (len(indices) > 1) + self._origin(int(indices[0]))
            failure = explained(error, self._format, place)
            raise failure from (None if failure is error else error)
        check_rows(result, len(indices), f"{type(self._format).__name__}.{method.__name__}")
        return result

    def _explain(self, error: _core.RecordError, indices: Indices) -> XlaDataError:
        row, code, detail = error.args
        cause = {"gone": "no longer exists", "io": f"cannot be read: {detail}"}.get(code)
        return StorageError(
            f"{self._origin(int(indices[row]))}: the file {cause or 'changed after it was listed'}"
            f"{f' ({detail or code})' * (not cause)}. Leave files unchanged while they are read, "
            "and make the dataset again."
        )

    def _locate(self, index: int) -> tuple[int, int]:
        """The file's place in `_files`, and the row's number in that file."""
        file = int(self._table.firsts.searchsorted(index, "right")) - 1
        return file, index - int(self._table.firsts[file])

    def _meta(self, file: int) -> Any:
        facts = self._indexes.facts.get(file)
        return facts and facts.meta

    def _origin(self, index: int) -> str:
        file, row = self._locate(index)
        if getattr(self._format, "whole_files", False):
            return self._files[file].url
        return f"{self._files[file].url}, {self._format.describe(row, self._meta(file))}"

    @property
    def _runs_python(self) -> bool:
        return bool(self._format.runs_python)

    def _shard_counts(self) -> Indices:
        return np.diff(self._table.blocks.edges)

    def _layout(self) -> BlockLayout:
        return self._table.layout()

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return None if self._reader.has_all() else BlockLookahead(self._reader, upcoming)

    def _identity(self) -> dict[str, Any]:
        """Leaves out folders and versions, which differ between copies of the same data."""
        facts = {"files": len(self._files), "records": len(self)}
        return {"kind": "files", **facts, "names_and_sizes": self._names_and_sizes}

    @functools.cached_property
    def _names_and_sizes(self) -> str:
        names = [(basename(file.url), file.size) for file in self._files]
        return _digest([names, self._table.counts.tolist()])[:16]

    def _content_digest(self) -> str | None:
        return self._sampled_bytes

    @functools.cached_property
    def _sampled_bytes(self) -> str:
        return sampled_digest(self._indexes)

    @functools.cached_property
    def _checksum(self) -> str:
        return checksum(self._indexes)

    def _fingerprint(self) -> str:
        versions = [(file.url, file.size, stamped(file).version) for file in self._files]
        files = _digest([versions, self._table.counts.tolist()])
        return code_fingerprint("files", files, self._indexes.copies.format)


def listed(storage: Storage, paths: Any, format: BaseFormat) -> list[StoredFile]:
    """The files that `paths` name, unless they are such files already."""
    if isinstance(paths, list) and paths and isinstance(paths[0], StoredFile):
        return paths
    return storage.resolve(paths, format.files)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
