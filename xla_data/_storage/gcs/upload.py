"""A resumable upload. GCS shows the object only once its last byte and its checksum are in."""

import base64
import contextlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any
from urllib.parse import urlsplit

import google_crc32c

from xla_data._errors import StorageError
from xla_data._storage.gcs.transport import GcsTransport
from xla_data._storage.transport import TransientError

# Every part but the last must be a multiple of 256 KiB.
PART_BYTES = 16 << 20
_NO_SUCH_METHOD = (405, 501)
_SESSION_GONE = (404, 410)
_EXPECTED = (200, 201, 308, *_SESSION_GONE)
_MAX_RESTARTS = 3


class _RestartError(StorageError):
    """This session cannot give the object, but a new one may."""


class _SentParts:
    """A temporary copy of what was sent, for as long as it leaves half of its disk's room free."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self.is_whole = True

    def add(self, part: bytes) -> None:
        if not self.is_whole:
            return
        with contextlib.suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            size = self._file.seek(0, io.SEEK_END) + len(part)
            if size < shutil.disk_usage(tempfile.gettempdir()).free:
                self._file.write(part)
                self._file.flush()
                return
        self.close()

    def __iter__(self) -> Iterator[bytes]:
        if self._file is not None:
            self._file.seek(0)
            while part := self._file.read(PART_BYTES):
                yield part

    def close(self) -> None:
        file, self._file, self.is_whole = self._file, None, False
        with contextlib.suppress(OSError):
            if file is not None:
                file.close()


class Upload(io.RawIOBase):
    """Closing it without `commit` leaves any earlier object of that name as it was."""

    def __init__(
        self,
        transport: GcsTransport,
        url: str,
        bucket: str,
        name: str,
        conditions: Mapping[str, str],
    ) -> None:
        self._transport, self._url = transport, url
        self._bucket, self._name, self._conditions = bucket, name, conditions
        self._pending = bytearray()
        self._sent_parts = _SentParts()
        self._sent = self._restarts = 0
        self._crc32c = 0
        self._method = "PUT"
        self.generation = ""
        """Of the object, once it is committed."""
        # Begun now, so that a refusal comes before the caller has done the work.
        self._session = transport.retry(url, self._begin)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._sent + len(self._pending)

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError("write to closed file")
        view = memoryview(data)
        if not view.nbytes:
            return 0
        view = view.cast("B")
        for start in range(0, len(view), PART_BYTES):
            self._pending += view[start : start + PART_BYTES]
            if len(self._pending) > PART_BYTES:
                self._upload(PART_BYTES, last=False)
        return len(view)

    def commit(self) -> None:
        self._upload(len(self._pending), last=True)

    def close(self) -> None:
        self._sent_parts.close()
        super().close()

    def _upload(self, size: int, last: bool) -> None:
        with memoryview(self._pending) as view:
            part = bytes(view[:size])
        self._send_or_restart(part, last)
        if not last:
            self._sent_parts.add(part)
        del self._pending[:size]

    def _send_or_restart(self, part: bytes, last: bool) -> None:
        earlier: Iterable[bytes] = ()
        while True:
            try:
                for each in earlier:
                    self._send(each, last=False)
                return self._send(part, last)
            except _RestartError as error:
                self._restarts += 1
                if not self._sent_parts.is_whole:
                    raise StorageError(
                        f"{error} {tempfile.gettempdir()} had no room for a copy to send again. "
                        "Write it again, with TMPDIR on a larger disk."
                    ) from None
                if self._restarts > _MAX_RESTARTS:
                    raise StorageError(
                        f"{error} That happened {self._restarts} times. Check any proxy between "
                        "here and GCS, and write it again."
                    ) from None
            self._session = self._transport.retry(self._url, self._begin)
            self._sent, self._crc32c, earlier = 0, 0, self._sent_parts

    def _begin(self) -> str:
        with self._transport.request(
            self._url,
            "POST",
            f"/upload/storage/v1/b/{self._bucket}/o",
            {"uploadType": "resumable", "name": self._name, **self._conditions},
            headers={"Content-Type": "application/json"},
            body=json.dumps({"name": self._name}).encode(),
        ) as reply:
            # Keep to our own endpoint, whichever host the reply names.
            location = urlsplit(reply.headers.get("Location", ""))
        if not location.query:
            raise TransientError("the reply names no upload session")
        return f"{location.path}?{location.query}"

    def _send(self, part: bytes, last: bool) -> None:
        crc32c = google_crc32c.extend(self._crc32c, part)
        checksum = base64.b64encode(crc32c.to_bytes(4, "big")).decode()
        end = self._sent + len(part)
        total = end if last else "*"
        stored: int | None = self._sent

        def put(first: int) -> int | None:
            """Sends from `first`, if anything. Gives the bytes stored, or None once complete."""
            span = f"{first}-{end - 1}" if first < end else "*"
            headers = {
                "Content-Range": f"bytes {span}/{total}",
                "Content-Type": "application/octet-stream",
                **({"X-Goog-Hash": f"crc32c={checksum}"} if last else {}),
            }
            body = part[first - self._sent :]
            expect = _EXPECTED + _NO_SUCH_METHOD * (self._method == "PUT")
            with self._transport.request(
                self._url, self._method, self._session, headers=headers, body=body, expect=expect
            ) as reply:
                if reply.status in _NO_SUCH_METHOD:
                    # GCS takes either. Stand-ins that were written for gcsfs know only POST.
                    self._method = "POST"
                    return put(first)
                if reply.status == 308:
                    kept = reply.headers.get("Range")
                    return int(kept.rpartition("-")[2]) + 1 if kept else 0
                if reply.status in _SESSION_GONE:
                    raise _RestartError(f"{self._url}: GCS ended the upload (HTTP {reply.status}).")
                item = self._transport.document(reply)
                self.generation = str(item.get("generation", ""))
                if item.get("crc32c", checksum) != checksum:
                    raise _RestartError(f"{self._url}: its CRC32C shows damage on the way.")
                return None

        def attempt() -> None:
            nonlocal stored
            first, stored = stored, None
            # After a failure, only the server knows how much arrived.
            first = put(end) if first is None else first
            if first is not None and (first < end or last):
                if first < self._sent:
                    raise _RestartError(f"{self._url}: GCS lost part of the upload.")
                first = put(first)
            if first is not None and (first < end or last):
                stored = first
                raise TransientError(f"only {first} of {end} bytes were stored")

        try:
            self._transport.retry(self._url, attempt)
        except StorageError as error:
            if "CRC32C" in str(error).removeprefix(self._url):
                raise _RestartError(f"{self._url}: its CRC32C shows damage on the way.") from None
            raise
        self._sent, self._crc32c = end, crc32c
