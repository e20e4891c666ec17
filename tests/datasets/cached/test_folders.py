"""Folders that torch_xla wrote, and the upkeep of ours."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import xla_data as xd
from tests.datasets.cached.sources import Rows, assert_same, batch_of, everything, flip, segments
from xla_data._cache import manage
from xla_data._errors import XlaDataWarning


def write_legacy(folder, source, base=3, zipped=True):
    folder.mkdir(exist_ok=True)
    facts = {"count": len(source), "compress": zipped, "max_files_per_folder": base}
    (folder / "METADATA").write_text(json.dumps(facts))
    for index, sample in enumerate(source.expected()):
        digits = np.base_repr(index, base).zfill(len(np.base_repr(len(source), base)))
        path = folder.joinpath(*digits[:-1], f"{index}.pt")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(sample, path, _use_new_zipfile_serialization=zipped)
    return folder


@pytest.mark.parametrize(("length", "zipped"), [(2, True), (9, False), (14, True)])
def test_a_torch_xla_folder_opens_as_it_is(tmp_path, length, zipped):
    source = Rows(length)
    before = sorted(write_legacy(tmp_path, source, zipped=zipped).rglob("*"))
    for data_set in None, source:
        cached = xd.CachedDataset(data_set, tmp_path)
        source.take_calls()
        cached.warmup()
        assert_same(everything(cached), source.expected())
        assert_same(batch_of(cached, [0, 1]), default_collate(source.expected()[:2]))
        assert source.take_calls() == []
    assert sorted(tmp_path.rglob("*")) == before
    with pytest.raises(xd.XlaDataError, match="stale"):
        xd.CachedDataset(Rows(length, offset=1), tmp_path)
    with pytest.warns(XlaDataWarning, match="afresh"):
        assert xd.CachedDataset(Rows(length, offset=1), tmp_path, version=2)[0]["y"] == 1


def test_an_uncompressed_torch_xla_file_keeps_its_dtypes_and_views(tmp_path):
    grid = torch.arange(12).reshape(3, 4)
    dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.float64, torch.complex64]
    sample = {
        "views": (grid, grid.T, grid[1:, ::2], torch.empty(0, 2)),
        "dtypes": [grid.to(dtype) for dtype in dtypes * 20],  # over 256 entries in pickle's memo
        "plain": ["storage", None, 1.5],
    }
    (tmp_path / "METADATA").write_text('{"count": 1, "max_files_per_folder": 1000}')
    torch.save(sample, tmp_path / "0.pt", _use_new_zipfile_serialization=False)
    assert_same(xd.CachedDataset(None, tmp_path)[0], sample)
    (tmp_path / "0.pt").write_bytes((tmp_path / "0.pt").read_bytes()[:-1])
    with pytest.raises(xd.XlaDataError, match="ends within a tensor"):
        xd.CachedDataset(None, tmp_path)[0]


def test_folders_are_named_as_torch_xla_named_them(tmp_path):
    (tmp_path / "METADATA").write_text('{"count": 60000, "max_files_per_folder": 1000}')
    (tmp_path / "12").mkdir()
    torch.save("found", tmp_path / "12" / "12345.pt")
    assert xd.CachedDataset(None, tmp_path)[12345] == "found"


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_bad_torch_xla_files_run_no_code_and_come_from_the_source(tmp_path, zipped):
    source = Rows(14)
    folder = write_legacy(tmp_path / "old", source, zipped=zipped)
    torch.save(
        Touches(tmp_path / "ran"), folder / "0/0/1.pt", _use_new_zipfile_serialization=zipped
    )
    (folder / "0/0/2.pt").write_bytes((folder / "0/0/2.pt").read_bytes()[:90])
    (folder / "0/1/4.pt").unlink()
    alone = xd.CachedDataset(None, folder)
    for index, says in (1, "weights_only"), (2, r"2\.pt cannot be loaded"), (4, "not stored"):
        with pytest.raises(xd.XlaDataError, match=says):
            alone[index]
    with pytest.warns(XlaDataWarning) as caught:
        assert_same(everything(xd.CachedDataset(source, folder)), source.expected())
    assert any("cache convert" in str(warning.message) for warning in caught)

    result = manage.convert(folder)
    assert (result["stored"], result["damaged"], result["missing"]) == (11, [1, 2], 1)
    cached = xd.CachedDataset(source, folder)
    source.take_calls()
    cached.warmup()
    assert sorted(source.take_calls()) == [1, 2, 4]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("compress", [False, True])
def test_conversion_keeps_the_samples_and_the_originals(tmp_path, compress):
    source = Rows(14, width=100)
    old = write_legacy(tmp_path / "old", source)
    for _ in range(2):
        assert manage.convert(old, tmp_path / "new", compress=compress)["stored"] == 14
    assert len(segments(tmp_path / "new")) == 1
    assert [(row["format"], row["stored"]) for row in manage.describe(old)] == [("torch_xla", 14)]
    for data_set in None, source:
        assert_same(everything(xd.CachedDataset(data_set, tmp_path / "new")), source.expected())
    with pytest.raises(xd.XlaDataError, match="other samples"):
        manage.convert(write_legacy(tmp_path / "other", Rows(14, offset=1)), tmp_path / "new")
    with pytest.raises(xd.XlaDataError, match="no METADATA"):
        manage.convert(tmp_path / "new")


def test_verify_lists_what_is_damaged_and_missing(tmp_path):
    assert manage.verify(tmp_path) == []
    xd.CachedDataset(Rows(), tmp_path, version="v").__getitems__(range(30))
    flip(segments(tmp_path)[0], -8)
    (row,) = json.loads(json.dumps(manage.verify(tmp_path)))
    assert (row["version"], row["samples"], row["damaged"], row["missing"]) == ("v", 40, [29], 10)
