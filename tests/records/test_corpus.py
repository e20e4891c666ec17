"""Every corpus file gives its stated result through each of the three readers."""

import hashlib
import json
import re
import struct
from collections import defaultdict

import pytest
import torch

import xla_data as xd
from xla_data._formats.tfrecord.protos import message_class

KINDS = {"int64_list": torch.int64, "float_list": torch.float32}


def by_protobuf(path):
    """The samples that the records of `read_records` hold, as protobuf parses them."""

    def value(feature):
        kind = feature.WhichOneof("kind")
        items = list(getattr(feature, kind).value) if kind else []
        return torch.tensor(items, dtype=KINDS[kind]) if kind in KINDS else items

    for record in xd.read_records(path):
        message = message_class("SequenceExample").FromString(record)
        context, lists = message.context.feature, message.feature_lists.feature_list
        sample = {name: value(item) for name, item in context.items() if item.WhichOneof("kind")}
        if lists:
            sample["feature_lists"] = {
                name: list(map(value, lists[name].feature)) for name in lists
            }
        yield sample


def by_dataset(path, features=None):
    dataset = xd.TFRecordDataset(path, features)
    return dataset.__getitems__(range(len(dataset)))


@pytest.fixture(params=["read_records", "TFRecordDataset", "TFRecordStream"])
def read(request):
    reader = {"read_records": by_protobuf, "TFRecordDataset": by_dataset}.get(request.param)
    return lambda path: list((reader or xd.TFRecordStream)(path))


@pytest.fixture(params=["TFRecordDataset", "TFRecordStream"])
def parse(request, edge):
    reader = by_dataset if request.param == "TFRecordDataset" else xd.TFRecordStream
    return lambda name, spec: [plain(sample["x"]) for sample in reader(edge(name), {"x": spec})]


@pytest.fixture
def edge(corpus):
    return lambda name: corpus / "edge" / f"{name}.tfrecord"


@pytest.fixture
def manifest(corpus):
    entries = json.loads((corpus / "manifest.json").read_text())
    return {corpus / entry["path"]: entry for entry in entries}


def plain(value):
    return value.tolist() if isinstance(value, torch.Tensor) else value


def packed(values):
    if isinstance(values, torch.Tensor):
        return values.numpy().tobytes()
    return b"".join(struct.pack("<Q", len(value)) + value for value in values)


def digests(columns):
    return {
        name: (sum(map(len, rows)), hashlib.sha256(b"".join(map(packed, rows))).hexdigest())
        for name, rows in columns.items()
        if any(map(len, rows))
    }


def stated(features):
    return {name: (f["values"], f["sha256"]) for name, f in features.items() if f["values"]}


def test_public_records_have_the_stated_hash(manifest):
    entries = {path: entry for path, entry in manifest.items() if entry["container"] == "tfrecord"}
    assert len(entries) >= 16
    for path, entry in entries.items():
        records = list(xd.read_records(path))
        assert len(records) == entry["records"], path
        assert hashlib.sha256(packed(records)).hexdigest() == entry["records_sha256"], path
        assert len(xd.TFRecordDataset(path)) == entry["records"], path


def test_public_features_have_the_stated_hashes(manifest, read):
    entries = {path: entry for path, entry in manifest.items() if entry["payload"] != "other"}
    assert len(entries) >= 13
    for path, entry in entries.items():
        samples = read(path)
        context, lists = defaultdict(list), defaultdict(list)
        for sample in samples:
            for name, steps in sample.pop("feature_lists", {}).items():
                lists[name] += steps
            for name, values in sample.items():
                context[name].append(values)
        features = entry.get("features") or entry["context"]
        assert len(samples) == entry["records"], path
        assert digests(context) == stated(features), path
        assert digests(lists) == stated(entry.get("feature_lists", {})), path


def test_an_array_record_file_is_named(corpus, read):
    with pytest.raises(xd.XlaDataError, match="ArrayRecord"):
        read(corpus / "public/grain/digits.array_record-00000-of-00002")


@pytest.mark.parametrize("reader", [by_dataset, xd.TFRecordStream])
def test_plain_strings_are_no_examples(corpus, reader):
    with pytest.raises(xd.XlaDataError, match=r"record \d at byte \d+: .*not a tf\.train\.Example"):
        list(reader(corpus / "public/magenta/tfrecord_iterator_test.tfrecord"))


SOUND = {
    **dict.fromkeys(["good", "gzip", "gzip_mtime", "zlib"], ([1], [2], [3])),
    "gzip_multi_member": ([1], [2], [3]) * 2,
    "empty": (),
    "one": ([1],),
    "ten": tuple([number] for number in range(10)),
    "empty_list": ([],),
    "multi_bytes": ([b"a\0\0", b"bc", b"\0"], [b"a\0"]),
    "unpacked_ints": ([1, 2, 3],),
    "two_packed_runs": ([1, 2, 3],),
    "duplicate_keys": ([2],),
    "negative_int64": ([-1, -(2**63), 2**63 - 1],),
    "unknown_field": ([1],),
}
LACKING = ["missing_feature", "no_kind", "empty_list"]
DAMAGED = {
    "flipped_payload": "record 1 at byte 30",
    "flipped_length_crc": "record 1 at byte 30",
    "truncated_header": "cut short",
    "truncated_payload": "cut short",
    "truncated_crc": "cut short",
    "gzip_truncated": "cut short",
    "lfs_pointer": "Git LFS pointer, not the data",
}


def test_no_edge_file_is_left_out(corpus):
    names = {path.stem for path in (corpus / "edge").glob("*.tfrecord")}
    assert names == {*SOUND, *LACKING, *DAMAGED, "zero_length_record"}


@pytest.mark.parametrize("name", SOUND)
def test_sound_edge_files(edge, read, name):
    assert tuple(plain(sample["x"]) for sample in read(edge(name))) == SOUND[name]


@pytest.mark.parametrize("name", SOUND)
def test_sound_edge_files_with_features(parse, name):
    spec = xd.Bytes((None,)) if name == "multi_bytes" else xd.Int64((None,))
    assert tuple(parse(name, spec)) == SOUND[name]


def test_a_zero_length_record_has_no_features(edge, read):
    assert [list(sample) for sample in read(edge("zero_length_record"))] == [["x"], [], ["x"]]


@pytest.mark.parametrize("name", ["missing_feature", "no_kind"])
def test_an_absent_feature_is_left_out_of_a_sample(edge, read, name):
    assert "x" not in read(edge(name))[-1]


@pytest.mark.parametrize("name", LACKING)
def test_a_lacking_feature_takes_its_default_or_is_an_error(parse, name):
    values = parse(name, xd.Int64(default=-7))
    assert values[-1] == -7
    with pytest.raises(xd.XlaDataError, match=rf"{name}\.tfrecord, record {len(values) - 1}.*'x'"):
        parse(name, xd.Int64())


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_edge_files(edge, read, name):
    with pytest.raises(xd.XlaDataError, match=f"{re.escape(str(edge(name)))}.*{DAMAGED[name]}"):
        read(edge(name))


@pytest.mark.parametrize("source", ["TFRecordDataset", "TFRecordStream"])
@pytest.mark.parametrize(("name", "workers"), [("one", 2), ("ten", 0), ("ten", 3)])
def test_each_record_comes_once_with_any_number_of_workers(edge, source, name, workers):
    dataset = getattr(xd, source)(edge(name), {"x": xd.Int64((1,))})
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers)
    assert tuple(sorted(sample["x"].tolist() for sample in loader)) == SOUND[name]
