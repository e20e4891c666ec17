import os
import random
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.support.simd import each_simd_level  # noqa: F401
from xla_data._native import _core

SIZES = [0, 1, 7, 200, 5000, 40_000, 3, 300_000, 9]


def attached(path, payloads):
    data = _core.frame(payloads)
    path.write_bytes(data)
    files = _core.Files(np.array([len(payloads)]))
    files.attach(0, bytes(path), _core.scan(data)[0], len(data))
    return files


def failure(files, *indices):
    with pytest.raises(_core.RecordError) as caught:
        _core.payloads(files.records(np.array(indices)))
    return caught.value.args[:2]


@pytest.mark.usefixtures("each_simd_level")
def test_checksums_match_googles_at_every_length():
    import google_crc32c

    data = random.Random(0).randbytes(4000)
    for size in range(len(data)):
        part = data[size % 9 : size]
        assert _core.crc32c(part, 7) == google_crc32c.extend(7, part)


@pytest.mark.usefixtures("each_simd_level")
def test_framing_matches_tensorflow(tmp_path):
    import tensorflow as tf

    payloads = [random.Random(size).randbytes(size) for size in SIZES]
    with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
        for payload in payloads:
            writer.write(payload)
    assert _core.frame(payloads) == (tmp_path / "theirs").read_bytes()


def test_records_come_back_in_any_order(tmp_path):
    payloads = [random.Random(size).randbytes(size) for size in SIZES]
    files = attached(tmp_path / "a", payloads)
    for order in (np.arange(9), np.random.default_rng(0).integers(9, size=200)):
        assert _core.payloads(files.records(order)) == [payloads[i] for i in order]


def test_gather_cuts_fields_from_small_and_large_records(tmp_path):
    payloads = [random.Random(size).randbytes(size) for size in (12, 50_000, 40)]
    selection = attached(tmp_path / "a", payloads).records(np.array([2, 1, 0]))
    cuts = slice(0, 4), slice(4, 12), slice(12, None)
    assert [field.tobytes() for field in _core.gather(selection, [4, 8])] == [
        b"".join(payload[cut] for payload in reversed(payloads)) for cut in cuts
    ]
    with pytest.raises(_core.RecordError, match="misplaced"):
        _core.gather(selection, [13])


@pytest.mark.parametrize("size", [20, 20_000])
@pytest.mark.parametrize("indices", [(0, 1, 2), (2, 1, 0)], ids=["in order", "scattered"])
def test_a_flipped_bit_anywhere_in_a_record_is_caught(tmp_path, size, indices):
    path = tmp_path / "a"
    files = attached(path, [bytes(size)] * 3)
    sound = path.read_bytes()
    for at in [*range(16), *range(size + 8, size + 16)]:
        damaged = bytearray(sound)
        damaged[size + 16 + at] ^= 4
        path.write_bytes(damaged)
        assert failure(files, *indices) == (1, "length_crc" if at < 12 else "payload_crc")


@pytest.mark.parametrize("kept", [0, 150, 50_000])
def test_a_file_cut_while_open_fails_only_past_the_cut(tmp_path, kept):
    payloads = [bytes([i % 256]) * 84 for i in range(1000)]
    files = attached(tmp_path / "a", payloads)
    assert _core.payloads(files.records(np.array([900, 3]))) == [payloads[900], payloads[3]]
    os.truncate(tmp_path / "a", kept)
    assert failure(files, kept // 100, 990) == (0, "truncated")
    assert failure(files, 900, 700) == (0, "truncated")
    left = np.arange(kept // 100)[::-1]
    assert _core.payloads(files.records(left)) == [payloads[i] for i in left]


def run_with_core(script, folder):
    """In a process that loads the core by itself, which spares it the import of torch."""
    loading = f"""
        import importlib.util, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        spec = importlib.util.spec_from_file_location("_core", {_core.__file__!r})
        core = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(core)
    """
    command = [sys.executable, "-c", textwrap.dedent(loading) + textwrap.dedent(script)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_exiting_while_a_daemon_thread_reads_is_clean(tmp_path):
    script = """
        import threading
        started = threading.Semaphore(0)
        def read():
            started.release()
            while True:
                core.crc32c(b"record")
        for _ in range(4):
            threading.Thread(target=read, daemon=True).start()
            started.acquire()
    """
    done = run_with_core(script, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_bus_error_of_another_library_still_ends_the_process(tmp_path):
    script = """
        import faulthandler, mmap, os, numpy as np
        data = core.frame([bytes(9000)] * 3)
        open("a", "wb").write(data)
        files = core.Files(np.array([3]))
        files.attach(0, b"a", core.scan(data)[0])
        core.payloads(files.records(np.array([2, 0])))
        faulthandler.enable()
        theirs = mmap.mmap(os.open("a", os.O_RDWR), 0)
        os.truncate("a", 0)
        try:
            core.payloads(files.records(np.array([2, 0])))
        except core.RecordError as error:
            print(error.args[1], flush=True)
        theirs[0]
    """
    done = run_with_core(script, tmp_path)
    assert done.stdout == "truncated\n"
    assert done.returncode == -signal.SIGBUS
    assert "Bus error" in done.stderr


def test_a_wrong_position_is_refused_without_allocating(tmp_path):
    files = attached(tmp_path / "a", [b"abc"])
    for size, code in [
        (2**30, "truncated"),
        (2**32 - 1, "too_large"),
        (1, "misplaced"),
        (0, "detached"),
        (18, "misplaced"),
    ]:
        with pytest.raises(_core.RecordError, match=code):
            _core.payloads(files.extents(np.array([0, size << 32], "u8").view("i8"), np.array([0])))


def test_a_file_that_is_missing_or_changed_is_named_as_such(tmp_path):
    files = attached(tmp_path / "a", [b"abc"])
    (tmp_path / "a").write_bytes(b"")
    assert failure(files, 0, 0) == (0, "changed")
    (tmp_path / "a").unlink()
    assert failure(files, 0) == (0, "gone")
    files.detach(0)
    assert failure(files, 0) == (0, "detached")


def test_scan_says_where_and_why_it_stopped():
    data = _core.frame([b"abc", b"defg"])
    flipped = data[:32] + b"X" + data[33:]
    for given, offsets, why, size in [
        (data, [0, 19, 39], "end", 0),
        (data[:25], [0, 19], "partial", 0),
        (data[:38], [0, 19], "partial", 20),
        (flipped, [0, 19], "payload_crc", 20),
        (b"X" + data[1:], [0], "length_crc", 0),
    ]:
        found = _core.scan(given)
        assert (found[0].tolist(), *found[1:]) == (offsets, why, size)
    assert _core.scan(flipped, check_payloads=False)[1] == "end"
    assert [_core.find_header(data, start) for start in (0, 1, 20)] == [0, 19, -1]


def test_large_records_read_alike_from_memory_and_disk_and_their_damage_shows(tmp_path):
    path, records = tmp_path / "a", [bytes([n]) * 100_000 for n in range(3)]
    files = attached(path, records)
    with open(path, "r+b", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for _ in "cold", "warm":
            assert _core.payloads(files.records(np.array([2, 0]))) == [records[2], records[0]]
        os.pwrite(file.fileno(), b"X", 150_000)
        assert failure(files, 0, 1) == (1, "payload_crc")
        file.truncate(250_000)
        assert failure(files, 0, 2) == (1, "truncated")
