import gc
import gzip
import json
import os
import re
import zlib
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import xla_data as xd
from tests.support.framed import framed
from tests.support.fresh import run_python
from xla_data._storage.store import Storage

# value -> (field of tf.train.Feature, its items)
VALUES = {
    "int": (-3, "int64_list", [-3]),
    "extremes": ([-(2**63), 2**63 - 1], "int64_list", [-(2**63), 2**63 - 1]),
    "bool": ([True, np.False_], "int64_list", [1, 0]),
    "float": (0.5, "float_list", [0.5]),
    "mixed": ([1, 2.5, float("inf")], "float_list", [1, 2.5, float("inf")]),
    "bytes": (b"a\0", "bytes_list", [b"a\0"]),
    "str": ("größe", "bytes_list", ["größe".encode()]),
    "texts": (["a", bytearray(b"b"), memoryview(b"")], "bytes_list", [b"a", b"b", b""]),
    "nested": ([[1, 2], [3]], "int64_list", [1, 2, 3]),
    "transposed": (np.arange(4, dtype=np.uint8).reshape(2, 2).T, "int64_list", [0, 2, 1, 3]),
    "np_scalar": (np.float16(1.5), "float_list", [1.5]),
    "np_strings": (np.array(["a", "bc"]), "bytes_list", [b"a", b"bc"]),
    "np_objects": (np.array([b"a\0"], object), "bytes_list", [b"a\0"]),
    "np_empty": (np.zeros(0, np.float32), "float_list", []),
    "tensor": (torch.tensor([[1], [2]], dtype=torch.int16), "int64_list", [1, 2]),
    "bfloat16": (torch.ones(1, dtype=torch.bfloat16, requires_grad=True), "float_list", [1]),
    "tensors": ([torch.tensor(True), torch.tensor([4])], "int64_list", [1, 4]),
    "pair": ((2, "float"), "float_list", [2]),
    "empty_pair": (([], "byte"), "bytes_list", []),
    "empty": ([], None, None),
    "none": (None, None, None),
}


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def tf_records(tf, path, compression=""):
    return [record.numpy() for record in tf.data.TFRecordDataset(str(path), compression)]


@pytest.mark.parametrize("compression", [None, "", "GZIP", "zlib"])
def test_tensorflow_reads_what_is_written(tf, tmp_path, compression):
    payloads = [b"", os.urandom(3 << 20), b"last"]
    with xd.TFRecordWriter(tmp_path / "f", compression) as writer:
        writer.write({name: value for name, (value, _, _) in VALUES.items()})
        for payload in payloads:
            writer.write(payload)
    first, *rest = tf_records(tf, tmp_path / "f", (compression or "").upper())
    assert rest == payloads
    found = {}
    for name, feature in tf.train.Example.FromString(first).features.feature.items():
        kind = feature.WhichOneof("kind")
        found[name] = (kind, kind and list(getattr(feature, kind).value))
    assert found == {name: (kind, items) for name, (_, kind, items) in VALUES.items()}
    assert list(xd.read_records(tmp_path / "f")) == [first, *payloads]


def test_feature_lists_make_a_sequence_example(tf, tmp_path):
    lists = {"frames": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "words": ["a", ["b", "c"]], "no": []}
    with xd.TFRecordWriter(tmp_path / "f") as writer:
        writer.write({"id": 7, "feature_lists": lists})
    context, steps = tf.io.parse_single_sequence_example(
        tf_records(tf, tmp_path / "f")[0],
        {"id": tf.io.FixedLenFeature([], tf.int64)},
        {
            "frames": tf.io.FixedLenSequenceFeature([2], tf.float32),
            "words": tf.io.RaggedFeature(tf.string),
            "no": tf.io.FixedLenSequenceFeature([], tf.int64),
        },
    )
    assert int(context["id"]) == 7
    assert steps["frames"].numpy().tolist() == [[1, 2], [3, 4]]
    assert steps["words"].to_list() == [[b"a"], [b"b", b"c"]]
    assert steps["no"].shape == (0,)


def test_samples_can_be_written_back(tf, corpus, tmp_path):
    source = corpus / "public/torchdata/sequence_example.tfrecord"
    with xd.TFRecordWriter(tmp_path / "f") as writer:
        for sample in xd.TFRecordStream(source):
            writer.write(sample)
    parse = tf.train.SequenceExample.FromString
    assert list(map(parse, tf_records(tf, tmp_path / "f"))) == list(
        map(parse, tf_records(tf, source))
    )


@pytest.mark.parametrize("library", ["tensorflow", "tfrecord"])
def test_a_library_with_the_same_protobuf_names_can_be_imported_afterwards(tmp_path, library):
    code = f"""
import sys, xla_data as xd
with xd.TFRecordWriter({json.dumps(str(tmp_path / "f"))}) as writer:
    writer.write({{"x": 1}})
    assert not {{"tensorflow", "tfrecord"}} & set(sys.modules)
    import {library}
    writer.write({{"x": 2}})
"""
    run_python("-c", code)
    assert [sample["x"].item() for sample in xd.TFRecordStream(tmp_path / "f")] == [1, 2]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"v": 2**63}, "'v'.*outside int64"),
        ({"v": np.array([2**63], np.uint64)}, "'v'.*outside int64"),
        ({"v": 1e39}, "'v'.*float32"),
        ({"v": [1, "a"]}, "'v' mixes"),
        ({"v": {"w": 1}}, "flat names"),
        ({"v": torch.tensor(1j)}, "'v'.*complex"),
        ({"v": {1, 2}}, "'v'.*set"),
        ({"v": (1.5, "int")}, "'v'.*int64_list"),
        ({"feature_lists": {"v": "text"}}, "'v'.*each step"),
        ({1: 1}, "names must be strings"),
        ("text", "dict or bytes"),
    ],
)
def test_a_refused_record_leaves_the_writer_usable(tmp_path, record, cause):
    with xd.TFRecordWriter(tmp_path / "f") as writer:
        with pytest.raises(xd.XlaDataError, match=cause):
            writer.write(record)
        writer.write(b"kept")
    assert list(xd.read_records(tmp_path / "f")) == [b"kept"]


def test_the_file_appears_only_on_closing(tmp_path):
    writer = xd.TFRecordWriter(tmp_path / "new" / "f")
    writer.write(bytes(2 << 20))
    assert not (tmp_path / "new" / "f").exists()
    writer.close()
    writer.close()
    assert os.listdir(tmp_path / "new") == ["f"]
    with pytest.raises(xd.XlaDataError, match="closed"):
        writer.write(b"late")


def test_an_exception_keeps_the_earlier_file(tmp_path):
    (tmp_path / "f").write_bytes(b"earlier")

    def fail():
        with xd.TFRecordWriter(tmp_path / "f") as writer:
            writer.write(bytes(2 << 20))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f": b"earlier"}


def test_a_failed_write_that_the_caller_ignores_publishes_nothing(tmp_path, monkeypatch):
    class FullDisk:
        def write(self, data):
            raise OSError("no space left")

    real = Storage.writer

    @contextmanager
    def failing(self, url):
        with real(self, url):
            yield FullDisk()

    monkeypatch.setattr(Storage, "writer", failing)
    writer = xd.TFRecordWriter(tmp_path / "f")
    with pytest.raises(OSError, match="no space"):
        writer.write(bytes(2 << 20))
    with pytest.raises(xd.XlaDataError, match="was not written"):
        writer.close()
    assert os.listdir(tmp_path) == []


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    def abandon():
        xd.TFRecordWriter(tmp_path / "f").write(b"lost")
        gc.collect()

    with pytest.warns(UserWarning, match="never closed"):
        abandon()
    assert os.listdir(tmp_path) == []
    xd.TFRecordWriter(tmp_path / "f").close()  # Or this process would exit with status 1.


def test_an_unknown_compression_is_refused(tmp_path):
    with pytest.raises(xd.XlaDataError, match="'zstd'"):
        xd.TFRecordWriter(tmp_path / "f", "zstd")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "inflate"),
    [
        ("f.tfrecord.gz", gzip.decompress),
        ("F.GZ", gzip.decompress),
        ("f.gz-00000-of-00001", gzip.decompress),
        ("f.zlib", zlib.decompress),
        ("d.gz/f", bytes),
    ],
)
def test_the_name_chooses_the_compression(tmp_path, name, inflate):
    with xd.TFRecordWriter(tmp_path / name) as writer:
        writer.write(b"record")
    assert inflate((tmp_path / name).read_bytes()) == framed([b"record"])


def test_a_name_that_promises_another_compression_is_refused(tmp_path):
    with pytest.raises(xd.XlaDataError, match=r"\.zst"):
        xd.TFRecordWriter(tmp_path / "f.zst")


def test_a_process_that_never_closes_a_writer_fails(tmp_path):
    code = """
import multiprocessing, os, sys, xla_data as xd
os.chdir(sys.argv[1])
log = open("log", "w")
kept = xd.TFRecordWriter("kept")
kept.write(b"lost")

def work(close):
    writer = xd.TFRecordWriter("child")
    if close:
        writer.close()

for close in (False, True):
    child = multiprocessing.get_context("fork").Process(target=work, args=(close,))
    child.start()
    child.join()
    os.write(1, b"%d" % child.exitcode)
log.write("buffered")
sys.exit(0)
"""
    result = run_python("-c", code, tmp_path, check=False)
    assert (result.returncode, result.stdout) == (1, "10")
    assert f"{tmp_path}/kept was not written: its writer was never closed" in result.stderr
    assert "Traceback" not in result.stderr
    assert sorted(os.listdir(tmp_path)) == ["child", "log"]
    assert (tmp_path / "log").read_text() == "buffered"


def test_a_writer_left_open_in_a_pool_fails_the_main_process(tmp_path):
    code = """
import multiprocessing, os, sys, xla_data as xd
os.chdir(sys.argv[1])

def work(name):
    xd.TFRecordWriter(name).write(b"lost")

with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(work, ["lost", "again"])
    pool.apply(exec, ["import xla_data; xla_data.TFRecordWriter('again').close()"])
"""
    result = run_python("-c", code, tmp_path, check=False, env={"TMPDIR": str(tmp_path)})
    assert result.returncode == 1
    # The worker names the file too, if it exits before the pool terminates it.
    assert {*re.findall(r"xla_data: \S+/(\w+) was not written", result.stderr)} == {"lost"}
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["again"]
