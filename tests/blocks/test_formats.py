"""A user's own format gets everything that ours do."""

import bz2
import errno
import gzip
import lzma
import multiprocessing
import os
import pickle
import random
import tempfile

import pytest
import zstandard

import xla_data as xd
from tests.blocks.formats import Groups, Lines, Numbers, files_of
from tests.support.shards import ids, loaded_ids, upload, write
from xla_data._blocks import indexes
from xla_data._order import blocks
from xla_data._storage import inflate
from xla_data._storage.cache_space import Disk

COUNTS = [130, 0, 1, 269]
ALL = list(range(400))
INDEXES = "gs://bucket/indexes"

each_format = pytest.mark.parametrize("format", [Lines, Numbers, Groups])


@each_format
@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("place", ["local", "scanned", "indexed", "no room"])
@pytest.mark.filterwarnings("ignore:The cache at")
def test_rows_are_right_wherever_they_lie(tmp_path, server, new_host, format, compress, place):
    files = files_of(format, COUNTS, compress)
    path = write(tmp_path / "data", files) if place == "local" else upload(server, files)
    options = {"index_dir": tmp_path / "indexes"}
    if place == "no room":
        options["cache"] = xd.FileCache(tmp_path / "small", 100)
    elif place == "indexed":
        xd.FileDataset(path, format(), **options)
        new_host()
    dataset = xd.FileDataset(path, format(), **options)

    loader = xd.DataLoader(dataset, 32, shuffle=True, seed=0, executor="thread")
    shuffled = loaded_ids(loader)
    assert sorted(shuffled) == ALL != shuffled
    wanted = random.Random(0).choices(ALL, k=50)
    assert ids(dataset, wanted) == ids(pickle.loads(pickle.dumps(dataset)), wanted) == wanted


@pytest.mark.parametrize("compress", [zstandard.compress, lzma.compress, bz2.compress])
def test_other_compressions_are_read_whole_or_refused(tmp_path, compress):
    data = compress(Lines.file_of(range(200))) + compress(Lines.file_of(range(200, 400)))
    assert ids(xd.FileDataset(write(tmp_path / "whole", {"a": data}), Lines())) == ALL
    with pytest.raises(xd.XlaDataError, match="/a: the file is cut short"):
        xd.FileDataset(write(tmp_path / "cut", {"a": data[:-9]}), Lines())


def test_a_file_that_inflates_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inflate, "FREE_BYTES", 1 << 20)
    with pytest.raises(xd.XlaDataError, match="/a inflates to more than the limit"):
        xd.FileDataset(write(tmp_path, {"a": bz2.compress(bytes(4 << 20))}), Numbers())


def test_a_footer_costs_only_its_bytes_and_a_row_only_its_block(server):
    files = files_of(Groups, [25_000])
    dataset = xd.FileDataset(upload(server, files), Groups())
    assert ids(dataset, [12_345]) == [12_345]
    assert server.bytes_sent < 0.3 * len(files["part-0"])


@each_format
def test_a_state_resumes_on_a_local_copy_and_refuses_other_rows(tmp_path, server, format):
    files = files_of(format, COUNTS)

    def loader_of(path):
        return xd.DataLoader(xd.FileDataset(path, format()), 16, shuffle=True, num_workers=0)

    batches = iter(loader := loader_of(upload(server, files)))
    next(batches)
    state = loader.state_dict()
    (resumed := loader_of(write(tmp_path / "copy", files))).load_state_dict(state)
    assert loaded_ids(resumed) == loaded_ids(batches)

    other = xd.FileDataset(
        write(tmp_path / "other", files | {"part-2": format.file_of([180])}), format()
    )
    assert other._content_digest() != resumed.dataset._content_digest()


@each_format
def test_a_file_overwritten_after_it_was_listed_gives_no_new_row(tmp_path, format):
    path = write(tmp_path / "data", {"a": format.file_of(range(100, 150))}) / "a"
    os.utime(path, (0, 0))
    dataset = xd.FileDataset(path, format())
    assert ids(dataset, [0]) == [100]
    path.write_bytes(format.file_of(range(150, 200)))
    with pytest.raises(xd.XlaDataError, match=r"data/a.*changed"):
        dataset[40]


def test_a_formats_exception_keeps_its_type_and_names_the_row(tmp_path):
    dataset = xd.FileDataset(write(tmp_path, {"a": b"1\n2\n", "b": b"3\nfour\n5\n"}), Lines())
    with pytest.raises(ValueError, match="four") as caught:
        ids(dataset)
    assert caught.value.__notes__ == [f"Raised by Lines on {tmp_path}/b, row 1."]


def test_a_row_error_names_the_file_and_the_row(tmp_path):
    class Picky(Lines):
        def read(self, records):
            raise xd.RowError(1, "it is odd")

    with pytest.raises(xd.XlaDataError, match=r"/a, row 0: it is odd\."):
        ids(xd.FileDataset(write(tmp_path, {"a": b"1\n2\n"}), Picky()), [1, 0])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (xd.RecordIndex([0, 9]), "offsets that do not rise"),
        (xd.RecordIndex([2, 0]), "offsets that do not rise"),
        (xd.RecordIndex([0, 2], {1, 2}), "JSON cannot hold"),
        (xd.BlockIndex([xd.BlockInfo(1, [(0, 2)])]), "A Format returns a BlockIndex"),
        ([0, 2], "Return a RecordIndex"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, index, message):
    class Wrong(Lines):
        def index(self, file):
            return index

    with pytest.raises(xd.XlaDataError, match=message):
        xd.FileDataset(write(tmp_path / "data", {"a": b"1\n"}), Wrong())


def test_another_setting_of_a_format_gets_another_index(tmp_path):
    class Windows(xd.RecordFormat):
        def __init__(self, size):
            self.size = size

        def index(self, file):
            return xd.RecordIndex(range(0, file.size + 1, self.size))

        def read(self, records):
            return list(records)

    path = write(tmp_path / "data", {"a": b"abcdef"})
    assert list(xd.FileDataset(path, Windows(2))) == [b"ab", b"cd", b"ef"]
    assert list(xd.FileDataset(path, Windows(4))) == [b"abcd"]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_block_is_decoded_once_although_the_cache_holds_only_the_window(
    tmp_path, monkeypatch, executor
):
    class Counted(Groups):
        def decode(self, info, file):
            with open(tmp_path / "decoded", "a") as log:
                log.write(".")
            return super().decode(info, file)

    monkeypatch.setattr(blocks, "_LEAST_WINDOW", 8)
    path = write(tmp_path / "data", files_of(Groups, [2000] * 2))
    dataset = xd.FileDataset(path, Counted(), cache=xd.FileCache(tmp_path / "cache", 45_000))
    loader = xd.DataLoader(dataset, 8, shuffle=True, executor=executor, num_workers=2)
    assert sorted(loaded_ids(loader)) == list(range(4000))
    assert (
        len((tmp_path / "decoded").read_text())
        == 160
        > 1.5 * len(list(tmp_path.glob("cache/*.data")))
    )


@pytest.mark.filterwarnings("ignore:The cache at")
def test_blocks_beyond_the_cache_leave_a_short_disk_its_room(tmp_path, monkeypatch):
    path = write(tmp_path / "data", files_of(Groups, COUNTS))
    monkeypatch.setattr(Disk, "of", lambda _: Disk(free=200, reserve=200))
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    assert ids(xd.FileDataset(path, Groups())) == ALL


def test_a_full_temporary_folder_is_not_taken_for_damage(tmp_path, monkeypatch):
    def no_space():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = write(tmp_path / "data", files_of(Groups, [30], gzip.compress))
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", no_space)
    with pytest.raises(xd.XlaDataError, match=r"part-0 .*No space left.*TMPDIR"):
        xd.FileDataset(path, Groups(), cache=xd.FileCache(tmp_path / "small", 100))


def test_offsets_beyond_their_memory_are_mapped_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "_RECENT_ROWS", 0)
    monkeypatch.setattr(indexes, "_LONG_ROWS", 100)
    path, cache = write(tmp_path / "data", files_of(Lines, COUNTS)), xd.FileCache(tmp_path / "c")
    dataset = pickle.loads(pickle.dumps(xd.FileDataset(path, Lines(), cache=cache)))
    assert ids(dataset) == ALL
    assert sorted(copy.stat().st_size for copy in tmp_path.glob("c/*.data")) == [8 * 131, 8 * 270]


def test_a_mapping_pins_a_copy_but_not_in_a_forked_child(tmp_path):
    cache = xd.FileCache(tmp_path, 3000)
    with cache._fetch("a", lambda: [bytes(2000)]) as pin:
        mapping = pin.mapped()
    with pytest.raises(xd.XlaDataError, match="in use"):
        cache._fetch("b", lambda: [bytes(2000)])
    context = multiprocessing.get_context("fork")
    child = context.Process(target=(done := context.Event()).wait)
    child.start()
    del mapping
    try:
        assert cache._fetch("b", lambda: [bytes(2000)]).size == 2000
    finally:
        done.set()
        child.join()
