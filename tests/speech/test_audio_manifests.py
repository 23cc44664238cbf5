"""What a manifest's columns mean, and what is refused instead of guessed."""

import collections
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import shardfeed as sf
from shardfeed.formats.speech.ids import UniqueIds
from support.audio_corpora import assert_gives, encoded, json_lines, noise, span
from support.prepare import write_files
from support.speech import tar_bytes

X, LONG, STEREO = noise(0.5, 0), noise(8, 1), noise(1, 2, channels=2)
AUDIO = {"a.wav": encoded(X), "long.wav": encoded(LONG), "call.wav": encoded(STEREO)}


@pytest.fixture
def opened(tmp_path):
    def open_manifest(text, name="m.csv", files=(), **options):
        return sf.utterances(
            write_files(tmp_path, {**AUDIO, **dict(files), name: text}) / name, **options
        )

    return open_manifest


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("offset,duration", "0,2", "4.5,2.5"),
        ("start,end", "0,2", "4.5,7"),
        ("Start,Stop", "0,2", '"4,5",7'),
        ("begin_time,end_time", "0,2", "4.5,7"),
        ("start,duration", "0,2", "4.5,2.5"),
        ("start_ms,end_ms", "0,2000", "4500,7000"),
        ("start (s),duration[ms]", "0,2000", "4.5,2500"),
        ("start,end", "00:00:00.0,00:00:02.0", "0:04.5,0:07"),
    ],
)
def test_segments(opened, header, first, second):
    speech = opened(f"audio,{header},text\nlong.wav,{first},one\nlong.wav,{second},two\n")
    expected = [("long", "one", span(LONG, 0, 2)), ("long_4500", "two", span(LONG, 4.5, 7))]
    assert_gives(speech, expected)


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("start,end", "4500,7000"),
        ("offset,duration", "4500.5,2500"),
        ("duration,start,stop", "2.5,72000,112000"),
        ("start_sample,end_sample", "0,90"),
    ],
)
def test_unclear_units_are_refused(opened, header, values):
    with pytest.raises(sf.DataError, match=r"unit of .* is unclear.*start_ms and end_ms"):
        opened(f"audio,{header},text\nlong.wav,{values},one\n")


@pytest.mark.parametrize(
    "times",
    [
        {"start_time": 4.5, "end_time": 7},
        {"begin": 4.5, "stop": 7},
        {"start_ms": 4500, "duration": 2.5},
        {"offset": 4.5, "duration_ms": 2500},
        {"offset": 4.5, "duration": 2.5, "start": 60, "end": 62.5},
    ],
    ids=",".join,
)
def test_segments_in_json(opened, times):
    speech = opened(json_lines([{"audio": "long.wav", "text": "one", **times}]), "m.jsonl")
    assert_gives(speech, [("long_4500", "one", span(LONG, 4.5, 7))])


@pytest.mark.parametrize(
    "times", [{"start_time": 61.2, "end_time": 62.5}, {"start_sample": 0, "end_sample": 90}]
)
def test_times_that_cannot_cut_their_file_are_refused_until_set_aside(opened, times):
    manifest = json_lines([{"audio": "a.wav", "text": "one", **times}])
    with pytest.raises(sf.DataError, match=r'columns={"offset": ""}'):
        opened(manifest, "m.jsonl")
    assert_gives(opened(manifest, "m.jsonl", columns={"offset": ""}), [("a", "one", X)])


def test_an_offset_whose_end_and_duration_disagree(opened):
    row = {"text": "one", "offset": 4.5, "duration": 2.5, "end_time": 6}
    nemo, other = (json_lines([row | {key: "long.wav"}]) for key in ("audio_filepath", "audio"))
    assert_gives(opened(nemo, "m.json"), [("long_4500", "one", span(LONG, 4.5, 7))])
    with pytest.raises(sf.DataError, match=r'columns={"end"'):
        opened(other, "m.json")
    speech = opened(other, "m.json", columns={"end": "end_time"})
    assert_gives(speech, [("long_4500", "one", span(LONG, 4.5, 6))])


def test_a_named_duration_counts_before_an_end(opened):
    speech = opened("audio,start,end,d,text\nlong.wav,1,6,2,one\n", columns={"duration": "d"})
    assert_gives(speech, [("long_1000", "one", span(LONG, 1, 3))])


def test_a_named_key_counts_before_a_text_file(tmp_path):
    files = {"a.wav": encoded(X), "a.txt": "Raw 1", "a.json": '{"norm": "raw one"}'}
    speech = sf.utterances(write_files(tmp_path, files), columns={"transcript": "norm"})
    assert_gives(speech, [("a", "raw one", X)])


@pytest.mark.parametrize("durations", ["check", "cut"])
@pytest.mark.parametrize("header", ["from,to", "offset,to", "start,to", "t0,duration"])
def test_rows_that_share_a_file_must_say_which_part_is_theirs(opened, header, durations):
    manifest = f"audio,{header},text\nlong.wav,0,2,one\na.wav,0,0.5,x\nlong.wav,2,4,two\n"
    with pytest.raises(sf.DataError, match=r'long\.wav.*columns={"offset": NAME'):
        opened(manifest, durations=durations)
    speech = opened(manifest, columns=dict(zip(["offset", "end"], header.split(","), strict=True)))
    np.testing.assert_array_equal(speech[2]["audio"], span(LONG, 2, 4))


def test_whole_files_may_be_shared_by_copies_translations_and_on_request(opened):
    assert len(opened("audio,text,lang\na.wav,one,en\na.wav,one,en\na.wav,eins,de\n")) == 3
    assert len(opened("audio,text\na.wav,one\na.wav,1\n", columns={"offset": ""})) == 2


def test_a_name_that_the_layout_would_ignore_is_refused(tmp_path):
    write_files(tmp_path, {"a.wav": encoded(X), "a.txt": "one"})
    with pytest.raises(sf.ConfigError, match="columns= maps 'offset'"):
        sf.utterances(tmp_path, columns={"offset": "t0"})


def test_cut_clips_and_segments_may_share_a_manifest(opened):
    speech = opened("audio,start,end,text\na.wav,61.2,61.7,one\nlong.wav,1,2,two\n")
    assert_gives(speech, [("a", "one", X), ("long_1000", "two", span(LONG, 1, 2))])


def test_times_of_clips_that_are_already_cut_only_describe_them(opened):
    speech = opened("audio,begin_time,end_time,text\na.wav,61.2,61.7,one\n")
    assert_gives(speech, [("a", "one", X)])
    assert len(speech.where("begin_time > 60")) == 1


@pytest.mark.parametrize("duration", ["500", "8000", "half a second", "0", ""])
def test_a_duration_in_another_unit_is_not_believed(opened, duration):
    assert opened(f"audio,duration,text\na.wav,{duration},one\n").hours * 3600 == 0.5


@pytest.mark.parametrize(
    "times", [("offset", "end"), ("start_time", "end_time"), ("begin", "stop")]
)
def test_keys_that_only_later_records_have_are_honoured(opened, times):
    rows = [{"audio_filepath": "a.wav", "text": "one"}] * 70
    late = {"audio_filepath": "long.wav", "text": "two", times[0]: 1.5, times[1]: 2.5}
    speech = opened(json_lines([*rows, late, late | {"_skipme": "noisy"}]), "m.jsonl")
    np.testing.assert_array_equal(speech[-1]["audio"], span(LONG, 1.5, 2.5))
    assert (len(speech), speech.skipped) == (71, {"marked_to_skip": 1})


@pytest.mark.parametrize(("left", "right"), [("0", "1"), ("A", "B"), ("left", "right")])
def test_ids_and_channels_are_kept(opened, left, right):
    speech = opened(
        f"id,audio,channel,text\nx,call.wav,{left},l\ny,call.wav,{right},r\n,call.wav,,m\n"
    )
    expected = [("x", "l", STEREO[:, 0]), ("y", "r", STEREO[:, 1]), ("call", "m", STEREO.mean(1))]
    assert_gives(speech, expected)
    assert [*speech.by("audio")] == ["call.wav"]


def test_a_list_of_one_channel_is_that_channel(opened):
    rows = [{"audio": "call.wav", "id": f"c{n}", "text": "x", "channel": [n]} for n in (1, 0)]
    expected = [("c1", "x", STEREO[:, 1]), ("c0", "x", STEREO[:, 0])]
    assert_gives(opened(json_lines(rows), "m.jsonl"), expected)


@pytest.mark.parametrize("selector", [[0, 2], "[0, 2]", "0 2"])
def test_a_list_of_channels_is_their_mean(opened, selector):
    four = noise(0.1, 5, channels=4)
    row = {"audio_filepath": "four.wav", "text": "x", "channel_selector": selector}
    speech = opened(json_lines([row]), "m.json", {"four.wav": encoded(four)})
    assert_gives(speech, [("four", "x", four[:, [0, 2]].mean(1))])


def test_a_channel_that_is_a_broadcaster_is_just_a_column(opened):
    speech = opened("audio,channel,text\ncall.wav,Radio Ghana,one\n")
    assert_gives(speech, [("call", "one", STEREO.mean(1))])
    assert [*speech.by("channel")] == ["Radio Ghana"]


def test_columns_names_any_of_ours(opened):
    names = {"audio": "f", "transcript": "said", "segment_id": "key", "offset": "t0", "end": "t1"}
    manifest = "f,said,key,t0,t1\nlong.wav,one,k,1,2\n"
    assert_gives(opened(manifest, columns=names), [("k", "one", span(LONG, 1, 2))])
    with pytest.raises(sf.ConfigError, match="maps 'mel_path'"):
        opened(manifest, columns=names | {"mel_path": "f"})


@pytest.mark.parametrize(
    "row",
    [
        "a|the real words|1.25",
        "a|the real words|speaker1",
        "a|the real words|John Smith",
        "a|the real words|a.txt",
        "a|the real words|0:01.5 - 0:02.0",
        "a|yes|alice",
        "a.wav|1.25",
        "a.wav|p225",
        "a.wav|texts/a.txt",
    ],
)
def test_what_is_not_words_is_not_guessed_to_be_the_transcript(opened, row):
    with pytest.raises(sf.DataError, match=r"no header.*Add a first line"):
        opened(row + "\n")
    header = "audio|text|more" if row.count("|") == 2 else "audio|more|text"
    speech = opened(f"{header}\n{row if row.count('|') == 2 else row + '|yes'}\n")
    assert speech[0]["transcript"] in ("the real words", "yes")


@pytest.mark.parametrize(
    "second",
    [
        "In 1450, they printed books",
        "p225",
        "alice",
        "0.5",
        "In fourteen fifty, they printed books",
    ],
)
def test_a_third_column_of_words_is_the_transcript(opened, second):
    spoken = "In fourteen fifty, they printed books"
    assert opened(f"a|{second}|{spoken}\n")[0]["transcript"] == spoken


def test_a_column_of_file_names_is_no_transcript(opened):
    manifest = "audio,text,words\na.wav,a.txt,one\n"
    with pytest.raises(sf.DataError, match=r"holds names of files.*columns="):
        opened(manifest)
    assert opened(manifest, columns={"transcript": "words"})[0]["transcript"] == "one"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0 46797 She had your suit.\n", "She had your suit."),
        ("10 20 people", "10 20 people"),
        ("0 1200000 sil\n1200000 2400000 a\n", None),
        ("0.0\t1.5\thello\n", None),
        ("1\n00:00:00,000 --> 00:00:01,000\nhello\n", None),
        ("[0.00] hello", None),
        ("u_1 hello", None),
        ("clips/u_1.wav", None),
    ],
)
def test_a_side_file_gives_the_words_or_an_error(tmp_path, text, words):
    write_files(tmp_path, {"u_1.wav": AUDIO["a.wav"], "u_1.lab": text})
    if words:
        assert sf.utterances(tmp_path)[0]["transcript"] == words
    else:
        with pytest.raises(sf.DataError, match=r"u_1\.lab is no plain transcript"):
            sf.utterances(tmp_path)


@pytest.mark.parametrize(
    ("written", "words"),
    [('"""Come in,"" she said."', '"Come in," she said.'), ('"Come in," she said.',) * 2],
)
def test_common_voice_is_unquoted_only_if_a_csv_writer_saved_it(opened, written, words):
    assert (
        opened(f"client_id\tpath\tsentence\nx\ta.wav\t{written}\n", "train.tsv")[0]["transcript"]
        == words
    )


def lhotse_cut(source=None, supervision=None, recording=None, **cut):
    source = {"type": "file", "channels": [0], "source": "a.wav"} | (source or {})
    return {
        **{"id": "c", "start": 0, "duration": 0.5, "channel": 0, "type": "MonoCut"},
        "supervisions": [
            {"id": "s", "start": 0, "duration": 0.5, "text": "one"} | (supervision or {})
        ],
        "recording": {"id": "r", "sources": [source], "duration": 0.5} | (recording or {}),
    } | cut


def cuts(**changes):
    return {"cuts.jsonl": json_lines([lhotse_cut(), lhotse_cut(**changes)])}


def table(row):
    return {"m.csv": f"audio,start,end,channel,text\na.wav,0,0.5,0,one\n{row}\n"}


def kaldi(**more):
    files = {"wav.scp": "a a.wav\n", "text": "a one\n"}
    return {
        "wav.scp": files["wav.scp"] + more.get("wav", ""),
        "text": files["text"] + more.get("text", ""),
    }


def nemo(**row):
    good = {"audio_filepath": "a.wav", "text": "one", "shard_id": 0}
    tar = tar_bytes({"a.wav": AUDIO["a.wav"]})
    return {"m.json": json_lines([good, good | row]), "audio_0.tar": tar, "audio_1.tar": tar[:900]}


UNUSABLE = [
    (table("gone.wav,,,0,two"), "no audio file 'gone.wav'.*root="),
    (table("touch ran |,0,1,0,two"), "line 3: .* is a command"),
    (table("long.wav,2,1,0,two"), "line 3: it does not end after its start"),
    (table("long.wav,,1,0,two"), "line 3: it has an end but no start"),
    (table("long.wav,soon,1,0,two"), "line 3: its start is 'soon'"),
    (table("long.wav,0,1,0,two,3"), "line 3: 6 values"),
    (kaldi(wav="b touch ran |\n", text="b two\n"), "utterance b: .* is a command"),
    (kaldi(wav="b x.ark:12\n", text="b two\n"), r"x\.ark is missing"),
    (table("long.wav,n/a,1,0,two"), "line 3: it has an end but no start"),
    (table("call.wav,0,1,third,two"), "line 3: its channel is 'third'"),
    (nemo(offset="n/a", duration=0.5), "line 2: its offset is 'n/a'"),
    (kaldi(wav="b long.wav\n"), "utterance b: it is not in text"),
    (kaldi(text="b two\n"), "utterance b: it is in text but not in wav.scp"),
    (cuts(source={"type": "command", "source": "touch ran"}), "line 2: .* is a command"),
    (cuts(type="MixedCut"), "line 2: it is a MixedCut"),
    (cuts(recording={"transforms": [{"name": "Speed"}]}), "line 2: .* transform Speed"),
    (cuts(supervision={"start": -1, "duration": 1.5}), "line 2: .* outside its cut"),
    (cuts(duration="long"), "line 2: it is not a Lhotse cut"),
    (nemo(audio_filepath="b.wav"), "audio_0.tar has no member b.wav"),
    (nemo(shard_id=1), "audio_1.tar is cut short"),
    (nemo(shard_id=2, audio_filepath="b.wav"), "audio_2.tar is missing"),
    (nemo(text=None), "line 2: it has no transcript"),
]


@pytest.mark.parametrize(("files", "cause"), UNUSABLE, ids=[cause for _, cause in UNUSABLE])
def test_an_unusable_row_is_named_or_counted(tmp_path, monkeypatch, files, cause):
    monkeypatch.chdir(write_files(tmp_path, AUDIO | files))
    with pytest.raises(sf.DataError, match=f"{cause}.*skip_missing=True"):
        sf.utterances(tmp_path)
    with pytest.warns(UserWarning, match="1 of the 2 utterances.*missing or broken"):
        speech = sf.utterances(tmp_path, skip_missing=True)
    assert speech.skipped == {"missing": 1}
    np.testing.assert_array_equal(*(item["audio"] for item in speech), X)
    assert not (tmp_path / "ran").exists()


def test_files_with_durations_are_not_touched_until_they_are_read(tmp_path, opened):
    rows = [
        {"audio_filepath": f"/old/{n}", "duration": 0.5, "text": "one"} for n in ("a.wav", "b.wav")
    ]
    speech = opened(json_lines(rows), "m.json")
    assert len(speech) == 2
    with pytest.raises(sf.DataError, match=r"no audio file '/old/a.wav'.*root="):
        sf.Loader(speech, 2, shuffle=False).batch(0)
    speech = sf.utterances(tmp_path / "m.json", root=tmp_path)
    with pytest.warns(UserWarning, match="b.wav"):
        batch = sf.Loader(
            speech, 2, shuffle=False, skip_bad=True, fields=("audio", "scored")
        ).batch(0)
    assert batch["scored"].tolist() == [True, False]
    np.testing.assert_array_equal(batch["audio"][0], X)


def test_a_restored_file_is_no_longer_missing(tmp_path, opened):
    with pytest.warns(UserWarning, match="'b', in b.wav"):
        assert len(opened("audio,text\na.wav,one\nb.wav,two\n", skip_missing=True)) == 1
    write_files(tmp_path, {"b.wav": AUDIO["a.wav"]})
    assert len(sf.utterances(tmp_path / "m.csv", skip_missing=True)) == 2


def test_repaired_audio_keeps_its_number_so_that_a_run_goes_on(tmp_path, opened):
    with pytest.warns(UserWarning, match=r"1 audio files .* cannot be decoded.*b\.wav.*skip_bad"):
        broken = opened("audio,text\na.wav,one\nb.wav,two\n", files={"b.wav": "?"})
    loader = sf.Loader(sf.mix({"talk": broken}), 1, shuffle=False)
    batches = iter(loader)
    next(batches)
    with pytest.raises(sf.DataError, match=r"b\.wav.*cannot be decoded"):
        next(batches)
    write_files(tmp_path, {"b.wav": encoded(span(LONG, 0, 1))})
    resumed = sf.Loader(sf.mix({"talk": sf.utterances(tmp_path / "m.csv")}), 1, shuffle=False)
    resumed.load_state_dict(loader.state_dict(), changed=["talk"])
    [batch] = resumed
    np.testing.assert_array_equal(batch["audio"][0], span(LONG, 0, 1))


def test_a_file_that_changes_after_it_was_measured_is_measured_again(tmp_path, opened):
    speech = opened("audio,text\na.wav,one\n")
    write_files(tmp_path, {"a.wav": AUDIO["long.wav"]})
    with pytest.raises(sf.DataError, match=r"changed after .* Open the data again"):
        speech[0]
    assert_gives(sf.utterances(tmp_path / "m.csv"), [("a", "one", LONG)])


def test_a_manifest_that_serves_for_mels_too_opens_as_mels(tmp_path, opened):
    manifest = "segment_id,transcript,audio\nu,one,a.wav\n"
    assert_gives(opened(manifest), [("u", "one", X)])
    (tmp_path / "both").mkdir()
    np.save(tmp_path / "both/u.mel.npy", np.zeros((4, 9), "f2"))
    assert opened(manifest, "both.csv")[0]["mel"].shape == (4, 9)


@pytest.mark.parametrize("late", [{}, {"mood": "glad"}, {"lang": "de"}, {"_skipme": True}])
def test_json_lines_give_what_parquet_does_wherever_a_key_first_appears(
    tmp_path, monkeypatch, late
):
    monkeypatch.setattr("shardfeed.tables.text.BLOCK", 500)
    monkeypatch.setattr("shardfeed._threads._PIECE", 16)
    monkeypatch.setattr("shardfeed.formats.speech.arrays._IN_MEMORY", 16)
    rows = [{"audio": f"{n % 70}.wav", "text": f"w{n % 70}", "duration": 1} for n in range(200)]
    rows[150] |= {"duration": 1.5, **late}
    (tmp_path / "m.jsonl").write_text(json_lines(rows))
    parquet.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "m.parquet")
    one, other = (sf.utterances(tmp_path / name) for name in ("m.jsonl", "m.parquet"))
    assert one._identity() == other._identity()
    assert len(one) == 200 - ("_skipme" in late)
    if "mood" in late:
        assert len(one.where("mood == 'glad'")) == 1
    for part in one.split(a=1, b=1).values():  # a file's rows stay together
        held = {*part._selection.rows.tolist()}
        assert all(n - 70 in held for n in held if n >= 70)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(["a", "b", "a_2", "a_2_2", "é"]), min_size=1), max_size=6))
def test_equal_names_get_unique_ids(batches):
    unique = UniqueIds()
    with (
        mock.patch("shardfeed.formats.speech.arrays._IN_MEMORY", 6),
        mock.patch.multiple("shardfeed.formats.speech.ids", CHUNK=3, _WORTH_THREADS=2),
    ):
        ids = [one for batch in batches for one in unique.claim(pa.array(batch)).to_pylist()]
    names = [name for batch in batches for name in batch]
    assert len(set(ids)) == len(names)
    counts = collections.Counter()
    for name, given_id in zip(names, ids, strict=True):
        counts[name] += 1
        assert given_id.startswith(name)
        if name in "bé":
            assert given_id == (name if counts[name] == 1 else f"{name}_{counts[name]}")
