"""Credentials are mocks throughout: no test here runs Google's search for real ones."""

import base64
import functools
import http.server
import ipaddress
import logging
import ssl
import threading
import traceback
from datetime import datetime, timedelta, timezone

import google.auth
import google.auth.credentials
import google.oauth2.credentials
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError

from tests.support import gcs
from xla_data._errors import StorageError
from xla_data._storage import transport
from xla_data._storage.store import Storage

SECRET = "made-up-secret-0123456789"
URL = "gs://bucket/shard"


class MockCredentials(google.auth.credentials.Credentials):
    def __init__(self, *failures):
        super().__init__()
        self.failures = list(failures)

    def refresh(self, request):
        if self.failures:
            raise self.failures.pop()
        self.token = SECRET


@pytest.fixture(autouse=True)
def searches(monkeypatch):
    """Replaces each way in which gcsfs looks for credentials by one that finds none."""
    from gcsfs.credentials import GoogleCredentials

    calls = []

    def find_none(*_, **__):
        calls.append(1)
        raise DefaultCredentialsError

    monkeypatch.setattr(google.auth, "default", find_none)
    for method in ("_connect_cloud", "_connect_cache", "_connect_browser"):
        monkeypatch.setattr(GoogleCredentials, method, find_none)
    return calls


@pytest.fixture
def connect(server, monkeypatch):
    """Makes a Storage that takes our loopback server for the real GCS."""
    server.put("shard", b"data")
    with monkeypatch.context() as patch:
        patch.delenv("STORAGE_EMULATOR_HOST")
        yield lambda **options: Storage({"endpoint_url": server.endpoint, **options})


def authorizations(server):
    return {
        {key.lower(): value for key, value in request.headers.items()}.get("authorization")
        for request in server.requests
    }


def shown(caught):
    return "".join(traceback.format_exception(caught.value))


def test_with_an_emulator_access_is_anonymous_and_goes_there_alone(server, searches, monkeypatch):
    with gcs.server() as emulator:
        for variable in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(variable, server.endpoint)
        for token in (None, "google_default", MockCredentials()):
            storage = Storage({"token": token, "endpoint_url": server.endpoint})
            with storage.writer(URL) as stream:
                stream.write(b"data")
            assert storage.read(storage.resolve("gs://bucket")[0]) == b"data"
    assert authorizations(emulator) == {None}
    assert not server.requests
    assert not searches


def test_default_credentials_sign_every_request(server, connect, monkeypatch):
    monkeypatch.setattr(google.auth, "default", lambda **_: (MockCredentials(), "project"))
    storage = connect(requester_pays=True)
    assert storage.read(storage.stat(URL)) == b"data"
    assert authorizations(server) == {f"Bearer {SECRET}"}
    assert {request.query["userProject"] for request in server.requests} == {"project"}


def test_without_credentials_public_data_reads_and_a_refusal_says_why(server, connect, searches):
    storage = connect()
    file = storage.stat(URL)
    assert searches
    server.fail(401)
    with pytest.raises(StorageError, match=f"{URL}.*No credentials were found.*gcloud auth"):
        storage.read(file)


def test_a_token_reaches_no_error_log_or_manifest(server, connect, caplog):
    caplog.set_level(logging.DEBUG)
    storage = connect(token=MockCredentials())
    file = storage.stat(URL)
    server.fail((403, f"The token {SECRET} lacks access"))
    with pytest.raises(StorageError, match="objectViewer") as caught:
        storage.read(file)
    assert SECRET not in shown(caught) + caplog.text + repr(storage) + repr(vars(file))


@pytest.mark.parametrize(
    "token",
    [MockCredentials(RefreshError(f"revoked: {SECRET}")), {"private_key": SECRET}, "missing.json"],
    ids=["revoked", "malformed", "missing file"],
)
def test_bad_credentials_fail_before_any_request_and_are_not_quoted(server, connect, token):
    with pytest.raises(StorageError, match=f"{URL}: the credentials do not work") as caught:
        connect(token=token).stat(URL)
    assert SECRET not in shown(caught)
    assert not server.requests


def test_an_outage_of_the_token_service_is_retried(connect):
    failures = TransportError("no route"), RefreshError("busy", retryable=True)
    assert connect(token=MockCredentials(*failures)).stat(URL).size == 4


class RenewedCredentials(google.auth.credentials.Credentials):
    """Starts with "token-0", and asks a loopback server before each renewal."""

    def __init__(self, service, seconds_left):
        super().__init__()
        self.service, self.renewals, self.token = service, 0, "token-0"
        self.expiry = self._after(seconds_left)

    def _after(self, seconds):
        return datetime.now(timezone.utc).replace(tzinfo=None) + timedelta(seconds=seconds)

    def refresh(self, request):
        if request(f"{self.service.endpoint}/storage/v1/b/bucket/o").status != 200:
            raise RefreshError("no token")
        self.renewals += 1
        self.token, self.expiry = f"token-{self.renewals}", self._after(3600)


@pytest.mark.parametrize("fault", [502, 503, 400, "drop"])
def test_a_valid_token_outlives_a_fault_of_the_token_service(server, connect, fault):
    storage = connect(token=RenewedCredentials(server, seconds_left=200))
    server.fail(fault, times=None, on="list")
    assert storage.read(storage.stat(URL)) == b"data"
    assert any(request.kind == "list" for request in server.requests)


def test_an_expired_token_waits_for_the_token_service(server, connect):
    server.fail(502, times=2, on="list")
    assert connect(token=RenewedCredentials(server, seconds_left=-1)).stat(URL).size == 4
    assert authorizations(server) == {None, "Bearer token-1"}


@pytest.mark.parametrize("kind", ["stat", "read", "begin", "upload"])
def test_a_401_gets_a_new_token_and_another_attempt(server, connect, kind):
    storage = connect(token=RenewedCredentials(server, seconds_left=3600))
    server.fail(401, on=kind)
    with storage.writer(URL) as stream:
        stream.write(b"new")
    assert storage.read(storage.stat(URL)) == b"new"
    assert server.requests[-1].headers["authorization"] == "Bearer token-1"


def test_a_token_that_cannot_be_renewed_is_tried_again_but_not_for_ever(server, connect):
    storage = connect(token=google.oauth2.credentials.Credentials(SECRET))
    server.fail(401, on="stat")
    file = storage.stat(URL)
    server.fail(401, times=None)
    with pytest.raises(StorageError, match=r"refused repeatedly.*gcloud auth"):
        storage.read(file)


@pytest.mark.parametrize(
    "options", [{"requester_pays": "payer"}, {"requester_pays": True, "project": "payer"}]
)
def test_another_project_may_pay(server, connect, monkeypatch, options):
    monkeypatch.setattr(google.auth, "default", lambda **_: (MockCredentials(), "mine"))
    assert connect(**options).stat(URL).size == 4
    assert authorizations(server) == {f"Bearer {SECRET}"}
    assert server.requests[0].query["userProject"] == "payer"


def test_a_proxy_from_the_environment_is_used(server, connect, monkeypatch):
    monkeypatch.setenv("http_proxy", server.endpoint.replace("//", "//me%40corp:p%3A%25%C3%A9@"))
    monkeypatch.setenv("no_proxy", "localhost")
    assert connect(token="anon", endpoint_url="http://127.0.0.2:9").stat(URL).size == 4
    login = server.requests[0].headers["Proxy-Authorization"].removeprefix("Basic ")
    assert base64.b64decode(login).decode() == "me@corp:p:%é"


def write_certificate(path):
    """A self-signed certificate for 127.0.0.1, with its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2200, 1, 1)
        )
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(private + certificate.public_bytes(Encoding.PEM))


def test_https_works_and_an_unknown_certificate_gets_no_token(
    server, connect, tmp_path, monkeypatch
):
    write_certificate(tmp_path / "server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")

    def accept():
        connection, address = server.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(server, "get_request", accept)
    monkeypatch.setattr(transport, "_FIRST_CONTACT_SECONDS", 0.0)
    options = {"token": MockCredentials(), "endpoint_url": server.endpoint.replace("http", "https")}
    with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(**options).stat(URL)
    assert not server.requests

    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "server.pem"))
    storage, data = connect(**options), bytes(range(256)) * 20_000
    with storage.writer(URL) as stream:
        stream.write(data)
    assert storage.read(storage.stat(URL)) == data


def test_a_signed_http_url_is_read_but_never_shown(tmp_path):
    (tmp_path / "shard.rec").write_bytes(b"0123456789")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
        try:
            url = f"http://user:{SECRET}@127.0.0.1:{web.server_port}/shard.rec?signature={SECRET}"
            storage = Storage()
            (file,) = storage.resolve(url)
            assert storage.read(file, 2, 5) == b"234"
            (tmp_path / "shard.rec").unlink()
            with pytest.raises(StorageError, match=r"shard\.rec") as on_read:
                storage.read(file)
            with pytest.raises(StorageError, match=r"shard\.rec") as on_listing:
                storage.resolve(url)
        finally:
            web.shutdown()
    assert SECRET not in repr(file) + shown(on_read) + shown(on_listing)
