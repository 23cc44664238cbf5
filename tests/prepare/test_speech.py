import gzip
import json
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardfeed as sf
from support.prepare import audio_bytes, json_lines, tone, utterances, write_files
from support.speech import tar_bytes
from support.web import Web

pytestmark = pytest.mark.usefixtures("in_process")

A, B = audio_bytes(tone(440, 0.3)), audio_bytes(tone(880, 0.5))
BOTH = [("a", "one", 30), ("b", "two", 50)]
CSV = "file_name,transcription\na.wav,one\nb.wav,two\n"


@pytest.fixture
def prepare(tmp_path):
    def run(files, name="", **options):
        options = {"features": "whisper", "out": tmp_path / "out"} | options
        summary = sf.prepare.speech(f"{write_files(tmp_path / 'in', files)}/{name}", **options)
        return utterances(summary.folder)

    return run


def brief(rows):
    return [(row["segment_id"], row["transcript"], row["mel"].shape[1]) for row in rows]


def nemo(*rows):
    return json_lines({"audio_filepath": path, "text": text, **more} for path, text, more in rows)


def folder_with(manifest, name="metadata.csv"):
    return {name: manifest, "a.wav": A, "b.wav": B}


LAYOUTS = {
    "audiofolder": folder_with(CSV),
    "bom and crlf": folder_with("\ufeff" + CSV.replace("\n", "\r\n")),
    "semicolons": folder_with(CSV.replace(",", ";")),
    "tabs": folder_with(CSV.replace(",", "\t")),
    "header case": folder_with(CSV.replace("file_name,transcription", "File_Name,TEXT")),
    "blank rows": folder_with("\n" + CSV.replace("\n", "\n\n,\n")),
    "title row": folder_with("My recordings\n" + CSV),
    "audiofolder jsonl": folder_with(
        json_lines([{"file_name": "a.wav", "text": "one"}, {"file_name": "b.wav", "text": "two"}]),
        "metadata.jsonl",
    ),
    "nemo": folder_with(
        nemo(("a.wav", "one", {"duration": 1.3}), ("b.wav", "two", {"duration": 0.5})), "m.json"
    ),
    "nemo, manifests apart": {
        "lists/all.json": nemo(("audio/a.wav", "one", {}), ("audio/b.wav", "two", {})),
        "audio/a.wav": A,
        "audio/b.wav": B,
    },
    "common voice": {
        "train.tsv": "client_id\tpath\tsentence\nx\ta.wav\tone\nx\tb.wav\ttwo\n",
        "validated.tsv": "client_id\tpath\tsentence\nx\ta.wav\tone\n",
        "clips/a.wav": A,
        "clips/b.wav": B,
    },
    "ljspeech": {"metadata.csv": "a|1|one\nb|two|\n", "wavs/a.wav": A, "wavs/b.wav": B},
    "ljspeech, saved by a spreadsheet": folder_with('\ufeffa;"1;";one\r\nb;2;two\r\n'),
    "ljspeech, all in quotes": folder_with('"a"|"1"|"one"\n"b"|"2"|"two"\n'),
    "paths without a header": folder_with("a.wav\tone\nb.wav\ttwo\n"),
    "loose": {
        "a.wav": A,
        "a.txt": "\ufeffone\r\n",
        "._a.wav": "?",
        "x/b.WAV": B,
        "x/b.lab": "two".encode("utf-16"),
    },
    "webdataset": {
        "0.tar": tar_bytes({"./x/a.txt": b"one", "x/._a.wav": b"?", "./x/a.wav": A}),
        "1.tar": tar_bytes({"b.wav": B, "b.json": b'{"text": "two"}'}),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_utterances(prepare, layout):
    assert brief(prepare(LAYOUTS[layout])) == BOTH


def test_a_parquet_manifest_with_its_own_names_and_another_machine_s_paths(prepare, tmp_path):
    table = {"clip": ["/old/disk/x/a.wav", "/old/disk/x/b.wav"], "said": ["one", "two"]}
    write_files(tmp_path / "moved", {"x/a.wav": A, "x/b.wav": B})
    (tmp_path / "in").mkdir()
    parquet.write_table(pa.table(table), tmp_path / "in/list.parquet")
    columns = {"audio": "clip", "transcript": "said"}
    assert brief(prepare({}, "list.parquet", columns=columns, root=tmp_path / "moved")) == BOTH


def test_names_with_spaces_around_them_give_ids_that_load(prepare, tmp_path):
    rows = prepare({" a.wav": A, " a.txt": "one", "b .wav": B, "b .txt": "two"})
    assert brief(rows) == BOTH
    assert len(sf.utterances(tmp_path / "out")) == 2


def test_nemo_tars_with_offsets_and_patterns(prepare):
    files = {
        "audio_0.tar": tar_bytes({"a.wav": audio_bytes(np.r_[tone(440, 0.3), tone(880, 0.5)])}),
        "lists/m_0.json": nemo(("a.wav", "one", {"shard_id": 0, "offset": 0, "duration": 0.3})),
        "lists/m_1.json": nemo(
            ("a-sub1.wav", "two", {"shard_id": 0, "offset": 0.3, "duration": 1})
        ),
    }
    rows = prepare(files, "lists/m__OP_0..1_CL_.json")
    assert brief(rows) == [("a", "one", 30), ("a-sub1_300", "two", 50)]
    assert rows[0]["mel"][:, 9].argmax() < rows[1]["mel"][:, 9].argmax()


def test_stretches_of_a_long_recording_equal_files_of_their_own(prepare):
    manifest = "path;text;offset;duration\nlong.flac;x;0,3;0,5\nb.wav;y;;\n"
    long = audio_bytes(np.r_[tone(440, 0.3), tone(880, 0.5), tone(220, 1)], format="FLAC")
    b = audio_bytes(tone(880, 0.5), format="FLAC")
    cut, whole = prepare({"m.csv": manifest, "long.flac": long, "b.wav": b})
    np.testing.assert_array_equal(cut["mel"], whole["mel"])


@pytest.mark.parametrize(
    ("name", "manifest", "transcripts"),
    [
        ("metadata.csv", "file_name,text\na.wav,None\nb.wav,007\n", ["None", "007"]),
        ("metadata.csv", 'file_name,text\na.wav,NA\nb.wav,"a, ""b"""\n', ["NA", 'a, "b"']),
        ("metadata.csv", 'a|x|"Open\nb|x|shut"\n', ['"Open', 'shut"']),
        (
            "train.tsv",
            'client_id\tpath\tsentence\nx\ta.wav\t"Open\nx\tb.wav\tshut"\n',
            ['"Open', 'shut"'],
        ),
    ],
)
def test_transcripts_stay_as_written(prepare, name, manifest, transcripts):
    assert [row["transcript"] for row in prepare(folder_with(manifest, name))] == transcripts


def test_clips_of_one_name_stay_apart(prepare, tmp_path):
    files = {"x/v1.2.wav": A, "x/v1.2.txt": "one", "y/v1.2.wav": B, "y/v1.2.txt": "two"}
    rows = prepare(files)
    assert brief(rows) == [("v1.2", "one", 30), ("v1.2_2", "two", 50)]
    assert [row["source"] for row in rows] == ["x/v1.2.wav", "y/v1.2.wav"]
    data = sf.utterances(tmp_path / "out/manifest.parquet")
    assert [data[n]["mel"].shape for n in range(2)] == [(80, 30), (80, 50)]


def test_a_tar_describes_itself(prepare, tmp_path):
    prepare({"ü.wav": A, "ü.txt": "één"}, language="nl")
    with tarfile.open(tmp_path / "out/shard_00000.tar") as tar:
        assert tar.getnames() == ["ü.mel.npy", "ü.txt", "ü.json"]
        assert tar.extractfile("ü.txt").read().decode() == "één"
        facts = json.load(tar.extractfile("ü.json"))
    assert facts == {"segment_id": "ü", "language": "nl", "duration_s": 0.3, "n_mel_frames": 30}


def test_the_language_comes_from_the_corpus_then_the_pattern_then_the_default(prepare):
    manifest = "path,text,locale\nde-1.wav,x,tw\nde-1.wav,x,\na.wav,x,\n"
    files = {"m.csv": manifest, "de-1.wav": A, "a.wav": A}
    rows = prepare(files, language_pattern=r"(\w\w)-\d\.wav", language="en")
    assert [row["language"] for row in rows] == ["tw", "de", "en"]


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100, 48_000])
def test_audio_is_mixed_down_and_resampled(prepare, rate):
    low, high = tone(440, 0.5, rate), tone(2000, 0.5, rate)
    stereo = audio_bytes(np.c_[low, high], rate, subtype="FLOAT")
    mono = audio_bytes((tone(440, 0.5) + tone(2000, 0.5)) / 2, subtype="FLOAT")
    found, expected = prepare({"a.wav": stereo, "a.txt": "x", "b.wav": mono, "b.txt": "x"})
    assert found["duration_s"] == 0.5
    loud = expected["mel"][:, 3:-3] > -3
    np.testing.assert_allclose(
        found["mel"][:, 3:-3][loud], expected["mel"][:, 3:-3][loud], atol=0.01
    )


NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 80_000)


@pytest.mark.parametrize(
    ("row", "audio", "cause"),
    [
        ("x.wav,t,", b"RIFF not audio", "x.wav: it cannot be decoded"),
        ("x.wav,t,", b"", "cannot be decoded"),
        ("x.wav,t,", A[:3000], "cut short"),
        ("x.wav,t,", audio_bytes(NOISE, format="FLAC")[:70_000], "cannot be decoded|cut short"),
        ("x.wav,t,", audio_bytes(NOISE, format="OGG")[:15_000], "cannot be decoded|cut short"),
        ("x.wav,t,", audio_bytes(np.zeros(100)), "shorter than one frame"),
        ("x.wav,t,", audio_bytes(np.full(999, np.nan), subtype="FLOAT"), "NaN"),
        ("x.wav,t,", audio_bytes(np.full(999, 1e30), subtype="FLOAT"), "far outside"),
        ("x.wav,t,9", A, "past its end"),
        ("x.wav,t,soon", A, "its offset is 'soon'"),
        ("x.wav,t,1.5 s", A, "its offset is '1.5 s'"),
        ('x.wav,t,"1,500"', A, "its offset is '1,500'"),
        ("y.wav,t,", A, "no audio file 'y.wav'"),
        ("long " * 60 + ",t,", A, "no audio file"),
        (",t,", A, "no audio path"),
        ("x.wav,t,,,", A, "5 values"),
        ("touch ran |,t,", A, "is a command"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_clip_is_named_and_counted(prepare, tmp_path, row, audio, cause):
    files = folder_with(f"path,text,offset\na.wav,one,\n{row}\nb.wav,two,\n") | {"x.wav": audio}
    with pytest.raises(sf.DataError, match=f"metadata.csv, line 3: .*({cause}).*--skip-bad"):
        prepare(files)
    with pytest.warns(UserWarning, match="Skipped 1 bad"):
        assert brief(prepare(files, skip_bad=True)) == BOTH
    assert "metadata.csv, line 3: " in (tmp_path / "out/skipped.log").read_text()


def test_a_table_that_is_no_manifest_is_not_passed_over_in_silence(prepare):
    files = folder_with(CSV, "m_1.csv") | {"m_2.csv": b"file_name,text\na.wav,caf\xe9"}
    with pytest.raises(sf.DataError, match=r"m_2\.csv.*UTF-8"):
        prepare(files)


def test_broken_json_lines_can_be_skipped(prepare):
    lines = [nemo(("a.wav", "one", {})), b'{"audio_f\n{"audio_filepath": "a.wav"}\n']
    files = folder_with(b"".join([*lines, nemo(("b.wav", "two", {}))]), "m.json")
    with pytest.raises(sf.DataError, match="line 2: not valid JSON"):
        prepare(files)
    with pytest.warns(UserWarning, match="Skipped 2 bad"):
        assert brief(prepare(files, skip_bad=True)) == BOTH


TAR = tar_bytes({"a.wav": A, "a.txt": b"one", "b.wav": B, "b.txt": b"two"})


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.wav": A}, {}, "a.wav has no transcript"),
        ({"a.wav": A, "a.txt": b"caf\xe9"}, {}, "a.txt is not UTF-8"),
        ({"a.m4a": "?", "a.txt": "x"}, {}, "a.m4a: it cannot be decoded"),
        ({"notes.txt": "x"}, {}, "holds no manifest, audio or tar"),
        ({"a.tar": TAR[:5000]}, {}, "a.tar is cut short"),
        ({"a.tar": TAR[:11264]}, {}, "a.tar is cut short"),
        ({"a.tar.gz": gzip.compress(TAR)}, {}, "unpack it"),
        (folder_with("clip,words\na.wav,x"), {}, "'clip,words' stands above.*columns="),
        (folder_with("path,words\na.wav,x"), {}, "no column.*'path', 'words'.*columns="),
        (folder_with("My corpus\na|1|one"), {}, "'My corpus' stands above.*title"),
        (folder_with("a.wav|one|speaker7"), {}, "no header"),
        (folder_with(CSV, "x.csv") | {"all.csv": CSV}, {}, "may stand for the same clips"),
        ({"x/a.tar": TAR, "y/metadata.csv": CSV}, {}, "may stand for the same clips"),
        (folder_with(CSV), {"columns": {"text": "x"}}, "columns 'text'"),
        (folder_with(CSV), {"columns": {"language": "x"}}, "no column 'x'"),
        (folder_with(CSV), {"features": "wisper"}, "Did you mean 'whisper'"),
        (folder_with(CSV), {"language_pattern": "de"}, "needs one group"),
        (folder_with(CSV), {"language_pattern": "(qqq)"}, "does not match"),
    ],
)
def test_refusals_name_the_cause(prepare, files, options, message):
    with pytest.raises(sf.ShardfeedError, match=message):
        prepare(files, **options)


def test_ids_segments_channels_and_columns_are_kept(prepare, tmp_path):
    call = audio_bytes(np.c_[tone(300, 2), tone(3000, 2)])
    manifest = (
        "id,audio,start,end,channel,speaker,score,source,text\n"
        "x-A,call.wav,0,1,0,007,0.5,radio,one\n"
        "../x-B,call.wav,0.5,2,1,008,,phone,two\n"
        "x-A,call.wav,1,2,0,007,2,radio,three\n"
    )
    rows = prepare({"m.csv": manifest, "call.wav": call}, shard_utterances=2)
    assert brief(rows) == [("x-A", "one", 100), ("_x-B", "two", 150), ("x-A_2", "three", 100)]
    assert rows[0]["mel"][:, 9].argmax() < rows[1]["mel"][:, 9].argmax()
    kept = [[row[name] for name in ("speaker", "score", "original_source")] for row in rows]
    assert kept == [["007", 0.5, "radio"], ["008", None, "phone"], ["007", 2, "radio"]]
    for path in ("out", "out/*.tar"):
        assert len(sf.utterances(tmp_path / path).where("speaker == '007' and score > 1")) == 1


def test_ids_are_unique_across_tars(prepare):
    files = {
        f"{folder}/1.{end}": A if end == "wav" else "x"
        for folder in "abc"
        for end in ("wav", "txt")
    }
    assert [row["segment_id"] for row in prepare(files, shard_utterances=1)] == ["1", "1_2", "1_3"]


def test_rows_that_nemo_skips_are_counted(prepare):
    rows = ("a.wav", "one", {}), ("gone.wav", "no", {"_skipme": 1}), ("b.wav", "two", {})
    with pytest.warns(UserWarning, match="1 rows .* _skipme"):
        assert brief(prepare(folder_with(nemo(*rows), "m.json"))) == BOTH


@pytest.mark.parametrize(
    ("stated", "frames"),
    [(1.0, (100, 100, 100)), (0.9, (90, 100, 90)), (0.5, (None, 100, 50)), (1.5, (100, 100, 100))],
)
def test_a_stated_duration_means_the_same_in_place_and_prepared(tmp_path, stated, frames):
    files = {
        "m.json": nemo(("a.wav", "x", {"duration": stated})),
        "a.wav": audio_bytes(NOISE[:16_000]),
    }
    manifest = write_files(tmp_path / "in", files) / "m.json"
    for durations, expected in zip(("check", "measure", "cut"), frames, strict=True):
        options = {"features": "whisper", "durations": durations, "mel_dtype": "float32"}
        in_place = sf.utterances(manifest, **options)
        if expected is None:
            with pytest.raises(sf.DataError, match="longer than its stated"):
                in_place[0]
            with pytest.raises(sf.DataError, match=r"longer than its stated.*durations="):
                sf.prepare.speech(manifest, out=tmp_path / durations, **options)
            continue
        sf.prepare.speech(manifest, out=tmp_path / durations, **options)
        stored = sf.utterances(tmp_path / durations, mel_dtype="float32")[0]["mel"]
        assert stored.shape == (80, expected)
        np.testing.assert_allclose(stored, in_place[0]["mel"], atol=1e-4)


def test_signed_urls_are_read_but_kept_nowhere(prepare, tmp_path, cache):
    with Web() as web:
        web.files = {"/a.wav": A}
        manifest = "audio,text,url\n" + "".join(
            f"{web.url}/{name}.wav?sig=SECRET,one,{web.url}/x?Signature=SECRET\n" for name in "ab"
        )
        with pytest.warns(UserWarning, match="Skipped 1 bad"):
            assert brief(prepare({"m.csv": manifest}, skip_bad=True)) == BOTH[:1]
    kept = [*(tmp_path / "out").rglob("*"), *cache.rglob("*")]
    assert not any(b"SECRET" in path.read_bytes() for path in kept if path.is_file())
    assert "SECRET" not in str(parquet.read_table(tmp_path / "out/manifest.parquet").to_pylist())


def test_a_changed_column_is_not_taken_for_finished_work(prepare, tmp_path):
    prepare({"m.csv": "audio,speaker,text\na.wav,x,one\n", "a.wav": A})
    with pytest.raises(sf.ShardfeedError, match="other inputs"):
        prepare({"m.csv": "audio,speaker,text\na.wav,y,one\n"})


def test_clips_prepared_without_a_language_take_the_one_given_on_opening(prepare, tmp_path):
    prepare(folder_with("file_name,text,language\na.wav,one,de\nb.wav,two,\n"))
    for given, expected in (None, ["de", "und"]), ("en", ["de", "en"]):
        speech = sf.utterances(tmp_path / "out", language=given)
        assert [item["language"] for item in speech] == expected
