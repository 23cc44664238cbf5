"""The configs in golden/configs_v2 hold every key that golden/configs lacks. The same rule applies.

Add to them; never change one, or its digest.
"""

import hashlib
import json
import shutil
import sys
from importlib import import_module
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet
from tokenizers import Tokenizer

import shardfeed as sf
from support.commands import run, write_tokenizer
from support.loader import assert_same_batch

GOLDEN = Path(__file__).parents[1] / "golden"
WHISPER = ["endoftext", "startoftranscript", "en", "de", "transcribe", "notimestamps"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder(data, monkeypatch):
    monkeypatch.chdir(data)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "golden_edits", raising=False)
    Path("golden_edits.py").write_text(
        "def reverse(sample, rng):\n    return {'input_ids': sample['input_ids'][::-1]}\n"
    )
    ids = [[*range(n, n + n * 7 % 45 + 1)] for n in range(60)]
    learnt = [[token % 3 > 0 for token in row] for row in ids]
    table = {"ids": ids, "learnt": learnt, "score": [n % 5 for n in range(60)]}
    parquet.write_table(pa.table(table), "chats.parquet")

    Path("clips").mkdir()
    Path("noise").mkdir()
    soundfile.write("noise/hum.wav", np.sin(np.arange(9000) ** 1.3) / 4, 16_000)
    with open("clips/train.jsonl", "w") as manifest:
        for n in range(24):
            samples = 3200 + n * 1600 % 9600
            if n != 5:
                soundfile.write(f"clips/{n}.wav", np.sin(np.arange(samples) * n / 50) / 2, 16_000)
            row = {
                "audio_filepath": f"{n}.wav",
                "duration": samples / 16_000,
                "text": "a b " * (n % 3 + 1),
            }
            print(json.dumps(row | {"speaker": f"s{n % 8}"}), file=manifest)
    write_tokenizer(Path("whisper.json"), ["?", "a", "b", *(f"<|{name}|>" for name in WHISPER)])
    return data


def recipe():
    def view(corpus):
        return corpus.windows(16).map(import_module("golden_edits").reverse)

    old, new = (view(sf.tokens(f"web/web_train_{n}.bin", eos=99)) for n in (1, 2))
    text = {
        name: view(sf.tokens(f"{name}/text_document").split(train=9, val=1)["train"])
        for name in ("books", "code")
    }
    data = sf.mix(
        {"web": old.extended(new), "text": sf.mix(text, temperature=2, unit="tokens")},
        [2, 3],
        unit="tokens",
        size=1500,
        max_passes={"text/code": 0.5},
        schedule={25: [1, 4]},
    )
    return sf.Loader(data, {0: 2, 7: 4}, fold_to=8, fields=("lm", "source_ids", "seeds"))


def chats():
    corpus = sf.tokens("chats.parquet", column="ids", mask="learnt")
    kept = corpus.where("score >= 2 and length > 3")
    view = kept.pack(32, too_long="truncate", document_multiple=4)
    return sf.Loader(view, 2, fields=("packed", "seq_lengths"))


def audio():
    speech = sf.utterances(
        "clips/train.jsonl",
        features="whisper",
        bands=128,
        language="de",
        skip_missing=True,
        tokenizer=Tokenizer.from_file("whisper.json"),
        prompt="whisper",
        normalize=(-4, 2.5),
    )
    train = speech.where("duration >= 0.3").split(by="speaker", train=3, val=1)["train"]
    noise = {"noise": "noise", "snr": (5, 15), "noise_share": 0.5}
    masks = {"time_masks": 2, "time_mask_share": 0.1, "band_masks": 1, "band_mask_width": 9}
    augmented = train.augment(speeds=(0.9, 1, 1.1), **noise, **masks)
    return sf.Loader(augmented, frame_budget=300, fields=("speech", "utterance_ids"))


DIGESTS = {recipe: "8d27b4e149c78f25", chats: "4a1d239fdb46482a", audio: "b469c414dfca55aa"}


def digest(batches):
    """Without computed mels, whose last bits depend on the CPU, and `scored`, which is newer."""
    listed = [
        sorted(
            (key, np.asarray(value).tolist())
            for key, value in batch.items()
            if key not in ("mel", "scored")
        )
        for batch in batches
    ]
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:16]


@pytest.mark.parametrize("by_hand", DIGESTS, ids=lambda function: function.__name__)
def test_a_stored_config_gives_its_batches(by_hand, folder):
    config = shutil.copy(GOLDEN / "configs_v2" / f"{by_hand.__name__}.yaml", folder)
    with sf.load(config) as loader, by_hand() as expected:
        assert loader.state_dict() == expected.state_dict()
        batches = list(islice(loader.stream(), 12))
        for batch, other in zip(batches, expected.stream(), strict=False):
            assert_same_batch(batch, other)
    assert digest(batches) == DIGESTS[by_hand]


@pytest.mark.parametrize("name", [function.__name__ for function in DIGESTS])
def test_every_command_takes_it(name, folder):
    config = shutil.copy(GOLDEN / "configs_v2" / f"{name}.yaml", folder)
    explain = ["explain", "--steps", "3:6"]
    for command in (["inspect"], ["index"], ["report"], explain, [*explain, "--sort", "rarity"]):
        assert run(*command, config, "--apply-map").out
    assert "batches/s" in run("bench", config, "--seconds", 0.01, "--set", "workers=0").out
    assert run("verify", config, code=int(name == "audio")).out  # which lacks a clip


def test_every_stored_config_has_a_digest():
    names = {path.stem for path in (GOLDEN / "configs_v2").iterdir()}
    assert names == {function.__name__ for function in DIGESTS}
