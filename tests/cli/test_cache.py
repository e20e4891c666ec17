import json
import os
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import xla_data as xd
from tests.support import gcs
from tests.support.fresh import run_python
from xla_data._cli.cache import app

SHARDS = [f"gs://bucket/train-{number}" for number in range(4)]


def run(*arguments, exit_code=0, as_json=True):
    words = [*map(str, arguments), *["--json"] * as_json]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if as_json else result.stdout


def urls(folder):
    return [row["url"] for row in run("list", folder)["files"]]


@pytest.fixture
def server():
    with gcs.server() as instance:
        for number, url in enumerate(SHARDS):
            with xd.TFRecordWriter(url) as writer:
                for row in range(10):
                    writer.write({"x": 10 * number + row, "padding": bytes(1000)})
        yield instance


@pytest.fixture
def warmed(server, tmp_path):
    report = run("warm", "gs://bucket/train-*", "--cache", tmp_path / "cache")
    assert (report["cached"], report["records"]) == (4, 40)
    return tmp_path / "cache"


def test_after_warming_an_epoch_downloads_nothing(server, warmed):
    before = server.bytes_sent
    dataset = xd.TFRecordDataset(SHARDS, {"x": xd.Int64()}, cache=xd.FileCache(warmed))
    assert [int(dataset[i]["x"]) for i in range(40)] == list(range(40))
    assert server.bytes_sent == before
    assert urls(warmed) == SHARDS
    assert "4 files" in run("list", warmed, as_json=False)


def test_warming_stops_at_the_limit_and_says_so(server, tmp_path):
    output = run("warm", *SHARDS, "--cache", tmp_path, "--limit", "25kB", as_json=False)
    assert "2 did not fit" in output
    assert urls(tmp_path) == SHARDS[:2]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 25_000


def test_verify_names_and_removes_a_damaged_copy(warmed):
    assert run("verify", warmed)["checked"] == 4
    victim = next(warmed.glob("*.data"))
    victim.write_bytes(victim.read_bytes()[::-1])
    (damaged,) = run("verify", warmed, exit_code=1)["damaged"]
    assert sorted([damaged, *urls(warmed)]) == SHARDS


def test_prune_goes_by_age_or_size_and_spares_what_is_in_use_or_not_ours(warmed):
    (warmed / "mine.txt").write_text("mine")
    os.utime(next(warmed.glob("*.note")), (1, 1))
    assert run("prune", warmed, "--unused-days", 1)["removed"] == 1
    assert run("prune", warmed, "--keep", "25kB")["removed"] == 1
    with xd.FileCache(warmed)._fetch("pinned", lambda: [b"data"]):
        assert "removed 2 files" in run("prune", warmed, as_json=False)
        assert [row["state"] for row in run("list", warmed)["files"]] == ["in use"]
    assert (warmed / "mine.txt").read_text() == "mine"


def test_a_cached_dataset_is_listed_and_verified_but_never_pruned(tmp_path):
    xd.CachedDataset([torch.full((500,), i) for i in range(20)], tmp_path).warmup()
    assert "20 of 20 samples" in run("list", tmp_path, as_json=False)
    assert run("verify", tmp_path)["datasets"][0]["damaged"] == []
    with pytest.raises(xd.XlaDataError, match="may exist nowhere else"):
        run("prune", tmp_path)

    largest = max(filter(Path.is_file, tmp_path.rglob("*")), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[data.index(torch.full((50,), 7).numpy().tobytes()) + 9] ^= 1
    largest.write_bytes(data)
    assert run("verify", tmp_path, exit_code=1)["datasets"][0]["damaged"] == [7]


def test_a_torch_xla_folder_is_converted(tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    (old / "METADATA").write_text('{"count": 3, "compress": true, "max_files_per_folder": 1000}')
    for index in range(3):
        torch.save(torch.tensor([index]), old / f"{index}.pt")
    assert run("convert", old, tmp_path / "new")["stored"] == 3
    converted = xd.CachedDataset(None, tmp_path / "new")
    assert [converted[index].item() for index in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("command", ["list", "verify", "prune"])
def test_a_folder_that_is_no_cache_is_refused_and_left_alone(tmp_path, command):
    (tmp_path / "mine.txt").touch()
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(xd.XlaDataError, match="holds no FileCache and no CachedDataset"):
            run(command, folder)
    assert os.listdir(tmp_path) == ["mine.txt"]


def test_the_command_lists_an_unused_default_cache(tmp_path):
    arguments = ["-m", "xla_data", "cache", "list", "--json"]
    output = run_python(*arguments, env={"XLA_DATA_CACHE": str(tmp_path)}).stdout
    assert json.loads(output) == {"cache": str(tmp_path / "files"), "files": [], "bytes": 0}
