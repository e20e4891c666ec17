"""Sharding, padding and epochs."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

import xla_data as xd
from tests.loading.samples import Bulk, Counting, Noisy, Numbers, Ours, plain, roll, seed_everything


def indices(batches):
    return [(batch["index"] if isinstance(batch, dict) else batch).tolist() for batch in batches]


def ranks(dataset, world_size, **options):
    return [
        xd.DataLoader(dataset, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]


def joined(loaders):
    """The global batches: each rank's rows in turn."""
    steps = zip(*map(indices, loaders), strict=True)
    return [list(itertools.chain(*parts)) for parts in steps]


@pytest.mark.parametrize("make", [Ours, Numbers, Counting])
def test_global_batches_are_the_same_for_every_world_size(make):
    options = {"global_batch_size": 12, "shuffle": make is not Counting, "drop_last": True}
    found = [joined(ranks(make(50), world_size, **options)) for world_size in (1, 2, 3, 12)]
    assert all(batches == found[0] for batches in found)
    assert len(set(itertools.chain(*found[0]))) == 48


def test_ranks_agree_without_a_seed_however_their_generators_stand():
    loaders = []
    for rank in range(2):
        seed_everything(rank)
        options = {"shuffle": True, "rank": rank, "world_size": 2}
        loaders.append(xd.DataLoader(Ours(40), global_batch_size=8, **options))
    assert sorted(itertools.chain(*joined(loaders))) == list(range(40))


def test_an_unsharded_loader_without_a_seed_follows_torchs_generator():
    def order(seed):
        torch.manual_seed(seed)
        return indices(xd.DataLoader(Ours(40), 8, shuffle=True))

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("executor", ["auto", "thread", "process"])
@pytest.mark.parametrize("workers", [None, 0, 1, 3])
def test_workers_and_executor_change_nothing(executor, workers):
    def two_epochs(**options):
        with xd.DataLoader(Ours(23), 4, shuffle=True, seed=3, **options) as loader:
            return plain([list(loader), list(loader)])

    assert two_epochs(executor=executor, num_workers=workers) == two_epochs(num_workers=0)


class RarelyNoisy(Numbers):
    def __getitem__(self, index):
        return {"index": index, "noise": np.random.rand() if index == 13 else 0.0}


@pytest.mark.parametrize("make", [Noisy, RarelyNoisy, lambda n: data.Subset(Noisy(n), range(n))])
def test_a_seed_fixes_a_foreign_datasets_random_numbers_for_any_workers_and_ranks(make):
    def noise(world_size, **options):
        loaders = ranks(make(24), world_size, global_batch_size=6, shuffle=True, seed=1, **options)
        epochs = [list(zip(*loaders, strict=True)) for _ in range(2)]
        return [torch.cat([b["noise"] for step in epoch for b in step]) for epoch in epochs]

    seed_everything(0)
    first, second = noise(1)
    after = roll()
    seed_everything(0)
    assert after == roll(), "the loop's own generators were disturbed"
    assert set(first.flatten().tolist()) & set(second.flatten().tolist()) <= {0.0}
    assert plain(noise(2)) == plain(noise(1, num_workers=2)) == plain([first, second])


def test_a_seeded_loader_still_reads_whole_batches_through_getitems():
    def batches(workers):
        return list(xd.DataLoader(Bulk(8), 4, seed=0, num_workers=workers))

    assert all(batch[1].tolist() == [4] * 4 for batch in batches(0))
    assert plain(batches(0)) == plain(batches(2))


class Shuffling(data.IterableDataset):
    def __iter__(self):
        yield from np.random.permutation(24).tolist()


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"device": "cpu"}])
def test_ranks_agree_on_an_iterable_that_shuffles_itself(options):
    batches = joined(ranks(Shuffling(), 2, global_batch_size=4, **options))
    assert sorted(itertools.chain(*batches)) == list(range(24))


@pytest.mark.parametrize("make", [Ours, Numbers, Counting])
@pytest.mark.parametrize("length", [1, 8, 9, 15])
def test_pad_last_gives_each_sample_once_and_one_shape(make, length):
    seen = []
    for loader in ranks(make(length), 4, global_batch_size=8, pad_last=True):
        pairs = list(loader)
        assert len(pairs) == -(-length // 8)
        for batch, mask in pairs:
            (rows,) = indices([batch])
            assert (len(rows), mask.shape, mask.dtype) == (2, (2,), torch.bool)
            seen += itertools.compress(rows, mask)
    assert sorted(seen) == list(range(length))


def test_pad_last_pads_a_samplers_batches_too():
    loader = xd.DataLoader(Numbers(9), 2, sampler=[8, 3, 5], pad_last=True)
    assert [batch[mask].tolist() for batch, mask in loader] == [[8, 3], [5]]
    assert loader.stats()["samples"] == 3


@pytest.mark.parametrize("make", [Ours, Counting])
def test_a_short_sharded_batch_is_refused(make):
    with pytest.raises(xd.XlaDataError, match=r"2 of 8 .*drop_last.*pad_last"):
        list(xd.DataLoader(make(10), global_batch_size=8, rank=0, world_size=2))


def test_a_distributed_sampler_is_not_sharded_again(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    sampler = data.DistributedSampler(range(8), 2, 1, shuffle=False)
    assert indices(xd.DataLoader(Ours(8), 2, sampler=sampler)) == [[1, 3], [5, 7]]
    assert indices(xd.DataLoader(Ours(8), global_batch_size=4)) == [[2, 3], [6, 7]]
