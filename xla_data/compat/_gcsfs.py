"""The functions of `compat.gcsfs`."""

import builtins
import contextlib
import glob
import io
import os
from typing import IO, Any, NamedTuple

from xla_data._errors import NotFoundError, UsageError
from xla_data._parallel import in_parallel
from xla_data._storage.files import PathLike, StoredFile, normalize
from xla_data._storage.patterns import has_wildcard
from xla_data._storage.seekable import open_seekable
from xla_data._storage.store import Storage
from xla_data.compat._spooled import SpooledFile, SpooledTextFile

CLOUD_STORAGE_PREFIX = "gs://"

_storage = Storage()


class GcsBlob(NamedTuple):
    path: str
    size: int
    mtime: float
    isdir: bool


def is_gcs_path(path: PathLike) -> bool:
    return bool(path) and normalize(path).startswith(CLOUD_STORAGE_PREFIX)


def _url(path: PathLike) -> str:
    if not is_gcs_path(path):
        raise UsageError(f"{path} is not a gs:// URL. The generic_* functions take local paths.")
    return normalize(path)


def _blob(file: StoredFile) -> GcsBlob:
    return GcsBlob(file.url, file.size, file.mtime, False)


def _folder(url: str) -> GcsBlob:
    return GcsBlob(url, 0, 0.0, True)


def stat(path: PathLike) -> GcsBlob:
    """Describes an object, or a folder: a prefix with objects under it."""
    url = _url(path)
    if file := _storage.find(url):
        return _blob(file)
    if _storage.is_folder(url):
        return _folder(url)
    raise NotFoundError(f"There is no object or folder {url}. Check the spelling.")


def list(path: PathLike) -> builtins.list[GcsBlob]:
    """The objects and folders that match a glob; for a path ending in "/", those inside it."""
    url = _url(path)
    if not url.endswith("/"):
        # A name that exists is no pattern, whatever its characters.
        with contextlib.suppress(NotFoundError):
            return [stat(url)]
        if not has_wildcard(url):
            return []
    files, folders = _storage.glob(url + "*" if url.endswith("/") else url, tool_folders=True)
    return sorted([*map(_blob, files), *map(_folder, folders)])


def remove(path: PathLike) -> None:
    """Deletes the object of exactly this name."""
    _storage.remove(_storage.stat(_url(path)).url)


def rmtree(path: PathLike) -> None:
    """Deletes every object under a folder; for a pattern with `*`, the objects that match."""
    url = _url(path)
    if "*" in url:
        files, _ = _storage.glob(url, tool_folders=True)
    else:
        files = _storage.list(url, recursive=True)
    in_parallel(_storage.remove, [file.url for file in files], 16)
    if "*" not in url:
        _remove_placeholders(url.rstrip("/"))


def _remove_placeholders(folder: str) -> None:
    """Deletes the empty "name/" objects with which the console and gcsfuse mark folders."""
    for inner in _storage.subfolders(folder):
        if inner.rstrip("/") != folder:
            _remove_placeholders(inner)
    if "/" in folder.removeprefix(CLOUD_STORAGE_PREFIX):
        _storage.remove(folder + "/")


def read(path: PathLike) -> bytes:
    return _storage.read(_storage.stat(_url(path)))


def write(path: PathLike, content: str | bytes | IO[Any]) -> None:
    """Replaces an object, all at once, with text (as UTF-8), bytes or the rest of a file."""
    _write(_url(path), content)


def _write(url: PathLike, content: Any) -> None:
    is_file = hasattr(content, "read")
    if not is_file and not isinstance(content, str | bytes | bytearray | memoryview):
        raise UsageError(f"Cannot write a {type(content).__name__}: give str, bytes or a file.")
    with _storage.writer(url) as target:
        for piece in iter(lambda: content.read(8 << 20) or None, None) if is_file else [content]:
            target.write(piece.encode() if isinstance(piece, str) else piece)


def open(path: PathLike, mode: str = "r", encoding: str | None = None) -> IO[Any]:
    """Opens an object in mode "r", "w", "a", "r+", "w+" or "a+", each with or without "b".

    Writes reach the bucket on `flush` and `close`. A `with` block that ends in an error drops
    those since the last flush, so that half a file never replaces a whole one. Appends of several
    writers are all kept; in mode "r+", an object that another has replaced meanwhile is an error.
    """
    url = _url(path)
    kind = mode.replace("b", "", 1) if "b" in mode else mode.replace("t", "", 1)
    if kind not in ("r", "w", "a", "r+", "w+", "a+"):
        raise UsageError(f"{mode!r} is not a mode. Use 'r', 'w', 'a' or 'r+', with 'b' for bytes.")
    if kind == "r":
        stream = open_seekable(_storage, _storage.stat(url))
        return stream if "b" in mode else io.TextIOWrapper(stream, encoding or "utf-8")
    file: Any = SpooledFile(_storage, url, kind[0], encoding or "utf-8")
    return file if "b" in mode else SpooledTextFile(file, encoding or "utf-8", write_through=True)


def generic_open(path: PathLike, mode: str = "r", encoding: str | None = None) -> IO[Any]:
    return (open if is_gcs_path(path) else builtins.open)(path, mode, encoding=encoding)


def generic_read(path: PathLike) -> bytes:
    return _storage.read(_storage.stat(path))


def generic_write(
    output_string: str | bytes | IO[Any], path: PathLike, makedirs: bool = False
) -> None:
    url = normalize(path)
    if url.startswith("/") and not makedirs and not os.path.isdir(os.path.dirname(url)):
        raise NotFoundError(f"Cannot write {url}: its folder is missing. Pass makedirs=True.")
    _write(url, output_string)


def generic_glob(path: PathLike) -> builtins.list[str]:
    if is_gcs_path(path):
        return [blob.path for blob in list(path)]
    return sorted(glob.glob(os.fspath(path)))
