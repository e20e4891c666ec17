"""Where each record of one file starts, and the format in which that is stored.

A stored index is a 52-byte header and then each record's framed size, as a little-endian uint32.
docs/formats.md describes the fields.
"""

import hashlib
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xla_data._errors import StorageError
from xla_data._storage.files import StoredFile

Offsets = NDArray[np.int64]
"""Record i spans `offsets[i]:offsets[i + 1]` of a file's plain or inflated bytes."""

FORMAT_VERSION = 1
SUFFIX = ".xdindex"

_MAGIC = b"XDINDEX\0"
# magic, version, flags, records, bytes of data, digest of the source
_FIELDS = struct.Struct("<8sIIQQ16s")
_CRC = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _CRC.size
_COMPRESSED, _DAMAGED = 1, 2


@dataclass(frozen=True)
class IndexSummary:
    records: int
    data_bytes: int
    """After any inflating."""
    compressed: bool = False
    damaged: bool = False
    """Whether some "records" are stretches of damage, which fail when they are read."""


@dataclass(frozen=True)
class Index:
    offsets: Offsets
    compressed: bool = False
    damaged: bool = False

    @property
    def summary(self) -> IndexSummary:
        records = len(self.offsets) - 1
        return IndexSummary(records, int(self.offsets[-1]), self.compressed, self.damaged)


def encode(index: Index, file: StoredFile) -> bytes:
    summary = index.summary
    flags = _COMPRESSED * index.compressed | _DAMAGED * index.damaged
    header = _FIELDS.pack(
        _MAGIC, FORMAT_VERSION, flags, summary.records, summary.data_bytes, _digest(file)
    )
    sizes = np.diff(index.offsets).astype("<u4").tobytes()
    return header + _CRC.pack(zlib.crc32(header)) + sizes + _CRC.pack(zlib.crc32(sizes))


def decode_summary(data: bytes, file: StoredFile, where: str) -> IndexSummary | None:
    """What the header says, or None if it is damaged or describes another version of `file`."""
    if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
        return None
    _, version, flags, records, data_bytes, digest = _FIELDS.unpack_from(data)
    # Every version keeps this header's length and checksum, so damage is not taken for news.
    if _CRC.unpack_from(data, _FIELDS.size)[0] != zlib.crc32(data[: _FIELDS.size]):
        return None
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{where} is an index of format {version}, and this xla_data reads up to format "
            f"{FORMAT_VERSION}. Upgrade xla_data, or delete the index to have it built again."
        )
    if digest != _digest(file):
        return None
    return IndexSummary(records, data_bytes, bool(flags & _COMPRESSED), bool(flags & _DAMAGED))


def decode(data: bytes, file: StoredFile, where: str) -> Index | None:
    """The whole index, or None as for `decode_summary`."""
    summary = decode_summary(data, file, where)
    if summary is None or len(data) != HEADER_BYTES + 4 * summary.records + _CRC.size:
        return None
    sizes = memoryview(data)[HEADER_BYTES : -_CRC.size]
    if data[-_CRC.size :] != _CRC.pack(zlib.crc32(sizes)):
        return None
    offsets = np.zeros(summary.records + 1, np.int64)
    np.cumsum(np.frombuffer(sizes, "<u4"), dtype=np.int64, out=offsets[1:])
    if offsets[-1] != summary.data_bytes:
        return None
    return Index(offsets, summary.compressed, summary.damaged)


def _digest(file: StoredFile) -> bytes:
    return hashlib.sha256(f"{file.size}\0{file.version}".encode()).digest()[:16]
