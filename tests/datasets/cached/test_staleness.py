"""A changed source gets fresh samples or an error, never the old ones."""

import functools
import itertools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import xla_data as xd
from tests.datasets.cached.sources import Drifting, Rows, assert_same, everything, segments
from xla_data import XlaDataWarning

pytestmark = pytest.mark.filterwarnings("error::xla_data._errors.XlaDataWarning")


@pytest.mark.parametrize(("length", "version"), [(41, "a"), (40, "b"), (40, {"size": 2})])
def test_another_length_or_version_starts_afresh_and_deletes_nothing(tmp_path, length, version):
    xd.CachedDataset(Rows(), tmp_path, version="a").warmup()
    old = {path: path.read_bytes() for path in segments(tmp_path)}
    new = Rows(length, offset=100)
    with pytest.warns(XlaDataWarning, match="cached afresh"):
        assert_same(everything(xd.CachedDataset(new, tmp_path, version=version)), new.expected())
    assert old == {path: path.read_bytes() for path in old}
    with pytest.raises(xd.XlaDataError, match="several sources"):
        xd.CachedDataset(None, tmp_path)
    with pytest.raises(xd.XlaDataError, match="no cache of version 'c'"):
        xd.CachedDataset(None, tmp_path, version="c")
    if version != "a":
        assert xd.CachedDataset(None, tmp_path, version="a")[0]["y"] == 0
        assert xd.CachedDataset(None, tmp_path, version=version)[0]["y"] == 100


def test_the_key_covers_files_features_and_functions(tmp_path):
    def cached(first=0, dtype=torch.int64, factor=2):
        if first or not (tmp_path / "data.tfrecord").exists():
            with xd.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
                for value in range(first, first + 5):
                    writer.write({"x": value})
        records = xd.TFRecordDataset(tmp_path / "data.tfrecord", {"x": xd.Int64(dtype=dtype)})
        source = records.map(lambda sample: sample["x"] * factor)
        result = xd.CachedDataset(source, tmp_path / "cache", spot_check=False)
        assert_same(everything(result), everything(source))
        return result

    assert cached()._folder == cached()._folder
    for change in {"factor": 3}, {"dtype": torch.int32}, {"first": 1000}:
        with pytest.warns(XlaDataWarning, match="cached afresh"):
            cached(**change)


def corrected(labels):
    return [*labels[:777], labels[777] + 1, *labels[778:]]


class Labelled:
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.labels[index]


def as_table(labels):
    return pytest.importorskip("datasets").Dataset.from_dict({"y": labels})


@pytest.mark.parametrize(
    "holding",
    [
        list,
        Labelled,
        lambda labels: Labelled(np.array(labels)),
        lambda labels: torch.utils.data.TensorDataset(torch.tensor(labels)),
        lambda labels: torch.utils.data.Subset(Labelled(labels), range(999, 0, -1)),
        lambda labels: xd.as_dataset(range(1000)).map(lambda index: labels[index]),
        as_table,
        lambda labels: Labelled(as_table(labels)),
    ],
)
def test_one_corrected_label_starts_afresh(tmp_path, holding):
    labels = list(range(1000))
    everything(xd.CachedDataset(holding(labels), tmp_path))
    xd.CachedDataset(holding(list(labels)), tmp_path)
    new = holding(corrected(labels))
    with pytest.warns(XlaDataWarning, match="cached afresh"):
        cached = xd.CachedDataset(new, tmp_path)
    assert_same(everything(cached), [new[index] for index in range(len(new))])


def test_a_replaced_or_moved_image_starts_afresh(tmp_path):
    from torchvision import datasets, transforms

    def save(name, shade):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2 + shade, 2), shade).save(tmp_path / "images" / name)

    def check():
        source = datasets.ImageFolder(tmp_path / "images", transforms.PILToTensor())
        assert_same(everything(xd.CachedDataset(source, tmp_path / "cache")), list(source))

    for number in range(30):
        save(f"{number % 2}/{number}.bmp", number)
    check()
    check()
    save("1/13.bmp", 99)
    with pytest.warns(XlaDataWarning, match="cached afresh"):
        check()
    os.rename(tmp_path / "images/0/8.bmp", tmp_path / "images/1/8.bmp")
    with pytest.warns(XlaDataWarning, match="cached afresh"):
        check()


def test_a_source_that_is_changed_under_its_cache_is_an_error(tmp_path):
    cached = xd.CachedDataset(source := Labelled([1, 2]), tmp_path)
    source.labels = [1, 2]
    assert cached[0] == 1
    source.labels = [1, 3]
    for use in cached.warmup, lambda: cached[1], lambda: list(xd.DataLoader(cached)):
        with pytest.raises(xd.XlaDataError, match=r"Labelled\.labels was changed"):
            use()


def test_contents_that_cannot_be_known_need_a_version(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with xd.TFRecordWriter(tmp_path / "paths.tfrecord") as writer:
        writer.write({"path": str(tmp_path / "a.txt")})
    paths = xd.TFRecordDataset(tmp_path / "paths.tfrecord", {"path": xd.Bytes()})
    endless = (1 for _ in itertools.count())
    sources = {
        "its records name in 'path'": paths.map(lambda row: np.fromfile(row["path"], "u1").size),
        r"does not name, such as .*a\.txt": xd.as_dataset([f"{tmp_path}/a.txt 7"]).map(
            lambda line: np.fromfile(line.split()[0], "u1").size
        ),
        "generator": xd.as_dataset([0]).map(lambda _: next(endless)),
    }
    for number, (cause, source) in enumerate(sources.items()):
        with pytest.raises(xd.XlaDataError, match=f"{cause}.*Pass version="):
            xd.CachedDataset(source, tmp_path / str(number))
        assert xd.CachedDataset(source, tmp_path / str(number), version="1")[0] == 1


@pytest.mark.parametrize("stored", [range(40), [23]])
def test_opening_notices_a_change_that_the_key_cannot_see(tmp_path, stored):
    xd.CachedDataset(Drifting(), tmp_path).__getitems__(stored)
    same, changed = Drifting(), Drifting()
    xd.CachedDataset(same, tmp_path)
    with Drifting.drifted(), pytest.raises(xd.XlaDataError, match=r"stale.*version="):
        xd.CachedDataset(changed, tmp_path)
    assert 0 < len(same.take_calls()) <= 8
    assert 0 < len(changed.take_calls()) <= 8


def test_the_order_of_a_dicts_keys_is_no_change(tmp_path):
    everything(xd.CachedDataset([{"a": 1, "b": {2: 2, "c": 3}}] * 9, tmp_path))
    xd.CachedDataset([{"b": {"c": 3, 2: 2}, "a": 1}] * 9, tmp_path)
    with pytest.warns(XlaDataWarning, match="cached afresh"):
        xd.CachedDataset([{"b": {"c": 2, 2: 3}, "a": 1}] * 9, tmp_path)


class Rounded(Drifting):
    def sample(self, index):
        # Whether a real sum rounds differently depends on the CPU, so this stands in for one.
        return index + self.changed.is_set() + 1e-9 * torch.get_num_threads()


@pytest.mark.parametrize(("made", "filled", "opened"), [(2, 1, 2), (2, 2, 1), (3, 3, 2)])
def test_rounding_that_depends_on_torchs_threads_is_no_change(
    tmp_path, request, made, filled, opened
):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(made)
    cached = xd.CachedDataset(Rounded(5), tmp_path)
    torch.set_num_threads(filled)
    everything(cached)
    torch.set_num_threads(opened)
    xd.CachedDataset(source := Rounded(5), tmp_path)
    assert len(source.take_calls()) <= 8
    assert torch.get_num_threads() == opened
    with Drifting.drifted(), pytest.raises(xd.XlaDataError, match="stale"):
        xd.CachedDataset(Rounded(5), tmp_path)


def test_the_key_is_the_same_in_another_process(tmp_path):
    with xd.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
        writer.write({"x": 1})
    script = """if True:
        import os, threading, xla_data as xd
        NAMES = {"red", "green", "blue", "grey"}
        records = xd.TFRecordDataset("data.tfrecord", {"x": xd.Int64()})
        source = records.map(lambda sample: {name: sample["x"] for name in NAMES})
        xd.CachedDataset(source, "cache").warmup()

        class Own:
            def __init__(self):
                self.lock, self.file, self.names = threading.Lock(), open(records_file), NAMES
            def __len__(self):
                return 1
            def __getitem__(self, index):
                with self.lock:
                    return os.fstat(self.file.fileno()).st_size + len(self.names)

        records_file = "data.tfrecord"
        xd.CachedDataset(Own(), "own").warmup()
    """
    for seed in "12":
        settings = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=settings, check=True)
    assert len(segments(tmp_path / "cache")) == len(segments(tmp_path / "own")) == 1


def test_the_check_can_be_turned_off(tmp_path):
    source = Rows()
    for _ in "new", "full":
        cached = xd.CachedDataset(source, tmp_path, spot_check=False)
        assert source.take_calls() == []
        everything(cached)
        source.take_calls()


class Drawing(Rows):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def sample(self, index):
        return float(self.draw(index))


class ByEpoch(Labelled):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.labels[index] + self.epoch


def rarely(generator):
    return lambda _: generator.random() < 1e-9


RANDOM = {
    "noise": lambda: Drawing(lambda _: torch.rand(())),
    "rare": lambda: Drawing(lambda _: random.random() < 1e-9),
    "flip": lambda: Drawing(lambda _: np.random.random() < 0.5),
    "one index": lambda: Drawing(lambda index: index == 17 and torch.rand(())),
    "new generator": lambda: Drawing(lambda _: np.random.default_rng().random() < 0.1),
    "NumPy generator": lambda: Drawing(rarely(np.random.default_rng(0))),
    "RandomState": lambda: Drawing(rarely(np.random.RandomState(0))),
    "Random": lambda: Drawing(rarely(random.Random(0))),
    "map": lambda: xd.as_dataset([1, 2]).map(lambda value, rng: value, random=True),
    "set_epoch": lambda: ByEpoch([1, 2]),
    "wrapped map": lambda: Labelled(RANDOM["map"]()),
}


@pytest.mark.parametrize("spot_check", [True, False])
@pytest.mark.parametrize("name", RANDOM)
def test_a_random_source_is_refused_unless_it_is_frozen(tmp_path, name, spot_check):
    for _ in "new", "frozen":
        with pytest.raises(xd.XlaDataError, match=r"is random.*freeze=True"):
            xd.CachedDataset(RANDOM[name](), tmp_path, spot_check=spot_check)
        samples = everything(xd.CachedDataset(RANDOM[name](), tmp_path, freeze=True))
        assert everything(xd.CachedDataset(RANDOM[name](), tmp_path, freeze=True)) == samples


def test_a_source_seeded_by_index_is_not_random_and_our_seed_is_left_alone(tmp_path):
    source = Drawing(lambda index: (torch.manual_seed(index), torch.rand(()))[1])
    before = torch.get_rng_state()
    xd.CachedDataset(source, tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
