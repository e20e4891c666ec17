"""What dataset operations, `default_collate` and ragged features cost, beside the plain case.

Each contender runs shuffled epochs through `xd.DataLoader` at its defaults. They take turns, and a
ratio is the median of the ratios within each round.
"""

import statistics
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Subset, default_collate, random_split

import xla_data as xd
from benchmarks.harness import built, print_table, verdict, warm
from benchmarks.workloads import WIDE

BATCH, ROUNDS, TURN_SECONDS = 1024, 15, 0.15
RAGGED_RECORDS, LONGEST = 128 * 1024, 32


def loader_of(dataset, **options) -> xd.DataLoader:
    return xd.DataLoader(dataset, BATCH, shuffle=True, seed=0, drop_last=True, **options)


def rate(loader: xd.DataLoader) -> float:
    batches, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        batches += sum(1 for _ in loader)
    return batches * BATCH / seconds


def compare(title: str, loaders: Mapping[str, tuple[xd.DataLoader, float | None]]) -> None:
    """Each loader comes with its target. The first is the one to compare with."""
    rates = {name: [] for name in loaders}
    for _ in range(1 + ROUNDS):
        for name, (loader, _) in loaders.items():
            rates[name].append(rate(loader))
    rows, (plain, *_) = [], rates.values()
    for name, (loader, target) in loaders.items():
        with closing(loader):
            ratio = np.median(np.divide(rates[name], plain)[1:])
        goal = f"{target:.0%}, {verdict(ratio, at_least=target)}" if target else ""
        rows.append([name, f"{statistics.median(rates[name][1:]):,.0f}", f"{ratio:.0%}", goal])
    print_table(title, ["Dataset", "Samples/s", "Of the first", "Target"], rows)


def operations() -> None:
    files, features = WIDE.files(), WIDE.features()
    warm(files)
    whole = xd.TFRecordDataset(files, features)
    first, second = (xd.TFRecordDataset(files[half::2], features) for half in (0, 1))
    listed = np.random.default_rng(0).permutation(len(whole))[: len(whole) * 9 // 10]
    datasets = {
        "`select` of a range": whole.select(range(len(listed))),
        "`select` of a list": whole.select(listed),
        "`split`": whole.split([0.9, 0.1])[0],
        "`filter`": whole.filter(lambda batch: batch["dense_0"] < 0.9, batched=True),
        "`concat`": xd.concat([first, second]),
        "torch's `Subset`": Subset(whole, listed.tolist()),
        "torch's `random_split`": random_split(whole, [0.9, 0.1], torch.Generator())[0],
        "torch's `ConcatDataset`": first + second,
    }
    compare(
        "Operations on tabular records of 40 features",
        {
            "All the records": (loader_of(whole), None),
            **{name: (loader_of(dataset), 0.8) for name, dataset in datasets.items()},
            "`collate_fn=default_collate`": (loader_of(whole, collate_fn=default_collate), 0.95),
        },
    )


def write_ragged(folder: Path) -> None:
    rng = np.random.default_rng(0)
    with xd.TFRecordWriter(folder / "ids.tfrecord") as writer:
        for length in rng.integers(1, LONGEST + 1, RAGGED_RECORDS):
            writer.write({"ids": rng.integers(2**24, size=length)})


def ragged() -> None:
    folder = built(f"ragged-{RAGGED_RECORDS}", write_ragged)
    warm([folder])
    specs = {
        "Each row padded": (xd.Int64((None,), pad_to=LONGEST), None),
        "`Ragged`": (xd.Ragged(xd.Int64()), 0.95),
        "`Ragged`, with a static size": (xd.Ragged(xd.Int64(), pad_to=20 * BATCH), 0.95),
        "A list of tensors": (xd.Int64((None,)), None),
    }
    compare(
        f"Records of 1 to {LONGEST} ids",
        {
            name: (loader_of(xd.TFRecordDataset(folder, {"ids": spec})), target)
            for name, (spec, target) in specs.items()
        },
    )


def main() -> None:
    operations()
    ragged()


if __name__ == "__main__":
    main()
