import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.order.dealing import Deal
from shardfeed.order.passes import Extension
from shardfeed.order.shuffle import Shuffle
from shardfeed.order.timeline import Phase, Timeline

SOURCES = st.lists(
    st.tuples(st.integers(2, 200) | st.integers(2, 10**13), st.integers(1, 10**6)),
    min_size=1,
    max_size=5,
)


@given(SOURCES, st.integers(0, 10**14), st.integers(1, 9), st.integers(2, 700), st.data())
def test_a_ranks_slice_is_that_of_the_step_sorted_by_lane(sources, start, size, world_size, data):
    sizes = {str(number): size for number, (size, _) in enumerate(sources)}
    weights = tuple(zip(sizes, (weight for _, weight in sources), strict=True))
    change = data.draw(st.integers(1, start + 3 * size * world_size))
    timeline = Timeline(
        list(sizes), [Phase(0, "even", weights), Phase(change, "even", weights[:2])]
    )
    grown = data.draw(st.sampled_from([{}, {"0": [Extension(3, 3, 1, 3)]}]))
    shuffle = Shuffle(0, "local", sizes, dict.fromkeys(sizes, 8), grown)
    stride, rank = size * world_size, data.draw(st.integers(0, world_size - 1))
    mine = range(rank * size, (rank + 1) * size)

    got, real = Deal(start, start + 3 * stride, stride, mine).by_lane(3, timeline, shuffle)
    assert real.all()
    for step, own in enumerate(got.tolist()):
        positions = start + step * stride + np.arange(stride)
        order = np.argsort(shuffle.lanes(*timeline.draw(positions)), kind="stable")
        assert own == sorted(positions[order[mine.start : mine.stop]])
