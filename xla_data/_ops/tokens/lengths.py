"""The length index: how many tokens each document has, measured once and stored.

The file is a header of magic, version, CRC-32 of the rest and count, then a uint32 per document,
all little-endian.
"""

import struct
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from xla_data._errors import SchemaError, UsageError
from xla_data._fingerprint.keys import storage_key
from xla_data._ops.dataset import Dataset
from xla_data._ops.error_context import name_sample
from xla_data._ops.foreign import ForeignDataset
from xla_data._ops.rng import NO_EPOCH
from xla_data._ops.tokens.documents import Columns, Documents, Name, TokenSpec
from xla_data._order.order import Indices
from xla_data._order.packing import Lengths
from xla_data._progress import progress
from xla_data._storage.files import PathLike
from xla_data._storage.indexes import IndexStore
from xla_data._storage.store import Storage

VERSION = 1
_MAGIC = b"XDLENGTH"
_HEADER = struct.Struct("<8sIIQ")
_BATCH = 512


@dataclass(frozen=True)
class MeasuredDocuments:
    """A source of documents, with the length of each."""

    source: Dataset
    spec: TokenSpec
    lengths: Lengths
    url: str | None

    def namer(self, indices: Indices) -> Name:
        return partial(_name, self.source, indices)

    def columns(self, documents: Documents, indices: Indices) -> Columns:
        """A document of another length would lose tokens or leave a gap in its row."""
        columns = self.spec.read(documents, self.namer(indices))
        found = self.spec.lengths(columns)
        for at in np.flatnonzero(found != self.lengths[indices]).tolist():
            remedy = f"delete {self.url}" if self.url else "build the dataset again"
            raise SchemaError(
                f"{_name(self.source, indices, at)} has {found[at]} tokens, but had "
                f"{self.lengths[indices[at]]} when it was measured. If the data has changed, "
                f"{remedy}. A random transform that changes lengths must come after pack() or "
                "bucket()."
            )
        return columns


def measure(
    source: Dataset,
    spec: TokenSpec,
    index_dir: PathLike | None,
    storage_options: Mapping[str, Any] | None,
) -> MeasuredDocuments:
    if not len(source):
        raise UsageError("The dataset is empty, so there are no documents to lay out.")
    # For a list, finding the stored index would take as long as measuring it.
    at_hand = index_dir is None and isinstance(source, ForeignDataset) and source._in_memory
    key = None if at_hand else storage_key(source, spec.key, *filter(None, [spec.layout]))
    if key is None:
        return MeasuredDocuments(source, spec, _scan(source, spec), None)
    store, name = IndexStore(Storage(storage_options), index_dir, "lengths"), f"{key}.lengths"
    read = partial(decode, count=len(source))
    lengths = store.load_or_build(name, read, lambda: encode(_scan(source, spec)))
    return MeasuredDocuments(source, spec, lengths, store.url(name))


def encode(lengths: Lengths) -> bytes:
    body = lengths.astype("<u4").tobytes()
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(body), len(lengths)) + body


def decode(data: bytes, url: str, count: int) -> Lengths | None:
    """None for a damaged file, which is then simply measured again."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        return None
    _, version, checksum, stored_count = _HEADER.unpack_from(data)
    if version > VERSION:
        raise UsageError(
            f"{url} is a length index of version {version}, and this xla_data reads up to "
            f"{VERSION}. Upgrade xla_data, or pass another index_dir."
        )
    body = memoryview(data)[_HEADER.size :]
    if stored_count != count or len(body) != 4 * count or zlib.crc32(body) != checksum:
        return None
    return np.frombuffer(body, "<u4")


def _name(source: Dataset, indices: Indices, at: int) -> str:
    return name_sample(source, int(indices[at]))


def _scan(source: Dataset, spec: TokenSpec) -> Lengths:
    count = len(source)
    lengths = np.empty(count, np.uint32)

    def batch(number: int) -> Indices | None:
        first = number * _BATCH
        return np.arange(first, min(first + _BATCH, count)) if first < count else None

    with ExitStack() as stack:
        advance = stack.enter_context(progress("Measuring documents", count))
        if lookahead := source._lookahead(batch):
            stack.enter_context(closing(lookahead))
        number = 0
        while (indices := batch(number)) is not None:
            if lookahead:
                lookahead.reached(number, -(-count // _BATCH))
            documents = source._documents(indices, NO_EPOCH)
            lengths[indices] = spec.lengths(spec.read(documents, partial(_name, source, indices)))
            advance(len(indices))
            number += 1
    return lengths
