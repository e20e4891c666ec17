"""Tells plain, GZIP and ZLIB files apart by their content."""

import itertools
import zlib
from collections.abc import Iterator

from xla_data._errors import CorruptRecordError
from xla_data._formats.recognise import FileKind, recognise
from xla_data._native import _core
from xla_data._storage.inflate import Compression

HEAD_BYTES = 1024
"""How much of a file's start `detect` looks at."""

HEADER_BYTES = 12
WINDOW_BITS: dict[Compression, int] = {"gzip": 31, "zlib": 15}


def detect(head: bytes, url: str) -> Compression | None:
    """The compression of the file that starts with `head`. Another known format is an error.

    Unknown content counts as plain: it may be a TFRecord file whose first header is damaged.
    """
    head = bytes(head[:HEAD_BYTES])
    # The header's checksum comes first, because the length 376 spells a ZLIB magic number, and
    # 559,903 spells GZIP's.
    if _starts_with_header(head):
        return None
    kind: Compression | None = None
    inner = b""
    if head.startswith(b"\x1f\x8b") and head[2:3] in (b"\x08", b""):
        kind, inner = "gzip", _inflate_head(head, "gzip") or b""
    elif _has_zlib_magic(head) and (inflated := _inflate_head(head, "zlib")) is not None:
        kind, inner = "zlib", inflated
    if _starts_with_header(inner):
        return kind
    # ZLIB's magic is weak enough for text to carry it, so such a file is judged as it stands too.
    found = recognise(head, url) if kind != "gzip" else None
    if found is not None:
        raise _wrong_format(url, "it is", found)
    if kind is not None and len(inner) >= HEADER_BYTES and (found := recognise(inner)):
        raise _wrong_format(url, f"inside its {kind.upper()} compression is", found)
    return kind


def _wrong_format(url: str, place: str, kind: FileKind) -> CorruptRecordError:
    return CorruptRecordError(
        f"{url}, record 0 at byte 0: this is not a TFRecord file: {place} {kind.name}. "
        f"{kind.advice}"
    )


def sniff(stored: Iterator[bytes], url: str) -> tuple[Compression | None, Iterator[bytes]]:
    """The compression of a whole file's chunks, and those chunks again from the start."""
    head = b""
    while len(head) < HEAD_BYTES and (chunk := next(stored, None)) is not None:
        head += chunk
    return detect(head, url), itertools.chain([head], stored)


def _starts_with_header(data: bytes) -> bool:
    return len(data) >= HEADER_BYTES and _core.scan(data[:HEADER_BYTES])[1] != "length_crc"


def _has_zlib_magic(head: bytes) -> bool:
    """RFC 1950: deflate, a window of at most 32 KiB, no preset dictionary, a multiple of 31."""
    return (
        len(head) >= 2
        and head[0] & 0x8F == 0x08
        and not head[1] & 0x20
        and int.from_bytes(head[:2], "big") % 31 == 0
    )


def _inflate_head(head: bytes, kind: Compression) -> bytes | None:
    # The standard library's inflater stops at the limit; ISA-L runs on, into any later damage.
    try:
        return zlib.decompressobj(WINDOW_BITS[kind]).decompress(head, HEAD_BYTES // 2)
    except zlib.error:
        return None
