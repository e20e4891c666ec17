"""The text indexes of `tfrecord2idx` and DALI: a line of "offset size" for each record."""

import codecs
import io
import posixpath

import numpy as np

from xla_data._formats.tfrecord.index.format import Offsets

SUFFIXES = (".index", ".idx", ".tfindex")
_DATA_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec", ".record")
_SMALLEST_RECORD = 16
_SEPARATORS = str.maketrans(dict.fromkeys(',;"\r\ufeff\xa0\x1a', " ") | {"\r": "\n"})


class UnusableIndexError(Exception):
    """A text index does not describe its file. The message says why."""


def names_for(name: str) -> list[str]:
    """What the index of the file with this base name may be called, likeliest first."""
    stem, suffix = posixpath.splitext(name)
    stems = [name, stem] if suffix in _DATA_SUFFIXES else [name]
    return [stem + suffix for stem in stems for suffix in SUFFIXES]


def render(offsets: Offsets) -> bytes:
    rows = zip(offsets[:-1].tolist(), np.diff(offsets).tolist(), strict=True)
    return "".join(f"{start} {size}\n" for start, size in rows).encode()


def parse(data: bytes, file_size: int) -> Offsets:
    """The offsets, provided that the lines cover every byte of the file exactly once."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8", "replace").translate(_SEPARATORS)
    try:
        rows = np.empty((0, 2), np.int64)
        if text.strip():  # loadtxt warns of a text without rows
            rows = np.loadtxt(io.StringIO(text), np.int64, ndmin=2)
    except (ValueError, OverflowError):
        raise UnusableIndexError("not every line is an offset and a size") from None
    if rows.shape[1] != 2:
        raise UnusableIndexError("not every line is an offset and a size")
    starts, sizes = rows[np.argsort(rows[:, 0], kind="stable")].T
    if ((sizes < _SMALLEST_RECORD) | (sizes > file_size)).any():
        raise UnusableIndexError("it lists a size that no record of this file can have")
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    if (wrong := np.flatnonzero(starts != offsets[:-1])).size:
        raise UnusableIndexError(f"it has a gap or an overlap at byte {offsets[wrong[0]]}")
    if offsets[-1] != file_size:
        raise UnusableIndexError(f"it covers {offsets[-1]} bytes and the file has {file_size}")
    return offsets
