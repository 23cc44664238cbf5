"""Groups, units, caps and amounts."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.datasets.mix import tally
from support.loader import SEQ_LEN, counting, pairs, ranks, sized, streamed
from support.speech import clips, write_corpus
from support.tokens import joined, write_bin

pytestmark = pytest.mark.filterwarnings("ignore:The mix will never draw")


def drawn(mix, count=None, start=0, **settings):
    """How many samples each leaf gives, by name."""
    [loader] = ranks(mix, 1, count or len(mix), **settings)
    sources = Counter(loader.batch(position=start)["source_ids"].tolist())
    return {name: sources[number] for number, name in enumerate(mix.leaves)}


@pytest.fixture
def nested():
    code = sf.mix({"py": sized(30), "js": sized(10)}, [1, 1])
    return sf.mix({"web": sized(100), "code": code}, {"web": 3, "code": 1}, size=800)


def test_groups_are_read_as_one_flat_mix_of_their_leaves(nested):
    flat = sf.mix(nested.leaves, {"web": 6, "code/py": 1, "code/js": 1}, size=800)
    assert list(nested.sources) == ["web", "code"]
    assert list(nested.leaves) == ["web", "code/py", "code/js"]
    assert streamed(ranks(nested, 2, 8), 30) == streamed(ranks(flat, 2, 8), 30)


def test_groups_nest_and_take_default_weights_and_temperatures():
    inner = sf.mix({"x": sized(100), "y": sized(400)}, temperature=2)
    mix = sf.mix({"a": sized(300), "b": sf.mix({"c": inner, "d": sized(100)})})
    assert drawn(mix) == pytest.approx({"a": 300, "b/c/x": 167, "b/c/y": 333, "b/d": 100}, abs=1)


def test_a_source_that_moves_into_a_group_begins_again_only_if_that_is_asked_for():
    a, b = sized(30, version="1"), sized(10)
    [before] = ranks(sf.mix({"a": a, "b": b}), 1, 4)
    streamed([before], 2)
    moved = sf.mix({"group": sf.mix({"a": a}), "b": b})
    with pytest.raises(sf.StateError, match=r"data of 'a'.*changed=\['group/a'\]"):
        ranks(moved, 1, 4, state=before.state_dict(), remix=True)
    [loader] = ranks(moved, 1, 4)
    loader.load_state_dict(before.state_dict(), remix=True, changed=["group/a"])
    assert loader.stats()["share/group/a"] == 0


@pytest.mark.parametrize("none", [None, float("inf")])
def test_a_leaf_may_be_exempt_from_its_groups_cap(none):
    group = sf.mix({"a": sized(10), "b": sized(10)})
    mix = sf.mix({"group": group}, size=100, max_passes={"group": 1, "group/b": none})
    assert drawn(mix) == {"group/a": 10, "group/b": 90}


def test_a_group_may_repeat_the_outer_method():
    group = sf.mix({"a": sized(30), "b": sized(10)}, method="megatron")
    mix = sf.mix({"group": group, "c": sized(40)}, method="megatron")
    assert drawn(mix) == {"group/a": 30, "group/b": 10, "c": 40}


def test_indexing_goes_through_a_group_by_its_own_order():
    inner = sf.mix([["a", "b"], ["x"]], [1, 1])
    outer = sf.mix([inner, ["1", "2", "3"]], [1, 1], size=8)
    located = [outer.locate(index) for index in range(8)]
    assert [sample for source, sample in located if source == 0] == [0, 1, 2, 0]
    assert list(outer) == [outer.sources[str(source)][sample] for source, sample in located]


def test_tables_and_stats_show_groups(nested):
    assert [line.split() for line in nested.describe().splitlines()[1:]] == [
        ["web", "100", "75.00%", "600", "6.00"],
        ["code", "40", "25.00%", "200", "5.00"],
        ["code/py", "30", "12.50%", "100", "3.33"],
        ["code/js", "10", "12.50%", "100", "10.00"],
    ]
    assert [one.passes for one in tally(nested, 1600)][:2] == [12, 10]
    [loader] = ranks(nested, 1, 8)
    streamed([loader], 3)
    shares = {key: value for key, value in loader.stats().items() if key.startswith("share/")}
    expected = {"web": 0.75, "code": 0.25, "code/py": 0.125, "code/js": 0.125}
    assert shares == {f"share/{name}": share for name, share in expected.items()}


@pytest.fixture
def padded(tmp_path):
    """Rows of 16 that hold 4 and 16 tokens each."""
    return {
        name: sf.tokens(
            write_bin(tmp_path / f"{name}.bin", joined([[1] * (length - 1) + [0]] * count)),
            dtype="uint16",
            eos=0,
        ).rows(16)
        for name, length, count in [("short", 4, 400), ("long", 16, 25)]
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"weights": [1, 1]}, [0.5, 0.5]), ({}, [0.8, 0.2]), ({"temperature": 2}, [2 / 3, 1 / 3])],
)
def test_weights_in_tokens_count_no_padding(padded, settings, expected):
    mix = sf.mix(padded, unit="tokens", size=3400, **settings)
    batch = sf.Loader(mix, 3400, fields=("source_ids", "attention_mask")).batch(0)
    tokens = np.bincount(batch["source_ids"], batch["attention_mask"].sum(axis=1))
    assert tokens / tokens.sum() == pytest.approx(expected, abs=0.002)
    shown = [line.split()[-2] for line in mix.describe().splitlines()[1:]]
    assert shown == [f"{count:,.0f}" for count in tokens]


def test_a_group_keeps_its_share_of_tokens_when_a_cap_moves_its_mean(padded):
    group = sf.mix(padded, [1, 1])
    settings = {"unit": "tokens", "size": 1000, "max_passes": {"both/long": 1}}
    counts = drawn(sf.mix({"both": group, "other": padded["long"]}, [1, 1], **settings))
    assert counts["both/long"] == 25
    assert 4 * counts["both/short"] + 400 == pytest.approx(16 * counts["other"], rel=0.01)


def test_weights_in_hours_count_frames(tmp_path):
    speech = sf.utterances(write_corpus(tmp_path, clips([10, 40] * 20, 1, ("en", "de"))))
    mix = sf.mix(speech.by("language"), {"en": 1, "de": 1}, unit="hours", size=500)
    assert drawn(mix) == {"de": 100, "en": 400}


def test_a_cap_lowers_a_weight_evenly_and_leaves_the_others_in_proportion():
    sources = {"a": sized(100), "b": sized(10**5), "c": sized(10**5)}
    mix = sf.mix(sources, [4, 3, 1], size=2000, max_passes=4)
    for start in (0, 1000):
        assert drawn(mix, 1000, start) == {"a": 200, "b": 600, "c": 200}


def test_a_cap_that_is_not_reached_changes_nothing():
    sources = {"a": sized(101), "b": sized(317)}
    free, capped = (sf.mix(sources, [1, 2], size=1000, max_passes=n) for n in (None, 4))
    assert streamed(ranks(free, 1, 1000), 1) == streamed(ranks(capped, 1, 1000), 1)


@pytest.mark.parametrize(
    ("max_passes", "expected"),
    [
        ({"code/js": 2}, [600, 180, 20]),
        (5, [500, 150, 50]),
        ({"code": 2}, [720, 60, 20]),
        ({"code": 2, "code/js": 0.5}, [735, 60, 5]),
    ],
)
def test_a_freed_share_goes_to_its_own_group_first(nested, max_passes, expected):
    mix = sf.mix(nested.sources, [3, 1], size=sum(expected), max_passes=max_passes)
    assert list(drawn(mix).values()) == expected


def test_a_cap_multiplies_each_phases_weight_by_one_factor():
    sources, anneal = {"a": sized(1000), "b": sized(10**6)}, {9000: [3, 1]}
    mix = sf.mix(sources, [1, 1], schedule=anneal, size=10_000, max_passes=2)
    early, late = drawn(mix, 9000), drawn(mix, 1000, 9000)
    assert early["a"] + late["a"] == 2000
    assert late["a"] / late["b"] == pytest.approx(3 * early["a"] / early["b"], rel=0.01)


@given(
    st.lists(st.integers(1, 30), min_size=3, max_size=3),
    st.lists(
        st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any), min_size=1, max_size=4
    ),
    st.integers(1, 25),
)
def test_caps_hold_exactly_or_the_run_cannot_be_filled(sizes, rows, length):
    # Hall's theorem: a run can be filled if each set of sources covers the phases that only it may.
    subsets = [{i for i in range(3) if mask >> i & 1} for mask in range(1, 8)]
    weighted = [{i for i, weight in enumerate(row) if weight} for row in rows]
    fillable = all(
        sum(2 * sizes[i] for i in subset) >= length * sum(own <= subset for own in weighted)
        for subset in subsets
    )
    settings = {"size": length * len(rows), "max_passes": 2}
    settings["schedule"] = {length * phase: row for phase, row in enumerate(rows)}
    if not fillable:
        with pytest.raises(sf.ConfigError, match="max_passes cannot be kept"):
            sf.mix(map(range, sizes), **settings)
        return
    mix = sf.mix(map(range, sizes), **settings)
    sources = [mix.locate(index)[0] for index in range(len(mix))]
    assert all(sources.count(i) <= 2 * size for i, size in enumerate(sizes))
    assert all(source in weighted[index // length] for index, source in enumerate(sources))


def test_caps_do_not_depend_on_the_order_of_the_sources():
    sources, weights = {"a": sized(7), "b": sized(11), "c": sized(99)}, {"a": 1, "b": 1, "c": 1}
    settings = {"size": 101, "max_passes": 2, "schedule": {33: {"a": 5, "b": 1, "c": 2}}}
    one, other = (
        sf.mix(dict(s), weights, **settings) for s in (sources, reversed(sources.items()))
    )
    backwards = [(2 - source, sample) for source, sample in streamed(ranks(other, 1, 101), 1)]
    assert streamed(ranks(one, 1, 101), 1) == backwards


def capped(size, **settings):
    return sf.mix({"a": sized(100), "b": sized(5000)}, [1, 1], size=size, max_passes=2, **settings)


@pytest.mark.parametrize(("size", "settings"), [(4000, {}), (1000, {"schedule": {900: [9, 1]}})])
def test_a_resume_with_another_plan_keeps_the_past_and_caps_the_rest(size, settings):
    [old] = ranks(capped(1000), 1, 10)
    past, mix = streamed([old], 50), capped(size, **settings)
    state, rest = old.state_dict(), []
    while len(rest) < size - 500:
        [loader] = ranks(mix, 1, 50, state=state)
        rest += streamed([loader], 2)
        state = loader.state_dict()
    assert rest == streamed(ranks(mix, 1, size - 500, state=old.state_dict()), 1)
    assert pairs(loader.batch(0)) == past[:50]
    assert Counter(one for one in past + rest if one[0] == 0) == {(0, i): 2 for i in range(100)}


def test_a_cap_does_not_excuse_other_weights():
    [old] = ranks(capped(1000), 1, 10)
    old.seek(5)
    other = sf.mix(capped(1000).sources, [1, 9], size=1000, max_passes=2)
    with pytest.raises(sf.StateError, match="remix=True"):
        ranks(other, 1, 10, state=old.state_dict())
    ranks(other, 1, 10, state=old.state_dict(), remix=True)


def test_a_resume_that_cannot_be_filled_is_refused():
    sources = {"a": sized(50), "b": sized(500)}
    [old] = ranks(sf.mix(sources, [1, 0]), 1, 10)
    old.seek(9)
    mix = sf.mix(sources, [1, 1], schedule={900: [1, 0]}, size=950, max_passes=2)
    with pytest.raises(sf.ConfigError, match="860 samples from position 90 on"):
        ranks(mix, 1, 10, state=old.state_dict(), remix=True)


def test_a_run_past_its_size_stops_only_where_it_would_pass_a_cap():
    loader = sf.Loader(capped(100), 10)
    for _ in range(4):  # which draw 200 samples of "a", its two passes
        assert len(list(loader)) == 10
    for loop in (iter(loader), loader.stream()):
        with pytest.raises(sf.ConfigError, match=r"'a' more often than max_passes.*size="):
            next(loop)
    [longer] = ranks(capped(500), 1, 100, state=loader.state_dict())
    assert {source for source, _ in streamed([longer], 1)} == {1}


@pytest.mark.parametrize(
    ("amount", "samples"),
    [
        ("10B tokens", 2_500_000_000),
        ("1.5T tokens", 375 * 10**9),
        ("5 tokens", 2),
        ("2k tokens", 500),
    ],
)
def test_amounts_count_seq_len_a_sample_and_round_up(tmp_path, amount, samples):
    view = counting(tmp_path, 9)
    mix = sf.mix([view, view], [1, 0], schedule={amount: [0, 1]}, size=amount)
    loader = sf.Loader(mix, {0: 1, amount: 2}, fields=("source_ids", "sample_ids"))
    assert (len(mix), SEQ_LEN) == (samples, 4)
    assert loader.batch(position=samples - 1)["source_ids"].tolist() == [0]
    loader.seek(position=amount)
    assert (loader.position, loader.batch_size) == (samples, 2)
    assert next(loader.stream())["source_ids"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": "10 GB"}, 'such as "10B tokens"'),
        ({"size": "10B"}, 'such as "10B tokens"'),
        ({"size": "0 tokens"}, "at least 1"),
        ({"schedule": {"8 tokens": [1, 1], 2: [1, 2]}}, "two entries for sample 2"),
        ({"unit": "token"}, "Did you mean 'tokens'"),
        ({"unit": "hours"}, "is for utterances"),
        ({"max_passes": 2}, "needs size="),
        ({"max_passes": 0, "size": 9}, "above 0"),
        ({"max_passes": {"cod": 1}, "size": 9}, "Unknown source"),
        ({"max_passes": 2, "size": 37}, "needs 37 samples, and the sources have only 36"),
    ],
)
def test_bad_recipes_are_named(tmp_path, settings, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.mix(
            {"web": counting(tmp_path / "a", 9), "code": counting(tmp_path / "b", 9)}, **settings
        )


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        ({"a": {"x": range(3), "y": range(3)}}, {}, "is a dict, not a dataset"),
        ({"a/b": range(3), "a": sf.mix({"b": range(3)})}, {}, "Two sources are named 'a/b'"),
        ([range(3)], {"size": "1K tokens"}, "only token views"),
    ],
)
def test_bad_sources_of_a_recipe_are_named(sources, settings, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.mix(sources, **settings)


def test_a_long_schedule_is_saved_as_a_hash_and_still_checked():
    sources = {f"s{number}": sized(50 + number) for number in range(60)}
    rows = np.random.default_rng(0).integers(1, 99, (100, 60)).tolist()
    schedule = dict(zip(range(0, 10_000, 100), rows, strict=True))
    [old] = ranks(sf.mix(sources, schedule=schedule), 1, 10)
    old.seek(905)
    state = old.state_dict()
    assert len(json.dumps(state)) < 10_000

    [loader] = ranks(sf.mix(sources, schedule=schedule | {9500: rows[0]}), 1, 10, state=state)
    assert loader.state_dict() == state
    assert pairs(loader.batch(123)) == pairs(old.batch(123))
    other = sf.mix(sources, schedule=schedule | {500: rows[0]})
    with pytest.raises(sf.StateError, match=r"another schedule before sample 9,000.*remix=True"):
        ranks(other, 1, 10, state=state)
    [remixed] = ranks(other, 1, 10, state=state, remix=True)
    seen = streamed([remixed], 30)
    assert seen == streamed(ranks(other, 1, 10, state=state, remix=True), 30)
    assert streamed(ranks(other, 1, 10, state=remixed.state_dict()), 9) == streamed([remixed], 9)
    with pytest.warns(UserWarning, match="leaves out . earlier draws"):
        assert remixed.find("s0", 3, until=9000) == []
