"""States of the shuffles, with the batches that followed them.

Under release 0.1 this printed `v1/orders.json`, and with the argument `blocks` it printed
`block-orders.json`.
"""

import json
import os
import sys
import tempfile

import numpy as np
import torch

import xla_data as xd
from tests.frozen import recipes
from tests.frozen.recipes import IDS, records
from tests.support.loopback import stay_on_loopback

_PAIRS = [
    {"id": torch.tensor(1000 + n), "input_ids": torch.full([1 + n % 9], 7)} for n in range(14)
]


def _longer(sample):
    return {"input_ids": np.arange(40 * len(sample["input_ids"]) + 3) + 500 * int(sample["id"])}


def _summed(row):
    return row["input_ids"].sum()


def _drawn(sample, rng):
    return {"id": int(sample["id"]) + 10_000 * (rng.bit_generator.random_raw() % 1000)}


def _tokens(cache, folder="data"):
    return records({**IDS, "input_ids": xd.Int64((None,))}, folder, cache=cache)


def _loader(dataset, size=8, **options):
    options = {"shuffle": True, "seed": 7, "drop_last": "pad_last" not in options, **options}
    return xd.DataLoader(dataset, global_batch_size=size, executor="thread", **options)


def _uneven(cache):
    return xd.mix([records(IDS, cache=cache), records(IDS, "gzipped", cache=cache)], [3, 2], seed=1)


LOADERS = {
    "mix of lanes, with a partial pass": lambda cache: _loader(_uneven(cache), 16),
    "mix, in order": lambda cache: _loader(_uneven(cache), shuffle=False),
    "mix of random maps": lambda cache: _loader(
        xd.mix([records(IDS).map(_drawn, random=True), _PAIRS], [3, 1]).map(_drawn, random=True)
    ),
    "mix of mixes": lambda cache: _loader(
        xd.mix([xd.mix([[1, 2, 3], [4, 5]], [1, 1]), range(6, 40)], [1, 2])
    ),
    "pack of lanes, in groups": lambda cache: _loader(
        xd.pack(_tokens(cache).map(_longer), 7).map(_summed), 64, rank=21, world_size=32
    ),
    "pack of a mix": lambda cache: _loader(
        xd.pack(xd.mix([_tokens(cache), _PAIRS], [3, 1]), 16).map(_summed), 4
    ),
    "bucket of lanes": lambda cache: _loader(xd.bucket(_tokens(cache), [4, 12]), pad_last=True),
    "bucket of a mix": lambda cache: _loader(
        xd.bucket(xd.mix([_tokens(cache), _PAIRS], [3, 1]), [4, 12])
    ),
    "bucket, in order": lambda cache: _loader(xd.bucket(_tokens(cache), [4, 12]), shuffle=False),
    "one bucket of lanes": lambda cache: _loader(xd.bucket(_tokens(cache), [12])),
}

BLOCK_LOADERS = {
    "blocks": lambda cache: _loader(records(IDS), pad_last=True),
    "blocks of a bucket": LOADERS["bucket of lanes"],
    "blocks of a bucket, in order": LOADERS["bucket, in order"],
    "blocks of a mix": LOADERS["mix of lanes, with a partial pass"],
    "blocks of a pack": LOADERS["pack of lanes, in groups"],
    "rotated partial pass": lambda cache: _loader(xd.mix([range(30), range(100, 120)], [1, 1])),
    "schedule": lambda cache: _loader(
        xd.mix([records(IDS), _PAIRS, records(IDS, "gzipped")], {0: [3, 1, 0], 100: [1, 2, 1]})
    ),
}


def _frozen(build, scratch):
    """Taken two batches into the second epoch."""
    loader = build(xd.FileCache(tempfile.mkdtemp(dir=scratch), limit=8000))
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    frozen = {"state": loader.state_dict(), "rest": list(map(recipes.literal, batches))}
    loader.close()
    return frozen


if __name__ == "__main__":
    stay_on_loopback()
    loaders = BLOCK_LOADERS if sys.argv[1:] == ["blocks"] else LOADERS
    with tempfile.TemporaryDirectory() as scratch, recipes.bucket_of(recipes.V1 / "bucket"):
        os.environ["XLA_DATA_CACHE"] = scratch
        lines = [
            f' "{name}": {json.dumps(_frozen(each, scratch))}' for name, each in loaders.items()
        ]
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
