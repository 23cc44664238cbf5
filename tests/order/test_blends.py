import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed import _native
from shardfeed.order.blends import EvenBlend, GreedyBlend

some_weights = st.lists(
    st.integers(1, 20) | st.integers(1, 10**6) | st.integers(1, 2**55), min_size=1, max_size=30
)


def assert_exact(weights, start, length):
    """Draws follow on from `counts`, and every prefix is within 2 of each share."""
    blend = EvenBlend(weights)
    counts, total = blend.counts(start), sum(weights)
    assert sum(counts) == start
    source, drawn = blend.draw(np.arange(start, start + length))
    for position, chosen, before in zip(range(start, start + length), source, drawn, strict=True):
        assert all(abs(c * total - w * position) < 2 * total for c, w in zip(counts, weights))  # noqa: B905
        assert before == counts[chosen]
        counts[chosen] += 1
    assert counts == blend.counts(start + length)


@given(some_weights, st.sampled_from([0, 10**13 - 100, 2**62 - 300]))
def test_every_prefix_is_within_two_samples_of_the_weights(weights, start):
    assert_exact(weights, start, 300)


def test_the_deepest_tree_is_within_two_samples_too():
    weights = [1, 1]
    while len(weights) < 16:
        weights.append(weights[-1] + weights[-2])
    assert_exact(weights, 0, 2 * sum(weights))


@given(some_weights, st.integers(1, 3))
def test_whole_multiples_of_the_weights_are_met_exactly(weights, times):
    assert EvenBlend(weights).counts(times * sum(weights)) == [times * w for w in weights]


def located(mix, indexes):
    return np.array([mix.locate(index) for index in indexes]).T


def megatron_mix(weights, size):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sf.mix([range(10**12)] * len(weights), weights, size=size, method="megatron")


@pytest.mark.parametrize(
    ("weights", "sources"), [((0.7, 0.3), "010010010001"), ((0.2, 0.3, 0.5), "210212021202")]
)
def test_megatrons_known_orders(weights, sources):
    assert "".join(map(str, located(megatron_mix(weights, 12), range(12))[0])) == sources


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_the_megatron_method_equals_megatron_cores_compiled_helper(seed):
    helpers = pytest.importorskip("megatron.core.datasets.helpers_cpp")
    rng = np.random.default_rng(seed)
    count, size = int(rng.choice([2, 3, 10, 200])), 60_000
    weights = rng.random(count) ** 4 if seed % 2 else rng.integers(1, 10, count) / 10
    source, sample = np.zeros(size, np.int16), np.zeros(size, np.int64)
    helpers.build_blending_indices(source, sample, weights / np.sum(weights), count, size, False)

    mix = megatron_mix(weights, size)
    jumps = rng.integers(0, size, 200)
    np.testing.assert_array_equal(located(mix, jumps), [source[jumps], sample[jumps]])
    np.testing.assert_array_equal(mix._timeline.draw(np.arange(size)), [source, sample])


def test_the_megatron_method_never_picks_a_weight_of_zero():
    assert set(located(megatron_mix([0, 0.5, 0, 0.5], 50), range(50))[0]) == {1, 3}


def test_checkpoints_thin_out_and_stay_right(monkeypatch):
    shares, positions = [0.61, 0.29, 0.1], np.array([99_999, 5, 70_001, 5, 33_333])
    expected = np.array(GreedyBlend(shares).draw(np.arange(100_000)))[:, positions]
    monkeypatch.setattr(GreedyBlend, "_KEPT_BYTES", 0)
    blend = GreedyBlend(shares)
    np.testing.assert_array_equal(blend.draw(positions), expected)
    assert len(blend._checkpoints) <= 16
    np.testing.assert_array_equal(np.hstack([blend.draw(p) for p in positions[:, None]]), expected)


@pytest.mark.parametrize("weights", [[1 / 3] * 3, [Fraction(1, 3)] * 3, [7, 7, 7], [1e-300] * 3])
def test_thirds_are_exact_far_into_a_run(weights):
    mix = sf.mix([range(10**13)] * 3, weights)
    assert mix._timeline.counts(3 * 10**12) == dict.fromkeys("012", 10**12)


@pytest.mark.parametrize(
    ("weights", "children", "position"),
    [([1, 1], [0], 0), ([1, 1, 2], [0, 2], 0), ([2, 1, 2], [0, 1], 0), ([1, 1, 2], [0, 1], -1)],
)
def test_the_tree_binding_checks_its_arguments(weights, children, position):
    with pytest.raises(ValueError, match=r"tree|parent|range"):
        _native.draw_evenly(np.array(weights), np.array(children), np.array([position]))


@pytest.mark.parametrize(
    ("counts", "positions", "stop"),
    [([0], [], 1), ([-1, 1], [], 1), ([2, 2], [3], 9), ([2, 2], [], 3)],
)
def test_the_greedy_binding_checks_its_arguments(counts, positions, stop):
    with pytest.raises(ValueError, match="count"):
        _native.draw_greedily(np.ones(2) / 2, np.array(counts), np.array(positions, np.int64), stop)
