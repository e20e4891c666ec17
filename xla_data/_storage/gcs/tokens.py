"""Keeps a token fresh, and keeps using a valid one while the token service is down."""

import math
import threading
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from time import monotonic
from typing import Any

from xla_data._parallel import Task, submit
from xla_data._storage.transport import TransientError, is_transient

_REFRESH_AHEAD_SECONDS = 300.0
_USABLE_SECONDS = 5.0
_REFRESH_PAUSE_SECONDS = 5.0
# How long one request waits for a refresh that it could do without.
_OPTIONAL_WAIT_SECONDS = 1.0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_outage(error: BaseException) -> bool:
    from google.auth.exceptions import TransportError

    return any(
        isinstance(cause, TransportError | TransientError) or getattr(cause, "retryable", False)
        for cause in _causes(error)
    )


class Tokens:
    """Signs requests with `google.auth` credentials, for any number of threads."""

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials
        self._lock = threading.Lock()
        self._refresh: Task[None] | None = None
        self._next_refresh = 0.0
        self._rejected = False

    @property
    def current(self) -> str | None:
        return self._credentials.token

    def headers(self) -> dict[str, str]:
        with self._lock:
            seconds = self._seconds_left()
            needed = seconds < _USABLE_SECONDS
            due = seconds < _REFRESH_AHEAD_SECONDS and monotonic() >= self._next_refresh
            if started := (needed or due) and (self._refresh is None or self._refresh.done()):
                self._refresh = submit(self._fetch_token, detached=True)
            refresh = self._refresh
        if refresh is not None and needed:
            try:
                refresh.result()
            except Exception:
                if self._seconds_left() < _USABLE_SECONDS:
                    raise
        elif refresh is not None and started:
            refresh.wait(_OPTIONAL_WAIT_SECONDS)
        return self._applied()

    def reject(self, headers: Mapping[str, str]) -> None:
        """Hears that the server refused these headers, perhaps for a token since replaced."""
        with self._lock:
            self._rejected |= headers == self._applied()

    def _applied(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        self._credentials.apply(headers)
        return headers

    def _seconds_left(self) -> float:
        if self._rejected or not (self.current or self._credentials.valid):
            return 0.0
        if (expiry := self._credentials.expiry) is None:
            return math.inf
        return (expiry.replace(tzinfo=timezone.utc) - datetime.now(timezone.utc)).total_seconds()

    def _fetch_token(self) -> None:
        from google.auth.transport.requests import Request

        request, statuses = Request(), []
        request.session.hooks["response"].append(
            lambda reply, **_: statuses.append(reply.status_code)
        )
        try:
            with request.session:
                self._credentials.refresh(request)
            self._rejected = False
        except Exception as error:
            # google-auth takes a 502 for a refusal.
            if statuses and is_transient(statuses[-1]):
                raise TransientError(f"HTTP {statuses[-1]}") from error
            # A bare token cannot be renewed. The server may yet take it at another attempt.
            self._rejected &= is_outage(error)
            raise
        finally:
            self._next_refresh = monotonic() + _REFRESH_PAUSE_SECONDS
