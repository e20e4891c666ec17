"""What mix, pack, bucket and random maps must all keep: resume, workers and fetching ahead."""

import json
import pickle

import numpy as np
import pytest
import torch

import xla_data as xd
from xla_data._ops.foreign import ForeignDataset

FEATURES = {"input_ids": xd.Int64((None,))}


class Foreign(torch.utils.data.Dataset):
    def __len__(self):
        return 37

    def __getitem__(self, index):
        return {"input_ids": torch.arange(1 + index * 7 % 12) + 100 * index}


def jitter(sample, rng):
    return {**sample, "input_ids": sample["input_ids"] + int(rng.integers(1000))}


RECIPES = {
    "pack": lambda: xd.pack(Foreign(), 8),
    "concatenate": lambda: xd.pack(Foreign(), 8, mode="concatenate").map(jitter, random=True),
    "bucket": lambda: xd.bucket(Foreign(), [4, 12]).map(jitter, random=True),
    "mix of packs": lambda: xd.mix([xd.pack(Foreign(), 9), xd.pack([[1] * 70], 9)], [2, 1]),
    "schedule": lambda: xd.mix(
        [xd.pack(Foreign(), 9), xd.pack([[1] * 70], 9)], {0: [2, 1], 19: [0, 1], 45: [1, 3]}
    ).map(jitter, random=True),
    "bucket of a mix": lambda: xd.bucket(xd.mix([Foreign(), [[7, 8]] * 5], [3, 1]), [4, 12]),
}


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


def loaders(dataset, world_size, **options):
    options = {"shuffle": True, "seed": 3, "pad_last": True, "num_workers": 0, **options}
    return [
        xd.DataLoader(dataset, global_batch_size=8, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def real_rows(step):
    return [row for batch, mask in step for row in batch["input_ids"][mask].tolist()]


def epoch(ranks):
    return [real_rows(step) for step in zip(*ranks, strict=True)]


def test_resume_on_another_number_of_ranks_continues_with_the_next_batch(recipe):
    (loader,) = loaders(recipe(), 1)
    states, batches = [], []
    for _ in range(2):
        for item in loader:
            batches.append(real_rows([item]))
            states.append(json.dumps(loader.state_dict()))
    for stop, state in enumerate(states[: len(loader)], 1):
        ranks = loaders(recipe(), 4)
        for rank in ranks:
            rank.load_state_dict(json.loads(state))
        rest = epoch(ranks) + epoch(ranks)
        assert rest[: len(batches) - stop] == batches[stop:]


def test_a_pickled_copy_in_worker_processes_gives_the_same_batches(recipe):
    (loader,) = loaders(pickle.loads(pickle.dumps(recipe())), 1, num_workers=2, executor="process")
    assert epoch([loader]) == epoch(loaders(recipe(), 1))
    loader.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda n: xd.pack(Foreign(), 8 + n),
        lambda n: xd.bucket(Foreign(), [4 + n, 12]),
        lambda n: xd.mix([Foreign(), Foreign()], [1, 1], seed=n),
    ],
)
def test_a_state_of_another_layout_is_refused(make):
    (saved,), (other,) = loaders(make(0), 1), loaders(make(1), 1)
    with pytest.raises(xd.XlaDataError):
        other.load_state_dict(saved.state_dict())


class Watched(ForeignDataset):
    def _lookahead(self, upcoming):
        self.announced = upcoming(0).tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda source: xd.pack(source, 12),
        lambda source: xd.bucket(source, [4, 12]),
        lambda source: xd.mix([[{"input_ids": [-1]}], source], [1, 1]),
    ],
)
def test_a_source_hears_which_of_its_samples_are_coming(make):
    source = Watched([{"input_ids": [n + 1] * (1 + n % 9)} for n in range(40)])
    dataset, indices = make(source), np.array([11, 2, 3, 7])
    dataset._lookahead(lambda batch: indices)
    tokens = {int(token) for index in indices for token in dataset[index]["input_ids"]}
    assert {number + 1 for number in source.announced} == tokens - {0, -1}
