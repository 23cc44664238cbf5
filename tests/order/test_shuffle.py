import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from shardfeed import _native
from shardfeed.order.shuffle import Shuffle

GOLDEN, MASK = 0x9E3779B97F4A7C15, 2**64 - 1
UNLIKELY = 1e-5  # a p-value; the tests are seeded, so none fails by chance


def draw(size, drawn, seed=0, block=0, name="default"):
    drawn = np.asarray(drawn, np.int64)
    return Shuffle(seed, True, {name: size}, {name: block}).samples(np.zeros_like(drawn), drawn)


def scramble(x):
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & MASK
    return x ^ x >> 31


def derive(key, use):
    return scramble(key ^ scramble((use + GOLDEN) & MASK))


def permuted(value, size, key):
    bits = max(8, (size - 1).bit_length())
    widths = [bits - bits // 2, bits // 2]
    while True:
        halves = list(divmod(value, 2 ** widths[1]))
        for turn in range(12):
            mixed = scramble(halves[1 - turn % 2] ^ (key + (turn + 1) * GOLDEN) & MASK)
            halves[turn % 2] ^= mixed >> 64 - widths[turn % 2]
        if (value := halves[0] << widths[1] | halves[1]) < size:
            return value


def permuted_locally(index, size, block, key):
    block, (along, lane) = max(1, min(block, size // 64)), divmod(index, 64)
    lane_sizes = [len(range(each, size, 64)) for each in range(64)]
    behind = along // (4 * block) * 4 * block
    first = sum(lane_sizes[:lane]) + behind
    window = min(4 * block, lane_sizes[lane] - behind)
    place = first + permuted(along - behind, window, derive(derive(key, 1), first))
    number, inside = divmod(place, block)
    if number < size // block:
        number = permuted(number, size // block, derive(key, 0))
    return (number * block + inside + derive(key, 2)) % size


@given(
    st.integers(1, 2**62), st.integers(0, MASK), st.integers(0, 2**62), st.sampled_from([0, 1, 256])
)
def test_the_kernel_equals_a_plain_reference(size, key, drawn, block):
    arrays = [np.array([value], np.int64) for value in (0, drawn, size, block)]
    [sample] = _native.shuffled_samples(*arrays, np.array([key], np.uint64))
    index, key = drawn % size, derive(key, drawn // size)
    expected = permuted_locally(index, size, block, key) if block else permuted(index, size, key)
    assert sample == expected


@given(st.integers(1, 20_000), st.integers(0, 99), st.sampled_from([0, 1, 3, 16, 1000]))
def test_each_pass_has_every_sample_once(size, seed, block):
    for one_pass in draw(size, range(2 * size), seed, block).reshape(2, size):
        assert np.array_equal(np.sort(one_pass), np.arange(size))


@pytest.mark.parametrize("block", [0, 8])
def test_seeds_passes_and_names_give_unrelated_orders(block):
    size = 5000
    orders = [
        draw(size, range(start, start + size), seed, block, name)
        for seed in (0, 1)
        for start in (0, size)
        for name in ("a", "b")
    ]
    agreement = [np.mean(a == b) for i, a in enumerate(orders) for b in orders[:i]]
    assert max(agreement) < 0.01


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_tiny_sizes_reach_all_their_permutations_evenly(size):
    permutations = draw(size, range(size * 12_000)).reshape(-1, size)
    _, counts = np.unique(permutations, axis=0, return_counts=True)
    assert len(counts) == np.prod(range(1, size + 1))
    assert stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.parametrize("size", [7, 33, 255, 256, 257])
def test_any_two_samples_are_equally_likely_to_start_a_pass(size):
    starts = size * np.arange(max(20_000, 5 * size * size))
    first, second = draw(size, starts), draw(size, starts + 1)
    counts = np.bincount(first * size + second, minlength=size * size).reshape(size, size)
    assert stats.chisquare(counts[~np.eye(size, dtype=bool)]).pvalue > UNLIKELY


@pytest.mark.parametrize("size", [10**5, 2**17, 2**17 + 1, 10**7, 2**32 + 1, 10**12, 2**40])
@pytest.mark.parametrize("start", [0, 0.5])
def test_large_orders_show_no_structure(size, start):
    count = 2**14
    index = int(start * size) + np.arange(count)
    order = draw(size, index, seed=3)
    assert len(np.unique(order)) == count

    def evenly_spread(rows, columns):  # over a 16 x 16 grid
        return stats.chisquare(np.bincount(16 * rows + columns, minlength=256)).pvalue > UNLIKELY

    high, low = order * 16 // size, order % 16
    assert stats.kstest(order / size, "uniform").pvalue > UNLIKELY
    assert evenly_spread(np.arange(count) * 16 // count, high)
    assert evenly_spread(index % 16, low)
    assert evenly_spread(high, low)
    for lag in (1, 2, 3, 32, 256, 4096):
        assert evenly_spread(high[:-lag], high[lag:])
        assert evenly_spread(low[:-lag], low[lag:])


@pytest.mark.parametrize("bits", [16, 40])
def test_changing_one_bit_of_an_index_changes_each_bit_half_the_time(bits):
    index = np.random.default_rng(0).integers(0, 2**bits, 2000)
    order = draw(2**bits, index)
    for bit in range(bits):
        changed = order ^ draw(2**bits, index ^ 1 << bit)
        rates = (changed[:, None] >> np.arange(bits) & 1).mean(axis=0)
        assert np.abs(rates - 0.5).max() < 0.06


def test_a_lane_of_the_local_shuffle_reads_a_few_blocks_at_a_time():
    size, block = 1_000_000, 100
    lane = draw(size, range(5, size, _native.LANES), block=block)
    for window in lane[: len(lane) // 400 * 400].reshape(-1, 4 * block):
        gaps = np.count_nonzero(np.diff(np.sort(window)) > 1)
        assert gaps <= 5
        assert np.mean(np.abs(np.diff(window)) == 1) < 0.05


@pytest.mark.parametrize(
    ("source", "drawn", "size", "block"), [(1, 0, 5, 0), (0, -1, 5, 0), (0, 0, 0, 0), (0, 0, 5, -1)]
)
def test_the_binding_checks_its_arguments(source, drawn, size, block):
    arrays = [np.array([value], np.int64) for value in (source, drawn, size, block)]
    with pytest.raises(ValueError, match=r"out of range|negative"):
        _native.shuffled_samples(*arrays, np.zeros(1, np.uint64))
