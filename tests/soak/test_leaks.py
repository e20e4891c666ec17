"""Each leak check passes without its leak, and fails with a real one."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.soak import leaks
from tests.soak.oracle import Violation

OBEDIENT = """
import mmap, os, sys, threading, time
kept = []
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@pytest.fixture
def rank(monkeypatch):
    """A process in a group of its own, and a function that has it run a line."""
    monkeypatch.setattr(leaks, "PATIENCE", 0)
    command, pipe = [sys.executable, "-S", "-c", OBEDIENT], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:

        def run(line):
            os.write(process.stdin.fileno(), line.encode() + b"\n")
            assert process.stdout.readline()

        try:
            run("pass")
            yield psutil.Process(process.pid), run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("leak", "what"),
    [
        ("kept += os.pipe() + os.pipe()", "descriptors"),
        ("for _ in 1, 2: threading.Thread(target=time.sleep, args=[60]).start()", "threads"),
        ("os.fork() or os._exit(0)", "children"),
        ("kept += [b'x' * (120 << 20)]", "megabytes"),
    ],
)
def test_growth_fails(rank, leak, what):
    process, run = rank
    growth = leaks.Growth()
    for _ in range(growth.WARM_UP + 1):
        growth.check(process)
    run(leak)
    with pytest.raises(Violation, match=what):
        growth.check(process)


def test_a_worker_that_outlives_its_rank_fails(rank):
    process, run = rank
    leaks.check_processes(process.pid, {process.pid})
    run("os.fork() or time.sleep(60)")
    (worker,) = process.children()
    process.kill()
    with pytest.raises(Violation, match=f"pid={worker.pid}"):
        leaks.check_processes(process.pid, {process.pid})


def test_shared_memory_that_outlives_its_rank_fails(rank):
    process, run = rank
    memory = leaks.SharedMemory()
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(4096)
        memory.watch(process)
        memory.check()  # So far it is somebody else's.
        run(f"kept += [mmap.mmap(os.open({file.name!r}, os.O_RDWR), 0)]")
        memory.watch(process)
        process.kill()
        with pytest.raises(Violation, match=file.name):
            memory.check()
    memory.check()


def test_a_cache_above_its_limit_fails(tmp_path):
    for name in "xla-data-cache.json", "xd-1.data", "xd-2.part":
        (tmp_path / name).write_bytes(bytes(100))
    assert leaks.cached_copies(tmp_path, 300) == {"xd-1.data"}
    with pytest.raises(Violation, match="above its limit"):
        leaks.cached_copies(tmp_path, 299)


@pytest.mark.parametrize("name", ["files/xd-1.part", ".0.pt.ab.tmp", "default/filling/id"])
def test_a_partial_file_fails(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    leaks.check_files(tmp_path)
    before = set((tmp_path / name).parent.iterdir())
    (tmp_path / name).touch()
    with pytest.raises(Violation, match=name):
        leaks.check_files(tmp_path)
    with pytest.raises(Violation, match=name):
        leaks.check_temp((tmp_path / name).parent, before)


@pytest.mark.parametrize("name", ["cache/b.ztoc", "cache/b.toc"])
def test_a_partial_upload_fails(name):
    whole = ["cache/cache.json", "cache/a.seg", "cache/a.toc"]
    leaks.check_objects(whole)
    with pytest.raises(Violation, match=name):
        leaks.check_objects([*whole, name])
