"""Names the files that people take for TFRecords, so that an error can say what a file is."""

import codecs

_CONVERT = "Read it with its own library, and write records with xla_data.TFRecordWriter."
_UNPACK = "Unpack it first: only plain, GZIP and ZLIB TFRecord files are read."
_NARROW = "Give a path or pattern that matches the TFRecord shards alone."

# (offset, magic bytes, what the file is, the next step)
_SIGNATURES = (
    (
        0,
        b"version https://git-lfs",
        "a Git LFS pointer, not the data",
        "Run `git lfs pull` in its repository.",
    ),
    (
        0,
        b"/annex/objects/",
        "a git-annex pointer, not the data",
        "Run `git annex get` in its repository.",
    ),
    (0, b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord (Riegeli) file", _CONVERT),
    (0, b"PAR1", "a Parquet file", _CONVERT),
    (0, b"ARROW1", "an Arrow file", _CONVERT),
    (0, b"\xff\xff\xff\xff", "an Arrow stream", _CONVERT),
    (0, b"Obj\x01", "an Avro file", _CONVERT),
    (0, b"\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERT),
    (0, b"\x93NUMPY", "a NumPy array file", _CONVERT),
    (0, b"SQLite format 3\0", "an SQLite database", _CONVERT),
    (0, b"PK\x03\x04", "a zip archive", _UNPACK),
    (0, b"PK\x05\x06", "a zip archive", _UNPACK),
    (257, b"ustar", "a tar archive", _UNPACK),
    (0, b"\x1f\x8b\x08", "a GZIP file", _UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "a Zstandard file", _UNPACK),
    (0, b"\xfd7zXZ\0", "an xz file", _UNPACK),
    (4, b"1AY&SY", "a bzip2 file", _UNPACK),
    (0, b"\x04\x22\x4d\x18", "an LZ4 file", _UNPACK),
    (0, b"\xff\xd8\xff", "a JPEG image", _NARROW),
    (0, b"\x89PNG\r\n\x1a\n", "a PNG image", _NARROW),
    (0, b"%PDF-", "a PDF document", _NARROW),
)


def recognise(head: bytes) -> tuple[str, str] | None:
    """What a file that starts with no sound record header is, and what to do about it."""
    for offset, magic, name, advice in _SIGNATURES:
        if head.startswith(magic, offset):
            return name, advice
    if not _is_text(head):
        return None
    if head.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        return "a web page or XML text", "A download probably failed: fetch the file again."
    return "a text file", _NARROW


def _is_text(head: bytes) -> bool:
    # A record's length ends in zero bytes, so even a damaged header never passes for text.
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return bool(text) and all(char >= " " or char in "\t\n\r" for char in text)
