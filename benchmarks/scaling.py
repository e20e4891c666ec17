"""Does time grow linearly, and memory stay flat, at ten times the data?

Each reader and size runs in a fresh process, on distinct local files in a warm page cache. Opening
builds the dataset with no stored index, and an epoch is a shuffled pass through `xd.DataLoader`.
Memory is the peak over the first opening and epoch. Times are the medians of three more.
"""

import contextlib
import os
import statistics
import tempfile
import time
from dataclasses import replace
from typing import NamedTuple

import xla_data as xd
from benchmarks.harness import CORES, in_new_process, peak_memory, print_table, verdict, warm
from benchmarks.readers.ours import cache_of
from benchmarks.workloads import CACHED_TOKENS, TABULAR

LINEAR, FLAT = 12.5, 1.1
"""The most that an epoch's time, and the process's anonymous memory, may be multiplied by."""


class Run(NamedTuple):
    records: int
    opening: float
    epoch: float
    anonymous: int
    mapped: int


def run(kind: str, paths: list, records: int) -> Run:
    def once() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as os.environ["XLA_DATA_CACHE"]:
            start = time.perf_counter()
            if kind == "CachedDataset":
                dataset, batch_size = xd.CachedDataset(None, paths[0]), CACHED_TOKENS.batch_size
            else:
                dataset = getattr(xd, kind)(paths, TABULAR.features())
                batch_size = TABULAR.batch_size
            opened = time.perf_counter()
            with contextlib.closing(xd.DataLoader(dataset, batch_size, shuffle=True)) as loader:
                if sum(1 for _ in loader) != records // batch_size:
                    raise RuntimeError(f"{kind} did not deliver {records} records")
                return opened - start, time.perf_counter() - opened

    warm(paths)
    memory = peak_memory(once, "RssAnon", "RssFile")
    seconds = zip(*(once() for _ in range(3)), strict=True)
    return Run(records, *map(statistics.median, seconds), *memory)


def measure(kind: str, scale: int) -> Run:
    if kind == "CachedDataset":
        data = replace(CACHED_TOKENS, records=scale * CACHED_TOKENS.records)
        return in_new_process(run, kind, [cache_of(data)], data.records)
    return in_new_process(run, kind, TABULAR.copies(scale), scale * TABULAR.records)


def main() -> None:
    times, memory = [], []
    for kind in ("TFRecordDataset", "TFRecordStream", "CachedDataset"):
        small, large = measure(kind, 1), measure(kind, 10)
        slower, larger = large.epoch / small.epoch, large.anonymous / small.anonymous
        each = (large.anonymous - small.anonymous) / (large.records - small.records)
        times.append(
            [
                kind,
                f"{small.records:,} and {large.records:,}",
                f"{1e3 * small.opening:,.0f} and {1e3 * large.opening:,.0f}",
                f"{1e3 * small.epoch:,.0f} and {1e3 * large.epoch:,.0f}",
                f"{slower:.1f}x",
                verdict(slower, at_most=LINEAR),
            ]
        )
        memory.append(
            [
                kind,
                f"{small.anonymous / 1e6:,.0f} and {large.anonymous / 1e6:,.0f}",
                f"{larger:.2f}x",
                verdict(larger, at_most=FLAT),
                f"{each:.1f}",
                f"{small.mapped / 1e6:,.0f} and {large.mapped / 1e6:,.0f}",
            ]
        )
    header = ["Reader", "Records", "Opening, ms", "Epoch, ms", "Growth", f"Target, {LINEAR}x"]
    print_table(f"Time at each size, on {CORES} cores", header, times)
    header = [
        "Reader",
        "Anonymous, MB",
        "Growth",
        f"Target, {FLAT}x",
        "Bytes for each added record",
    ]
    print_table("Peak memory of the whole process", [*header, "Mapped pages, MB"], memory)


if __name__ == "__main__":
    main()
