"""Divides a first scan among the hosts of a job, with no collective and no list of hosts.

A host claims a task on a board that all can see, publishes its results, and drops the claim. While
it works, it keeps changing a heartbeat. A claim whose heartbeat has stopped passes to another host,
so nobody waits for a host that has died or never comes. A lost race only repeats work.
"""

import contextlib
import os
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import torch.distributed as dist

from xla_data._errors import StorageError
from xla_data._parallel import in_parallel
from xla_data._storage.files import join
from xla_data._storage.store import Storage

# GCS allows one write a second to an object.
_HEARTBEAT_SECONDS = 1.5
SILENCE_SECONDS = 6.0
_POLL_SECONDS = 0.2
# torch's store drops the connection of a client that sends over 8 MiB at once.
_PART_BYTES = 4 << 20


class Board(Protocol):
    """Named bytes that hosts share. A board that fails acts as an empty one."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes, *, replace: bool = True) -> None: ...

    def remove(self, key: str) -> None: ...


class FolderBoard:
    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder

    def _url(self, key: str) -> str:
        return join(self._folder, f".scan-{key}")

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(StorageError):
            if file := self._storage.find(self._url(key)):
                return self._storage.read(file)
        return None

    def put(self, key: str, value: bytes, *, replace: bool = True) -> None:
        writer = self._storage.writer if replace else self._storage.first_writer
        with contextlib.suppress(StorageError, OSError), writer(self._url(key)) as stream:
            stream.write(value)

    def remove(self, key: str) -> None:
        with contextlib.suppress(StorageError):
            self._storage.remove(self._url(key))


class JobBoard:
    """The key-value store of torch's default process group."""

    _inherited: object = None
    """The group of the process that forked this one. Two users would garble its connection."""

    def __init__(self) -> None:
        self._store = dist.PrefixStore("xla_data/scan", dist.distributed_c10d._get_default_store())

    @classmethod
    def exists(cls) -> bool:
        return _job_group() not in (None, cls._inherited) and dist.get_world_size() > 1

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(RuntimeError):
            # Unlike `get`, this does not wait for a missing key.
            return self._store.compare_set(key, "", "") or None
        return None

    def put(self, key: str, value: bytes, *, replace: bool = True) -> None:
        with contextlib.suppress(RuntimeError):
            if replace:
                self._store.set(key, value[:_PART_BYTES])  # type: ignore[arg-type]
                for start in range(_PART_BYTES, len(value), _PART_BYTES):
                    self._store.append(key, value[start : start + _PART_BYTES])  # type: ignore[attr-defined]
            else:
                self._store.compare_set(key, "", value)  # type: ignore[arg-type]

    def remove(self, key: str) -> None:
        self.put(key, b"")


def _job_group() -> object:
    return dist.group.WORLD if dist.is_available() else None


os.register_at_fork(after_in_child=lambda: setattr(JobBoard, "_inherited", _job_group()))


def divide(
    board: Board,
    names: list[str],
    run: Callable[[str], object],
    was_run: Callable[[str], bool],
    at_once: int,
) -> None:
    """Runs the task of every name, but never while another host has claimed it.

    A task should begin by looking for the results of whoever ran it before. One that `was_run`
    takes no claim, so hosts do not queue to read those results.
    """
    me = secrets.token_hex(8).encode()
    heard: dict[bytes, tuple[bytes | None, float]] = {}
    dead: set[bytes] = set()

    def attempt(name: str) -> bytes | None:
        """Runs the task, or gives the host that is running it."""
        claims: list[str] = []  # Those of dead hosts, and then ours.
        holder = None
        while holder != me:
            key = f"{name}.{len(claims)}"
            if (holder := board.get(key)) is None:
                if was_run(name):
                    break
                board.put(key, me, replace=False)
                holder = board.get(key) or me
            if holder != me and holder not in dead:
                return holder
            claims.append(key)
        try:
            run(name)
        finally:
            for key in claims:
                board.remove(key)
        return None

    def listen(host: bytes) -> None:
        beat, now = board.get(host.hex()), time.monotonic()
        if host not in heard or (beat is not None and beat != heard[host][0]):
            heard[host] = beat, now
        elif now - heard[host][1] > SILENCE_SECONDS:
            dead.add(host)
            board.remove(host.hex())

    # Hosts that start together would otherwise all race for the same claims.
    waiting = random.Random().sample(names, len(names))
    with _heartbeat(board, me.hex()):
        while True:
            holders = in_parallel(attempt, waiting, at_once)
            waiting = [name for name, holder in zip(waiting, holders, strict=True) if holder]
            if not waiting:
                return
            in_parallel(listen, list(set(filter(None, holders))), at_once)
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _heartbeat(board: Board, key: str) -> Iterator[None]:
    stop = threading.Event()

    def beat() -> None:
        beats = 0
        while not stop.wait(_HEARTBEAT_SECONDS):
            board.put(key, str(beats := beats + 1).encode())
        if beats:
            board.remove(key)

    thread = threading.Thread(target=beat, name="xla_data-scan", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(SILENCE_SECONDS)
