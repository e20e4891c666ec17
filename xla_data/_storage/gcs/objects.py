"""Listing, reading and deleting objects through the JSON API."""

import base64
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, BinaryIO, cast
from urllib.parse import quote

from urllib3 import BaseHTTPResponse

from xla_data._errors import StorageError, UsageError
from xla_data._storage.backend import Listing, TranscodedError, changed
from xla_data._storage.files import StoredFile
from xla_data._storage.gcs.transport import GcsTransport
from xla_data._storage.gcs.upload import Upload

_FIELDS = "name,size,generation,crc32c,contentEncoding,updated"


class GcsBackend:
    def __init__(self, options: Mapping[str, Any], deadline: float, stall_timeout: float) -> None:
        self._transport = GcsTransport(options, deadline, stall_timeout)

    def _get(self, url: str, path: str, query: Mapping[str, str]) -> dict[str, Any] | None:
        def attempt() -> dict[str, Any] | None:
            with self._transport.request(url, "GET", path, query, expect=(200, 404)) as reply:
                return self._transport.document(reply) if reply.status == 200 else None

        return self._transport.retry(url, attempt)

    def stat(self, url: str) -> StoredFile | None:
        bucket, name = _split(url)
        if not name or name.endswith("/"):
            return None
        item = self._get(url, _object_path(url), {})
        return None if item is None else _describe(bucket, item)

    def has_bucket(self, url: str) -> bool:
        # Listing needs a weaker role than asking about the bucket itself.
        path = f"/storage/v1/b/{_split(url)[0]}/o"
        return self._get(url, path, {"maxResults": "1"}) is not None

    def has_prefix(self, url: str) -> bool:
        bucket, name = _split(url)
        page = self._get(url, f"/storage/v1/b/{bucket}/o", {"prefix": name, "maxResults": "1"})
        return bool(page and page.get("items"))

    def scan(self, folder: str, prefix: str, recursive: bool) -> Listing:
        bucket, name = _split(folder)
        query = {
            "prefix": (name.removesuffix("/") + "/" if name else "") + prefix,
            "fields": f"nextPageToken,prefixes,items({_FIELDS})",
            **({} if recursive else {"delimiter": "/"}),
        }
        files: list[StoredFile] = []
        folders: list[str] = []
        while (page := self._get(folder, f"/storage/v1/b/{bucket}/o", query)) is not None:
            # The console and some tools store an empty "name/" to stand for a folder.
            items = [item for item in page.get("items") or [] if not item["name"].endswith("/")]
            files += [_describe(bucket, item) for item in items]
            folders += [f"gs://{bucket}/{inner[:-1]}" for inner in page.get("prefixes") or []]
            if not page.get("nextPageToken"):
                return files, folders
            query["pageToken"] = page["nextPageToken"]
        if "pageToken" in query:
            raise StorageError(f"{folder} vanished in the middle of its listing. Try again.")
        return [], []

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        request = functools.partial(self._request, file, start)
        return self._transport.read_range(file, start, stop, request)

    def stream(self, file: StoredFile, start: int, stop: int) -> Iterator[bytes]:
        request = functools.partial(self._request, file, start)
        return self._transport.stream_range(file, start, stop, request)

    @contextlib.contextmanager
    def _request(self, file: StoredFile, start: int, span: str) -> Iterator[BaseHTTPResponse]:
        with self._transport.request(
            file.url,
            "GET",
            "/download" + _object_path(file.url),
            {"alt": "media", **({"generation": file.version} if file.version else {})},
            # Without Accept-Encoding, GCS inflates a gzip-encoded object and ignores Range.
            headers={"Range": span, "Accept-Encoding": "gzip"},
            expect=(200, 206, 404, 412, 416),
        ) as reply:
            _check_version(reply, file)
            if _is_inflated(reply, file):
                error = TranscodedError(
                    f"{file.url} has Content-Encoding: gzip and came inflated, so it cannot be "
                    "read by ranges. Check any proxy between here and GCS."
                )
                if start == 0:
                    error.contents = b"".join(self._transport.pieces(reply))
                raise error
            yield reply

    @contextlib.contextmanager
    def writer(self, url: str, if_generation: str | None = None) -> Iterator[BinaryIO]:
        conditions = {"ifGenerationMatch": if_generation} if if_generation else {}
        bucket, name = _split(url)
        if not name or name.endswith("/"):
            raise UsageError(f"Cannot write {url}: it names a folder. Add a file name.")
        upload = Upload(self._transport, url, bucket, name, conditions)
        try:
            yield cast(BinaryIO, upload)
            upload.commit()
        finally:
            upload.close()

    def remove(self, url: str) -> None:
        request = functools.partial(self._transport.request, url, "DELETE", _object_path(url), {})

        def attempt() -> None:
            with request(expect=(200, 204, 404)):
                pass

        self._transport.retry(url, attempt)


def _split(url: str) -> tuple[str, str]:
    bucket, _, name = url.removeprefix("gs://").partition("/")
    if not re.fullmatch(r"[\w-][\w.-]*", bucket, re.ASCII):
        raise UsageError(f"{url}: {bucket!r} is not a bucket's name. Write gs://bucket/path.")
    return bucket, name


def _object_path(url: str) -> str:
    bucket, name = _split(url)
    return f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}"


def _describe(bucket: str, item: Mapping[str, Any]) -> StoredFile:
    checksum = item.get("crc32c")
    try:
        mtime = datetime.fromisoformat(item.get("updated", "").replace("Z", "+00:00")).timestamp()
    except ValueError:
        mtime = 0.0
    return StoredFile(
        f"gs://{bucket}/{item['name']}",
        int(item["size"]),
        str(item.get("generation", "")),
        mtime,
        int.from_bytes(base64.b64decode(checksum), "big") if checksum else None,
        item.get("contentEncoding") == "gzip",
    )


def _check_version(reply: BaseHTTPResponse, file: StoredFile) -> None:
    generation = reply.headers.get("x-goog-generation", file.version)
    if reply.status >= 400 or (file.version and generation != file.version):
        raise changed(file)


def _is_inflated(reply: BaseHTTPResponse, file: StoredFile) -> bool:
    return (
        file.gzip_encoded
        and reply.status == 200
        and reply.headers.get("Content-Encoding") != "gzip"
        and reply.headers.get("Content-Length") != str(file.size)
    )
