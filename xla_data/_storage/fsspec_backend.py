"""Every URL that is neither local nor on GCS, through its fsspec file system."""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, TypeVar, cast

from xla_data._errors import StorageError, UsageError, XlaDataError
from xla_data._storage.backend import AccessError, Listing, changed
from xla_data._storage.files import StoredFile, is_chain, redact, split_chain
from xla_data._storage.transport import TransientError, Transport, is_transient

_T = TypeVar("_T")

# File systems disagree on what they call the field that changes with the contents.
_VERSIONS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "last_modified")
_WEAK_VERSIONS = ("Last-Modified", "modify", "CRC", "created")
# The builtin, aiohttp and httpx classes for a connection that broke, whose packages are optional.
_BROKEN_CONNECTION = {
    *("ConnectionError", "TimeoutError"),
    *("ClientConnectionError", "ClientPayloadError", "TransportError"),
}


class FsspecBackend:
    def __init__(self, options: Mapping[str, Any], deadline: float, stall_timeout: float) -> None:
        self._options = options
        self._transport = Transport(options, deadline, stall_timeout)
        # Blocking file systems, such as FTP and ZIP, share one connection or handle.
        self._lock = threading.RLock()

    def _connect(self, url: str) -> tuple[Any, str]:
        import fsspec

        system, path = fsspec.core.url_to_fs(url, **self._options)
        system.invalidate_cache(path)
        return system, path

    def _call(self, url: str, action: str, operation: Callable[[Any, str], _T]) -> _T:
        """`operation(file_system, path)`, retried. If nothing is there, a `_MissingError`."""
        if "::" in url and not is_chain(url):
            # fsspec would cut the URL there, and read or overwrite another file.
            raise UsageError(
                f"Cannot {action} {redact(url)}: fsspec reserves '::' for chains such as "
                "zip://a::b.zip. To name several paths, pass a list; otherwise rename the file."
            )

        def attempt() -> _T:
            try:
                with self._lock:
                    system, path = self._connect(url)
                with contextlib.nullcontext() if system.async_impl else self._lock:
                    return operation(system, path)
            except (XlaDataError, TransientError):
                raise
            except Exception as error:
                raise self._failure(url, action, error) from None

        return self._transport.retry(url, attempt)

    def _failure(self, url: str, action: str, error: BaseException) -> Exception:
        # Over HTTP, fsspec reports any failure of a lookup as a missing file.
        root = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
        status = getattr(root, "status", getattr(getattr(root, "response", None), "status_code", 0))
        status = status if isinstance(status, int) else 0
        cause = self._transport.scrub(f"{type(root).__name__}: {root}", url)
        if is_transient(status) or _BROKEN_CONNECTION & {c.__name__ for c in type(root).__mro__}:
            return TransientError(cause)
        kind = StorageError
        if status in (401, 403) or isinstance(error, PermissionError):
            kind = AccessError
        elif isinstance(error, FileNotFoundError | NotADirectoryError):
            kind = _MissingError
        return kind(
            f"Cannot {action} {redact(url)}: {cause}. Check the URL and storage_options, "
            "and that the package for its protocol is installed."
        )

    def stat(self, url: str) -> StoredFile | None:
        try:
            info = self._call(url, "read", lambda system, path: system.info(path))
        except _MissingError:
            return None
        return describe(url, info) if info["type"] == "file" else None

    def scan(self, folder: str, prefix: str, recursive: bool) -> Listing:
        def listing(system: Any, path: str) -> tuple[str, list[Any]]:
            if recursive:
                return path, list(system.find(path, detail=True).values())
            return path, system.ls(path, detail=True)

        try:
            path, infos = self._call(folder, "list", listing)
        except _MissingError:
            return [], []
        head, tail = split_chain(folder)
        files, folders = [], []
        for info in infos:
            name = info["name"].strip("/").removeprefix(path.strip("/")).strip("/")
            if not name or not name.startswith(prefix):
                continue
            url = f"{head if head.endswith('/') else head + '/'}{name}{tail}"
            if info["type"] == "directory":
                folders.append(url)
            elif info["type"] == "file" and info.get("size") is not None:
                files.append(describe(url, info))
            elif file := self.stat(url):
                files.append(file)
        return files, folders

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        from fsspec import AbstractFileSystem

        def read(system: Any, path: str) -> bytes:
            # The default `cat_file` opens a file, which would read ahead beyond the range.
            opens = getattr(system.cat_file, "__func__", None) is AbstractFileSystem.cat_file
            data = system.cat_file(
                path, start=start, end=stop, **({"cache_type": "none"} if opens else {})
            )
            # fsspec has no common way to pin a version, so look whether it is still the same.
            now = self.stat(url)
            if now is None or now.size != file.size or _is_other_version(now, file):
                raise changed(file)
            if len(data) == file.size:
                return bytes(data[start:stop])
            if len(data) != stop - start:
                raise TransientError(
                    f"asked for {stop - start} bytes at byte {start}, got {len(data)}"
                )
            return bytes(data)

        url = file.secret_url or file.url
        try:
            return self._call(url, "read", read)
        except _MissingError:
            raise changed(file, "was deleted") from None

    @contextlib.contextmanager
    def writer(self, url: str) -> Iterator[BinaryIO]:
        def upload(system: Any, path: str) -> None:
            spool.seek(0)
            with contextlib.suppress(OSError, NotImplementedError):
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            with system.transaction, system.open(path, "wb") as target:
                shutil.copyfileobj(spool, target, 8 << 20)

        # A bad URL is refused before the caller has done the work.
        self._call(url, "write", lambda system, path: None)
        # Many file systems publish a half-written file when it is closed after an error.
        with tempfile.TemporaryFile() as spool:
            yield cast(BinaryIO, spool)
            self._call(url, "write", upload)

    def remove(self, url: str) -> None:
        with contextlib.suppress(_MissingError):
            self._call(url, "remove", lambda system, path: system.rm_file(path))


class _MissingError(StorageError):
    pass


def _is_other_version(now: StoredFile, listed: StoredFile) -> bool:
    """A listing and a lookup may name different fields, which cannot be compared."""
    return (
        now.version != listed.version and now.version.split("=")[0] == listed.version.split("=")[0]
    )


def describe(url: str, info: Mapping[str, Any], gzip_encoded: bool = False) -> StoredFile:
    shown = redact(url)
    if info.get("size") is None:
        raise StorageError(f"{shown}: the server does not tell its size. Download it first.")
    names = [name for name in _VERSIONS + _WEAK_VERSIONS if info.get(name)]
    value = info[names[0]] if names else ""
    value = value.timestamp() if hasattr(value, "timestamp") else value
    return StoredFile(
        shown,
        int(info["size"]),
        f"{names[0]}={value}" if names else "",
        gzip_encoded=gzip_encoded,
        secret_url=None if shown == url else url,
        sha256=getattr(info.get("lfs"), "sha256", None),
    )
