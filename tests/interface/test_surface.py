"""The public interface, as released.txt pins it. A name that the manual shows never leaves it."""

import importlib
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import xla_data as xd
from tests.interface import surface
from tests.support import shards
from xla_data._cli.main import app

_BLOCKS = (Path(__file__).parent / "released.txt").read_text().strip().split("\n\n")
RELEASED = {lines[0].removeprefix("# "): lines[1:] for lines in map(str.splitlines, _BLOCKS)}


@pytest.fixture
def folder(tmp_path):
    return shards.write(tmp_path / "data", shards.shards([8]))


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("xla_data", None),
        ("xla_data.compat", None),
        ("xla_data.compat.gcsfs", None),
        ("xla_data.vision", "simplejpeg"),
        ("xla_data.integrations", None),
        ("xla_data.integrations.lightning", None),
        ("xla_data.integrations.transformers", "transformers"),
    ],
)
def test_modules_show_the_released_names(name, needs):
    if needs:
        pytest.importorskip(needs)
    assert list(surface.of_module(importlib.import_module(name))) == RELEASED[name]


def test_objects_show_the_released_attributes(folder, tmp_path):
    from xla_data.compat import TfRecordReader
    from xla_data.integrations.lightning import LightningLoader

    vision = pytest.importorskip("xla_data.vision")
    records, stream = xd.TFRecordDataset(folder, shards.FEATURES), xd.TFRecordStream(folder)
    documents = [[1, 2], [3]]
    parallel = xd.ParallelLoader([], ["cpu"])
    with xd.DataLoader(records) as loader, xd.TFRecordWriter(tmp_path / "out") as writer:
        things = {
            "Bytes": xd.Bytes(),
            "Float": xd.Float(),
            "Int64": xd.Int64(),
            "Sequence": xd.Sequence(xd.Int64()),
            "Ragged": xd.Ragged(xd.Int64()),
            "stream()": records.stream(),
            "TFRecordDataset": records,
            "TFRecordDataset.map()": records.map(dict),
            "from_tfds()": xd.from_tfds(Path(__file__).parents[1] / "frozen/tfds/toy", "test[:3]"),
            "TFRecordStream": stream,
            "TFRecordStream.map()": stream.map(dict),
            "CachedDataset": xd.CachedDataset(documents, tmp_path / "cache"),
            "mix()": xd.mix([documents], [1]),
            "pack()": xd.pack(documents, 4),
            "bucket()": xd.bucket(documents, [4]),
            "FileCache": xd.FileCache(tmp_path / "files"),
            "TFRecordWriter": writer,
            "DataLoader": loader,
            "DataLoader.sampler": loader.sampler,
            "iter(DataLoader)": iter(loader),
            "MpDeviceLoader": xd.MpDeviceLoader([], "cpu"),
            "ParallelLoader": parallel,
            "per_device_loader()": parallel.per_device_loader("cpu"),
            "benchmark()": xd.benchmark(documents, steps=1),
            "RandomResizedCrop": vision.RandomResizedCrop(8),
            "CenterCrop": vision.CenterCrop(8),
            "TfRecordReader": TfRecordReader(next(folder.iterdir())),
            "LightningLoader": LightningLoader(loader),
        }
        found = [line for item in things.items() for line in surface.of_object(*item)]
    parallel.close()
    assert found == RELEASED["objects"]


def test_commands_and_variables_are_the_released_ones():
    assert list(surface.of_command()) == RELEASED["commands"]
    assert surface.environment_variables() == RELEASED["environment"]


def test_json_has_the_released_keys(folder, tmp_path):
    def printed(*words):
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    zipped, files, samples = tmp_path / "zipped", tmp_path / "files", tmp_path / "samples"
    with xd.TFRecordWriter(zipped, "gzip") as writer:
        writer.write({"id": 1})
    xd.CachedDataset([1], samples).warmup()
    with xd.DataLoader(xd.TFRecordDataset(folder, shards.FEATURES)) as loader:
        list(loader)
        report = xd.benchmark(loader, step_ms=1, steps=2).to_dict()
        documents = {
            "stats()": loader.stats(),
            "report": report | {"findings": []},  # which a busy machine may add to
            "inspect": printed("inspect", folder, "--samples", 0),
            "index": printed("index", folder),
            "cache warm": printed("cache", "warm", zipped, "--cache", files),
            "cache list FILES": printed("cache", "list", files),
            "cache verify FILES": printed("cache", "verify", files),
            "cache prune FILES": printed("cache", "prune", files),
            "cache list SAMPLES": printed("cache", "list", samples),
            "cache verify SAMPLES": printed("cache", "verify", samples),
        }
    found = [line for item in documents.items() for line in surface.of_json(*item)]
    assert found == RELEASED["json"]
