"""The share of a batch's CPU time that holds the GIL or a lock, and the ceiling that it implies.

Whole shuffled epochs go through `xd.DataLoader` at its defaults, to a consumer that drops each
batch. `gil_clock.c` times every hold on every thread from outside the interpreter, and none of the
library's own timers is used. The median of three rounds counts. The clock is first tried on planted
loads, and the benchmark stops if it misreads one.

Only one thread at a time can do the serial part, so its inverse bounds the batches a second on any
number of cores. That is an upper bound: handing the GIL between many cores costs more than between
few. The sum also counts a lock as if it excluded the GIL's holder, which overstates the share.
"""

import argparse
import contextlib
import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import xla_data as xd
from benchmarks.gil_clock import Usage, restart_with_clock, usage_per_item
from benchmarks.harness import CORES, print_table, verdict
from benchmarks.readers.ours import dataset_of
from benchmarks.workloads import CACHED_IMAGES, CACHED_TOKENS, IMAGES, TABULAR, TOKENS, WIDE

TARGET = 0.02
ROUNDS, ROUND_SECONDS = 3, 0.3

# The small ones are multiplied, so that an epoch has more than a few of the largest batches.
PATHS = {
    "tabular": lambda: xd.TFRecordDataset(WIDE.copies(4), WIDE.features()),
    "tabular-arrays": lambda: xd.TFRecordDataset(TABULAR.copies(10), TABULAR.features()),
    "tokens": partial(dataset_of, TOKENS),
    "tabular-stream": lambda: xd.TFRecordStream(WIDE.copies(4), WIDE.features()),
    "tokens-stream": lambda: xd.TFRecordStream(TOKENS.files(), TOKENS.features()),
    "cached-tokens": lambda: dataset_of(replace(CACHED_TOKENS, records=10 * CACHED_TOKENS.records)),
    "cached-images": partial(dataset_of, CACHED_IMAGES),
    "images": partial(dataset_of, IMAGES),
}


def planted(in_python: float, under_lock: float, batches: int = 25) -> Usage:
    """Two threads derive keys, a share of each `under_lock`, and spin `in_python` seconds."""
    derive = partial(hashlib.pbkdf2_hmac, "sha256", b"", b"")  # It releases the GIL.
    lock, iterations = threading.Lock(), 10_000
    locked = int(iterations * under_lock)

    def work(_) -> int:
        for _ in range(batches):
            end = time.perf_counter() + in_python
            while time.perf_counter() < end:
                pass
            if locked:
                with lock:
                    derive(locked)
            derive(iterations - locked)
        return batches

    with ThreadPoolExecutor(2) as pool:
        return usage_per_item(lambda: sum(pool.map(work, range(2))))


def check_the_clock() -> None:
    """The loop around a planted load holds the GIL a little too, as the first row shows."""
    bare, rows = median([planted(0, 0) for _ in range(ROUNDS)]), []
    for gil, lock in [(0, 0), (0.02, 0), (0.1, 0), (0.3, 0), (0, 0.02), (0, 0.1)]:
        spin = bare.cpu * gil / (1 - gil)
        usage = median([planted(spin, lock) for _ in range(ROUNDS)]) if gil or lock else bare
        truth = spin / usage.cpu, lock
        added = (usage.gil - bare.gil) / usage.cpu, usage.locks / usage.cpu
        if any(abs(a - b) > 0.007 + 0.15 * a for a, b in zip(truth, added, strict=True)):
            raise SystemExit(
                f"The clock read {added} for planted GIL and lock shares of {truth}. "
                "Is the machine idle?"
            )
        shares = truth[0], usage.gil / usage.cpu, lock, added[1]
        rows.append([f"{share:.1%}" for share in shares])
    header = ["GIL, planted", "GIL, measured", "Lock, planted", "Lock, measured"]
    print_table("The clock on planted loads", header, rows, page=False)


def median(rounds: list[Usage]) -> Usage:
    return sorted(rounds, key=lambda usage: usage.serial / usage.cpu)[len(rounds) // 2]


def epochs(loader: xd.DataLoader) -> int:
    batches, end = 0, time.perf_counter() + ROUND_SECONDS
    while time.perf_counter() < end:
        for _ in loader:
            batches += 1
    return batches


def row_bytes(dataset) -> int:
    with contextlib.closing(xd.DataLoader(dataset, 1)) as loader:
        batch = next(iter(loader))
    return sum(leaf.nbytes for leaf in (batch.values() if isinstance(batch, dict) else [batch]))


def measure(name: str, dataset, megabytes: float) -> list[object]:
    each = row_bytes(dataset)
    rows = round(megabytes * 2**20 / each)
    with contextlib.closing(xd.DataLoader(dataset, rows, shuffle=True, seed=0)) as loader:
        epochs(loader)
        usage = median([usage_per_item(partial(epochs, loader)) for _ in range(ROUNDS)])
    share, most = usage.serial / usage.cpu, 1 / usage.serial
    microseconds = usage.cpu, usage.gil, usage.gil_on_main_thread, usage.locks
    cpu, gil, consumer, locks = (f"{1e6 * seconds:,.0f}" for seconds in microseconds)
    return [
        name,
        f"{megabytes:g} MB, {rows:,} rows",
        cpu,
        f"{gil} ({consumer})",
        locks,
        f"{usage.takes:.0f} ({usage.handovers:.0f})",
        f"{usage.page_faults:.0f}",
        f"{share:.1%}",
        verdict(share, at_most=TARGET),
        f"{1 / share:.0f} cores, {most:,.0f}/s, {most * rows * each / 1e9:.1f} GB/s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help=f"some of {', '.join(PATHS)}")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[4])
    arguments = parser.parse_args()
    if unknown := set(arguments.paths) - set(PATHS):
        parser.error(f"no such path: {', '.join(unknown)}")
    restart_with_clock()
    check_the_clock()
    rows = []
    for name in arguments.paths or PATHS:
        dataset = PATHS[name]()
        rows += [measure(name, dataset, megabytes) for megabytes in arguments.megabytes]
    header = ["Path", "Batch", "CPU, µs", "GIL (consumer's), µs", "Locks, µs"]
    header += ["Takes (handovers)", "Page faults", "Share", f"Target, {TARGET:.0%}", "Ceiling"]
    print_table(f"For each batch, on {CORES} cores", header, rows)


if __name__ == "__main__":
    main()
