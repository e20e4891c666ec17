"""Files on this machine."""

import contextlib
import errno
import functools
import os
import secrets
import stat
from collections.abc import Iterator
from typing import BinaryIO

from xla_data._errors import NotFoundError, StorageError
from xla_data._storage.backend import Listing, changed
from xla_data._storage.files import StoredFile


def _failure(action: str, path: str, error: OSError) -> StorageError:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
    return kind(
        f"Cannot {action} {path}: {error.strerror}. Check the path, its permissions and the disk."
    )


def _open_unnamed(folder: str) -> BinaryIO | None:
    """A file that ends with its process, even by kill -9, where the file system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _link(unnamed: BinaryIO, target: str, partial: str, replace: bool) -> None:
    # Only with a `src_dir_fd` does Python make the call that follows the link in /proc.
    link = functools.partial(
        os.link, f"/proc/self/fd/{unnamed.fileno()}", src_dir_fd=unnamed.fileno()
    )
    try:
        link(target)
    except FileExistsError:
        link(partial)
        _rename(partial, target, replace)


def _rename(partial: str, target: str, replace: bool) -> None:
    if not replace:
        try:
            return os.link(partial, target)
        except FileExistsError:
            raise
        except OSError:
            pass  # Some mounts, such as gcsfuse, have no links.
    os.replace(partial, target)


class LocalBackend:
    def stat(self, url: str) -> StoredFile | None:
        try:
            status = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(url):
                raise NotFoundError(
                    f"{url} is a link to {os.readlink(url)}, which does not exist. "
                    "Restore that file, or remove the link."
                ) from None
            return None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # A long list in braces.
                return None
            raise _failure("read", url, error) from error
        if not stat.S_ISREG(status.st_mode):
            return None
        return StoredFile(url, status.st_size, str(status.st_mtime_ns), status.st_mtime)

    def scan(self, folder: str, prefix: str, recursive: bool) -> Listing:
        return self._scan(folder, prefix, recursive, frozenset())

    def _scan(self, folder: str, prefix: str, recursive: bool, above: frozenset[str]) -> Listing:
        try:
            with os.scandir(folder or "/") as scan:
                entries = [entry for entry in scan if entry.name.startswith(prefix)]
        except (FileNotFoundError, NotADirectoryError):
            return [], []
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return [], []
            raise _failure("list", folder, error) from error
        files, folders = [], []
        for entry in entries:
            if entry.is_dir():
                folders.append(entry.path)
            elif entry.name.startswith(".") and not entry.is_file():
                continue  # Editors leave dangling hidden links as their locks.
            elif file := self.stat(entry.path):
                files.append(file)
        if recursive:
            above |= {os.path.realpath(folder)}
            for inner in folders:
                # Only root may list the lost+found folder at the top of a disk.
                if os.path.realpath(inner) not in above and not inner.endswith("/lost+found"):
                    files += self._scan(inner, "", True, above)[0]
        return files, folders

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        try:
            with open(file.url, "rb", buffering=0) as stream:
                stream.seek(start)
                data = stream.read(stop - start)
                while len(data) < stop - start and (more := stream.read(stop - start - len(data))):
                    data += more  # A network file system may answer in parts.
                status = os.fstat(stream.fileno())
        except FileNotFoundError:
            raise changed(file, "was deleted") from None
        except OSError as error:
            raise _failure("read", file.url, error) from error
        if len(data) < stop - start or status.st_size < file.size:
            raise changed(file, f"was cut short, from {file.size} to {status.st_size} bytes,")
        if str(status.st_mtime_ns) != file.version or status.st_size != file.size:
            raise changed(file, "changed")
        return data

    @contextlib.contextmanager
    def writer(self, url: str, *, replace: bool = True) -> Iterator[BinaryIO]:
        target = os.path.realpath(url)
        if os.path.exists(target) and not os.path.isfile(target):
            raise StorageError(f"Cannot write {url}: it is a folder or a device. Name a file.")
        folder, name = os.path.split(target)
        # Hidden, so that what a killed writer leaves is never taken for a shard.
        partial = os.path.join(folder, f".{name[:48]}.{secrets.token_hex(6)}.tmp")
        try:
            os.makedirs(folder, exist_ok=True)
            unnamed = _open_unnamed(folder)
            stream = unnamed or open(partial, "xb")  # noqa: SIM115
        except OSError as error:
            raise _failure("write", url, error) from error
        try:
            yield stream
            try:
                stream.flush()
                os.fsync(stream.fileno())
                if unnamed:
                    _link(unnamed, target, partial, replace)
                else:
                    _rename(partial, target, replace)
            except OSError as error:
                raise _failure("write", url, error) from error
        finally:
            with contextlib.suppress(OSError):
                stream.close()
            with contextlib.suppress(OSError):
                os.unlink(partial)

    def remove(self, url: str) -> None:
        try:
            os.unlink(url)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise _failure("remove", url, error) from error
