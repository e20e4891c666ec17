"""Does the loader's own choice of threads match the best fixed setting?

Each workload goes to a consumer that drops its batches. The fixed settings are 1, 2, 4 and so on up
to twice the cores of threads, each with the default read-ahead and with a deep one. A trial
picks the best, which then takes turns with the loader's own, and the median round counts. The last
column is the threads that the loader keeps beside a step that sleeps for five times as long as one
thread takes to load a batch.

The second table passes torch's `default_collate` as `collate_fn`.
"""

import time
from contextlib import closing

from torch.utils.data import default_collate

import xla_data as xd
from benchmarks.harness import CORES, median_ratios, print_table, verdict, warm
from benchmarks.readers.ours import dataset_of
from benchmarks.workloads import CACHED_IMAGES, CACHED_TOKENS, IMAGES, TABULAR, TOKENS, WIDE

ROUNDS, ROUND_SECONDS = 15, 0.25
THREADS = [2**power for power in range(CORES.bit_length() + 1)]


def endless(dataset, batch_size, **options):
    with xd.DataLoader(dataset, batch_size, shuffle=True, seed=0, **options) as loader:
        while True:
            yield from loader


def drain(batches):
    end, count = time.perf_counter() + ROUND_SECONDS, 0
    while time.perf_counter() < end:
        next(batches)
        count += 1
    return count


def rates(workload, settings, rounds=ROUNDS):
    """Batches a second for each of the loader's options. Each turn starts a loader of its own."""
    dataset = dataset_of(workload)
    warm(workload.folders())

    def turn(options):
        with closing(endless(dataset, workload.batch_size, **options)) as batches:
            start = time.perf_counter()
            return drain(batches) / (time.perf_counter() - start)

    first = turn({})
    ratios = median_ratios([list(map(turn, settings.values())) for _ in range(rounds)])
    return {name: first * ratio for name, ratio in zip(settings, ratios, strict=True)}


def threads_beside_a_slow_step(workload, seconds):
    with xd.DataLoader(dataset_of(workload), workload.batch_size, steps=10**9) as loader:
        end = time.perf_counter() + max(1.0, 5 * seconds)
        for _ in loader:
            time.sleep(seconds)
            if time.perf_counter() > end:
                break
        return loader.stats()["workers"]


def main():
    fixed = {
        (threads, factor): {"num_workers": threads, "prefetch_factor": factor}
        for threads in THREADS
        for factor in (None, 16)
    }
    rows = []
    for workload in (WIDE, TABULAR, TOKENS, IMAGES, CACHED_IMAGES, CACHED_TOKENS):
        trial = rates(workload, fixed, 3)
        best = max(fixed, key=trial.get)
        found = rates(workload, {"best": fixed[best], "tuned": {}})
        ratio = found["tuned"] / found["best"]
        kept = threads_beside_a_slow_step(workload, 5 / trial[1, None])
        rows.append([workload.title, best[0], f"{ratio:.2f}", verdict(ratio, at_least=0.95), kept])
    header = ["Workload", "Best threads", "Tuned / best", "Target 0.95", "Threads, slow step"]
    print_table("The loader's own settings against the best fixed ones", header, rows)
    found = rates(WIDE, {"ours": {}, "torch's": {"collate_fn": default_collate}})
    ratio = found["torch's"] / found["ours"]
    row = [WIDE.title, f"{ratio:.2f}", verdict(ratio, at_least=0.95)]
    print_table("Rate with `default_collate`", ["Workload", "Of that without", "Target"], [row])


if __name__ == "__main__":
    main()
