"""The CPU time for each of 1,000 and of 20,000 remote shards, with a cache of two thirds of them.

Each shard has 8 records of 2 kB. They lie on a loopback GCS server (simulated, without delay),
whose own CPU time is not counted. Opening scans every shard, and the epoch is shuffled.
"""

import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import xla_data as xd
from benchmarks.harness import data_folder, print_table, verdict
from tests.support import gcs

SHARDS = (1000, 20_000)


def milliseconds_per_shard(count: int, folder: Path, shard: bytes) -> list[float]:
    with mock.patch.dict(os.environ, XLA_DATA_CACHE=str(folder)):
        cache = xd.FileCache(folder / "files", len(shard) * count * 2 // 3)
        start = time.process_time()
        dataset = xd.TFRecordDataset(f"gs://bucket/{count}/*", {"id": xd.Int64()}, cache=cache)
        opened = time.process_time()
        records = sum(len(batch["id"]) for batch in xd.DataLoader(dataset, 256, shuffle=True))
        assert records == 8 * count
    return [1e3 * seconds / count for seconds in (opened - start, time.process_time() - opened)]


def main() -> None:
    with tempfile.TemporaryDirectory(dir=data_folder("many-shards")) as scratch:
        with xd.TFRecordWriter(shard := Path(scratch, "shard")) as writer:
            for number in range(8):
                writer.write({"id": number, "pad": bytes(2000)})
        for count in SHARDS:
            (folder := Path(scratch, "bucket", str(count))).mkdir(parents=True)
            for number in range(count):
                os.link(shard, folder / f"{number:05}")
        with gcs.server_process(Path(scratch, "bucket")):
            costs = [
                milliseconds_per_shard(count, Path(scratch, f"host-{count}"), shard.read_bytes())
                for count in SHARDS
            ]
    rows = [
        [
            f"{count:,}",
            *(f"{ms:.1f}" for ms in cost),
            verdict(sum(cost) / sum(costs[0]), at_most=1.5),
        ]
        for count, cost in zip(SHARDS, costs, strict=True)
    ]
    print_table(
        "CPU milliseconds for each shard", ["Shards", "Opening", "An epoch", "Target"], rows
    )


if __name__ == "__main__":
    main()
