"""Which files and rows a path gives, and the values that they come with."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import shardfeed as sf
from support.audio_corpora import assert_gives, audio_table, encoded, json_lines, noise
from support.prepare import write_files
from support.speech import tar_bytes

X, Y = noise(0.05, 0), noise(0.05, 1)
A, B = encoded(X), encoded(Y)


@pytest.fixture(params=["in place", "prepared"])
def opened(request, tmp_path_factory):
    """Both ways in must agree."""

    def open_corpus(path, **options):
        if request.param == "in place":
            return sf.utterances(path, **options)
        out = tmp_path_factory.mktemp("mels") / "out"
        sf.prepare.speech(path, features="whisper", out=out, workers=1, **options)
        return sf.utterances(out, split=options.get("split") and "all")

    return open_corpus


def said(speech):
    return [item["transcript"] for item in speech]


def clips(folder, *words):
    return {
        f"{folder}/{w}.{end}": A if end == "wav" else w for w in words for end in ("wav", "txt")
    }


def test_a_split_column_selects_rows(tmp_path, opened):
    manifest = "audio,text,Split\na.wav,one,train\ngone.wav,two,test\nb.wav,three,validation\n"
    path = write_files(tmp_path, {"m.csv": manifest, "a.wav": A, "b.wav": B})
    with pytest.raises(sf.ConfigError, match="split="):
        opened(path)
    assert said(opened(path, split="train")) == ["one"]
    assert said(opened(path, split="val")) == ["three"]
    with pytest.raises(sf.ConfigError, match="split='dev'"):
        opened(path, split="dev")
    write_files(tmp_path, {"gone.wav": A})
    assert said(opened(path, split="all")) == ["one", "two", "three"]


def test_held_out_folders_need_a_split_but_a_clips_name_is_none(tmp_path, opened):
    write_files(tmp_path, clips("recorded", "test", "train") | clips("test", "two"))
    with pytest.raises(sf.ConfigError, match="split="):
        opened(tmp_path)
    assert said(opened(tmp_path, split="test")) == ["two"]
    assert said(opened(tmp_path / "recorded")) == ["test", "train"]


def test_lists_languages_and_class_labels_keep_their_meaning(tmp_path, opened):
    table = audio_table({"a.wav": A, "b.wav": B}, ["one", "two"], lang=["EN", "en"], mood=[1, 0])
    table = table.append_column("words", pa.array([["o", "ne"], []]))
    features = {"mood": {"_type": "ClassLabel", "names": ["sad", "glad"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "x.parquet")
    fields = ("languages", "mood", "words")
    batch = sf.Loader(opened(tmp_path), 2, shuffle=False, fields=fields).batch(0)
    assert [[*batch[name]] for name in fields] == [["en", "en"], ["glad", "sad"], [["o", "ne"], []]]


def test_translations_keep_their_spoken_language(tmp_path, opened):
    rows = [
        {"source_lang": "de", "target_lang": "en", "lang": "en"},
        {"source_lang": "de", "target_lang": "DE"},
        {"lang": "de", "target_lang": "fr"},
        {"lang": "es", "taskname": "ast"},
        {"lang": "it"},
    ]
    manifest = json_lines({"audio": "a.wav", "text": str(row)} | row for row in rows)
    table = opened(write_files(tmp_path, {"m.jsonl": manifest, "a.wav": A}))._corpus.table
    assert table.languages_of(np.arange(5)) == ["de", "de", "de", "es", "it"]
    assert table.tasks(np.arange(5)) == [
        "translate",
        "transcribe",
        "translate to fr",
        "translate",
        "",
    ]


@pytest.mark.parametrize("ids", [False, True])
def test_a_clip_that_is_listed_twice_is_in_one_part(tmp_path, opened, ids):
    rows = [f"{f'u{n}' * ids},c{n % 12}.wav,clip {n % 12}\n" for n in range(24)]
    files = {"m.csv": "id,audio,text\n" + "".join(rows)} | {f"c{n}.wav": A for n in range(12)}
    parts = opened(write_files(tmp_path, files)).split(train=1, val=1)
    assert {*said(parts["train"])}.isdisjoint(said(parts["val"]))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from("abcde"), min_size=2, unique=True))
def test_added_speakers_move_no_clip_to_another_part(tmp_path_factory, speakers):
    folder, trained = tmp_path_factory.mktemp("speakers"), set()
    for speaker in speakers[:3]:
        write_files(folder, {f"{speaker}/{n}.wav": A for n in range(10)})
        write_files(folder, {f"{speaker}/{n}.txt": f"{speaker} says {n}" for n in range(10)})
        parts = sf.utterances(folder).split(train=1, val=1)
        assert trained <= (trained := {*said(parts["train"])})


@pytest.mark.parametrize("name", ["b.wav", "wavs/b.wav"])
def test_a_missing_clip_is_not_replaced_by_a_namesake(tmp_path, monkeypatch, opened, name):
    own = name.replace("b", "a")
    manifest = f"audio,text\n{name},two\n" + f"{own},one\n" * ("/" in name)
    monkeypatch.chdir(write_files(tmp_path, {"x/y/m.csv": manifest, f"x/y/{own}": A, name: B}))
    with pytest.raises(sf.DataError, match=r"b\.wav.*root="):
        opened(tmp_path / "x/y/m.csv")


@pytest.mark.parametrize("old", ["", "data/audio/", "../audio/", "/mnt/audio/", "D:\\audio\\"])
def test_root_shortens_any_path(tmp_path, old):
    manifest = f"audio,text\n{old}x/a.wav,one\n{old}y/a.wav,two\n"
    write_files(tmp_path, {"lists/m.csv": manifest, "new/x/a.wav": A, "new/y/a.wav": B})
    speech = sf.utterances(tmp_path / "lists/m.csv", root=tmp_path / "new")
    assert_gives(speech, [("a", "one", X), ("a_2", "two", Y)])
    with pytest.raises(sf.DataError):  # both rows would get x/a.wav
        sf.utterances(tmp_path / "lists/m.csv", root=tmp_path / "new/x")


def test_every_transcript_file_keys_the_index(tmp_path):
    write_files(tmp_path, clips(".", *(f"w{n:03}x" for n in range(600))))
    sf.utterances(tmp_path)
    for n in (101, 502):
        (tmp_path / f"w{n}x.txt").write_text("right")
        assert sf.utterances(tmp_path)[n]["transcript"] == "right"


def test_a_transcribed_clip_of_any_format_is_read(tmp_path):
    files = {"a.wav": A, "a.mp4": b"", "a.txt": "one", "b.mp4": B, "b.txt": "two", "c.mp4": b""}
    write_files(tmp_path, files)
    for path in (tmp_path, tmp_path / "*", [tmp_path / "a.wav", tmp_path / "b.mp4"]):
        assert said(sf.utterances(path)) == ["one", "two"]


@pytest.mark.parametrize(
    "more",
    [
        {"more/metadata.csv": "audio,text\nb.wav,two\n", "more/b.wav": B},
        {"second.csv": "audio,text\nb.wav,two\n", "b.wav": B},
        clips("more", "two"),
    ],
)
def test_nothing_beside_or_below_a_manifest_is_passed_over(tmp_path, more):
    listed = {"metadata.csv": "audio,text\nx/one.wav,one\n", "speakers.csv": "name,age\nama,30\n"}
    assert said(sf.utterances(write_files(tmp_path, listed | clips("x", "one")))) == ["one"]
    with pytest.raises(sf.ConfigError, match=r"more|second"):
        sf.utterances(write_files(tmp_path, more))
    assert said(sf.utterances(tmp_path / "metadata.csv")) == ["one"]


def test_a_prepared_folder_is_no_input_and_takes_no_new_shard(tmp_path):
    write_files(tmp_path, clips(".", "one"))
    for _ in range(2):
        sf.prepare.speech(tmp_path, features="whisper", out=tmp_path / "mels", workers=1)
    (tmp_path / "mels/new.tar").write_bytes((tmp_path / "mels/shard_00000.tar").read_bytes())
    with pytest.raises(sf.DataError, match=r"new\.tar"):
        sf.utterances(tmp_path / "mels")


def test_a_prepared_folder_inside_another_is_not_passed_over(tmp_path):
    for word, out in (("one", "mels"), ("two", "mels/more")):
        inputs = write_files(tmp_path / word, clips(".", word))
        sf.prepare.speech(inputs, features="whisper", out=tmp_path / out, workers=1)
    with pytest.raises(sf.ConfigError, match="more"):
        sf.utterances(tmp_path / "mels")
    assert said(sf.utterances([tmp_path / "mels/manifest.parquet", tmp_path / "mels/more"])) == [
        "one",
        "two",
    ]


def test_the_folders_of_an_audiofolders_clips_name_their_splits(tmp_path, opened):
    manifest = "file_name,text\ntrain/a.wav,one\ntest/a.wav,two\n"
    write_files(tmp_path, {"metadata.csv": manifest, "train/a.wav": A, "test/a.wav": B})
    with pytest.raises(sf.ConfigError, match="split="):
        opened(tmp_path)
    assert said(opened(tmp_path, split="test")) == ["two"]


def test_a_manifest_and_clips_below_it_may_be_named_together(tmp_path):
    write_files(tmp_path, {"m.csv": "audio,text\na.wav,one\n", "a.wav": A} | clips("x", "two"))
    for more in ("x", "x/two.wav"):
        assert said(sf.utterances([tmp_path / "m.csv", tmp_path / more])) == ["one", "two"]


def test_a_duration_beside_a_tars_member_can_be_ignored(tmp_path):
    members = {"a.wav": encoded(noise(1, 0)), "a.json": b'{"text": "one", "duration": 0.5}'}
    write_files(tmp_path, {"0.tar": tar_bytes(members)})
    for durations, samples in (("measure", 16_000), ("cut", 8000)):
        assert len(sf.utterances(tmp_path, durations=durations)[0]["audio"]) == samples


def test_numbers_with_a_decimal_comma_are_numbers(tmp_path, opened):
    manifest = "audio;text;score;votes\na.wav;one;0,5;1,500\nb.wav;two;2;2,500\n"
    speech = opened(write_files(tmp_path, {"m.csv": manifest, "a.wav": A, "b.wav": B}))
    assert said(speech.where("score < 1 and votes == '1,500'")) == ["one"]
