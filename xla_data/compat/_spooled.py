"""The files that `compat.gcsfs.open` gives for writing, since an object cannot be edited."""

import atexit
import contextlib
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any, TypeVar

from xla_data._storage import unclosed
from xla_data._storage.backend import ChangedError
from xla_data._storage.store import NO_OBJECT, Storage

_T = TypeVar("_T")

_MAX_CONFLICTS = 64

_open: "weakref.WeakSet[SpooledFile]" = weakref.WeakSet()


class SpooledFile(io.BufferedIOBase):
    """A local copy of an object, uploaded whole whenever it is flushed after a change."""

    _changed = False

    def __init__(self, storage: Storage, url: str, kind: str, encoding: str) -> None:
        self._storage, self._pid = storage, os.getpid()
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self.name, self._encoding, self._appends = url, encoding, kind == "a"
        self._version = ""
        """Of the object that the copy was made from. Mode "w" has none, and replaces any."""
        if kind != "w":
            self._version = _despite_other_writers(lambda: self._download(self._copy))
        self._appended_from = self._copy.tell() if self._appends else None
        """Where the bytes start that this file has appended since its last upload."""
        self._copy.seek(self._appended_from or 0)
        self._changed = self._version in ("", NO_OBJECT)
        _open.add(self)

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def read(self, size: int | None = -1) -> bytes:
        return self._copy.read(size)

    read1 = read

    def readline(self, size: int | None = -1) -> bytes:
        return self._copy.readline(size)

    def tell(self) -> int:
        return self._copy.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._copy.seek(offset, whence)

    def write(self, data: Any) -> int:
        if self._appends:
            self._copy.seek(0, io.SEEK_END)
        self._changed = True
        return self._copy.write(data.encode(self._encoding) if isinstance(data, str) else data)

    def truncate(self, size: int | None = None) -> int:
        self._changed, self._appended_from = True, None
        return self._copy.truncate(size)

    def flush(self) -> None:
        if not self._changed:
            return
        try:
            self._upload()
        except ChangedError:
            if self._appended_from is None:
                raise
            _despite_other_writers(self._append_to_newest)

    def _download(self, target: IO[bytes]) -> str:
        """Replaces the contents of `target` by the object's, and gives their version."""
        target.seek(0)
        target.truncate()
        if (existing := self._storage.find(self.name)) is None:
            return NO_OBJECT
        target.writelines(self._storage.contents(existing))
        return existing.version

    def _upload(self) -> None:
        position = self._copy.tell()
        self._copy.seek(0)
        try:
            with self._storage.conditional_writer(self.name, self._version) as target:
                shutil.copyfileobj(self._copy, target, 8 << 20)
            self._appended_from = self._copy.tell() if self._appends else None
        finally:
            self._copy.seek(position)
        self._version = self._version and target.generation  # type: ignore[attr-defined]
        self._changed = False

    def _append_to_newest(self) -> None:
        newest = tempfile.TemporaryFile()  # noqa: SIM115
        version, start = self._download(newest), newest.tell()
        self._copy.seek(self._appended_from or 0)
        shutil.copyfileobj(self._copy, newest)
        self._copy.close()
        self._copy, self._version, self._appended_from = newest, version, start
        self._upload()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._copy.close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._changed &= kind is None
        self.close()

    def __del__(self) -> None:
        if not self.closed:
            self.close_unattended()

    def close_unattended(self, upload: bool = True) -> None:
        """Closes the file for a program that did not, where an error would go unseen."""
        # A forked child holds a copy of its parent's file, which is not its to upload.
        self._changed &= upload and self._pid == os.getpid()
        try:
            self.close()
        except Exception as error:
            unclosed.report_lost(self.name, str(error))


class SpooledTextFile(io.TextIOWrapper):
    def write(self, text: str | bytes) -> int:
        # torch_xla's files took either type in every mode.
        if isinstance(text, str):
            return super().write(text)
        self.buffer.write(text)
        return len(text)

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        self.buffer.__exit__(kind, *details)  # type: ignore[attr-defined]

    def __del__(self) -> None:
        self.buffer.__del__()  # type: ignore[attr-defined]


def _despite_other_writers(step: Callable[[], _T]) -> _T:
    """Repeats `step` for as long as others replace the object in the middle of it."""
    for _ in range(_MAX_CONFLICTS):
        with contextlib.suppress(ChangedError):
            return step()
    return step()


@atexit.register
def _close_all() -> None:
    # Once the interpreter collects them, it is too late for a request.
    for file in list(_open):
        file.close_unattended(upload=not unclosed.has_crashed())
