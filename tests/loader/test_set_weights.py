import json
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.loader import run
from shardfeed.order import batching
from support.loader import common_state, pairs, ranks, sized, streamed

SOURCES = {"a": sized(37), "b": sized(50), "c": sized(11)}
WEIGHTS = st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any)


def steer(loaders, weights):
    for loader in loaders:
        loader.set_weights(weights)


def sources_of(seen):
    return Counter(source for source, _ in seen)


@pytest.mark.filterwarnings("ignore:The mix will never draw")
@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 4), WEIGHTS, st.sampled_from([0, 0, 1, 2, 3])), max_size=8),
    st.sampled_from([{}, {"temperature": 2}]),
    st.sampled_from([{}, {70: [1, 1, 97]}]),
)
def test_it_equals_a_schedule_entry_through_resumes_into_the_same_mix(events, rules, schedule):
    data = sf.mix(SOURCES, [3, 2, 1], schedule=schedule, **rules)
    loaders, seen, entries = ranks(data, 2, 3), [], dict(schedule)
    for steps, weights, world_size in events:
        seen += streamed(loaders, steps)
        steer(loaders, weights)
        entries[loaders[0].position] = weights
        if world_size:
            loaders = ranks(data, world_size, 2, state=common_state(loaders))
    seen += streamed(loaders, 15)
    scheduled = sf.mix(SOURCES, [3, 2, 1], schedule=entries, **rules)
    assert seen == pairs(ranks(scheduled, 1, len(seen))[0].batch(0))
    [whole] = ranks(data, 1, len(seen), state=common_state(loaders))
    assert pairs(whole.batch(0)) == seen


def test_a_change_at_every_step_keeps_the_shares_and_a_bounded_state(monkeypatch):
    monkeypatch.setattr(run, "MOST_PAST_ENTRIES", 60)
    data, rng = sf.mix(SOURCES), np.random.default_rng(0)
    [loader] = ranks(data, 1, 8, prefetch=2)
    stream, due, seen, sizes = loader.stream(), np.zeros(3), [], []
    for step in range(300):
        weights = rng.random(3) * [1, 1, 0.01]
        loader.set_weights(dict(zip(SOURCES, weights, strict=True)))
        seen += pairs(next(stream))
        due += 8 * weights / weights.sum()
        assert abs(np.bincount([source for source, _ in seen], minlength=3) - due).max() < 3
        if step % 100 == 99:
            sizes.append(len(json.dumps(loader.state_dict())))
    assert max(sizes) < 1.1 * sizes[0]
    own = [sample for source, sample in seen if source == 0]
    assert all(sorted(own[at : at + 37]) == [*range(37)] for at in range(0, len(own) - 37, 37))

    [resumed] = ranks(data, 1, 8, state=loader.state_dict())
    for one in (loader, resumed, pickle.loads(pickle.dumps(loader))):
        assert pairs(one.batch(position=one.position_of(280))) == seen[8 * 280 : 8 * 281]
        assert pairs(one.batch(305)) == pairs(loader.batch(305))
        with pytest.raises(sf.StateError, match="earlier state"):
            one.explain(5)
    loader.close()


def test_changes_at_every_step_waste_no_reads():
    read = []
    data = sf.mix([one.map(lambda item, rng: read.append(1) or item) for one in SOURCES.values()])
    with sf.Loader(data, 2, prefetch=8) as loader:
        stream = loader.stream()
        next(stream)
        for step in range(30):
            loader.set_weights([1, 1, 1 + step])
            next(stream)
            if step == 0:  # the first change voids what was read ahead
                read.clear()
    assert len(read) == 2 * 29


def test_inside_an_update_it_waits_for_the_next_one():
    data = sf.mix(SOURCES, [1, 0, 0])
    loaders = ranks(data, 2, 2, global_batch_size=16)
    streamed(loaders, 5)
    steer(loaders, [0, 1, 0])
    resumed = ranks(data, 1, 4, global_batch_size=16, state=common_state(loaders))
    assert [source for source, _ in streamed(loaders, 7)] == [0] * 12 + [1] * 16
    assert [source for source, _ in streamed(resumed, 8)] == [0] * 16 + [1] * 16


def test_under_a_budget_it_waits_for_the_next_sort_window(monkeypatch):
    monkeypatch.setattr(batching, "_WINDOW_BATCHES", 5)
    data = sf.mix([sized(200, lengths=[2] * 200, version=name) for name in "ab"], [1, 0])
    loaders = ranks(data, 1, frame_budget=8)
    streamed(loaders, 2)
    steer(loaders, [0, 1])
    resumed = ranks(data, 1, frame_budget=8, state=common_state(loaders))
    seen = streamed(loaders, 8)
    assert [source for source, _ in seen] == [0] * 12 + [1] * 20
    assert streamed(resumed, 8) == seen


def test_caps_and_groups_still_apply():
    group = sf.mix({"b": SOURCES["b"], "c": SOURCES["c"]}, [3, 1])
    data = sf.mix({"a": SOURCES["a"], "rest": group}, [1, 9], size=200, max_passes={"a": 2})
    loaders = ranks(data, 1, 10)
    seen = streamed(loaders, 5)
    steer(loaders, {"a": 9, "rest": 1})
    seen += streamed(loaders, 5)
    loaders = ranks(data, 2, 5, state=common_state(loaders))
    counts = sources_of(seen + streamed(loaders, 10))
    assert counts[0] == 74
    assert abs(counts[1] - 0.75 * 126) < 3

    [loader] = ranks(data, 1, 10)
    before = loader.state_dict()
    with pytest.raises(sf.ConfigError, match="max_passes"):
        loader.set_weights({"a": 1, "rest": 0})
    assert loader.state_dict() == before


@pytest.mark.parametrize("method", ["even", "megatron"])
def test_the_change_outlasts_a_resume_unless_the_mix_is_rewritten(method):
    def mixed(weights, **sources):
        return sf.mix(SOURCES | sources, weights, method=method)

    loaders = ranks(mixed([1, 1, 0]), 1, 10)
    streamed(loaders, 3)
    steer(loaders, [0, 0.25, 0.75])
    streamed(loaders, 2)
    state = common_state(loaders)
    grown = mixed([1, 1, 0], c=SOURCES["c"].extended(sized(9)))
    for data in mixed([1, 1, 0]), grown, mixed([1, 1, 0, 0], d=sized(5)):
        for remix in (False, True):
            counts = sources_of(streamed(ranks(data, 1, 10, state=state, remix=remix), 10))
            assert counts == pytest.approx({1: 25, 2: 75}, abs=3)

    without_c = sf.mix({name: SOURCES[name] for name in "ab"}, [1, 1], method=method)
    for data, shares in (mixed([4, 1, 0]), {0: 80, 1: 20}), (without_c, {0: 50, 1: 50}):
        with pytest.raises(sf.StateError, match="remix=True"):
            ranks(data, 1, 10, state=state)
        counts = sources_of(streamed(ranks(data, 1, 10, state=state, remix=True), 10))
        assert counts == pytest.approx(shares, abs=3)


def test_a_running_loop_follows_and_keeps_its_epoch():
    with sf.Loader(sf.mix(SOURCES, [1, 0, 0], size=40), 4, fields="source_ids") as loader:
        seen = []
        for step, batch in enumerate(loader):
            seen += set(batch["source_ids"].tolist())
            if step == 3:
                loader.set_weights({"a": 0, "b": 0, "c": 1})
    assert seen == [0] * 4 + [2] * 6


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1, "b": 1}, "leaves out 'c'"),
        ({"a": 1, "b": 1, "c": 1, "d": 1}, "'d'"),
        ([0, 0, 0], "is 0"),
        ([1, -1, 1], "not negative"),
        ([1, float("nan"), 1], "finite"),
        (None, "dict or a list"),
    ],
)
def test_wrong_weights_are_refused(weights, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.Loader(sf.mix(SOURCES), 4).set_weights(weights)


def test_a_bare_dataset_has_no_weights():
    with pytest.raises(sf.ConfigError, match=r"sf\.mix"):
        sf.Loader(sized(9), 4).set_weights({"default": 1})


def test_a_long_schedule_goes_on_after_a_change_and_a_resume(monkeypatch):
    for module in ("run", "state"):
        monkeypatch.setattr(f"shardfeed.loader.{module}.MOST_PAST_ENTRIES", 12)
    schedule = {at: [1 + at % 7, 2, 3 + at] for at in range(0, 600, 20)}
    data, entries = sf.mix(SOURCES, schedule=schedule), dict(schedule)
    loaders, seen = ranks(data, 2, 3), []
    for steps in (22, 1, 30, 2):
        seen += streamed(loaders, steps)
        loaders = ranks(data, 2, 3, state=common_state(loaders))
        entries[loaders[0].position] = [9, steps, 1]
        steer(loaders, [9, steps, 1])
    seen += streamed(loaders, 20)
    assert seen == pairs(ranks(sf.mix(SOURCES, schedule=entries), 1, len(seen))[0].batch(0))
