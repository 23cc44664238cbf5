import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from support.loader import SEQ_LEN, common_state, counting, looped, pairs, ranks, streamed


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    sizes = {"web": 23, "code": 7, "math": 11}
    return {name: counting(tmp_path_factory.mktemp(name), size) for name, size in sizes.items()}


def blend(sources, weights, **settings):
    return sf.mix({name: sources[name] for name in weights}, weights, **settings)


def named(mix, drawn):
    return [(list(mix.sources)[source], sample) for source, sample in drawn]


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("shuffle", [True, False, "local"])
def test_resuming_at_every_step_of_three_epochs_changes_nothing(sources, shuffle, drop_last):
    settings = {"shuffle": shuffle, "drop_last": drop_last, "prefetch": 3}
    unbroken = ranks(sources["web"], 2, 2, **settings)
    expected = [sample for _ in range(3) for sample in looped(unbroken)]
    state, seen = None, []
    while (loaders := ranks(sources["web"], 2, 2, state=state, **settings))[0].epoch < 3:
        seen += pairs(*(next(iter(loader)) for loader in loaders))
        state = common_state(loaders)
    assert seen == expected


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 6)), max_size=8),
    st.sampled_from([{}, {"schedule": {17: [0, 1, 1], 40: [5, 1, 0]}}, {"method": "megatron"}]),
)
def test_the_order_goes_on_at_any_world_and_batch_size(sources, legs, settings):
    state, seen = None, []
    for world_size, batch_size, steps in legs:
        loaders = ranks(sf.mix(sources, [3, 2, 1], **settings), world_size, batch_size, state=state)
        seen += streamed(loaders, steps)
        state = common_state(loaders)
    assert seen == streamed(ranks(sf.mix(sources, [3, 2, 1], **settings), 1, 1), len(seen))


def test_prefetched_batches_are_not_counted(sources):
    loaders = ranks(sources["web"], 1, 2, prefetch=8)
    seen = streamed(loaders, 3)
    seen += streamed(ranks(sources["web"], 1, 2, state=loaders[0].state_dict(), threads=1), 5)
    assert seen == streamed(ranks(sources["web"], 1, 16), 1)


def test_a_state_loads_after_the_data_has_moved_but_not_after_it_was_rewritten(tmp_path):
    loaders = ranks(counting(tmp_path / "old", 9, 9), 1, 2)
    streamed(loaders, 2)
    state, expected = loaders[0].state_dict(), streamed(loaders, 3)
    assert str(tmp_path) not in json.dumps(state)
    moved = shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    assert streamed(ranks(sf.tokens(moved).windows(SEQ_LEN), 1, 2, state=state), 3) == expected

    np.save(moved / "shard_1.npy", np.load(moved / "shard_1.npy") + 1)
    with pytest.raises(sf.StateError, match="other data for the source 'default': content was"):
        ranks(sf.tokens(moved).windows(SEQ_LEN), 1, 2, state=state, remix=True)


@pytest.mark.parametrize(
    ("weights", "mix_settings", "settings", "message"),
    [
        ({"web": 1, "code": 1}, {}, {"seed": 1}, "seed=0, but this loader has seed=1"),
        ({"web": 1, "code": 1}, {}, {"shuffle": "local"}, "shuffle=True"),
        ({"web": 3, "code": 1}, {}, {}, "'web' had 0.5 and has 0.75.*remix=True"),
        ({"web": 1, "math": 1}, {}, {}, "'code' had 0.5 and has 0; 'math' had 0 and has 0.5"),
        ({"web": 1, "code": 1}, {"schedule": {9: [1, 3]}}, {}, "from sample 9 on"),
        ({"web": 1, "code": 1}, {"method": "megatron"}, {}, "method='even', not 'megatron'"),
    ],
)
def test_a_refusal_says_what_differs(sources, weights, mix_settings, settings, message):
    [saved] = ranks(blend(sources, {"web": 1, "code": 1}), 1, 2)
    saved.seek(5)
    [loader] = ranks(blend(sources, weights, **mix_settings), 1, 2, **settings)
    with pytest.raises(sf.StateError, match=message):
        loader.load_state_dict(saved.state_dict())
    assert loader.position == 0


@pytest.mark.parametrize("stop", [0, 10, 20])
def test_changing_the_schedules_future_needs_no_remix(sources, stop):
    old = sf.mix(sources, [1, 1, 1], schedule={20: [1, 0, 0]})
    new = sf.mix(sources, [1, 1, 1], schedule={20: [0, 1, 2], 33: [1, 1, 0]})
    loaders = ranks(old, 1, 1)
    seen = streamed(loaders, stop)
    seen += streamed(ranks(new, 1, 1, state=loaders[0].state_dict()), 50 - stop)
    assert seen == streamed(ranks(new, 1, 50), 1)


@pytest.mark.parametrize("method", ["even", "megatron"])
def test_two_remixes_keep_every_sources_place_and_resume_at_every_step(sources, method):
    legs = [{"web": 1, "code": 2}, {"math": 1, "web": 3}, {"code": 1, "web": 1, "math": 2}]
    state, seen = None, []
    for weights in legs:
        mix = blend(sources, weights, method=method)
        leg = named(mix, streamed(ranks(mix, 1, 3, state=state, remix=True), 12))
        shares = {name: 36 * weight / sum(weights.values()) for name, weight in weights.items()}
        assert Counter(name for name, _ in leg) == pytest.approx(shares, abs=1)
        for step in range(12):  # with or without remix, a state of the same mix just goes on
            loaders = ranks(mix, 3, 1, state=state, remix=step % 2 == 0)
            assert named(mix, streamed(loaders, 1)) == leg[3 * step : 3 * step + 3]
            state = common_state(loaders)
        seen += leg

    for name, view in sources.items():
        samples = [sample for source, sample in seen if source == name]
        alone = streamed(ranks(sf.mix({name: view}), 1, len(samples)), 1)
        assert samples == [sample for _, sample in alone]


def test_positions_before_a_remix_are_refused(sources):
    [old] = ranks(sources["web"], 1, 2)
    old.seek(5)
    mix = sf.mix({"default": sources["web"], "code": sources["code"]})
    [loader] = ranks(mix, 1, 2, state=old.state_dict(), remix=True)
    assert pairs(loader.batch(5)) == streamed([loader], 1)
    for look in (loader.batch, loader.explain, loader.seek):
        with pytest.raises(sf.StateError, match="before the mix"):
            look(4)


@pytest.mark.parametrize(("size", "first_loop", "epoch"), [(50, 44, 2), (8, 2, 2), (4, 4, 3)])
def test_a_new_size_ends_the_present_epoch_sooner_or_later(sources, size, first_loop, epoch):
    [old] = ranks(sf.mix(sources, size=20), 1, 2)
    old.seek(13)
    [loader] = ranks(sf.mix(sources, size=size), 1, 2, state=old.state_dict())
    assert pairs(*loader) == streamed([old], first_loop // 2)
    assert loader.epoch == epoch
    assert len(pairs(*loader)) == size


def test_positions_before_a_smaller_size_have_epochs_and_states(sources):
    [old] = ranks(sf.mix(sources, size=20), 1, 2)
    old.seek(13)
    [loader] = ranks(sf.mix(sources, size=8), 1, 2, state=old.state_dict())
    for position in range(30):
        loader.seek(position=position)
        assert loader.epoch == (position >= 20) + (position >= 28)
        ranks(sf.mix(sources, size=8), 1, 2, state=loader.state_dict())
    loader.set_epoch(0)
    assert loader.position == 0


def test_a_late_megatron_state_does_not_walk_from_the_start(sources):
    mix = blend(sources, {"web": 1, "code": 1}, method="megatron")
    state = ranks(mix, 1, 2)[0].state_dict()
    state.update(position=2 * 10**12, epoch_start=2 * 10**12)
    for source in state["sources"]:
        source[1] = 10**12
    [loader] = ranks(mix, 1, 2, state=state)
    assert [source for source, _ in streamed([loader], 2)] == [0, 1, 0, 1]
    assert [source[1] for source in loader.state_dict()["sources"]] == [10**12 + 2] * 2


def test_loading_leaves_the_state_as_it_was(sources):
    [loader] = ranks(sf.mix(sources), 1, 2)
    streamed([loader], 4)
    state = loader.state_dict()
    text = json.dumps(state)
    loader.load_state_dict(state)
    assert json.loads(text) == state == loader.state_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: [state], "not a loader's state"),
        (lambda state: {"loader": state}, "not a loader's state"),
        (lambda state: {**state, "version": 4}, "upgrade"),
        (lambda state: {**state, "order": 2}, "upgrade"),
        (lambda state: {k: v for k, v in state.items() if k != "epoch"}, "lacks 'epoch'"),
        (lambda state: {**state, "position": -1}, "damaged"),
        (lambda state: {**state, "position": 7}, "do not add up"),
        (lambda state: {**state, "phases": []}, "damaged"),
        (lambda state: {**state, "sources": None}, "damaged"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(sources, change, message):
    [loader] = ranks(sf.mix(sources), 1, 2)
    with pytest.raises(sf.StateError, match=message):
        loader.load_state_dict(change(loader.state_dict()))
