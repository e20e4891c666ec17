"""Finds and reads the text indexes that lie beside record files, or in `index_dir`."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from xla_data._errors import StorageError, XlaDataWarning
from xla_data._formats.tfrecord.index.format import Offsets
from xla_data._formats.tfrecord.index.text import UnusableIndexError, names_for, parse
from xla_data._storage.files import StoredFile, basename
from xla_data._storage.store import Storage


def find_sidecars(
    storage: Storage, files: Sequence[StoredFile], published: Mapping[str, StoredFile]
) -> list[StoredFile | None]:
    """Each file's text index, if it has one. `published` is what `index_dir` holds, by name."""
    namesakes = Counter(basename(file.url) for file in set(files))
    folders: dict[str, dict[str, StoredFile]] = {}
    found = []
    for file in files:
        folder, _, name = file.url.rpartition("/")
        if folder not in folders:
            folders[folder] = _listing(storage, folder or "/")
        # In a common folder, nothing says which of two files of one name an index belongs to.
        places = [published, folders[folder]] if namesakes[name] == 1 else [folders[folder]]
        matches = (place[each] for place in places for each in names_for(name) if each in place)
        found.append(next(matches, None))
    return found


def _listing(storage: Storage, folder: str) -> dict[str, StoredFile]:
    try:
        return {basename(file.url): file for file in storage.list(folder)}
    except StorageError:
        return {}  # One may be allowed to read a file and not to list its folder.


def read_sidecar(storage: Storage, sidecar: StoredFile, file: StoredFile) -> Offsets:
    # Two numbers take fewer than 64 characters, and a record takes 16 bytes or more.
    if sidecar.size > 8 * file.size + 4096:
        raise UnusableIndexError("it is too large to be this file's index")
    try:
        return parse(storage.read(sidecar), file.size)
    except StorageError as error:
        raise UnusableIndexError(f"it cannot be read ({error})") from None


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
