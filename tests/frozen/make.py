"""Wrote `v1`: a sample of each stored format, as release 0.1 makes it.

Users keep such files, so a released sample is never written again. A new format gets a new folder.

    python -m tests.frozen.make            everything, from the records in v1/bucket
    python -m tests.frozen.make --python   only the cache whose key holds this Python's bytecode
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import xla_data as xd
from tests.frozen import recipes
from tests.frozen.recipes import V1
from tests.support.loopback import stay_on_loopback
from xla_data._cache import remote

INPUTS = ("data", "gzipped", "damaged")
# What larger data gets. These shards are too small to be given slices and windows unasked.
ORDERS = {
    "lanes of slices": {"lanes": 4, "window": 2, "slices": 2},
    "lanes of shards": {"lanes": 2, "window": 3},
    "lanes of a cache": {"lanes": 2, "window": 2},
}


def write_inputs(folder):
    """Six shards of ten records, plain and gzipped, and one with a damaged payload."""
    ramp = np.stack([*np.mgrid[:256:32, :256:32], np.zeros((8, 8))], -1).astype(np.uint8)
    Image.fromarray(ramp).save(picture := Path(tempfile.mkdtemp()) / "ramp.png")
    for name, compression in ("data", None), ("gzipped", "gzip"):
        for shard in range(6):
            with xd.TFRecordWriter(folder / name / f"part-{shard}", compression) as writer:
                for number in range(10 * shard, 10 * shard + 10):
                    record = {"id": number, "input_ids": recipes.tokens(number)}
                    writer.write({**record, "image": picture.read_bytes()})
    shutil.rmtree(picture.parent)
    damaged = bytearray((folder / "data" / "part-0").read_bytes())
    damaged[20] ^= 1
    (folder / "damaged").mkdir()
    (folder / "damaged" / "part-0").write_bytes(damaged)


def fill(source, path, **options):
    xd.CachedDataset(source, path, **options).warmup(executor="thread", num_workers=1)


def write_caches():
    fill(recipes.typed_samples(), V1 / "caches" / "types")
    fill(recipes.typed_samples(), V1 / "caches" / "types-compressed", compress=True, version=[1])
    for name, source in recipes.SOURCES.items():
        fill(source(), V1 / "caches" / name)
    # Small objects, for several of them from little data.
    with mock.patch.object(remote, "SHARD_BYTES", 400):
        fill(recipes.SOURCES["mapped"](), "gs://bucket/caches/mapped")
        half = xd.CachedDataset(recipes.plain_samples(), "gs://bucket/caches/half")
        list(xd.DataLoader(half, global_batch_size=2, rank=0, world_size=2, executor="thread"))
    fill(recipes.typed_samples(), "gs://bucket/caches/types")
    fill(recipes.typed_samples(), "gs://bucket/caches/types-compressed", compress=True, version=[1])


def write_file_cache():
    for name in "data", "gzipped":
        dataset = recipes.records(recipes.IDS, name, cache=xd.FileCache(V1 / "file-cache"))
        for _ in range(3):
            list(xd.DataLoader(dataset, 10))


def write_states(scratch):
    """Each is taken two batches into the second epoch. What follows comes from the same run."""
    lines = []
    for name, build in recipes.LOADERS.items():
        torch.manual_seed(0)
        loader = build(xd.FileCache(tempfile.mkdtemp(dir=scratch), limit=8000))
        if name in ORDERS:
            state = loader.state_dict()
            state["settings"]["order"] |= ORDERS[name]
            loader.load_state_dict(state)
        list(loader)
        batches = iter(loader)
        next(batches), next(batches)
        entry = {"state": loader.state_dict(), "rest": list(map(recipes.literal, batches))}
        entry["next_epoch"] = recipes.next_epoch(loader)
        loader.close()
        fields = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in entry.items())
        lines.append(f' "{name}": {{\n{fields}\n }}')
    (V1 / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_everything(scratch):
    if not V1.exists():
        write_inputs(V1 / "bucket")
    for path in [*V1.iterdir(), *(V1 / "bucket").iterdir()]:
        if path.is_dir() and path.name not in ("bucket", *INPUTS):
            shutil.rmtree(path)
    with recipes.bucket_of(V1 / "bucket") as server:
        write_caches()
        write_file_cache()
        write_states(scratch)
        for name in server.names():
            (V1 / "bucket" / name).parent.mkdir(parents=True, exist_ok=True)
            (V1 / "bucket" / name).write_bytes(server.get(name))
    xd.save(recipes.checkpoint(), V1 / "checkpoint.pt")
    report = xd.benchmark(xd.DataLoader(range(64), 4), step_ms=1, steps=8)
    (V1 / "report.json").write_text(json.dumps(report.to_dict(), indent=1) + "\n")


if __name__ == "__main__":
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as os.environ["XLA_DATA_CACHE"]:
        if sys.argv[1:] == ["--python"]:
            with recipes.bucket_of(V1 / "bucket"):
                fill(recipes.SOURCES[recipes.PYTHON](), V1 / "caches" / recipes.PYTHON)
        else:
            write_everything(os.environ["XLA_DATA_CACHE"])
