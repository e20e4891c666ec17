"""Reads and writes against a server that misbehaves in each way that GCS or a proxy can."""

import gzip
import multiprocessing
import pickle
import random
import shutil
import socket
import threading
import types

import pytest

from tests.support import gcs, gcs_server
from xla_data import _parallel
from xla_data._errors import StorageError, UsageError
from xla_data._storage import transport
from xla_data._storage.gcs import upload
from xla_data._storage.seekable import open_seekable
from xla_data._storage.store import Storage

DATA = random.Random(0).randbytes(1_000_003)
URL = "gs://bucket/shard"

pytestmark = pytest.mark.usefixtures("small_ranges")


@pytest.fixture
def file(server):
    return Storage().stat(server.put("shard", DATA))


def reads(server):
    return [request for request in server.requests if request.kind == "read"]


def test_we_agree_with_gcsfs_on_the_emulator(monkeypatch):
    from gcsfs.core import GCSFileSystem

    monkeypatch.setattr(upload, "PART_BYTES", 1 << 18)
    with gcs.emulator() as bucket:
        peer = GCSFileSystem(token="anon", endpoint_url=bucket.endpoint, skip_instance_cache=True)
        storage = Storage()
        for size in (0, 1, 1 << 19, len(DATA)):
            with storage.writer("gs://bucket/ours") as stream:
                stream.write(DATA[:size])
            assert peer.cat_file("bucket/ours") == DATA[:size]
        peer.pipe_file("bucket/theirs", DATA)
        file = storage.stat("gs://bucket/theirs")
        assert storage.read(file) == DATA
        assert storage.read(file, 70_000, 300_001) == DATA[70_000:300_001]

        # The emulator ignores generations, which leaves the checksum to notice an overwrite.
        peer.pipe_file("bucket/theirs", DATA[::-1])
        with pytest.raises(StorageError, match="overwritten"):
            storage.read(file)


def test_ranges_are_cut_at_the_end_and_an_empty_object_needs_no_read(server, file):
    storage = Storage()
    assert storage.read(storage.stat(server.put("empty", b""))) == b""
    assert storage.read(file, len(DATA), len(DATA) + 5) == b""
    assert not reads(server)
    assert storage.read(file, len(DATA) - 2, len(DATA) + 5) == DATA[-2:]
    assert b"".join(storage.chunks(file, 123)) == DATA[123:]


def test_small_reads_are_served_from_large_ranges(server, file, small_ranges):
    with open_seekable(Storage(), file) as stream:
        assert b"".join(iter(lambda: stream.read(100), b"")) == DATA
        assert len(reads(server)) == len(DATA) // small_ranges + 1
        for position in (900_000, 5, 65_535):
            stream.seek(position)
            assert stream.read(70_000) == DATA[position : position + 70_000]


def test_ranges_are_fetched_concurrently(server, file):
    together = threading.Barrier(4)
    server.fail(lambda _: together.wait(60), times=4)
    assert Storage({"stall_timeout": 60}).read(file) == DATA
    assert not together.broken


def test_readers_share_one_budget_and_return_it(server, file, small_ranges):
    readers = [Storage().chunks(file) for _ in range(3)]
    for reader in readers * 2:
        next(reader)
    for thread in threading.enumerate():
        if thread.name == "xla_data-io":
            thread.join()
    ahead = server.bytes_sent - 6 * small_ranges
    assert 3 * small_ranges <= ahead <= _parallel.BUDGET_BYTES + 2 * small_ranges
    for reader in readers:
        reader.close()
    assert _parallel._pool._ahead_bytes == 0


def test_connections_are_reused(server, file, monkeypatch):
    accepted = []
    monkeypatch.setattr(server, "verify_request", lambda *_: not accepted.append(1))
    storage = Storage()
    for start in range(5):
        storage.read(file, start, start + 1000)
        storage.stat(URL)
    assert len(accepted) == 1


def test_every_read_names_the_listed_generation(server, file):
    Storage().read(file)
    generation = str(server.objects["shard"].generation)
    assert {request.query["generation"] for request in reads(server)} == {generation}


@pytest.mark.parametrize("change", ["overwrite", "delete", "overwrite, generation ignored"])
def test_a_change_in_mid_read_never_mixes_two_versions(server, file, change):
    def spoil(request):
        server.objects.pop("shard", None) if change == "delete" else server.put("shard", DATA[::-1])
        if "ignored" in change:
            del request.query["generation"]

    server.fail(spoil, times=None, after=5)
    received = bytearray()
    with pytest.raises(StorageError, match=f"{URL} was overwritten or deleted.*create the dataset"):  # noqa: PT012
        for chunk in Storage().chunks(file):
            received += chunk
    assert DATA.startswith(received)


def test_a_listing_is_never_stale(server, file):
    storage = Storage()
    storage.resolve("gs://bucket")
    server.put("shard", DATA + b"more")
    assert storage.read(storage.resolve("gs://bucket")[0]) == DATA + b"more"


STATUSES = [408, 429, 500, 502, 503, 504, (503, "invalid backend state")]


@pytest.mark.parametrize("fault", [*STATUSES, "drop", "cut", "short", "shifted", "ignore_range"])
def test_a_passing_fault_costs_no_byte(server, file, fault):
    server.fail(fault, times=3, after=2)
    # Not the whole object, so that the checksum cannot be what saves the read.
    assert Storage().read(file, 1) == DATA[1:]


@pytest.mark.parametrize("fault", ["stall", "stall_body", "drip"])
def test_a_stalled_reply_is_abandoned_and_retried(server, file, fault):
    server.fail(fault)
    assert Storage({"stall_timeout": 0.3}).read(file, 1, 60_000) == DATA[1:60_000]
    assert len(reads(server)) >= 2


def test_a_retry_asks_only_for_what_is_missing(server, file):
    server.fail("cut")
    Storage().read(file, 0, 1000)
    assert [request.headers["Range"] for request in reads(server)][-1] == "bytes=500-999"


@pytest.mark.parametrize("kind", ["list", "stat"])
def test_lookups_are_retried_too(server, file, kind):
    server.fail(503, on=kind)
    server.fail("drop", on=kind)
    assert Storage().resolve("gs://bucket/sh*") == [file]


@pytest.mark.parametrize("fault", [503, "stall", "drip", "shifted"])
def test_a_lasting_fault_ends_at_the_deadline(server, file, fault):
    server.fail(fault, times=None)
    with pytest.raises(StorageError, match=f"{URL}: gave up after .*deadline"):
        Storage({"deadline": 0.4}).read(file)


@pytest.mark.parametrize("fault", ["cut", "short", "ignore_range"])
def test_a_streamed_range_gives_each_byte_once(server, fault):
    data, storage = random.Random(0).randbytes(900_000), Storage()
    file = storage.stat(server.put("streamed", data))
    server.fail(fault)
    assert b"".join(storage.stream(file, 300_000, 800_000)) == data[300_000:800_000]


def test_back_off_grows_with_jitter_and_heeds_retry_after(server, monkeypatch):
    pauses, state = [], random.getstate()
    failures = [transport.TransientError("busy", 30.0), *[transport.TransientError("busy")] * 6]

    class Clock(threading.Event):
        def wait(self, timeout=None):
            pauses.append(timeout)

    def attempt():
        if failures:
            raise failures.pop()

    monkeypatch.setattr(transport, "cancellation", Clock)
    transport.Transport({}, 1000, 10).retry(URL, attempt)
    assert all(0.05 * 2**i <= pause < 0.1 * 2**i for i, pause in enumerate(pauses[:6]))
    assert pauses[6] == 30
    assert random.getstate() == state


def test_an_endpoint_that_never_answered_fails_before_the_deadline(monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_CONTACT_SECONDS", 0.1)
    monkeypatch.setattr(transport, "_answered", set())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(StorageError, match="from STORAGE_EMULATOR_HOST"):
            Storage({"deadline": 1e6}).stat(URL)


@pytest.mark.parametrize(
    ("fault", "step"),
    [(401, "anonymous"), (403, "anonymous"), ((400, "A requester pays bucket"), "requester_pays")],
)
def test_a_refusal_is_not_retried(server, file, fault, step):
    server.fail(fault, times=None)
    with pytest.raises(StorageError, match=f"{URL}: the request was refused.*{step}"):
        Storage().read(file, 0, 10)
    assert len(reads(server)) == 1


def test_a_wrong_checksum_is_an_error_before_the_last_chunk(server, file):
    server.fail("flip", after=3)
    received = []
    with pytest.raises(StorageError, match="CRC32C"):
        received.extend(Storage().chunks(file))
    assert sum(map(len, received)) < len(DATA)


@pytest.mark.parametrize("plain", [DATA, bytes(3_000_000), b""], ids=["random", "zeros", "empty"])
def test_a_gzip_encoded_object_reads_in_full(server, plain):
    stored = gzip.compress(plain, 1) + gzip.compress(b"second member")
    storage = Storage()
    file = storage.stat(server.put("encoded", stored, gzip_encoded=True))
    assert storage.read(file) == plain + b"second member"
    assert storage.read(file, 10, 200_000) == stored[10:200_000]
    for bad in (stored[:-3], b"not gzip at all"):
        with pytest.raises(StorageError, match="not a whole gzip stream"):
            storage.read(storage.stat(server.put("bad", bad, gzip_encoded=True)))


def test_a_gzip_encoded_object_may_be_inflated_on_its_way(server, small_ranges, monkeypatch):
    read = gcs_server.Handler._read

    def without_accept_encoding(handler, *arguments):
        del handler.headers["Accept-Encoding"]
        return read(handler, *arguments)

    monkeypatch.setattr(gcs_server.Handler, "_read", without_accept_encoding)
    storage = Storage()
    file = storage.stat(server.put("encoded", gzip.compress(DATA * 2, 1), gzip_encoded=True))
    server.fail("cut", times=4)
    assert storage.read(file) == DATA * 2


def test_a_listing_that_breaks_off_is_an_error_and_not_a_smaller_dataset(server):
    server.page_size = 2
    for number in range(5):
        server.put(f"data/{number}", b"x")
    server.fail(404, on="list", after=1)
    with pytest.raises(StorageError, match="middle of its listing"):
        Storage().list("gs://bucket/data")


def test_an_upload_works_on_a_server_without_put(server, monkeypatch):
    monkeypatch.delattr(gcs_server.Handler, "do_PUT")
    monkeypatch.setattr(upload, "PART_BYTES", 1 << 19)
    with Storage().writer(URL) as stream:
        stream.write(DATA)
    assert server.get("shard") == DATA


def read_in_child(storage, file):
    assert storage.read(file) == DATA


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_can_read_after_its_parent_has(server, file, method):
    storage = Storage()
    unfinished = storage.chunks(file)
    first = next(unfinished)
    child = multiprocessing.get_context(method).Process(target=read_in_child, args=(storage, file))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert first + b"".join(unfinished) == DATA
    assert pickle.loads(pickle.dumps(storage)).read(file) == DATA


@pytest.mark.parametrize("after", [0, 3], ids=["first part", "last part"])
@pytest.mark.parametrize("fault", [503, "drop", "stall", "lose_reply", "partial"])
def test_an_upload_resumes_after_a_fault(server, monkeypatch, fault, after):
    monkeypatch.setattr(upload, "PART_BYTES", 1 << 19)
    server.fail(fault, on="upload", after=after)
    server.fail(429, on="begin")
    with Storage({"stall_timeout": 0.5 if fault == "stall" else 60}).writer(URL) as stream:
        stream.write(DATA)
        stream.write(DATA)
    assert server.get("shard") == DATA * 2


def test_a_damaged_upload_leaves_the_old_object(server, file):
    server.fail("flip", on="upload", times=None)
    with pytest.raises(StorageError, match="CRC32C"), Storage().writer(URL) as stream:
        stream.write(b"new")
    assert server.get("shard") == DATA


def test_a_small_object_that_is_damaged_on_its_way_is_sent_or_read_again(server):
    server.fail("flip", on="upload")
    server.fail("flip")
    with Storage().writer(URL) as stream:
        stream.write(b"new")
    assert server.get("shard") == Storage().read(Storage().stat(URL)) == b"new"


@pytest.mark.parametrize("options", [{"deadline": 0}, {"stall_timeout": "5"}, "anon"])
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match="storage_options"):
        Storage(options)


@pytest.mark.parametrize("after", [0, 2, 3])
@pytest.mark.parametrize("fault", [410, 404, "flip"])
def test_an_upload_starts_again_when_its_session_is_spoilt(server, monkeypatch, fault, after):
    monkeypatch.setattr(upload, "PART_BYTES", 1 << 18)
    data = random.Random(0).randbytes(1_000_000)
    server.fail(fault, on="upload", after=after)
    with Storage().writer(URL) as stream:
        stream.write(data)
    assert [server.get(name) for name in server.names()] == [data]


def test_an_upload_that_cannot_start_again_says_why(server, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 1 << 18)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    server.fail(410, on="upload", after=1)
    with pytest.raises(StorageError, match=r"410.*TMPDIR"), Storage().writer(URL) as stream:
        stream.write(bytes(1_000_000))
    assert server.names() == []
