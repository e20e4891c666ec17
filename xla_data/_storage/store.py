"""Lists, reads and writes files, wherever they are."""

import builtins
import os
import posixpath
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from typing import Any, BinaryIO, TypeVar

import google_crc32c

from xla_data._errors import CorruptRecordError, NotFoundError, StorageError, UsageError
from xla_data._parallel import read_ahead
from xla_data._storage.backend import AccessError, Backend, Listing, TranscodedError
from xla_data._storage.data_files import RECORD_FILES, DataFiles
from xla_data._storage.files import PathLike, StoredFile, is_chain, normalize, redact
from xla_data._storage.globs import glob
from xla_data._storage.inflate import InflateError, inflate
from xla_data._storage.local import LocalBackend
from xla_data._storage.resolve import Paths, as_list, list_together, look_up, resolve
from xla_data._timing import count

_T = TypeVar("_T")

_MOST_READINGS = 5
RANGE_BYTES = 4 << 20
NO_OBJECT = "0"
"""The version of a GCS object that does not exist."""

_LOCAL = LocalBackend()
# Up to the last "//", "/./" or "/../" in the path of a bucket's URL.
_REDUNDANT_PARTS = re.compile(r"(?!http)(\w+://[^/]+)((?:/.*)?/(?:\.{0,2}/|\.{1,2}$))")


class ChecksumError(StorageError):
    """What arrived is not what the bucket holds. Another download may succeed."""


def with_second_try(download: Callable[[], _T]) -> _T:
    """Downloads once more after a bad checksum, since the damage may have happened in transit."""
    try:
        return download()
    except (ChecksumError, CorruptRecordError):
        return download()


class Storage:
    """Lists, reads and writes local files, GCS objects and any other fsspec URL.

    It connects on first use, separately in each process, so it can be forked and pickled. A pickle
    holds `storage_options` for the sake of workers: never put one in a saved state.
    """

    def __init__(self, storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise UsageError(
                f"storage_options must be a dict, not a {type(storage_options).__name__}."
            )
        self._options = dict(storage_options or {})
        self._deadline = self._seconds("deadline", 60.0)
        self._stall_timeout = self._seconds("stall_timeout", 10.0)
        self._backends: dict[tuple[int, str, str], Backend] = {}

    def _seconds(self, name: str, default: float) -> float:
        value = self._options.pop(name, default)
        if not isinstance(value, int | float) or not 0 < value < 1e9:
            raise UsageError(f"storage_options[{name!r}] must be seconds above 0, not {value!r}.")
        return value

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_backends": {}}

    def _backend(self, url: str) -> Backend:
        if url.startswith("/"):
            return _LOCAL
        scheme = "" if is_chain(url) else url.partition("://")[0]
        key = (os.getpid(), scheme, os.environ.get("STORAGE_EMULATOR_HOST", ""))
        if key not in self._backends:
            # Imported late, so that local work does not pay for urllib3.
            from xla_data._storage.fsspec_backend import FsspecBackend
            from xla_data._storage.gcs.objects import GcsBackend
            from xla_data._storage.web import HttpBackend, HubBackend

            kinds: dict[str, Callable[..., Backend]] = {"gs": GcsBackend, "hf": HubBackend}
            # Any other option is one of aiohttp's, which only fsspec can pass on.
            if self._options.keys() <= {"headers"}:
                kinds |= {"http": HttpBackend, "https": HttpBackend}
            kind = kinds.get(scheme, FsspecBackend)
            self._backends.setdefault(key, kind(self._options, self._deadline, self._stall_timeout))
        return self._backends[key]

    def _locate(self, path: PathLike) -> str:
        """The URL, with "//", "." and ".." read as on a disk, unless objects are so named."""
        url = normalize(path)
        if "::" in url or not (match := _REDUNDANT_PARTS.match(url)):
            return url
        backend = self._backend(url)
        with suppress(AccessError):
            if backend.stat(url) or getattr(backend, "has_prefix", lambda _: False)(match[0]):
                return url
        inside = posixpath.normpath("/" + url[match.end(1) :].lstrip("/"))
        return match[1] + inside + "/" * (url.endswith("/") and inside != "/")

    def resolve(self, paths: Paths, data: DataFiles = RECORD_FILES) -> list[StoredFile]:
        """The shards that `paths` name, sorted. A path that names none is an error."""
        return resolve([self._locate(path) for path in as_list(paths)], self._backend, data)

    def find(self, url: PathLike) -> StoredFile | None:
        """The file of exactly this name, if there is one."""
        url = self._locate(url)
        return self._backend(url).stat(url)

    def find_all(self, urls: Sequence[str]) -> list[StoredFile | None]:
        """`find` for each, by a listing where that is quicker and allowed."""
        listed = list_together(urls, self._backend)
        return look_up(lambda url: listed.get(url) or self.find(url), urls)

    def stat(self, url: PathLike) -> StoredFile:
        if file := self.find(url):
            return file
        raise NotFoundError(f"There is no file {redact(normalize(url))}. Check the spelling.")

    def has_bucket(self, url: str) -> bool:
        """Whether `url` lies in a GCS bucket that exists. A missing one lists as if empty."""
        has_bucket = getattr(self._backend(url), "has_bucket", None)
        return has_bucket is not None and has_bucket(url)

    def subfolders(self, folder: str) -> builtins.list[str]:
        return self._backend(folder).scan(folder, "", False)[1]

    def is_folder(self, url: PathLike) -> bool:
        """Whether there is anything under `url`."""
        url = self._locate(url)
        return any(self._backend(url).scan(url, "", False))

    def list(
        self, folder: PathLike, prefix: str = "", *, recursive: bool = False
    ) -> list[StoredFile]:
        """Every file in `folder`, shard or not, sorted; none where the folder is missing."""
        folder = self._locate(folder)
        files, _ = self._backend(folder).scan(folder, prefix, recursive)
        return sorted(files, key=lambda file: file.url)

    def glob(self, pattern: PathLike, *, tool_folders: bool = False) -> Listing:
        """Every file that matches, shard or not, and the URLs of the folders that do.

        Wildcards match hidden and temporary folders only with `tool_folders`.
        """
        pattern = self._locate(pattern)
        return glob(self._backend(pattern), pattern, tool_folders)

    def read(self, file: StoredFile, start: int = 0, stop: int | None = None) -> bytes:
        """Stored bytes [start, stop), cut at the file's end.

        With neither bound it gives the contents, which differ only for a gzip-encoded object.
        """
        if start == 0 and stop is None and not file.is_local:
            return with_second_try(lambda: b"".join(self.contents(file)))
        stop = file.size if stop is None else min(stop, file.size)
        if start >= stop:
            return b""
        backend = self._backend(file.url)
        if file.is_local:
            return backend.read(file, start, stop)
        count("bytes_downloaded", stop - start)
        if stop - start <= RANGE_BYTES:
            return backend.read(file, start, stop)
        return b"".join(self._ranges(file, start, stop))

    def stream(self, file: StoredFile, start: int, stop: int) -> Generator[bytes, None, None]:
        """As `read` of a range, but in pieces as they arrive, which spares a buffer and a copy."""
        stream, stop = getattr(self._backend(file.url), "stream", None), min(stop, file.size)
        if stream is None or not 0 < stop - start <= RANGE_BYTES:
            yield self.read(file, start, stop)
        else:
            count("bytes_downloaded", stop - start)
            yield from stream(file, start, stop)

    def read_confirmed(self, file: StoredFile, start: int, stop: int) -> bytes:
        """For bytes that no checksum covers: a remote range is read until two readings agree."""
        readings = [self.read(file, start, stop)]
        while not file.is_local and readings.count(readings[-1]) < 2:
            if len(readings) == _MOST_READINGS:
                raise StorageError(f"{file.url} gives other bytes at each read. Check the network.")
            readings.append(self.read(file, start, stop))
        return readings[-1]

    def _ranges(self, file: StoredFile, start: int, stop: int) -> Generator[bytes, None, None]:
        backend = self._backend(file.url)

        def read(first: int) -> bytes:
            return backend.read(file, first, min(first + RANGE_BYTES, stop))

        firsts = range(start, stop, RANGE_BYTES)
        return read_ahead(read, firsts, lambda first: min(RANGE_BYTES, stop - first))

    def chunks(
        self, file: StoredFile, start: int = 0, stop: int | None = None
    ) -> Generator[bytes, None, None]:
        """Stored bytes in order, read ahead if remote. Close the generator to stop early.

        A whole object is checked against its CRC32C before its last chunk is given out.
        """
        stop = file.size if stop is None else min(stop, file.size)
        if file.is_local:
            for first in range(start, stop, RANGE_BYTES):
                yield _LOCAL.read(file, first, min(first + RANGE_BYTES, stop))
            return
        checked = file.crc32c is not None and (start, stop) == (0, file.size)
        crc32c = 0
        with closing(self._ranges(file, start, stop)) as chunks:
            for chunk in chunks:
                count("bytes_downloaded", len(chunk))
                start += len(chunk)
                if checked:
                    crc32c = google_crc32c.extend(crc32c, chunk)
                    if start == stop and crc32c != file.crc32c:
                        raise ChecksumError(
                            f"{file.url}: the download does not match the object's CRC32C "
                            "checksum, so it was damaged on its way or overwritten meanwhile. "
                            "Try again, and check any proxy between here and GCS."
                        )
                yield chunk

    def contents(self, file: StoredFile) -> Generator[bytes, None, None]:
        """Like `chunks`, but with any `Content-Encoding: gzip` undone."""
        with closing(self.chunks(file)) as chunks:
            try:
                yield from inflate(chunks, "gzip", file.url) if file.gzip_encoded else chunks
            except TranscodedError as reply:
                if reply.contents is None:
                    raise
                count("bytes_downloaded", len(reply.contents))
                yield reply.contents
            except InflateError:
                raise ChecksumError(
                    f"{file.url} has Content-Encoding: gzip, but is not a whole gzip stream. "
                    "Upload it again, or clear that setting."
                ) from None

    def writer(self, url: PathLike) -> AbstractContextManager[BinaryIO]:
        """A binary file that appears whole when the block ends, and not at all after an error.

        Missing folders are made. Do not close the file, and do not count on seeking in it.
        """
        url = self._locate(url)
        return self._backend(url).writer(url)

    def conditional_writer(self, url: PathLike, version: str) -> AbstractContextManager[BinaryIO]:
        """As `writer`, but on GCS a ChangedError unless the object is still at `version`.

        After the block, the file of a GCS object has the new version as its `generation`.
        """
        url = self._locate(url)
        backend: Any = self._backend(url)
        return backend.writer(url, version) if url.startswith("gs://") else backend.writer(url)

    def first_writer(self, url: PathLike) -> AbstractContextManager[BinaryIO]:
        """As `writer`, but on GCS and on a disk it fails rather than replace a file."""
        located = self._locate(url)
        if isinstance(backend := self._backend(located), LocalBackend):
            return backend.writer(located, replace=False)
        return self.conditional_writer(url, NO_OBJECT)

    def remove(self, url: PathLike) -> None:
        """Deletes one file, if it is there."""
        url = self._locate(url)
        self._backend(url).remove(url)
