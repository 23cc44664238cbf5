"""`where`, `split(by=)` and `skip_missing` on stored mels, against plain Python."""

import json
import pickle
import shutil

import pytest

import shardfeed as sf
from support.speech import (
    byte_tokenizer,
    clips,
    manifest_rows,
    write_corpus,
    write_folder,
    write_manifest,
    write_tar,
)

SOME = clips(range(20, 220), bands=2, languages=("en", "de", "fr"))
ROWS = [
    row
    | {
        "speaker": f"{n % 40:03d}",
        "votes": n % 7,
        "snr": n / 4 if n % 5 else None,
        "clean": n % 2 == 0,
    }
    for n, row in enumerate(manifest_rows(SOME, "a.tar"))
]


def ids(speech):
    return [item["utterance_id"] for item in speech]


@pytest.fixture(params=["parquet", "jsonl", "csv"])
def speech(tmp_path, request):
    write_tar(tmp_path / "a.tar", SOME)
    manifest = write_manifest(tmp_path / f"m.{request.param}", ROWS)
    return sf.utterances(manifest, tokenizer=byte_tokenizer)


CONDITIONS = {
    "duration >= 1 and language in ('en', 'de')": lambda r: (
        r["duration_s"] >= 1 and r["language"] != "fr"
    ),
    "chars_per_second > 20.5": lambda r: len(r["transcript"]) / r["duration_s"] > 20.5,
    "tokens <= 12": lambda r: len(r["transcript"].encode()) <= 12,
    "not snr < 10": lambda r: r["snr"] is not None and r["snr"] >= 10,
    "speaker == '007' or votes * 2 > 10": lambda r: r["speaker"] == "007" or r["votes"] == 6,
    "clean": lambda r: r["clean"],
}


def test_where_keeps_what_python_keeps(speech):
    for condition, holds in CONDITIONS.items():
        expected = [row["segment_id"] for row in ROWS if holds(row)]
        kept = speech.where(condition)
        assert ids(kept) == expected, condition
        assert kept.skipped == {"filtered": len(ROWS) - len(expected)}


def test_columns_keep_their_types_as_fields(speech):
    batch = sf.Loader(speech, 3, shuffle=False, fields=("speaker", "votes")).batch(0)
    assert (batch["speaker"], batch["votes"].tolist()) == (["000", "001", "002"], [0, 1, 2])


def test_subsets_chain_count_and_outlive_the_cache(speech, cache):
    mapped = speech.map(tagged).where("votes > 0").by("language")["de"].where("tokens > 11")
    part = mapped.split(a=1, b=1, by="speaker")["a"].augment(time_masks=1)
    german = [row for row in ROWS if row["language"] == "de"]
    assert len(mapped) + mapped.skipped["filtered"] == len(german)
    assert part[0]["tag"] == 1
    saved, expected = pickle.dumps(part), ids(part)
    shutil.rmtree(cache)
    assert ids(pickle.loads(saved)) == expected


def tagged(sample, rng):
    return sample | {"tag": 1}


def test_a_pickle_notices_other_data(tmp_path):
    saved = pickle.dumps(sf.utterances(write_corpus(tmp_path, clips([5, 6]))))
    write_tar(tmp_path / "shard_000.tar", clips([6, 5]))
    with pytest.raises(sf.DataError, match="changed after the dataset was pickled"):
        pickle.loads(saved)


def test_another_tokenizer_counts_again(tmp_path):
    manifest = write_corpus(tmp_path, SOME[:9])
    for tokenizer, count in ((byte_tokenizer, 3), (lambda text, language: [1], 9)):
        assert len(sf.utterances(manifest, tokenizer=tokenizer).where("tokens < 10")) == count


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("duraton > 1", "Did you mean 'duration'"),
        ("tokens > 1", "tokenizer="),
    ],
)
def test_a_wrong_condition_is_explained(tmp_path, condition, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.utterances(write_corpus(tmp_path, clips([5, 6]))).where(condition)


def test_a_condition_that_keeps_nothing_warns(tmp_path):
    with pytest.warns(UserWarning, match="None of the 2 utterances"):
        assert len(sf.utterances(write_corpus(tmp_path, clips([5, 6]))).where("duration > 9")) == 0


def test_split_by_keeps_each_value_in_one_part_as_data_grows(tmp_path, speech):
    def speakers(data):
        parts = data.split(train=3, val=1, by="speaker")
        assert sum(map(len, parts.values())) == len(data)
        return {name: set(part.by("speaker")) for name, part in parts.items()}

    whole = speakers(speech)
    assert whole["train"].isdisjoint(whole["val"])
    assert 4 <= len(whole["val"]) <= 18
    fewer = speakers(sf.utterances(write_manifest(tmp_path / "fewer.csv", ROWS[29::-1])))
    assert all(fewer[name] <= whole[name] for name in whole)


def test_language_fills_in_for_rows_that_have_none(tmp_path):
    manifest = write_corpus(tmp_path, clips([5, 6, 7], languages=("en", "", "de")))
    parts = sf.utterances(manifest, language="en").by("language")
    assert {name: len(part) for name, part in parts.items()} == {"de": 1, "en": 2}


def remove_member(folder):
    write_tar(folder / "shard_001.tar", SOME[3:4])


def cut_tar(folder):
    (folder / "shard_001.tar").write_bytes((folder / "shard_001.tar").read_bytes()[:700])


def remove_tar(folder):
    (folder / "shard_001.tar").unlink()


def extract_and_damage(folder):
    remove_tar(folder)
    write_folder(folder / "shard_001", SOME[2:4])
    (folder / "shard_001/u000002.mel.npy").write_bytes(b"?")


@pytest.mark.parametrize(
    ("damage", "lost"),
    [(remove_member, [2]), (cut_tar, [2, 3]), (remove_tar, [2, 3]), (extract_and_damage, [2])],
)
def test_skip_missing_counts_what_an_error_would_name(tmp_path, damage, lost):
    manifest = write_corpus(tmp_path, SOME[:6], 2)
    damage(tmp_path)
    with pytest.raises(sf.DataError, match=r"shard_001.*skip_missing=True"):
        sf.utterances(manifest)
    with pytest.warns(UserWarning, match="'u000002', in .*shard_001"):
        speech = sf.utterances(manifest, skip_missing=True)
    assert speech.skipped == {"missing": len(lost)}
    assert ids(speech) == [clip.id for n, clip in enumerate(SOME[:6]) if n not in lost]
    write_tar(tmp_path / "shard_001.tar", SOME[2:4])
    restored = sf.utterances(manifest, skip_missing=True)
    assert json.dumps(restored._identity()) == json.dumps(sf.utterances(manifest)._identity())


def test_a_broken_tar_without_a_manifest_counts_as_one_row(tmp_path):
    write_corpus(tmp_path, SOME[:6], 2).unlink()
    cut_tar(tmp_path)
    with pytest.warns(UserWarning, match="shard_001"):
        speech = sf.utterances(tmp_path, skip_missing=True)
    assert (len(speech), speech.skipped) == (4, {"missing": 1})
