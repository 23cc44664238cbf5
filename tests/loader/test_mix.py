import pickle
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from support.loader import counting, looped, ranks, streamed
from support.tokens import random_documents, write_llmc, write_megatron

pytestmark = pytest.mark.filterwarnings("ignore:.*documents as too long", "ignore:.*drops")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    sizes = {"web": 50, "code": 7, "math": 19}
    return {name: counting(tmp_path_factory.mktemp(name), size) for name, size in sizes.items()}


def of_source(pairs, place):
    return [sample for source, sample in pairs if source == place]


def test_with_no_weights_an_epoch_holds_every_sample_once(sources):
    loaders = ranks(sf.mix(sources), 2, 3, drop_last=False)
    everything = [(i, k) for i, view in enumerate(sources.values()) for k in range(len(view))]
    first, second = looped(loaders), looped(loaders)
    assert sorted(first) == sorted(second) == everything
    assert first != second


@given(st.lists(st.floats(0.05, 1), min_size=3, max_size=3), st.sampled_from([True, "local"]))
def test_each_source_gives_all_its_samples_once_a_pass(sources, weights, shuffle):
    drawn = streamed(ranks(sf.mix(sources, weights), 1, 100, shuffle=shuffle), 20)
    for place, view in enumerate(sources.values()):
        samples, size = of_source(drawn, place), len(view)
        assert abs(len(samples) - 2000 * weights[place] / sum(weights)) < 2
        for start in range(0, len(samples), size):
            one_pass = samples[start : start + size]
            assert len(set(one_pass)) == len(one_pass)


def test_a_sources_order_depends_on_the_seed_and_its_name_alone(sources):
    alone = streamed(ranks(sf.mix({"math": sources["math"]}), 1, 40), 1)
    mixed = streamed(ranks(sf.mix(sources, [1, 2, 9]), 1, 100), 1)
    assert of_source(mixed, 2)[:40] == of_source(alone, 0)
    bare = streamed(ranks(sources["web"], 1, 80), 1)
    assert bare == streamed(ranks(sf.mix({"default": sources["web"]}), 1, 80), 1)


def test_a_dicts_order_changes_nothing_but_source_ids(sources):
    backwards = dict(reversed(sources.items()))
    one, other = (ranks(sf.mix(s, dict.fromkeys(s, 1)), 1, 60) for s in (sources, backwards))
    assert streamed(one, 2) == [(2 - source, sample) for source, sample in streamed(other, 2)]
    assert one[0].state_dict() == other[0].state_dict()


@given(st.sampled_from([1, 2, 3, 4, 6]), st.sampled_from(["even", "megatron"]))
def test_the_stream_is_the_same_at_any_world_size(sources, world_size, method):
    mix = sf.mix(sources, [0.2, 0.5, 0.3], method=method)
    whole = streamed(ranks(mix, 1, 1), 180)
    assert streamed(ranks(mix, world_size, 12 // world_size), 15) == whole


def test_a_tiny_source_repeats_reshuffled_and_describe_says_how_often(sources):
    mix = sf.mix({name: sources[name] for name in ("web", "code")}, [0.001, 0.999], size=7000)
    code = of_source(streamed(ranks(mix, 1, 7000), 1), 1)
    passes = {tuple(one) for one in np.reshape(code, (-1, 7))}
    assert len(passes) > 800
    assert [line.split() for line in mix.describe().splitlines()] == [
        ["source", "size", "share", "drawn", "passes"],
        ["web", "50", "0.10%", "7", "0.14"],
        ["code", "7", "99.90%", "6,993", "999.00"],
    ]


@pytest.mark.parametrize("tiny", [0, 1e-9])
def test_a_source_with_too_small_a_weight_is_named_once(sources, tiny):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        drawn = looped(ranks(sf.mix(sources, {"web": 1, "code": tiny, "math": 1}), 2, 2))
    assert [w.filename for w in caught if "'code'" in str(w.message)] == [__file__] * bool(tiny)
    assert Counter(source for source, _ in drawn) == {0: 38, 2: 38}


def test_a_weight_below_a_hundredth_is_kept_and_repeats_nothing():
    mix = sf.mix([range(10**6)] * 2, [0.9963, 0.0037], size=10_000)
    located = [mix.locate(index) for index in range(len(mix))]
    assert of_source(located, 1) == list(range(37))
    assert of_source(located, 0) == list(range(9963))


@pytest.mark.parametrize("count", [300, 5000])
def test_many_sources_are_all_reached_late_in_a_long_run(count):
    weights = np.random.default_rng(0).uniform(1, 2, count)
    mix = sf.mix([range(10**9)] * count, weights, size=10**12)
    source, _ = mix._timeline.draw(np.arange(10**12 - 8 * count, 10**12))
    assert len(set(source)) == count
    assert mix.locate(-1)[0] == source[-1]


def test_temperature_raises_the_weights_to_its_inverse():
    mix = sf.mix([range(17_000), range(2000), range(1000)], temperature=5, size=1000)
    counts = Counter(mix.locate(index)[0] for index in range(1000))
    assert np.abs(np.array([counts[i] for i in range(3)]) - [451, 294, 256]).max() <= 1


def test_counts_may_be_whole_floats_and_weights_anything_with_names():
    class Series(list):
        def items(self):
            return zip("ba", self, strict=True)

    sources = {"a": range(5), "b": range(5)}
    mix = sf.mix(sources, Series([1, 0]), schedule={1e6: [1, 0]}, size=2e6)
    assert (len(mix), mix.locate(999_999)[0], mix.locate(1_000_000)[0]) == (2_000_000, 1, 0)


def test_a_schedule_changes_the_weights_and_sources_carry_on(sources):
    mix = sf.mix(sources, [1, 0, 0], schedule={30: [0, 1, 1], 50: [3, 0, 1]})
    drawn = streamed(ranks(mix, 2, 7), 6)
    assert Counter(source for source, _ in drawn[:30]) == {0: 30}
    assert Counter(source for source, _ in drawn[30:50]) == {1: 10, 2: 10}
    assert Counter(source for source, _ in drawn[50:74]) == {0: 18, 2: 6}
    assert sorted(of_source(drawn, 0)[:50]) == list(range(50))


def test_formats_dtypes_and_views_share_a_batch(tmp_path):
    documents = random_documents(40)
    wide = write_llmc(tmp_path / "wide.bin", np.arange(70_000, 70_900), "uint32")
    indexed = sf.tokens(write_megatron(tmp_path / "m", documents, "int32"))
    views = [
        sf.tokens(wide).windows(16),
        indexed.rows(16, too_long="truncate"),
        indexed.pack(16),
        indexed.blocks(16),
    ]
    batch = sf.Loader(sf.mix(views), 64, fields=("lm", "source_ids", "sample_ids")).batch(0)
    assert set(batch["source_ids"]) == {0, 1, 2, 3}
    for row, (source, sample) in enumerate(zip(batch["source_ids"], batch["sample_ids"])):  # noqa: B905
        for key, expected in views[source][sample].items():
            np.testing.assert_array_equal(batch[key][row], expected)


@pytest.mark.parametrize(
    ("method", "context"), [("even", "fork"), ("megatron", "fork"), ("even", "spawn")]
)
def test_a_mix_of_any_datasets_works_in_a_dataloader_with_workers(method, context):
    data = pytest.importorskip("torch.utils.data")
    mix = sf.mix([["a", "b"], ("x", "y", "z")], [3, 1], size=12, method=method)
    loader = data.DataLoader(mix, batch_size=None, num_workers=2, multiprocessing_context=context)
    got = "".join(loader)
    assert got == "".join(mix) == "".join(pickle.loads(pickle.dumps(mix)))
    assert ([c for c in got if c in "ab"], got.count("z")) == (list("ababababa"), 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1, -1, 1]}, r"weights\['code'\] must be finite and not negative"),
        ({"weights": [1, float("nan"), 1]}, "must be finite"),
        ({"weights": [1, float("inf"), 1]}, "must be finite"),
        ({"weights": [1, "2", 1]}, "must be a number"),
        ({"weights": [0, 0, 0]}, "Every entry of weights is 0"),
        ({"weights": [1, 1]}, "2 entries for 3 sources"),
        ({"weights": {"web": 1, "cod": 1, "math": 1}}, "Did you mean 'code'"),
        ({"weights": {"web": 1, "code": 1}}, "leaves out 'math'"),
        ({"temperature": 0}, "above 0"),
        ({"size": 0}, "size must be at least 1"),
        ({"schedule": {-1: [1, 1, 1]}}, "at least 0"),
        ({"schedule": {5: [0, 0, 0]}}, r"schedule\[5\]"),
        ({"schedule": {5: [1, 1, 1]}, "method": "megatron"}, "takes no schedule"),
        ({"method": "megatorn"}, "Did you mean 'megatron'"),
    ],
)
def test_bad_settings_are_named(sources, settings, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.mix(sources, **settings)


@pytest.mark.parametrize(
    ("given", "weights", "message"),
    [
        ({}, None, "at least one source"),
        ({range(2), range(3)}, None, "a dict or a list"),
        ([[1], [2]], {0.3, 0.7}, "a dict or a list"),
        (["web.bin"], None, "not a dataset"),
        ([[], []], None, "Every source"),
        ([[], [1]], [1, 1], "has a weight but no samples"),
    ],
)
def test_bad_sources_are_named(given, weights, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.mix(given, weights)


def test_a_loader_says_what_to_use_instead_of_data_that_it_cannot_read(sources, tmp_path):
    corpus = sf.tokens(write_llmc(tmp_path / "a.bin", np.arange(17)))
    for data, advice in [
        (corpus, r"corpus.windows"),
        (sources, "sf.mix"),
        (range(5), "DataLoader"),
        (sf.mix([range(5)]), "DataLoader"),
        (sf.mix([sf.mix(sources, size=9)]), "no size"),
        (sf.mix([corpus.windows(4), corpus.windows(8)]), "same seq_len"),
    ]:
        with pytest.raises(sf.ConfigError, match=advice):
            sf.Loader(data, 2)
