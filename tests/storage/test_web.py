"""Files at http:// and hf:// URLs, from a loopback server that also simulates the Hub's API."""

import collections
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import xla_data as xd
from tests.support.framed import framed, numbered

RECORDS = [numbered(number, 1000) for number in range(300)]
SHARD = "hf://datasets/me/set/data/t.rec"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        site, path = self.server, self.path.partition("?")[0]
        digest = hashlib.sha256(site.data).hexdigest()
        kinds = {"/tree/": "list", "/api/": "info", "/resolve/": "resolve", "/t.rec": "file"}
        kind = next((kind for part, kind in kinds.items() if part in path), "missing")
        kind = "head" if (kind, self.command) == ("file", "HEAD") else kind
        site.requests[kind] += 1
        site.logins.add((self.headers["Host"].partition(":")[0], self.headers["Authorization"]))
        fault = site.faults[kind].pop() if site.faults[kind] else None
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int) or kind == "missing":
            self.reply(fault or 404)
        elif kind == "info":
            self.reply(200, json.dumps({"id": "me/set"}).encode())
        elif kind == "list":
            size = len(site.data)
            item = {"type": "file", "path": "data/t.rec", "size": size, "oid": digest[:40]}
            item["lfs"] = {"oid": digest, "size": size, "pointerSize": 130}
            self.reply(200, json.dumps([item] if path.endswith("data") else []).encode())
        elif kind == "resolve":
            elsewhere = f"http://localhost:{site.server_port}/t.rec"
            self.reply(302, headers={"Location": elsewhere, "X-Linked-Etag": f'"{digest}"'})
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body = site.data[int(span[1]) : int(span[2]) + 1]
            where = f"bytes {span[1]}-{int(span[1]) + len(body) - 1}/{len(site.data)}"
            self.reply(206, body, {"ETag": digest, "Content-Range": where}, fault)
        else:
            self.reply(200, site.data, {"ETag": digest}, fault)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=(), fault=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command == "GET":
            self.server.sent.append(len(body) * self.path.startswith("/t.rec"))
            self.wfile.write(bytes([body[0] ^ 1]) + body[1:] if fault == "flip" else body)


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """The Hub's client has a real host as its default, which no mistake here may reach."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"a request to {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@pytest.fixture
def site(small_ranges):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.data = f"http://127.0.0.1:{server.server_port}", framed(RECORDS)
        server.requests, server.faults = collections.Counter(), collections.defaultdict(list)
        server.sent, server.logins, server.block_on_close = [], set(), False
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("options", [{}, {"allow_redirects": True}], ids=["ours", "fsspec"])
@pytest.mark.parametrize("fault", [503, 429, "drop", "cut", "flip"])
def test_http_survives_a_passing_fault(site, options, fault):
    site.faults["file"].append(fault)
    site.faults["head"] += [fault, None, fault]
    assert list(xd.read_records(f"{site.url}/t.rec", storage_options=options)) == RECORDS
    assert not site.faults["file"]


@pytest.mark.parametrize(("status", "cause"), [(503, "gave up.*503"), (403, "refused")])
def test_a_lasting_http_fault_is_not_taken_for_a_changed_file(site, status, cause):
    site.faults["file"] += [status] * 1000
    with pytest.raises(xd.XlaDataError, match=cause):
        list(xd.read_records(f"{site.url}/t.rec", storage_options={"deadline": 0.2}))


@pytest.mark.parametrize("path", [SHARD, "hf://datasets/me/set/data", SHARD.replace("t.rec", "*")])
def test_a_hub_shard_costs_one_listing_and_its_own_bytes(site, path):
    options = {"endpoint": site.url, "token": "made-up"}
    assert list(xd.read_records(path, storage_options=options)) == RECORDS
    assert site.requests["list"] == 1 + path.endswith("data")  # That one may be a file's name.
    assert sum(site.sent) == len(site.data)
    assert site.logins == {("127.0.0.1", "Bearer made-up"), ("localhost", None)}


def test_the_hub_is_retried(site):
    site.faults.update(list=[503], resolve=[502], file=["cut"])
    assert list(xd.read_records(SHARD, storage_options={"endpoint": site.url})) == RECORDS


@pytest.mark.parametrize("hub", [False, True])
def test_a_file_replaced_by_one_of_the_same_size_gives_no_new_record(site, hub):
    if hub:
        records = xd.read_records(SHARD, storage_options={"endpoint": site.url})
    else:
        records = xd.read_records(f"{site.url}/t.rec")
    site.data = framed(reversed(RECORDS))
    with pytest.raises(xd.XlaDataError, match="overwritten"):
        next(records)
