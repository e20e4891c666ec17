"""Which files of a folder are its data, and whether they are all there."""

import pytest

import xla_data as xd
from tests.support.framed import framed
from xla_data._storage.data_files import DataFiles
from xla_data._storage.store import Storage


def shards(total, numbers=None, name="t-{:05}-of-{:05}"):
    return [name.format(number, total) for number in (range(total) if numbers is None else numbers)]


@pytest.fixture(params=["disk", "bucket"])
def stored(request, tmp_path):
    """Stores files whose one record is their name, and gives their root."""
    server = request.getfixturevalue("server") if request.param == "bucket" else None

    def store(names):
        for name in names:
            if server:
                server.put(name, framed([name.encode()]))
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_bytes(framed([name.encode()]))
        return "gs://bucket" if server else str(tmp_path)

    return store


def read(paths):
    return [record.decode() for record in xd.read_records(paths)]


@pytest.mark.parametrize("missing", [0, 2, 3])
def test_a_missing_shard_that_the_pattern_would_match_is_named(stored, missing):
    names = shards(4, name="d/t-{:05}-of-{:05}.rec")
    root = stored([name for name in names if name != names[missing]] + ["d/v-00000-of-00001.rec"])
    for pattern in ["d", "d/t-*", "*/*.rec", "**", "d/t-0000[0-3]*", "d/{t,v}-*", "d/t@4.rec"]:
        with pytest.raises(FileNotFoundError, match=names[missing]):
            read(f"{root}/{pattern}")


def test_a_deliberate_subset_is_read(stored):
    root = stored(shards(12, [0, 1, 2, 11]))
    for pattern in ["t-0000[01]-*", "t-{00000..00001}-of-00012", "t-{00000,00001}*"]:
        assert read(f"{root}/{pattern}") == shards(12, [0, 1])
    assert read([f"{root}/{name}" for name in shards(12, [2, 11])]) == shards(12, [2, 11])


@pytest.mark.parametrize(
    "names",
    [
        shards(3, [1, 2, 3]),
        shards(11, name="t_{}_of_{}.rec"),
        [*shards(2), *shards(3, name="v-{:05}-of-{:05}")],
        ["a/t-00000-of-00002", "b/t-00001-of-00002"],
        [*shards(2, name="a/t-{}-of-{}"), *shards(3, name="b/t-{}-of-{}")],
        [f"t-0000{i}-of-00002-{i:016x}.rec" for i in range(2)],
    ],
    ids=["from 1", "unpadded", "two splits", "spread", "two folders", "hashed"],
)
def test_whole_sets_are_accepted(stored, names):
    assert read(f"{stored(names)}/**") == sorted(names)


@pytest.mark.parametrize(
    "others", [shards(3), shards(4, [3]), shards(2, name="t-{:05}-of-{:05}.gz")]
)
def test_two_mixed_sets_are_refused_and_either_can_be_picked(stored, others):
    root = stored(shards(2) + others)
    for pattern in ["", "t-*"]:
        with pytest.raises(xd.XlaDataError, match="two sets of shards"):
            read(f"{root}/{pattern}")
    assert read(f"{root}/t-*-of-00002") == shards(2)


def test_temporary_folders_and_side_files_are_not_shards(stored):
    folders = ["_temporary/0", "beam-temp-t-1f", ".temp-beam-1", "temp-beam-2", "incomplete.AB_1.0"]
    endings = [".idx", ".index.gz", "_index", "_index.json", ".spec", ".crc", ".tempstate123"]
    beside = ["_SUCCESS", "_committed_1", "dataset_info.json", "schema.pbtxt", "SHA256SUMS"]
    data = [f"d/{name}" for name in shards(2)]
    root = stored(
        [*data, *(f"d/{folder}/t-0" for folder in folders)]
        + [data[0] + ending for ending in endings]
        + [f"d/{name}" for name in beside]
    )
    for pattern in ["d", "d/*", "d/t-*", "d/**", "**/t-*"]:
        assert read(f"{root}/{pattern}") == data
    assert read(f"{root}/d/_temporary/*/*") == ["d/_temporary/0/t-0"]
    assert read(f"{root}/{data[0]}.spec") == [data[0] + ".spec"]


def test_a_format_chooses_its_own_files(stored):
    root = stored(["a.jsonl", "b.JSON.gz", "c.rec", "dataset_info.json", "sub/d.jsonl"])

    def found(**settings):
        files = Storage().resolve(root, DataFiles("JSON", (".jsonl", ".json"), **settings))
        return [file.url.removeprefix(f"{root}/") for file in files]

    assert found() == ["a.jsonl", "b.JSON.gz", "c.rec"]
    assert found(only=True, recursive=True) == ["a.jsonl", "b.JSON.gz", "sub/d.jsonl"]


def test_the_placeholder_of_a_folder_is_no_file(server):
    for name in ["d", "d/", "d/sub", "d/sub_$folder$"]:
        server.put(name, b"")
    server.put("d/sub/t", framed([b"t"]))
    for pattern in ["d/sub", "d/sub/", "**", "d/*/*", "d/{sub,sub/}"]:
        assert [file.url for file in Storage().resolve(f"gs://bucket/{pattern}")] == [
            "gs://bucket/d/sub/t"
        ]
    with pytest.raises(FileNotFoundError, match="only to folders"):
        read("gs://bucket/d")
