"""Says what a file is from its first bytes, and which of our datasets reads it."""

import codecs
from typing import NamedTuple

from xla_data._errors import CorruptRecordError
from xla_data._native import _core

HEAD_BYTES = 512
ARRAY_RECORD_MAGIC = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"


class FileKind(NamedTuple):
    name: str
    advice: str
    reader: str | None = None
    """The name of our dataset for it."""


def _read_by(reader: str, name: str) -> FileKind:
    return FileKind(name, f"Read it with xla_data.{reader}.", reader)


def _other(name: str, advice: str = "Give a path that matches the data files alone.") -> FileKind:
    return FileKind(name, advice)


_CONVERT = "Read it with its own library, and give that dataset to xla_data.write or as_dataset."
_UNPACK = "Unpack it first."

# (offset, magic bytes, kind). Bare tokens could start with the shorter ones, but hardly with these.
_CONTAINERS = (
    (
        0,
        b"version https://git-lfs",
        _other("a Git LFS pointer, not the data", "Run `git lfs pull` in its repository."),
    ),
    (
        0,
        b"/annex/objects/",
        _other("a git-annex pointer, not the data", "Run `git annex get` in its repository."),
    ),
    (0, ARRAY_RECORD_MAGIC, _read_by("ArrayRecordDataset", "an ArrayRecord (Riegeli) file")),
    (0, b"PAR1\x15", _read_by("ParquetDataset", "a Parquet file")),
    (0, b"ARROW1", _read_by("ArrowDataset", "an Arrow file")),
    (257, b"ustar", _read_by("TarDataset", "a tar archive")),
    (0, b"\x89HDF\r\n\x1a\n", _other("an HDF5 file", _CONVERT)),
    (0, b"SQLite format 3\0", _other("an SQLite database", _CONVERT)),
    (0, b"PK\x03\x04", _other("a zip archive", _UNPACK)),
    (0, b"MMIDIDX\0\0", _read_by("TokenDataset", "the index of a Megatron token file")),
)
_SIGNATURES = (
    (0, b"PAR1", _read_by("ParquetDataset", "a Parquet file")),
    (0, b"\xff\xff\xff\xff", _read_by("ArrowDataset", "an Arrow stream")),
    (0, b"\x93NUMPY", _read_by("TokenDataset", "a NumPy array file")),
    (0, (20240520).to_bytes(4, "little"), _read_by("TokenDataset", "a token file of llm.c")),
    (0, (20240801).to_bytes(4, "little"), _read_by("TokenDataset", "a token file of llm.c")),
    (0, b"Obj\x01", _other("an Avro file", _CONVERT)),
    (0, b"PK\x05\x06", _other("a zip archive", _UNPACK)),
    (0, b"\x1f\x8b\x08", _other("a GZIP file", _UNPACK)),
    (0, b"\x28\xb5\x2f\xfd", _other("a Zstandard file", _UNPACK)),
    (0, b"\xfd7zXZ\0", _other("an xz file", _UNPACK)),
    (4, b"1AY&SY", _other("a bzip2 file", _UNPACK)),
    (0, b"\x04\x22\x4d\x18", _other("an LZ4 file", _UNPACK)),
    (0, b"\xff\xd8\xff", _read_by("vision.ImageFolder", "a JPEG image")),
    (0, b"\x89PNG\r\n\x1a\n", _read_by("vision.ImageFolder", "a PNG image")),
    (0, b"%PDF-", _other("a PDF document")),
)
_JSON_LINES = _read_by("JsonlDataset", "JSON text")
_BY_NAME = {
    ".json": _read_by("JsonlDataset", "compressed JSON, by its name"),
    ".jsonl": _read_by("JsonlDataset", "compressed JSON Lines, by its name"),
    ".tar": _read_by("TarDataset", "a compressed tar archive, by its name"),
}


def container_format(head: bytes) -> FileKind | None:
    """What the file is, if its first bytes leave no doubt even in a file of arbitrary numbers."""
    if _core.find_header(head[:12]) == 0:
        return _read_by("TFRecordDataset", "a TFRecord file")
    if head.removeprefix(codecs.BOM_UTF8).startswith(b'{"') and is_text(head):
        return _JSON_LINES
    return _matching(head, _CONTAINERS)


def recognise(head: bytes, url: str = "") -> FileKind | None:
    kind = container_format(head) or _matching(head, _SIGNATURES)
    if kind is not None and kind.advice == _UNPACK:
        inner = url.rpartition(".")[0]
        return next((_BY_NAME[end] for end in _BY_NAME if inner.endswith(end)), kind)
    if kind is not None:
        return kind
    if not is_text(head):
        bare = url.endswith((".bin", ".npy"))
        return _read_by("TokenDataset", "a token file, by its name") if bare else None
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if text[:14].lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        return _other("a web page or XML text", "A download probably failed: fetch the file again.")
    return _JSON_LINES if text.startswith((b"{", b"[{")) else _other("a text file")


def wrong_format(url: str, head: bytes, expected: str) -> CorruptRecordError:
    if kind := recognise(head, url):
        return CorruptRecordError(f"{url} is not {expected}: it is {kind.name}. {kind.advice}")
    start = f"starts with {head[:8]!r}" if head else "is empty"
    return CorruptRecordError(f"{url} is not {expected}: it {start}. Copy the file again.")


def is_text(head: bytes) -> bool:
    # A record's length ends in zero bytes, so even a damaged header never passes for text.
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return bool(text) and all(char >= " " or char in "\t\n\r" for char in text)


def _matching(head: bytes, signatures: tuple[tuple[int, bytes, FileKind], ...]) -> FileKind | None:
    return next(
        (kind for offset, magic, kind in signatures if head.startswith(magic, offset)), None
    )
