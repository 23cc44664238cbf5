"""Utterances that cannot be made: an error at their own step, or unscored rows under skip_bad."""

import numpy as np
import pytest

import shardfeed as sf
from support.speech import byte_tokenizer, clips, write_corpus

FIELDS = ("speech", "attention_mask", "scored", "num_targets", "sample_ids")


def failing_tokenizer(text, language):
    return [1 // ("clip 5" not in text)]


def failing_map(sample, rng):
    return sample | {"extra": 1 // (sample["utterance_id"] != "u000005")}


def spoiling_map(sample, rng):
    sample["mel"][0, 0] = np.inf if sample["utterance_id"] == "u000005" else 0
    return sample | {"extra": 1}


@pytest.fixture(params=["mel", "mapped mel", "tokenizer", "mapped tokenizer", "map", "map's mel"])
def flawed(request, tmp_path):
    some = clips([33, 1, 70, 8, 41, 19, 64])
    if request.param in ("mel", "mapped mel"):
        some[5].mel[3, 7] = np.nan
    tokenizer = failing_tokenizer if "tokenizer" in request.param else byte_tokenizer
    speech = sf.utterances(
        write_corpus(tmp_path, some, 3), tokenizer=tokenizer, normalize="whisper"
    )
    if request.param.startswith("mapped"):
        return speech.map(lambda sample, rng: sample | {"extra": 1})
    maps = {"map": failing_map, "map's mel": spoiling_map}
    return speech.map(maps[request.param]) if request.param in maps else speech


def test_the_error_comes_at_its_own_step_and_its_advice_works(flawed):
    loader = sf.Loader(flawed, 2, shuffle=False, fields=FIELDS)
    with pytest.raises(sf.DataError, match=r"'u000005'.*skip_bad=True"):
        list(loader)
    assert loader.position == 4
    with pytest.raises(sf.DataError, match="'u000005'"):
        flawed[5]

    patient = sf.Loader(flawed, 2, shuffle=False, fields=FIELDS, skip_bad=True)
    patient.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="'u000005'"):
        batch, _ = patient
    assert (batch["sample_ids"].tolist(), batch["scored"].tolist()) == ([4, 5], [True, False])
    assert (batch["mel"][0].any(), batch["mel"][1].any()) == (True, False)
    assert batch["mel_lengths"].tolist() == batch["attention_mask"].sum(1).tolist() == [41, 19]
    assert (batch["labels"][1] == -100).all()
    assert batch["token_lengths"].tolist() == [batch["num_targets"], 0]
    assert list(batch.get("extra", [1, 0])) == [1, 0]
    assert (patient.stats()["bad_samples"], flawed.unscored) == (1, 0)


def test_an_os_error_in_the_tokenizer_is_never_skipped(tmp_path):
    def tokenizer(text, language):
        raise OSError("no vocabulary")

    speech = sf.utterances(write_corpus(tmp_path, clips([5, 6])), tokenizer=tokenizer)
    with pytest.raises(OSError, match="no vocabulary"):
        list(sf.Loader(speech, 2, skip_bad=True))
