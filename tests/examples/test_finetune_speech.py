"""The examples for Cohere Transcribe and for Whisper, on small models with random weights."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import shardfeed as sf
from support.audio import write_audio_corpus
from support.speech import clips, write_corpus

transformers = pytest.importorskip("transformers")


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example, checks that its validation loss falls, and returns its output."""

    def run(name, *arguments, options, to=0.9):
        example = str(Path(__file__).parents[2] / "examples" / name)
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments), *options.split()])
        runpy.run_path(example, run_name="__main__")
        output = capsys.readouterr().out
        before, after = map(float, re.findall(r"validation loss (\S+)", output))
        assert after < to * before
        return output

    return run


def test_cohere_transcribe_learns_from_tars_of_mels(tmp_path, run):
    manifest = write_corpus(tmp_path, clips(range(40, 80), 128, ["en", "en", "en", "de"]), 15)
    options = "--steps 8 --seconds 3 --learning-rate 0.01 --validation 25"
    run("finetune_cohere.py", manifest, "--out", tmp_path / "out", options=options)
    assert (tmp_path / "out/checkpoint-8").is_dir()


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    try:
        processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    except OSError:
        pytest.skip("whisper-tiny cannot be downloaded")
    layers = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 16}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = transformers.WhisperConfig(encoder_ffn_dim=16, decoder_ffn_dim=16, **layers, **heads)
    transformers.set_seed(0)
    for part in processor, transformers.WhisperForConditionalGeneration(config):
        part.save_pretrained(folder)
    return folder


def test_whisper_learns_from_packed_clips(tmp_path, run, whisper):
    manifest = write_audio_corpus(tmp_path / "audio", [0.5] * 16).manifest
    options = "--language en --steps 6 --batch-size 1 --learning-rate 0.05 --validation 30"
    output = run("finetune_whisper.py", manifest, "--model", whisper, options=options)
    assert min(map(int, re.findall(r"(\d+) clips", output))) > 5


@pytest.mark.filterwarnings("ignore:1 of the 50 utterances")
def test_whisper_hears_each_language_of_prepared_mels(real_data, tmp_path, run, whisper):
    fleurs = real_data / "speech/fleurs"
    sf.prepare.speech(fleurs, features="whisper", language_pattern="fleurs-(..)-", out=tmp_path)
    options = "--steps 5 --batch-size 1 --learning-rate 0.2"
    output = run("finetune_whisper.py", tmp_path, "--model", whisper, options=options, to=1)
    assert set(re.findall(r"step .* (\w\w)\n", output)) == {"de", "en", "es", "fr", "pt"}
