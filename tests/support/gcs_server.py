"""A simulation of the GCS JSON API with what the emulator lacks: generations, paging and faults.

It serves one bucket, named "bucket". Start it through tests.support.gcs.
"""

import argparse
import base64
import collections
import gzip
import itertools
import json
import mmap
import os
import re
import select
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


def _checksum(data):
    return base64.b64encode(google_crc32c.value(bytes(data)).to_bytes(4, "big")).decode()


@dataclass
class Stored:
    data: bytes
    generation: int
    crc32c: str
    gzip_encoded: bool


@dataclass
class Request:
    kind: str  # "read", "stat", "list", "begin", "upload" or "delete"
    name: str
    query: dict
    headers: dict


class Server(ThreadingHTTPServer):
    """`latency` is seconds per request; `bandwidth` is bytes per second for each connection."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self, port=0, latency=0.0, bandwidth=0, page_size=1000):
        super().__init__(("127.0.0.1", port), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.latency, self.bandwidth, self.page_size = latency, bandwidth, page_size
        self.objects, self.uploads, self.requests = {}, {}, []
        self.sent = collections.Counter()  # Bytes served, by object name.
        self.lock, self.stopping = threading.Lock(), threading.Event()
        self.uploading = threading.Lock()
        self.may_list = True  # Without that right, GCS answers 403 for a missing object too.
        self._faults = []
        self._generations = itertools.count(time.time_ns() // 1000)

    @property
    def bytes_sent(self):
        with self.lock:
            return sum(self.sent.values())

    def put(self, name, data, gzip_encoded=False):
        self.store(name, data, gzip_encoded)
        return f"gs://bucket/{name}"

    def store(self, name, data, gzip_encoded=False):
        stored = Stored(data, next(self._generations), _checksum(data), gzip_encoded)
        self.objects[name] = stored
        return stored

    def get(self, name):
        return self.objects[name].data

    def names(self):
        return sorted(self.objects)

    def fail(self, fault, times=1, *, on="read", after=0, name=""):
        """Lets `after` requests of kind `on` pass, then spoils `times` of them (None: all).

        A fault is an HTTP status, a (status, message) pair, a function of the `Request` to call
        before answering, "drop" (no reply), "stall" (silence) or "lose_reply" (act, then drop).
        For reads: "cut", "short", "shifted", "ignore_range", "flip", "stall_body" and "drip".
        For uploads: "flip" and "partial". Only objects whose names contain `name` are affected.
        """
        spoiled = itertools.repeat(fault) if times is None else [fault] * times
        self._faults.append((on, name, itertools.chain([None] * after, spoiled)))

    def heal(self):
        self._faults.clear()

    def admit(self, request):
        with self.lock:
            self.requests.append(request)
            for kind, name, faults in self._faults:
                if kind == request.kind and name in request.name and (fault := next(faults, None)):
                    return fault
        return None

    def flip_at(self, length):
        """Which byte of a reply the fault "flip" spoils."""
        return 0

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _dispatch(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if len(self.body) < int(self.headers.get("Content-Length", 0)):
            raise ConnectionResetError
        if url.path == "/counters":
            return self._json({"bytes_sent": self.server.bytes_sent})
        # The second form is the XML API, which serves reads too.
        match = re.fullmatch(r"(/\w+)?/storage/v1/b/bucket/o(?:/(.+))?|/bucket/(.+)", url.path)
        if not match:
            return self._error(404, "No such bucket")
        name = unquote(match[2] or match[3] or self.query.get("name", ""))
        if match[1] == "/upload":
            kind = "upload" if "upload_id" in self.query else "begin"
        elif self.command == "DELETE":
            kind = "delete"
        elif match[3] or self.query.get("alt") == "media":
            kind = "read"
        else:
            kind = "stat" if name else "list"
        request = Request(kind, name, self.query, dict(self.headers))
        self.fault = fault = self.server.admit(request)
        time.sleep(self.server.latency)
        if callable(fault):
            fault(request)
        elif isinstance(fault, int | tuple):
            return self._error(*(fault if isinstance(fault, tuple) else (fault, "Planted fault")))
        elif fault in ("drop", "stall"):
            if fault == "stall":
                self._stall()
            self.close_connection = True
            return None
        missing = kind in ("stat", "read") and name not in self.server.objects
        if (kind == "list" or missing) and not self.server.may_list:
            return self._error(403, "Caller does not have storage.objects.list access")
        if kind in ("list", "begin", "upload"):
            return getattr(self, f"_{kind}")(name)
        stored = self.server.objects.get(name)
        if not stored or int(self.query.get("generation", stored.generation)) != stored.generation:
            return self._error(404, "No such object")
        return getattr(self, f"_{kind}")(name, stored)

    do_GET = do_POST = do_PUT = do_DELETE = _dispatch

    def _stall(self):
        """Until the client hangs up, so that a long run does not pile up threads."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        while not (self.server.stopping.is_set() or poll.poll(50)):
            pass

    def _head(self, status, length, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": length, **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def _json(self, document, status=200, headers=()):
        if getattr(self, "fault", None) == "lose_reply":
            self.close_connection = True
            return
        body = json.dumps(document).encode()
        self._head(status, len(body), {"Content-Type": "application/json", **dict(headers)})
        self.wfile.write(body)

    def _error(self, status, message):
        self._json({"error": {"code": status, "message": message}}, status)

    def _resource(self, name, stored):
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(stored.data)),
            "generation": str(stored.generation),
            "crc32c": stored.crc32c,
            "updated": "2024-01-02T03:04:05.678Z",
            **({"contentEncoding": "gzip"} if stored.gzip_encoded else {}),
        }

    def _stat(self, name, stored):
        self._json(self._resource(name, stored))

    def _delete(self, name, stored):
        self.server.objects.pop(name, None)
        self._head(204, 0)

    def _list(self, _):
        prefix, objects, found = self.query.get("prefix", ""), dict(self.server.objects), {}
        for name in (name for name in objects if name.startswith(prefix)):
            inner, slash, _ = name[len(prefix) :].partition("/")
            if slash and "delimiter" in self.query:
                found[f"{prefix}{inner}/"] = None
            else:
                found[name] = self._resource(name, objects[name])
        rest = sorted(name for name in found if name > self.query.get("pageToken", ""))
        page = rest[: self.server.page_size]
        reply = {
            "items": [found[name] for name in page if found[name]],
            "prefixes": [name for name in page if not found[name]],
            "nextPageToken": page[-1] if len(rest) > len(page) else None,
        }
        self._json({"kind": "storage#objects", **{k: v for k, v in reply.items() if v}})

    def _read(self, name, stored):
        data, status = memoryview(stored.data), 200
        headers = {
            "x-goog-generation": stored.generation,
            "ETag": f'"{stored.generation}"',
            "Last-Modified": "Tue, 02 Jan 2024 03:04:05 GMT",
        }
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if stored.gzip_encoded and "gzip" in self.headers.get("Accept-Encoding", ""):
            headers["Content-Encoding"] = "gzip"
        elif stored.gzip_encoded:
            data, span = gzip.decompress(data), None
        if span and self.fault != "ignore_range":
            first, stop = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
            if first >= len(data):
                return self._error(416, "The requested range cannot be satisfied")
            first += self.fault == "shifted"
            stop -= (stop - first) // 2 * (self.fault == "short")
            headers["Content-Range"] = f"bytes {first}-{stop - 1}/{len(data)}"
            data, status = data[first:stop], 206
        if self.fault == "flip":
            data = bytearray(data)
            data[self.server.flip_at(len(data))] ^= 1
        self._head(status, len(data), headers)
        if self.fault in ("cut", "stall_body"):
            data, self.close_connection = data[: len(data) // 2], True
        step, rate = (1, 50) if self.fault == "drip" else (1 << 20, self.server.bandwidth)
        start = time.monotonic()
        for at in range(0, len(data), step):
            piece = data[at : at + step]
            pause = start + (at + len(piece)) / rate - time.monotonic() if rate else 0
            if self.server.stopping.wait(max(pause, 0)):
                break
            with self.server.lock:
                self.server.sent[name] += len(piece)
            self.wfile.write(piece)
        if self.fault == "stall_body":
            self._stall()
        return None

    def _begin(self, name):
        if self.query.get("uploadType") == "media":
            return self._stat(name, self.server.store(name, self.body))
        session = os.urandom(8).hex()
        self.server.uploads[session] = bytearray()
        location = f"{self.server.endpoint}{self.path}&upload_id={session}"
        return self._json({}, headers={"Location": location})

    def _upload(self, name):
        # A client that has timed out may try again while its first request is still being served.
        with self.server.uploading:
            return self._take_part(name, self.query["upload_id"])

    def _take_part(self, name, session):
        kept = self.server.uploads[session]
        if isinstance(kept, dict):
            return self._json(kept)
        span = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", self.headers["Content-Range"])
        if span[1] and (int(span[1]) > len(kept) or (span[2] == "*" and len(self.body) % 2**18)):
            return self._error(400, "Invalid offset or size of a part")
        if span[1]:
            body = self.body[: 2**18] if self.fault == "partial" else self.body
            kept += body[len(kept) - int(span[1]) :]
            kept[-1] ^= self.fault == "flip"
        if span[2] != str(len(kept)):
            return self._json({}, 308, {"Range": f"bytes=0-{len(kept) - 1}"} if kept else {})
        if self.headers.get("X-Goog-Hash") not in (None, f"crc32c={_checksum(kept)}"):
            return self._error(400, "Provided CRC32C does not match")
        generation = str(getattr(self.server.objects.get(name), "generation", 0))
        if self.query.get("ifGenerationMatch", generation) != generation:
            return self._error(412, "At least one of the preconditions did not hold")
        # The object may be gone by the time that a client asks again how the upload ended.
        ending = self._resource(name, self.server.store(name, bytes(kept)))
        self.server.uploads[session] = ending
        return self._json(ending)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--latency", type=float, default=0.0)
    parser.add_argument("--bandwidth", type=float, default=0)
    settings = vars(parser.parse_args())
    folder = settings.pop("folder")
    server = Server(**settings)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            small = path.stat().st_size < 1 << 16  # Each mapping keeps a descriptor open.
            data = file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        server.put(path.relative_to(folder).as_posix(), data)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # The pipe closes when the parent ends, even by kill -9.
    sys.stdin.read()


if __name__ == "__main__":
    main()
