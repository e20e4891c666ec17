import io
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import pytest
import torch

from tests.support import gcs
from tests.support.fresh import run_python
from xla_data import XlaDataError
from xla_data.compat import gcsfs


@pytest.fixture(scope="module")
def bucket():
    with gcs.emulator() as emulator:
        yield emulator


@pytest.mark.parametrize("content", ["é\n", "é\n".encode(), io.StringIO, io.BytesIO])
def test_write_takes_text_bytes_or_a_file(bucket, content):
    if isinstance(content, type):
        content = content("é\n" if content is io.StringIO else "é\n".encode())
    bucket.put("written", b"old")
    gcsfs.write("gs://bucket/written", content)
    assert bucket.get("written") == gcsfs.read("gs://bucket/written") == "é\n".encode()


@pytest.mark.parametrize("binary", ["", "b"])
@pytest.mark.parametrize("mode", ["r", "w", "a", "r+", "w+", "a+"])
def test_open_behaves_like_the_built_in(bucket, tmp_path, mode, binary):
    old = "un\ndéjà\n".encode("latin-1")
    (tmp_path / "file").write_bytes(old)
    bucket.put("file", old)

    def use(opener, path):
        with opener(path, mode + binary, encoding=None if binary else "latin-1") as file:
            if mode != "r":
                file.writelines([b"\xe9", b"!"] if binary else ["é", "!"])
            if mode not in ("w", "a"):
                file.seek(0)
                return file.readline(), list(file), file.tell()
        assert file.closed

    assert use(gcsfs.open, "gs://bucket/file") == use(open, tmp_path / "file")
    assert bucket.get("file") == (tmp_path / "file").read_bytes()


@pytest.mark.parametrize("mode", ["a", "ab"])
def test_flush_publishes_and_an_error_drops_what_came_after(bucket, mode):
    with pytest.raises(KeyError), gcsfs.open(f"gs://bucket/log-{mode}", mode) as file:  # noqa: PT012
        file.write("text ")
        file.write(b"bytes")
        file.flush()
        file.write("lost")
        raise KeyError
    assert bucket.get(f"log-{mode}") == b"text bytes"


def test_torch_saves_and_loads_through_open(bucket):
    with gcsfs.open("gs://bucket/model.pt", "wb") as file:
        torch.save(torch.arange(5), file)
    with gcsfs.open("gs://bucket/model.pt", "rb") as file:
        assert torch.load(file).tolist() == [0, 1, 2, 3, 4]


def test_list_stat_remove_and_rmtree(bucket):
    for name in ["t/a.json", "t/b", "t/sub/c", "t/sub/deep/d", "t2/e"]:
        bucket.put(name, b"123")

    def listed(pattern):
        blobs = gcsfs.list(f"gs://bucket/{pattern}")
        return [(blob.path.removeprefix("gs://bucket/"), blob.isdir) for blob in blobs]

    assert listed("t/*") == listed("t/") == [("t/a.json", False), ("t/b", False), ("t/sub", True)]
    assert listed("t/b") == [("t/b", False)]
    assert listed("t/none") == listed("none/*") == []
    assert gcsfs.generic_glob("gs://bucket/t/*.json") == ["gs://bucket/t/a.json"]
    path, size, mtime, isdir = gcsfs.stat("gs://bucket/t/b")
    assert (path, size, isdir) == ("gs://bucket/t/b", 3, False)
    assert mtime > datetime(2020, 1, 1, tzinfo=timezone.utc).timestamp()
    assert gcsfs.stat("gs://bucket/t/sub").isdir

    gcsfs.remove("gs://bucket/t/b")
    gcsfs.rmtree("gs://bucket/t/*.json")
    assert listed("t/*") == [("t/sub", True)]
    gcsfs.rmtree("gs://bucket/t")
    assert [name for name in bucket.names() if name.startswith("t")] == ["t2/e"]


@pytest.mark.parametrize("function", [gcsfs.read, gcsfs.stat, gcsfs.remove, gcsfs.open])
def test_a_missing_object_is_a_file_not_found_error(bucket, function):
    with pytest.raises(FileNotFoundError, match="gs://bucket/missing"):
        function("gs://bucket/missing")


def test_appending_never_replaces_an_object_that_could_not_be_read():
    with gcs.server() as server:
        server.fail(403)
        with pytest.raises(XlaDataError, match="refused"):
            gcsfs.open(server.put("log", b"history"), "a")
        assert server.get("log") == b"history"


def test_generic_functions_take_local_paths_too(bucket, tmp_path):
    for folder in (f"{tmp_path}/new", "gs://bucket/new"):
        gcsfs.generic_write("text", f"{folder}/a", makedirs=True)
        gcsfs.generic_write(b"\xff", f"{folder}/b")
        assert gcsfs.generic_glob(f"{folder}/*") == [f"{folder}/a", f"{folder}/b"]
        assert gcsfs.generic_read(f"{folder}/b") == b"\xff"
        with gcsfs.generic_open(f"{folder}/a") as file:
            assert file.read() == "text"
        assert gcsfs.is_gcs_path(folder) == (folder == "gs://bucket/new")
    with pytest.raises(FileNotFoundError, match="makedirs=True"):
        gcsfs.generic_write("text", tmp_path / "missing/a")


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(XlaDataError, match="not a gs:// URL"):
        gcsfs.rmtree(tmp_path)
    with pytest.raises(XlaDataError, match="not a mode"):
        gcsfs.open("gs://bucket/a", "rw")
    with pytest.raises(XlaDataError, match="give str, bytes or a file"):
        gcsfs.write("gs://bucket/a", 3)


def test_listed_names_are_literal_and_rmtree_leaves_no_placeholder():
    with gcs.server() as server:
        for name in ["d/", "d/a[1]", "d/a1", "d/e/", "d/e/f/", "d2/"]:
            server.put(name, b"")
        assert gcsfs.generic_glob("gs://bucket/d/a[1]") == ["gs://bucket/d/a[1]"]
        gcsfs.rmtree("gs://bucket/d")
        assert server.names() == ["d2/"]


def test_listing_and_removal_include_hidden_and_temporary_folders():
    with gcs.server() as server:
        for name in ["d/_temporary/a", "d/.cache/b"]:
            server.put(name, b"x")
        assert [blob.isdir for blob in gcsfs.list("gs://bucket/d/")] == [True, True]
        gcsfs.rmtree("gs://bucket/d/**")
        assert server.names() == []


def test_the_appends_of_several_writers_are_all_kept():
    def append(writer):
        with gcsfs.open("gs://bucket/log", "a") as file:
            for line in range(3):
                file.write(f"{writer}{line}\n")
                file.flush()

    with gcs.server() as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(append, "abcd"))
        lines = server.get("log").decode().split()
    assert sorted(lines, key=lambda line: line[0]) == [w + n for w in "abcd" for n in "012"]


def test_an_edit_never_undoes_another_writers_upload():
    with gcs.server() as server:
        file = gcsfs.open(server.put("file", b"old"), "r+")
        file.write("x")
        server.put("file", b"theirs")
        with pytest.raises(XlaDataError, match="Another writer"):
            file.close()
        assert server.get("file") == b"theirs"


def test_a_file_left_open_is_uploaded_or_else_the_process_fails():
    code = """
from xla_data.compat import gcsfs
gcsfs.open("gs://bucket/dropped", "w").write("a")
gcsfs.open("gs://bucket/refused", "w").write("b")
kept = gcsfs.open("gs://bucket/kept", "w")
kept.write("c")
"""
    with gcs.server() as server:
        server.fail(403, on="begin", name="refused")
        result = run_python("-c", code, check=False)
        assert {name: server.get(name) for name in server.names()} == {
            "dropped": b"a",
            "kept": b"c",
        }
    assert result.returncode == 1
    assert "gs://bucket/refused was not written" in result.stderr
    assert "Traceback" not in result.stderr
