import gzip
import hashlib
import json
import os
import pickle
import random
import zlib

import pytest
import torch

import xla_data as xd
from tests.support.framed import framed, numbered
from tests.support.fresh import run_python
from tests.support.shards import FEATURES, ids, loaded_ids, record, shards, write
from xla_data._native import _core
from xla_data._ops.rng import RngKey
from xla_data._storage.store import Storage


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, [[1], [2], [3]]) for name in ("good", "gzip", "gzip_mtime", "zlib")],
        ("gzip_multi_member", [[1], [2], [3]] * 2),
        ("empty", []),
        ("one", [[1]]),
        ("ten", [[number] for number in range(10)]),
        ("zero_length_record", [[1], [], [3]]),
        ("empty_list", [[]]),
        ("unpacked_ints", [[1, 2, 3]]),
        ("two_packed_runs", [[1, 2, 3]]),
        ("duplicate_keys", [[2]]),
        ("negative_int64", [[-1, -(2**63), 2**63 - 1]]),
        ("unknown_field", [[1]]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_sound_corpus_files(corpus, name, expected):
    dataset = xd.TFRecordDataset(corpus / "edge" / f"{name}.tfrecord")
    assert [sample["x"].tolist() if sample else [] for sample in dataset] == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("flipped_payload", "record 1 at byte 30"),
        ("flipped_length_crc", "record 1 at byte 30"),
        *[(f"truncated_{part}", "record 2 at byte 60.*cut short") for part in ("header", "crc")],
        ("truncated_payload", "record 2 at byte 60.*cut short"),
        ("gzip_truncated", "record 2.*cut short"),
        ("lfs_pointer", "Git LFS pointer"),
        ("missing_feature", "record 1 at byte 30.*'x'"),
        ("no_kind", "record 0 at byte 0.*'x'"),
    ],
)
def test_bad_corpus_files_are_named_with_record_and_offset(corpus, name, message):
    with pytest.raises(xd.XlaDataError, match=f"{name}.tfrecord.*{message}"):
        list(xd.TFRecordDataset(corpus / "edge" / f"{name}.tfrecord", {"x": xd.Int64()}))


def test_public_files_hold_what_tensorflow_reads(corpus):
    manifest = json.loads((corpus / "manifest.json").read_text())
    entries = {entry["path"]: entry for entry in manifest if entry.get("container") == "tfrecord"}
    assert len(entries) > 10
    for path, entry in entries.items():
        dataset = xd.TFRecordDataset(corpus / path)
        assert len(dataset) == entry["records"], path
        digest = hashlib.sha256()
        for payload in dataset._read_rows(torch.arange(len(dataset)).numpy(), _core.payloads):
            digest.update(len(payload).to_bytes(8, "little") + payload)
        assert digest.hexdigest() == entry["records_sha256"], path


@pytest.fixture
def mixed(tmp_path):
    """45 records in plain, empty, GZIP and ZLIB files."""
    files = shards([10, 0, 15, 12, 8, 0], padding=5)
    names = list(files)
    files[names[2]] = gzip.compress(files[names[2]])
    files[names[3]] = zlib.compress(files[names[3]])
    return write(tmp_path / "data", files)


def test_any_indices_across_plain_empty_and_compressed_files(mixed):
    dataset = xd.TFRecordDataset(mixed, FEATURES)
    wanted = random.Random(0).choices(range(45), k=200)
    assert ids(dataset, wanted) == wanted
    assert int(dataset[-1]["id"]) == 44
    assert ids(dataset, []) == []
    with pytest.raises(IndexError):
        dataset[45]
    assert dataset._origin(11) == f"{mixed}/train-00002.tfrecord, record 1"


def test_a_warm_batch_is_one_call_of_the_parser(mixed):
    dataset = xd.TFRecordDataset(mixed, FEATURES)
    indices = torch.arange(45).numpy()
    dataset._batch(indices, RngKey())
    calls = []
    dataset._read_rows(indices, lambda chosen: calls.append(1) or dataset._parser.batch(chosen))
    assert calls == [1]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_works_in_torch_workers_after_use_in_the_parent(mixed, context):
    dataset = xd.TFRecordDataset(mixed, FEATURES)
    assert ids(dataset, [0, 12]) == [0, 12]
    loader = torch.utils.data.DataLoader(dataset, 4, num_workers=1, multiprocessing_context=context)
    assert loaded_ids(loader) == list(range(45))


def test_a_pickle_holds_no_offsets(tmp_path):
    dataset = xd.TFRecordDataset(write(tmp_path, shards([5000])), FEATURES)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 5000
    assert ids(pickle.loads(pickled), [4999, 0]) == [4999, 0]


def test_10000_shards_under_a_limit_of_1024_open_files(tmp_path):
    files = shards([1] * 10_000)
    for name in list(files)[::50]:
        files[name] = gzip.compress(files[name])
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
import xla_data as xd
dataset = xd.TFRecordDataset({str(write(tmp_path / "data", files))!r}, {{"id": xd.Int64()}})
loader = xd.DataLoader(dataset, batch_size=2000, shuffle=True, num_workers=2, executor="thread")
assert sorted(n for batch in loader for n in batch["id"].tolist()) == list(range(10_000))
"""
    run_python("-c", script, env={"XLA_DATA_CACHE": str(tmp_path / "cache")})


@pytest.mark.parametrize("on_damage", ["raise", "skip"])
@pytest.mark.parametrize("opened", [False, True])
def test_a_file_truncated_while_in_use_is_an_error(tmp_path, opened, on_damage):
    size = len(record(0, 5000))
    path = write(tmp_path, shards([20], padding=5000)) / "train-00000.tfrecord"
    dataset = xd.TFRecordDataset(path, FEATURES, on_damage=on_damage)
    if opened:
        ids(dataset)
    os.truncate(path, 2 * size + 7)
    with pytest.raises(xd.XlaDataError, match=f"{path}, record 9 at byte {9 * size}.*cut short"):
        dataset[9]


def test_a_deleted_file_is_named(tmp_path):
    dataset = xd.TFRecordDataset(write(tmp_path, shards([3, 3])), FEATURES)
    (tmp_path / "train-00001.tfrecord").unlink()
    with pytest.raises(xd.XlaDataError, match=r"train-00001.*record 1.*no longer exists"):
        dataset[4]


def test_known_counts_spare_the_scan_and_are_checked_on_first_use(tmp_path):
    files = shards([4, 6, 5])
    files["train-00002.tfrecord"] = files["train-00002.tfrecord"][:-1]
    storage = Storage()
    stored = storage.resolve(write(tmp_path, files))
    dataset = xd.TFRecordDataset._with_counts(stored, [4, 7, 5], FEATURES, storage=storage)
    assert len(dataset) == 16
    assert ids(dataset, [3, 0]) == [3, 0]
    with pytest.raises(xd.XlaDataError, match=r"train-00001.* holds 6 records.*the 7"):
        dataset[4]
    with pytest.raises(xd.XlaDataError, match=r"train-00002.*cut short"):
        dataset[11]


def test_identity_survives_a_copy_and_the_fingerprint_follows_files_and_features(tmp_path):
    here = xd.TFRecordDataset(write(tmp_path / "a", shards([3, 4])), FEATURES)
    copied = xd.TFRecordDataset(write(tmp_path / "b", shards([3, 4])), FEATURES)
    other = xd.TFRecordDataset(write(tmp_path / "c", shards([4, 3])), FEATURES)
    assert here._identity() == copied._identity() != other._identity()

    before = here._fingerprint()
    assert xd.TFRecordDataset(tmp_path / "a", FEATURES)._fingerprint() == before
    assert xd.TFRecordDataset(tmp_path / "a")._fingerprint() != before
    os.utime(tmp_path / "a" / "train-00000.tfrecord", (1, 1))
    assert xd.TFRecordDataset(tmp_path / "a", FEATURES)._fingerprint() != before


@pytest.mark.parametrize(
    ("options", "message"), [({"cache": "/tmp/x"}, "FileCache"), ({"on_damage": "drop"}, "'skip'")]
)
def test_bad_arguments_say_what_to_pass(mixed, options, message):
    with pytest.raises(xd.XlaDataError, match=message):
        xd.TFRecordDataset(mixed, **options)


@pytest.mark.parametrize("indices", [[2], [3, 0, 2], [2, 4]])
def test_a_file_overwritten_with_records_of_the_same_sizes_is_an_error(tmp_path, indices):
    for name in "ab":
        (tmp_path / name).write_bytes(framed(map(numbered, range(3))))
        os.utime(tmp_path / name, (0, 0))
    dataset = xd.TFRecordDataset(tmp_path)
    dataset.__getitems__(indices)
    (tmp_path / "a").write_bytes(framed(map(numbered, range(10, 13))))
    with pytest.raises(xd.XlaDataError, match="a, record 2 at byte 60: the file changed"):
        dataset.__getitems__(indices)


def test_a_feature_whose_kind_varies_is_a_list_in_a_batch(tmp_path):
    with xd.TFRecordWriter(tmp_path / "a") as writer:
        writer.write({"x": 1})
        writer.write({"x": b"one"})
    (batch,) = xd.DataLoader(xd.TFRecordDataset(tmp_path), batch_size=2)
    assert batch == {"x": [torch.tensor([1]), [b"one"]]}
