import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.storage import spans
from shardfeed.storage.spans import Spans

any_spans = st.lists(st.tuples(st.integers(0, 80), st.integers(1, 20)), max_size=8).map(
    lambda pairs: Spans(*np.array([(at, at + n) for at, n in pairs], np.int64).reshape(-1, 2).T)
)


def each(some):
    return [set(range(start, stop)) for start, stop in zip(*some, strict=True)]


def points(some):
    return set().union(*each(some))


def is_tidy(some):
    return (some.start < some.stop).all() and (some.stop[:-1] <= some.start[1:]).all()


@given(any_spans, st.integers(0, 5))
def test_union_fills_just_the_short_gaps(some, gap):
    covered = points(some)
    filled = {x for a in covered for b in covered if b - a <= gap + 1 for x in range(a, b + 1)}
    assert points(spans.union(some, gap)) == filled
    assert is_tidy(spans.union(some, gap))


@given(any_spans, any_spans)
def test_overlaps_and_without_agree_with_sets(some, others):
    disjoint = spans.cut(spans.union(others), 16, 5)
    pairs = [
        (i, j) for i, a in enumerate(each(some)) for j, b in enumerate(each(disjoint)) if a & b
    ]
    assert list(zip(*spans.overlaps(some, disjoint), strict=True)) == pairs
    rest = spans.without(spans.union(some), disjoint)
    assert points(rest) == points(some) - points(others)
    assert is_tidy(rest)


@given(any_spans, st.integers(1, 30), st.integers(1, 30))
def test_cut_loses_nothing_and_keeps_its_bounds(some, cell, longest):
    parts = spans.cut(spans.union(some), cell, longest)
    assert points(parts) == points(some)
    assert is_tidy(parts)
    assert all(
        len(part) <= longest and min(part) // cell == max(part) // cell for part in each(parts)
    )
