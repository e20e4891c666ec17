"""What the benchmarks share: generated data, measures of time and memory, and printed tables."""

import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
CORES = len(os.sched_getaffinity(0))
PAGE_VARIABLE = "XLA_DATA_BENCH_TABLES"
"""Names a file that collects the tables for docs/performance.md."""


def data_folder(name: str) -> Path:
    """Where a workload keeps its generated files between runs."""
    root = os.environ.get("XLA_DATA_BENCH_DIR", Path(tempfile.gettempdir()) / "xla-data-bench")
    folder = Path(root) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def built(name: str, write: Callable[[Path], object]) -> Path:
    """A folder of generated files, which `write` fills on first use."""
    folder = data_folder(".") / name
    if not folder.exists():
        unfinished = data_folder(f".{name}.{os.getpid()}")
        try:
            write(unfinished)
            if not folder.exists():
                unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return folder


def warm(paths: Iterable[str | Path]) -> None:
    """Reads files or folders into the page cache, from which a machine may evict idle pages."""
    buffer = bytearray(1 << 20)
    for path in paths:
        inside = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
        for name in inside if os.path.isdir(path) else [path]:
            with open(name, "rb", buffering=0) as file:
                while file.readinto(buffer) == len(buffer):
                    pass


def memory_now(field: str) -> int:
    """Bytes under that name in /proc/self/status."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def peak_memory(run: Callable[[], object], *fields: str) -> list[int]:
    """The most of each that the process holds during `run`, sampled every 5 ms."""
    samples = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        while not samples or not wait([running], timeout=0.005).done:
            samples.append(list(map(memory_now, fields)))
        running.result()
    return list(map(max, zip(*samples, strict=True)))


def in_new_process(function: Callable, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def best_rates(contenders: Mapping[str, Callable[[], float]], rounds: int = 3) -> dict[str, float]:
    """Each contender's best rate. A contender runs one pass and returns how much it delivered.

    They take turns, so that a slow spell of the machine falls on all of them.
    """
    best = dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, one_pass in contenders.items():
            start = time.perf_counter()
            delivered = one_pass()
            best[name] = max(best[name], delivered / (time.perf_counter() - start))
    return best


def median_ratios(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Each contender's rate over the first one's, as the median of the rounds.

    For small differences: a virtual core's speed swings by a third from one second to the next.
    """
    ratios = [[rate / rates[0] for rate in rates] for rates in rounds]
    return list(map(statistics.median, zip(*ratios, strict=True)))


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[object]], *, page: bool = True
) -> None:
    """Prints Markdown. With `page`, the manual gets it too, less the "Target" and "Aim" columns."""
    print(_markdown(title, [header, *rows]), flush=True)
    if page and (path := os.environ.get(PAGE_VARIABLE)):
        kept = [at for at, name in enumerate(header) if not name.startswith(("Target", "Aim"))]
        with open(path, "a") as file:
            print(
                _markdown(title, [[row[at] for at in kept] for row in (header, *rows)]), file=file
            )


def _markdown(title: str, table: Sequence[Sequence[object]]) -> str:
    header, *rows = table
    lines = [
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)
    ]
    return "\n".join(["", f"{title}:", "", *lines])


def verdict(value: float, *, at_least: float | None = None, at_most: float | None = None) -> str:
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    return "met" if met else "MISSED"
