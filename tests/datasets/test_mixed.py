import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xla_data as xd
from xla_data._ops.collate import collate


def sources(*sizes):
    return [[{"source": s, "x": x} for x in range(size)] for s, size in enumerate(sizes)]


def pairs(batches):
    return [p for b in batches for p in zip(b["source"].tolist(), b["x"].tolist(), strict=True)]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0.1, 2)), min_size=1, max_size=5),
    st.integers(0, 9),
)
def test_every_run_holds_the_weights_and_every_sample_is_seen(parts, seed):
    sizes, weights = zip(*parts, strict=True)
    mixed = xd.mix(sources(*sizes), weights, seed=seed)
    seen = pairs(xd.DataLoader(mixed, 256, num_workers=0))
    shuffled = pairs(xd.DataLoader(mixed, 256, shuffle=True, seed=seed, num_workers=0))
    assert set(shuffled) == set(seen)
    assert sorted(Counter(shuffled).values()) == sorted(Counter(seen).values())
    assert [source for source, _ in shuffled] == [source for source, _ in seen]
    counts = Counter(seen)
    assert counts[seen[-1]] == 1  # It ends with the last sample that was still unseen.
    for source, (size, weight) in enumerate(parts):
        repeats = [counts[source, x] for x in range(size)]
        assert 1 <= min(repeats) >= max(repeats) - 1
        excess = np.cumsum([0] + [(s == source) - weight / sum(weights) for s, _ in seen])
        assert np.ptp(excess) <= 2 * math.ceil(math.log2(len(sizes)))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_that_the_weights_divide_holds_them_exactly(shuffle):
    mixed = xd.mix(sources(700, 31, 55), [0.7, 0.2, 0.1])
    for batch in xd.DataLoader(mixed, 20, shuffle=shuffle, drop_last=True):
        assert batch["source"].bincount().tolist() == [14, 4, 2]


def test_a_small_source_is_finished_before_it_repeats_and_shuffled_each_time():
    loader = xd.DataLoader(xd.mix(sources(20, 60), [1, 1]), 8, shuffle=True, seed=0)
    passes = np.reshape([x for s, x in pairs(loader) + pairs(loader) if s == 0][:40], (2, 20))
    assert np.sort(passes).tolist() == [list(range(20))] * 2
    assert passes[0].tolist() != passes[1].tolist()
    assert pairs(loader) != pairs(loader)


def test_a_partial_pass_is_spread_over_the_source():
    counts = Counter(pairs(xd.DataLoader(xd.mix(sources(100, 110), [1, 1]), 64)))
    twice = [x for (_, x), count in counts.items() if count == 2]
    assert min(twice) < 15
    assert max(twice) > 85


@pytest.mark.parametrize(
    "load",
    [
        lambda mixed: xd.DataLoader(mixed, 50, shuffle=True, seed=0),
        lambda mixed: xd.DataLoader(mixed, 50),
        lambda mixed: xd.DataLoader(mixed.map(dict), 50, shuffle=True, num_workers=0),
        lambda mixed: torch.utils.data.DataLoader(mixed, 50, shuffle=True),
        lambda mixed: torch.utils.data.DataLoader(mixed.map(dict), 50, shuffle=True),
        lambda mixed: xd.DataLoader(xd.mix([mixed], [1]), 50, shuffle=True, seed=0),
        lambda mixed: xd.DataLoader(mixed, 50, sampler=torch.utils.data.RandomSampler(mixed)),
        lambda mixed: xd.DataLoader(mixed, 50, sampler=xd.DataLoader(mixed, shuffle=True).sampler),
    ],
)
def test_the_partial_pass_goes_to_other_samples_in_each_epoch(load):
    loader, visits = load(xd.mix(sources(150, 100), [1, 1])), Counter()
    for epoch in range(4):
        loader.dataset.set_epoch(epoch)
        visits.update(x for source, x in pairs(loader) if source == 1)
    assert len(visits) == 100
    assert max(visits.values()) <= 6


def test_an_index_keeps_its_sample_for_a_sampler_that_chooses_and_for_an_older_state():
    mixed = xd.mix(sources(15, 10), [1, 1])
    choosing = xd.DataLoader(mixed, 5, sampler=list(range(len(mixed))))
    resumed = xd.DataLoader(mixed, 5, sampler=torch.utils.data.SequentialSampler(mixed))
    state = resumed.state_dict()
    del state["settings"]["rotates"]
    resumed.load_state_dict(state)
    first = pairs(choosing)
    assert [pairs(choosing), pairs(resumed), pairs(resumed)] == 3 * [first]


def test_buckets_of_a_mixture_keep_their_sizes_while_its_partial_pass_moves():
    long, short = (
        [{**row, "input_ids": [1] * (1 + row["x"] % 3)} for row in rows]
        for rows in sources(150, 100)
    )
    loader = xd.DataLoader(
        xd.bucket(xd.mix([long, short], [1, 1]), [1, 3]), 1, shuffle=True, seed=0
    )
    epochs = [Counter(pairs(loader)) for _ in range(4)]
    assert [(len(each), each.total()) for each in epochs] == [(250, len(loader))] * 4
    assert len({key for each in epochs for key, count in each.items() if count == 2}) > 85


class Noisy:
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.tensor([self.epoch, torch.randint(1 << 40, ())])


@pytest.mark.parametrize("workers", [0, 2])
def test_seed_and_epoch_reach_a_foreign_source(workers):
    def run(seed, workers):
        mixed = xd.mix([Noisy(), [torch.tensor([9, 0])] * 6], [1, 1])
        with xd.DataLoader(mixed, 4, shuffle=True, seed=seed, num_workers=workers) as loader:
            rows = torch.cat([batch for _ in range(2) for batch in loader])
        return rows[rows[:, 0] != 9].T.tolist()

    epochs, noise = run(0, workers)
    assert epochs == sorted(epochs)
    assert set(epochs) == {0, 1}
    assert len(set(noise)) == len(noise)
    assert run(0, 0)[1] == noise != run(1, workers)[1]


def test_the_seed_sets_the_pattern_and_saved_states_can_rely_on_it():
    def pattern(seed):
        return "".join(xd.mix([["a"] * 9, ["b"] * 6, ["c"]], [3, 2, 1], seed=seed))

    assert pattern(0) == "cababacabaababcaba"
    assert pattern(1) != pattern(0)


def test_a_repeated_sample_is_transformed_anew():
    noise = xd.as_dataset([0]).map(lambda _, rng: rng.random(), random=True)
    values = list(xd.mix([noise, noise, [-1.0] * 5], [1, 1, 1]))
    assert len({value for value in values if value >= 0}) == len(values) - 5


def test_billions_of_samples_need_no_table():
    mixed = xd.mix([range(7 * 10**9), range(-(10**9), 0)], [0.9, 0.1])
    batch = next(iter(xd.DataLoader(mixed, 100, shuffle=True)))
    assert (batch < 0).sum() == 10
    assert mixed[-1] == -1


@pytest.mark.parametrize(
    "make",
    [
        lambda s, x: {"x": torch.full((2,), x), "text": b"%d" % (s + x)},
        lambda s, x: {"ragged": torch.arange(s + 1)},
        lambda s, x: {f"only{s}": torch.tensor(x)},
        lambda s, x: (torch.tensor(x), s),
        lambda s, x: (x, (s, x, -x)),
    ],
)
@pytest.mark.parametrize("size", [4, 6])
def test_batches_are_the_collated_samples(make, size):
    mixed = xd.mix([[make(s, x) for x in range(4)] for s in range(2)], [1, 1])
    assert repr(next(iter(xd.DataLoader(mixed, size)))) == repr(collate(list(mixed)[:size]))


def test_a_ragged_feature_stays_a_list_when_its_lengths_happen_to_agree(tmp_path):
    with xd.TFRecordWriter(tmp_path / "a") as writer:
        for length in 1, 4, 5, 5, 5, 5:
            writer.write({"x": [length] * length})
    records = xd.TFRecordDataset(tmp_path / "a", {"x": xd.Int64((None,))})
    batches = xd.DataLoader(xd.mix([records, records], [1, 1]), 4)
    assert [type(batch["x"]) for batch in batches] == [list] * 3


def test_a_source_of_weight_zero_is_left_out():
    assert list(xd.mix([[], [1, 2], [3]], [0, 1, 0])) == [1, 2]


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ([], [], "list of datasets"),
        ([[1], [2]], [1], "a weight for each"),
        ([[1], [2]], [1, -1], "not negative"),
        ([[1], [2]], [1, math.nan], "finite"),
        ([[1]], [0], "not all 0"),
        ([[1], []], [1, 1], r"datasets\[1\] is empty"),
        ([iter([1])], [1], "no random access"),
    ],
)
def test_misuse_is_explained(datasets, weights, message):
    with pytest.raises(xd.XlaDataError, match=message):
        xd.mix(datasets, weights)


def test_the_loader_reads_no_further_ahead_than_a_source_with_a_small_cache_asks():
    parts, closed = [xd.as_dataset(rows) for rows in sources(4, 4, 4)], []
    for part, lead in zip(parts, (5, 3), strict=False):
        fetcher = SimpleNamespace(lead=lead, close=lambda lead=lead: closed.append(lead))
        part._lookahead = lambda upcoming, fetcher=fetcher: fetcher
    lookahead = xd.mix(parts, [1, 1, 1])._lookahead(lambda batch: None)
    assert lookahead.lead == 3
    lookahead.close()
    assert sorted(closed) == [3, 5]


def test_sources_of_unequal_dtypes_keep_their_values(tmp_path):
    sources = []
    for name, value, spec in ("a", 2**40 + 1, xd.Int64()), ("b", 0.5, xd.Float()):
        with xd.TFRecordWriter(tmp_path / name) as writer:
            writer.write({"x": value})
        sources.append(xd.TFRecordDataset(tmp_path / name, {"x": spec}))
    (batch,) = xd.DataLoader(xd.mix(sources, [1, 1]), 2)
    assert sorted(row.item() for row in batch["x"]) == [0.5, 2**40 + 1]
