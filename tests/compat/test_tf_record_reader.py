import pytest
import torch

import xla_data as xd
from tests.support.framed import flipped, framed, numbered
from xla_data.compat import TfRecordReader

RECORD = {"id": [3, 4], "score": 0.5, "one": b"\xff\0", "two": ["a", "bc"], "name": "größe"}


@pytest.fixture
def path(tmp_path):
    with xd.TFRecordWriter(tmp_path / "f", "gzip") as writer:
        writer.write({**RECORD, "nothing": ([], "byte")})
        writer.write(b"raw")
    return str(tmp_path / "f")


def described(value):
    return list(map(described, value)) if isinstance(value, list) else (value.dtype, value.tolist())


def test_values_have_the_types_that_torch_xla_gave(path):
    reader = TfRecordReader(path, compression="GZIP", buffer_size=1024)
    example = reader.read_example()
    del example["name"]
    assert {name: described(value) for name, value in example.items()} == {
        "id": (torch.int64, [3, 4]),
        "score": (torch.float32, [0.5]),
        "one": (torch.int8, [-1, 0]),
        "two": [(torch.int8, [97]), (torch.int8, [98, 99])],
        "nothing": [],
    }
    assert reader.read_record() == b"raw"
    assert reader.read_record() is None
    assert reader.read_example() is None


def test_transforms_apply_by_name(path):
    transforms = {"name": "STR", "two": "STR", "id": torch.sum, "absent": "STR"}
    example = TfRecordReader(path, transforms=transforms).read_example()
    assert (example["name"], example["two"], example["id"]) == ("größe", ["a", "bc"], 7)


def test_damage_never_passes_for_the_end(tmp_path):
    (tmp_path / "f").write_bytes(flipped(framed([numbered(1), b"\x0a\xff", numbered(2)]), -1))
    reader = TfRecordReader(tmp_path / "f")
    assert reader.read_example()["x"].tolist() == [1]
    with pytest.raises(xd.XlaDataError, match=r"record 1 at byte 30: .*not a tf\.train"):
        reader.read_example()
    for _ in range(2):
        with pytest.raises(xd.XlaDataError, match="record 2 at byte 48"):
            reader.read_record()


def test_bad_arguments_are_named(path):
    with pytest.raises(xd.XlaDataError, match="'LZ4'"):
        TfRecordReader(path, "LZ4")
    with pytest.raises(xd.XlaDataError, match="'INT'"):
        TfRecordReader(path, transforms={"id": "INT"})
    with pytest.raises(xd.XlaDataError, match="'id' holds numbers"):
        TfRecordReader(path, transforms={"id": "STR"}).read_example()
    with pytest.raises(FileNotFoundError):
        TfRecordReader(path + ".absent")


def test_bytes_that_are_no_text_are_named(path):
    with pytest.raises(xd.XlaDataError, match="record 0 at byte 0: feature 'one' is not UTF-8"):
        TfRecordReader(path, transforms={"one": "STR"}).read_example()


def test_an_interrupted_reader_does_not_look_finished(path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    reader = TfRecordReader(path)
    monkeypatch.setattr("xla_data._native._core.scan", interrupt)
    with pytest.raises(KeyboardInterrupt):
        reader.read_record()
    with pytest.raises(xd.XlaDataError, match="interrupted"):
        reader.read_record()
