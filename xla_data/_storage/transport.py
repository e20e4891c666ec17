"""HTTP requests, and the one retry loop: a deadline over all attempts, and a watch for stalls."""

import http.client
import io
import os
import random
import re
import urllib.request
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, suppress
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import certifi
import urllib3
from urllib3 import BaseHTTPResponse

from xla_data._errors import StorageError
from xla_data._parallel import MAX_THREADS, cancellation
from xla_data._storage.backend import changed
from xla_data._storage.files import StoredFile, redact
from xla_data._storage.secrets import scrub

T = TypeVar("T")
RangeRequest = Callable[[str], AbstractContextManager[BaseHTTPResponse]]
"""Makes one request with this Range header."""

_PIECE = 256 << 10
# Reading such a body, of a 404 or a redirect, costs less than a new connection.
_SHORT_BODY = 16 << 10
# A reply has stalled when less than this arrives within the stall timeout.
_PROGRESS = 64 << 10
# A host that has never answered is more likely mistyped than down.
_FIRST_CONTACT_SECONDS = 5.0
_NO_CONTACT = (urllib3.exceptions.NewConnectionError, urllib3.exceptions.SSLError)
_answered: set[str] = set()
NETWORK_ERRORS = (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError)
_MAX_REJECTIONS = 3
# Not the shared generator: back-off must not disturb the user's seeded random numbers.
_jitter = random.SystemRandom()


class TransientError(Exception):
    """An attempt failed in a way that the next one may not."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class TokenRejectedError(Exception):
    """A 401, which a new token may cure. If it keeps coming, `error` is raised."""

    def __init__(self, error: StorageError) -> None:
        self.error = error


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def retry_after(reply: BaseHTTPResponse) -> float:
    seconds = reply.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else 0.0


def basic_login(userinfo: str) -> str:
    """The header for the "user:password" of a URL, in which special characters are escaped."""
    # Latin-1 both ways keeps the bytes as they are.
    return urllib3.make_headers(basic_auth=unquote(userinfo, "latin-1"))["authorization"]


class Transport:
    def __init__(self, options: Mapping[str, Any], deadline: float, stall_timeout: float) -> None:
        self._options = options
        self._deadline = deadline
        self._stall_timeout = min(stall_timeout, deadline)
        self._pools: dict[str, urllib3.PoolManager] = {}

    def scrub(self, text: str, url: str) -> str:
        return scrub(text, self._options, url)

    def _server(self, url: str) -> str:
        return _origin(url)

    def _describe_server(self, url: str) -> str:
        return self._server(url)

    def _is_direct(self, origin: str) -> bool:
        return urlsplit(origin).hostname in ("127.0.0.1", "localhost", "::1")

    def retry(self, url: str, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` until it succeeds, fails for good, or the deadline passes."""
        (result,) = self._retried(url, lambda: [attempt()])
        return result

    def _retried(self, url: str, attempt: Callable[[], Iterable[T]]) -> Generator[T, None, None]:
        """What the attempts give. Each must go on from where the one before it failed."""
        start, attempts, refusals = monotonic(), 0, 0
        while True:
            attempts += 1
            limit, pause = self._deadline, _jitter.uniform(0.5, 1) * 0.1 * 2 ** min(attempts - 1, 6)
            try:
                yield from attempt()
                return
            except StorageError:
                raise
            except TokenRejectedError as refusal:
                if (refusals := refusals + 1) == _MAX_REJECTIONS:
                    raise refusal.error from None
                continue
            except TransientError as error:
                cause, pause = str(error), max(pause, error.retry_after)
            except NETWORK_ERRORS as error:
                cause = self.scrub(f"{type(error).__name__}: {error}", url)
                if isinstance(error, _NO_CONTACT) and self._server(url) not in _answered:
                    limit = min(limit, _FIRST_CONTACT_SECONDS)
            spent = monotonic() - start
            if cancellation().wait(max(min(pause, limit - spent), 0)):
                raise CancelledError
            if spent >= limit:
                raise StorageError(
                    f"{redact(url)}: gave up after {attempts} attempts in {spent:.0f} s; the last: "
                    f"{cause}. Check the connection to {self._describe_server(url)}, or allow "
                    "more seconds with storage_options={'deadline': ...}."
                )

    @contextmanager
    def send(
        self, method: str, address: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Iterator[BaseHTTPResponse]:
        """One request, whatever its reply's status."""
        headers, origin = {"User-Agent": "xla-data", **headers}, _origin(address)
        parts: Any = None
        if body is not None:
            # A socket's timeout bounds each send as a whole, so a large body goes in pieces.
            headers["Content-Length"] = str(len(body))
            view = memoryview(body)
            parts = (view[at : at + _PROGRESS] for at in range(0, len(body), _PROGRESS))
        if origin not in self._pools:
            self._pools.setdefault(origin, _open_pool(origin, self._is_direct(origin)))
        reply = self._pools[origin].urlopen(
            method,
            address,
            headers=headers,
            body=parts,
            timeout=self._stall_timeout,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        _answered.add(origin)
        try:
            yield reply
            if reply.length_remaining is not None and reply.length_remaining <= _SHORT_BODY:
                with suppress(TransientError, *NETWORK_ERRORS):
                    list(self.pieces(reply))
        finally:
            if reply.length_remaining == 0:
                reply.drain_conn()
            # This closes the connection only where part of the body is unread.
            reply.close()
            reply.release_conn()

    def pieces(self, reply: BaseHTTPResponse) -> Iterator[bytes]:
        """The body as it arrives. A socket's timeout alone never ends a very slow reply."""
        since, fresh = monotonic(), 0
        while piece := reply.read1(_PIECE, decode_content=False):
            yield piece
            fresh += len(piece)
            if fresh >= _PROGRESS:
                since, fresh = monotonic(), 0
            elif monotonic() - since > self._stall_timeout and reply.length_remaining != 0:
                raise TransientError(
                    f"the reply stalled, with {fresh} bytes in {self._stall_timeout} s"
                )

    def read_range(self, file: StoredFile, start: int, stop: int, request: RangeRequest) -> bytes:
        # Each piece is copied once, while it is in the CPU cache; `getvalue` then copies nothing.
        body = io.BytesIO(bytes(stop - start))
        body.writelines(self.stream_range(file, start, stop, request))
        return body.getvalue()

    def stream_range(
        self, file: StoredFile, start: int, stop: int, request: RangeRequest
    ) -> Generator[bytes, None, None]:
        """Bytes [start, stop), as they arrive. A retry asks only for the rest."""
        position, cancel = start, cancellation()

        def attempt() -> Iterator[bytes]:
            nonlocal position
            with request(f"bytes={position}-{stop - 1}") as reply:
                at = _first_byte(reply, file, position)
                for piece in self.pieces(reply):
                    yield (wanted := piece[max(position - at, 0) : stop - at])
                    position, at = position + len(wanted), at + len(piece)
                    if position == stop:
                        return
                    if cancel.is_set():
                        break
            raise TransientError(f"the reply ended at byte {position}, not {stop}")

        return self._retried(file.secret_url or file.url, attempt)


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _first_byte(reply: BaseHTTPResponse, file: StoredFile, wanted: int) -> int:
    """Where in the file the reply's body starts."""
    if reply.headers.get("Content-Encoding") == "gzip" and not file.gzip_encoded:
        raise TransientError("something between here and the server compressed the reply")
    if reply.status == 200:
        # The server ignored Range. Only the full length shows that it starts at the first byte.
        if reply.headers.get("Content-Length") != str(file.size):
            raise TransientError("the reply is neither the range nor the whole object")
        return 0
    content_range = reply.headers.get("Content-Range", "")
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", content_range)
    if match and match[3] not in ("*", str(file.size)):
        raise changed(file)
    if not match or int(match[1]) != wanted:
        raise TransientError(f"asked for byte {wanted} onwards, but got {content_range!r}")
    if reply.length_remaining not in (None, int(match[2]) + 1 - wanted):
        raise TransientError(f"the reply's length does not fit its range, {content_range!r}")
    return wanted


def _open_pool(origin: str, direct: bool) -> urllib3.PoolManager:
    authorities = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
    settings: dict[str, Any] = {
        "maxsize": MAX_THREADS + 16,  # Callers run tasks too.
        "ca_certs": authorities or certifi.where(),
    }
    server = urlsplit(origin)
    proxy = urllib.request.getproxies().get(server.scheme)
    if not proxy or direct or urllib.request.proxy_bypass(server.netloc):
        return urllib3.PoolManager(**settings)
    parsed = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = {"Proxy-Authorization": basic_login(parsed.auth)} if parsed.auth else {}
    return urllib3.ProxyManager(parsed._replace(auth=None).url, proxy_headers=login, **settings)
