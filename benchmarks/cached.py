"""What it costs to fill a CachedDataset, and to open a large one. `benchmarks.speed` times reads.

Filling compares the first epoch over an empty cache with the same epoch without one, taking the
median ratio of paired rounds. Opening is measured in a fresh process, as its peak growth in memory.
Name `filling` or `opening` to run only that.
"""

import contextlib
import io
import shutil
import statistics
import sys
import time

import numpy as np
import torch
from PIL import Image

import xla_data as xd
from benchmarks.harness import (
    built,
    data_folder,
    in_new_process,
    memory_now,
    print_table,
    verdict,
    warm,
)
from benchmarks.workloads import IMAGES
from xla_data._cache.codec.encode import encode
from xla_data.vision import CenterCrop

LARGE = 10_000_000


def decode_with_pillow(sample):
    image = (
        Image.open(io.BytesIO(sample["image"])).convert("RGB").resize((224, 224), Image.BILINEAR)
    )
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous(), sample["label"]


def filling():
    folder = data_folder("filling")
    records = xd.TFRecordDataset(IMAGES.files()[:3], IMAGES.features())

    def epoch(dataset):
        with contextlib.closing(xd.DataLoader(dataset, batch_size=64, shuffle=True)) as loader:
            start = time.perf_counter()
            assert sum(1 for _ in loader) == len(dataset) // 64
            return time.perf_counter() - start

    table = []
    decoders = ("Pillow", decode_with_pillow, 3), ("vision.CenterCrop", CenterCrop(224), 11)
    for name, decoder, pairs in decoders:
        source = records.map(decoder)
        rounds = []
        for _ in range(pairs):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            rounds.append((epoch(source), epoch(xd.CachedDataset(source, folder / "cache"))))
            xd.CachedDataset(None, folder / "cache")  # Raises unless the epoch stored everything.
        slower = statistics.median(cached / bare for bare, cached in rounds) - 1
        rates = [f"{len(source) / min(times):,.0f}" for times in zip(*rounds, strict=True)]
        table.append([name, *rates, f"{slower:+.1%}", verdict(slower, at_most=0.15)])
    header = ["Decoder", "Images/s without", "Images/s filling", "Epoch time", "At most +15%"]
    print_table("First epoch: 500x375 JPEGs to 224x224", header, table)


def open_once(path):
    warm([path])
    before, start = memory_now("VmRSS"), time.perf_counter()
    cached = xd.CachedDataset(None, path)
    seconds, grown = time.perf_counter() - start, memory_now("VmHWM") - before
    assert cached[1_234_567] == 1_234_567
    return seconds, grown / len(cached)


def opening():
    def write(path):
        # As a shuffled first epoch leaves it, but without ten million calls to the codec.
        cached = xd.CachedDataset(range(LARGE), path)
        head = encode(0, 0)[8:-8]
        for indices in np.random.default_rng(0).permutation(LARGE).reshape(-1, 250):
            words = np.frombuffer(indices.tobytes(), "V8").tolist()
            cached._store.append(indices, [word + head + word for word in words])

    seconds, memory = in_new_process(open_once, built(f"opening-{LARGE}", write))
    print_table(
        f"Opening a cache of {LARGE:,} samples",
        ["Measure", "Value", "Target"],
        [
            ["Seconds", f"{seconds:.2f}", f"under 2: {verdict(seconds, at_most=2)}"],
            ["Bytes a sample", f"{memory:.1f}", f"under 32: {verdict(memory, at_most=32)}"],
        ],
    )


def main():
    parts = {"filling": filling, "opening": opening}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
