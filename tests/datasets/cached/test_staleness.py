"""A changed source gets fresh samples or an error, never the old ones."""

import functools
import os
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import xla_data as xd
from tests.datasets.cached.sources import Rows, assert_same, everything, segments
from xla_data._errors import XlaDataWarning
from xla_data._ops.foreign import adopt

pytestmark = pytest.mark.filterwarnings("error::xla_data._errors.XlaDataWarning")


@pytest.mark.parametrize(("length", "version"), [(41, "a"), (40, "b"), (40, {"size": 2})])
def test_another_length_or_version_starts_afresh_and_deletes_nothing(tmp_path, length, version):
    xd.CachedDataset(Rows(), tmp_path, version="a").warmup()
    old = {path: path.read_bytes() for path in segments(tmp_path)}
    new = Rows(length, offset=100)
    with pytest.warns(XlaDataWarning, match="cached afresh"):
        assert_same(everything(xd.CachedDataset(new, tmp_path, version=version)), new.expected())
    assert old == {path: path.read_bytes() for path in old}
    with pytest.raises(xd.XlaDataError, match="several sources"):
        xd.CachedDataset(None, tmp_path)
    with pytest.raises(xd.XlaDataError, match="no cache of version 'c'"):
        xd.CachedDataset(None, tmp_path, version="c")
    if version != "a":
        assert xd.CachedDataset(None, tmp_path, version="a")[0]["y"] == 0
        assert xd.CachedDataset(None, tmp_path, version=version)[0]["y"] == 100


def test_the_key_covers_files_features_and_functions(tmp_path):
    def cached(first=0, dtype=torch.int64, factor=2):
        if first or not (tmp_path / "data.tfrecord").exists():
            with xd.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
                for value in range(first, first + 5):
                    writer.write({"x": value})
        records = xd.TFRecordDataset(tmp_path / "data.tfrecord", {"x": xd.Int64(dtype=dtype)})
        source = records.map(lambda sample: sample["x"] * factor)
        result = xd.CachedDataset(source, tmp_path / "cache", spot_check=False)
        assert_same(everything(result), everything(source))
        return result

    assert cached()._folder == cached()._folder
    for change in {"factor": 3}, {"dtype": torch.int32}, {"first": 1000}:
        with pytest.warns(XlaDataWarning, match="cached afresh"):
            cached(**change)


@pytest.mark.parametrize("stored", [range(40), [23], []])
def test_opening_notices_a_changed_source(tmp_path, stored):
    xd.CachedDataset(Rows(), tmp_path).__getitems__(stored)
    same, changed = Rows(), Rows(offset=1)
    xd.CachedDataset(same, tmp_path)
    with pytest.raises(xd.XlaDataError, match=r"stale.*version="):
        xd.CachedDataset(changed, tmp_path)
    assert 0 < len(same.take_calls()) <= 8
    assert 0 < len(changed.take_calls()) <= 8
    assert xd.CachedDataset(Rows(), tmp_path)._store.held().sum() == len(stored)


def test_the_order_of_a_dicts_keys_is_no_change(tmp_path):
    for name, stored in ("full", range(9)), ("empty", []):
        xd.CachedDataset([{"a": 1, "b": {2: 2, "c": 3}}] * 9, tmp_path / name).__getitems__(stored)
        xd.CachedDataset([{"b": {"c": 3, 2: 2}, "a": 1}] * 9, tmp_path / name)
        with pytest.raises(xd.XlaDataError, match="stale"):
            xd.CachedDataset([{"b": {"c": 2, 2: 3}, "a": 1}] * 9, tmp_path / name)


class Rounded(Rows):
    def sample(self, index):
        # Whether a real sum rounds differently depends on the CPU, so this stands in for one.
        return index + self.offset + 1e-9 * torch.get_num_threads()


@pytest.mark.parametrize(("made", "filled", "opened"), [(2, 1, 2), (2, 2, 1), (3, 3, 2)])
def test_rounding_that_depends_on_torchs_threads_is_no_change(
    tmp_path, request, made, filled, opened
):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(made)
    cached = xd.CachedDataset(Rounded(5), tmp_path)
    torch.set_num_threads(filled)
    everything(cached)
    torch.set_num_threads(opened)
    xd.CachedDataset(source := Rounded(5), tmp_path)
    assert len(source.take_calls()) <= 8
    assert torch.get_num_threads() == opened
    with pytest.raises(xd.XlaDataError, match="stale"):
        xd.CachedDataset(Rounded(5, offset=1), tmp_path)


def test_the_key_is_the_same_in_another_process(tmp_path):
    with xd.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
        writer.write({"x": 1})
    script = """if True:
        import xla_data as xd
        NAMES = {"red", "green", "blue", "grey"}
        records = xd.TFRecordDataset("data.tfrecord", {"x": xd.Int64()})
        source = records.map(lambda sample: {name: sample["x"] for name in NAMES})
        xd.CachedDataset(source, "cache").warmup()
    """
    for seed in "12":
        settings = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=settings, check=True)
    assert len(segments(tmp_path / "cache")) == 1


def test_the_check_can_be_turned_off(tmp_path):
    source = Rows()
    for _ in "new", "full":
        cached = xd.CachedDataset(source, tmp_path, spot_check=False)
        assert source.take_calls() == []
        everything(cached)
        source.take_calls()


class Drawing(Rows):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def sample(self, index):
        return float(self.draw(index))


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: torch.rand(()),
        lambda _: np.random.default_rng().random(),
        lambda _: random.random() < 1e-9,
        lambda _: np.random.random() < 0.5,
    ],
    ids=["noise", "own generator", "rare", "flip"],
)
def test_a_random_source_draws_a_warning_each_time(tmp_path, draw):
    for _ in range(3):
        source = Drawing(draw)
        with pytest.warns(XlaDataWarning, match="random.*freeze"):
            cached = xd.CachedDataset(source, tmp_path)
        assert len(source.take_calls()) <= 8
        everything(cached)


def test_a_random_map_draws_the_warning_without_a_check(tmp_path):
    source = adopt([1, 2]).map(lambda value, rng: value + rng.random(), random=True)
    with pytest.warns(XlaDataWarning, match="random.*freeze"):
        xd.CachedDataset(source, tmp_path, spot_check=False)


def test_adding_or_removing_an_augmentation_is_a_change(tmp_path):
    steady, noisy = Drawing(lambda index: index), Drawing(lambda _: torch.rand(()))
    for name, before, after in ("added", steady, noisy), ("removed", noisy, steady):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            everything(xd.CachedDataset(before, tmp_path / name))
        with pytest.raises(xd.XlaDataError, match="stale"):
            xd.CachedDataset(after, tmp_path / name)


def test_a_source_seeded_by_index_is_not_random_and_our_seed_is_left_alone(tmp_path):
    source = Drawing(lambda index: (torch.manual_seed(index), torch.rand(()))[1])
    before = torch.get_rng_state()
    xd.CachedDataset(source, tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
