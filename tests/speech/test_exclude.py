"""`Utterances.exclude`: unscored rows in an unchanged order."""

from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.audio import write_audio_corpus
from support.speech import byte_tokenizer, clips, write_corpus

FIELDS = ("speech", "utterance_ids", "sample_ids")


@pytest.mark.parametrize("which", [["u000001", "u000004"], "duration in (0.2, 0.5)"])
@pytest.mark.parametrize("mapped", [False, True])
def test_it_can_be_added_at_a_resume(tmp_path, which, mapped):
    some = clips([10, 20, 30, 40, 50, 60])
    speech = sf.utterances(write_corpus(tmp_path, some), tokenizer=byte_tokenizer)
    speech = speech.map(lambda sample, rng: sample | {"extra": 1}) if mapped else speech
    before = sf.Loader(speech, frame_budget=100, fields=FIELDS)
    list(before)
    after = sf.Loader(speech.exclude(which), frame_budget=100, fields=FIELDS)
    after.load_state_dict(before.state_dict())
    for old, new in zip(before, after, strict=True):
        assert new["utterance_ids"] == old["utterance_ids"]
        kept = ~np.isin(old["sample_ids"], [1, 4])
        assert new["scored"].tolist() == kept.tolist()
        np.testing.assert_array_equal(new["mel"], old["mel"] * kept[:, None, None])
        assert (new["labels"][~kept] == -100).all()
        assert list(new.get("extra", kept)) == kept.tolist()
    assert (after.stats()["excluded"], after.stats()["bad_samples"]) == (2, 0)


def test_broken_audio_that_is_excluded_is_no_error(tmp_path):
    manifest = write_audio_corpus(tmp_path, [0.5] * 4, durations=True).manifest
    speech = sf.utterances(manifest, tokenizer=byte_tokenizer)
    name = speech[1]["utterance_id"]
    Path(sf.Loader(speech, 4, shuffle=False).explain(0)[1].path).write_bytes(b"no audio")
    batch = sf.Loader(speech.exclude({name}), 4, shuffle=False).batch(0)
    assert batch["scored"].tolist() == [True, False, True, True]
    loader = sf.Loader(speech.pack(1).exclude([name]), 2, fields=FIELDS)
    [batch] = loader
    assert batch["scored"].tolist() == [name not in ids for ids in batch["utterance_ids"]]
    assert loader.stats()["excluded"] == 2


def test_an_id_must_be_in_the_corpus_or_an_extension(tmp_path):
    some = clips([5] * 4)
    old = sf.utterances(write_corpus(tmp_path / "old", some[:2]))
    new = sf.utterances(write_corpus(tmp_path / "new", some[2:]))
    both = old.extended(new).exclude(iter(["u000000", "u000003"]))
    assert sf.Loader(both, 4, shuffle=False).batch(0)["scored"].tolist() == [
        False,
        True,
        True,
        False,
    ]
    assert len(old.where("utterance_id == 'u000000'").exclude(["u000001"]).exclude([])) == 1
    with pytest.raises(sf.ConfigError, match="'u000003'"):
        old.exclude(np.array(["u000000", "u000003"]))
    with pytest.raises(sf.ConfigError, match="strings"):
        old.exclude([3])
