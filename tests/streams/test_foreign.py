"""Other people's iterables: their own states, Hugging Face's streams, replay, and ranks."""

import itertools
import json
import random
from datetime import timedelta

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import xla_data as xd
from tests.support.fresh import run_reporting

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def own_share(values):
    worker = get_worker_info()
    return list(values)[worker.id :: worker.num_workers] if worker else list(values)


class OwnIterator(IterableDataset):
    def __iter__(self):
        self.values, self.at = own_share(range(9)), 0
        return self

    def __next__(self):
        if self.at == len(self.values):
            raise StopIteration
        self.at += 1
        return self.values[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class CountsEpochs(IterableDataset):
    epoch = at = 0

    def __iter__(self):
        values = own_share(range(9))
        while self.at < len(values):
            self.at += 1
            yield 10 * self.epoch + values[self.at - 1]
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.epoch, self.at = state["epoch"], state["at"]


class ResumesOnce(OwnIterator):
    """Its state at the end of an epoch would make the next one empty."""

    first = at = 0

    def __iter__(self):
        self.at, self.first = self.first, 0
        for value in own_share(range(9))[self.at :]:
            self.at += 1
            yield value

    def load_state_dict(self, state):
        self.first = self.at = state["at"]


class ShufflesGlobally(IterableDataset):
    def __iter__(self):
        values = own_share(range(9))
        while values:
            yield values.pop(random.randrange(len(values)))


def values_of(batch):
    return (batch["x"] if isinstance(batch, dict) else batch).tolist()


def assert_resumes_everywhere(make, stride=1):
    """Compares the rest of three epochs, from states within, at the end of and between two."""
    reference, epochs, stops = make(), [], []
    for epoch in range(3):
        epochs.append([])
        stops.append((epoch, 0, reference.state_dict(), random.getstate()))
        for step, batch in enumerate(reference, 1):
            epochs[-1].append(values_of(batch))
            stops.append((epoch, step, reference.state_dict(), random.getstate()))
    reference.close()
    for epoch, step, state, generator in stops:
        if epoch < 2 and (epoch or step) and (step % stride == 0 or step == len(epochs[epoch])):
            with make() as resumed:
                random.setstate(generator)
                resumed.load_state_dict(json.loads(json.dumps(state)))
                rest = [list(map(values_of, resumed)) for _ in range(epoch, 3)]
            assert rest == [epochs[epoch][step:], *epochs[epoch + 1 :]], (epoch, step)
    return epochs


@pytest.mark.parametrize("workers", [{}, PERSISTENT])
@pytest.mark.parametrize("kind", [OwnIterator, CountsEpochs, ResumesOnce, ShufflesGlobally])
def test_an_iterable_resumes_within_and_between_epochs(kind, workers):
    stride = 4 if workers else 1
    epochs = assert_resumes_everywhere(lambda: xd.DataLoader(kind(), 2, **workers), stride)
    assert [sorted(x % 10 for batch in epoch for x in batch) for epoch in epochs] == [
        [*range(9)]
    ] * 3


def rows(values=range(40)):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"x": list(values)}).to_iterable_dataset(num_shards=4)


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class StatefulWrapper(Wrapper):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize(
    ("wrap", "shuffle", "options"),
    [
        (None, False, {}),
        (None, False, {"seed": 0}),
        (None, True, {"seed": 0}),
        (None, True, {"seed": 0, "num_workers": 2}),
        (StatefulWrapper, False, {}),
        (StatefulWrapper, True, {"seed": 0}),
    ],
)
def test_a_hugging_face_stream_loses_no_row_in_any_epoch(wrap, shuffle, options):
    def make():
        stream = rows().shuffle(seed=0, buffer_size=8) if shuffle else rows()
        return xd.DataLoader(wrap(stream) if wrap else stream, 6, **options)

    epochs = assert_resumes_everywhere(make, stride=4)
    assert [sorted(itertools.chain(*epoch)) for epoch in epochs] == [[*range(40)]] * 3
    assert (epochs[0] != epochs[1]) == shuffle


def test_an_epoch_that_the_user_gave_a_hugging_face_stream_stays():
    stream = rows().shuffle(seed=0)
    stream.set_epoch(7)
    expected = [row["x"] for row in stream]
    assert values_of(next(iter(xd.DataLoader(stream, 40, seed=0)))) == expected


@pytest.mark.parametrize("make", [Wrapper, rows])
def test_a_state_is_refused_on_other_data(make):
    saved, resumed = xd.DataLoader(make(range(40)), 4), xd.DataLoader(make(range(39, -1, -1)), 4)
    list(itertools.islice(saved, 3))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(xd.XlaDataError, match="gives other samples"):
        next(iter(resumed))


def test_another_augmentation_is_not_other_data():
    def augmented():
        noise = random.Random()
        return xd.DataLoader(Wrapper([{"x": x, "noise": noise.random()} for x in range(8)]), 2)

    saved, resumed = augmented(), augmented()
    list(itertools.islice(saved, 3))
    resumed.load_state_dict(saved.state_dict())
    assert list(map(values_of, resumed)) == [[6, 7]]


def test_a_state_dict_that_wants_arguments_is_left_alone():
    class ForAnotherLoader(StatefulWrapper):
        def state_dict(self, samples_seen):
            raise AssertionError

    assert_resumes_everywhere(lambda: xd.DataLoader(ForAnotherLoader(range(4)), 2))


@pytest.mark.parametrize("options", [{}, {"seed": 1}, PERSISTENT])
def test_a_wrapped_stream_gets_a_new_shuffle_in_each_epoch_and_resumes(tmp_path, options):
    with xd.TFRecordWriter(tmp_path / "records") as writer:
        for x in range(24):
            writer.write({"x": x})

    def make():
        torch.manual_seed(0)
        stream = xd.TFRecordStream(tmp_path / "records", {"x": xd.Int64()}, shuffle=True)
        return xd.DataLoader(Wrapper(stream), 6, **options)

    reference = make()
    epochs = [list(map(values_of, reference)) for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert [sorted(itertools.chain(*epoch)) for epoch in epochs] == [[*range(24)]] * 2
    batches = iter(reference)
    next(batches)
    with make() as resumed, reference:
        resumed.load_state_dict(reference.state_dict())
        assert list(map(values_of, resumed)) == list(map(values_of, batches))


def test_ranks_without_a_process_group_compare_their_samples(monkeypatch, tmp_path):
    def read(dataset, rank):
        loader = xd.DataLoader(dataset, global_batch_size=4, rank=rank, world_size=2)
        return list(map(values_of, loader))

    from datasets.distributed import split_dataset_by_node

    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path))
    monkeypatch.setattr("xla_data._torch_compat.rank_agreement._ARRIVAL", timedelta())
    same, alone = Wrapper(range(8)), Wrapper(range(10, 18))
    assert [read(same, 0), read(same, 1)] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    read(Wrapper(range(0, 16, 2)), 0)
    for other in (Wrapper(range(1, 16, 2)), Wrapper(range(14, -1, -2)), alone, alone):
        with pytest.raises(xd.XlaDataError, match=r"batch_size in its place.*same_on_all_ranks"):
            read(other, 1)
    with pytest.raises(xd.XlaDataError, match="split_dataset_by_node"):
        read(split_dataset_by_node(rows(), 1, 2), 1)
    alone.same_on_all_ranks = True
    assert read(alone, 1) == [[12, 13], [16, 17]]

    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / "another host"))
    assert read(same, 1) == [[2, 3], [6, 7]]
    monkeypatch.setattr("xla_data._torch_compat.rank_agreement.find_rank", lambda: (1, 2))
    with pytest.raises(xd.XlaDataError, match="no other rank on this host"):
        read(same, 1)


def test_two_processes_compare_their_samples_and_gather_their_states(tmp_path):
    found = run_reporting("-m", "tests.streams.two_ranks", tmp_path)
    assert sorted(found["same 0"] + found["same 1"]) == list(range(32))
    for rank in range(2):
        for case in ("sharded", "shuffled"):
            assert "read other samples" in found[f"{case} {rank}"]
    assert found["resumed 0"] == found["resumed 1"] == found["uninterrupted 0"]
