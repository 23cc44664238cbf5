"""`token_budget`: for rows of tokens, for the labels of speech, and for `sf.dataset`."""

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.loader.state import last_settings
from shardfeed.order import batching
from support.loader import common_state, looped, ranks, sized, streamed
from support.speech import clips, write_corpus
from support.tokens import random_documents, write_megatron

DOCUMENTS = random_documents(400)


@pytest.fixture(autouse=True)
def small_sort_windows(monkeypatch):
    monkeypatch.setattr(batching, "_WINDOW_BATCHES", 20)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    write_megatron(prefix := tmp_path_factory.mktemp("rows") / "a", DOCUMENTS)
    return sf.tokens(prefix)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_corpus(
        tmp_path_factory.mktemp("mel"), clips([1 + n * 7 % 30 for n in range(150)], 1)
    )


def spelling(most):
    """A tokenizer whose numbers of labels have nothing to do with the audio's length."""
    return lambda text, language: [5] * (1 + sum(text.encode()) % most)


@pytest.mark.parametrize("multiple", [None, 8])
def test_batches_are_as_wide_as_their_longest_row_and_keep_the_budget(corpus, multiple):
    rows = corpus.rows(64)
    data = rows.extended(rows)
    sizes = {"token_budget": 256, "pad_multiple": multiple, "drop_last": False}
    with sf.Loader(data, fields=("input_ids", "sample_ids"), **sizes) as loader:
        batches, padding = list(loader), loader.stats()["padding"]
    for batch in batches:
        documents = [DOCUMENTS[sample % 400] for sample in batch["sample_ids"]]
        longest = -(-max(map(len, documents)) // (multiple or 1)) * (multiple or 1)
        assert batch["input_ids"].shape == (len(documents), longest)
        assert batch["input_ids"].size <= 256
        for row, document in zip(batch["input_ids"], documents, strict=True):
            assert row[: len(document)].tolist() == document.tolist()
    assert sorted(np.concatenate([batch["sample_ids"] for batch in batches])) == [*range(800)]
    assert padding < 0.15


@pytest.mark.parametrize("kind", ["rows", "speech", "dataset"])
def test_a_run_goes_on_at_any_world_size_and_budget(corpus, manifest, kind):
    data, frames = corpus.rows(64), {}
    if kind == "speech":
        data, frames = sf.utterances(manifest, tokenizer=spelling(40)), {"frame_budget": 200}
    elif kind == "dataset":
        data = sized(400, lengths=[*map(len, DOCUMENTS)])
    first = ranks(data, 2, token_budget=128, drop_last=False, **frames)
    seen, state = streamed(first, 4), common_state(first)
    assert last_settings(state).items() >= ({"token_budget": 128} | frames).items()
    same = ranks(data, 3, state=state, token_budget=128, **frames)
    assert streamed(same, 4) == streamed(first, 6)
    seen += looped(ranks(data, 3, state=state, token_budget=200, drop_last=False, **frames))
    assert sorted(seen) == [(0, sample) for sample in range(len(data))]
    with pytest.raises(sf.StateError, match="Pass frame_budget" if frames else "Pass token_budget"):
        ranks(data, 1, 4, state=state)


def test_for_speech_it_bounds_the_labels_beside_the_frames(manifest):
    speech = sf.utterances(manifest, tokenizer=spelling(40))
    sizes = {"frame_budget": 200, "token_budget": 160, "pad_multiple": (4, 8), "drop_last": False}
    batches = list(sf.Loader(speech, fields=("mel", "labels", "sample_ids"), prefetch=0, **sizes))
    for batch in batches:
        rows, _, frames = batch["mel"].shape
        assert rows * frames <= 200 >= 160 >= batch["labels"].size
        assert frames % 4 == batch["labels"].shape[1] % 8 == 0
    assert sorted(np.concatenate([batch["sample_ids"] for batch in batches])) == [*range(150)]


def test_other_labels_end_the_open_sort_window(manifest):
    old, new = (sf.utterances(manifest, tokenizer=spelling(most)) for most in (40, 30))
    sizes = {"frame_budget": 200, "token_budget": 160}
    [loader], [resumed] = ranks(old, 1, **sizes), ranks(new, 1, **sizes)
    next(loader.stream())
    with pytest.warns(UserWarning, match="lengths in 'default' have changed"):
        resumed.load_state_dict(loader.state_dict(), changed=["default"])
    assert resumed.stats()["dropped_samples"] == resumed.position - loader.position > 0


def test_budgets_and_padding_that_do_not_suit_the_data_are_refused(corpus, manifest):
    speech = sf.utterances(manifest, tokenizer=spelling(40))
    for data, given, message in [
        (corpus.rows(64), {}, "Pass token_budget, batch_size or both"),
        (corpus.rows(64), {"frame_budget": 99}, "pass token_budget"),
        (corpus.rows(64), {"token_budget": 59}, "60 tokens.*Raise token_budget"),
        (corpus.rows(64), {"token_budget": 99, "pad_multiple": (8, 8)}, "pad_multiple.*speech"),
        (corpus.rows(64), {"token_budget": 99, "pad_side": "both"}, "pad_side"),
        (corpus.pack(64), {"token_budget": 99}, r"corpus\.rows\(\).*batch_size"),
        (speech, {"token_budget": 99}, "Pass frame_budget too"),
        (speech, {"frame_budget": 99, "token_budget": 9}, "labels.*Raise token_budget"),
        (speech, {"frame_budget": 99, "pad_multiple": (1, 2, 3)}, r"\(frames, labels\)"),
        (speech, {"batch_size": 2, "pad_side": "left"}, "pad_side"),
        (sized(2, lengths=[1, 1]), {"frame_budget": 9, "token_budget": 9}, "either"),
    ]:
        with pytest.raises(sf.ConfigError, match=message):
            sf.Loader(data, **given)
