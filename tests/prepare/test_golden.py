"""Folders that release 0.1 prepared. Every later release opens them: never write them again."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.formats.metadata import folder_metadata
from shardfeed.storage.local import LOCAL
from support.prepare import (
    audio_bytes,
    contents,
    documents,
    tone,
    utterances,
    word_tokenizer,
    write_files,
)

GOLDEN = Path(__file__).parents[1] / "golden/prepared"
FORMATS = ["megatron", "llmc", "npy"]


def prepare_text(scratch, format):
    words = word_tokenizer({"?": 0, "</s>": 1, "a": 2, "b": 3, "c": 300})
    inputs = write_files(scratch / "in", {"a.txt": "a b c\nc\nb a"})
    options = {"format": format, "lines": True, "shard_tokens": 5}
    return sf.prepare.text(inputs, tokenizer=words, out=scratch / format, **options).folder


def prepare_speech(scratch):
    sounds = {"de-1.wav": tone(440, 0.05), "en-1.wav": tone(3000, 0.03)}
    files = {name: audio_bytes(samples) for name, samples in sounds.items()}
    inputs = write_files(scratch / "clips", files | {"de-1.txt": "grüß", "en-1.txt": "hello"})
    options = {"features": "whisper", "language_pattern": "(..)-1"}
    return sf.prepare.speech(inputs, out=scratch / "whisper", **options).folder


@pytest.mark.parametrize("format", FORMATS)
def test_stored_token_shards_open_with_no_arguments(format):
    assert documents(sf.tokens(GOLDEN / format)) == [[2, 3, 300, 1], [300, 1], [3, 2, 1]]
    metadata = folder_metadata(LOCAL, str(GOLDEN / format))
    assert (metadata.eos, metadata.vocab_size, metadata.counts["tokens"]) == (1, 301, 9)


def test_stored_mel_shards_open_with_the_recipe_s_normalisation():
    data = sf.utterances(GOLDEN / "whisper/manifest.parquet", mel_dtype="float32")
    assert [*data.by("language")] == ["de", "en"]
    for n, row in enumerate(utterances(GOLDEN / "whisper")):
        mel = row["mel"].astype(np.float32)
        np.testing.assert_allclose(data[n]["mel"], (np.maximum(mel, mel.max() - 8) + 4) / 4)


@pytest.mark.parametrize("name", [*FORMATS, "whisper"])
def test_stored_checksums_hold(name):
    stored = contents(GOLDEN / name)
    del stored["shardfeed.json"]
    expected = {n: (len(data), hashlib.sha256(data).hexdigest()) for n, data in stored.items()}
    assert folder_metadata(LOCAL, str(GOLDEN / name)).files == expected


@pytest.mark.parametrize("format", FORMATS)
def test_token_shards_are_still_written_alike(tmp_path, in_process, format):
    new, old = contents(prepare_text(tmp_path, format)), contents(GOLDEN / format)
    del new["shardfeed.json"], old["shardfeed.json"]
    assert new == old


def test_mel_shards_are_still_written_alike(tmp_path, in_process):
    new, old = utterances(prepare_speech(tmp_path)), utterances(GOLDEN / "whisper")
    for one, other in zip(new, old, strict=True):
        # Processors round differently, which shows in the bands that hold next to nothing.
        floored = [np.maximum(row.pop("mel"), -6) for row in (one, other)]
        np.testing.assert_allclose(*floored, atol=0.01)
        assert one == other
