"""One training run's settings and data, drawn from a seed and made without xla_data."""

import gzip
import itertools
import random
import zlib
from dataclasses import dataclass

from tests.support.framed import example, framed

GLOBAL_BATCH = 48
PIXELS = 1024
"""A sample's first bytes, which are augmented. The model sees the first `INPUTS` of them."""
INPUTS = 16
TEXT_LENGTH, TEXT_SHORTEST, TEXT_STEPS = 256, 20, 18
"""For runs on raw text: tokens in a row, characters that pass the filter, and steps."""
LEARNING_RATE, MOMENTUM = 0.01, 0.5
# A cache in a bucket sizes its objects by the first sample. This makes them 64 samples each.
_FIRST_SAMPLE_BYTES = 600_000


@dataclass(frozen=True)
class Scenario:
    seed: int
    number: int
    samples: int
    sample_bytes: int
    shards: int
    gzipped: bool
    rooms: tuple[float, ...]
    """Each host's `FileCache` limit, as a share of the records' size."""
    small_disk: bool
    """Whether the first host has the default limit instead, on a disk of twice its room."""
    decoded_once: bool
    """Whether a `CachedDataset` lies between the records and the loader."""
    cache_in_bucket: bool
    compress_cache: bool
    published_indexes: bool
    checkpoints_in_bucket: bool
    hosts: int
    epochs: int
    kills: int

    @property
    def name(self):
        return f"run-{self.number}"

    def random(self, purpose):
        return random.Random(f"{self.seed} {self.number} {purpose}")


def draw(seed, number):
    """Any two runs in a row use both places for the cache."""
    rng = random.Random(f"{seed} {number}")
    # Shards that take several ranges each, so that some bytes are used before a checksum is known.
    large = number % 7 == 6
    return Scenario(
        seed=seed,
        number=number,
        samples=rng.randrange(500, 900),
        sample_bytes=50_000 if large else 5000,
        shards=6 if large else rng.choice([6, 12, 30, 80]),
        gzipped=rng.random() < 0.3,
        rooms=(rng.uniform(0.45, 0.7), 0.1, 3, rng.uniform(0.2, 1)),
        small_disk=number % 2 == 1,
        decoded_once=number % 3 != 2,
        cache_in_bucket=number % 2 == 0,
        compress_cache=rng.random() < 0.25,
        published_indexes=rng.random() < 0.5,
        checkpoints_in_bucket=rng.random() < 0.6,
        hosts=rng.choice([1, 2, 2, 4]),
        epochs=rng.choice([2, 3]),
        kills=rng.randrange(3, 8),
    )


@dataclass(frozen=True)
class Data:
    contents: list[bytes]
    """Of each sample, once decoded."""
    files: dict[str, bytes]
    plain_bytes: int


def label_of(index):
    return index % 7


def make_data(scenario):
    rng = scenario.random("data")
    sizes = (rng.randrange(PIXELS, 2 * scenario.sample_bytes) for _ in range(scenario.samples))
    contents = [rng.randbytes(size) for size in sizes]
    contents[0] += bytes(_FIRST_SAMPLE_BYTES)
    records = [
        example(id=index, label=label_of(index), encoded=zlib.compress(content, int(index == 0)))
        for index, content in enumerate(contents)
    ]
    weights = list(itertools.accumulate(rng.uniform(2, 3) for _ in range(scenario.shards)))
    edges = [0, *(round(weight / weights[-1] * len(records)) for weight in weights)]
    plain = [framed(records[first:stop]) for first, stop in itertools.pairwise(edges)]
    files = {
        f"train-{number:05d}": gzip.compress(data, 1) if scenario.gzipped and number % 3 else data
        for number, data in enumerate(plain)
    }
    return Data(contents, files, sum(map(len, plain)))
