"""What a file format tells `FileDataset`: where its rows lie, and how to read them.

Listing, stored indexes, downloads, inflating, the cache, the order and resuming are the library's.
There are two kinds of format:

    RecordFormat   each row is a run of bytes (lines, tar members, token windows)
    Format         rows come in blocks that are decoded whole (row groups, record batches)

A format pickles, and is called from many threads at once. It need not catch anything: an exception
from any of its methods reaches the user with the file's name and, from `read`, the row.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from xla_data._errors import CorruptRecordError, XlaDataError
from xla_data._native import _core
from xla_data._storage.data_files import DataFiles
from xla_data._storage.inflate import Compression

Integers = NDArray[np.int64]
Batch = Mapping[str, Any] | list[Any]
"""A dict of columns, or a list of samples. Lists are collated, except the columns of a format that
overrides `read_samples`."""

_Self = TypeVar("_Self", bound="BaseFormat")


class DataFile(io.BufferedIOBase):
    """A seekable binary file, wherever it is stored, with any compression undone.

    A header or footer costs only its own bytes. Reading on through a remote file brings all of it
    into the cache, where it serves the first epoch.
    """

    url: str
    version: str
    """With `url`, a key for anything that a format remembers about the file."""

    @property
    def size(self) -> int:
        """After inflating."""
        raise NotImplementedError

    def chunks(self) -> Iterator[bytes]:
        """The whole file from its start, in large pieces: the fastest way to scan it."""
        raise NotImplementedError

    def local_path(self) -> str:
        """The whole file on this host, for a library that takes only paths. Valid until closed."""
        raise NotImplementedError

    def sibling(self, name: str) -> "DataFile | None":
        """The file of this base name in the same folder, if there is one.

        An index made with a sibling's help is not stored, since the sibling may change.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class RecordIndex:
    """Row i is the bytes `offsets[i]:offsets[i + 1]`. A `range` suits rows of one size."""

    offsets: Sequence[int] | Integers
    meta: Any = None
    """Small JSON-safe facts about the file, such as its schema."""


@dataclass(frozen=True)
class BlockInfo:
    rows: int
    ranges: Sequence[tuple[int, int]]
    """The (start, stop) of each run of bytes that the block needs. Nothing else is downloaded."""
    meta: Any = None
    """Small JSON-safe facts for `decode` and `load`, such as the row group's number."""
    decoded_bytes: int | None = None
    """About how much `decode` gives, where that is not the size of the ranges."""


@dataclass(frozen=True)
class BlockIndex:
    blocks: Sequence[BlockInfo]
    meta: Any = None
    """Small JSON-safe facts about the file, such as its schema."""


class Records(Protocol):
    """The bytes of a batch's rows. Iterating gives each as `bytes`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[bytes]: ...

    def joined(self) -> NDArray[np.uint8]:
        """All rows end to end in a new, aligned array, without an object for each."""

    @property
    def files(self) -> Integers:
        """For each row, the number of its file: a place in what `combine` was given."""

    @property
    def selection(self) -> _core.Selection:
        """The rows as the C++ core takes them."""


class RowError(Exception):
    """Raised by a format to blame one row. The user gets a `kind` that names the file and row.

    `row` counts through the batch in `read`, through the block in `decode` and `load`, and through
    the file in `index`. `cause` says what is wrong and what to do.
    """

    def __init__(self, row: int, cause: str, kind: type[XlaDataError] = CorruptRecordError) -> None:
        super().__init__(row, cause, kind)
        self.row, self.cause, self.kind = row, cause, kind


class BaseFormat:
    """What both kinds of format may override."""

    files = DataFiles("data")
    """Which files of a folder or a glob count, as in `DataFiles("CSV", (".csv",))`."""

    runs_python = True
    """Whether `read` mostly holds the GIL, so that worker processes beat threads."""

    def compression(self, head: bytes, url: str) -> Compression | None:
        """What wraps a file with this start, if any: "gzip", "zlib", "zstd", "xz" or "bzip2"."""
        if head.startswith(b"\x1f\x8b\x08"):
            return "gzip"
        if head.startswith(b"\xfd7zXZ\0"):
            return "xz"
        if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
            return "bzip2"
        # Text can start with zlib's two magic bytes, so the name must agree.
        if head.startswith(b"\x78") and url.lower().endswith((".zlib", ".zz")):
            return "zlib"
        # A zstd file may start with a skippable frame, as those of pzstd do.
        skippable = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
        return "zstd" if skippable or head.startswith(b"\x28\xb5\x2f\xfd") else None

    def index_key(self) -> str | None:
        """Text that changes whenever `index` or `decode` would give another result for a file.

        With None, the format's code and attributes are the key, so any edit indexes again.
        """
        return None

    def combine(self: _Self, files: Sequence[tuple[str, Any]]) -> _Self:
        """The format that will read these files, given the URL and the index's `meta` of each.

        This is the place to settle one schema, or to raise where two files conflict. Files with
        equal `meta` share one object. Leave `self` unchanged, since it may serve other datasets.
        """
        return self

    def describe(self, row: int, meta: Any) -> str:
        """What error messages call this row of a file, such as "line 7"."""
        return f"row {row}"


class RecordFormat(BaseFormat, ABC):
    """A format whose rows are runs of bytes. The library groups them into blocks."""

    whole_files = False
    """Whether each file is one row. Then `index` is not called and nothing is inflated."""

    framed = False
    """Whether rows are TFRecord records, whose checksums are checked and framing is removed."""

    @abstractmethod
    def index(self, file: DataFile) -> RecordIndex:
        """Called once for each version of a file. The result is stored and shared."""

    @abstractmethod
    def read(self, records: Records) -> Batch:
        """Called once for each batch."""

    def read_samples(self, records: Records) -> Batch:
        """Called in place of `read` where single samples are wanted."""
        return self.read(records)


class Format(BaseFormat, ABC):
    """A format whose rows come in blocks, each of which is fetched and decoded whole."""

    @abstractmethod
    def index(self, file: DataFile) -> BlockIndex:
        """Called once for each version of a file. The result is stored and shared."""

    def decode(self, info: BlockInfo, file: DataFile) -> Iterable[bytes | memoryview]:
        """Slow work on a block, done once on each host: the pieces go to the cache, end to end.

        `info.ranges` of `file` are already fetched. Unless overridden, it gives just those bytes.
        """
        for start, stop in info.ranges:
            file.seek(start)
            yield file.read(stop - start)

    def load(self, info: BlockInfo, data: memoryview) -> Any:
        """The block as `read` wants it, from what `decode` gave. Each process calls it.

        `data` is read-only and usually mapped, so views of it cost no memory.
        """
        return data

    @abstractmethod
    def read(self, blocks: Sequence[Any], which: Integers, rows: Integers) -> Batch:
        """Called once for each batch, whose i-th sample is row `rows[i]` of `blocks[which[i]]`."""

    def read_samples(self, blocks: Sequence[Any], which: Integers, rows: Integers) -> Batch:
        """Called in place of `read` where single samples are wanted."""
        return self.read(blocks, which, rows)
