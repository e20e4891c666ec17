import os
import struct
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import xla_data as xd
from tests.support.shards import FEATURES, ids, record, shards, text_index, write
from xla_data._blocks import index_file, indexes
from xla_data._errors import XlaDataWarning
from xla_data._formats.tfrecord import indexes as tfrecord_indexes
from xla_data._formats.tfrecord import released_index
from xla_data._formats.tfrecord import text_index as index_text
from xla_data._storage.files import StoredFile

FROZEN = Path(__file__).parents[1] / "frozen"
RECORDS = [record(number, 3 * number) for number in range(6)]
LINES = text_index(RECORDS).splitlines()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def scans(monkeypatch):
    """The names of the files scanned so far."""
    names, scan = [], indexes.scan

    def noting(copies, file):
        names.append(os.path.basename(file.url))
        return scan(copies, file)

    monkeypatch.setattr(indexes, "scan", noting)
    return names


def test_indexes_are_stored_away_from_the_data_and_reused(tmp_path, scans):
    data = write(tmp_path / "data", files := shards([3, 4]))
    for _ in range(2):
        assert ids(xd.TFRecordDataset(data, FEATURES)) == list(range(7))
    assert sorted(scans) == sorted(os.listdir(data)) == list(files)


def test_an_index_dir_serves_another_host(tmp_path, scans, monkeypatch):
    data = write(tmp_path / "data", shards([3, 4]))
    xd.TFRecordDataset(data)
    xd.TFRecordDataset(data, index_dir=tmp_path / "shared")
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / "other-host"))
    assert ids(xd.TFRecordDataset(data, FEATURES, index_dir=tmp_path / "shared")) == list(range(7))
    assert len(scans) == 2


def test_a_rewrite_is_noticed_even_with_size_and_mtime_restored(tmp_path, scans):
    path = write(tmp_path / "data", {"a": b"".join(RECORDS), "b": record(9)}) / "a"
    xd.TFRecordDataset(path.parent)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"".join(reversed(RECORDS)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids(xd.TFRecordDataset(path.parent, FEATURES)) == [5, 4, 3, 2, 1, 0, 9]
    assert sorted(scans) == ["a", "a", "b"]
    assert len(list((tmp_path / "cache").rglob("*.xdindex"))) == 2


def test_any_damage_to_a_stored_index_has_it_built_again(tmp_path):
    data, folder = write(tmp_path / "data", {"a": b"".join(RECORDS)}), tmp_path / "indexes"
    xd.TFRecordDataset(data, index_dir=folder)
    (stored,) = folder.iterdir()
    sound = stored.read_bytes()
    for place in range(0, len(sound), 3):
        flipped = sound[:place] + bytes([sound[place] ^ 2]) + sound[place + 1 :]
        for damaged in (sound[:place], flipped):
            stored.write_bytes(damaged)
            assert ids(xd.TFRecordDataset(data, FEATURES, index_dir=folder)) == list(range(6))
            assert stored.read_bytes() == sound


def test_formats_1_and_2_still_open_and_a_newer_one_is_refused():
    file = StoredFile("gs://bucket/a", 71, "1700000000000000")
    newer_file = StoredFile(file.url, 71, "1700000000000001")
    one, two = ((FROZEN / f"v{version}.xdindex").read_bytes() for version in (1, 2))
    for opened in released_index.decode(one, "", file), index_file.decode(two, "there", file):
        assert (opened.offsets.tolist(), opened.compressed) == ([0, 30, 46, 346], True)
    assert (
        released_index.decode(one, "", newer_file) is index_file.decode(two, "", newer_file) is None
    )

    facts = two[:8] + struct.pack("<I", 3) + two[12 : index_file.facts_length(two) - 4]
    with pytest.raises(xd.XlaDataError, match=r"there is an index of format 3.*Upgrade"):
        index_file.decode(facts + struct.pack("<I", zlib.crc32(facts)), "there", file)


def write_set(folder, counts):
    names = [f"t-{shard:05}-of-{len(counts):05}" for shard in range(len(counts))]
    write(folder, dict(zip(names, shards(counts).values(), strict=True)))
    return [folder / name for name in names]


@pytest.mark.parametrize("index", ["host", "published", "text"])
def test_a_shard_cut_at_a_records_end_contradicts_its_index(tmp_path, index):
    paths = write_set(data := tmp_path / "data", [4, 4, 4])
    options = {"index_dir": tmp_path / "indexes"} if index == "published" else {}
    for path in paths:
        os.utime(path, (1, 1))
        if index == "text":
            Path(f"{path}.index").write_text(text_index([record(0)] * 4))
    if index != "text":
        xd.TFRecordDataset(data, **options)
    os.truncate(paths[1], 3 * len(record(0)))
    with pytest.raises(xd.XlaDataError, match=r"t-00001-of-00003 .*xla-data index"):
        xd.TFRecordDataset(data, **options)
    if index == "text":
        with pytest.raises(xd.XlaDataError, match=r"t-00001-of-00003 contradicts"):
            xd.TFRecordStream(data)

    write_set(data, [2, 2, 2])
    with pytest.warns(XlaDataWarning, match="Ignoring") if index == "text" else nullcontext():
        assert ids(xd.TFRecordDataset(data, FEATURES, **options)) == list(range(6))


def test_an_unwritable_cache_folder_costs_only_a_warning(tmp_path, monkeypatch):
    data = write(tmp_path / "data", shards([3, 4]))
    monkeypatch.setenv("XLA_DATA_CACHE", str(data / "train-00000.tfrecord" / "cache"))
    with pytest.warns(XlaDataWarning, match="Indexes cannot be stored"):
        assert ids(xd.TFRecordDataset(data, FEATURES)) == list(range(7))


def test_text_indexes_match_tfrecord2idx(corpus):
    for name in ("one", "ten"):
        path = corpus / "edge" / f"{name}.tfrecord"
        text = Path(f"{path}.index").read_bytes()
        offsets = index_text.parse(text, path.stat().st_size)
        assert offsets.tolist() == list(range(0, path.stat().st_size + 1, 30))
        assert index_text.render(offsets) == text


@pytest.mark.parametrize(
    "text",
    [
        "\r\n".join(LINES).encode(),
        "\r".join(LINES).encode(),
        "\n".join(LINES).encode("utf-8-sig"),
        "\r\n".join(LINES).encode("utf-16"),
        "\n\n".join(f"  {line}\t" for line in LINES).encode(),
        "\n".join(LINES).replace(" ", "\t").encode(),
        "\n".join(LINES).replace(" ", ",").encode(),
        "\n".join(reversed(LINES)).encode(),
    ],
)
def test_text_indexes_survive_editors_and_copying(text):
    offsets = index_text.parse(text, sum(map(len, RECORDS)))
    assert np.diff(offsets).tolist() == [len(framed) for framed in RECORDS]


WRONG = {
    "cut short": "\n".join(LINES[:-1]),
    "line missing": "\n".join(LINES[:2] + LINES[3:]),
    "line twice": "\n".join([*LINES, LINES[2]]),
    "of a longer file": text_index([*RECORDS, record(7)]),
    "empty": "",
    "words": "offset size\n" + "\n".join(LINES),
    "huge": f"0 {10**30}",
    "one column": "0\n30",
}
WRONG_YET_COVERING = {
    "two lines merged": text_index([RECORDS[0] + RECORDS[1], *RECORDS[2:]]),
    "another order": text_index(RECORDS[::-1]),
}


@pytest.mark.parametrize("fault", WRONG | WRONG_YET_COVERING)
def test_a_wrong_text_index_is_set_aside_with_a_warning(tmp_path, fault):
    text = (WRONG | WRONG_YET_COVERING)[fault].encode()
    data = write(tmp_path / "data", {"a": b"".join(RECORDS), "a.index": text, "b": record(6)})
    with pytest.warns(XlaDataWarning, match=r"Ignoring the index .*a\.index"):
        assert ids(xd.TFRecordDataset(data, FEATURES)) == list(range(7))


@pytest.mark.parametrize("name", ["data/a.tfrecord.index", "data/a.idx", "dali/a.tfrecord.idx"])
def test_large_data_takes_its_counts_from_text_indexes(tmp_path, monkeypatch, scans, name):
    monkeypatch.setattr(tfrecord_indexes, "QUICK_SCAN_BYTES", 0)
    data = write(tmp_path / "data", {"a.tfrecord": b"".join(RECORDS)})
    write((tmp_path / name).parent, {os.path.basename(name): text_index(RECORDS).encode()})
    dataset = xd.TFRecordDataset(data, FEATURES, index_dir=tmp_path / "dali")
    assert (len(dataset), scans) == (6, [])
    assert ids(dataset) == list(range(6))


def test_large_data_is_never_read_through_a_wrong_text_index(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord_indexes, "QUICK_SCAN_BYTES", 0)
    text = WRONG_YET_COVERING["two lines merged"].encode()
    data = write(tmp_path / "data", {"a": b"".join(RECORDS), "a.index": text})
    with pytest.raises(xd.XlaDataError, match=r"holds 6 records.*the 5 that .*a\.index lists"):
        xd.TFRecordDataset(data, FEATURES)[4]
    assert ids(xd.TFRecordDataset(data, FEATURES)) == list(range(6))


def test_the_progress_bar_is_told_of_every_byte(tmp_path, monkeypatch):
    totals, done = [], []
    monkeypatch.setattr(
        indexes,
        "progress",
        lambda _, total, **__: totals.append(total) or nullcontext(done.append),
    )
    xd.TFRecordDataset(write(tmp_path / "data", files := shards([30, 0, 4])))
    assert totals == [sum(done)] == [sum(map(len, files.values()))]
