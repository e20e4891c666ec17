"""Where requests go, and as whom."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from xla_data._errors import StorageError, UsageError
from xla_data._storage.gcs.tokens import Tokens, is_outage
from xla_data._storage.secrets import scrub
from xla_data._storage.transport import TransientError

SIGN_IN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, "
    "or pass storage_options={'token': ...}"
)


class Access:
    """The endpoint and credentials that gcsfs finds for `options`, or the emulator's."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._connected = False
        self._tokens: Tokens | None = None
        self._project = options.get("project") or os.environ.get("GCSFS_DEFAULT_PROJECT", "")
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
        self.emulated = emulator not in ("", "default")
        domain = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN", "googleapis.com")
        endpoint = emulator if self.emulated else options.get("endpoint_url")
        endpoint = endpoint or f"https://storage.{domain}"
        self.endpoint: str = (endpoint if "://" in endpoint else f"http://{endpoint}").rstrip("/")
        self._anonymous = self.emulated or options.get("token") == "anon"

    def billing(self) -> dict[str, str]:
        """The query that names who pays for a requester-pays bucket."""
        payer = self._options.get("requester_pays")
        if not payer or self.emulated:
            return {}
        if not isinstance(payer, str):
            payer = self._project
        if not payer:
            raise UsageError("requester_pays=True needs a project: pass its name instead of True.")
        return {"userProject": payer}

    def headers(self, url: str) -> dict[str, str]:
        """Raises TransientError where a later attempt may get a token."""
        if self._anonymous:
            return {}
        try:
            self._connect()
            return {} if self._tokens is None else self._tokens.headers()
        except Exception as error:
            if is_outage(error):
                raise TransientError("the token service cannot be reached") from None
            # The text of these errors can quote the key file or the token.
            raise StorageError(
                f"Cannot reach {url}: the credentials do not work ({type(error).__name__}). "
                f"{SIGN_IN}."
            ) from None

    def reject(self, headers: Mapping[str, str]) -> None:
        if self._tokens is not None:
            self._tokens.reject(headers)

    def _connect(self) -> None:
        from gcsfs.credentials import GoogleCredentials

        with self._lock:
            if self._connected:
                return
            token, access = self._options.get("token"), self._options.get("access", "read_write")
            token = os.fspath(token) if isinstance(token, os.PathLike) else token
            # gcsfs would send a mistyped file name to Google as though it were a token.
            if isinstance(token, str) and token.endswith(".json"):
                token = os.path.expanduser(token)
                os.stat(token)
            # gcsfs discards default credentials that belong to another project than the one it is
            # given, as a payer's often is. Only its own cache of tokens needs the project.
            found = GoogleCredentials(self._project if token == "cache" else "", access, token)
            if found.credentials is None and (self._project, access) in GoogleCredentials.tokens:
                found = GoogleCredentials(self._project, access, "cache")
            self._project = self._project or found.project
            self._tokens = None if found.credentials is None else Tokens(found.credentials)
            self._connected = True

    def advice(self, status: int) -> str:
        """The next step after a refusal."""
        if self.emulated:
            return "Access is anonymous because STORAGE_EMULATOR_HOST is set; unset it to use GCS."
        if self._anonymous:
            return f"Access is anonymous because of token='anon'. {SIGN_IN}."
        if self._tokens is None:
            return f"No credentials were found, so access was anonymous. {SIGN_IN}."
        if status == 401:
            return f"The token was refused repeatedly. {SIGN_IN}."
        return (
            "Grant this account a role on the bucket (roles/storage.objectViewer to read, "
            "roles/storage.objectUser to write), or sign in as another."
        )

    def scrub(self, text: str) -> str:
        token = self._tokens and self._tokens.current
        return scrub(text, {"given": self._options.get("token"), "current": token})
