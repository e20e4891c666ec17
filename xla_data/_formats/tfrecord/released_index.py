"""Reads the indexes of release 0.1: a 52-byte header, then each record's size as a uint32."""

import hashlib
import struct
import zlib

import numpy as np

from xla_data._blocks.index_file import FileIndex, check_version
from xla_data._formats.tfrecord.format import DAMAGED
from xla_data._storage.files import StoredFile

# Magic, version, flags, records, bytes of data, digest of the file, and the CRC-32 of these.
_HEADER = struct.Struct("<8sIIQQ16sI")
HEADER_BYTES = _HEADER.size
_COMPRESSED, _DAMAGED = 1, 2


def decode(data: bytes, where: str, file: StoredFile, *, whole: bool = True) -> FileIndex | None:
    """None if it is damaged, or describes another version of `file`."""
    if len(data) < HEADER_BYTES:
        return None
    magic, version, flags, records, size, digest, crc = _HEADER.unpack_from(data)
    if magic != b"XDINDEX\0" or crc != zlib.crc32(data[: HEADER_BYTES - 4]):
        return None
    check_version(version, 1, where)
    if digest != hashlib.sha256(f"{file.size}\0{file.version}".encode()).digest()[:16]:
        return None
    offsets, compressed = None, bool(flags & _COMPRESSED)
    if whole:
        sizes = data[HEADER_BYTES:-4]
        if len(sizes) != 4 * records or data[-4:] != struct.pack("<I", zlib.crc32(sizes)):
            return None
        offsets = np.append(0, np.cumsum(np.frombuffer(sizes, "<u4"), dtype=np.int64))
    meta = DAMAGED if flags & _DAMAGED else None
    return FileIndex(records, size if compressed else file.size, compressed, meta, (), offsets)
