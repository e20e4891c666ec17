import contextlib
import errno
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import threading
import time
import types
from pathlib import Path

import pytest

from xla_data._errors import StorageError, UsageError
from xla_data._native import _core
from xla_data._storage import file_cache
from xla_data._storage.cache_space import LEDGER, QUEUE, CacheFullError, Space
from xla_data._storage.file_cache import FileCache, default_cache, key_of
from xla_data._storage.store import Storage

SIZE = 10_000
THREE_FILES = 3 * SIZE + 1000
fork = multiprocessing.get_context("fork")


def body(key):
    return random.Random(os.fsencode(key)).randbytes(SIZE)


def fetch(cache, key, size=SIZE, **options):
    pieces = [body(key)[start : start + 1000] for start in range(0, SIZE, 1000)]
    return cache._fetch(key, lambda: pieces, size, **options)


def fill(cache, keys):
    for key in keys:
        fetch(cache, key).release()


def held(folder):
    return "".join(sorted(json.loads(note.read_text())["key"] for note in folder.glob("*.note")))


def on_disk(folder):
    sizes = {}
    # A download may be renamed meanwhile, so each file counts once, by its inode.
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def download(cache, url):
    storage = Storage()
    file = storage.stat(url)
    with cache._fetch(key_of(file), lambda: storage.chunks(file), file.size) as pin:
        return Path(pin.path).read_bytes()


def run_all(target, count):
    children = [fork.Process(target=target, args=(number,)) for number in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


@contextlib.contextmanager
def killed_at_the_end(target):
    """Runs `target(pause)` in a child until it calls `pause`."""
    paused = fork.Semaphore(0)
    child = fork.Process(target=target, args=(lambda: (paused.release(), signal.pause()),))
    child.start()
    try:
        assert paused.acquire(timeout=60)
        yield
    finally:
        child.kill()
        child.join()


def test_processes_download_each_object_once(server, tmp_path):
    server.latency = 0.01
    urls = {server.put(key, body(key)): key for key in "abcdef"}

    def reader(_):
        for url, key in urls.items():
            assert download(FileCache(tmp_path), url) == body(key)

    run_all(reader, 4)
    assert server.bytes_sent == 6 * SIZE


def test_a_new_generation_is_never_served_from_the_old_copy(server, tmp_path):
    for key in "ab":
        assert download(FileCache(tmp_path), server.put("shard", body(key))) == body(key)


def test_a_damaged_download_is_repeated_and_never_kept(server, tmp_path):
    server.fail("flip")
    assert download(FileCache(tmp_path), server.put("a", body("a"))) == body("a")
    server.fail("flip", times=None)
    with pytest.raises(StorageError, match="CRC32C"):
        download(FileCache(tmp_path), server.put("b", body("b")))
    assert len(list(tmp_path.glob("xd-*"))) == 2


def test_a_download_killed_halfway_is_taken_over_by_whoever_waits(tmp_path):
    cache = FileCache(tmp_path, THREE_FILES)

    def victim(pause):
        def chunks():
            yield b"wrong" * 100
            pause()

        cache._fetch("a", chunks, SIZE)

    pins = []
    waiter = threading.Thread(target=lambda: pins.append(fetch(cache, "a")))
    with killed_at_the_end(victim):
        assert cache._lookup("a") is None
        waiter.start()
    waiter.join()
    assert Path(pins[0].path).read_bytes() == body("a")


def test_a_kill_at_any_system_call_needs_no_clean_up(tmp_path):
    cache = FileCache(tmp_path, THREE_FILES)

    def victim(calls):
        def fatal(function):
            def call(*arguments, **options):
                nonlocal calls
                if (calls := calls - 1) < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **options)

            return call

        for name in ("open", "pwrite", "posix_fallocate", "ftruncate", "rename", "unlink", "close"):
            setattr(os, name, fatal(getattr(os, name)))
        cache._fetch("d", lambda: [body("d")], SIZE)

    for calls in range(100):
        fill(cache, "abc")
        child = fork.Process(target=victim, args=(calls,))
        child.start()
        child.join()
        assert on_disk(tmp_path) <= THREE_FILES
        # Three at once fit only if all that the victim had booked comes back.
        with fetch(cache, "e") as e, fetch(cache, "f"), fetch(cache, "d") as d:
            assert Path(d.path).read_bytes() + Path(e.path).read_bytes() == body("d") + body("e")
        assert on_disk(tmp_path) <= THREE_FILES
        if child.exitcode == 0:
            break
    assert 15 < calls < 99


def test_the_limit_holds_at_every_moment_among_busy_processes(tmp_path):
    cache = FileCache(tmp_path, 5 * SIZE + 1000)

    def worker(number):
        rng = random.Random(number)
        for key in rng.choices("abcdefghijkl", k=60):

            def chunks(key=key):
                for start in range(0, SIZE, 2500):
                    yield body(key)[start : start + 2500]
                    with cache._space():
                        assert on_disk(tmp_path) <= cache._limit

            with cache._fetch(key, chunks, rng.choice([SIZE, None])) as pin:
                assert Path(pin.path).read_bytes() == body(key)

    run_all(worker, 4)


def test_a_victim_that_is_pinned_at_the_last_moment_gives_way_to_another(tmp_path, monkeypatch):
    cache = FileCache(tmp_path, THREE_FILES)
    fill(cache, "abc")
    remove, pins = Space.remove, []

    def remove_too_late(space, entry):
        if entry.kind == "data" and not pins:
            pins.append(cache._pin(entry.name))
        return remove(space, entry)

    monkeypatch.setattr(Space, "remove", remove_too_late)
    with fetch(cache, "d"), pins[0]:
        assert Path(pins[0].path).exists()
        assert len(held(tmp_path)) == 3


def test_downloads_in_flight_and_pins_of_other_processes_count(tmp_path):
    cache = FileCache(tmp_path, THREE_FILES)

    def other(pause):
        with fetch(cache, "a"), fetch(cache, "b"):
            cache._fetch("c", pause, SIZE)

    with killed_at_the_end(other), pytest.raises(CacheFullError, match=r"in use\. Raise the limit"):
        fetch(cache, "d")
    with fetch(cache, "d"), fetch(cache, "e"), fetch(cache, "f"):
        assert held(tmp_path) == "def"


def test_a_file_too_large_evicts_nothing_and_one_that_grows_is_stopped(tmp_path):
    cache = FileCache(tmp_path, THREE_FILES)
    fill(cache, "ab")
    with pytest.raises(
        CacheFullError, match=r"no room for 1\.0 MB of large: its limit is 31\.0 kB"
    ):
        cache._fetch("large", list, 1_000_000)
    assert held(tmp_path) == "ab"
    with pytest.raises(CacheFullError):
        cache._fetch("endless", lambda: iter(lambda: bytes(4000), None))
    assert not list(tmp_path.glob("*.part"))


def test_a_full_disk_gives_a_clear_error_and_leaves_nothing(tmp_path, monkeypatch):
    cache, write_at = FileCache(tmp_path), _core.write_at

    def full(descriptor, data, offset, crc):
        if offset > 5000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_at(descriptor, data, offset, crc)

    monkeypatch.setattr(_core, "write_at", full)
    with pytest.raises(CacheFullError, match="No space left"):
        fetch(cache, "a")
    assert sorted(os.listdir(tmp_path)) == [LEDGER, QUEUE]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Puts tmp_path on a disk of 100 kB, of which `others` are taken by other programs."""
    disk = types.SimpleNamespace(others=0, free=lambda: 100_000 - disk.others - on_disk(tmp_path))
    monkeypatch.setattr(
        os, "statvfs", lambda _: os.statvfs_result((1, 1, 100_000, 0, disk.free(), 0, 0, 0, 0, 255))
    )
    monkeypatch.setattr(file_cache, "_DISK_CHECK_SECONDS", 0)
    return disk


@pytest.mark.parametrize(("limit", "kept", "free"), [("auto", 4, 50_000), ("1TB", 8, 10_000)])
def test_a_cache_leaves_room_on_its_disk(tmp_path, disk, limit, kept, free):
    cache = FileCache(tmp_path, limit)
    for key in "abcdefghijkl":
        fill(cache, key)
        assert disk.free() >= free
    assert len(held(tmp_path)) == kept
    assert cache._capacity() == pytest.approx(100_000 - free, abs=500)


def test_a_cache_that_is_only_read_gives_room_back_when_others_fill_the_disk(tmp_path, disk):
    cache = FileCache(tmp_path)
    fill(cache, "abcd")
    disk.others = 55_000
    with fetch(cache, "d"):
        assert held(tmp_path) == "cd"
        with fetch(cache, "c"), pytest.raises(CacheFullError, match="disk is nearly full"):
            fetch(cache, "e")


def test_a_quota_that_is_reached_frees_half_of_the_cache(tmp_path, monkeypatch):
    cache = FileCache(tmp_path)
    fill(cache, "abcde")

    def over_quota(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "posix_fallocate", over_quota)
    with pytest.raises(CacheFullError, match="quota"):
        fetch(cache, "f")
    assert len(held(tmp_path)) == 2


def test_the_work_of_an_insert_does_not_grow_with_the_entries(tmp_path, monkeypatch):
    calls, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda *a, **k: calls.append(1) or lstat(*a, **k))
    work = []
    for entries in (50, 400):
        cache = FileCache(tmp_path / str(entries), entries * 150)
        for number in range(4 * entries):
            if number == entries:
                calls.clear()
            cache._fetch(f"{number:04}", lambda: [b"x"], 1).release()
            cache._lookup(f"{max(number - 5, 0):04}")
        work.append(len(calls) / entries)
    assert work[1] < 1.5 * work[0]


@pytest.mark.parametrize("lost", ["xla-data-queue*", "xla-data-cache.json", "*.data", "xd-*"])
def test_files_deleted_by_hand_do_not_cost_the_cache_its_room(tmp_path, lost):
    cache = FileCache(tmp_path, THREE_FILES)
    fill(cache, "abc")
    for path in tmp_path.glob(lost):
        path.unlink()
    with fetch(cache, "d"), fetch(cache, "e"), fetch(cache, "f"):
        assert on_disk(tmp_path) <= THREE_FILES


def test_only_our_own_files_are_touched_whatever_an_object_is_called(tmp_path):
    folder = tmp_path / "cache"
    folder.mkdir()
    theirs = [folder / "notes.data", folder / "xd-notes.part", tmp_path / "outside"]
    for path in theirs:
        path.write_bytes(b"mine")
    (folder / f"xd-{'0' * 32}.data").symlink_to(theirs[-1])
    fill(FileCache(folder, THREE_FILES), ["../outside", str(theirs[-1]), "x" * 300, "\udcff", "a"])
    assert [path.read_bytes() for path in theirs] == [b"mine"] * 3
    assert sorted(os.listdir(tmp_path)) == ["cache", "outside"]


def test_what_is_unused_goes_first_and_gives_up_its_disk_space(tmp_path):
    cache = FileCache(tmp_path, THREE_FILES)
    fill(cache, "abc")
    path = cache._lookup("b").path
    os.utime(path.replace(".data", ".note"), (1, 1))
    time.sleep(0.02)  # File times advance in ticks.
    assert cache._lookup("a")
    with open(path, "rb") as lingering:
        fill(cache, "d")
        assert lingering.read() == b""
    assert held(tmp_path) == "acd"


def test_a_stored_queue_is_followed_without_a_scan(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parents[1] / "frozen/file-cache-queue", tmp_path / "c")
    for note in folder.glob("*.note"):
        os.utime(note, (1, 1))
    cache = FileCache(folder, 500)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", None)
        cache._fetch("e", lambda: [b"eeee"], 4).release()
    found = [(pin := cache._lookup(key)) and Path(pin.path).read_bytes() for key in "abcde"]
    assert found == [None, None, b"cccc", b"dddd", b"eeee"]


def test_a_forked_worker_does_not_keep_its_dead_parents_locks(tmp_path):
    cache = FileCache(tmp_path, SIZE + 1000)
    wait, finish = os.pipe()

    def parent(pause):
        pin = fetch(cache, "a")
        if os.fork() == 0:
            os.close(finish)
            if not pin.held:
                threading.Thread(target=pause, daemon=True).start()
            os.read(wait, 1)
            os._exit(0)
        signal.pause()

    with open(wait), open(finish, "w"):
        with killed_at_the_end(parent):
            pass
        fill(cache, "b")


def test_waiting_for_a_stopped_download_ends(tmp_path):
    cache = FileCache(tmp_path)
    with killed_at_the_end(lambda pause: cache._fetch("a", pause, SIZE)):
        os.utime(next(tmp_path.glob("*.part")), (0, time.time() - 3600))
        with pytest.raises(StorageError, match="Resume or end the process"):
            fetch(cache, "a")


@pytest.mark.parametrize("damage", ["shortened", "note lost", "zeroed by a power cut"])
def test_a_damaged_copy_is_fetched_again(tmp_path, monkeypatch, damage):
    cache = FileCache(tmp_path)
    with fetch(cache, "a") as pin:
        path = Path(pin.path)
    if damage == "note lost":
        path.with_suffix(".note").unlink()
    elif damage == "shortened":
        path.write_bytes(body("a")[:-1])
    else:
        path.write_bytes(bytes(SIZE))
        monkeypatch.setattr(file_cache, "_boot", lambda: "nextboot")
    with fetch(cache, "a"):
        assert path.read_bytes() == body("a")


@pytest.mark.parametrize(
    ("limit", "size"), [(5, 5), (2e9, 2 * 10**9), ("200GB", 200 * 10**9), ("1.5 KiB", 1536)]
)
def test_limits_are_bytes_or_text(tmp_path, limit, size):
    assert pickle.loads(pickle.dumps(FileCache(tmp_path, limit)))._limit == size


@pytest.mark.parametrize("limit", [-1, "lots", "5 parsecs", None, True, float("nan")])
def test_a_bad_limit_is_refused(tmp_path, limit):
    with pytest.raises(UsageError, match="is not a size"):
        FileCache(tmp_path, limit)


def test_a_bad_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="local folder"):
        FileCache("gs://bucket/cache")
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot use the cache"):
        fetch(FileCache(tmp_path / "file"), "a")


def test_the_default_cache_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path))
    fill(default_cache(), "a")
    assert held(tmp_path / "files") == "a"


def test_caches_on_one_folder_share_its_limit(tmp_path):
    first, second = FileCache(tmp_path, THREE_FILES), FileCache(tmp_path, THREE_FILES)
    fill(first, "ab")
    fill(second, "cde")
    assert held(tmp_path) == "cde"
