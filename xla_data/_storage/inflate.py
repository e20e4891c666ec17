"""Inflates compressed files in bounded pieces."""

import sys
from collections.abc import Generator, Iterable
from typing import Any, Literal

from isal import igzip_lib

from xla_data._errors import CorruptRecordError, UsageError

Compression = Literal["gzip", "zlib", "zstd", "xz", "bzip2"]

PIECE_BYTES = 1 << 20
"""The most that one step of inflating gives, however well the data was compressed."""

MAX_RATIO = 2000
FREE_BYTES = 1 << 30
"""Beyond so many bytes, data may inflate to `MAX_RATIO` times its size. GZIP never reaches that."""

_FLAGS = {"gzip": igzip_lib.DECOMP_GZIP, "zlib": igzip_lib.DECOMP_ZLIB}


class InflateError(CorruptRecordError):
    """Compressed data cannot be followed any further. The message starts with the URL."""


def _decompressor(kind: Compression, url: str) -> tuple[Any, type[Exception]]:
    """One for a member of the file, and the exception that it raises for damage."""
    if kind in _FLAGS:
        # Unlike a decompressobj, it does not retake the GIL to grow its output.
        return igzip_lib.IgzipDecompressor(_FLAGS[kind]), igzip_lib.IsalError  # type: ignore[return-value]
    # Imported late, since Python can be built without them.
    if kind == "xz":
        import lzma

        return lzma.LZMADecompressor(), lzma.LZMAError
    if kind == "bzip2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if kind != "zstd":
        raise UsageError(f"{url}: its format names the unknown compression {kind!r}.")
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # `zstd --long=31` writes windows beyond the default limit.
    options = {zstd.DecompressionParameter.window_log_max: 31}
    return zstd.ZstdDecompressor(options=options), zstd.ZstdError  # type: ignore[arg-type]


def inflate(chunks: Iterable[bytes], kind: Compression, url: str) -> Generator[bytes, None, None]:
    """The content of every member of a compressed file, in pieces of at most `PIECE_BYTES`."""
    member, allowed = None, FREE_BYTES
    for chunk in chunks:
        view = memoryview(chunk)
        allowed += MAX_RATIO * len(view)
        # The inflater copies whatever input it leaves over, so it is fed a little at a time.
        for start in range(0, len(view), PIECE_BYTES):
            data: bytes | memoryview = view[start : start + PIECE_BYTES]
            full = False
            while data or (member is not None and (full or not member.needs_input)):
                if member is None:
                    # Block devices and some archivers pad a file with zeros, and gzip allows it.
                    if data[0] == 0 and not (data := bytes(data).lstrip(b"\0")):
                        break
                    member, damage = _decompressor(kind, url)
                try:
                    piece, data = member.decompress(data, PIECE_BYTES), b""
                except damage as error:
                    raise InflateError(
                        f"{url}: its {kind.upper()} data is damaged ({error}). Copy the file again."
                    ) from None
                if (allowed := allowed - len(piece)) < 0:
                    raise UsageError(
                        f"{url} inflates to more than the limit of 1 GiB plus {MAX_RATIO:,} times "
                        "its size. If it is sound, inflate it yourself and read the result."
                    )
                full = len(piece) == PIECE_BYTES
                if member.eof:
                    data, member = member.unused_data, None
                if piece:
                    yield piece
    if member is not None:
        raise InflateError(
            f"{url}: the file is cut short (truncated) inside its {kind.upper()} data. "
            "Copy it again, or wait for its writer to finish."
        )
