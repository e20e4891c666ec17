"""The data of each workload, generated on first use.

TensorFlow writes the records, so that no reader is fed by its own writer. The peers' environment
imports this too, and has neither TensorFlow nor xla_data.
"""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.harness import built, data_folder

SHARDS = 8
VOCABULARY = 50_257


@dataclass(frozen=True)
class _Data:
    name: str
    """Of its files."""
    title: str
    records: int
    batch_size: int

    def folders(self) -> list[Path]:
        """Its data in every reader's format."""
        root, stem = data_folder("."), f"{self.name}-{self.records}"
        return [*root.glob(stem), *root.glob(f"{stem}GZIP"), *root.glob(f"{stem}-*")]


class _Exact:
    """Data that a reader must deliver bit for bit."""

    def identify(self, batch) -> list[int]:
        """The number of each row. Raises if one is not in the data."""
        digests, numbers = _digest_table(self)
        found = _digests(batch)
        places = np.searchsorted(digests, found) % len(digests)
        if not np.array_equal(digests[places], found):
            raise ValueError(f"a batch holds a row that {self.name} does not")
        return numbers[places].tolist()


def _digests(batch) -> np.ndarray:
    columns = [batch[name] for name in sorted(batch)] if isinstance(batch, dict) else [batch]
    flat = [np.ascontiguousarray(column).reshape(len(column), -1) for column in columns]
    words = np.concatenate([column.view(np.uint32) for column in flat], axis=1)
    weights = np.random.RandomState(0).randint(2**63, size=words.shape[1], dtype=np.uint64)
    return words @ (2 * weights + 1)


@cache
def _digest_table(data) -> tuple[np.ndarray, np.ndarray]:
    def write(folder: Path) -> None:
        np.save(folder / "digests.npy", np.concatenate([_digests(part) for part in data.parts()]))

    digests = np.load(built(f"{data.name}-{data.records}-digests", write) / "digests.npy")
    numbers = np.argsort(digests)
    return digests[numbers], numbers


@dataclass(frozen=True)
class Workload(_Data, _Exact):
    columns: Callable[[np.random.Generator, int], dict[str, np.ndarray]]
    """Makes that many rows of each feature, as float32 or int64."""
    compression = ""

    def prepare(self) -> None:
        self.files()
        _digest_table(self)

    def one_row(self) -> dict[str, np.ndarray]:
        return {name: rows[0] for name, rows in self.columns(np.random.default_rng(0), 1).items()}

    def identify(self, batch) -> list[int]:
        """JAX holds the integers in 32 bits."""
        kinds = {name: row.dtype for name, row in self.one_row().items()}
        return super().identify({name: np.asarray(batch[name], kinds[name]) for name in batch})

    def features(self) -> dict:
        import xla_data as xd

        return {
            name: (xd.Float if row.dtype == np.float32 else xd.Int64)(row.shape)
            for name, row in self.one_row().items()
        }

    def tensorflow_features(self) -> dict:
        import tensorflow as tf

        return {
            name: tf.io.FixedLenFeature(row.shape, tf.as_dtype(row.dtype))
            for name, row in self.one_row().items()
        }

    def tfrecord_description(self) -> dict[str, str]:
        return {
            name: "float" if row.dtype == np.float32 else "int"
            for name, row in self.one_row().items()
        }

    def files(self, compression: str = "") -> list[str]:
        """The shards, written on first use. `compression` is "" or "GZIP"."""
        compression = compression or self.compression

        def write(folder: Path) -> None:
            for shard, columns in enumerate(self.parts()):
                _write(str(folder / f"part-{shard}.tfrecord"), columns, compression)

        return _listed(built(f"{self.name}-{self.records}{compression}", write))

    def copies(self, count: int) -> list[str]:
        """That many copies of each shard."""

        def write(folder: Path) -> None:
            for copy in range(count):
                for path in self.files():
                    shutil.copy(path, folder / f"{copy}-{Path(path).name}")

        return _listed(built(f"{self.name}-{self.records}x{count}", write))

    def parts(self) -> Iterator[dict[str, np.ndarray]]:
        """What each shard holds."""
        for shard in range(SHARDS):
            yield self.columns(np.random.default_rng(shard), self.records // SHARDS)


class Gzipped(Workload):
    """Of which the first pass is timed."""

    compression = "GZIP"


def _listed(folder: Path) -> list[str]:
    return sorted(map(str, folder.iterdir()))


def _write(path: str, columns: dict[str, np.ndarray], compression: str) -> None:
    import tensorflow as tf

    example, lists = tf.train.Example(), []
    for name, rows in columns.items():
        feature = example.features.feature[name]
        kind = feature.float_list if rows.dtype == np.float32 else feature.int64_list
        lists.append((kind.value, rows.reshape(len(rows), -1).tolist()))
    with tf.io.TFRecordWriter(path, compression) as writer:
        for row in range(len(lists[0][1])):
            for values, rows in lists:
                values[:] = rows[row]
            writer.write(example.SerializeToString())


@dataclass(frozen=True)
class Arrays(_Data, _Exact):
    """Samples of one shape, which each library stores in its own format."""

    shape: tuple[int, ...]
    dtype: type
    below: int

    def prepare(self) -> None:
        _digest_table(self)

    def parts(self) -> list[np.ndarray]:
        return np.split(self.rows(), 64)

    def rows(self) -> np.ndarray:
        def write(folder: Path) -> None:
            size = (self.records, *self.shape)
            rows = np.random.default_rng(0).integers(0, self.below, size, self.dtype)
            np.save(folder / "rows.npy", rows)

        folder = built(f"{self.name}-{self.records}-rows", write)
        return np.asarray(np.load(folder / "rows.npy", mmap_mode="r"))

    def stored(self, form: str, write: Callable[[Path, np.ndarray], object]) -> Path:
        return built(f"{self.name}-{self.records}-{form}", lambda path: write(path, self.rows()))


@dataclass(frozen=True)
class Photos(_Data):
    """JPEGs to crop. An image's label is its number."""

    size: int = 224

    def prepare(self) -> None:
        self.files()

    def identify(self, batch) -> list[int]:
        """The labels. Raises unless each crop has the colours of its label's photograph."""
        images, labels = np.asarray(batch["image"]), np.asarray(batch["label"])
        images = images if images.shape[-1] == 3 else images.transpose(0, 2, 3, 1)
        if images.dtype != np.uint8 or images.shape[1:] != (self.size, self.size, 3):
            raise ValueError(f"crops of {images.dtype} {images.shape}")
        _, _, blue = images[:, ::8, ::8].mean(axis=(1, 2)).T
        # Even labels are a temple under a pale sky, odd ones an orange flower among dark leaves.
        if blue[labels % 2 == 0].mean() < 1.3 * blue[labels % 2 == 1].mean():
            raise ValueError("the crops do not show what their labels say")
        return labels.tolist()

    def jpegs(self) -> list[Path]:
        def write(folder: Path) -> None:
            from benchmarks.photos import photo_jpegs

            distinct = list(photo_jpegs(64))
            for number in range(self.records):
                (folder / f"{number:05}.jpg").write_bytes(distinct[number % len(distinct)])

        return sorted(built(f"{self.name}-{self.records}-jpegs", write).iterdir())

    def files(self) -> list[str]:
        def write(folder: Path) -> None:
            import tensorflow as tf

            jpegs, example = self.jpegs(), tf.train.Example()
            features = example.features.feature
            for shard, numbers in enumerate(np.split(np.arange(self.records), SHARDS)):
                with tf.io.TFRecordWriter(str(folder / f"part-{shard}.tfrecord")) as writer:
                    for number in numbers:
                        features["image"].bytes_list.value[:] = [jpegs[number].read_bytes()]
                        features["label"].int64_list.value[:] = [number]
                        writer.write(example.SerializeToString())

        return _listed(built(f"{self.name}-{self.records}-records", write))

    def features(self) -> dict:
        import xla_data as xd

        return {"image": xd.Bytes(), "label": xd.Int64()}


def _tabular(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    return {
        "label": rng.integers(2, size=count),
        "dense": rng.random((count, 13), dtype=np.float32),
        "sparse": rng.integers(2**24, size=(count, 26)),
    }


def _wide(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    table = _tabular(rng, count)
    columns = {"label": table.pop("label")}
    for name, rows in table.items():
        columns |= {f"{name}_{i}": column for i, column in enumerate(rows.T)}
    return columns


def _tokens(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    weights = 1 / np.arange(1, VOCABULARY + 1)
    return {"input_ids": rng.choice(VOCABULARY, (count, 2048), p=weights / weights.sum())}


WIDE = Workload("tabular-40-features", "Tabular", 256 * 1024, 1024, _wide)
"""A label, 13 floats and 26 integers below 2^24, each a feature of its own."""

TABULAR = Workload("tabular", "Tabular, as 3 arrays", 512 * 1024, 1024, _tabular)
"""The same values as three features."""

TOKENS = Workload("tokens", "Tokens", 64 * 1024, 64, _tokens)
"""2,048 Zipf-distributed token ids."""

IMAGES = Photos("images", "Images: decode and crop", 3072, 64)
"""500x375 JPEGs of about 66 kB."""

CACHED_IMAGES = Arrays("cached-images", "Cached images", 4096, 64, (3, 224, 224), np.uint8, 256)
CACHED_TOKENS = Arrays("cached-tokens", "Cached tokens", 65_536, 256, (512,), np.int32, VOCABULARY)


def _gzipped(plain: Workload, title: str) -> Gzipped:
    return Gzipped(**vars(plain) | {"title": title})


WORKLOADS = {
    "tabular": WIDE,
    "tabular-arrays": TABULAR,
    "tokens": TOKENS,
    "images": IMAGES,
    "gzipped": _gzipped(WIDE, "Gzipped tabular, first pass"),
    "gzipped-arrays": _gzipped(TABULAR, "Gzipped, as 3 arrays, first pass"),
    "cached-images": CACHED_IMAGES,
    "cached-tokens": CACHED_TOKENS,
}
