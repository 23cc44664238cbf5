"""At every position, each source is within 3 samples of the sum of its weights so far."""

import json

import numpy as np
import pytest

import shardfeed as sf
from support.loader import counting, pairs, ranks, streamed

pytestmark = pytest.mark.filterwarnings("ignore:The mix will never draw")

SIZE = 53  # of each source


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("shares"), SIZE)


def random_weights(rng, base):
    """Weights that drift, jump or are partly 0. Some sources stay tiny throughout."""
    weights = base * rng.choice([rng.uniform(0.95, 1.05, len(base)), rng.random(len(base)) ** 3])
    if rng.random() < 0.2:
        weights = weights * (rng.random(len(base)) < 0.5)
    return np.ceil(weights * 1e7) if weights.any() else np.ceil(base * 1e7)


def normalised(weights):
    return weights / weights.sum(axis=-1, keepdims=True)


def assert_fair(seen, shares):
    """`shares` has a row for each position."""
    source, sample = np.array(seen).T
    lags = np.cumsum(shares - np.eye(shares.shape[1])[source], axis=0)
    assert abs(lags).max() < 3
    assert shares[np.arange(len(source)), source].all()
    for own in np.unique(source):
        samples = sample[source == own].tolist()
        for start in range(0, len(samples), SIZE):
            assert len(set(samples[start : start + SIZE])) == len(samples[start : start + SIZE])


def live(rng, make, legs, longest):
    """The samples of a run that is resumed or remixed after each leg, and the shares it was due."""
    seen, due, state = [], [], None
    for leg in range(legs):
        if not leg or rng.random() < 0.7:
            data, shares_at = make()
        world_size, batch_size = int(rng.integers(1, 3)), int(rng.integers(1, longest))
        loaders = ranks(data, world_size, batch_size, state=state, remix=True)
        due.append(shares_at(len(seen) + np.arange(world_size * batch_size)))
        seen += streamed(loaders, 1)
        state = loaders[0].state_dict()
    return seen, np.concatenate(due), loaders[0]


@pytest.mark.parametrize(
    ("count", "entries", "legs", "longest"),
    [(3, 3000, 3, 6000), (2, 1, 150, 4), (8, 200, 20, 300), (40, 30, 30, 200), (400, 40, 3, 3000)],
)
@pytest.mark.parametrize("seed", range(2))
def test_shares_hold_over_schedules_remixes_and_resumes(view, seed, count, entries, legs, longest):
    rng = np.random.default_rng(seed)
    base = normalised(rng.choice([1, 1, 1e-2, 1e-3], count))
    base[0] = max(base[0], 0.4 * seed)  # beside many small ones, it must not bear their rounding

    def make():
        starts = np.unique([0, *rng.integers(legs * longest, size=entries - 1)])
        rows = np.array([random_weights(rng, base) for _ in starts])
        schedule = dict(zip(starts.tolist(), rows.astype(int).tolist(), strict=True))
        data = sf.mix([view] * count, schedule=schedule)
        return data, lambda at: normalised(rows)[starts.searchsorted(at, "right") - 1]

    seen, due, loader = live(rng, make, legs, longest)
    assert_fair(seen, due)
    if count <= 8 and entries < 100:  # else a state keeps too little of the past
        assert loader.find(*seen[5], until=len(seen)) == [
            at for at, pair in enumerate(seen) if pair == seen[5]
        ]


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize("order", [1, -1])
def test_shares_hold_while_equal_sources_retire_one_by_one(view, every, order):
    rows = np.triu(np.ones((200, 200), int))[:, ::order]
    schedule = dict(zip(range(0, 200 * every, every), rows.tolist(), strict=True))
    data = sf.mix({f"{n:03}": view for n in range(200)}, schedule=schedule)
    assert_fair(streamed(ranks(data, 1, 200 * every), 1), normalised(rows).repeat(every, axis=0))


@pytest.mark.parametrize("method", ["even", "megatron"])
def test_shares_hold_inside_groups_and_under_either_method(view, method):
    rng, inside = np.random.default_rng(0), np.array([900, 99, 1])

    def make():
        first, second = rng.integers(1, 99, 2).tolist()
        data = sf.mix([view, sf.mix([view] * 3, inside)], [first, second], method=method)
        shares = normalised(np.array([first, *second * normalised(inside)]))
        return data, lambda at: np.tile(shares, (len(at), 1))

    assert_fair(*live(rng, make, 120, 120)[:2])


@pytest.mark.parametrize("legs", [1, 20])
def test_shares_hold_under_caps_which_are_met_exactly(view, legs):
    # The cap leaves "0" a share of 53 in 12,000, and the rest goes to the others in proportion.
    size, small, seen, state = 12_000, [1] * 50, [], None
    rows = np.array([[900, 2000 + 10 * n, 4000 - 10 * n, *small] for n in range(150)])
    shares = np.repeat(normalised(rows * (np.arange(53) > 0)) * (1 - SIZE / size), 80, axis=0)
    shares[:, 0] = SIZE / size
    schedule = dict(zip(range(0, size, 80), rows.tolist(), strict=True))
    data = sf.mix([view] * 53, schedule=schedule, size=size, max_passes={"0": 1})
    for _ in range(legs):  # a remix and one back, after which the weights are lowered anew
        state = ranks(sf.mix([view] * 53), 1, 1, state=state, remix=True)[0].state_dict()
        loaders = ranks(data, 1, size // legs, state=state, remix=True)
        seen += streamed(loaders, 1)
        state = loaders[0].state_dict()
    assert_fair(seen, shares)
    assert sum(source == 0 for source, _ in seen) == SIZE


def test_a_late_position_is_reached_directly_and_the_state_stays_small(view):
    schedule = {10**10 * n + n: [7 + n, 5, 1e-10] for n in range(100)}
    [loader] = ranks(sf.mix([view] * 3, schedule=schedule, size=10**12), 1, 8)
    loader.seek(position=10**12)
    lengths = np.diff([*schedule, 10**12])
    due = lengths @ normalised(np.array([*schedule.values()]))
    state = loader.state_dict()
    assert abs([count for _, count, *_ in state["sources"]] - due).max() < 3
    assert len(json.dumps(state)) < 30_000


def test_a_local_shuffle_deals_the_same_samples_after_a_change_of_weights(view):
    data = sf.mix([view] * 3, [3, 2, 2], schedule={5: [1, 9, 3], 3001: [5, 1, 0]})
    [one], many = (ranks(data, n, 192 // n, shuffle="local") for n in (1, 4))
    for step in range(40):
        dealt = pairs(*(loader.batch(step) for loader in many))
        assert sorted(dealt) == sorted(pairs(one.batch(step)))
