"""Takes one scenario from an empty cache to its last epoch, through kills and restarts."""

import collections
import contextlib
import functools
import itertools
import operator
import re
import shutil
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path

from tests.soak import leaks
from tests.soak.ambush import Ambush
from tests.soak.crew import SEATS
from tests.soak.oracle import Oracle, Violation, agreed, require
from tests.soak.scenario import GLOBAL_BATCH, make_data

HANG_SECONDS = 120
VETERAN, ON_XLA = 0, 1
"""Seats. The veteran takes part in every job and is never killed, so any leak adds up in it."""


@dataclass(frozen=True)
class Job:
    """What one rank is told."""

    records: str
    index_dir: str | None
    cache: str
    compress: bool
    host: Path
    limit: int
    disk: int | None
    decoded_once: bool
    seed: int
    epochs: int
    executor: str
    workers: int
    rank: int = 0
    world_size: int = 1
    device: str | None = None
    checkpoint: str | None = None
    warmup: bool = False
    reopen: bool = False
    text: bool = False


class Run:
    def __init__(self, scenario, folder, server, crew, tally):
        self._scenario, self._folder = scenario, folder / scenario.name
        self._server, self._crew, self._tally = server, crew, tally
        self._bucket = f"gs://bucket/{scenario.name}"
        self._rng = scenario.random("driver")
        data, self._oracle = self._prepare()
        self._beginning = self._oracle.history
        for name, content in data.files.items():
            server.put(f"{scenario.name}/data/{name}", content)
        self._hosts = [self._folder / f"host-{number}" for number in range(scenario.hosts)]
        rooms = zip(self._hosts, scenario.rooms, strict=False)
        self._limits = {host: int(data.plain_bytes * room) for host, room in rooms}
        self._copies = collections.defaultdict(set)
        self._checkpoints = {}
        self._kills_left = scenario.kills
        self._worker_killed = set()

    def complete(self):
        sizes = [SEATS, *self._rng.sample(range(1, SEATS), SEATS - 1)]
        for world_size in itertools.cycle(sizes):
            finished = self._attempt(world_size)
            self._check_seats()
            if finished:
                break
        self._crew.check_for_strays()
        self._reopen()
        self._tally.counts.update(
            runs=1,
            small_disks=self._scenario.small_disk,
            without_a_cached_dataset=not self._scenario.decoded_once,
            epochs=self._scenario.epochs,
            replayed_steps=self._oracle.replayed,
        )
        shutil.rmtree(self._folder)
        self._server.forget()

    def _prepare(self):
        data = make_data(self._scenario)
        return data, Oracle(data.contents)

    def _latest_kill(self):
        """In steps from the start of a job: a little over an epoch."""
        return self._scenario.samples // GLOBAL_BATCH + 3

    def _job(self, host, **rest):
        scenario = self._scenario
        return Job(
            records=f"{self._bucket}/data/train-*",
            index_dir=f"{self._bucket}/indexes" if scenario.published_indexes else None,
            cache=f"{self._bucket if scenario.cache_in_bucket else host}/decoded",
            compress=scenario.compress_cache,
            host=host,
            limit=self._limits[host],
            disk=2 * self._limits[host] if scenario.small_disk and host == self._hosts[0] else None,
            decoded_once=scenario.decoded_once,
            seed=scenario.number,
            epochs=scenario.epochs,
            executor=self._rng.choice(["process", "process", "thread"]),
            workers=self._rng.randint(1, 3),
            **rest,
        )

    def _attempt(self, world_size):
        """One launch of the job, from the latest checkpoint. False if it was cut short."""
        rng = self._rng
        numbers = [VETERAN, *rng.sample(range(1, SEATS), world_size - 1)]
        rng.shuffle(numbers)
        seats = [self._crew.seat(number) for number in numbers]
        checkpoint = next(filter(self._exists, reversed(self._checkpoints)), None)
        self._oracle.history = self._checkpoints.get(checkpoint, self._beginning)
        shared = {"world_size": world_size, "checkpoint": checkpoint, "warmup": rng.random() < 0.15}
        for rank, (number, seat) in enumerate(zip(numbers, seats, strict=True)):
            on_xla = number == ON_XLA and self._crew.has_xla
            device = "xla" if on_xla else rng.choice([None, "cpu"])
            host = self._hosts[rank * len(self._hosts) // SEATS]
            job = self._job(host, rank=rank, device=device, **shared)
            if world_size == 1 and self._kills_left:
                job = replace(job, executor="process")  # Or there would be nobody to kill.
            seat.line.send(job)
            self._tally.executors[job.executor] += 1
            self._tally.devices[str(device)] += 1
        self._tally.world_sizes[world_size] += 1
        self._tally.counts.update(resumes=checkpoint is not None)

        self._worker_killed = set()
        steps = (
            0
            if rng.random() < (0.8 if shared["warmup"] else 0.2)
            else rng.randint(1, self._latest_kill())
        )
        aim = self._scenario.random(f"kill {self._kills_left}")
        ambush = Ambush(rng, steps, lambda: self._strike(seats, aim))
        if not self._kills_left:
            ambush.call_off()
        self._server.watcher = ambush.hear
        try:
            reports = self._lockstep(seats, ambush)
        finally:
            ambush.call_off()
        if all(report[0] == "done" for report in reports):
            self._oracle.finish(self._scenario.epochs)
            for _, counts in reports:
                self._tally.loader.update(counts)
            return True
        self._stop(seats, reports)
        return False

    def _lockstep(self, seats, ambush):
        """Serves as the collective until the job ends, and gives each rank's last report."""
        for step in itertools.count():
            ambush.reached(step)
            reports = self._gather(seats)
            self._watch_caches()
            kinds = [report[0] for report in reports]
            if {"killed", "failed"} & set(kinds) or agreed(kinds) == "done":
                return reports
            total = None
            if kinds[0] == "step":
                self._oracle.step([rows for _, rows, _ in reports])
                total = functools.reduce(operator.add, (part for _, _, part in reports))
                samples = sum(row is not None for _, rows, _ in reports for row in rows)
                self._tally.counts.update(steps=1, samples=samples)
            else:
                self._oracle.end_epoch([weights for _, weights in reports])
            path = self._next_checkpoint() if self._rng.random() < 0.3 else None
            for seat in seats:
                _tell(seat, (total, path))

    def _gather(self, seats):
        reports, waiting = {}, {seat.line: seat for seat in seats}
        while waiting:
            if not (ready := wait(waiting, HANG_SECONDS)):
                raise Violation(f"No rank has reported in {HANG_SECONDS} s:\n{self._crew.stacks()}")
            for line in ready:
                seat = waiting.pop(line)
                reports[seat] = self._hear(seat)
        return [reports[seat] for seat in seats]

    def _hear(self, seat):
        try:
            report = seat.line.recv()
        except (EOFError, OSError):
            require(seat.killed, f"A rank has died by itself:\n{self._crew.output()}")
            return ("killed",)
        if report[0] == "failed":
            told = re.search("killed by SIGKILL|A worker died while filling", report[1])
            require(seat in self._worker_killed and told, f"A rank has failed:\n{report[1]}")
        return report

    def _strike(self, seats, rng):
        mortal = [seat for seat in seats if seat is not self._crew.seat(VETERAN)]
        workers = [(seat, worker) for seat in seats for worker in seat.workers()]
        kills = self._tally.kills
        if workers and (not mortal or kills["worker"] <= kills["rank"]):
            seat, worker = rng.choice(workers)
            self._worker_killed.add(seat)
            kills["worker"] += self._crew.kill(worker)
        elif mortal:
            # One rank alone, or all that can be and their workers too, as when a host is lost.
            whole = rng.random() < 0.3
            for seat in mortal if whole else [rng.choice(mortal)]:
                helpers = seat.workers() if whole else []
                seat.killed = True
                kills["rank"] += self._crew.kill(seat.process)
                kills["worker with its rank"] += sum(map(self._crew.kill, helpers))
        self._kills_left -= 1

    def _stop(self, seats, reports):
        """Has the survivors leave their loops, as an elastic launcher would."""
        pairs = zip(seats, reports, strict=True)
        waiting = [seat for seat, report in pairs if report[0] in ("step", "epoch")]
        for seat in waiting:
            _tell(seat, None)
        self._gather(waiting)

    def _next_checkpoint(self):
        home = self._bucket if self._scenario.checkpoints_in_bucket else self._folder
        path = f"{home}/checkpoints/{len(self._checkpoints)}.pt"
        self._checkpoints[path] = self._oracle.history
        return path

    def _exists(self, path):
        if path.startswith("gs://"):
            return path.removeprefix("gs://bucket/") in self._server.objects
        return Path(path).exists()

    def _watch_caches(self):
        for host in self._hosts:
            copies = leaks.cached_copies(host / "files", self._limits[host])
            before, self._copies[host] = self._copies[host], copies
            self._tally.counts.update(
                downloads=len(copies - before), evictions=len(before - copies)
            )

    def _check_seats(self):
        for number, seat in self._crew.living().items():
            self._crew.shared_memory.watch(seat.process)
            # XLA starts its threads late, and keeps a program for each shape.
            on_xla = number == ON_XLA and self._crew.has_xla
            seat.growth.check(seat.process, ("threads", "megabytes") if on_xla else ())
        require(not self._crew.output(), f"A process has printed:\n{self._crew.output()}")

    def _reopen(self):
        """A later job on each host, after which nothing partial may remain."""
        seats = [self._crew.seat(number) for number in range(len(self._hosts))]
        for seat, host in zip(seats, self._hosts, strict=True):
            seat.line.send(self._job(host, warmup=True, reopen=True))
        for _, checksums in self._gather(seats):
            self._oracle.check_stored(checksums)
        self._watch_caches()
        self._check_seats()
        self._crew.check_for_strays()
        self._crew.check_for_litter()
        leaks.check_files(self._folder)
        leaks.check_objects(self._server.names())


def _tell(seat, message):
    with contextlib.suppress(ConnectionError):  # Its death shows when it is next listened to.
        seat.line.send(message)
