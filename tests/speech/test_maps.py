"""`map` on utterances, and the fields `seeds` and `scored` and the manifest's columns."""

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
    write_manifest,
    write_tar,
)

FIELDS = ("speech", "hf", "utterance_ids", "transcripts", "sample_ids", "scored", "num_targets")


@pytest.fixture
def some():
    return clips([33, 2, 70, 8, 41, 19, 64], languages=("en", "de"))


@pytest.fixture
def manifest(tmp_path, some):
    rows = manifest_rows(some, write_tar(tmp_path / "a.tar", some))
    for n, row in enumerate(rows):
        row.update(speaker=f"s{n % 3}", age=None if n == 1 else 20 + n, score=n / 2, seeds=5)
    return write_manifest(tmp_path / "manifest.parquet", rows)


@pytest.fixture
def speech(manifest):
    return sf.utterances(manifest, tokenizer=byte_tokenizer)


def whole(data, **options):
    return sf.Loader(data, len(data), shuffle=False, **options).batch(0)


def assert_same(one, other):
    assert [*one] == [*other]
    for name in one:
        assert np.array_equal(one[name], other[name]), name


def jitter(sample, rng):
    sample["mel"] += rng.normal(size=sample["mel"].shape)
    return sample | {"transcript": f"{sample['speaker']} {rng.integers(1000)}"}


def test_a_map_that_changes_nothing_gives_the_same_batches(speech):
    masked = speech.augment(time_masks=2, band_masks=1)
    loaders = [
        sf.Loader(data, 3, fields=(*FIELDS, "seeds", "age"))
        for data in (masked, masked.map(lambda sample, rng: sample))
    ]
    for plain, mapped in zip(*loaders, strict=True):
        assert_same(plain, mapped)


def test_a_sample_holds_the_stored_mel_and_the_columns(speech, some):
    seen = []
    whole(speech.map(lambda sample, rng: seen.append(sample) or sample))
    assert seen[2].keys() >= {"mel", "transcript", "language", "utterance_id", "speaker", "age"}
    assert np.array_equal(seen[2]["mel"], some[2].mel)
    assert (seen[2]["speaker"], seen[2]["age"], seen[1]["age"]) == ("s2", 22, None)


def test_features_and_labels_follow_from_what_is_returned(speech, some):
    def halve(sample, rng):
        mel = sample["mel"][:, : sample["mel"].shape[1] // 2]
        return sample | {"mel": mel, "transcript": sample["transcript"].upper(), "language": "xx"}

    batch = whole(speech.map(halve), fields=FIELDS)
    halves = [clip.mel[:, : clip.mel.shape[1] // 2] for clip in some]
    assert_close(batch["mel"], [reference(mel, "per_bin", 35) for mel in halves])
    assert batch["mel_lengths"].tolist() == batch["attention_mask"].sum(1).tolist()
    assert batch["mel_lengths"].tolist() == [mel.shape[1] for mel in halves]
    assert batch["labels"][0, :9].tolist() == list(b"EN CLIP 0")
    assert (batch["transcripts"][0], batch["languages"]) == ("EN CLIP 0", ["xx"] * 7)


@pytest.mark.parametrize("tokenizer", [None, lambda text, language: 1 / 0])
def test_returned_labels_need_no_tokenizer(manifest, tokenizer):
    data = sf.utterances(manifest, tokenizer=tokenizer)
    data = data.map(lambda sample, rng: sample | {"labels": [7] * len(sample["speaker"])})
    *_, last = sf.Loader(data, 3, shuffle=False)
    assert last["labels"].tolist() == [[7, 7], [-100, -100], [-100, -100]]
    assert data[0]["labels"].tolist() == [7, 7]
    assert whole(data, fields="hf")["labels"].shape == (7, 2)


def test_new_keys_join_the_batch_and_the_item(speech):
    def add(sample, rng):
        count = int(sample["utterance_id"][1:])
        return sample | {"prompt": np.arange(1, count + 1), "weight": count / 2, "tag": f"t{count}"}

    batch = sf.Loader(speech.map(add), 3, shuffle=False).batch(0)
    assert batch["prompt"].tolist() == [[0, 0], [1, 0], [1, 2]]
    assert (batch["weight"].tolist(), batch["tag"]) == ([0, 0.5, 1], ["t0", "t1", "t2"])
    assert "speaker" not in batch
    item = speech.map(add)[2]
    assert (item["prompt"].tolist(), item["tag"]) == ([1, 2], "t2")


def test_an_item_has_the_seeds_of_an_unshuffled_loader(speech):
    data = speech.map(jitter)
    batch, item = whole(data, fields=FIELDS), pickle.loads(pickle.dumps(data))[2]
    assert np.array_equal(item["mel"], batch["mel"][2])
    assert item["transcript"] == batch["transcripts"][2]


def test_mapped_rows_are_the_same_at_any_world_size_and_in_workers(speech):
    def rows(world_size, workers=0):
        found = {}
        for rank in range(world_size):
            options = {
                "rank": rank,
                "world_size": world_size,
                "workers": workers,
                "drop_last": False,
            }
            with sf.Loader(speech.map(jitter), 2, fields=FIELDS, **options) as loader:
                for batch in loader:
                    for row in np.flatnonzero(batch["scored"]):
                        mel = batch["mel"][row, :, : batch["mel_lengths"][row]]
                        found[batch["sample_ids"][row]] = mel.tobytes(), batch["transcripts"][row]
        return found

    assert len(expected := rows(1)) == 7
    assert rows(3) == expected == rows(1, workers=1)


def test_only_some_sources_of_a_mix_have_maps(speech):
    parts = speech.by("language")
    loud = parts["de"].map(lambda sample, rng: sample | {"transcript": "!", "loud": 1})
    fields = (*FIELDS, "source_ids")
    plain = sf.Loader(sf.mix(parts), 7, fields=fields).batch(0)
    batch = sf.Loader(sf.mix(parts | {"de": loud}), 7, fields=fields).batch(0)
    german = batch["source_ids"] == 0
    assert np.array_equal(batch["mel"], plain["mel"])
    assert np.array_equal(batch["loud"], german)
    assert np.array_equal(batch["token_lengths"], np.where(german, 1, plain["token_lengths"]))


def test_parts_keep_their_maps(speech):
    data = speech.map(lambda sample, rng: sample | {"transcript": "x"})
    assert data.by("language")["de"][0]["transcript"] == "x"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"mel": np.tile(s["mel"], 2)}, "not grow"),
        (lambda s: {"mel": s["mel"][1:]}, "of shape"),
        (lambda s: {"mel": s["mel"].astype(int)}, "Return floats"),
        (lambda s: {"mel": None}, "no 'mel'"),
        (lambda s: {"transcript": 5}, "Return a string"),
        (lambda s: {"labels": "text"}, "flat list of token ids"),
        (lambda s: {"mel_lengths": 3}, "'mel_lengths'.*fields="),
    ],
)
def test_what_a_map_may_not_return(speech, change, message):
    with pytest.raises(sf.ConfigError, match=message):
        whole(speech.map(lambda sample, rng: sample | change(sample)), skip_bad=True)


def test_seeds_differ_by_row_and_pass(speech):
    loader = sf.Loader(speech, 7, fields="seeds")
    seeds = [batch["seeds"] for _ in range(2) for batch in loader]
    assert (seeds[0].dtype, len(np.unique(seeds))) == (np.int64, 14)


def test_scored_is_false_on_filler_rows_and_past_max_tokens(manifest):
    speech = sf.utterances(manifest, tokenizer=byte_tokenizer, max_tokens=12)
    with pytest.warns(UserWarning, match="max_tokens=12"):
        scored = [batch["scored"] for batch in sf.Loader(speech, 4, shuffle=False, fields="scored")]
    assert np.concatenate(scored).tolist() == [True, True, False, True, True, False, True, False]
    assert scored[0].dtype == bool


def test_columns_are_fields_unless_the_name_is_ours(speech):
    batch = sf.Loader(speech, 3, shuffle=False, fields=["speaker", "age", "score", "seeds"]).batch(
        0
    )
    assert batch["speaker"] == ["s0", "s1", "s2"]
    assert (batch["age"].tolist(), batch["score"].tolist()) == ([20, -1, 22], [0, 0.5, 1])
    assert 5 not in batch["seeds"]
    with pytest.raises(sf.ConfigError, match="Did you mean 'speaker'"):
        whole(speech, fields="speakr")
