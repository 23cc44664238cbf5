"""Ramps, skips, the run's history, and finding steps and samples."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.loader.loader import cursor_of
from shardfeed.loader.state import last_settings
from shardfeed.order import batching
from support.loader import as_version_1, common_state, looped, pairs, ranks, sized, streamed

DATA = sized(103, lengths=[1 + sample * 7 % 30 for sample in range(103)])
RAMPS = st.dictionaries(st.integers(1, 400), st.integers(1, 9), max_size=3).map(
    lambda later: {0: 2, **later}
)
SIZES = st.one_of(
    RAMPS.map(lambda ramp: {"batch_size": ramp}),
    st.integers(30, 90).map(lambda frames: {"frame_budget": frames}),
)


@pytest.fixture(autouse=True)
def small_sort_windows(monkeypatch):
    monkeypatch.setattr(batching, "_WINDOW_BATCHES", 7)


def starts(loader, count, endless):
    """The position before each of the next batches."""
    found = []
    while len(found) < count:
        position = loader.position
        for _ in islice(loader.stream() if endless else loader, count - len(found)):
            found.append(position)
            position = loader.position
    return found


@settings(max_examples=20)
@given(RAMPS, st.integers(1, 3), st.sampled_from([0, 3]))
def test_a_ramp_changes_at_the_first_step_at_or_past_each_position(ramp, world_size, prefetch):
    loader, looking = (ranks(DATA, world_size, ramp, prefetch=prefetch)[-1] for _ in range(2))
    order, position = streamed(ranks(DATA, 1, 1500), 1), 0
    for step in range(30):
        size = ramp[max(start for start in ramp if start <= position)]
        assert (loader.position, loader.batch_size) == (position, size)
        position += size * world_size
        assert (
            streamed([loader], 1) == order[position - size : position] == pairs(looking.batch(step))
        )


@settings(max_examples=20)
@given(RAMPS, st.booleans())
def test_the_length_under_a_ramp_is_that_of_the_present_epoch(ramp, drop_last):
    loaders = ranks(DATA, 2, ramp, drop_last=drop_last)
    for epoch in range(4):
        steps, done = len(loaders[0]), loaders[0].batches_done
        assert cursor_of(loaders[0]).steps_left(epoch) == steps
        seen = looped(loaders)
        assert loaders[0].batches_done - done == steps
        assert len(set(seen)) == len(seen) > 103 - (18 if drop_last else 1)


def test_an_epoch_that_a_ramp_outgrows_is_refused():
    [loader] = ranks(DATA, 1, {0: 50, 103: 200}, prefetch=2)
    assert len(list(loader)) == 2
    with pytest.raises(sf.ConfigError, match="less than one step"):
        list(loader)


@settings(max_examples=40)
@given(SIZES, st.integers(1, 3), st.booleans(), st.booleans(), st.integers(1, 70))
def test_skipping_and_counting_agree_with_taking(sizes, world_size, endless, drop_last, count):
    taking, loader = (ranks(DATA, world_size, drop_last=drop_last, **sizes)[0] for _ in range(2))
    positions = starts(taking, count + 2, endless)
    starts(loader, 1, endless)
    assert [loader.position_of(n) for n in (0, 1, count)] == [0, positions[1], positions[count]]
    loader.skip(count)
    assert (loader.position, loader.batches_done) == (positions[-1], 1)
    assert loader.position_of(1) == positions[-1]
    stats = loader.stats()
    assert (stats["skipped_steps"], stats["skipped_samples"]) == (
        count,
        positions[-1] - positions[1],
    )

    route, last = cursor_of(loader).route(endless), cursor_of(loader).next_step(endless)
    assert route.numbers_at(positions[count] + 1) in ([count], [count + 1])
    assert cursor_of(loader).own_route().numbers_at(positions[count]) == []
    if len(sizes.get("batch_size", ())) < 2:
        assert [last.moved(-k).position for k in (1, count, count + 1)] == [
            positions[k] for k in (count, 1, 0)
        ]
        with pytest.raises(sf.StateError, match="before the run's start"):
            last.moved(-count - 2)


def test_a_running_loop_follows_a_skip():
    [loader], [plain] = ranks(DATA, 1, 10, prefetch=3), ranks(DATA, 1, 10)
    batches, seen = list(map(pairs, plain)), []
    for batch in loader:
        seen.append(pairs(batch))
        if len(seen) == 2:
            loader.skip(3)
    assert seen == batches[:2] + batches[5:]


def test_a_far_skip_takes_no_time():
    [loader] = ranks(DATA, 1, {0: 2, 500: 10})
    next(iter(loader))
    loader.skip(10**15)
    assert loader.position_of(1) == loader.position > 10**16


def test_history_survives_resizes_and_seeks_but_steps_keep_their_meaning():
    loaders = ranks(DATA, 2, 3)
    streamed(loaders, 4)
    loaders = ranks(DATA, 4, 5, state=common_state(loaders))
    streamed(loaders, 2)
    for loader in loaders:
        loader.seek(position=10)
    streamed(loaders, 2)
    state = common_state(loaders)
    assert last_settings(state).items() >= {"world_size": 4, "batch_size": 5}.items()
    [loader] = ranks(DATA, 1, 7, state=state)
    assert loader.batches_done == 8
    assert [loader.position_of(n) for n in range(10)] == [0, 6, 12, 18, 24, 44, 10, 30, 50, 57]
    assert cursor_of(loader).own_route().numbers_at(45) == [5, 7]
    assert pairs(loader.batch(3)) == pairs(loader.batch(position=21))


@pytest.mark.parametrize("sizes", [{"batch_size": {0: 3, 150: 7}}, {"frame_budget": 60}])
def test_epochs_and_plain_resumes_add_nothing_to_a_state(sizes):
    unbroken, state = ranks(DATA, 2, **sizes), None
    for _ in range(12):
        looped(unbroken)
        loaders = ranks(DATA, 2, state=state, **sizes)
        looped(loaders)
        state = common_state(loaders)
    assert state == common_state(unbroken)
    assert len(cursor_of(loaders[0]).history.legs) == 1


def test_only_the_latest_legs_are_kept(monkeypatch):
    monkeypatch.setattr("shardfeed.loader.cursor.MOST_LEGS", 5)
    [loader] = ranks(DATA, 1, 2)
    for _ in range(20):
        loader.skip(1)
        streamed([loader], 1)
    assert (loader.batches_done, loader.position_of(15)) == (20, 62)
    with pytest.raises(sf.StateError, match="only to batch 15"):
        loader.position_of(14)


def test_a_remix_to_data_without_lengths_forgets_the_steps_under_a_budget():
    [old] = ranks(DATA, 1, frame_budget=60)
    steps = len(list(old))
    [loader] = ranks(sf.mix({"other": sized(9)}), 1, 3, state=old.state_dict(), remix=True)
    assert loader.position_of(steps) == 103
    with pytest.raises(sf.StateError, match="goes back only to"):
        loader.position_of(0)


def test_a_version_1_state_has_no_history():
    [old] = ranks(DATA, 1, 2)
    streamed([old], 3)
    [loader] = ranks(DATA, 1, 2, state=as_version_1(old.state_dict()))
    streamed([loader], 1)
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert (loader.batches_done, loader.position) == (None, 8)
    with pytest.raises(sf.StateError, match="version 1"):
        loader.position_of(0)


@pytest.mark.parametrize("shuffle", [True, False, "local"])
@pytest.mark.parametrize(
    "arguments", [{}, {"method": "megatron"}, {"schedule": {900: [0, 1, 4], 2000: [1, 1, 0]}}]
)
def test_find_agrees_with_a_replay(shuffle, arguments):
    sizes = {"a": 1500, "b": 70, "c": 1}
    mix = sf.mix({name: sized(n) for name, n in sizes.items()}, [9, 2, 1], **arguments)
    [loader] = ranks(mix, 1, 5000, shuffle=shuffle)
    order = np.array(pairs(loader.batch(0)))
    for source, (name, size) in enumerate(sizes.items()):
        for sample in range(0, size, 37):
            expected = np.flatnonzero((order == (source, sample)).all(axis=1)).tolist()
            assert loader.find(name, sample, until=5000) == expected
            assert loader.find(source, sample) == [at for at in expected if at < len(mix)]


def test_find_needs_no_replay_of_a_long_run():
    mix = sf.mix({"a": sized(10**11), "b": sized(10**12)}, [1, 2], size=10**12)
    [loader] = ranks(mix, 1, 1)
    found = loader.find("a", 714)
    assert len(found) in (3, 4)
    assert {one for at in found for one in pairs(loader.batch(position=at))} == {(0, 714)}
    for source, sample in [("c", 0), ("a", 10**11), (2, 0), ("a", -1)]:
        with pytest.raises(sf.ConfigError):
            loader.find(source, sample)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": {5: 2}}, "Add the key 0"),
        ({"batch_size": {}}, "Add the key 0"),
        ({"batch_size": {0: 2, 9: 0}}, r"batch_size\[9\] must be at least 1"),
        ({"batch_size": {0: 2}, "frame_budget": 99}, "cannot be a ramp"),
        ({"batch_size": 2**40}, "at most"),
        ({"batch_size": 2, "rank": 0, "world_size": 2**62}, "at most"),
        ({"batch_size": 2**20, "rank": 0, "world_size": 2**20, "shuffle": "local"}, "Lower one"),
    ],
)
def test_impossible_sizes_are_refused(arguments, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.Loader(DATA, **arguments).batch(0)


def test_the_end_of_all_positions_is_an_error_of_ours():
    [loader] = ranks(DATA, 1, 8)
    for look in (lambda: loader.batch(position=2**62), lambda: loader.skip(2**62)):
        with pytest.raises(sf.ConfigError, match="last position"):
            look()


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_skip_past_an_epochs_end_ends_the_loop(shuffle):
    [loader], taken = ranks(sized(40), 1, 4, shuffle=shuffle), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        for _ in loader:
            taken.append((epoch, loader.position))
            if loader.position == 32:
                loader.skip(5)
    assert taken == [(0, at) for at in range(4, 33, 4)] + [(1, at) for at in range(56, 81, 4)]


def test_a_subclass_may_keep_its_arguments():
    class Mine(sf.Loader):
        def __init__(self, batch_size, seed):
            self.seed = seed
            super().__init__(DATA, batch_size, seed=seed)

    loader = Mine(8, 3)
    assert (loader.batch_size, loader.seed) == (8, 3)


@pytest.mark.parametrize("setting", ["batch_size", "frame_budget", "seed", "shuffle"])
def test_a_setting_cannot_be_changed(setting):
    [loader] = ranks(DATA, 1, 8)
    with pytest.raises(AttributeError, match=f"another {setting}="):
        setattr(loader, setting, 2)
    loader.label = "train"
    assert (loader.batch_size, sf.Loader(DATA, frame_budget=99).batch_size) == (8, None)
