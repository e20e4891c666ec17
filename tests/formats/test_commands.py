"""The commands take every format."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from typer.testing import CliRunner

import xla_data as xd
from tests.formats.files import KINDS, ids, megatron, parquet, upload, write_numbered
from tests.support import shards
from xla_data._cli.main import app


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.mark.parametrize("kind", KINDS)
def test_inspect_names_the_reader_and_lists_each_bad_file(kind, tmp_path):
    report = run("inspect", write_numbered(kind, tmp_path), "--verify", "--json")
    assert (report["reader"], report["records"]) == (KINDS[kind][2].__name__, 96)
    assert KINDS[kind][3] in report["samples"][0]
    for file in (bad := sorted(tmp_path.glob("part-[23]*"))):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 8 + 3])
    damage = run("inspect", tmp_path, "--verify", "--json", code=1)["damage"]
    assert [problem["url"] for problem in damage] == list(map(str, bad))


@pytest.mark.parametrize("kind", KINDS)
def test_after_index_and_warm_an_epoch_downloads_nothing(kind, tmp_path, bucket):
    paths = upload(bucket, write_numbered(kind, tmp_path / "data"))
    assert run("index", paths, "--index-dir", tmp_path / "indexes", "--json")["records"] == 96
    run("cache", "warm", paths, "--cache", tmp_path / "cache", "--index-dir", tmp_path / "indexes")
    before = bucket.bytes_sent
    options = {"cache": xd.FileCache(tmp_path / "cache"), "index_dir": tmp_path / "indexes"}
    assert ids(kind, xd.DataLoader(KINDS[kind][2](paths, **options), 16)) == list(range(96))
    assert bucket.bytes_sent == before


def test_inspect_takes_image_folders_and_token_files(tmp_path, save):
    (tmp_path / "images/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "images/cat/a.png")
    assert "vision.ImageFolder" in run("inspect", tmp_path / "images")
    for name, data in zip(["a.bin", "a.idx"], megatron([[[7, 8]], [[9]]]), strict=True):
        path = save(name, data)
    assert "input_ids: int64[2] [7, 8]" in run("inspect", path.with_suffix(""))
    bare = save("bare.bin", np.arange(200, 212, dtype="u2").tobytes())
    assert run("inspect", bare, "--dtype", "uint16", "--length", 4, "--json")["records"] == 3
    assert run("inspect", bare, "--dtype", "uint16", "--json")["records"] == 12
    assert "JsonlDataset" in run("inspect", save("named-anyhow.gz", gzip.compress(b'{"a": 1}')))


def test_sorted_large_blocks_get_a_call_that_shuffles_them(tmp_path, save, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.repeat(np.arange(8), 500)

    def inspected(name, labels):
        table = pa.table({"id": range(len(labels)), "label": labels})
        return run("inspect", save(name, parquet(table, row_group_size=500)), "--json")["sorted"]

    assert inspected("mixed.parquet", np.random.default_rng(0).permutation(labels)) is None
    advice = inspected("sorted.parquet", labels)
    assert advice["field"] == "label"
    first = xd.TFRecordDataset(eval(advice["rewrite"])[0], {"label": xd.Int64()})
    assert set(first.read(range(500))["label"].tolist()) == set(range(8))
    for label in range(4):
        path = save(f"records/{label}.gz", gzip.compress(shards.record(label) * 500))
    assert "sorted by 'id'" in run("inspect", path.parent)


def test_verify_agrees_with_a_dataset_about_a_shard_cut_between_records(tmp_path):
    paths = xd.write([{"id": 1}] * 40, tmp_path / "train@4", num_workers=0)
    with open(paths[2], "r+b") as file:
        file.truncate(len(file.read()) // 2)
    (problem,) = run("inspect", tmp_path, "--verify", "--json", code=1)["damage"]
    assert problem["url"] == paths[2]
    with pytest.raises(xd.XlaDataError, match=paths[2]):
        xd.TFRecordDataset(tmp_path)


def test_inspect_names_a_missing_shard_of_json_lines(tmp_path):
    (tmp_path / "a-00000-of-00002.jsonl").write_text('{"id": 0}\n')
    with pytest.raises(xd.XlaDataError, match=r"missing: .*a-00001-of-00002\.jsonl"):
        run("inspect", tmp_path, "--verify")
