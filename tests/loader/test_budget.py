"""Steps, states and remixes under a frame budget."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.order import batching
from support.loader import as_version_1, common_state, looped, pairs, ranks, streamed
from support.speech import clips, write_corpus

SIZE = 150


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    some = clips([1 + number * 7 % 30 for number in range(SIZE)], 1, ("en", "en", "de"))
    return sf.utterances(write_corpus(tmp_path_factory.mktemp("mel"), some))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """About five windows an epoch, where real ones would take 800 batches each."""
    monkeypatch.setattr(batching, "_WINDOW_BATCHES", 7)


def batches(loaders, steps):
    streams = [loader.stream() for loader in loaders]
    return [pairs(next(stream)) for _ in range(steps) for stream in streams]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 6)), max_size=6), st.booleans())
def test_the_list_of_batches_goes_on_at_any_world_size(speech, legs, shuffle):
    data, state, seen = sf.mix(speech.by("language"), temperature=3), None, []
    for world_size, steps in legs:
        loaders = ranks(data, world_size, state=state, frame_budget=60, shuffle=shuffle)
        seen += batches(loaders, steps)
        state = common_state(loaders)
        assert state["position"] == sum(map(len, seen))
    assert seen == batches(ranks(data, 1, frame_budget=60, shuffle=shuffle), len(seen))


@settings(max_examples=20)
@given(st.integers(1, 12), st.booleans(), st.sampled_from([0, 2]))
def test_epochs_are_equally_long_and_drop_only_an_incomplete_step(
    speech, world_size, drop_last, prefetch
):
    [alone] = ranks(speech, 1, frame_budget=60)
    loaders = ranks(speech, world_size, frame_budget=60, drop_last=drop_last, prefetch=prefetch)
    kept = 0
    for _ in range(2):
        whole = list(alone)
        steps = len(whole) // world_size if drop_last else -(-len(whole) // world_size)
        assert len(loaders[0]) == steps
        seen = looped(loaders)
        assert seen == pairs(*whole[: steps * world_size])
        kept += len(seen)
    assert loaders[-1].stats()["dropped_samples"] == 2 * SIZE - kept


@given(
    st.lists(
        st.tuples(st.integers(30, 200), st.none() | st.integers(1, 5), st.integers(1, 4)),
        min_size=1,
        max_size=8,
    )
)
def test_new_budgets_lose_and_repeat_nothing(speech, legs):
    state, seen = None, []
    for budget, cap, steps in legs:
        [loader] = ranks(speech, 1, cap, frame_budget=budget, state=state)
        for _, batch in zip(range(steps * (loader.epoch == 0)), loader, strict=False):
            assert pairs(loader.batch(position=len(seen))) == pairs(batch)
            seen += pairs(batch)
        state = loader.state_dict()
    seen += pairs(*loader) if loader.epoch == 0 else []
    assert sorted(seen) == [(0, sample) for sample in range(SIZE)]


def test_steps_and_positions_name_the_batches_of_the_stream(speech):
    loader, other = (ranks(speech, 3, frame_budget=60)[2] for _ in range(2))
    for step in range(40):
        by_position = pairs(other.batch(position=loader.position))
        assert streamed([loader], 1) == by_position == pairs(other.batch(step))
        assert [(0, piece.sample) for piece in other.explain(step)] == by_position
    other.seek(40)
    assert as_version_1(other.state_dict()) == as_version_1(loader.state_dict())


def test_places_that_a_budget_cannot_name_are_refused(speech):
    [loader] = ranks(speech, 1, frame_budget=120)
    streamed([loader], 2)
    with pytest.raises(sf.StateError, match="inside a batch"):
        loader.batch(position=1)
    with pytest.raises(sf.StateError, match="Pass frame_budget"):
        ranks(speech, 1, 4, state=loader.state_dict())
    [smaller] = ranks(speech, 1, frame_budget=40, state=loader.state_dict())
    with pytest.raises(sf.StateError, match="position= instead"):
        smaller.batch(5)
    with pytest.raises(sf.StateError, match="frame budget changed"):
        smaller.batch(position=0)


def stopped_in_a_window(data):
    [loader] = ranks(data, 1, frame_budget=60)
    seen = streamed([loader], 12)
    state = loader.state_dict()
    rest = []
    while loader.position < state["window"][1]:
        rest += streamed([loader], 1)
    return seen, state, rest


@pytest.mark.parametrize("by_schedule", [False, True])
def test_new_weights_start_at_the_next_window_and_resume_at_every_step(speech, by_schedule):
    sources = speech.by("language")
    seen, state, rest = stopped_in_a_window(sf.mix(sources, {"de": 1, "en": 1}))
    if by_schedule:
        new = sf.mix(sources, [1, 1], schedule={len(seen): [0, 1]})
    else:
        new = sf.mix(sources, [0, 1])

    after, remix = [], not by_schedule
    while len(after) < 100:
        [loader] = ranks(new, 1, frame_budget=60, state=state, remix=remix)
        after += streamed([loader], 1)
        state, remix = loader.state_dict(), False
    assert after[: len(rest)] == rest
    assert {source for source, _ in after[len(rest) :]} == {1}
    english = [sample for source, sample in seen + after[:50] if source == 1]
    assert len(set(english)) == len(english)


def test_removing_a_source_skips_and_counts_the_rest_of_its_window(speech):
    sources = speech.by("language")
    seen, state, rest = stopped_in_a_window(sf.mix(sources))
    with pytest.warns(UserWarning, match=f"Skipping the {len(rest)} samples.*weight of 0"):
        [loader] = ranks(sf.mix({"en": sources["en"]}), 1, frame_budget=60, state=state, remix=True)
    assert (loader.position, loader.stats()["dropped_samples"]) == (len(seen + rest), len(rest))
    loader.load_state_dict(loader.state_dict())
    assert len(pairs(*loader)) == len(sources["en"]) - len(seen + rest)


def test_a_source_can_be_removed_once_its_weight_has_been_zero_for_a_window(speech):
    sources = speech.by("language")
    _, state, _ = stopped_in_a_window(sf.mix(sources))
    [loader] = ranks(sf.mix(sources, [0, 1]), 1, frame_budget=60, state=state, remix=True)
    streamed([loader], 12)
    [without] = ranks(
        sf.mix({"en": sources["en"]}, size=SIZE), 1, frame_budget=60, state=loader.state_dict()
    )
    assert streamed([without], 20) == [(0, sample) for _, sample in streamed([loader], 20)]


@pytest.mark.parametrize("convert", [dict, as_version_1])
def test_a_schedules_future_may_change_while_a_remix_waits_for_its_window(speech, convert):
    sources = speech.by("language")
    _, state, rest = stopped_in_a_window(sf.mix(sources, [1, 1]))
    [remixed] = ranks(sf.mix(sources, [2, 1]), 1, frame_budget=60, state=state, remix=True)
    state = remixed.state_dict()
    if convert is not dict:
        state = convert(state) | {"phases": [phase[:4] for phase in state["phases"]]}
    annealed = sf.mix(sources, [2, 1], schedule={remixed.position + 1: [0, 1]})
    after = streamed(ranks(annealed, 1, frame_budget=60, state=state), 30)
    assert after[: len(rest)] == rest
    assert {source for source, _ in after[len(rest) :]} == {1}
    with pytest.raises(sf.StateError, match="remix=True"):
        ranks(sf.mix(sources, [3, 1]), 1, frame_budget=60, state=state)
