"""Looks for what is left behind, from outside and without xla_data."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

import psutil

from tests.soak.oracle import require

PATIENCE = 30.0
"""Seconds for what ends by itself, such as a killed rank's workers. Only a failure waits it out."""


def _settled(look):
    """What `look` still finds once it has had time to go."""
    deadline = time.monotonic() + PATIENCE
    while (found := look()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def group(leader):
    """Orphans stay in it, though they get another parent."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if os.getpgid(pid) == leader and is_running(process := psutil.Process(pid)):
                members.append(process)
    return members


def check_processes(leader, expected):
    strays = _settled(lambda: [one for one in group(leader) if one.pid not in expected])
    require(not strays, f"Processes survive: {strays}")


class SharedMemory:
    """Other programs use /dev/shm too, so only what our processes were seen to hold counts."""

    def __init__(self):
        self._held = set()

    def watch(self, process):
        with contextlib.suppress(OSError, psutil.Error):
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            paths = [line.split()[-1] for line in maps if "/dev/shm/" in line]
            paths += [file.path for file in process.open_files()]
            self._held.update(path for path in paths if path.startswith("/dev/shm/"))

    def check(self):
        left = sorted(filter(os.path.exists, self._held))
        require(not left, f"Shared memory is left behind: {left}")


class Growth:
    """Holds an idle process to what it used after its first jobs, which start lasting pools."""

    WARM_UP = 2
    SLACK = (("descriptors", 2), ("threads", 1), ("children", 0), ("megabytes", 64))

    def __init__(self):
        self.readings = []

    def check(self, process, excused=()):
        if len(self.readings) >= self.WARM_UP:
            grown = _settled(lambda: self._grown(_usage(process), excused))
            require(
                not grown, f"Process {process.pid} grows over {len(self.readings)} jobs: {grown}"
            )
        self.readings.append(_usage(process))

    def _grown(self, now, excused):
        usual = self.readings[self.WARM_UP - 1]
        return [
            f"from {usual[name]} to {now[name]} {name}"
            for name, slack in self.SLACK
            if now[name] > usual[name] + slack and name not in excused
        ]


def _usage(process):
    return {
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "children": len(process.children()),
        "megabytes": process.memory_info().rss >> 20,
    }


def cached_copies(folder, limit):
    """The copies in a `FileCache`, which must be within its limit."""
    if not (folder / "xla-data-cache.json").exists():
        return set()
    with (folder / "xla-data-cache.json").open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)  # It guards every change, says the format.
        sizes = {}
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size
    used = sum(sizes.values())
    require(used <= limit, f"{folder} holds {used} bytes, above its limit of {limit}")
    return {name for name in sizes if name.endswith(".data")}


def check_temp(folder, expected):
    left = sorted(set(folder.iterdir()) - expected)
    require(not left, f"Temporary files are left behind: {left}")


def check_files(folder):
    """For a run's folder, once every cache in it is full and has been opened again."""
    left = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".part", ".tmp") or "filling" in path.relative_to(folder).parts[:-1]
    ]
    require(not left, f"Partial files are left behind: {left}")


def check_objects(names):
    """For the bucket, at the same point."""
    left = [
        name
        for name in names
        if name.endswith("toc") and name.rpartition(".")[0] + ".seg" not in names
    ]
    require(not left, f"Partial uploads are left behind: {left}")
