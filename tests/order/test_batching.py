from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed import _native
from shardfeed.order.batching import Budget


def batches(budget, lengths, copy_keys):
    items, bounds = budget.batches(np.array(lengths, np.int64), np.array(copy_keys, np.int64))
    return [items[begin:end].tolist() for begin, end in pairwise(bounds)]


def reference(budget, lengths, copy_keys):
    widths, copies = budget.widths(np.array(lengths)), Counter(copy_keys)
    waiting, result = sorted(range(len(lengths)), key=lambda item: -widths[item]), []
    while waiting:
        room, batch = min(budget.frames // widths[waiting[0]], budget.most_rows or 10**9), []
        for item in waiting:
            taken = sum(copy_keys[other] == copy_keys[item] for other in batch)
            if len(batch) < room and taken < -(-copies[copy_keys[item]] // 16):
                batch.append(item)
        result.append(batch)
        waiting = [item for item in waiting if item not in batch]
    return result


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=120),
    st.builds(
        Budget,
        st.integers(64, 900),
        st.none() | st.integers(1, 9),
        st.none() | st.just(64),
        st.none() | st.sampled_from([8, 16]),
    ),
)
def test_the_kernel_equals_a_plain_reference_and_keeps_the_budget(copy_keys, budget):
    lengths = [1 + key * 37 % 60 for key in copy_keys]
    got = batches(budget, lengths, copy_keys)
    assert got == reference(budget, lengths, copy_keys)
    assert sorted(item for batch in got for item in batch) == list(range(len(lengths)))
    widths = budget.widths(np.array(lengths))
    assert all(len(batch) * widths[batch].max() <= budget.frames for batch in got)


def test_a_few_samples_with_many_copies_still_fill_batches():
    got = batches(Budget(1000, None, None, None), [10] * 3000, [0, 1, 2] * 1000)
    assert len(got) == 30


def test_the_binding_refuses_a_width_over_the_budget():
    with pytest.raises(ValueError, match="budget"):
        _native.batch_by_width(np.array([11]), np.array([0]), 10, 1)
