"""Reading from GCS: throughput beside gcsfs, warm epochs beside local files, and peak memory.

GCS is simulated: a loopback server, in a process of its own on the same cores, delays each request
by 30 ms and limits each connection to 50 MB/s. It speaks plain HTTP, so no figure includes TLS.
The data is the tokens workload; hard links make copies of its shards.

- speed: the best of three passes. Ours are shuffled, parsed into batches by a DataLoader with CRCs
  on, and timed from before the listing. A TFRecordDataset starts with an empty cache, and either
  scans or finds its indexes in the bucket. Each cache is deleted after its pass: on a virtual
  machine, memory that was never used is several times slower to write. The peer only reads:
  `read(1 MiB)` on each file that gcsfs opens. Its read-ahead is slow to start, so it also gets the
  shards joined, and its better rate counts.
- warm: epochs over a full cache, in turn with epochs over the same files on the local disk.
- memory: the peak anonymous resident size, sampled every 5 ms, of a new process that runs one
  epoch, at 4 and 40 copies. Fewer would be too little to fill the read-ahead and the shuffle
  buffer. Mapped pages of cached files are left out: they are the kernel's page cache.
- transport: the same concurrent ranges, unparsed, fetched by our client, gcsfs and obstore.

Name some of these as arguments to run only those.
"""

import gc
import itertools
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import xla_data as xd
from benchmarks.harness import (
    best_rates,
    data_folder,
    in_new_process,
    peak_memory,
    print_table,
    verdict,
)
from benchmarks.workloads import TOKENS
from tests.support import gcs
from xla_data._storage.gcs.objects import GcsBackend
from xla_data._storage.store import Storage

COPIES = 40
TIMED = "copy[012]-*"
INDEXED = "TFRecordDataset, stored indexes"
READERS = {
    "TFRecordStream": xd.TFRecordStream,
    "TFRecordDataset, scanning": xd.TFRecordDataset,
    INDEXED: partial(xd.TFRecordDataset, index_dir="gs://bucket/indexes"),
}


def make_bucket() -> Path:
    shards = TOKENS.files()
    folder = data_folder(f"gcs-{TOKENS.records}")
    for copy in range(COPIES):
        for number, shard in enumerate(shards):
            if not (link := folder / f"copy{copy}-{number}.tfrecord").exists():
                os.link(shard, link)
    if not (folder / "joined").exists():
        with Storage().writer(folder / "joined") as joined:
            joined.writelines(Path(shard).read_bytes() for shard in shards)
    return folder


def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(dir=data_folder("gcs-scratch"))


def loader_for(dataset) -> xd.DataLoader:
    return xd.DataLoader(dataset, batch_size=TOKENS.batch_size, shuffle=True, seed=0)


def epoch(loader: Iterable[dict], copies: int) -> None:
    records = sum(len(batch["input_ids"]) for batch in loader)
    assert records == copies * TOKENS.records


def first_epoch(kind: str, pattern: str, copies: int, root: str) -> float:
    """Gives the seconds until the first batch."""
    start = time.perf_counter()
    with mock.patch.dict(os.environ, XLA_DATA_CACHE=root):
        loader = loader_for(READERS[kind](f"gs://bucket/{pattern}", TOKENS.features()))
        first = next(batches := iter(loader))
        seconds = time.perf_counter() - start
        epoch(itertools.chain([first], batches), copies)
        loader.close()
    return seconds


def publish_indexes(pattern: str) -> None:
    with scratch() as root, mock.patch.dict(os.environ, XLA_DATA_CACHE=root):
        READERS[INDEXED](f"gs://bucket/{pattern}")


def connect_gcsfs(bucket: gcs.Bucket):
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(token="anon", endpoint_url=bucket.endpoint)


def megabytes(folder: Path, pattern: str) -> float:
    return sum(path.stat().st_size for path in folder.glob(pattern)) / 1e6


def speed(folder: Path, bucket: gcs.Bucket) -> None:
    system, size = connect_gcsfs(bucket), megabytes(folder, TIMED)

    def plain_loop(pattern: str) -> float:
        total = 0
        for path in system.glob(f"bucket/{pattern}"):
            with system.open(path, "rb") as file:
                while piece := file.read(1 << 20):
                    total += len(piece)
        return total / 1e6

    publish_indexes(TIMED)
    rates, waits = defaultdict(float), defaultdict(list)
    # Its rate does not depend on the number of files, so a few will do.
    for name, pattern in [("shards", "copy0-[0-3]*"), ("one object", "joined")]:
        rates |= best_rates({f"gcsfs read(1 MiB) loop, {name}": partial(plain_loop, pattern)})
    for kind in [*READERS] * 3:
        with scratch() as root:
            start = time.perf_counter()
            waits[kind].append(first_epoch(kind, TIMED, 3, root))
            rates[kind] = max(rates[kind], size / (time.perf_counter() - start))
        gc.collect()  # The dataset's mappings would keep the deleted cache in memory.
    peer = max(rate for name, rate in rates.items() if "gcsfs" in name)
    rows = []
    for name, rate in rates.items():
        wait = min(waits.get(name, [0]))
        target = verdict(rate / peer * (wait < 2), at_least=5) if name == INDEXED else ""
        rows.append(
            [name, f"{rate:.0f}", f"{rate / peer:.1f}", f"{wait:.1f} s" * (wait > 0), target]
        )
    header = ["Reader", "MB/s", "Ratio", "First batch", "Target: 5, within 2 s"]
    print_table(f"Simulated GCS, {size:.0f} MB", header, rows)


def warm(folder: Path, bucket: gcs.Bucket) -> None:
    with scratch() as root, mock.patch.dict(os.environ, XLA_DATA_CACHE=root):
        local, cached = (
            loader_for(xd.TFRecordDataset(f"{place}/{TIMED}", TOKENS.features()))
            for place in (folder, "gs://bucket")
        )
        epoch(cached, 3)
        before, size = bucket.bytes_sent, megabytes(folder, TIMED)
        rates = best_rates(
            {"local": lambda: epoch(local, 3) or size, "warm": lambda: epoch(cached, 3) or size},
            rounds=5,
        )
        downloaded = bucket.bytes_sent - before
        local.close()
        cached.close()
    ratio = rates["warm"] / rates["local"]
    row = [f"{rates['local']:.0f}", f"{rates['warm']:.0f}", f"{ratio:.2f}", downloaded]
    print_table(
        "A warm epoch",
        ["Local MB/s", "Warm MB/s", "Ratio", "Bytes downloaded", "Target: 0.9, no downloads"],
        [[*row, verdict(0 if downloaded else ratio, at_least=0.9)]],
    )


def peak_of_an_epoch(kind: str, copies: int, endpoint: str) -> float:
    os.environ["STORAGE_EMULATOR_HOST"] = endpoint
    pattern = "copy*" if copies == COPIES else f"copy[0-{copies - 1}]-*"
    with scratch() as root:
        return peak_memory(lambda: first_epoch(kind, pattern, copies, root), "RssAnon")[0] / 1e6


def memory(folder: Path, bucket: gcs.Bucket) -> None:
    publish_indexes("copy*")
    rows = []
    for kind in ("TFRecordStream", INDEXED):
        small, large = (
            in_new_process(peak_of_an_epoch, kind, copies, bucket.endpoint)
            for copies in (4, COPIES)
        )
        ratio = large / small
        rows.append([kind, round(small), round(large), f"{ratio:.2f}", verdict(ratio, at_most=1.1)])
    sizes = [f"At {megabytes(folder, pattern):.0f} MB" for pattern in ("copy[0-3]-*", "copy*")]
    print_table("Peak anonymous memory in MB", ["Reader", *sizes, "Ratio", "Target: 1.1"], rows)


def transport(folder: Path, bucket: gcs.Bucket) -> None:
    import obstore
    from obstore.store import GCSStore

    # This made-up key is how obstore is told to use another endpoint, without signing in.
    key = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    key |= {"gcs_base_url": bucket.endpoint, "disable_oauth": True}
    store = GCSStore(
        "bucket", service_account_key=json.dumps(key), client_options={"allow_http": True}
    )
    system, storage = connect_gcsfs(bucket), Storage()
    files = storage.resolve(f"gs://bucket/{TIMED}")

    def by_gcsfs(_, file, start, stop):
        return system.cat_file(file.url, start, stop, generation=file.version)

    def by_obstore(_, file, start, stop):
        options = {"range": (start, stop), "version": file.version}
        name = file.url.removeprefix("gs://bucket/")
        return obstore.get(store, name, options=options).bytes().to_bytes()

    cost = {}

    def contender(name, read):
        def one_pass() -> float:
            start = time.process_time()
            with mock.patch.object(GcsBackend, "read", read), ThreadPoolExecutor(8) as pool:
                total = sum(pool.map(lambda file: sum(map(len, storage.chunks(file))), files))
            cost[name] = (time.process_time() - start) / (total / 1e9)
            return total / 1e6

        return one_pass

    readers = {"xla_data": GcsBackend.read, "gcsfs": by_gcsfs, "obstore": by_obstore}
    rates = best_rates({name: contender(name, read) for name, read in readers.items()}, rounds=2)
    rows = [[name, f"{rate:.0f}", f"{cost[name]:.2f}"] for name, rate in rates.items()]
    print_table(
        "The same ranges through each client", ["Client", "MB/s", "CPU-s/GB"], rows, page=False
    )


def main() -> None:
    parts = {part.__name__: part for part in (speed, warm, memory, transport)}
    chosen = [parts[name] for name in sys.argv[1:] or parts]
    folder = make_bucket()
    with gcs.server_process(folder, latency=0.03, bandwidth=50e6) as bucket:
        for part in chosen:
            part(folder, bucket)


if __name__ == "__main__":
    main()
