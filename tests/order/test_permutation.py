import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.simd import each_simd_level  # noqa: F401
from xla_data._order.permutation import derive_seed, permute


def whole(length, *key):
    return permute(np.arange(length), length, *key)


def chi_squared_score(counts):
    """Standard deviations by which a table of counts departs from a uniform one."""
    expected = counts.mean()
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    return (((counts - expected) ** 2 / expected).sum() - freedom) / np.sqrt(2 * freedom)


@pytest.mark.parametrize("power", range(19))
def test_it_is_a_bijection_around_powers_of_two(power):
    for length in (2**power - 1, 2**power, 2**power + 1):
        assert np.array_equal(np.sort(whole(length, 7, power)), np.arange(length))


@given(st.integers(1, 2**62), st.integers(-(2**70), 2**70), st.data())
def test_positions_map_alike_alone_and_together(length, seed, data):
    positions = data.draw(st.lists(st.integers(0, length - 1), unique=True, max_size=8))
    together = permute(np.array(positions), length, seed).tolist()
    assert together == [permute(np.array([p]), length, seed)[0] for p in positions]
    assert len(set(together)) == len(positions)
    assert all(0 <= index < length for index in together)


@pytest.mark.usefixtures("each_simd_level")
def test_every_processor_gives_the_shuffle_of_the_first_release():
    assert zlib.crc32(whole(70_001, 3).tobytes()) == 3697323875


def test_a_trillion_samples_need_no_memory_to_speak_of():
    tracemalloc.start()
    indices = permute(np.arange(1024), 10**12, 0, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert len(set(indices.tolist())) == 1024
    assert indices.min() < 10**10 < 99 * 10**10 < indices.max()


@pytest.mark.parametrize("length", [4096, 4097, 65_536, 1_000_003])
def test_it_mixes_as_a_uniform_shuffle_does(length):
    indices = whole(length, 1, 2)
    bins = 16
    pairs = [(np.arange(length), indices)]
    pairs += [(indices[:-gap], indices[gap:]) for gap in (1, 2, int(length**0.5) + 1)]
    for first, second in pairs:
        for part in (lambda x: x * bins // length, lambda x: x % bins):
            counts = np.zeros((bins, bins))
            np.add.at(counts, (part(first), part(second)), 1)
            assert abs(chi_squared_score(counts)) < 5
    assert np.count_nonzero(np.abs(np.diff(indices)) == 1) < 12  # 2 expected
    assert np.count_nonzero(indices == np.arange(length)) < 9  # 1 expected


def test_every_order_of_a_few_samples_is_equally_likely():
    _, counts = np.unique([whole(4, seed) for seed in range(4800)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert 140 < counts.min() <= counts.max() < 260


def test_seed_and_epoch_pairs_do_not_collide():
    keys = [(seed, epoch) for seed in (*range(-3, 25), 2**32, 2**64) for epoch in range(30)]
    assert len({derive_seed(*key) for key in keys}) == len(keys)
    assert len({tuple(permute(np.arange(4), 10**6, *key)) for key in keys}) == len(keys)


def test_the_values_that_saved_states_rely_on_stay():
    assert derive_seed(1, 2) == 8854627303482016855
    assert whole(8, 0, 0).tolist() == [4, 6, 1, 0, 5, 2, 3, 7]
    assert permute(np.arange(3), 10**6, 0, 0).tolist() == [909993, 975733, 992189]
    assert permute(np.arange(3), 10**12, 0, 0).tolist() == [
        940674279940,
        890052115476,
        913131501982,
    ]


@pytest.mark.parametrize("position", [-1, 10])
def test_a_position_out_of_range_is_refused(position):
    with pytest.raises(IndexError, match=r"range\(10\)"):
        permute(np.array([position]), 10, 0)
