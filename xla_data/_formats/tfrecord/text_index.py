"""The text indexes of `tfrecord2idx` and DALI: a line of "offset size" for each record."""

import codecs
import io
import posixpath
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from xla_data._blocks import index_file
from xla_data._blocks.format import Integers
from xla_data._errors import StorageError, XlaDataWarning
from xla_data._storage.files import StoredFile, basename
from xla_data._storage.store import Storage

SUFFIXES = (".index", ".idx", ".tfindex")
_DATA_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec", ".record")
_SMALLEST_RECORD, _LARGEST_RECORD = 16, 1 << 32
_ALWAYS_READ_BYTES = 16 << 20
_SEPARATORS = str.maketrans(dict.fromkeys(',;"\r\ufeff\xa0\x1a', " ") | {"\r": "\n"})


class UnusableIndexError(Exception):
    """A text index does not describe its file. The message says why."""

    def __init__(self, cause: str, file_is_short: bool = False) -> None:
        super().__init__(cause)
        self.file_is_short = file_is_short


def names_for(name: str) -> list[str]:
    """What the index of the file with this base name may be called, likeliest first."""
    stem, suffix = posixpath.splitext(name)
    stems = [name, stem] if suffix in _DATA_SUFFIXES else [name]
    return [stem + suffix for stem in stems for suffix in SUFFIXES] + [name + index_file.SUFFIX]


def render(offsets: Integers) -> bytes:
    rows = zip(offsets[:-1].tolist(), np.diff(offsets).tolist(), strict=True)
    return "".join(f"{start} {size}\n" for start, size in rows).encode()


def parse(data: bytes, file_size: int) -> Integers:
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
    if ((sizes < _SMALLEST_RECORD) | (sizes > _LARGEST_RECORD)).any():
        raise UnusableIndexError("it lists a size that no record of this file can have")
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    if (wrong := np.flatnonzero(starts != offsets[:-1])).size:
        raise UnusableIndexError(f"it has a gap or an overlap at byte {offsets[wrong[0]]}")
    if offsets[-1] != file_size:
        cause = f"it covers {offsets[-1]} bytes and the file has {file_size}"
        raise UnusableIndexError(cause, file_is_short=offsets[-1] > file_size)
    return offsets


def find(
    storage: Storage, files: Sequence[StoredFile], published: Mapping[str, StoredFile]
) -> dict[int, StoredFile]:
    """The text indexes, by their files' places. `published` is what `index_dir` holds, by name."""
    namesakes = Counter(basename(file.url) for file in set(files))
    folders: dict[str, dict[str, StoredFile]] = {}
    found = {}
    for number, file in enumerate(files):
        folder, _, name = file.url.rpartition("/")
        if folder not in folders:
            folders[folder] = _listing(storage, folder or "/")
        # In a common folder, nothing says which of two files of one name an index belongs to.
        places = [published, folders[folder]] if namesakes[name] == 1 else [folders[folder]]
        matches = (place[each] for place in places for each in names_for(name) if each in place)
        if text := next(matches, None):
            found[number] = text
    return found


def _listing(storage: Storage, folder: str) -> dict[str, StoredFile]:
    try:
        return {basename(file.url): file for file in storage.list(folder)}
    except StorageError:
        return {}  # One may be allowed to read a file and not to list its folder.


def read(storage: Storage, text: StoredFile, file: StoredFile) -> Integers:
    # Two numbers take fewer than 64 characters, and a record takes 16 bytes or more. A small index
    # is read anyway, since it may show that the file was cut.
    if text.size > max(8 * file.size, _ALWAYS_READ_BYTES):
        raise UnusableIndexError("it is too large to be this file's index")
    try:
        return parse(storage.read(text), file.size)
    except StorageError as error:
        raise UnusableIndexError(f"it cannot be read ({error})") from None


def reaches_past(storage: Storage, text: StoredFile, file: StoredFile) -> bool:
    """Whether the last line ends beyond the file. It reads no more of the index than that."""
    try:
        start, size = map(int, storage.read(text, max(text.size - 64, 0), text.size).split()[-2:])
    except (ValueError, StorageError):
        return False
    return start + size > file.size


def warn_of_unusable(problems: Mapping[str, str]) -> None:
    """One warning for all the indexes, given as reasons by URL, that were set aside."""
    if problems:
        url = min(problems)
        others = f", and {len(problems) - 1} more like it" if len(problems) > 1 else ""
        warnings.warn(
            f"Ignoring the index {url}{others}: {problems[url]}. The records are found by a scan "
            "instead. Rewrite such indexes with `xla-data index --text`, or delete them.",
            XlaDataWarning,
            stacklevel=2,
        )
