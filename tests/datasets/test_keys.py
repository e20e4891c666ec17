"""A dataset's key changes with anything that could change a sample, and with nothing else."""

import argparse
import functools
import os
import pathlib
import socket
import sqlite3
import threading
import types

import numpy as np
import pytest
import torch

import xla_data as xd
from tests.support import gcs
from xla_data._fingerprint.keys import storage_key


def key(dataset):
    return storage_key(xd.as_dataset(dataset))


class Holder:
    """Reads through `fn(self, index)`, so that each case needs no class of its own."""

    def __init__(self, fn, **attributes):
        self.fn = fn
        vars(self).update(attributes)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.fn(self, index)


def write(path, text):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    before = path.stat().st_mtime_ns if path.exists() else 0
    path.write_text(text)
    os.utime(path, ns=(0, max(before + 1, path.stat().st_mtime_ns)))


def read(path):
    return pathlib.Path(path).read_text()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LABELS", "data/1.txt")
    for index in range(4):
        write(f"data/{index}.txt", "abcd")
    write("data/1.png", "image")
    write("images/1.txt", "image")


class Opens(xd.Dataset):
    root = "data"

    def __len__(self):
        return 4

    def read(self, indices):
        return [read(f"{self.root}/{index}.txt") for index in indices]


def with_default(index, table="data/1.txt"):
    return read(table)[index]


def with_numpy(paths):
    return Holder(lambda self, i: read(self.paths[i]), paths=np.array(paths))


def with_pandas(paths):
    frame = pytest.importorskip("pandas").DataFrame({"path": paths})
    return Holder(lambda self, i: read(self.frame.path[i]), frame=frame)


def with_hugging_face(paths):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"path": paths})
    return xd.as_dataset(rows).map(lambda row: read(row["path"]))


PATHS = [f"data/{index}.txt" for index in range(4)]
NAMING_FILES = {
    "attribute": lambda: Holder(lambda self, i: read(self.path)[i], path="data/1.txt"),
    "Path": lambda: Holder(lambda self, i: read(self.root / f"{i}.txt"), root=pathlib.Path("data")),
    "working directory": lambda: Holder(
        lambda self, i: read(f"{self.root}/data/{i}.txt"), root="."
    ),
    "template": lambda: Holder(lambda self, i: read(self.name.format(i)), name="data/{}.txt"),
    "f-string": lambda: Holder(lambda self, i: read(f"data/{i}.txt")),
    "joined constants": lambda: Holder(lambda self, i: read(os.path.join("data", "1.txt"))),
    "rows": lambda: Holder(lambda self, i: read(self.rows[i][0]), rows=[(p, 0) for p in PATHS]),
    "settings": lambda: Holder(
        lambda self, i: read(self.args.labels), args=argparse.Namespace(labels="data/1.txt")
    ),
    "named like an output": lambda: Holder(
        lambda self, i: read(f"{self.output_dir}/{i}.txt"), output_dir="data"
    ),
    "lines": lambda: Holder(
        lambda self, i: read(self.lines[i].strip()), lines=[f"{p}\n" for p in PATHS]
    ),
    "another suffix": lambda: Holder(
        lambda self, i: read(self.path.with_suffix(".txt")), path=pathlib.Path("data/1.png")
    ),
    "another folder": lambda: Holder(
        lambda self, i: read(self.path.replace("/images/", "/data/")),
        path=os.path.abspath("images/1.txt"),
    ),
    "environment": lambda: Holder(lambda self, i: read(os.environ["LABELS"])),
    "default": lambda: xd.as_dataset(range(4)).map(with_default),
    "partial": lambda: xd.as_dataset(range(4)).map(functools.partial(with_default, table=PATHS[1])),
    "paths, then a map": lambda: xd.as_dataset(PATHS).map(read),
    "paths, then a builtin": lambda: xd.as_dataset(PATHS).map(os.stat),
    "own read": Opens,
    "wrapped": lambda: torch.utils.data.Subset(Opens(), [1, 2]),
    "inside a wrapper": lambda: Holder(
        lambda self, i: self.inner[i], inner=Opens().select([1] * 4)
    ),
    "array": lambda: with_numpy(PATHS),
    "frame": lambda: with_pandas(PATHS),
    "Hugging Face": lambda: with_hugging_face(PATHS),
}


@pytest.mark.parametrize("name", NAMING_FILES)
def test_the_files_that_a_dataset_names_count(name):
    make = NAMING_FILES[name]
    before = key(used := make())
    used[1]
    write("train.log", "step 1")
    assert before is not None
    assert key(used) == key(make()) == before
    write("data/1.txt", "abce")
    assert key(make()) != before


def test_open_handles_count_by_their_files(request):
    h5py = pytest.importorskip("h5py")

    def keys(value):
        write("labels.txt", str(value) * 4)
        np.save("labels.npy", np.full(4, value))
        with h5py.File("labels.h5", "w") as file:
            file["y"] = np.full(value, value)
        np.savez("labels.npz", y=np.full(value, value))
        with (
            open("labels.txt") as text,
            h5py.File("labels.h5") as table,
            np.load("labels.npz") as npz,
        ):
            databases = [sqlite3.connect(name) for name in ("labels.db", ":memory:")]
            for database in databases:
                request.addfinalizer(database.close)
                database.executescript(f"drop table if exists t; create table t as select {value}")
            handles = [text, np.load("labels.npy", "r"), table, table["y"], npz, *databases]
            fn = lambda self, i: self.lock and use(self.handle)  # noqa: E731
            found = [key(Holder(fn, handle=each, lock=threading.Lock())) for each in handles]
            text.read(1)
            assert found == [
                key(Holder(fn, handle=each, lock=threading.Lock())) for each in handles
            ]
            return found

    use = repr
    first, second = keys(1), keys(2)
    assert None not in first
    assert not set(first) & set(second)


class Lazy:
    def __init__(self, log):
        self.path, self.log, self.file, self.memo, self.calls = "data/1.txt", log, None, {}, 0

    def __len__(self):
        return 4

    @functools.cached_property
    def size(self):
        return os.path.getsize(self.path)

    def __getitem__(self, index):
        self.calls += 1
        with open(self.log, "a") as log:
            log.write(f"{index}\n")
        if self.file is None:
            self.file = open(self.path)  # noqa: SIM115
        if index not in self.memo:
            self.memo[index] = os.pread(self.file.fileno(), 1, index % self.size)
        return self.memo[index]


def test_what_reading_leaves_behind_does_not_count():
    dataset = Lazy("data/reads.txt")
    before = key(dataset)
    assert [dataset[index] for index in range(4)] == [b"a", b"b", b"c", b"d"]
    assert key(dataset) == key(Lazy("elsewhere.txt")) == before
    dataset.file.close()
    write("data/1.txt", "x")
    assert key(dataset) != before


class Loaded:
    def __init__(self, labels):
        self.load(labels)

    def load(self, labels):
        self.labels = labels

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.load(f"{index}.npy"), self.labels[index]


def test_what_a_constructor_loads_is_no_memo():
    assert key(Loaded([0, 1, 2, 3])) != key(Loaded([0, 1, 2, 0]))


class PerProcess:
    def __init__(self, rank):
        self.fd, self.pid, self.rank = os.open("data/1.txt", os.O_RDONLY), os.getpid(), rank

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return os.pread(self.fd, 1, index), self.pid == os.getpid()


class ByRank(PerProcess):
    def __getitem__(self, index):
        return self.rank


def test_descriptors_and_ranks_count_only_by_what_they_give(request):
    datasets = [kind(rank) for kind in (PerProcess, ByRank) for rank in range(2)]
    request.addfinalizer(lambda: [os.close(each.fd) for each in datasets])
    keys = list(map(key, datasets))
    assert keys[0] == keys[1]
    assert keys[2] != keys[3]
    write("data/1.txt", "x")
    assert key(datasets[0]) != keys[0]


@pytest.mark.parametrize("holding", [tuple, lambda rows: dict(enumerate(rows))])
def test_a_rows_field_counts_whatever_its_name(holding):
    def key_of(texts):
        rows = holding([types.SimpleNamespace(output=text) for text in texts])
        return key(Holder(lambda self, i: self.rows[i], rows=rows))

    assert key_of("abab") == key_of("abab") != key_of("abba")


def test_words_that_happen_to_name_folders_do_not_count():
    words = {word: number for number, word in enumerate([".", "..", "data", *map(str, range(300))])}
    dataset = Holder(lambda self, i: self.sep.join(self.words), words=words, sep=".")
    before = key(dataset)
    write("data/1.txt", "other")
    assert key(dataset) == before


def test_a_tokenizer_counts_by_its_vocabulary_and_not_by_its_last_call():
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    def tokenized(vocabulary, **options):
        model = Tokenizer(models.WordLevel(vocabulary, unk_token="a"))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=model, pad_token="a", **options
        )
        return xd.as_dataset(["a", "b"]).map(
            lambda text: tokenizer(text, max_length=4, truncation=True, padding="max_length")
        )

    dataset = tokenized({"a": 0, "b": 1})
    before = key(dataset)
    dataset[0]
    assert key(dataset) == before != None  # noqa: E711
    assert key(tokenized({"a": 1, "b": 0})) != before
    assert key(tokenized({"a": 0, "b": 1}, padding_side="left")) != before


def test_objects_in_a_bucket_count():
    def fetch(self, index):
        with self.open(f"{self.root}/{index}") as file:
            return file.read()

    with gcs.server() as server:
        server.put("data/1", b"a")
        before = key(Holder(fetch, root="gs://bucket/data"))
        assert key(Holder(fetch, root="gs://bucket/data")) == before != None  # noqa: E711
        server.put("data/1", b"b")
        assert key(Holder(fetch, root="gs://bucket/data")) != before


def test_contents_that_cannot_be_known_have_no_key():
    def download(self, index):
        from urllib.request import urlopen

        return urlopen(f"{self.address}/{index}").read()

    assert key(Holder(download, address="http://127.0.0.1:9")) is None
    assert key(Holder(lambda self, i: next(self.rows), rows=(row for row in "abcd"))) is None
    with socket.socket() as server:
        assert key(Holder(lambda self, i: self.server.recv(i), server=server)) is None
        assert key(Holder(lambda self, i: i, server=server)) is not None
    pages = [{"url": "http://127.0.0.1:9/a", "file": "data/1.txt"}] * 4
    assert key(Holder(lambda self, i: read(self.pages[i]["file"]), pages=pages)) is not None
