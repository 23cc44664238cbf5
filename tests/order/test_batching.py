from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
        lambda *settings: Budget(*settings),  # the other fields keep their defaults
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


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(0, 30)), min_size=1, max_size=120),
    st.none() | st.just(64),
    st.none() | st.just(8),
)
def test_a_batch_is_cut_where_its_frames_or_its_labels_would_be_too_many(rows, pad_to, multiple):
    lengths, labels = np.array(rows).T.copy()
    budget = Budget(500, None, pad_to, None, 100, multiple)
    items, bounds = budget.batches(lengths, np.full_like(lengths, -1), labels)

    def fits(batch):
        width = -(-max(1, labels[batch].max()) // (multiple or 1)) * (multiple or 1)
        return len(batch) * (pad_to or lengths[batch].max()) <= 500 and len(batch) * width <= 100

    assert sorted(items) == list(range(len(rows)))
    for begin, end in pairwise(bounds):
        assert fits(items[begin:end])
        assert end == len(rows) or not fits(items[begin : end + 1])
    if pad_to and not multiple:
        assert (np.diff(np.maximum(labels[items], 1)) <= 0).all()


def test_a_few_samples_with_many_copies_still_fill_batches():
    got = batches(Budget(1000, None, None, None), [10] * 3000, [0, 1, 2] * 1000)
    assert len(got) == 30


def test_the_binding_refuses_a_width_over_the_budget():
    with pytest.raises(ValueError, match="budget"):
        batches(Budget(10, None, None, None), [11], [0])
