"""Every layout of audio gives the samples that were written, in place and through `prepare`."""

import csv
import io
import json
import pickle
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet

import shardfeed as sf
from support.audio_corpora import assert_gives, audio_table, encoded, json_lines, noise, span
from support.prepare import write_files
from support.speech import tar_bytes
from support.web import Web

X, Y, LONG, STEREO = noise(0.3, 0), noise(0.5, 1), noise(3, 2), noise(2, 3, channels=2)
A, B = encoded(X), encoded(Y, "FLAC")
BOTH = [("a", "one", X), ("b", "two", Y)]
TABLE = audio_table({"a.wav": A, "b.flac": B}, ["one", "two"])


def table_bytes(write, table=TABLE, **options):
    sink = pa.BufferOutputStream()
    if write is parquet.write_table:
        write(table, sink, row_group_size=1, **options)
    else:
        with write(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=1)
    return sink.getvalue().to_pybytes()


def cut(name, text, seconds, source, **changes):
    sources = [{"type": "file" if source else "shar", "channels": [0], "source": source}]
    supervision = {"id": f"{name}-0", "start": 0, "duration": seconds, "channel": 0, "text": text}
    return {
        **{"id": name, "start": 0, "duration": seconds, "channel": 0, "type": "MonoCut"},
        "supervisions": [supervision],
        "recording": {"id": name, "sources": sources, "duration": seconds},
        **changes,
    }


LOOSE = {"a.wav": A, "b.flac": B}
NEMO = [
    {"audio_filepath": "a.wav", "duration": 0.3, "text": "one"},
    {"audio_filepath": "b.flac", "duration": 1.2, "text": "two"},
]
LAYOUTS = {
    "audiofolder": {"metadata.csv": "file_name,text\na.wav,one\nb.flac,two\n", **LOOSE},
    "nemo": {"m.json": json_lines(NEMO), **LOOSE},
    "json array": {"m.json": json.dumps(NEMO, indent=1), **LOOSE},
    "nemo tars": {
        "m.json": json_lines(row | {"shard_id": n} for n, row in enumerate(NEMO)),
        "audio_0.tar": tar_bytes({"a.wav": A}),
        "audio_1.tar": tar_bytes({"b.flac": B}),
    },
    "common voice": {
        "train.tsv": "client_id\tpath\tsentence\nx\ta.wav\tone\ny\tb.flac\ttwo\n",
        "clip_durations.tsv": "clip\tduration[ms]\na.wav\t300\n",
        "clips/a.wav": A,
        "clips/b.flac": B,
    },
    "ljspeech": {"metadata.csv": "a|1|one\nb|two|\n", "wavs/a.wav": A, "wavs/b.flac": B},
    "loose": {"a.wav": A, "a.txt": "one", "x/b.flac": B, "x/b.json": '{"text": "two"}'},
    "loose, in capitals": {"a.WAV": A, "a.TXT": "one", "b.FLAC": B, "b.Lab": "two"},
    "kaldi archive": {
        "wav.scp": f"a wav.ark:2\nb wav.ark:{len(A) + 4}\n",
        "text": "a one\nb two\n",
        "wav.ark": b"a " + A + b"b AUDIO\2" + len(B).to_bytes(2, "little") + B,
    },
    "shar, in one piece": {
        "cuts.jsonl": json_lines([cut("a", "one", 0.3, ""), cut("b", "two", 0.5, "")]),
        "recording.tar": tar_bytes({"a.original": A, "a.json": b"{}", "b.original": B}),
    },
    "webdataset": {
        "0.tar": tar_bytes({"a.txt": b"one", "a.wav": A}),
        "1.tar": tar_bytes({"b.flac": B, "b.json": b'{"text": "two", "duration": 0.5}'}),
    },
    "kaldi": {"wav.scp": "a a.wav\nb\tb.flac\r\n", "text": "b two\na  one\n", **LOOSE},
    "librispeech": {"1/2/1-2.trans.txt": "a one\nb two\n", "1/2/a.wav": A, "1/2/b.flac": B},
    "cuts": {
        "cuts.jsonl": json_lines([cut("a", "one", 0.3, "a.wav"), cut("b", "two", 0.5, "b.flac")]),
        **LOOSE,
    },
    "cuts as an array": {
        "cuts.json": json.dumps([cut("a", "one", 0.3, "a.wav"), cut("b", "two", 0.5, "b.flac")]),
        **LOOSE,
    },
    "shar": {
        "cuts.000000.jsonl": json_lines([cut("a", "one", 0.3, ""), cut("b", "two", 0.5, "")]),
        "recording.000000.tar": tar_bytes({"a.json": b"{}", **LOOSE}),
    },
    "parquet": {"data/x.parquet": table_bytes(parquet.write_table, compression="none")},
    "parquet, zstd": {"data/x.parquet": table_bytes(parquet.write_table, compression="zstd")},
    "parquet of paths": {
        "x.parquet": table_bytes(
            parquet.write_table, audio_table({"a.wav": None, "b.flac": B}, ["one", "two"])
        ),
        "a.wav": A,
    },
    "arrow": {"x.arrow": table_bytes(pa.ipc.new_stream)},
    "feather, zstd": {"x.arrow": table_bytes(pa.ipc.new_file, compression="zstd")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, cache, layout):
    speech = sf.utterances(write_files(tmp_path / "in", LAYOUTS[layout]))
    assert_gives(speech, BOTH)
    moved = sf.utterances(shutil.copytree(tmp_path / "in", tmp_path / "moved"))
    assert moved._identity() == speech._identity()
    saved = pickle.dumps(speech.where("duration > 0"))
    shutil.rmtree(cache)
    assert_gives(pickle.loads(saved), BOTH)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("nemo", "m.json"),
        ("nemo tars", "m.json"),
        ("webdataset", "{0..1}.tar"),
        ("kaldi", "wav.scp"),
        ("shar", "cuts.000000.jsonl"),
        ("parquet", "data/x.parquet"),
        ("parquet, zstd", "data/x.parquet"),
        ("arrow", "x.arrow"),
    ],
)
def test_a_web_server_gives_what_the_disk_does(layout, name):
    with Web() as web:
        files = LAYOUTS[layout].items()
        web.files = {f"/d/{n}": c if isinstance(c, bytes) else c.encode() for n, c in files}
        assert_gives(sf.utterances(f"{web.url}/d/{name}"), BOTH)


def test_a_local_manifest_may_name_urls(tmp_path):
    with Web() as web:
        web.files = {"/a.wav": A, "/b.flac": B}
        rows = [row | {"audio_filepath": f"{web.url}/{row['audio_filepath']}"} for row in NEMO]
        assert_gives(sf.utterances(write_files(tmp_path, {"m.json": json_lines(rows)})), BOTH)


@pytest.mark.parametrize("layout", ["parquet", "arrow"])
def test_uncompressed_tables_are_read_in_place(tmp_path, layout):
    [content] = LAYOUTS[layout].values()
    payload = sf.utterances(write_files(tmp_path, LAYOUTS[layout]))._corpus.payload
    _, offsets, sizes, _ = payload.extents(np.arange(2))
    assert [content[at : at + size] for at, size in zip(offsets, sizes, strict=True)] == [A, B]


def test_a_second_start_imports_no_pyarrow(tmp_path):
    manifest = write_files(tmp_path, LAYOUTS["nemo tars"]) / "m.json"
    sf.utterances(manifest)
    script = "import sys, shardfeed as sf; sf.utterances(sys.argv[1])[0]; print(*sys.modules)"
    assert (
        "pyarrow"
        not in subprocess.check_output([sys.executable, "-c", script, manifest], text=True).split()
    )


def test_kaldi_segments_speakers_and_channels(tmp_path):
    files = {
        "data/wav.scp": f"long {tmp_path}/long.flac\ncall ../call.wav\n",
        "data/segments": "u1 long 0.5 1.25\nu2 long 2 -1\nu3 call 0 1 1\nu4 call 1 2\n",
        "data/text": "u1 one\nu2 two words\nu3 three\nu4 four\n",
        "data/utt2spk": "u1 s1\nu2 s1\nu3 s2\nu4 s2\n",
        "data/spk2gender": "s1 f\ns2 m\n",
        "long.flac": encoded(LONG, "FLAC"),
        "call.wav": encoded(STEREO),
    }
    speech = sf.utterances(write_files(tmp_path, files) / "data")
    expected = [
        ("u1", "one", span(LONG, 0.5, 1.25)),
        ("u2", "two words", span(LONG, 2, 3)),
        ("u3", "three", span(STEREO, 0, 1)[:, 1]),
        ("u4", "four", span(STEREO, 1, 2)[:, 0]),
    ]
    assert_gives(speech, expected)
    assert {key: len(part) for key, part in speech.by("gender").items()} == {"f": 2, "m": 2}


def test_librispeech_has_speakers_and_leaves_other_splits_out(tmp_path):
    files = {"SPEAKERS.TXT": "; notes"}
    for split, speaker in (("train-clean-100", 19), ("train-clean-100", 103), ("dev-clean", 7)):
        files[f"{split}/{speaker}/5/{speaker}-5.trans.txt"] = f"{speaker}-5-0000 THE WORDS\n"
        files[f"{split}/{speaker}/5/{speaker}-5-0000.flac"] = B
    speech = sf.utterances(write_files(tmp_path, files))
    assert_gives(sf.utterances(tmp_path, split="dev"), [("7-5-0000", "THE WORDS", Y)])
    assert_gives(speech, [(f"{speaker}-5-0000", "THE WORDS", Y) for speaker in (19, 103)])
    assert [*speech.by("speaker")] == ["19", "103"]


@pytest.mark.filterwarnings("ignore")
def test_what_lhotse_writes_is_read_as_lhotse_reads_it(tmp_path):
    lhotse = pytest.importorskip("lhotse")
    write_files(tmp_path, {"long.flac": encoded(LONG, "FLAC"), "call.wav": encoded(STEREO)})
    long, call = (lhotse.Recording.from_file(tmp_path / n) for n in ("long.flac", "call.wav"))

    def said(name, recording, start, duration, channel=0):
        return lhotse.SupervisionSegment(
            name, recording.id, start, duration, channel, f"text {name}", "en", name.upper()
        )

    def mono(name, recording, start, duration, channel, *supervisions):
        return lhotse.MonoCut(name, start, duration, channel, [*supervisions], recording=recording)

    several = mono("c", long, 1, 2, 0, said("p", long, 0.25, 0.5), said("q", long, 1, 0.75))
    alone = [
        mono("whole", long, 0, 3, 0, said("r", long, 0.5, 1)),
        mono("right", call, 0.5, 1, 1, said("s", call, 0, 1, channel=1)),
        lhotse.MultiCut("both", 0, 2, [0, 1], [said("t", call, 0, 2, [0, 1])], recording=call),
    ]
    alone[0].snr = 12.5
    cuts = lhotse.CutSet.from_cuts([several, *alone])
    expected = [
        (one.id, one.supervisions[0].text, one.load_audio().mean(0))
        for one in [*several.trim_to_supervisions(), *alone]
    ]
    cuts.to_file(tmp_path / "cuts.jsonl.gz")
    (tmp_path / "shar").mkdir()
    cuts.to_shar(tmp_path / "shar", fields={"recording": "flac"}, shard_size=3)
    for path in ("cuts.jsonl.gz", "shar"):
        speech = sf.utterances(tmp_path / path)
        assert_gives(speech, expected)
        assert [*speech.by("speaker"), *speech.by("language")] == [*"PQRST", "en"]
        assert [item["utterance_id"] for item in speech.where("snr > 10")] == ["whole"]


def test_a_supervision_gives_its_own_channel(tmp_path):
    both = cut("c", "one", 2, "call.wav", channel=[0, 1], type="MultiCut")
    both["recording"]["sources"][0]["channels"] = [0, 1]
    both["supervisions"][0]["channel"] = 1
    files = {"cuts.jsonl": json_lines([both]), "call.wav": encoded(STEREO)}
    assert_gives(sf.utterances(write_files(tmp_path, files)), [("c", "one", STEREO[:, 1])])


def test_supervisions_that_overlap_are_each_one_utterance(tmp_path):
    """As `trim_to_supervisions` leaves them: each cut lists all that overlap it."""
    times = {"late": (1.5, 1.5), "outer": (0, 2), "inner": (0.5, 0.5)}
    cuts = [
        cut(name, "", 3, "long.wav", start=start, duration=length)
        | {
            "supervisions": [
                {"id": other, "text": other, "start": begin - start, "duration": seconds}
                for other, (begin, seconds) in times.items()
                if begin < start + length and start < begin + seconds
            ]
        }
        for name, (start, length) in times.items()
    ]
    files = {"cuts.jsonl": json_lines(cuts), "long.wav": encoded(LONG)}
    expected = [(name, name, span(LONG, at, at + length)) for name, (at, length) in times.items()]
    assert_gives(sf.utterances(write_files(tmp_path, files)), expected)


def test_embedded_clips_with_the_times_that_they_were_cut_from_are_whole(tmp_path):
    clips = [
        audio_table({"0.wav": A}, [text], start=[at], end=[at + 0.3])
        for text, at in (("x", 0.25), ("y", 7.0))
    ]
    parquet.write_table(pa.concat_tables(clips), tmp_path / "x.parquet")
    assert_gives(sf.utterances(tmp_path), [("0", "x", X), ("0_2", "y", X)])


@pytest.mark.filterwarnings("ignore")
def test_what_datasets_writes_is_read(tmp_path):
    datasets = pytest.importorskip("datasets", "4")
    table = TABLE.append_column("speaker_id", pa.array([7, 8]))
    features = datasets.Features.from_arrow_schema(table.schema) | {
        "audio": datasets.Audio(decode=False)
    }
    data = datasets.Dataset(table, datasets.DatasetInfo(features=datasets.Features(features)))
    datasets.DatasetDict(train=data, test=data.select([1])).save_to_disk(
        tmp_path / "saved", num_shards={"train": 2, "test": 1}
    )
    data.to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    for path in ("saved", "saved/train", "hub"):
        speech = sf.utterances(tmp_path / path)
        assert_gives(speech, BOTH)
        assert len(speech.where("speaker_id == 8")) == 1


def real_files(folder, name):
    """Each row's audio file and transcript, by the standard library alone."""
    path = folder / name
    if name == "fleurs":
        files = sorted(path.glob("*.ogg"))
        return [(file, file.with_suffix(".txt").read_text().strip()) for file in files]
    lines = path.read_text().splitlines()
    if path.suffix == ".tsv":
        rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [(path.parent / "clips" / row["path"], row["sentence"]) for row in rows]
    if path.suffix == ".csv":
        rows = [line.split("|") for line in lines]
        return [(path.parent / f"wavs/{row[0]}.wav", row[2]) for row in rows]
    rows = [*map(json.loads, lines)]
    if "shard_id" not in rows[0]:
        return [(folder / "nemo_an4" / row["audio_filepath"], row["text"]) for row in rows]

    found = []
    for row in rows:
        with tarfile.open(path.parent / f"audio_{row['shard_id']}.tar") as tar:
            found.append((io.BytesIO(tar.extractfile(row["audio_filepath"]).read()), row["text"]))
    return found


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("fleurs", 16_000),
        ("commonvoice_tw/train.tsv", 32_000),
        ("commonvoice_tw/test.tsv", 32_000),
        ("ljspeech/metadata.csv", 22_050),
        ("nemo_an4/tests/data/asr/an4_train.json", 16_000),
        ("nemo_an4/tests/data/asr/an4_val.json", 16_000),
        ("nemo_an4_tarred/tarred_audio_manifest.json", 16_000),
    ],
)
def test_real_corpora_give_what_soundfile_gives(real_data, name, rate):
    speech = sf.utterances(real_data / "speech" / name, sample_rate=rate, max_frames=5000)
    for item, (file, text) in zip(speech, real_files(real_data / "speech", name), strict=True):
        samples, own_rate = soundfile.read(file, dtype="float32")
        assert (item["transcript"], own_rate) == (text, rate)
        np.testing.assert_allclose(item["audio"], samples, atol=1e-6)
