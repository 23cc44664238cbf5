"""The commands on audio, and their audit of labels."""

import json
import re

import numpy as np
import pytest
import soundfile

import shardfeed as sf
from support.commands import run, run_json, write_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_clips(folder, name, rows):
    """Each row gets a tone of its `duration`, by default a second, and by default ten letters."""
    folder.mkdir(exist_ok=True)
    rows = [
        {"audio_filepath": f"{name}{n}.flac", "duration": 1.0, "text": "a b a b ab"} | row
        for n, row in enumerate(rows)
    ]
    for row in rows:
        tone = np.sin(np.arange(int(row["duration"] * 16_000)) / 9) / 2
        soundfile.write(folder / row["audio_filepath"], tone, 16_000)
    (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / f"{name}.jsonl"


def findings(result):
    return {one["kind"]: one["examples"] for one in result["labels"]}


@pytest.mark.parametrize(
    ("path", "utterances", "seconds"),
    [("fleurs", 50, 607.8), ("ljspeech", 8, 50.3), ("nemo_an4_tarred", 32, 93.6)],
)
def test_real_corpora_decode_and_their_hours_are_counted(real_data, path, utterances, seconds):
    path = real_data / "speech" / path
    facts = run_json("inspect", path, "--set", "max_frames=5000")
    assert (facts["utterances"], facts["hours"] * 3600) == pytest.approx(
        (utterances, seconds), 0.01
    )
    assert run_json("verify", path)["utterances"] == utterances


def test_a_folder_is_verified_in_all_its_splits(real_data):
    assert run_json("verify", real_data / "speech/commonvoice_tw")["utterances"] == 80


def test_each_split_of_a_folder_is_shown_and_an_empty_one_named(tmp_path):
    for split, count in {"train": 3, "test": 2}.items():
        write_clips(tmp_path, split, [{}] * count)
    (tmp_path / "dev.csv").write_text("audio_filepath,text\n")
    ran = run("inspect", tmp_path, "--json")
    sources = json.loads(ran.out)["sources"]
    assert {one["name"]: one["utterances"] for one in sources} == {"train": 3, "test": 2}
    assert "dev.csv" in ran.err


def test_each_clip_that_training_would_stop_at_is_reported(tmp_path):
    manifest = write_clips(tmp_path, "a", [{}] * 6)
    (tmp_path / "a1.flac").unlink()
    (tmp_path / "a2.flac").write_bytes(b"<html>Not found</html>")
    (tmp_path / "a3.flac").write_bytes((tmp_path / "a3.flac").read_bytes()[:-900])
    soundfile.write(tmp_path / "a4.flac", np.zeros(48_000), 16_000)
    problems = run_json("verify", manifest, code=1)["problems"]
    assert [(one["kind"], one["path"][-7:]) for one in problems] == [
        *(("bad audio", f"a{n}.flac") for n in (2, 3, 4)),
        ("missing member", "a1.flac"),
    ]


def test_doubtful_labels_are_named_and_the_advice_removes_them(tmp_path):
    rows = [{"id": f"t{n}", "speaker": f"s{n % 8}"} for n in range(16)]
    rows[1]["text"], rows[2]["text"], rows[3]["text"] = "ab" * 20, "a b " * 5, "a"
    rows[3]["duration"] = 2.0
    write_clips(tmp_path, "train", rows)
    write_clips(tmp_path, "test", [{"id": "t0", "speaker": "s7"}, {"id": "x", "speaker": "new"}])
    write_tokenizer(tmp_path / "words.json", ["?", "a", "b"])
    config, common = tmp_path / "a.yaml", "tokenizer: words.json\nmax_tokens: 6\nbatch_size: 2\n"
    config.write_text(common + "utterances: {train: train.jsonl, test: test.jsonl}")
    expected = {
        "speaking rate": ["t1", "t3"],
        "over max_tokens": ["t2"],
        "duplicate id": ["t0"],
        "speaker in two splits": ["s7"],
    }
    assert findings(run_json("verify", config)) == expected
    assert findings(run_json("report", config, "-o", tmp_path / "a.html")) == expected
    assert "share speakers" in (tmp_path / "a.html").read_text()
    del expected["over max_tokens"]
    assert (
        findings(run_json("verify", tmp_path / "train.jsonl", tmp_path / "test.jsonl")) == expected
    )

    advice = re.findall("`(.*?)`", run("verify", config, "--strict", code=1).out)
    conditions = " and ".join(line[7:] for line in advice if line.startswith("where: "))
    rest = "\n".join(line for line in advice if not line.startswith("where: "))
    config.write_text(
        f"{common}utterances: train.jsonl\nwhere: {conditions}\n{rest}".replace("98,2", "1,1")
    )
    assert run_json("verify", config, "--strict")["labels"] == []
    assert len(sf.load(config, splits=None, split_by=None, batch_size=1)) == 13


@pytest.mark.parametrize("features", [[], ["--features", "kaldi"]])
def test_a_report_of_audio_shows_spectrograms_and_a_bad_clip(tmp_path, features):
    manifest = write_clips(tmp_path, "a", [{}] * 3)
    (tmp_path / "a1.flac").write_bytes(b"")
    run("report", manifest, *features, "--batch-size", 3, "-o", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert page.count("image/png") == 6
    assert "a1.flac" in page


@pytest.mark.parametrize("has_manifest", [True, False])
def test_indexes_of_audio_are_published_listed_and_removed(tmp_path, has_manifest):
    manifest = write_clips(tmp_path / "clips", "a", [{}] * 2)
    for n in () if has_manifest else range(2):
        manifest.unlink(missing_ok=True)
        (tmp_path / f"clips/a{n}.txt").write_text("some words")
    published = {one["path"] for one in run_json("index", tmp_path, "--publish")["published"]}
    removed = run_json("index", tmp_path, "--unpublish")["published"]
    assert {one["path"] for one in removed} == published != set()
    assert run_json("index", tmp_path, "--clear")["cached"]
    assert run_json("index", "--list")["cached"] == []


def test_a_record_that_cannot_be_read_is_a_problem(tmp_path):
    manifest = write_clips(tmp_path, "a", [{}] * 3)
    manifest.write_text(manifest.read_text() + '\n{"audio_filepath": "a0.fl')
    [problem] = run_json("verify", manifest, code=1)["problems"]
    assert (problem["kind"], problem["path"]) == ("corrupt", str(manifest))
    assert "line 4" in run("inspect", manifest, code=1).err


def test_a_report_measures_padding_without_decoding(tmp_path):
    """A clip that is decoded and found broken would count as padding."""
    manifest = write_clips(tmp_path, "all", [{"duration": 0.5}] * 12)
    options = manifest, "--pack", 2, "--batch-size", 3, "--pad-to", 250, "--max-frames", 250
    with sf.Loader(sf.utterances(manifest, max_frames=250).pack(2), 3, pad_to=250) as loader:
        next(iter(loader))
        padding = loader.stats()["padding"]
    for clip in tmp_path.glob("*.flac"):
        clip.write_bytes(b"broken")
    facts = run_json("report", *options, "--out", tmp_path / "report.html")
    assert facts["measured"]["padding"] == pytest.approx(padding) == 0.2
