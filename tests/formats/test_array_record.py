import pytest

import xla_data as xd
from tests.formats.files import array_record, rows
from tests.support.shards import record

module = pytest.importorskip("array_record.python.array_record_module")


def test_other_peoples_files_give_the_packages_records(corpus):
    paths = sorted(corpus.glob("formats/array_record/*"))
    expected = [each for path in paths for each in module.ArrayRecordReader(str(path)).read_all()]
    assert rows(xd.ArrayRecordDataset(paths[0].parent, raw=True)) == expected != []


def test_features_are_those_of_tfrecords(save, tmp_path):
    framed = [record(n, padding=n) for n in range(50)]
    path = save("a.array_record", array_record([each[12:-4] for each in framed], tmp_path))
    twin = save("a.tfrecord", b"".join(framed))
    for features in None, {"id": xd.Int64(), "pad": xd.Bytes()}, {"id": "int"}:
        assert rows(xd.ArrayRecordDataset(path, features)) == rows(
            xd.TFRecordDataset(twin, features)
        )
    with pytest.raises(xd.XlaDataError, match=r"a.array_record, record 0.*'ids'.*'id'"):
        xd.ArrayRecordDataset(path, {"ids": xd.Int64((None,))})[0]


def test_a_record_that_is_no_example_is_named(save, tmp_path):
    path = save("a.array_record", array_record([record(0)[12:-4], b"\xff plain text"], tmp_path))
    with pytest.raises(xd.XlaDataError, match=r"a.array_record, record 1.*raw=True"):
        rows(xd.ArrayRecordDataset(path, {"id": xd.Int64()}))


def test_the_count_comes_from_the_footer(bucket, tmp_path):
    import numpy as np

    data = array_record([np.random.default_rng(n).bytes(40_000) for n in range(100)], tmp_path)
    bucket.put("a.array_record", data)
    assert len(xd.ArrayRecordDataset("gs://bucket/a.array_record", raw=True)) == 100
    assert bucket.bytes_sent < len(data) / 4
