"""Users' own datasets, other libraries' ones, and what reaches ours through their wrappers."""

import dataclasses
import random
import shutil
import traceback

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, random_split

import xla_data as xd
from tests.support.shards import FEATURES, ids, loaded_ids, record, write


@dataclasses.dataclass(frozen=True)
class Reading(xd.Dataset):
    """Returns whatever `make` does."""

    make: object
    split: str = "train"

    def __len__(self):
        return 12

    def read(self, indices):
        return self.make(indices)


FORMS = {
    "arrays": lambda at: {"id": at, "name": np.array([f"n{i}" for i in at])},
    "tensors": lambda at: {"id": torch.from_numpy(at), "name": [f"n{i}" for i in at]},
    "lists": lambda at: {"id": at.tolist(), "name": [f"n{i}" for i in at]},
    "samples": lambda at: [{"id": i, "name": f"n{i}"} for i in at],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_length_and_read_are_enough_for_everything(form, tmp_path):
    dataset = Reading(FORMS[form])
    assert (dataset[-1]["id"], dataset[-1]["name"]) == (11, "n11")
    for loader in xd.DataLoader(dataset, 5, num_workers=1), torch.utils.data.DataLoader(dataset, 5):
        *_, last = loader
        assert (last["id"].tolist(), last["name"]) == ([10, 11], ["n10", "n11"])
    odd = dataset.filter(lambda sample: sample["id"] % 2, num_workers=0)
    doubled = xd.concat([odd, dataset.select([0])]).map(lambda sample: {"id": 2 * sample["id"]})
    assert ids(xd.CachedDataset(doubled, tmp_path)) == [2, 6, 10, 14, 18, 22, 0]


def test_read_is_called_once_for_each_batch():
    calls = []
    dataset = Reading(lambda at: calls.append(at.tolist()) or {"id": at}).select(range(11, 3, -1))
    assert loaded_ids(xd.DataLoader(dataset, 4, num_workers=0)) == list(range(11, 3, -1))
    assert calls == [[11, 10, 9, 8], [7, 6, 5, 4]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda at: list(at[1:]), "Reading.read returned 3 rows for 4 indices"),
        (lambda at: {"x": at, "y": {"z": at[1:]}}, r"3 rows in column \['y'\]\['z'\] for 4"),
        (lambda at: {"x": 1}, "one int in column"),
        (lambda at: None, "returned NoneType"),
        (lambda at: (at, at), "dict of columns or a list"),
        (lambda at: {}, "no columns"),
    ],
)
def test_a_wrong_result_of_read_is_explained(make, message):
    with pytest.raises(xd.XlaDataError, match=message):
        list(xd.DataLoader(Reading(make), 4, num_workers=0))


def test_an_exception_in_read_keeps_its_type_and_names_the_samples():
    with pytest.raises(KeyError) as caught:
        Reading(lambda at: {}["x"]).select([7, 3]).read([0, 1])
    assert "Reading.read on samples [7, 3]" in "".join(traceback.format_exception(caught.value))


def test_a_class_without_read_is_explained():
    with pytest.raises(xd.XlaDataError, match="does not define read"):
        type("Mine", (xd.Dataset,), {"__len__": lambda self: 1})()[0]


@pytest.mark.parametrize("name", ["_samples", "_batch", "_order", "_origin", "_layout"])
def test_private_names_of_a_users_class_are_its_own(name):
    class Mine(xd.Dataset):
        def __init__(self):
            setattr(self, name, np.arange(8) * 2)

        def __len__(self):
            return 8

        def read(self, indices):
            return {"id": getattr(self, name)[indices]}

    with pytest.raises(xd.XlaDataError, match=f"Mine defines {name}.*another name"):
        Mine()


@pytest.fixture(scope="module")
def table():
    import datasets

    rows = range(30)
    columns = {
        "id": list(rows),
        "x": [row / 3 for row in rows],
        "flag": [row % 2 == 0 for row in rows],
        "text": [f"t{row}" for row in rows],
        "even": [[row, 1] for row in rows],
        "ragged": [[0.5] * (row % 3 + 1) for row in rows],
        "holes": [row if row % 4 else None for row in rows],
        "nested": [{"a": row, "b": [row]} for row in rows],
    }
    whole = datasets.Dataset.from_dict(columns).cast_column("id", datasets.Value("int16"))
    return datasets.concatenate_datasets([whole, whole])


VIEWS = {
    "plain": lambda table: table,
    "shuffled": lambda table: table.shuffle(0).select(range(40)),
    "torch": lambda table: table.shuffle(0).with_format("torch"),
    "numpy": lambda table: table.with_format("numpy"),
    "some": lambda table: table.with_format("torch", ["x", "even"], output_all_columns=True),
    "transform": lambda table: table.with_transform(lambda rows: {"id": [-i for i in rows["id"]]}),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_hugging_face_dataset_gives_the_values_of_its_own_rows(table, view):
    theirs, wanted = VIEWS[view](table), [31, 2, 4, 2, 39]
    rows, ours = [theirs[index] for index in wanted], xd.as_dataset(theirs)
    samples = ours.__getitems__(wanted)
    for row in *rows, *samples:
        if view == "numpy":  # A NumPy bool is as good as an array of no dimensions.
            row["flag"] = np.bool_(row["flag"])
    assert repr(samples) == repr(rows)
    (batch,) = xd.DataLoader(ours.select(wanted), 5, num_workers=0)
    assert repr(batch) == repr(next(iter(xd.DataLoader(xd.as_dataset(rows), 5, num_workers=0))))


def test_a_hugging_face_dataset_is_not_read_row_by_row(table, monkeypatch):
    theirs, keys = table.with_format("torch", ["id", "text", "even", "ragged"]), []
    read = type(theirs)._getitem
    monkeypatch.setattr(type(theirs), "_getitem", lambda *a: keys.append(a[1]) or read(*a))
    assert len(loaded_ids(xd.DataLoader(xd.as_dataset(theirs), 30, num_workers=0))) == 60
    assert 0 < len(keys) <= 5


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Batching(xd.Dataset):
    __init__, __len__ = Wrapper.__init__, Wrapper.__len__

    def read(self, indices):
        return self.inner.read(indices)


WRAPPERS = {
    "none": lambda data: data,
    "Subset": lambda data: Subset(data, range(12)),
    "random_split": lambda data: random_split(data, [1.0], torch.Generator().manual_seed(0))[0],
    "a + b": lambda data: data + data,
    "a user's": Wrapper,
    "a user's, in Subset": lambda data: Subset(Wrapper(data), range(12)),
    "a user's, in concat": lambda data: xd.concat([Wrapper(data), Wrapper(data)]),
    "a user's, in mix": lambda data: xd.mix([Wrapper(data), data], [1, 1]),
    "a user's read": Batching,
}


def noise():
    return xd.as_dataset(range(12)).map(lambda sample, rng: rng.random(), random=True)


def two_epochs(loader):
    return [torch.cat(list(loader)).tolist() for _ in range(2)]


@pytest.mark.parametrize("name", WRAPPERS)
def test_seed_and_epoch_reach_a_random_map_through_any_wrapper(name):
    def drawn(seed, **workers):
        return two_epochs(xd.DataLoader(WRAPPERS[name](noise()), 4, seed=seed, **workers))

    first, second = drawn(0, num_workers=0)
    numbers = [*first, *second, *drawn(1, num_workers=0)[0]]
    assert len(set(numbers)) == len(numbers)
    for executor in "thread", "process":
        assert drawn(0, num_workers=2, executor=executor) == [first, second]


@pytest.mark.parametrize("name", WRAPPERS)
def test_numbers_are_fresh_where_nobody_sets_an_epoch(name):
    dataset = WRAPPERS[name](noise())
    for loader in torch.utils.data.DataLoader, xd.DataLoader:
        first, second = two_epochs(loader(dataset, 4, num_workers=0))
        assert len({*first, *second}) == 2 * len(first)


@pytest.mark.parametrize("persistent", [False, True])
def test_torchs_workers_draw_afresh_until_an_epoch_is_set(persistent):
    def loader_of(dataset):
        return torch.utils.data.DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent)

    first, second = two_epochs(loader_of(noise()))
    assert len({*first, *second}) == 24
    loader, epochs = loader_of(noise()), []
    for epoch in 0, 1:
        loader.dataset.set_epoch(epoch)
        epochs.append(torch.cat(list(loader)).tolist())
    assert epochs == two_epochs(xd.DataLoader(noise(), 4, seed=0, num_workers=0))


def test_two_views_of_a_sample_differ():
    class Views(Wrapper):
        def __getitem__(self, index):
            return self.inner[index], self.inner[index]

    left, right = next(iter(xd.DataLoader(Views(noise()), 12, seed=0, num_workers=0)))
    assert (left != right).all()


class Augmenting(torch.utils.data.Dataset):
    epoch = None

    def __len__(self):
        return 8

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch + (torch.rand(()).item() + np.random.rand() + random.random()) / 3


def test_a_foreign_dataset_inside_ours_gets_the_epoch_and_seeded_generators():
    def drawn(workers):
        mapped = xd.as_dataset(Augmenting()).map(float)
        return two_epochs(xd.DataLoader(mapped, 4, seed=0, num_workers=workers))

    first, second = drawn(0)
    assert [int(number) for number in first + second] == [0] * 8 + [1] * 8
    assert len({round(number % 1, 9) for number in first + second}) == 16
    assert drawn(2) == [first, second]


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, values):
        self.paths, self.memo = [folder / f"{place}.txt" for place in range(len(values))], {}
        for path, value in zip(self.paths, values, strict=True):
            path.write_text(str(value))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.memo[index] = int(self.paths[index].read_text())
        return self.memo[index]


def hugging_face(folder, values):
    import datasets

    return datasets.Dataset.from_dict({"id": values})


def records(folder, values):
    write(folder, {"part": b"".join(map(record, values))})
    return xd.TFRecordDataset(folder, FEATURES)


HOLDERS = {
    "list": lambda folder, values: values,
    "tensors": lambda folder, values: TensorDataset(torch.tensor(values)),
    "Subset": lambda folder, values: Subset(list(range(40)), values),
    "array in a class": lambda folder, values: Wrapper(np.array(values)),
    "array in one of ours": lambda folder, values: Batching(xd.as_dataset(np.array(values))),
    "mapped": lambda folder, values: xd.as_dataset(values).map(lambda x: x + random.random()),
    "files": Files,
    "Hugging Face": hugging_face,
    "records": records,
    "wrapped records": lambda folder, values: Wrapper(records(folder, values)),
    "Subset of records": lambda folder, values: Subset(records(folder, range(40)), values),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_state_resumes_on_a_copy_of_its_data_and_on_no_other(tmp_path, name):
    def loader(folder, values):
        (tmp_path / folder).mkdir()
        return xd.DataLoader(HOLDERS[name](tmp_path / folder, values), 4, seed=0, num_workers=0)

    original = loader("original", list(range(40)))
    next(iter(original))
    state = original.state_dict()
    shutil.rmtree(tmp_path / "original")
    copy = loader("copy", list(range(40)))
    copy.load_state_dict(state)
    assert len(list(copy)) == 9
    with pytest.raises(xd.XlaDataError):
        loader("other", list(range(39, -1, -1))).load_state_dict(state)
