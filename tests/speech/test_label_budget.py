"""`token_budget` beside a frame budget, and `pad_multiple=(frames, labels)`."""

import itertools

import numpy as np
import pytest

import shardfeed as sf
from support.speech import byte_tokenizer, clips, write_corpus


@pytest.fixture
def manifest(tmp_path):
    rng = np.random.default_rng(0)
    some = clips(rng.integers(5, 90, 200), bands=1)
    for clip in some:
        clip.transcript = "x" * rng.integers(1, 40)
    return write_corpus(tmp_path, some)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("multiple", [(1, 1), (16, 8)])
def test_both_budgets_hold_and_every_clip_comes_once(manifest, packed, multiple):
    speech = sf.utterances(manifest, tokenizer=byte_tokenizer, max_tokens=64)
    budgets = {"frame_budget": 800, "token_budget": 200, "pad_multiple": multiple}
    batches = [
        *sf.Loader(
            speech.pack(1) if packed else speech, fields=("speech", "utterance_ids"), **budgets
        )
    ]
    names = [name for batch in batches for name in batch["utterance_ids"]]
    assert sorted(itertools.chain(*names) if packed else names) == [f"u{n:06d}" for n in range(200)]
    for batch in batches:
        assert batch["mel"].size <= 800
        assert batch["labels"].size <= 200
        assert batch["mel"].shape[2] % multiple[0] == batch["labels"].shape[1] % multiple[1] == 0
        assert batch["scored"].all()
    assert max(batch["labels"].size for batch in batches) > 170


def test_labels_that_cannot_be_counted_ahead_are_refused(manifest):
    calls = itertools.count()
    for tokenizer in None, lambda text, language: [next(calls)]:
        with pytest.raises(sf.ConfigError, match="tokenizer"):
            sf.Loader(
                sf.utterances(manifest, tokenizer=tokenizer), frame_budget=800, token_budget=200
            )


def test_whispers_labels_are_not_padded_beyond_its_decoder(tmp_path):
    manifest = write_corpus(tmp_path, clips([10]))

    def width(ids):
        speech = sf.utterances(manifest, tokenizer=lambda text, language: ids)
        return sf.Loader(speech, 1, pad_multiple=(1, 128)).batch(0)["labels"].shape[1]

    assert width([50363, *range(400), 50257]) == 448  # <|notimestamps|>, a text and the end
    assert width([50363, *range(200), 50257]) == 256
    assert width([*range(402)]) == 512
