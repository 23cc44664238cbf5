"""What users store of audio must hold in every release: states, splits and prepared columns.

A failure here is a breaking change. Never write the golden files again to make it pass.
"""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.audio import encoded, write_rows
from support.prepare import audio_bytes, tone, utterances, write_files
from support.speech import byte_tokenizer

GOLDEN = Path(__file__).parents[1] / "golden"
FIELDS = ("sample_ids", "seeds")

# The arguments of sf.utterances and of the loader.
SETTINGS = {
    "waveforms": ({"sample_rate": 22_050}, {"frame_budget": 900}),
    "whisper": ({"features": "whisper"}, {"frame_budget": 900, "rank": 1, "world_size": 2}),
    "kaldi": ({"features": "kaldi"}, {"frame_budget": 900, "shuffle": "local"}),
}
COLUMNS = {
    "speaker": ["007", None],
    "age": [31, -1],
    "score": [0.5, 2.0],
    "checked": [True, False],
    "original_source": ["radio", "tv"],
}


def write_manifest(folder):
    """Segments, files with durations, and one that is measured. No other is opened."""
    (folder / "measured.wav").write_bytes(encoded(np.zeros(12_345), rate=8000))
    rows = [{"audio_filepath": "measured.wav", "text": "measured", "speaker": "s0"}]
    for n in range(600):
        row = {"audio_filepath": f"{n // 2}.flac", "text": f"clip {n}", "speaker": f"s{n % 40}"}
        row["duration"] = (100 + n * n * 31 % 2897) / 1000
        rows.append(row | ({"offset": n / 8, "channel": 1} if n % 2 else {}))
    return write_rows(folder / "manifest.jsonl", rows)


def loader(manifest, name):
    opening, loading = SETTINGS[name]
    speech = sf.utterances(manifest, max_frames=305, **opening).where("duration >= 0.2")
    train = speech.split(by="speaker", train=9, val=1)["train"]
    return sf.Loader(train.augment(speeds=(0.9, 1, 1.1)), fields=FIELDS, **loading)


def taken(loader, steps):
    batches = itertools.islice(loader.stream(), steps)
    return [[batch[field].tolist() for field in FIELDS] for batch in batches]


def checksum(batches):
    return hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16]


def prepare(scratch):
    manifest = (
        "id,audio,start,end,text,speaker,age,score,checked,source\n"
        "first,a.wav,0,0.03,one,007,31,0.5,true,radio\n"
        "second,a.wav,0.03,0.08,two,,,2,false,tv\n"
    )
    files = write_files(scratch / "in", {"m.csv": manifest, "a.wav": audio_bytes(tone(440, 0.1))})
    return sf.prepare.speech(files, features="kaldi", out=scratch / "columns", workers=1).folder


@pytest.mark.parametrize("name", SETTINGS)
def test_the_order_with_speeds_is_pinned_and_a_stored_state_goes_on(tmp_path, name):
    manifest = write_manifest(tmp_path)
    pinned = json.loads((GOLDEN / "audio.json").read_text())[name]
    fresh, resumed = loader(manifest, name), loader(manifest, name)
    assert checksum(taken(fresh, 30)) == pinned["before"]
    resumed.load_state_dict(pinned["state"])
    assert checksum(taken(resumed, 200)) == checksum(taken(fresh, 200)) == pinned["after"]


def test_stored_columns_are_fields_and_filters():
    speech = sf.utterances(GOLDEN / "prepared/columns")
    batch = sf.Loader(speech, 2, shuffle=False, fields=[*COLUMNS]).batch(0)
    assert {name: [*values] for name, values in batch.items()} == COLUMNS
    [kept] = speech.where("age > 30 and speaker == '007' and checked")
    assert (kept["utterance_id"], kept["mel"].shape) == ("first", (80, 1))


def test_columns_are_still_written_alike(tmp_path):
    new, old = utterances(prepare(tmp_path)), utterances(GOLDEN / "prepared/columns")
    for one, other in zip(new, old, strict=True):
        assert one.pop("mel").shape == other.pop("mel").shape
        assert one == other


def recorded(folder):
    """A loader whose state has the facts of the tokenizer, the features and the audio."""
    rows = [{"audio_filepath": f"{n}.wav", "text": f"clip {n}"} for n in range(300)]
    for n in range(300):
        samples = (np.arange(800) * (n + 1) % 2000).astype(np.int16)
        (folder / f"{n}.wav").write_bytes(encoded(samples))
    options = {"features": "kaldi", "normalize": (5, 2), "tokenizer": byte_tokenizer}
    speech = sf.utterances(write_rows(folder / "m.jsonl", rows), **options)
    return sf.Loader(speech, 2, fields=FIELDS)


def test_the_facts_in_a_stored_state_still_match(tmp_path):
    pinned = json.loads((GOLDEN / "audio-facts.json").read_text())
    resumed = recorded(tmp_path)
    resumed.load_state_dict(pinned["state"])
    assert taken(resumed, 2) == pinned["after"]
