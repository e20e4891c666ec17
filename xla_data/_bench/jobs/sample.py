"""The job without arguments: generated images, decoded, cached and classified."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xla_data._bench.jobs import training
from xla_data._bench.jobs.job import BATCH_SIZE, Job, Setup, cached, dataset_job
from xla_data._formats.tfrecord import features as specs
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._formats.tfrecord.writer import TFRecordWriter

_SAMPLE_SHARDS, _SAMPLE_RECORDS, _SAMPLE_SHAPE = 4, 2048, (3, 32, 32)


def sample_job(setup: Setup) -> Job:
    folder = setup.scratch / "sample"
    _write_sample(folder)
    records = TFRecordDataset(
        folder, {"image": specs.Bytes(), "label": specs.Int64()}, index_dir=setup.scratch / "index"
    )
    what = f"{len(records):,} generated 32x32 images, through TFRecordDataset"
    what += " > CachedDataset" * setup.cache
    dataset = cached(records.map(_decode), setup, warm=True)
    return dataset_job(dataset, what, setup, BATCH_SIZE, training.classify)


def _write_sample(folder: Path) -> None:
    """Each class is a pattern under noise, so that the step has something to learn."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 192, (training.CLASSES, *_SAMPLE_SHAPE), dtype=np.uint8)
    folder.mkdir()
    for shard in range(_SAMPLE_SHARDS):
        labels = rng.integers(0, training.CLASSES, _SAMPLE_RECORDS)
        noise = rng.integers(0, 64, (_SAMPLE_RECORDS, *_SAMPLE_SHAPE), dtype=np.uint8)
        with TFRecordWriter(folder / f"sample-{shard}.tfrecord") as writer:
            for image, label in zip(patterns[labels] + noise, labels, strict=True):
                writer.write({"image": zlib.compress(image, 1), "label": int(label)})


def _decode(sample: dict[str, Any]) -> dict[str, Any]:
    pixels = torch.frombuffer(bytearray(zlib.decompress(sample["image"])), dtype=torch.uint8)
    return {"image": pixels.view(_SAMPLE_SHAPE), "label": sample["label"]}
