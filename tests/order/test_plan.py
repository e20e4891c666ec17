from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xla_data._order.order import HOLE
from xla_data._order.plan import PlainOrder, Plan
from xla_data._order.share import Share


@given(st.integers(0, 200), st.integers(1, 5), st.sampled_from([1, 2, 3, 6]), st.booleans())
def test_ranks_take_contiguous_slices_of_the_same_global_batches(length, rows, world, pad):
    order, size = PlainOrder(length, shuffle=True, seed=1), 6 * rows
    expected = order.take(2, np.arange(length)).tolist()
    walks = [
        list(Plan(order, size, Share((r,), world), not pad, pad).walk(2)) for r in range(world)
    ]
    seen = []
    for parts in zip(*walks, strict=True):
        for indices, mask in parts:
            assert len(indices) == size // world
            assert indices.min() >= 0
            seen += (indices[mask] if pad else indices).tolist()
    assert seen == (expected if pad else expected[: length - length % size])


def test_a_walk_from_any_step_is_the_tail_of_the_whole():
    plan = Plan(PlainOrder(30_001, shuffle=True, seed=0), 3000)
    whole = [rows.indices.tolist() for rows in plan.walk(0)]
    assert list(map(len, whole)) == [3000] * 10 + [1]
    for start in range(plan.steps + 1):
        assert [rows.indices.tolist() for rows in plan.walk(0, start)] == whole[start:]


@dataclass
class Listed:
    indices: list[int]

    @property
    def length(self):
        return len(self.indices)

    def take(self, epoch, positions):
        return np.array(self.indices)[positions]


def test_holes_are_masked_and_filled_from_their_own_global_batch():
    order = Listed([5, HOLE, HOLE, HOLE, HOLE, 7, 8, 9])
    walks = [Plan(order, 4, Share((rank,), 2), pad_last=True).walk(0) for rank in range(2)]
    found = [[(rows.indices.tolist(), rows.mask.tolist()) for rows in walk] for walk in walks]
    assert found[0] == [([5, 5], [True, False]), ([7, 7], [False, True])]
    assert found[1] == [([5, 5], [False, False]), ([8, 9], [True, True])]
