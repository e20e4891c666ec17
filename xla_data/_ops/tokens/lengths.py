"""The length index: how many tokens each document has, measured once and stored.

The file is a header of magic, version, CRC-32 of the rest and count, then a uint32 per document,
all little-endian.
"""

import os
import struct
import warnings
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_data._errors import SchemaError, StorageError, UsageError, XlaDataWarning
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.dataset import RngKey
from xla_data._ops.error_context import name_sample
from xla_data._ops.foreign import ForeignDataset
from xla_data._ops.tokens.documents import Documents
from xla_data._order.order import Indices
from xla_data._order.packing import Lengths
from xla_data._progress import progress
from xla_data._storage.file_cache import cache_root
from xla_data._storage.files import PathLike, is_local, join, normalize
from xla_data._storage.locks import locked
from xla_data._storage.store import Storage

VERSION = 1
_MAGIC = b"XDLENGTH"
_HEADER = struct.Struct("<8sIIQ")
_BATCH = 512


@dataclass(frozen=True)
class LengthIndex:
    lengths: Lengths
    url: str | None

    def checksum(self) -> int:
        return zlib.crc32(self.lengths.data)

    def check(self, documents: Documents, index: int, found: int) -> None:
        """A document of another length would lose tokens or leave a gap in its row."""
        if found != self.lengths[index]:
            remedy = f"delete {self.url}" if self.url else "build the dataset again"
            raise SchemaError(
                f"{name_sample(documents.source, index)} has {found} tokens, but had "
                f"{self.lengths[index]} when it was measured. If the data has changed, {remedy}. "
                "A random transform that changes lengths must come after pack() or bucket()."
            )


def length_index(
    documents: Documents, index_dir: PathLike | None, storage_options: Mapping[str, Any] | None
) -> LengthIndex:
    source = documents.source
    if not len(source):
        raise UsageError("The dataset is empty, so there are no documents to lay out.")
    if index_dir is None and isinstance(source, ForeignDataset) and source._in_memory:
        # Finding its stored index would take as long as measuring it.
        return LengthIndex(_measure(documents), None)
    folder = normalize(cache_root() / "lengths" if index_dir is None else index_dir)
    url = join(folder, f"{fingerprint(source._fingerprint(), documents.key)}.lengths")
    storage = Storage(storage_options)
    if (lengths := _load(storage, url, len(source))) is not None:
        return LengthIndex(lengths, url)
    with ExitStack() as stack:
        if is_local(url):
            # The ranks of a host take turns, so that only the first measures.
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                stack.enter_context(locked(f"{url}.lock"))
        if (lengths := _load(storage, url, len(source))) is None:
            lengths = _measure(documents)
            _store(storage, url, lengths)
    return LengthIndex(lengths, url)


def encode(lengths: Lengths) -> bytes:
    body = lengths.astype("<u4").tobytes()
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(body), len(lengths)) + body


def decode(data: bytes, url: str) -> Lengths | None:
    """None for a damaged file, which is then simply measured again."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        return None
    _, version, checksum, count = _HEADER.unpack_from(data)
    if version > VERSION:
        raise UsageError(
            f"{url} is a length index of version {version}, and this xla_data reads up to "
            f"{VERSION}. Upgrade xla_data, or pass another index_dir."
        )
    body = memoryview(data)[_HEADER.size :]
    if len(body) != 4 * count or zlib.crc32(body) != checksum:
        return None
    return np.frombuffer(body, "<u4")


def _load(storage: Storage, url: str, count: int) -> Lengths | None:
    file = storage.find(url)
    lengths = decode(storage.read(file), url) if file else None
    return lengths if lengths is not None and len(lengths) == count else None


def _store(storage: Storage, url: str, lengths: Lengths) -> None:
    try:
        with storage.writer(url) as file:
            file.write(encode(lengths))
    except (StorageError, OSError) as error:
        warnings.warn(
            f"Cannot store the length index {url} ({error}), so the next run will read every "
            "document again. Pass a writable index_dir.",
            XlaDataWarning,
            stacklevel=4,
        )


def _measure(documents: Documents) -> Lengths:
    count = len(documents.source)
    lengths = np.empty(count, np.uint32)

    def batch(number: int) -> Indices | None:
        first = number * _BATCH
        return np.arange(first, min(first + _BATCH, count)) if first < count else None

    with ExitStack() as stack:
        advance = stack.enter_context(progress("Measuring documents", count))
        if lookahead := documents.source._lookahead(batch):
            stack.enter_context(closing(lookahead))
        number = 0
        while (indices := batch(number)) is not None:
            if lookahead:
                lookahead.reached(number, -(-count // _BATCH))
            samples = zip(indices.tolist(), documents.read(indices, RngKey()), strict=True)
            lengths[indices] = [len(documents.values(s, documents.key, i)) for i, s in samples]
            advance(len(indices))
            number += 1
    return lengths
