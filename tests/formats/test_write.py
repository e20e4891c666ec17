"""`write`, read back by TensorFlow and by our own reader."""

import os
import signal

import numpy as np
import pyarrow as pa
import pytest
import torch

import xla_data as xd
from tests.formats.files import parquet, upload, write_numbered
from tests.support.fresh import run_python
from tests.support.shards import FEATURES, loaded_ids


def written_ids(paths, **options):
    return loaded_ids(xd.DataLoader(xd.TFRecordDataset(paths, FEATURES, **options), 64))


def numbered(count, start=0):
    return [{"id": n} for n in range(start, start + count)]


def test_tensorflow_reads_every_kind_of_value(tmp_path, save):
    import tensorflow as tf

    table = pa.table(
        {"n": [-1, 2**62], "f": [0.5, 2], "ids": [[1, 300], []], "s": ["é", ""], "b": [True, False]}
    )
    expected = [
        {"n": [-1], "f": [0.5], "ids": [1, 300], "s": ["é".encode()], "b": [1]},
        {"n": [2**62], "f": [2.0], "ids": [], "s": [b""], "b": [0]},
    ]
    columns = xd.ParquetDataset(save("t.parquet", parquet(table)))
    arrays = [
        {**row, "ids": np.array(row["ids"], "u2"), "f": torch.tensor(row["f"]).bfloat16()}
        for row in table.to_pylist()
    ]
    words = [{**row, "s": [row["s"]]} for row in table.to_pylist()]
    again = xd.TFRecordDataset(xd.write(columns, tmp_path / "first@1"))
    for number, source in enumerate([columns, table.to_pylist(), arrays, words, again]):
        paths = xd.write(source, tmp_path / f"{number}@1", num_workers=0)
        found = []
        for payload in tf.data.TFRecordDataset(paths).as_numpy_iterator():
            features = tf.train.Example.FromString(payload).features.feature.items()
            found.append(
                {
                    name: list(getattr(f, f.WhichOneof("kind") or "int64_list").value)
                    for name, f in features
                }
            )
        assert found == expected


@pytest.mark.parametrize(("shards", "ending"), [(1, ""), (7, ""), (3, ".gz"), (103, "")])
def test_shards_are_balanced_and_in_order(shards, ending, tmp_path):
    paths = xd.write(numbered(100), tmp_path / f"train@{shards}{ending}", num_workers=2)
    assert paths == [f"{tmp_path}/train-{n:05}-of-{shards:05}{ending}" for n in range(shards)]
    counts = [sum(1 for _ in xd.read_records(path)) for path in paths]
    assert max(counts) - min(counts) <= 1
    assert written_ids(tmp_path) == list(range(100))
    assert not list(tmp_path.glob("_*"))


def test_a_shuffle_is_the_same_from_any_source_to_any_place(tmp_path, bucket, monkeypatch):
    for name in "_LEAST_RUN_BYTES", "_RANGE_BYTES":  # So that the external shuffle has many runs.
        monkeypatch.setattr(f"xla_data._formats.writing.shards.{name}", 100)
    expected = written_ids(xd.write(numbered(96), tmp_path / "list@5", shuffle=True))
    assert sorted(expected) == list(range(96)) != expected
    remote = xd.JsonlDataset(upload(bucket, write_numbered("json.gz", tmp_path / "data")))
    for place in f"{tmp_path}/out@5", "gs://bucket/out/train@2":
        assert written_ids(xd.write(remote, place, shuffle=True)) == expected
    assert not [name for name in bucket.names() if "_temporary" in name]
    assert (
        written_ids(xd.write(numbered(96), tmp_path / "other@5", shuffle=True, seed=1)) != expected
    )


def test_another_host_needs_no_scan(bucket, tmp_path, monkeypatch):
    xd.write([{"id": n, "pad": bytes(5000)} for n in range(200)], "gs://bucket/train@4")
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path))
    before = bucket.bytes_sent
    assert len(xd.TFRecordDataset("gs://bucket/train-*", FEATURES)) == 200
    assert bucket.bytes_sent - before < 20_000


def test_a_set_can_be_rewritten_from_itself_on_disk_but_not_in_a_bucket(tmp_path, bucket):
    paths = xd.write(numbered(50), tmp_path / "train@3")
    xd.write(xd.TFRecordDataset(paths, FEATURES), tmp_path / "train@3", shuffle=True)
    assert sorted(found := written_ids(paths)) == list(range(50)) != found
    paths = xd.write(numbered(50), "gs://bucket/train@3")
    with pytest.raises(xd.XlaDataError, match="read by the dataset that would replace it"):
        xd.write(xd.TFRecordDataset(paths, FEATURES).select(range(9)), "gs://bucket/train@3")
    assert written_ids(paths) == list(range(50))


def test_a_failed_write_keeps_the_old_shards_or_leaves_an_incomplete_set(tmp_path, bucket):
    bad = [*numbered(70, 100), {"id": object()}, *numbered(9)]
    for place in f"{tmp_path}/train@4", "gs://bucket/train@4":
        xd.write(numbered(40), place)
        with pytest.raises(xd.XlaDataError, match=r"sample 70.*'id'"):
            xd.write(bad, place, num_workers=0)
    assert written_ids(tmp_path) == list(range(40))
    with pytest.raises(FileNotFoundError, match="train-00003-of-00004"):
        written_ids("gs://bucket/train-*")


KILLED = """
import os, signal, sys, xla_data as xd
def sample(n):
    if n == 70:
        os.kill(os.getpid(), signal.SIGKILL)
    return {"id": n}
xd.write(xd.as_dataset(range(80)).map(sample), sys.argv[1], num_workers=0)
"""


def test_a_killed_write_leaves_nothing_that_reads(tmp_path):
    assert run_python("-c", KILLED, tmp_path / "train@4", check=False).returncode == -signal.SIGKILL
    for pattern in "", "*", "**", "train@4":
        with pytest.raises(FileNotFoundError):
            written_ids(os.path.join(tmp_path, pattern))
    xd.write(numbered(8), tmp_path / "train@4")
    assert written_ids(tmp_path / "**") == list(range(8))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "empty"),
        ([(1, 2)], "tuple.*map"),
        (iter([]), "random access"),
        ([{"x": 1e300}], "float32"),
    ],
)
def test_what_cannot_be_written_is_refused(source, message, tmp_path):
    with pytest.raises(xd.XlaDataError, match=message):
        xd.write(source, tmp_path / "train@2")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "train-*", "train.parquet", "train@2.jsonl.gz"])
def test_a_name_that_is_not_for_tfrecords_is_refused(name, tmp_path):
    with pytest.raises(xd.XlaDataError, match="Name the shards"):
        xd.write(numbered(8), tmp_path / name)
