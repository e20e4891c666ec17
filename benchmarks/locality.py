"""What eight hosts download under the block order, and how well that order shuffles.

All figures are counts, so the machine need not be idle. It takes several minutes; name parts as
arguments to run only those.

- downloads: 128 shards of one class each, 660 MB, lie on a loopback GCS server (simulated, without
  delay). Every host starts with an empty cache, and reads its part of one epoch in global batches
  of 1,024. The server counts the bytes that it sends, indexes included. `filter`, `pack` and
  `bucket` find their own indexes published, as the records' are.
- scan: eight processes with empty caches open those shards together, with an empty `index_dir`.
- quality: "Classes" is the mean number of distinct classes in a rank's 128 rows. "Skew" is the mean
  total variation distance from the true class frequencies over 32 global batches; lower is better.
  tf.data shuffles the file names, interleaves, and then shuffles in a buffer.
- accuracy: a small network with BatchNorm over each of eight replicas' rows learns 100 classes
  from 200 shards that are sorted by class. It is the mean of three seeds.
"""

import gzip
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import xla_data as xd
from benchmarks.harness import built, data_folder, print_table, verdict
from tests.support import gcs

COUNTS = np.random.default_rng(0).integers(900, 1100, 128)
CLASSES = np.repeat(np.arange(len(COUNTS)), COUNTS)
HOSTS, BATCH = 8, 1024
INDEXES = "gs://bucket/indexes"
FEATURES = {"id": xd.Int64(), "input_ids": xd.Int64((None,))}
IDS = {"id": xd.Int64()}


def write_shards(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for shard in range(len(COUNTS)):
        with xd.TFRecordWriter(path := folder / "plain" / f"{shard:03}") as writer:
            for number in np.flatnonzero(shard == CLASSES).tolist():
                tokens = np.ones(rng.integers(8, 64), np.int64)
                writer.write({"id": number, "input_ids": tokens, "pad": rng.bytes(5050)})
        if shard < 32:
            (folder / "gzip").mkdir(exist_ok=True)
            (folder / "gzip" / path.name).write_bytes(gzip.compress(path.read_bytes(), 0))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def new_host() -> tempfile.TemporaryDirectory:
    host = tempfile.TemporaryDirectory(dir=data_folder("locality-scratch"))
    os.environ["XLA_DATA_CACHE"] = host.name
    return host


def records(path: str = "plain", features: dict = IDS, **options) -> xd.Dataset:
    return xd.TFRecordDataset(f"gs://bucket/{path}", features, index_dir=INDEXES, **options)


def is_even(batch: dict) -> torch.Tensor:
    return batch["id"] % 2 == 0


def one_epoch(make: Callable[[], xd.Dataset], ranks_per_host: int = 1, **options) -> list[list]:
    """Each rank's batches. A host's ranks are a whole turn of the hosts apart."""
    options = {"shuffle": True, "seed": 0, "pad_last": True} | options
    world, ranks = HOSTS * ranks_per_host, {}
    for host in range(HOSTS):
        with new_host():
            for rank in range(host, world, HOSTS):
                loader = xd.DataLoader(
                    make(), global_batch_size=BATCH, rank=rank, world_size=world, **options
                )
                ranks[rank] = [batch["id"][mask] for batch, mask in loader if "id" in batch]
                loader.close()
    return [ranks[rank] for rank in range(world)]


def downloads(root: Path, bucket: gcs.Bucket) -> None:
    size = size_of(root / "plain")

    def with_a_tenth() -> xd.Dataset:
        return records(cache=xd.FileCache(f"{os.environ['XLA_DATA_CACHE']}/files", size // 10))

    def mixed() -> xd.Dataset:
        return xd.mix([records("plain/0[0-5]*"), records("plain/{060..127}")], [60, 68])

    def documents(operation: Callable, *arguments) -> Callable[[], xd.Dataset]:
        return lambda: operation(records(features=FEATURES), *arguments, index_dir=INDEXES)

    cases: dict[str, tuple[Callable, dict]] = {
        "Shuffled": (records, {}),
        "Shuffled, caches of a tenth": (with_a_tenth, {}),
        "Shuffled, two distant ranks on each host": (records, {"ranks_per_host": 2}),
        "In file order": (records, {"shuffle": False}),
        "`select` of every other record": (lambda: records().select(slice(0, None, 2)), {}),
        "`split`, the 90% part": (lambda: records().split([0.9, 0.1])[0], {}),
        "`filter` that keeps half": (
            lambda: records().filter(is_even, batched=True, index_dir=INDEXES),
            {},
        ),
        "`pack`": (documents(xd.pack, 128), {}),
        "`bucket`": (documents(xd.bucket, [16, 32, 64]), {}),
        "`mix` of two": (mixed, {}),
        "Gzip, shuffled": (lambda: records("gzip"), {}),
        "Gzip, in file order": (lambda: records("gzip"), {"shuffle": False}),
    }
    with new_host():
        for make, _ in cases.values():
            make()
    rows, epochs = [], {}
    for name, (make, options) in cases.items():
        before = bucket.bytes_sent
        epochs[name] = one_epoch(make, **options)
        ratio = (bucket.bytes_sent - before) / (size_of(root / "gzip") if "Gzip" in name else size)
        rows.append([name, f"{ratio:.2f}x", verdict(ratio, at_most=1.1)])
        print(*rows[-1], file=sys.stderr)
    ids, same = (torch.cat(sum(epochs[name], [])) for name in list(cases)[:2])  # noqa: RUF017
    if not torch.equal(ids, same) or sorted(ids.tolist()) != list(range(len(CLASSES))):
        raise RuntimeError("a record was lost or repeated, or the order depends on the cache")
    print_table(
        f"Downloaded by {HOSTS} hosts in an epoch, as a multiple of the {size / 1e6:.0f} MB",
        ["Dataset", "Downloaded", "Target: 1.1x"],
        rows,
    )


def scan(root: Path, bucket: gcs.Bucket) -> None:
    def open_on_a_new_host() -> None:
        with new_host():
            xd.TFRecordDataset("gs://bucket/plain", index_dir="gs://bucket/scanned")

    before, context = bucket.bytes_sent, multiprocessing.get_context("fork")
    hosts = [context.Process(target=open_on_a_new_host) for _ in range(HOSTS)]
    for host in hosts:
        host.start()
    for host in hosts:
        host.join()
    if any(host.exitcode for host in hosts):
        raise RuntimeError("a host failed")
    ratio = (bucket.bytes_sent - before) / size_of(root / "plain")
    row = [HOSTS, f"{ratio:.2f}x", verdict(ratio, at_most=1.1)]
    print_table("The first scan", ["Hosts", "Downloaded by all", "Target: 1.1x"], [row])


def tf_data(folder: Path, cycle: int, buffer: int) -> np.ndarray:
    import tensorflow as tf

    names = tf.data.Dataset.from_tensor_slices(sorted(map(str, folder.iterdir())))
    stream = names.shuffle(len(COUNTS), seed=0).interleave(tf.data.TFRecordDataset, cycle)
    batches = stream.shuffle(buffer, seed=0).batch(BATCH, drop_remainder=True)
    spec = {"id": tf.io.FixedLenFeature([], tf.int64)}
    ids = batches.map(lambda batch: tf.io.parse_example(batch, spec)["id"])
    return np.stack(list(ids.as_numpy_iterator()))


def quality(root: Path, bucket: gcs.Bucket) -> None:
    def batches(dataset: xd.Dataset) -> np.ndarray:
        loader = xd.DataLoader(dataset, BATCH, shuffle=True, seed=0, drop_last=True)
        return np.stack([batch["id"].numpy() for batch in loader])

    with new_host():
        orders = {
            "Full shuffle": batches(xd.TFRecordDataset(root / "plain", IDS)),
            "Block order": batches(records()),
            "tf.data, 16 files, buffer of 10,000": tf_data(root / "plain", 16, 10_000),
        }
    rows, full = [], None
    for name, ids in orders.items():
        classes = CLASSES[ids]
        distinct = np.mean([len(np.unique(row)) for row in classes.reshape(-1, BATCH // HOSTS)])
        runs = classes[: len(classes) // 32 * 32].reshape(-1, 32 * BATCH)
        shares = np.stack([np.bincount(run, minlength=len(COUNTS)) / len(run) for run in runs])
        skew = np.abs(shares - COUNTS / COUNTS.sum()).sum(axis=1).mean() / 2
        full = full or distinct
        target = verdict(distinct / full, at_least=0.85) if name == "Block order" else ""
        rows.append([name, f"{distinct:.1f}", f"{skew:.3f}", target])
    print_table("Shuffle quality", ["Order", "Classes", "Skew", "Target: 85% of the classes"], rows)


def accuracy(root: Path, bucket: gcs.Bucket) -> None:
    rng = np.random.default_rng(0)
    centres = 0.7 * rng.normal(size=(100, 32))
    labels, test_labels = np.repeat(np.arange(100), 256), np.repeat(np.arange(100), 50)
    inputs, tests = (
        (centres[each] + rng.normal(size=(len(each), 32))).astype(np.float32)
        for each in (labels, test_labels)
    )

    def trained(dataset: xd.Dataset, seed: int) -> float:
        torch.manual_seed(seed)
        layers = torch.nn.Linear(32, 128), torch.nn.BatchNorm1d(128), torch.nn.ReLU()
        model = torch.nn.Sequential(*layers, torch.nn.Linear(128, 100))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
        for batch in xd.DataLoader(dataset, 256, shuffle=True, seed=seed, steps=400):
            optimizer.zero_grad()
            scores = torch.cat([model(rows) for rows in batch["x"].chunk(HOSTS)])
            torch.nn.functional.cross_entropy(scores, batch["y"]).backward()
            optimizer.step()
            schedule.step()
        return (model.eval()(torch.from_numpy(tests)).argmax(1).numpy() == test_labels).mean()

    torch.set_num_threads(1)
    with new_host() as host:
        for shard, rows in enumerate(np.split(np.arange(len(labels)), 200)):
            with xd.TFRecordWriter(path := Path(host, "sorted", f"{shard:03}")) as writer:
                for row in rows:
                    writer.write({"x": inputs[row], "y": int(labels[row])})
            bucket.put(f"sorted/{path.name}", path.read_bytes())
        features = {"x": xd.Float((32,)), "y": xd.Int64()}
        full, blocks = (
            100 * np.mean([trained(xd.TFRecordDataset(path, features), seed) for seed in range(3)])
            for path in (Path(host, "sorted"), "gs://bucket/sorted")
        )
    row = [f"{full:.1f}%", f"{blocks:.1f}%", verdict(full - blocks, at_most=1)]
    print_table("Test accuracy", ["Full shuffle", "Block order", "Target: within 1 point"], [row])


def main() -> None:
    parts = {part.__name__: part for part in (downloads, scan, quality, accuracy)}
    root = built("locality-128-classes", write_shards)
    with gcs.server_process(root) as bucket, mock.patch.dict(os.environ):
        for name in sys.argv[1:] or parts:
            parts[name](root, bucket)


if __name__ == "__main__":
    main()
