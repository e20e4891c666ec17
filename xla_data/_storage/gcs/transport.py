"""Signed requests to GCS's JSON API.

gcsfs's own requests cannot serve here: they hide a reply's status and Content-Range, their
retries cannot be bounded, and their event loop does not survive a fork.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlencode

from urllib3 import BaseHTTPResponse

from xla_data._errors import StorageError
from xla_data._storage.backend import AccessError, ChangedError
from xla_data._storage.gcs.access import Access
from xla_data._storage.transport import (
    NETWORK_ERRORS,
    TokenRejectedError,
    TransientError,
    Transport,
    is_transient,
    retry_after,
)


class GcsTransport(Transport):
    def __init__(self, options: Mapping[str, Any], deadline: float, stall_timeout: float) -> None:
        super().__init__(options, deadline, stall_timeout)
        self._access = Access(options)

    def scrub(self, text: str, url: str) -> str:
        return self._access.scrub(text)

    def _server(self, url: str) -> str:
        return super()._server(self._access.endpoint)

    def _describe_server(self, url: str) -> str:
        return self._access.endpoint + " (from STORAGE_EMULATOR_HOST)" * self._access.emulated

    def _is_direct(self, origin: str) -> bool:
        return self._access.emulated or super()._is_direct(origin)

    @contextmanager
    def request(
        self,
        url: str,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        expect: tuple[int, ...] = (200,),
    ) -> Iterator[BaseHTTPResponse]:
        """One attempt, on behalf of `url`. A status outside `expect` raises."""
        login = self._access.headers(url)
        if query is not None:
            path += "?" + urlencode({**query, **self._access.billing()}, quote_via=quote)
        address = self._access.endpoint + path
        with self.send(method, address, {**login, **(headers or {})}, body) as reply:
            if reply.status not in expect:
                raise self._failure(url, reply, login)
            yield reply

    def document(self, reply: BaseHTTPResponse) -> dict[str, Any]:
        try:
            document = json.loads(b"".join(self.pieces(reply)))
        except ValueError:
            document = None
        if not isinstance(document, dict):
            raise TransientError("the reply is not a JSON object")
        return document

    def _failure(self, url: str, reply: BaseHTTPResponse, login: Mapping[str, str]) -> Exception:
        try:
            message = str(self.document(reply)["error"]["message"])
        except (TransientError, KeyError, TypeError, *NETWORK_ERRORS):
            message = reply.reason or ""
        cause = f"HTTP {reply.status}, {self._access.scrub(message)}"
        if is_transient(reply.status):
            return TransientError(cause, retry_after(reply))
        refusal = f"{url}: the request was refused ({cause})."
        if "requester pays" in message.lower():
            return StorageError(
                f"{refusal} Pass storage_options={{'requester_pays': 'a-project'}}."
            )
        if reply.status == 412:
            return ChangedError(f"{refusal} Another writer came first; open the object again.")
        if reply.status not in (401, 403):
            return StorageError(f"{refusal} Check the bucket and the object's name.")
        error = AccessError(f"{refusal} {self._access.advice(reply.status)}")
        if reply.status == 401 and login:
            self._access.reject(login)
            return TokenRejectedError(error)
        return error
