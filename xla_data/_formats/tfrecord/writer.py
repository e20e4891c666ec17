"""Writes TFRecord files that appear whole or not at all."""

import os
import re
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any

from isal import isal_zlib

from xla_data._errors import UsageError
from xla_data._formats.tfrecord.compression import WINDOW_BITS
from xla_data._formats.tfrecord.encoding import encode
from xla_data._formats.tfrecord.framing import FRAMING_BYTES
from xla_data._native import _core
from xla_data._storage import unclosed
from xla_data._storage.files import normalize, redact
from xla_data._storage.store import Storage

_FLUSH_BYTES = 1 << 20
_ENDING = re.compile(r"\.(gz|gzip|zlib|zz|zst|zstd|bz2|xz|lz4)(-\d+-of-\d+)?$", re.IGNORECASE)
_ENDINGS = {"gz": "gzip", "gzip": "gzip", "zlib": "zlib", "zz": "zlib"}


class TFRecordWriter:
    """Writes one file, local or remote.

    `compression` is "gzip" or "zlib", in any case. Without it, a name that ends in .gz or .zlib
    is compressed so.

    The file appears when the `with` block ends or `close` is called. After an exception in the
    block nothing appears, and an earlier file of that name stays as it was. A program that never
    closes a writer gets no file either, and exits with status 1.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        compression: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._url = redact(normalize(path))
        self._deflater = _deflater(compression or _compression_named(self._url))
        self._pending: list[bytes] = []
        self._pending_bytes = 0
        self._failure: BaseException | None = None
        self._lock = threading.RLock()
        self._stack = ExitStack()
        self._file = self._stack.enter_context(Storage(storage_options).writer(path))
        self._open = True
        # An unclosed file cannot be finished for the user: an exception also drops a writer.
        discard = partial(self._stack.__exit__, UsageError, UsageError("Never closed."), None)
        self._unwatch = unclosed.watch(self, self._url, discard)

    def write(self, record: Mapping[str, Any] | bytes) -> None:
        """Adds bytes as they are, or a dict as an `Example`. A refused record writes nothing."""
        if isinstance(record, Mapping):
            payload = encode(record)
        elif isinstance(record, bytes | bytearray | memoryview):
            payload = bytes(record)
        else:
            raise UsageError(
                f"{self._url}: a record is a dict or bytes, not {type(record).__name__}. Encode "
                "a string, or call a message's SerializeToString()."
            )
        self._write_all([payload])

    def _write_all(self, payloads: list[bytes]) -> None:
        if (largest := max(map(len, payloads))) > _core.MAX_RECORD_BYTES:
            raise UsageError(
                f"{self._url}: a record of {largest:,} bytes is above the limit of "
                f"{_core.MAX_RECORD_BYTES:,}, so it could not be read again. Split it."
            )
        with self._lock:
            if not self._open:
                raise UsageError(f"The writer of {self._url} is closed. Make a new one.")
            self._pending += payloads
            self._pending_bytes += sum(map(len, payloads)) + FRAMING_BYTES * len(payloads)
            if self._pending_bytes >= _FLUSH_BYTES:
                self._flush(last=False)

    def close(self) -> None:
        """Makes the file appear. Later calls do nothing."""
        with self._lock:
            if self._failure is not None:
                raise UsageError(
                    f"{self._url} was not written, because an earlier write failed. Write it again."
                ) from self._failure
            if self._open:
                self._flush(last=True)
                self._open = False
                self._unwatch()
                self._stack.close()
                unclosed.report_written(self._url)

    def __enter__(self) -> "TFRecordWriter":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._discard(error)

    def _flush(self, last: bool) -> None:
        try:
            data = _core.frame(self._pending)
            self._pending, self._pending_bytes = [], 0
            if self._deflater is not None:
                data = self._deflater.compress(data) + (self._deflater.flush() if last else b"")
            self._file.write(data)
        except BaseException as error:
            # Records are missing now, so the file must not appear even if the caller carries on.
            self._failure = error
            self._discard(error)
            raise

    def _discard(self, error: BaseException) -> None:
        with self._lock:
            if self._open:
                self._open = False
                self._unwatch()
                self._stack.__exit__(type(error), error, error.__traceback__)


def _compression_named(url: str) -> str | None:
    if (match := _ENDING.search(url)) and match[1].lower() not in _ENDINGS:
        raise UsageError(
            f"Cannot write {url}: a TFRecord file cannot be compressed as .{match[1]}. End its "
            "name with .gz, or drop the ending."
        )
    return _ENDINGS[match[1].lower()] if match else None


def _deflater(compression: str | None) -> Any:
    if compression is None:
        return None
    for kind, bits in WINDOW_BITS.items():
        if isinstance(compression, str) and compression.lower() == kind:
            return isal_zlib.compressobj(wbits=bits)
    raise UsageError(f"compression must be None, 'gzip' or 'zlib', not {compression!r}.")
