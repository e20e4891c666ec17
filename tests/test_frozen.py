"""What release 0.1 stored must open, be found again and resume alike in every later one."""

import json
import shutil
import struct
import zipfile
import zlib

import pytest
from typer.testing import CliRunner

import xla_data as xd
from tests.datasets.cached.sources import assert_same, everything
from tests.frozen import orders, recipes
from tests.frozen.recipes import V1
from xla_data._cache import manage
from xla_data._cli.main import app

STATES = json.loads((V1 / "states.json").read_text())
NEWER = r"(format|version) 2\b.*Upgrade"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / "host"))
    with recipes.bucket_of(V1 / "bucket") as server:
        yield server


def copy_of(name, tmp_path):
    return shutil.copytree(V1 / name, tmp_path / name)


def records_were_read(bucket):
    return any(size for name, size in bucket.sent.items() if name.startswith(("data", "gzipped")))


def uploads(bucket):
    return [name for name, stored in bucket.objects.items() if stored.generation != 1]


def assert_holds_the_records(dataset):
    found = [(int(row["id"]), row["input_ids"].tolist()) for row in everything(dataset)]
    assert found == [(number, recipes.tokens(number)) for number in range(recipes.RECORDS)]


@pytest.mark.parametrize("folder", ["data", "gzipped"])
def test_indexes_spare_the_scan(bucket, folder):
    dataset = recipes.records(folder=folder)
    assert len(dataset) == recipes.RECORDS
    assert not records_were_read(bucket)
    assert_holds_the_records(dataset)
    assert uploads(bucket) == []


def test_length_indexes_spare_the_measuring(bucket):
    rows = recipes.packed()
    assert not records_were_read(bucket)
    found = [row["input_ids"][row["segment_ids"] > 0].tolist() for row in everything(rows)]
    expected = [token for number in range(recipes.RECORDS) for token in recipes.tokens(number)]
    assert sorted(token for row in found for token in row) == expected
    assert uploads(bucket) == []


@pytest.mark.parametrize("folder", ["data", "gzipped"])
def test_a_file_cache_spares_the_download(bucket, tmp_path, folder):
    cache = xd.FileCache(copy_of("file-cache", tmp_path))
    assert_holds_the_records(recipes.records(folder=folder, cache=cache))
    assert not records_were_read(bucket)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("name", "version"), [("types", None), ("types-compressed", [1])])
def test_caches_give_back_every_type_of_sample(bucket, tmp_path, name, version, remote):
    path = f"gs://bucket/caches/{name}" if remote else copy_of(f"caches/{name}", tmp_path)
    expected = recipes.typed_samples()
    assert_same(everything(xd.CachedDataset(None, path)), expected)
    assert_same(everything(xd.CachedDataset(expected, path, version=version)), expected)
    assert len(manage.describe(path)) == 1


@pytest.mark.filterwarnings("error::xla_data.XlaDataWarning")
@pytest.mark.parametrize("name", [*recipes.SOURCES, "in a bucket"])
def test_a_cache_is_found_fresh_from_its_source(bucket, tmp_path, name):
    if name == "in a bucket":
        name, path = "mapped", "gs://bucket/caches/mapped"
    elif name == recipes.PYTHON and not (V1 / "caches" / name).exists():
        pytest.skip(f"no cache was frozen under {name}")
    else:
        path = copy_of(f"caches/{name}", tmp_path)
    source = recipes.SOURCES[name]()
    samples = everything(xd.CachedDataset(source, path, spot_check=False))
    assert not records_were_read(bucket)
    if name == "without-features":  # Its keys come in the order of a protobuf map.
        assert_holds_the_records(xd.CachedDataset(source, path))
    else:
        assert_same(samples, everything(source))
        assert_same(everything(xd.CachedDataset(source, path)), samples)


def test_a_half_filled_cache_in_a_bucket_is_finished_by_the_other_host(bucket):
    cached = xd.CachedDataset(recipes.plain_samples(), "gs://bucket/caches/half")
    list(xd.DataLoader(cached, global_batch_size=2, rank=1, world_size=2, executor="thread"))
    alone = xd.CachedDataset(None, "gs://bucket/caches/half")
    assert_same(everything(alone), recipes.plain_samples())


@pytest.mark.filterwarnings("ignore:gs.*damaged/part-0")
@pytest.mark.parametrize("name", recipes.LOADERS)
def test_a_state_resumes_with_the_batches_that_followed_it(bucket, tmp_path, name):
    loader = recipes.LOADERS[name](xd.FileCache(tmp_path / "files"))
    loader.load_state_dict(STATES[name]["state"])
    assert [recipes.literal(batch) for batch in loader] == STATES[name]["rest"]
    assert recipes.next_epoch(loader) == STATES[name]["next_epoch"]
    loader.close()


@pytest.mark.parametrize("name", [*orders.LOADERS, *orders.BLOCK_LOADERS])
def test_a_state_of_each_order_finishes_its_epoch(bucket, name):
    file = V1 / "orders.json" if name in orders.LOADERS else V1.with_name("block-orders.json")
    frozen = json.loads(file.read_text())[name]
    loader = (orders.LOADERS | orders.BLOCK_LOADERS)[name](None)
    loader.load_state_dict(frozen["state"])
    assert [recipes.literal(batch) for batch in loader] == frozen["rest"]
    loader.close()


def test_a_checkpoint_loads():
    loaded = xd.load(V1 / "checkpoint.pt")
    assert_same(loaded, recipes.checkpoint())
    assert loaded["model"]["tied"].data_ptr() == loaded["model"]["weights"][1].data_ptr()


def test_a_checkpoint_of_jax_arrays_loads():
    pytest.importorskip("ml_dtypes")
    loaded = xd.load(V1.parent / "v1.jax.pt")
    assert [(str(a.dtype), a.tolist()) for a in loaded] == [("bfloat16", [0, 1]), ("int32", [[7]])]


def compare_with(report):
    arguments = ["gs://bucket/data", "--device", "cpu", "--steps", "2", "--tolerance", "1"]
    command = ["bench", *arguments, "--step-ms", "1", "--json", "--compare", str(report)]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


def test_a_saved_report_is_a_baseline_and_keeps_its_keys(bucket):
    saved, report = json.loads((V1 / "report.json").read_text()), compare_with(V1 / "report.json")
    assert report["comparison"]["samples_per_second"] == saved["samples_per_second"]
    assert saved.keys() <= report.keys()


def test_a_newer_index_is_refused(bucket):
    for name in [name for name in bucket.names() if name.endswith(".xdindex")]:
        data = bucket.get(name)
        header = data[:8] + struct.pack("<I", 2) + data[12:48]
        bucket.put(name, header + struct.pack("<I", zlib.crc32(header)) + data[52:])
    with pytest.raises(xd.XlaDataError, match=NEWER):
        recipes.records()


def test_a_newer_length_index_is_refused(bucket):
    for name in [name for name in bucket.names() if name.endswith(".lengths")]:
        bucket.put(name, b"XDLENGTH" + struct.pack("<I", 2) + bucket.get(name)[12:])
    with pytest.raises(xd.XlaDataError, match=NEWER):
        recipes.packed()


@pytest.mark.parametrize("copies", [True, False])
def test_a_newer_file_cache_is_refused(bucket, tmp_path, copies):
    folder = copy_of("file-cache", tmp_path) if copies else tmp_path
    (folder / "xla-data-cache.json").write_text('{"format": 2}')
    with pytest.raises(xd.XlaDataError, match=NEWER):
        list(xd.DataLoader(recipes.records(folder="gzipped", cache=xd.FileCache(folder)), 10))


@pytest.mark.parametrize("source", [None, recipes.typed_samples()], ids=["alone", "with source"])
def test_a_newer_cache_is_refused_and_left_alone(tmp_path, source):
    folder = copy_of("caches/types", tmp_path)
    (manifest,) = folder.glob("*/cache.json")
    manifest.write_text('{"format": 2}')
    with pytest.raises(xd.XlaDataError, match=NEWER):
        xd.CachedDataset(source, folder)
    assert manifest.read_text() == '{"format": 2}'


def test_a_newer_state_is_refused(bucket):
    with pytest.raises(xd.XlaDataError, match=NEWER):
        recipes.LOADERS["plan"](None).load_state_dict({**STATES["plan"]["state"], "version": 99})


def test_a_newer_checkpoint_is_refused(tmp_path):
    with zipfile.ZipFile(V1 / "checkpoint.pt") as old, zipfile.ZipFile(tmp_path / "a", "w") as new:
        for name in old.namelist():
            new.writestr(name, "2" if name.endswith("xla_data_format") else old.read(name))
    with pytest.raises(xd.XlaDataError, match=NEWER):
        xd.load(tmp_path / "a")


def test_a_newer_report_is_refused(bucket, tmp_path):
    (tmp_path / "report.json").write_text('{"format": 2}')
    with pytest.raises(xd.XlaDataError, match=NEWER):
        compare_with(tmp_path / "report.json")
