import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from shardfeed.order.balance import balanced


def handed_out(items, takers, cost):
    """Round by round, the dearest item that is left goes to the taker that has the least."""
    waiting, hands = sorted(items, key=lambda item: -cost(item)), [[] for _ in range(takers)]
    while waiting:
        for hand in sorted(hands, key=lambda hand: sum(map(cost, hand))):
            hand.append(waiting.pop(0))
    return hands


@given(
    arrays(np.int64, array_shapes(min_dims=4, max_dims=4, max_side=4), elements=st.integers(0, 9)),
    st.sampled_from([1, 2**55]),
)
def test_the_deal_equals_a_plain_reference(costs, scale):
    """It decides which rank gets a row, so a run's history depends on it to the last tie."""
    _, steps, ranks, rows = costs.shape
    cost, size = costs.ravel().tolist().__getitem__, steps * ranks * rows
    for number, update in enumerate(balanced(costs * scale)):
        batches = handed_out(range(number * size, (number + 1) * size), steps * ranks, cost)
        hands = handed_out(batches, ranks, lambda batch: sum(map(cost, batch)))
        assert update.swapaxes(0, 1).tolist() == hands
