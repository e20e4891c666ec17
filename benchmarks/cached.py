"""What it costs to read a CachedDataset, to fill one, and to open a large one.

Each ratio is the median of paired rounds. Reading compares shuffled epochs through the loader with
a bare gather from a mapped array into one reused buffer. Filling compares the first epoch over an
empty cache with the same epoch without one. Opening is measured in a fresh process, as its peak
growth in memory. Name `reading`, `filling` or `opening` to run only that.
"""

import contextlib
import io
import itertools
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
from benchmarks.readers import ours, plain
from benchmarks.workloads import CACHED_IMAGES, CACHED_TOKENS, IMAGES
from xla_data._cache.codec.encode import encode
from xla_data.vision import CenterCrop

LARGE = 10_000_000


def decode_with_pillow(sample):
    image = (
        Image.open(io.BytesIO(sample["image"])).convert("RGB").resize((224, 224), Image.BILINEAR)
    )
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous(), sample["label"]


def reading():
    def rate(batches, workload):
        start, steps = time.perf_counter(), 4 * workload.records // workload.batch_size
        assert sum(1 for _ in itertools.islice(batches, steps)) == steps
        return 4 * workload.records / (time.perf_counter() - start)

    table = []
    for workload in CACHED_TOKENS, CACHED_IMAGES:
        bare = plain.gather(workload.rows(), workload.batch_size)
        with contextlib.closing(ours.readers(workload)["xla_data"]["defaults"]()) as cached:
            rounds = [(rate(bare, workload), rate(cached, workload)) for _ in range(10)][1:]
        ratio = statistics.median(mine / limit for limit, mine in rounds)
        rates = [f"{statistics.median(each):,.0f}" for each in zip(*rounds, strict=True)]
        table.append([workload.title, *rates, f"{ratio:.2f}", verdict(ratio, at_least=0.8)])
    header = ["Samples", "Bare gather, samples/s", "xla_data, samples/s", "Ratio", "Target 0.8"]
    print_table("Reading a full cache", header, table)


def filling():
    folder = data_folder("filling")
    records = xd.TFRecordDataset(IMAGES.files()[:3], IMAGES.features())

    def epoch(dataset):
        with contextlib.closing(xd.DataLoader(dataset, batch_size=64, shuffle=True)) as loader:
            start = time.perf_counter()
            assert sum(1 for _ in loader) == len(dataset) // 64
            return time.perf_counter() - start

    table = []
    decoders = ("Pillow", decode_with_pillow, 2), ("vision.CenterCrop", CenterCrop(224), 11)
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
    header = ["Decoder", "Images/s without", "Images/s filling", "Epoch time", "Target +15%"]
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
    parts = {"reading": reading, "filling": filling, "opening": opening}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
