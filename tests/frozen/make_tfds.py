"""Writes tests/frozen/tfds with the real tensorflow-datasets, and what that library reads back.

It needs `pip install tensorflow-datasets tensorflow-cpu pillow importlib_resources`, which the
tests do not. The library looks for metadata on GCS unless it has no network, so run it as

    unshare -rn python tests/frozen/make_tfds.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

ROOT = Path(__file__).parent / "tfds"
F = tfds.features
SLICES = [
    "train[:50%]",
    "train[-25%:]",
    "train[3:9]",
    "train[:15%]+train[-2:]+test",
    "train[1shard]",
    "train[:2shard]",
    "test+train",
    "all",
]


class Toy(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        step = {"action": F.Tensor(shape=(2,), dtype=np.float32), "is_last": np.bool_}
        features = {
            "id": np.int64,
            "image": F.Image(shape=(4, 4, 3)),
            "label": F.ClassLabel(names=["a", "b", "c"]),
            "text": F.Text(),
            "matrix": F.Tensor(shape=(2, 3), dtype=np.uint8),
            "half": F.Scalar(np.float16),
            "tags": F.Tensor(shape=(2,), dtype=np.str_),
            "tokens": F.Sequence(np.int32),
            "pair": F.Sequence(np.float64, length=2),
            "meta": {"source": {"name": F.Text(), "year": np.int16}},
            "objects": F.Sequence({"box": F.BBoxFeature(), "label": F.ClassLabel(num_classes=5)}),
            "steps": F.Dataset({**step, "observation": {"image": F.Image(shape=(2, 2, 1))}}),
            "nested": F.Sequence(F.Sequence(np.int64)),
            "packed": F.Tensor(shape=(None, None), dtype=np.uint8, encoding="zlib"),
            "maybe": F.Tensor(shape=(), dtype=np.int32, optional=True),
            "audio": F.Audio(dtype=np.int16),
            "video": F.Video(shape=(None, 2, 2, 3)),
            "translation": F.Translation(["de", "en"]),
            "translations": F.TranslationVariableLanguages(["de", "en"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples(range(11)),
            "test": self._generate_examples(range(100, 103)),
        }

    def _generate_examples(self, ids):
        for i in ids:
            yield i, example(i)


def example(i):
    rng, n = np.random.default_rng(i), i % 3

    def pixels(*shape):
        return rng.integers(0, 256, shape, dtype=np.uint8)

    return {
        "id": i,
        "image": pixels(4, 4, 3),
        "label": n,
        "text": f"größe {i}",
        "matrix": pixels(2, 3),
        "half": i / 4,
        "tags": ["x", f"y{i}"],
        "tokens": list(range(n * 2)),
        "pair": [i, i + 0.5],
        "meta": {"source": {"name": "made up", "year": 2000 + i}},
        "objects": [{"box": F.BBox(0.0, 0.25, 0.5, 1.0), "label": k} for k in range(n)],
        "steps": [
            {"action": [i, k], "is_last": k == n, "observation": {"image": pixels(2, 2, 1)}}
            for k in range(n + 1)
        ],
        "nested": [list(range(k)) for k in range(n + 2)],
        "packed": pixels(n + 1, 2),
        "maybe": i if n else None,
        "audio": np.arange(n + 1, dtype=np.int16),
        "video": [pixels(2, 2, 3) for _ in range(n + 1)],
        "translation": {"de": "ja", "en": "yes"},
        "translations": {"de": ["ja", "doch"][: n + 1], "en": "yes"},
    }


def plain(value):
    """A tensor as JSON: its dtype, shape and flat values, with bytes in hex."""
    if isinstance(value, tf.RaggedTensor):
        return {"rows": value.to_list()}
    flat = np.asarray(value.numpy(), object).ravel().tolist()
    flat = [item.hex() if isinstance(item, bytes) else np.asarray(item).item() for item in flat]
    return {"dtype": value.dtype.name, "shape": value.shape.as_list(), "values": flat}


def write_other_formats(config):
    """Only their training split is kept."""
    for name in "array_record", "parquet":
        builder = Toy(data_dir=ROOT / name, file_format=name)
        builder.download_and_prepare(download_config=config)
        shutil.rmtree(ROOT / name / "downloads", ignore_errors=True)
        for shard in builder.data_path.glob("*-test.*"):
            shard.unlink()


def main():
    gcs_utils._is_gcs_disabled = True
    shutil.rmtree(ROOT, ignore_errors=True)
    builder = Toy(data_dir=ROOT)
    config = tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    shutil.rmtree(ROOT / "downloads", ignore_errors=True)
    write_other_formats(config)

    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    ids = {
        split: [int(row["id"]) for row in builder.as_dataset(split, read_config=in_order)]
        for split in ["train", "test", *SLICES]
    }
    # Its parser's output: typed and shaped, but with images still encoded.
    parser = tfds.core.example_parser.ExampleParser(builder.info.features.get_serialized_info())
    shards = sorted(map(str, builder.data_path.glob("*-train.tfrecord*")))
    train = [
        {name: plain(value) for name, value in tfds.core.utils.flatten_nest_dict(row).items()}
        for row in map(parser.parse_example, tf.data.TFRecordDataset(shards))
    ]
    expected = {"tensorflow_datasets": tfds.__version__, "ids": ids, "train": train}
    (ROOT / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
