"""Data that grows, or is repaired, in the middle of a run."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from support.loader import (
    as_version_1,
    common_state,
    counting,
    looped,
    pairs,
    ranks,
    sized,
    streamed,
)
from support.speech import clips, write_corpus


def numbers(start, stop, **settings):
    return sized(stop - start, version=f"from {start}", **settings)


def samples(loaders, steps):
    return [sample for _, sample in streamed(loaders, steps)]


@given(
    st.integers(1, 150),
    st.integers(1, 150),
    st.integers(0, 320),
    st.sampled_from([True, False, "local"]),
)
def test_the_rest_of_a_pass_interleaves_the_unread_with_the_new(old, added, stop, shuffle):
    data, whole = numbers(0, old), numbers(0, old).extended(numbers(old, old + added))
    [before] = ranks(data, 1, 1, shuffle=shuffle)
    before.seek(stop)
    state, left = before.state_dict(), old - stop % old
    unread = samples(ranks(data, 1, left, state=state, shuffle=shuffle), 1)

    [loader] = ranks(whole, 1, 500, state=state, shuffle=shuffle, drop_last=False)
    rest = [sample for _, sample in pairs(*loader)]
    assert sorted(rest) == sorted([*unread, *range(old, old + added)])
    if left < old:
        assert [sample for sample in rest if sample < old] == unread
        new_so_far = np.cumsum(np.array(rest) >= old)
        assert np.abs(new_so_far - np.arange(1, len(rest) + 1) * added / len(rest)).max() <= 0.501
    [again] = ranks(whole, 1, 500, state=loader.state_dict(), shuffle=shuffle, drop_last=False)
    assert sorted(sample for _, sample in pairs(*again)) == list(range(old + added))
    if stop:
        [looking] = ranks(whole, 1, stop, state=again.state_dict(), shuffle=shuffle)
        assert pairs(looking.batch(0)) == streamed(ranks(data, 1, stop, shuffle=shuffle), 1)


@given(st.integers(0, 130), st.sampled_from(["tiny", "small", "large"]), st.booleans())
def test_with_default_weights_every_epoch_still_holds_each_sample_once(stop, grown, version_1):
    sources = {"tiny": numbers(0, 2), "small": numbers(0, 13), "large": numbers(0, 50)}
    [before] = ranks(sf.mix(sources), 1, 1)
    seen = streamed([before], stop)[stop // 65 * 65 :]
    state = as_version_1(before.state_dict()) if version_1 else before.state_dict()

    sources[grown] = sources[grown].extended(numbers(100, 121))
    everything = [(i, k) for i, data in enumerate(sources.values()) for k in range(len(data))]
    for _ in range(2):
        loaders = ranks(sf.mix(sources), 2, 3, state=state, drop_last=False)
        seen += pairs(*(next(iter(loader)) for loader in loaders))
        if loaders[0].position % 86 != state["epoch_start"] % 86:
            loaders = ranks(sf.mix(sources), 3, 2, state=common_state(loaders), drop_last=False)
            seen += looped(loaders)
        assert sorted(seen) == everything
        seen, state = [], common_state(loaders)


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({"temperature": 2}, {}),
        ({"size": 500}, {}),
        ({"weights": [9, 1], "size": 99}, {"max_passes": 2}),
    ],
)
def test_a_version_1_state_takes_weights_that_follow_from_new_data(then, now):
    old, other = numbers(0, 20), sized(90)
    [before] = ranks(sf.mix([old, other], **then), 1, 4)
    streamed([before], 3)
    grown, state = (
        sf.mix([old.extended(numbers(20, 30)), other], **then, **now),
        before.state_dict(),
    )
    first, second = (ranks(grown, 1, 4, state=one) for one in (as_version_1(state), state))
    assert streamed(first, 20) == streamed(second, 20)
    with pytest.raises(sf.StateError, match="remix=True"):
        ranks(sf.mix(grown.sources, [1, 7]), 1, 4, state=as_version_1(state))


def test_a_run_that_starts_with_an_extended_dataset_shuffles_it_as_a_whole():
    whole = numbers(0, 30).extended(numbers(30, 40)).extended(numbers(40, 45))
    assert samples(ranks(whole, 1, 45), 2) == samples(ranks(numbers(0, 45), 1, 45), 2)
    assert list(pickle.loads(pickle.dumps(whole))) == [
        {"number": n} for size in (30, 10, 5) for n in range(size)
    ]


def test_batches_and_pieces_name_the_whole_dataset(tmp_path):
    old, new = counting(tmp_path / "old", 5), counting(tmp_path / "new", 2, 2)
    mix = sf.mix({"other": new, "web": old.extended(new)}, [1, 2])
    loader = sf.Loader(mix, 15, shuffle=False, fields=("lm", "source_ids", "sample_ids"))
    batch = loader.batch(0)
    for piece in loader.explain(0):
        assert piece.source == list(mix.sources)[batch["source_ids"][piece.row]]
        assert piece.sample == batch["sample_ids"][piece.row]
        assert ("old" in piece.path) == (piece.source == "web" and piece.sample < 5)
        expected = mix.sources[piece.source][piece.sample]["input_ids"]
        np.testing.assert_array_equal(batch["input_ids"][piece.row], expected)


def test_a_map_applies_to_the_parts_that_it_was_called_on():
    def plus(amount):
        return lambda sample, rng: {"value": sample["value"] + amount}

    old, new = (sf.dataset([{"value": value}] * 2) for value in (1, 2))
    data = old.map(plus(10)).extended(new).map(plus(100))
    assert sf.Loader(data, 4, shuffle=False).batch(0)["value"].tolist() == [111, 111, 102, 102]


def test_indexing_has_the_seeds_of_an_unshuffled_loader(tmp_path, speech):
    views = counting(tmp_path / "a", 2), counting(tmp_path / "b", 2)
    for old, new in [views, (sized(2), sized(2)), (speech("c", [9, 9]), speech("d", [9, 9]))]:
        data = old.extended(new).map(lambda sample, rng: sample | {"draw": rng.random()})
        drawn = sf.Loader(data, 4, shuffle=False).batch(0)["draw"].tolist()
        assert [data[index]["draw"] for index in range(4)] == drawn


@pytest.fixture
def speech(tmp_path):
    def opened(name, lengths, seed=0):
        some = clips(lengths, 2, ("en", "de"), seed)
        return sf.utterances(write_corpus(tmp_path / name, some))

    return opened


@pytest.mark.parametrize("steps", [0, 3, 9])
def test_new_utterances_join_the_epoch_under_a_frame_budget(speech, steps):
    old, new = speech("old", range(1, 41)), speech("new", [7, 50] * 6)
    [before] = ranks(old, 1, frame_budget=100)
    seen = streamed([before], steps)
    loaders = ranks(
        old.extended(new), 2, state=before.state_dict(), frame_budget=100, drop_last=False
    )
    assert sorted(seen + looped(loaders)) == sorted(looped(loaders)) == [(0, i) for i in range(52)]


def test_extended_utterances_are_grouped_part_by_part(speech):
    both = speech("old", [10] * 6).extended(speech("new", [20] * 4))
    assert {name: len(part) for name, part in both.by("language").items()} == {"de": 5, "en": 5}
    assert both.hours == pytest.approx(140 / 360_000)


def test_an_addition_may_give_a_split_nothing(speech):
    old = speech("old", [10] * 40)
    before = old.split(train=3, val=1)
    after = old.extended(speech("new", [20])).split(train=3, val=1)
    assert sorted(len(after[name]) - len(before[name]) for name in before) == [0, 1]


def test_only_data_of_the_same_kind_extends(tmp_path, speech):
    view = counting(tmp_path / "a", 9)
    corpus = sf.tokens(tmp_path / "a")
    for more, message in [
        (corpus, "takes a dataset"),
        (corpus.windows(2), "seq_len=4, and its extension 2"),
        (speech("b", [3]), "another kind"),
    ]:
        with pytest.raises(sf.ConfigError, match=message):
            view.extended(more)


def test_the_advice_for_new_shards_leads_to_a_run_that_repeats_nothing(tmp_path):
    [before] = ranks(counting(tmp_path / "all", 20), 1, 4)
    seen = streamed([before], 2)
    with pytest.raises(sf.StateError, match=r"had 20 samples and has 30.*old.extended\(new\)"):
        ranks(counting(tmp_path / "more", 20, 10), 1, 4, state=before.state_dict())
    both = counting(tmp_path / "all", 20).extended(counting(tmp_path / "new", 10))
    [loader] = ranks(both, 1, 2, state=before.state_dict())
    assert Counter(seen + pairs(*loader)) == {(0, sample): 1 for sample in range(30)}
    with pytest.raises(sf.StateError, match="in 2 parts, and it now has 1"):
        before.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("convert", [dict, as_version_1])
def test_repaired_tokens_go_on_under_their_old_name(tmp_path, convert):
    [before] = ranks(sf.mix({"group": sf.mix({"web": counting(tmp_path, 20)})}), 1, 4)
    streamed([before], 2)
    state, expected = convert(before.state_dict()), streamed([before], 5)
    np.save(tmp_path / "shard_0.npy", np.load(tmp_path / "shard_0.npy") + 1)
    [loader] = ranks(sf.mix({"group": sf.mix({"web": sf.tokens(tmp_path).windows(4)})}), 1, 4)
    with pytest.raises(sf.StateError, match=r"pass changed=\['group/web'\]"):
        loader.load_state_dict(state)
    for changed in (["group/web"], ["group"]):
        loader.load_state_dict(state, changed=changed)
        loader.load_state_dict(loader.state_dict())
        assert streamed([loader], 5) == expected

    [longer] = ranks(sf.mix({"group/web": counting(tmp_path, 21)}), 1, 4)
    with pytest.raises(sf.StateError, match="extended"):
        longer.load_state_dict(state, changed=["group/web"])
    for changed, message in [("group", "a list of names"), (["grop/web"], "Did you mean")]:
        with pytest.raises(sf.ConfigError, match=message):
            loader.load_state_dict(state, changed=changed)


@pytest.mark.parametrize("convert", [dict, as_version_1])
def test_new_lengths_drop_and_count_the_rest_of_the_sort_window(speech, convert):
    [before] = ranks(speech("old", range(1, 41)), 1, frame_budget=100)
    seen = streamed([before], 3)
    state, rest = convert(before.state_dict()), pairs(*before)

    [same] = ranks(speech("repaired", range(1, 41), seed=1), 1, frame_budget=100)
    same.load_state_dict(state, changed=["default"])
    assert pairs(*same) == rest

    [other] = ranks(speech("swapped", range(40, 0, -1)), 1, frame_budget=100)
    with pytest.warns(UserWarning, match=f"Skipping the {len(rest)} samples.*lengths"):
        other.load_state_dict(state, changed=["default"])
    assert (other.position, other.stats()["dropped_samples"]) == (40, 40 - len(seen))
    assert len(set(pairs(*other))) == 40


def test_other_lengths_of_a_dataset_are_noticed_though_its_version_is_the_same():
    [before] = ranks(numbers(0, 40, lengths=range(1, 41)), 1, frame_budget=100)
    streamed([before], 3)
    with pytest.raises(sf.StateError, match=r"other lengths.*changed=\['default'\]"):
        ranks(
            numbers(0, 40, lengths=range(40, 0, -1)), 1, frame_budget=100, state=before.state_dict()
        )
