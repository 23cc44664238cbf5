"""Other people's corpora, through `prepare` and the loader, against other people's readers."""

import gzip
import json
import re
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
from pyarrow import parquet
from tokenizers import Tokenizer

import shardfeed as sf
from support.prepare import from_hub, ids_of, word_tokenizer

C4 = "c4-sample.00000-of-00001.json.gz"
WHISPER = "openai/whisper-tiny"


def texts_of(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path)["contents"].to_pylist()
    if path.suffix == ".txt":
        return [path.read_text()]
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        return [json.loads(line)["text"] for line in lines]


def as_megatron_reads(folder):
    reader = pytest.importorskip("megatron.core.datasets.indexed_dataset").IndexedDataset
    found = []
    for index in sorted(folder.glob("*.idx")):
        shard = reader(str(index.with_suffix("")))
        assert shard.document_indices.tolist() == list(range(len(shard) + 1))
        found += [shard[n].tolist() for n in range(len(shard))]
    return found


@pytest.fixture(scope="module")
def gpt2():
    folder = from_hub("openai-community/gpt2", "tokenizer_config.json", "tokenizer.json")
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.filterwarnings("ignore")  # megatron-core's, about GPUs
@pytest.mark.parametrize(
    ("name", "count"),
    [(C4, 1000), ("xquad_11lang.jsonl", 528), ("code_a.parquet", 11), ("tinyshakespeare.txt", 1)],
)
def test_megatron_reads_the_tokenizer_s_ids(real_data, gpt2, tmp_path, name, count):
    path = real_data / "text" / name
    sf.prepare.text(path, tokenizer="openai-community/gpt2", out=tmp_path, shard_tokens=400_000)
    expected = ids_of(gpt2, texts_of(path), 50256)
    corpus = sf.tokens(tmp_path)
    assert (corpus.num_documents, corpus.num_tokens) == (count, sum(map(len, expected)))
    with sf.Loader(corpus.windows(64), 2, shuffle=False) as loader:
        assert loader.batch(0)["input_ids"][0, :20].tolist() == expected[0][:20]
    assert as_megatron_reads(tmp_path) == expected


@pytest.mark.filterwarnings("ignore")
def test_megatron_reads_wide_ids(tmp_path, in_process):
    (tmp_path / "a.txt").write_text("big\nbig big")
    words = word_tokenizer({"</s>": 1, "big": 70_000})
    sf.prepare.text(tmp_path / "a.txt", tokenizer=words, out=tmp_path / "out", lines=True)
    assert as_megatron_reads(tmp_path / "out") == [[70_000, 1], [70_000, 70_000, 1]]


AN4 = "nemo_an4/tests/data/asr/an4_"


@pytest.mark.parametrize(
    ("inputs", "count", "seconds"),
    [
        (["fleurs"], 50, 607.8),
        (["commonvoice_tw"], 60, None),
        (["commonvoice_tw/test.tsv", "commonvoice_tw/dev.tsv"], 20, None),
        (["ljspeech"], 8, None),
        (["ljspeech/metadata_mp3.csv"], 8, None),
        (["nemo_an4"], 30, None),
        ([AN4 + "train.json", AN4 + "val.json"], 40, 39.1),
        (["nemo_an4_tarred"], 32, 93.6),
    ],
)
def test_speech_corpora_prepare_and_load(real_data, tmp_path, in_process, inputs, count, seconds):
    paths = [real_data / "speech" / name for name in inputs]
    options = {"shard_utterances": 25, "split": "all" if len(paths) > 1 else None}
    counts = sf.prepare.speech(paths, features="cohere", out=tmp_path, **options).counts
    data = sf.utterances(tmp_path / "manifest.parquet", max_frames=4400)
    with sf.Loader(data, frame_budget=20_000, shuffle=False) as loader:
        lengths = [n for batch in loader for n in batch["mel_lengths"]]
    assert (len(lengths), sum(lengths)) == (count, counts["frames"])
    assert seconds in (None, round(counts["samples"] / 16_000, 1))


def test_a_split_that_is_a_header_alone_is_refused(real_data, tmp_path):
    with pytest.raises(sf.DataError, match="no utterances"):
        sf.prepare.speech(
            real_data / "speech/commonvoice_tw/dev.tsv", features="nemo", out=tmp_path
        )


@pytest.fixture(scope="module")
def whisper():
    pytest.importorskip("transformers")
    from_hub(WHISPER, "config.json", "model.safetensors")


def words(text):
    return re.findall("[a-z]+", text.lower())


def test_whisper_transcribes_ljspeech_from_batches(real_data, whisper, tmp_path, in_process):
    from transformers import WhisperForConditionalGeneration, WhisperTokenizer

    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    tokenizer = WhisperTokenizer.from_pretrained(WHISPER)
    sf.prepare.speech(real_data / "speech/ljspeech", features="whisper", out=tmp_path)
    data = sf.utterances(tmp_path / "manifest.parquet", mel_dtype="float32")
    with sf.Loader(data, 8, pad_to=3000, shuffle=False, device="cpu") as loader:
        [batch] = loader
    heard = model.generate(batch["mel"], language="en", task="transcribe")
    heard = tokenizer.batch_decode(heard, skip_special_tokens=True)
    assert words(heard[1]) == ["in", "being", "comparatively", "modern"]
    for one, transcript in zip(heard, batch["transcripts"], strict=True):
        said = Counter(words(transcript))
        assert (said & Counter(words(one))).total() >= 0.7 * said.total(), one


def test_fine_tuning_lowers_the_loss(real_data, whisper, tmp_path, in_process, monkeypatch, capsys):
    """AN4 has a way of writing that three steps can teach, which read prose does not."""
    manifest = real_data / f"speech/{AN4}train.json"
    sf.prepare.speech(manifest, features="whisper", language="en", out=tmp_path)
    example = str(Path(__file__).parents[2] / "examples/finetune_whisper.py")
    options = "--steps 3 --batch-size 1 --freeze-encoder"
    monkeypatch.setattr(sys, "argv", [example, str(tmp_path), *options.split()])
    runpy.run_path(example, run_name="__main__")
    before, after = map(float, re.findall(r"validation loss (\S+)", capsys.readouterr().out))
    assert before < 1  # the model knows these labels for these mels
    assert after < 0.9 * before
