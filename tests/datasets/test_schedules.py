"""Mixtures whose weights change as samples are drawn."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xla_data as xd
from tests.datasets.test_mixed import pairs, sources

SIZES = 50, 23, 31


def loader_of(weights, steps, sizes=SIZES, **options):
    parts = dict(zip("abc", sources(*sizes), strict=False))
    options = {"shuffle": True, "seed": 1, "drop_last": True, "num_workers": 0, **options}
    return xd.DataLoader(xd.mix(parts, weights), global_batch_size=10, steps=steps, **options)


def stopped(loader, steps):
    batches = iter(loader)
    rows = pairs([next(batches) for _ in range(steps)])
    return rows, json.loads(json.dumps(loader.state_dict()))


def test_each_stage_holds_its_weights_across_epochs_and_stats_count_them():
    schedule = {0: [7, 3, 0], 200: {"b": 1, "c": 1}, 305: {"a": 1}}
    loader = loader_of(schedule, 40)
    drawn = [source for source, _ in pairs(loader)]
    assert Counter(drawn[:200]) == {0: 140, 1: 60}
    assert Counter(drawn[200:304]) == {1: 52, 2: 52}
    assert drawn[304] != 0
    assert set(drawn[305:]) == {0}
    assert loader.stats()["sources"] == {
        name: {"samples": drawn.count(source), "passes": drawn.count(source) / SIZES[source]}
        for source, name in enumerate("abc")
    }


WEIGHTS = st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any)


@settings(max_examples=30, deadline=None)
@given(WEIGHTS, WEIGHTS, st.integers(1, 49), st.booleans())
def test_each_source_goes_on_from_where_it_was(first, second, start, shuffle):
    first[0] = first[0] or 1
    if np.cross(first, second).any():
        rows = pairs(loader_of({0: first, start: second}, 30, shuffle=shuffle))
        for source, size in enumerate(SIZES):
            own = [x for each, x in rows if each == source]
            passes = [own[at : at + size] for at in range(0, len(own), size)]
            assert all(len(set(each)) == len(each) for each in passes)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("stop", [1, 6, 9, 13])
def test_weights_change_and_a_source_joins_at_a_restart(stop, shuffle):
    schedule = {0: [7, 3, 0], 10 * stop: [1, 2, 2]}
    before, state = stopped(loader_of([7, 3], 30, SIZES[:2], shuffle=shuffle), stop)
    ranks = [loader_of(schedule, 30, shuffle=shuffle, rank=r, world_size=2) for r in range(2)]
    for rank in ranks:
        rank.load_state_dict(state)
    after = pairs(batch for step in zip(*ranks, strict=True) for batch in step)
    whole = loader_of(schedule, 30, shuffle=shuffle)
    assert before + after == pairs(whole)
    assert ranks[1].stats()["sources"] == whole.stats()["sources"]


@pytest.mark.parametrize(
    ("weights", "sizes", "message"),
    [
        ({0: [1, 1, 0], 41: [1, 2, 2]}, SIZES, "start at 80 or later"),
        ({0: [1, 1, 0], 40: [1, 2, 2], 79: [1, 0, 0]}, SIZES, "start at 80 or later"),
        ([1, 1, 0], SIZES, "start at 80 or later"),
        ({0: [1, 1, 0], 40: [1, 2, 2]}, (50, 23, 30), "sources that joined"),
        ({0: [2, 1, 0], 40: [1, 2, 2]}, SIZES, "other data or settings"),
    ],
)
def test_a_schedule_with_another_past_is_refused(weights, sizes, message):
    _, state = stopped(loader_of({0: [1, 1, 0], 40: [1, 2, 2], 90: [0, 1, 0]}, 30), 8)
    loader_of({0: [1, 1, 0], 40: [1, 2, 2], 80: [5, 1, 1]}, 30).load_state_dict(state)
    with pytest.raises(xd.XlaDataError, match=message):
        loader_of(weights, 30, sizes).load_state_dict(state)


def test_indexing_follows_the_schedule():
    assert list(xd.mix([range(4), [7, 8]], {0: [1, 0], 1: [0, 1], 3: [1, 0]})) == [0, 7, 8, 1]


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda mixed, _: mixed.map(list).select([0]),
        lambda mixed, _: xd.pack(mixed, 4),
        lambda mixed, _: xd.bucket(mixed, [4]),
        lambda mixed, _: xd.mix([mixed], [1]),
        lambda mixed, _: xd.pack(mixed.stream(), 4),
        lambda mixed, folder: list(xd.DataLoader(xd.CachedDataset(mixed, folder))),
    ],
)
def test_an_operation_that_would_ignore_the_schedule_is_refused(rearrange, tmp_path):
    with pytest.raises(xd.XlaDataError, match="to each source, before mix"):
        rearrange(xd.mix([[[1]] * 3, [[2]]], {0: [1, 1], 2: [1, 0]}), tmp_path)


def test_a_sampler_that_would_ignore_the_schedule_is_refused():
    with pytest.raises(xd.XlaDataError, match="Leave the sampler out"):
        list(xd.DataLoader(xd.mix([[1, 2], [3]], {0: [1, 1], 2: [1, 0]}), sampler=[1, 0]))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({5: [1, 1]}, "under the key 0"),
        ({0: [1, 1], 0.5: [1, 2]}, "count the samples drawn"),
        ({0: [1, 1], 5: [1]}, "a weight for each"),
        ({0: [1, 1], 5: [0, 0]}, "not all 0"),
        ({"web": 1, "cdoe": 1}, "'cdoe'.*code"),
        ({"web": 1}, r"datasets\['code'\] has no weight"),
    ],
)
def test_misuse_is_explained(weights, message):
    with pytest.raises(xd.XlaDataError, match=message):
        xd.mix({"web": [1], "code": [2]}, weights)
