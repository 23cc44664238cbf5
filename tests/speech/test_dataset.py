"""What is left out, `by`, `split` and single items."""

import pickle

import numpy as np
import pytest

import shardfeed as sf
from support.speech import (
    assert_close,
    byte_tokenizer,
    clips,
    manifest_rows,
    reference,
    write_corpus,
    write_manifest,
    write_tar,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|loses)")


def ids(speech):
    with sf.Loader(speech, 512, fields="utterance_ids", shuffle=False) as loader:
        return [name for batch in loader for name in batch["utterance_ids"]][: len(speech)]


@pytest.fixture
def flawed(tmp_path):
    some = clips([10, 20, 21, 0, 12, 30, 14, 16], languages=("en", "de"))
    some[4].transcript, some[5].transcript = "", " \u3000\n"
    return write_corpus(tmp_path, some), some


def test_rows_that_cannot_be_used_are_left_out_and_counted(flawed):
    with pytest.warns(UserWarning, match="left out") as seen:
        speech = sf.utterances(flawed[0], max_frames=20, too_long="skip")
    assert [str(one.message)[:10] for one in seen] == ["1 of the 8", "3 of the 8"]
    assert ids(speech) == ["u000000", "u000001", "u000006", "u000007"]
    assert speech.skipped == {"blank_transcript": 2, "too_long": 1, "no_frames": 1}
    assert speech.hours == 60 / 360_000
    assert {name: part.skipped for name, part in speech.by("language").items()} == {
        "de": {"blank_transcript": 1, "no_frames": 1},
        "en": {"blank_transcript": 1, "too_long": 1},
    }


def test_losing_over_a_tenth_of_the_audio_is_refused_until_too_long_is_given(tmp_path):
    manifest = write_corpus(tmp_path, clips([10] * 40 + [30, 50]))
    with pytest.raises(sf.ConfigError, match=r"max_frames=50.*too_long="):
        sf.utterances(manifest, max_frames=40)
    assert len(sf.utterances(manifest, max_frames=50)) == 42
    for too_long, length in ("skip", 41), ("truncate", 42):
        with pytest.warns(UserWarning, match="1 of the 42 utterances"):
            assert len(sf.utterances(manifest, max_frames=40, too_long=too_long)) == length
    with pytest.warns(UserWarning, match=r"1 of the 51 utterances.*\(5\.7%\)"):
        sf.utterances(write_corpus(tmp_path / "b", clips([10] * 50 + [30])), max_frames=20)


def test_nothing_left_is_an_error(flawed):
    with pytest.raises(sf.DataError, match=r"8 of the 8 utterances.*max_frames=5"):
        sf.utterances(flawed[0], max_frames=5)


def test_truncating_cuts_labels_and_frames_after_normalising(flawed):
    options = {"max_frames": 15, "max_tokens": 4, "too_long": "truncate"}
    speech = sf.utterances(flawed[0], tokenizer=byte_tokenizer, **options)
    assert_close(speech[2]["mel"], reference(flawed[1][2].mel, "per_bin", 15))
    assert speech[2]["labels"].tolist() == list(b"en c")
    assert speech.skipped == {"blank_transcript": 2, "no_frames": 1}
    assert speech.hours == (10 + 15 + 15 + 14 + 15) / 360_000


def test_it_is_a_picklable_sequence(flawed):
    speech = sf.utterances(flawed[0], tokenizer=byte_tokenizer, mel_dtype=np.float32)
    assert speech[-1]["utterance_id"] == speech[np.int64(4)]["utterance_id"] == "u000007"
    with pytest.raises(IndexError):
        speech[5]
    item = pickle.loads(pickle.dumps(speech.by("language")))["de"][1]
    assert item["mel"].dtype == np.float32
    assert_close(item["mel"], reference(flawed[1][7].mel, "per_bin"))
    assert bytes(item["labels"].tolist()).decode() == item["transcript"] == "de clip 7 é"


def test_by_takes_any_column(tmp_path):
    some = clips([5] * 6, languages=("fr", "", "de"))
    rows = manifest_rows(some, write_tar(tmp_path / "a.tar", some))
    rows = [row | {"Speaker": [10, 2][n % 2]} for n, row in enumerate(rows)]
    speech = sf.utterances(write_manifest(tmp_path / "m.parquet", rows))
    assert [*speech.by("language")] == ["de", "fr", "unknown"]
    speakers = speech.by("speaker")
    assert [*speakers] == ["2", "10"]
    assert ids(speakers["2"]) == ["u000001", "u000003", "u000005"]
    assert ids(speakers["2"].by("language")["de"]) == ["u000005"]
    with pytest.raises(sf.ConfigError, match=r"no column 'accent'.*'Speaker'"):
        speech.by("accent")

    alone = sf.utterances(tmp_path / "a.tar")
    assert {value: len(part) for value, part in alone.by("n_mel_frames").items()} == {"5": 6}
    with pytest.raises(sf.ConfigError, match="'accent' to group by"):
        alone.by("accent")


def test_values_that_differ_only_in_spelling_are_one_group(tmp_path):
    some = clips([5] * 60)
    rows = manifest_rows(some, write_tar(tmp_path / "a.tar", some))
    rows = [
        row | {"speaker": ["A_", "a-", "a-"][n // 20] + str(n % 20)} for n, row in enumerate(rows)
    ]
    speech = sf.utterances(write_manifest(tmp_path / "m.parquet", rows))
    assert {name: len(part) for name, part in speech.by("speaker").items()} == {
        f"a-{n}": 3 for n in range(20)
    }
    for part in speech.split(train=1, val=1, by="speaker").values():
        assert {len(own) for own in part.by("speaker").values()} == {3}


def test_a_split_is_disjoint_near_its_shares_and_stable(tmp_path):
    some = clips([1] * 4000, bands=1, languages=("en", "de"))
    speech = sf.utterances(write_corpus(tmp_path, some, 4000))
    parts = {name: ids(part) for name, part in speech.split(train=90, val=10).items()}
    assert sorted(parts["train"] + parts["val"]) == ids(speech)
    assert len(parts["val"]) == pytest.approx(400, abs=60)
    assert [*speech.split(val=0.1, train=0.9)] == ["val", "train"]
    assert ids(speech.split(val=0.1, train=0.9)["val"]) == parts["val"]

    fewer = write_manifest(tmp_path / "m.csv", manifest_rows(some[::-2], "shard_000.tar"))
    german = ids(speech.by("language")["de"].split(train=90, val=10)["val"])
    assert ids(sf.utterances(fewer).split(train=90, val=10)["val"]) == german[::-1]
    assert german == [name for name in parts["val"] if int(name[1:]) % 2]


def test_an_empty_split_is_an_error_unless_its_share_is_0(flawed):
    speech = sf.utterances(flawed[0])
    with pytest.raises(sf.ConfigError, match="split 'val' gets none of the 5"):
        speech.split(train=99.9, val=0.1)
    assert [*map(len, speech.split(a=0, train=1, val=0).values())] == [0, 5, 0]
    for shares in ({}, {"train": 0}, {"train": -1}, {"train": "98"}):
        with pytest.raises(sf.ConfigError, match="share"):
            speech.split(**shares)
