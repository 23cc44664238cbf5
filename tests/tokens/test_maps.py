"""The user's maps on token views."""

import pickle
from functools import reduce

import numpy as np
import pytest

import shardfeed as sf
from support import token_reference as reference
from support.token_reference import IGNORED, assert_same, read
from support.tokens import joined, random_documents, write_bin

DOCUMENTS = [one.tolist() for one in random_documents(40, 30, eos=99)]
KEYS = [*reference.batch([reference.Row([1], [1], [0])], 1), "source_ids", "sample_ids", "seeds"]
VIEWS = {
    "windows": lambda corpus: corpus.windows(12),
    "blocks": lambda corpus: corpus.blocks(12, end_token=7),
    "segments": lambda corpus: corpus.blocks(12, end_token=7, segments=(2, 5, 6)),
    "rows": lambda corpus: corpus.rows(12, pad_id=2, too_long="truncate"),
    "pack": lambda corpus: corpus.pack(12, pad_id=2),
    "padded documents": lambda corpus: corpus.pack(12, document_multiple=4),
}


@pytest.fixture
def corpus(tmp_path):
    return sf.tokens(write_bin(tmp_path / "a.bin", joined(DOCUMENTS)), eos=99, bos=1)


def unchanged(sample, rng):
    return sample


def without_targets(sample, rng):
    del sample["targets"]
    return sample


def with_noise(sample, rng):
    return {**sample, "noise": rng.integers(1 << 40), "note": "text"}


@pytest.mark.parametrize("name", VIEWS)
def test_a_map_that_changes_nothing_gives_the_native_batch(corpus, name):
    view = VIEWS[name](corpus)
    real = np.arange(len(view)) % 5 > 0
    np.testing.assert_equal(read(view.map(unchanged), KEYS, real=real), read(view, KEYS, real=real))


@pytest.mark.parametrize("name", VIEWS)
def test_computed_targets_are_the_views_own_but_for_a_token_outside_the_row(corpus, name):
    view = VIEWS[name](corpus)
    expected = read(view)["targets"]
    outside = expected[:, -1] > 3 if name not in ("blocks", "segments") else []
    expected[outside, -1] = IGNORED
    assert np.array_equal(read(view.map(without_targets))["targets"], expected)


def test_every_field_follows_from_what_is_returned(corpus):
    def rewrite(sample, rng):
        return {
            "input_ids": [5, 6, 7, 8, 9, 0],
            "attention_mask": np.arange(6) < 5,
            "document_ids": np.array([0, 0, 1, 1, 1, 2], np.int32),
        }

    row = reference.Row([5, 6, 7, 8, 9], [6, 1, 8, 9, 1], [0, 2])
    batch = read(corpus.pack(6).map(rewrite), KEYS[:-3], [0, 1, 2], real=[True, False, True])
    assert_same(batch, reference.batch([row] * 3, 6, [True, False, True]))


def test_each_map_of_a_chain_gets_a_whole_sample(corpus):
    def shift(sample, rng):
        return {"input_ids": sample["input_ids"] + 100}

    def look(sample, rng):
        assert list(sample) == ["input_ids", "targets", "attention_mask", "document_ids"]
        sample["targets"][0] = IGNORED
        return sample

    view = corpus.windows(8)
    sample = view.map(shift).map(look)[3]
    assert np.array_equal(sample["input_ids"], view[3]["input_ids"] + 100)
    assert sample["targets"].tolist() == [IGNORED, *sample["input_ids"][2:], IGNORED]


def test_a_sample_has_document_ids_only_where_boundaries_are_known(tmp_path):
    view = sf.tokens(write_bin(tmp_path / "b.bin", range(9))).windows(8)
    keys = view.map(lambda sample, rng: {**sample, "keys": " ".join(sample)})[0]["keys"]
    assert keys == "input_ids targets attention_mask"


def corrupt(sample, rng):
    sample["input_ids"][3] += 100
    return sample


def without_a_prompt(sample, rng):
    sample["targets"][:2] = IGNORED
    return sample


@pytest.mark.parametrize(
    "maps",
    [
        [corrupt],
        [corrupt, unchanged],
        [without_targets, corrupt],
        [corrupt, without_a_prompt],
        [lambda sample, rng: without_a_prompt(corrupt(sample, rng), rng)],
    ],
)
@pytest.mark.parametrize("fields", ["lm", "hf"])
def test_changed_ids_whose_targets_stay_are_refused(corpus, maps, fields):
    view = reduce(lambda view, function: view.map(function), maps, corpus.windows(12))
    with pytest.raises(sf.ConfigError, match="targets"):
        next(iter(sf.Loader(view, 4, fields=fields, skip_bad=True)))
    read(view.map(without_targets), fields)
    read(view, "input_ids")


def test_one_target_set_elsewhere_does_not_excuse_the_others(corpus):
    def replace_and_close(sample, rng):
        sample["input_ids"][2:5] += 100
        sample["targets"][-1] = 103
        return sample

    with pytest.raises(sf.ConfigError, match="targets"):
        read(corpus.windows(12).map(replace_and_close))


def test_unshifted_targets_may_hide_a_repeated_id(tmp_path):
    def hide(sample, rng):
        sample["targets"] = np.where([0, 1, 1, 0], sample["input_ids"], IGNORED)
        sample["input_ids"][1:3] = 103
        return sample

    np.save(tmp_path / "a.npy", np.array([5, 7, 7, 8, 9], np.uint16))
    assert sf.tokens(tmp_path).windows(4).map(hide)[0]["targets"].tolist() == [-100, 7, 7, -100]


def test_ids_that_no_target_predicts_may_change(corpus):
    def repad(sample, rng):
        sample["input_ids"][sample["attention_mask"] == 0] = 7
        return sample

    assert_same(read(corpus.rows(40).map(repad)), read(corpus.rows(40, pad_id=7)))


def test_a_maps_labels_are_used_as_they_are(corpus):
    def hide(sample, rng):
        sample["labels"] = np.where(np.arange(12) % 4 == 0, sample["input_ids"], IGNORED)
        sample["input_ids"][::4] = 103
        return sample

    views, fields = [corpus.windows(12), corpus.windows(12).map(hide)], ("hf", "num_targets")
    plain = read(views[0], fields, [4, 4, 5])
    batch = read(views, fields, [4, 4, 5], [0, 1, 1], [True, True, False])
    hidden = np.where(batch["input_ids"][1] == 103, plain["input_ids"][1], IGNORED)
    assert np.array_equal(batch["labels"], [plain["labels"][0], hidden, [IGNORED] * 12])
    assert batch["num_targets"] == 11 + 3


def test_a_maps_labels_may_be_one_class_a_row(corpus):
    view = corpus.rows(40).map(lambda sample, rng: {**sample, "labels": 2})
    assert read(view, "hf", [0, 1], real=[True, False])["labels"].tolist() == [2, IGNORED]


def test_a_mix_maps_only_the_sources_that_have_maps(corpus):
    def relabel(sample, rng):
        return {**sample, "targets": np.full(12, 3), "labels": sample["input_ids"], "n": 5}

    views = [corpus.pack(12), corpus.windows(12).map(relabel)]
    batch = read(views, "packed", [4, 4, 5], [0, 1, 1], [True, True, False])
    assert np.array_equal(batch["targets"], [views[0][4]["targets"], [3] * 12, [IGNORED] * 12])
    assert np.array_equal(batch["labels"], [[IGNORED] * 12, batch["input_ids"][1], [IGNORED] * 12])
    assert batch["n"].tolist() == [0, 5, 5]


def test_indexing_gives_the_sample_of_an_unshuffled_loader_also_after_pickling(corpus):
    view = corpus.pack(12).map(with_noise)
    batch = sf.Loader(view, 4, shuffle=False).batch(0)
    for one in view, pickle.loads(pickle.dumps(view)):
        np.testing.assert_equal(one[2], {key: values[2] for key, values in batch.items()})
    assert len(set(batch["noise"].tolist())) == 4
    assert "noise" not in corpus.pack(12)[2]


def test_a_row_on_which_a_map_raises_is_blank(corpus):
    view = corpus.pack(12)
    fails = view[1]["input_ids"].tolist()
    mapped = view.map(
        lambda sample, rng: 1 / 0 if sample["input_ids"].tolist() == fails else sample
    )
    loader = sf.Loader(mapped, 2, fields=KEYS, shuffle=False, skip_bad=True)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        batch = next(iter(loader))
    assert batch["scored"].tolist() == [True, False]
    assert np.array_equal(batch["input_ids"], [view[0]["input_ids"], [0] * 12])
    assert batch["num_targets"] == np.count_nonzero(view[0]["targets"] != IGNORED)
    with pytest.raises(sf.DataError, match="ZeroDivisionError"):
        mapped[1]


def test_folding_cuts_what_the_map_returns(corpus):
    view = corpus.windows(12)
    mapped = view.map(lambda sample, rng: {**sample, "twice": 2 * sample["input_ids"], "tag": "a"})
    batch = read(mapped.map(with_noise), KEYS, [3, 1], fold_to=4)
    assert np.array_equal(batch.pop("twice"), 2 * batch["input_ids"])
    assert (batch.pop("tag"), batch.pop("note")) == (["a"] * 6, ["text"] * 6)
    noise = batch.pop("noise")
    assert np.array_equal(noise, noise[::3].repeat(3))
    assert_same(batch, read(view, KEYS, [3, 1], fold_to=4))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda s: {"targets": s["targets"]}, "returned no input_ids"),
        (lambda s: {**s, "input_ids": s["input_ids"][1:]}, r"shape \(11,\).* shape \(12,\)"),
        (lambda s: {**s, "targets": s["targets"] / 2}, "targets as float64"),
        (lambda s: {**s, "position_ids": np.arange(12)}, "leave it out of fields"),
    ],
)
def test_a_wrong_result_is_an_error_that_is_never_skipped(corpus, returned, message):
    view = corpus.pack(12).map(lambda sample, rng: returned(sample))
    with pytest.raises(sf.ConfigError, match=message):
        next(iter(sf.Loader(view, 2, fields="packed", skip_bad=True)))
