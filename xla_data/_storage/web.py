"""Files at http(s):// and hf:// URLs. fsspec lists them, and our transport reads them."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import Any
from urllib.parse import urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse

from xla_data._errors import StorageError, UsageError
from xla_data._storage.backend import AccessError, Listing, changed
from xla_data._storage.files import StoredFile, redact
from xla_data._storage.fsspec_backend import FsspecBackend, describe
from xla_data._storage.patterns import has_wildcard
from xla_data._storage.transport import (
    TransientError,
    Transport,
    basic_login,
    is_transient,
    retry_after,
)

_MAX_REDIRECTS = 10
_GONE = (404, 410)
# The Hub limits how often one may list, and a dataset looks at its folder several times.
_HUB_LISTING_SECONDS = 30.0


@contextlib.contextmanager
def _request(
    transport: Transport,
    method: str,
    url: str,
    private: Mapping[str, str],
    headers: Mapping[str, str],
    examine: Callable[[BaseHTTPResponse], None] = lambda reply: None,
) -> Iterator[tuple[BaseHTTPResponse, str]]:
    """The reply at the end of any redirects, and its URL. Only the first host gets `private`."""
    try:
        parsed = urllib3.util.parse_url(url)
    except ValueError:
        raise UsageError(f"{redact(url)} is not a valid URL. Check its host and port.") from None
    private = {**private, **({"Authorization": basic_login(parsed.auth)} if parsed.auth else {})}
    address = first = parsed._replace(auth=None).url
    for _ in range(_MAX_REDIRECTS):
        same_host = urlsplit(address)[:2] == urlsplit(first)[:2]
        sent = {**(private if same_host else {}), "Accept-Encoding": "identity", **headers}
        with transport.send(method, address, sent) as reply:
            examine(reply)
            if not (location := reply.get_redirect_location()):
                yield reply, address
                return
            address = urljoin(address, location)
    raise StorageError(f"{redact(url)} redirects more than {_MAX_REDIRECTS} times. Check the URL.")


def _check_status(reply: BaseHTTPResponse, url: str) -> None:
    if is_transient(reply.status):
        raise TransientError(f"HTTP {reply.status}", retry_after(reply))
    if reply.status not in (200, 206):
        raise (AccessError if reply.status in (401, 403) else StorageError)(
            f"{redact(url)}: the request was refused (HTTP {reply.status}). Check the URL and its "
            "credentials; a signed URL may have expired."
        )


def _check_range_reply(reply: BaseHTTPResponse, file: StoredFile) -> None:
    length = reply.headers.get("Content-Length", str(file.size))
    if reply.status in (*_GONE, 416):
        raise changed(file)
    _check_status(reply, file.url)
    if reply.status == 200 and length != str(file.size) and "Content-Encoding" not in reply.headers:
        raise changed(file)


class HttpBackend(FsspecBackend):
    def stat(self, url: str) -> StoredFile | None:
        private = self._options.get("headers", {})

        def attempt() -> StoredFile | None:
            with _request(self._transport, "HEAD", url, private, {}) as (reply, address):
                if reply.status == 200 and "Content-Length" in reply.headers:
                    return _describe(url, reply, address)
            # A signed URL allows one method, and some servers have no HEAD.
            first_byte = {"Range": "bytes=0-0"}
            with _request(self._transport, "GET", url, private, first_byte) as (reply, address):
                if reply.status in _GONE:
                    return None
                if reply.status != 416:  # An empty file has no first byte.
                    _check_status(reply, url)
                return _describe(url, reply, address)

        return self._transport.retry(url, attempt)

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        url, private = file.secret_url or file.url, self._options.get("headers", {})
        field, _, version = file.version.partition("=")

        @contextlib.contextmanager
        def request(span: str) -> Iterator[BaseHTTPResponse]:
            with _request(self._transport, "GET", url, private, {"Range": span}) as (reply, _):
                _check_range_reply(reply, file)
                if reply.headers.get(field, version) != version:
                    raise changed(file)
                yield reply

        return self._transport.read_range(file, start, stop, request)


def _describe(url: str, reply: BaseHTTPResponse, address: str) -> StoredFile | None:
    if address.endswith("/") and "html" in reply.headers.get("Content-Type", ""):
        return None  # The index page of a folder.
    if reply.status == 200:
        size = reply.headers.get("Content-Length", "")
    else:
        size = reply.headers.get("Content-Range", "/0").rpartition("/")[2]
    versions = {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}
    encoded = reply.headers.get("Content-Encoding") == "gzip"
    return describe(url, {"size": size if size.isdecimal() else None, **versions}, encoded)


class HubBackend(FsspecBackend):
    """The Hugging Face Hub, where fsspec's check after each range would cost a listing."""

    _system: Any = None
    _listed_at = 0.0

    def _connect(self, url: str) -> tuple[Any, str]:
        import fsspec

        if self._system is None or monotonic() - self._listed_at > _HUB_LISTING_SECONDS:
            self._system = fsspec.filesystem("hf", **{**self._options, "skip_instance_cache": True})
            self._listed_at = monotonic()
        return self._system, url.removeprefix("hf://").rstrip("/")

    def scan(self, folder: str, prefix: str, recursive: bool) -> Listing:
        # Its parent's listing, which is kept, shows that a pattern is no folder's name.
        if has_wildcard(folder) and not self._call(folder, "list", lambda hub, at: hub.isdir(at)):
            return [], []
        return super().scan(folder, prefix, recursive)

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        if file.url.startswith("hf://buckets/"):
            return super().read(file, start, stop)
        address, private = self._call(file.url, "read", _hub_address)

        def check_version(reply: BaseHTTPResponse) -> None:
            # The Hub names the contents by their hash, before it redirects to where they are.
            tag = reply.headers.get("X-Linked-Etag")
            if tag is None and "X-Repo-Commit" in reply.headers:
                tag = reply.headers.get("ETag")
            digest = re.fullmatch(r'(?:W/)?"?([0-9a-f]+)"?', tag or "")
            known = (file.sha256 or "", file.version.removeprefix("blob_id="))
            if digest and digest[1] not in known and len(digest[1]) in map(len, known):
                raise changed(file)

        @contextlib.contextmanager
        def request(span: str) -> Iterator[BaseHTTPResponse]:
            sent = _request(
                self._transport, "GET", address, private, {"Range": span}, check_version
            )
            with sent as (reply, _):
                _check_range_reply(reply, file)
                yield reply

        return self._transport.read_range(file, start, stop, request)


def _hub_address(system: Any, path: str) -> tuple[str, dict[str, str]]:
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    place = system.resolve_path(path)
    address = hf_hub_url(
        place.repo_id,
        place.path_in_repo,
        repo_type=place.repo_type,
        revision=place.revision,
        endpoint=system.endpoint,
    )
    return address, build_hf_headers(token=system.token)
