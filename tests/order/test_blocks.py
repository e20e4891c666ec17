"""The block order, through the loader, over a dataset that only claims to be remote."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xla_data as xd
from xla_data._order import tracks
from xla_data._order.blocks import BlockOrder
from xla_data._order.layout import BlockLayout
from xla_data._order.order import HOLE, OrderRequest

HOSTS, SHARDS, BLOCK = 8, 128, 8


class Remote(xd.Dataset):
    """Numbered documents in blocks of 8. It notes the blocks that it reads."""

    def __init__(self, blocks, first=0):
        self.blocks, self.first, self.touched = blocks, first, set()

    def __len__(self):
        return self.blocks * BLOCK

    def _samples(self, indices, rng_key):
        self.touched.update((indices // BLOCK).tolist())
        numbers = (self.first + indices).tolist()
        return [{"id": n, "input_ids": [n] * (1 + hash((n, 0)) % 16)} for n in numbers]

    def _fingerprint(self):
        return f"remote-{self.blocks}-{self.first}"

    def _layout(self):
        return BlockLayout(np.full(self.blocks, BLOCK), np.full(self.blocks, 1 << 16))

    def _shard_counts(self):
        return np.full(SHARDS, len(self) // SHARDS)


def order_of(counts, batch, seed=0, **options):
    counts = np.array(counts)
    return BlockOrder(
        BlockLayout(counts, 5000 * counts), OrderRequest(seed, True, batch, **options)
    )


def epoch_of(order, epoch=0):
    return order.take(epoch, np.arange(order.length))


@settings(max_examples=100, deadline=None)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=60).filter(sum),
    st.integers(1, 48),
    st.integers(-5, 2**64),
    st.booleans(),
)
def test_each_sample_comes_once_however_the_lanes_are_laid_out(counts, batch, seed, pad_last):
    indices = epoch_of(order_of(counts, batch, seed, pad_last=pad_last))
    assert sorted(indices[indices != HOLE]) == list(range(sum(counts)))
    assert HOLE not in indices[: sum(counts) // batch * batch if pad_last else None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracks, "_BLOCKS_PER_TABLE", 5)
        order = order_of(counts, batch, seed, pad_last=pad_last)
        backwards = np.arange(order.length)[::-3]
        assert (order.take(0, backwards) == indices[backwards]).all()


def test_seed_and_epoch_each_give_another_order():
    orders = [epoch_of(order_of([5] * 160, 8, seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert all((orders[a] == orders[b]).mean() < 0.05 for a in range(4) for b in range(a))


def test_a_ranks_batch_of_sorted_data_holds_the_classes_of_a_full_shuffle():
    order = order_of(([12] * 83 + [4]) * 128, 1024)
    orders = epoch_of(order), np.random.default_rng(0).permutation(order.length)
    ours, full = (np.mean([len(set(r)) for r in each.reshape(-1, 128) // 1000]) for each in orders)
    assert ours >= 0.85 * full


def test_a_twelfth_of_the_blocks_are_in_use_at_a_time():
    steps = (epoch_of(order_of([16] * 8192, 1024)) // 16).reshape(-1, 1024)
    first, last = np.full(8192, len(steps)), np.zeros(8192, int)
    for step, blocks in enumerate(steps):
        first[blocks], last[blocks] = np.minimum(first[blocks], step), step
    assert max(((first <= step) & (step <= last)).sum() for step in range(len(steps))) < 820


def test_a_host_lays_out_only_its_own_lanes():
    order = order_of(np.full(1 << 19, 3), 1024)
    order.take(0, np.arange(128))
    (table,) = order._tracks._recent.get(0, None).tables.values()
    assert len(table.blocks) < 1.01 * (1 << 19) / HOSTS


def ranks_of(dataset, world_size, **options):
    options = {"global_batch_size": 256, "seed": 0, "pad_last": True, "num_workers": 0, **options}
    return [
        xd.DataLoader(dataset, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]


OPERATIONS = {
    "select": lambda a, b: a.select(np.random.default_rng(0).permutation(len(a))),
    "split": lambda a, b: a.split([0.9, 0.1])[0],
    "concat": lambda a, b: xd.concat([a, b]),
    "pack": lambda a, b: xd.pack(a, 2),
    "concatenate": lambda a, b: xd.pack(a, 16, mode="concatenate"),
    "bucket": lambda a, b: xd.bucket(a, [2, 8, 16]),
    "bucket, in order": lambda a, b: xd.bucket(a, [2, 8, 16]),
    "mix": lambda a, b: xd.mix([a, b], [3, 2]),
    "bucket of a mix": lambda a, b: xd.bucket(xd.mix([a, b], [3, 2]), [8, 16]),
    "split of a mix": lambda a, b: xd.mix([a, b], [3, 2]).split([0.9, 0.1])[0],
    "mix of mixes": lambda a, b: xd.mix([xd.mix([a, b], [3, 2])], [1]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_hosts_together_read_each_block_about_once(name):
    parts = Remote(1024), Remote(256, first=10**6)
    dataset, downloads, seen = OPERATIONS[name](*parts), 0, set()
    for loader in ranks_of(dataset, HOSTS, shuffle="in order" not in name):
        for part in parts:
            part.touched.clear()
        for batch, mask in loader:
            for row in mask.nonzero().flatten().tolist():
                seen.update(np.asarray(batch["input_ids"][row]).tolist())
        downloads += sum(len(part.touched) for part in parts)
    both = "mix" in name or name == "concat"
    assert downloads <= 1.15 * (1024 + 256 * both)
    assert len(seen) >= (0.9 if "split" in name else 1) * BLOCK * (1024 + 256 * both) - 1


@pytest.mark.parametrize("small", [1, 5, 40])
def test_a_remote_mixture_keeps_its_weights_and_resumes_under_new_ones(small):
    def mixed(weights):
        return xd.mix([Remote(256), Remote(small, first=10**6)], weights)

    def ids(step):
        return [n for batch, mask in step for n in batch["id"][mask].tolist()]

    (first,) = ranks_of(mixed([3, 1]), 1, shuffle=True)
    epoch = [ids([item]) for item in first]
    assert all(sum(n >= 10**6 for n in rows) == 64 for rows in epoch[:-1])
    visits = Counter(n for rows in epoch for n in rows)
    assert len(visits) == BLOCK * (256 + small)
    repeats = [count for n, count in visits.items() if n >= 10**6]
    assert max(repeats) - min(repeats) <= max(3, min(repeats) // 10)
    assert sum(count - 1 for n, count in visits.items() if n < 10**6) < 64

    (loader,) = ranks_of(mixed([3, 1]), 1, shuffle=True)
    batches = iter(loader)
    next(batches), next(batches)
    ranks = ranks_of(mixed({0: [3, 1], 768: [1, 1]}), 4, shuffle=True)
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    rest = [ids(step) for step in zip(*ranks, strict=True)]
    assert rest[0] == epoch[2]
    assert all(sum(n >= 10**6 for n in rows) == 128 for rows in rest[1:-1])
    large = [n for rows in epoch[:2] + rest for n in rows if n < 10**6]
    assert len(set(large)) == len(large)
