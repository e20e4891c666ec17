"""`select`, `split`, `filter`, `concat` and torch's wrappers, against plain lists."""

import io
import itertools
import json
import os
import pickle
import random
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, default_collate, random_split

import xla_data as xd
from tests.support import gcs
from tests.support.shards import FEATURES, ids, loaded_ids, record, shards, upload, write
from xla_data._ops.rng import NO_EPOCH

COUNT = 120


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("operations"), shards([50, 30, 40]))


@pytest.fixture(scope="module")
def records(folder):
    return xd.TFRecordDataset(folder, FEATURES)


def is_even(sample):
    return sample["id"] % 2 == 0


def by_file(folder):
    return [xd.TFRecordDataset(path, FEATURES) for path in sorted(folder.iterdir())]


def seeded_split(dataset):
    return random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))[0]


OPERATIONS = {
    "slice": lambda data: data.select(slice(2, None, 2)),
    "list": lambda data: data.select(random.Random(0).sample(range(len(data)), len(data))),
    "split": lambda data: data.split([0.8, 0.2], seed=1)[0],
    "filter": lambda data: data.filter(is_even, num_workers=0),
    "concat": lambda data: xd.concat(data.split([0.5, 0.5])[::-1]),
    "Subset": lambda data: Subset(data, range(10, len(data))),
    "random_split": seeded_split,
    "a + b": lambda data: data.select(range(60, len(data))) + data.select(range(60)),
}
each_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def one_by_one(dataset):
    return [int(dataset[index]["id"]) for index in range(len(dataset))]


@settings(max_examples=40)
@given(data=st.data())
def test_any_chain_of_operations_reads_as_it_does_on_a_list(records, folder, data):
    dataset, expected = records, list(range(COUNT))
    for _ in range(3):
        step = data.draw(st.sampled_from(["slice", "indices", "Subset", "concat", "map"]))
        if step == "slice":
            part = data.draw(st.slices(len(expected)))
            dataset, expected = dataset.select(part), expected[part]
        elif step == "concat":
            other, values = data.draw(
                st.sampled_from(
                    [
                        (dataset, expected),
                        (by_file(folder)[1], list(range(50, 80))),
                        ([{"id": torch.tensor(-1)}], [-1]),
                    ]
                )
            )
            dataset, expected = xd.concat([other, dataset]), values + expected
        elif step == "map":
            dataset = dataset.map(dict)
        elif expected:
            places = data.draw(st.lists(st.integers(-len(expected), len(expected) - 1)))
            subset = xd.as_dataset(Subset(dataset, places))
            dataset = subset if step == "Subset" else dataset.select(places)
            expected = [expected[place] for place in places]
    assert ids(pickle.loads(pickle.dumps(dataset))) == expected
    if expected:
        assert loaded_ids(xd.DataLoader(dataset, 7, num_workers=0)) == expected
        shuffled = xd.DataLoader(dataset, 7, shuffle=True, num_workers=0)
        assert sorted(loaded_ids(shuffled)) == sorted(expected)


@pytest.mark.parametrize("length", [1, 7, 1000, 200_003])
def test_the_parts_of_a_split_are_disjoint_complete_and_of_their_sizes(length):
    fractions = [0.7, 0.0, 0.299, 0.001]
    parts = [part.read(range(len(part))) for part in Numbers(length).split(fractions, seed=3)]
    parts = [part["id"].tolist() if len(part) else [] for part in parts]
    assert sorted(itertools.chain(*parts)) == list(range(length))
    assert all(abs(len(p) - share * length) <= 1 for p, share in zip(parts, fractions, strict=True))


class Numbers(xd.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def read(self, indices):
        return {"id": indices}


def held_out(length, seed):
    part = Numbers(length).split([0.9, 0.1], seed=seed)[1]
    return part.read(range(len(part)))["id"].numpy()


def test_a_split_is_random_and_follows_its_seed():
    first, second = held_out(500_000, 0), held_out(500_000, 1)
    assert 4600 < len(np.intersect1d(first, second)) < 5400
    for classes in first // 5000, first % 100:  # Sorted data, and interleaved data.
        assert 350 < np.bincount(classes).min() <= np.bincount(classes).max() < 650


def test_a_split_is_the_same_in_every_release():
    assert held_out(50, 0).tolist() == [5, 18, 30, 34, 38]
    assert held_out(10**6, 7)[::25_000].tolist() == [9, 251264, 501152, 750215]


def test_a_split_of_ten_billion_samples_needs_no_list_of_them():
    train, test = Numbers(10**10).split([0.999, 0.001])
    assert (len(train), len(test)) == (9_990_000_000, 10_000_000)
    assert 0.999 * 10**10 < test[-1]["id"] < 10**10
    assert len(pickle.dumps(train)) < 1000


@each_operation
def test_a_job_resumes_exactly_on_another_world_size(records, operation):
    def steps(world_size, state=None, stop=None):
        found = []
        for rank in range(world_size):
            loader = xd.DataLoader(
                operation(records),
                **{"global_batch_size": 12, "shuffle": True, "drop_last": True, "seed": 0},
                **{"rank": rank, "world_size": world_size, "num_workers": 0},
            )
            if state:
                loader.load_state_dict(state)
            found.append([batch["id"].tolist() for batch in itertools.islice(loader, stop)])
        merged = [sorted(itertools.chain(*step)) for step in zip(*found, strict=True)]
        return merged, json.loads(json.dumps(loader.state_dict()))

    before, state = steps(4, stop=2)
    assert before + steps(3, state)[0] == steps(1)[0]


@pytest.mark.parametrize(
    "other",
    [
        lambda data: data.select(range(1, 61)),
        lambda data: data.split([0.5, 0.5], seed=1)[0],
        lambda data: data.split([0.5, 0.5])[1],
    ],
)
def test_a_state_is_refused_on_another_part(records, other):
    state = xd.DataLoader(records.split([0.5, 0.5])[0], 4).state_dict()
    with pytest.raises(xd.XlaDataError):
        xd.DataLoader(other(records), 4).load_state_dict(state)


@pytest.mark.parametrize("name", [*OPERATIONS, "files"])
def test_batches_that_are_read_together_equal_those_read_apart(records, folder, name):
    dataset = xd.concat(by_file(folder)) if name == "files" else OPERATIONS[name](records)
    dataset, batches = xd.as_dataset(dataset), [[5, 50, 1], [7], [58, 0]]
    together = dataset._batches(list(map(np.array, batches)), NO_EPOCH)
    assert dataset._reads_many
    assert [batch["id"].tolist() for batch in together] == [ids(dataset, at) for at in batches]


def test_files_with_the_same_features_concatenate_into_one_parse(folder, monkeypatch):
    dataset, wanted = xd.concat(by_file(folder)[::-1]), [119, 0, 45, 70, 39, 40]
    assert dataset.read(wanted)["id"].tolist() == [49, 80, 55, 0, 119, 50]
    monkeypatch.setattr(xd.TFRecordDataset, "_read", None)
    assert dataset.read(wanted)["id"].tolist() == [49, 80, 55, 0, 119, 50]


@each_operation
@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_batches_are_read_whole_on_threads(records, operation, collate_fn, monkeypatch):
    dataset = operation(records)
    expected = one_by_one(dataset)
    monkeypatch.setattr(xd.TFRecordDataset, "_samples", None)
    loader = xd.DataLoader(dataset, 16, num_workers=1, collate_fn=collate_fn)
    assert loaded_ids(loader) == expected
    assert loader.stats()["executor"] == "thread"


@pytest.mark.parametrize("name", [*OPERATIONS, "files"])
def test_an_error_names_the_file_and_the_record(tmp_path, name):
    write(tmp_path, shards([50, 30, 40]))
    records = xd.TFRecordDataset(tmp_path, FEATURES)
    dataset = xd.concat(by_file(tmp_path)) if name == "files" else OPERATIONS[name](records)
    number = next(number for number in one_by_one(dataset) if 50 <= number < 80)
    place = f"train-00001.tfrecord, record {number - 50}"

    fussy = xd.as_dataset(dataset).map(lambda sample: 1 // (int(sample["id"]) - number))
    with pytest.raises(ZeroDivisionError) as caught:
        list(xd.DataLoader(fussy, 8, num_workers=0))
    assert place in "".join(traceback.format_exception(caught.value))

    if name != "filter":  # It would meet the damage first.
        files = shards([50, 30, 40])
        damaged = record(number)[:-1] + bytes([record(number)[-1] ^ 1])
        write(
            tmp_path, {name: data.replace(record(number), damaged) for name, data in files.items()}
        )
        records = xd.TFRecordDataset(tmp_path, FEATURES)
        dataset = xd.concat(by_file(tmp_path)) if name == "files" else OPERATIONS[name](records)
        with pytest.raises(xd.XlaDataError, match=place):
            list(xd.DataLoader(dataset, 8, num_workers=0))


@pytest.mark.parametrize("name", ["concat", "random_split"])
def test_ranks_download_a_remote_dataset_once_between_them(tmp_path, name):
    files = shards([100] * 4, padding=10_000)
    with gcs.server() as server:
        url, seen = upload(server, files), []

        def opened(host):
            cache = xd.FileCache(tmp_path / host)
            options = {"index_dir": tmp_path / "indexes", "storage_options": {"token": "anon"}}
            return OPERATIONS[name](xd.TFRecordDataset(url, FEATURES, cache=cache, **options))

        expected = ids(opened("indexer"))
        before = server.bytes_sent
        for rank in range(4):
            ranks = {"rank": rank, "world_size": 4, "global_batch_size": 16}
            seen += loaded_ids(xd.DataLoader(opened(str(rank)), shuffle=True, seed=0, **ranks))
        assert sorted(seen) == sorted(expected)
        assert server.bytes_sent - before < 1.3 * sum(map(len, files.values()))


def test_unlike_datasets_concatenate_as_their_samples_collate():
    pairs = [(torch.ones(2), 1), (torch.ones(2), 2)]
    mapped = xd.as_dataset([(torch.zeros(2), 3)]).map(lambda batch: batch, batched=True)
    ((inputs, labels),) = xd.DataLoader(xd.concat([pairs, mapped]), 3, num_workers=0)
    assert (inputs[:, 0].tolist(), labels.tolist()) == ([1, 1, 0], [1, 2, 3])
    (batch,) = xd.DataLoader(xd.concat([Numbers(1), [{"id": 5, "x": b"x"}]]), 2, num_workers=0)
    assert (batch["id"].tolist(), batch["x"]) == ([0, 5], [None, b"x"])


def test_records_of_other_features_concatenate_with_their_own(folder):
    narrow = xd.TFRecordDataset(folder, {"id": xd.Int64(), "pad": xd.Bytes()})
    batch = xd.concat([by_file(folder)[0], narrow]).read([50, 1])
    assert (batch["id"].tolist(), batch["pad"]) == ([0, 1], [b"", None])


def test_a_subclass_of_subset_keeps_its_own_way_of_reading(records):
    class Negated(Subset):
        def __getitems__(self, indices):
            return [{"id": -sample["id"]} for sample in super().__getitems__(indices)]

    dataset = ConcatDataset([Subset(records, [1]), records.select([2])])
    assert loaded_ids(xd.DataLoader(Negated(dataset, [1, 0]), 2, num_workers=0)) == [-2, -1]


@pytest.mark.parametrize(
    "options",
    [{}, {"batched": True}, {"executor": "thread", "num_workers": 2}, {"num_workers": 0}],
)
def test_a_filter_is_evaluated_once_for_each_function_and_data(tmp_path, options, monkeypatch):
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / "host"))
    folder = write(tmp_path / "data", shards([100]))

    def kept(divisor):
        def is_multiple(sample):
            return sample["id"] % divisor == 0

        return ids(xd.TFRecordDataset(folder, FEATURES).filter(is_multiple, **options))

    assert kept(3) == list(range(0, 100, 3))
    with monkeypatch.context() as patch:
        patch.setattr("xla_data._ops.filter.parallel_map", None)
        assert kept(3) == list(range(0, 100, 3))
    assert kept(7) == list(range(0, 100, 7))
    write(folder, {"train-00000.tfrecord": b"".join(map(record, range(101, 1, -1)))})
    assert kept(3) == list(range(99, 1, -3))


def test_a_published_filter_serves_other_hosts_and_a_damaged_one_is_rebuilt(
    records, tmp_path, monkeypatch
):
    def evens():
        return ids(records.filter(is_even, index_dir=tmp_path / "shared", num_workers=0))

    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / "first"))
    assert evens() == list(range(0, COUNT, 2))
    (index,) = (tmp_path / "shared").iterdir()
    assert index.read_bytes() == (Path(__file__).parents[1] / "frozen/v1.filter").read_bytes()
    index.write_bytes(index.read_bytes()[:-1] + b"\xff")
    assert evens() == list(range(0, COUNT, 2))
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr("xla_data._ops.filter.parallel_map", None)
    assert evens() == list(range(0, COUNT, 2))


def test_a_filter_runs_in_other_processes_and_names_the_record_that_fails(records):
    here = os.getpid()
    assert len(records.filter(lambda sample: os.getpid() != here, num_workers=2)) == COUNT
    with pytest.raises(ZeroDivisionError) as caught:
        records.filter(lambda sample: 1 // (int(sample["id"]) - 52))
    assert "train-00001.tfrecord, record 2" in "".join(traceback.format_exception(caught.value))


def test_a_filter_shows_its_progress_on_a_terminal(records, monkeypatch):
    drawn = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "Filtering" in text and f"/{COUNT}" in text:
                drawn.set()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", Terminal())
    monkeypatch.setattr("xla_data._progress._QUIET_SECONDS", 0)
    kept = records.filter(
        lambda batch: batch["id"] * 0 + drawn.wait(20), batched=True, num_workers=0
    )
    assert len(kept) == COUNT


def noisy(sample, rng):
    return rng.random()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.split([0.5, 0.4]), "sum to 0.9, and must sum to 1"),
        (lambda data: data.split([100, 20]), "divide each size"),
        (lambda data: data.split([1.5, -0.5]), "fractions from 0 to 1"),
        (lambda data: data.split([float("nan"), 1]), "fractions from 0 to 1"),
        (lambda data: data.split(0.9), "a list of fractions"),
        (lambda data: data.split([1], seed=0.5), "seed"),
        (lambda data: data.select([0, COUNT]), "index 120 is out of range for 120"),
        (lambda data: data.select(range(10**15)), "out of range"),
        (lambda data: data.select([-COUNT - 1]), "out of range"),
        (lambda data: data.select([2**70]), "integers"),
        (lambda data: data.select([0.5]), "integers"),
        (lambda data: data.select([[0], [1, 2]]), "integers"),
        (lambda data: data.select(np.ones(COUNT, bool)), "flatnonzero"),
        (lambda data: data.select([5])[1], "index 1 is out of range for 1"),
        (lambda data: data.filter(lambda sample: False), "kept none of the 120"),
        (lambda data: data.filter(lambda batch: True, batched=True), "one bool for each"),
        (lambda data: data.filter("id > 3"), "needs a function"),
        (lambda data: data.map(noisy, random=True).filter(lambda x: x < 0.5), "before map"),
        (lambda data: xd.concat([]), "a list of datasets"),
        (lambda data: xd.concat(data), "a list of datasets"),
        (lambda data: xd.concat([data, iter([1])]), "no random access"),
        (lambda data: xd.bucket([[1], [1, 2]], [1, 2]).split([1]), "Apply bucket"),
    ],
)
def test_misuse_is_explained(records, call, message):
    with pytest.raises(xd.XlaDataError, match=message):
        call(records)
