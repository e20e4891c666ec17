"""Shuffled batches delivered to a JAX device, beside Grain's device prefetch at its best setting.

The device is JAX's CPU. xla_data parses TFRecords, checks their checksums and copies each batch.
Grain reads raw 32-bit values from ArrayRecord, and JAX may take its buffers over without a copy.
The last figure is the share of its own rate that a loop keeps whose step holds the GIL.
"""

import os
import time
from contextlib import closing
from itertools import islice, repeat

from benchmarks.harness import median_ratios, print_table, verdict, warm
from benchmarks.libraries import running
from benchmarks.workloads import WORKLOADS

NAMES = ("tabular", "tokens")
TARGET, TARGET_SHARE = 3, 0.9
ROUNDS, SHARE_ROUNDS, STEPS, STEP_SECONDS = 3, 15, 64, 0.006


def compare(name: str, ours, grain) -> list[object]:
    workload = WORKLOADS[name]
    workload.prepare()
    settings = grain("settings", name)["Grain"]
    warm(workload.folders())
    best = max(settings, key=lambda setting: grain("trial", name, "Grain", setting))
    sides = [(ours, (name, "xla_data", "defaults")), (grain, (name, "Grain", best))]
    for ask, reader in sides:
        ask("check", *reader)
    rounds = [[ask("turn", *reader) for ask, reader in sides] for _ in range(ROUNDS)]
    rate, peer = map(max, zip(*rounds, strict=True))
    figures = f"{rate:,.0f}", f"{peer:,.0f}", f"{rate / peer:.1f}x"
    return [workload.title, *figures, verdict(rate / peer, at_least=TARGET)]


def share_kept(name: str) -> list[object]:
    from benchmarks.readers.ours_jax import readers

    start = time.perf_counter()
    sum(n * n for n in range(10**6))
    turns = int(10**6 * STEP_SECONDS / (time.perf_counter() - start))

    def loop(batches) -> float:
        start = time.perf_counter()
        for _ in islice(batches, STEPS):
            sum(n * n for n in range(turns))
        return STEPS / (time.perf_counter() - start)

    with closing(readers(WORKLOADS[name])["xla_data"]["defaults"]()) as batches:
        loop(batches)
        _, share = median_ratios([(loop(repeat(None)), loop(batches)) for _ in range(SHARE_ROUNDS)])
    return [f"{share:.0%}", verdict(share, at_least=TARGET_SHARE)]


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    with running("ours_jax") as ours, running("grain_jax") as grain:
        rows = [compare(name, ours, grain) for name in NAMES]
    header = ["Workload", "xla_data", "Grain", "Ratio", f"Target {TARGET}x"]
    header += ["Rate kept beside a 6 ms Python step", f"Target {TARGET_SHARE:.0%}"]
    rows = [row + share_kept(name) for name, row in zip(NAMES, rows, strict=True)]
    print_table("Samples a second, as JAX arrays on the CPU device", header, rows)


if __name__ == "__main__":
    main()
