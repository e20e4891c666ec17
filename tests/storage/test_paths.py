import os
import uuid
import zipfile
from pathlib import Path

import fsspec
import pytest

import xla_data as xd
from tests.support import gcs
from xla_data._errors import NotFoundError, StorageError, UsageError, XlaDataWarning
from xla_data._storage.store import Storage

TRAIN = [f"data/train-{i:05}-of-00003" for i in range(3)]
PARTS = [f"parts/p{i:02}.tfrecord" for i in range(8, 12)]
ODD = ["odd/b[1]", "odd/b1", "odd/h#1", "odd/q?x", "odd/s p%20é", "odd/{a,b}", "odd/m@2"]
NESTED = ["deep/a/x.rec", "deep/a/b/y.rec", "deep/c/z.rec", "deep/.git/w.rec"]
BESIDE = ["_SUCCESS", ".DS_Store", "dataset_info.json", "label.labels.txt", "README.md"]
OTHERS = [f"data/{name}" for name in BESIDE] + [f"{TRAIN[0]}.index", f"{TRAIN[1]}.xdindex"]
SUFFIXED = [f"ext/t-{i:05}-of-00002.gz" for i in range(2)]
NAMES = TRAIN + PARTS + ODD + NESTED + OTHERS + SUFFIXED + ["u/_train.tfrecord", "j/a.json"]


@pytest.fixture(scope="module", params=["local", "emulator", "paged server", "memory"])
def root(request, tmp_path_factory):
    """Each file holds its own name."""
    if request.param in ("local", "memory"):
        local = request.param == "local"
        url = str(tmp_path_factory.mktemp("paths")) if local else f"memory://{uuid.uuid4().hex}"
        system = fsspec.filesystem("file" if local else "memory", auto_mkdir=True)
        for name in NAMES:
            system.pipe_file(f"{url}/{name}", name.encode())
        yield url
        return
    with gcs.emulator() if request.param == "emulator" else gcs.server(page_size=2) as bucket:
        for name in NAMES:
            bucket.put(f"top/{name}", name.encode())
        if request.param == "paged server":
            bucket.put("top/data/", b"")  # A folder's placeholder, which the emulator cannot hold.
        yield "gs://bucket/top"


def named(paths):
    storage = Storage()
    return [storage.read(file).decode() for file in storage.resolve(paths)]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (TRAIN[1], TRAIN[1:2]),
        ("data", TRAIN),
        ("data/", TRAIN),
        ("data/train-*", TRAIN),
        ("data/*", TRAIN),
        ("d*a/train-0000[02]-of-?????", TRAIN[::2]),
        ("data/train@3", TRAIN),
        ("ext/t@2.gz", SUFFIXED),
        ("data/train-{00000..00002}-of-00003", TRAIN),
        ("parts/p{08..11}.tfrecord", PARTS),
        ("parts/p{11..10}.*", PARTS[2:]),
        ("{parts,data}", TRAIN + PARTS),
        ("deep/*/*.rec", [NESTED[0], NESTED[2]]),
        ("deep/**", sorted(NESTED[:3])),
        ("deep/**/y.rec", NESTED[1:2]),
        ("deep/**.rec", sorted(NESTED[:3])),
        ("deep/.git/*", NESTED[3:]),
        ("u", ["u/_train.tfrecord"]),
        ("j/a.json", ["j/a.json"]),
        ("odd", sorted(ODD)),
    ],
)
def test_each_form_of_path_gives_its_shards_in_sorted_order(root, pattern, expected):
    assert named(f"{root}/{pattern}") == expected


def test_a_name_that_exists_is_never_taken_for_a_pattern(root):
    for name in ODD:
        assert named(f"{root}/{name}") == [name]


@pytest.mark.parametrize(
    "pattern",
    ["data//train-*", "./data/.", "parts/../data", "data///", "deep/../data/./train@3", "data/*/"],
)
def test_redundant_slashes_and_dots_mean_what_they_do_on_disk(root, pattern):
    assert named(f"{root}/{pattern}") == TRAIN
    assert named(f"{root}/{TRAIN[0]}/") == TRAIN[:1]


def test_an_object_that_really_has_two_slashes_is_found(server):
    server.put("a//b", b"two")
    server.put("a/b", b"one")
    assert named("gs://bucket/a//b") == named("gs://bucket/a//*") == ["two"]


@pytest.mark.parametrize("separator", [",", ", ", "::", ";", " ", "\n"])
@pytest.mark.parametrize(
    "parts", [TRAIN[:2], ["data/t*", "parts/*"], ["data/train@3", "ext/t@2.gz"]]
)
def test_a_list_in_one_string_gets_the_advice_to_pass_a_list(root, parts, separator):
    with pytest.raises(xd.XlaDataError, match="pass a list"):
        xd.read_records(separator.join(f"{root}/{part}" for part in parts))


@pytest.mark.parametrize("paths", [{"a": 0.9, "b": 0.1}, [("a", 0.9)], [0.9, "a"]])
def test_an_attempt_at_weights_is_pointed_to_mix(paths):
    with pytest.raises(xd.XlaDataError, match=r"xla_data\.mix"):
        xd.read_records(paths)


def test_a_name_with_two_colons_is_written_as_it_stands_or_refused(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k").write_bytes(b"other")
    for folder in ("k::v", f"file://{tmp_path}/zip::v", "gs://bucket/k::v"):
        for name in "ab":
            with xd.TFRecordWriter(f"{folder}/{name}") as writer:
                writer.write(name.encode())
        assert list(xd.read_records(f"{folder}/*")) == [b"a", b"b"]
    assert sorted(os.listdir(tmp_path / "k::v")) == ["a", "b"]
    assert (tmp_path / "k").read_bytes() == b"other"
    assert server.names() == ["k::v/a", "k::v/b"]
    with pytest.raises(xd.XlaDataError, match="reserves '::'"):
        xd.TFRecordWriter("memory://k::v/a")


def test_a_list_may_mix_forms(root):
    assert named([f"{root}/parts/*", f"{root}/data/train@3"]) == TRAIN + PARTS


def test_a_file_named_twice_is_read_once_with_a_warning(root):
    with pytest.warns(XlaDataWarning, match="read once"):
        assert named((f"{root}/data", f"{root}/{TRAIN[0]}")) == TRAIN


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("data/tran-*", "spelling"),
        ("nowhere", "spelling"),
        ("data/train", r"end a prefix with \*"),
        ("deep", r"deep/\*\*"),
        ("j", "a.json"),
        ("data/train@4", "train-00000-of-00004"),
        ("parts/p{07..11}.tfrecord", r"missing: \S+p07.tfrecord\. "),
    ],
)
def test_no_match_or_a_missing_shard_is_an_error_that_shows_the_pattern(root, pattern, hint):
    with pytest.raises(NotFoundError, match=hint) as caught:
        Storage().resolve([f"{root}/data", f"{root}/{pattern}"])
    assert f"{root}/{pattern}" in str(caught.value)


def test_local_paths_may_be_relative_or_spelled_any_usual_way(tmp_path, monkeypatch):
    (tmp_path / "a.rec").write_bytes(b"a")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ["a.rec", Path("a.rec"), b"a.rec", ".", "*", "~/*.rec", f"file://{tmp_path}/*"]:
        assert [file.url for file in Storage().resolve(path)] == [str(tmp_path / "a.rec")]
    assert named(tmp_path.glob("*")) == ["a"]


def test_a_gcs_url_survives_pathlib(server):
    server.put("a", b"a")
    assert named(Path("gs://bucket/a")) == named("gcs://bucket/a") == named("gs://bucket") == ["a"]


def test_chained_urls_work(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in ["d/a.rec", "d/b.rec", "d/info.json"]:
            archive.writestr(name, name)
    for pattern in ["d", "d/*", "**", "*/*.rec", "d/{a,b}.rec"]:
        assert named(f"zip://{pattern}::{tmp_path}/data.zip") == ["d/a.rec", "d/b.rec"]


def test_a_broken_link_among_shards_is_an_error_and_a_link_cycle_ends(tmp_path):
    (tmp_path / "a.rec").write_bytes(b"a")
    (tmp_path / "again").symlink_to(tmp_path)
    assert named(tmp_path / "**") == ["a"]
    (tmp_path / "b.rec").symlink_to("gone")
    with pytest.raises(NotFoundError, match=r"b\.rec is a link to gone"):
        Storage().resolve(tmp_path)


@pytest.mark.parametrize(
    "paths", [[], "", None, 3, [["a"]], "a@0", "a@99999999999", "{0..99999999999}", "gs://*/a"]
)
def test_what_cannot_name_files_is_refused(paths):
    with pytest.raises(UsageError):
        Storage().resolve(paths)


def test_an_unknown_protocol_is_our_error():
    with pytest.raises(StorageError, match="nosuch://a/b"):
        Storage().resolve("nosuch://a/b")


def test_a_sharded_name_takes_one_listing_not_a_request_a_shard(server):
    for i in range(200):
        server.put(f"t-{i:05}-of-00200", b"")
    assert len(Storage().resolve("gs://bucket/t@200")) == 200
    assert len(server.requests) <= 3


@pytest.mark.parametrize(("size", "cause"), [(2, "cut short"), (4, "changed"), (None, "deleted")])
def test_a_local_file_that_changes_after_listing_is_an_error(tmp_path, size, cause):
    path = tmp_path / "a"
    path.write_bytes(b"abcd")
    os.utime(path, (1, 1))
    file = Storage().stat(path)
    path.unlink() if size is None else path.write_bytes(b"x" * size)
    with pytest.raises(StorageError, match=cause):
        list(Storage().chunks(file))


def test_a_write_appears_whole_or_not_at_all(root):
    storage, url = Storage(), f"{root}/new/folder/file"
    with storage.writer(url) as stream:
        stream.write(b"first")
        assert storage.find(url) is None
    with pytest.raises(KeyError), storage.writer(url) as stream:  # noqa: PT012
        stream.write(b"second")
        raise KeyError
    assert [storage.read(file) for file in storage.list(f"{root}/new/folder")] == [b"first"]
    storage.remove(url)
    storage.remove(url)
    assert storage.find(url) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pattern", ["s-*", "s-{1,10}*", "**"])
def test_patterns_work_in_a_folder_whose_name_has_brackets(tmp_path, monkeypatch, pattern):
    for name in ["run[1]/s-1", "run[1]/s-10", "run[1]/s-1.jsonl", "run1/s-1"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path / "run[1]")
    assert named(pattern) == ["run[1]/s-1", "run[1]/s-10"]


def test_a_bucket_matches_as_a_folder():
    with gcs.server():
        assert Storage().glob("gs://bucket/") == ([], ["gs://bucket"])
