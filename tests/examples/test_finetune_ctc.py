"""The CTC example, on a tiny wav2vec 2.0 with random weights."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from support.audio import write_audio_corpus

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_ctc.py"


def save_tiny_model(folder):
    folder.mkdir()
    vocabulary = {token: n for n, token in enumerate(["<pad>", "<unk>", *"|CLIP0123456789"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "conv_dim": [8] * 7}
    config = transformers.Wav2Vec2Config(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    return folder


def test_the_loss_falls(tmp_path, monkeypatch, capsys):
    transformers.set_seed(0)
    manifest = write_audio_corpus(tmp_path / "audio", [0.5 + n / 40 for n in range(20)]).manifest
    arguments = [manifest, "--model", save_tiny_model(tmp_path / "model"), "--noise", manifest]
    options = "--steps 6 --seconds 3 --learning-rate 0.01 --validation 30".split()  # noqa: SIM905
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments), *options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    before, after = map(float, re.findall(r"validation loss (\S+)", capsys.readouterr().out))
    assert after < 0.8 * before
