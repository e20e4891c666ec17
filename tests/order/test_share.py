from hypothesis import given
from hypothesis import strategies as st

from xla_data._order.share import Share

ROWS = 24
shares = st.sampled_from([1, 2, 3, 4, 6, 8]).flatmap(
    lambda count: st.sets(st.integers(0, count - 1), min_size=1).map(
        lambda parts: Share(tuple(sorted(parts)), count)
    )
)


def rows_of(share):
    return {row for row in range(ROWS) if row * share.count // ROWS in share.parts}


@given(shares, shares)
def test_shares_behave_as_sets_of_rows(first, second):
    assert first.rows(ROWS).tolist() == sorted(rows_of(first))
    assert first.size(ROWS) == len(rows_of(first))
    assert rows_of(Share.union([first, second])) == rows_of(first) | rows_of(second)
    assert first.covers(second) == (rows_of(first) >= rows_of(second))


def test_adjacent_parts_are_one_rank_s_slice():
    assert Share.union([Share((2,), 4), Share((3,), 4)]) == Share((1,), 2)
