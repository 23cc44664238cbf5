"""Small corpora and tokenizers for `prepare`, and plain readers of what it writes."""

import io
import json
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

END = "<|endoftext|>"
_TEXT = "the of river 2048 naïve Ωμέγα 数据 don't stone, light. (wind) 🙂 \n \n\n"
_WORDS = _TEXT.split(" ")


def sentences(count, words=30, seed=0):
    draw = random.Random(seed)
    return [
        f"{n} " + " ".join(draw.choices(_WORDS, k=draw.randint(1, words))) for n in range(count)
    ]


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(200), trainer)
    return tokenizer


def word_tokenizer(vocabulary):
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=next(iter(vocabulary))))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def ids_of(tokenizer, texts, end=0):
    return [[*tokenizer.encode(text, add_special_tokens=False).ids, end] for text in texts]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def parquet_bytes(**columns):
    stream = io.BytesIO()
    parquet.write_table(pa.table(columns), stream, row_group_size=7)
    return stream.getvalue()


def write_texts(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json_lines({"text": text} for text in texts))
    return path


def documents(corpus):
    return [corpus.document(n).tolist() for n in range(corpus.num_documents)]


def contents(folder):
    """Everything in a folder, hidden or not."""
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def tone(hertz=440, seconds=0.3, rate=16_000):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def audio_bytes(samples, rate=16_000, format="WAV", **options):
    stream = io.BytesIO()
    soundfile.write(stream, samples, rate, format=format, **options)
    return stream.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def loose_corpus(folder, count, seconds=0.3):
    for n in range(count):
        sound = audio_bytes(tone(200 + 7 * n, seconds))
        write_files(folder, {f"clip{n}.wav": sound, f"clip{n}.txt": f"number {n}"})
    return folder


def utterances(folder):
    """The manifest's rows, each with its "mel", as tarfile and NumPy read them."""
    rows = parquet.read_table(folder / "manifest.parquet").to_pylist()
    for row in rows:
        with tarfile.open(folder / row["shard_path"]) as tar:
            stored = tar.extractfile(row["segment_id"] + ".mel.npy").read()
        row["mel"] = np.load(io.BytesIO(stored))
    return rows


def command(*arguments):
    return [sys.executable, "-m", "shardfeed", "prepare", *map(str, arguments)]


def run(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def from_hub(name, *files):
    """The folder of a model's files, or a skipped test."""
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(name, file)).parent for file in files][-1]
    except Exception as error:
        pytest.skip(f"cannot fetch {name} from the Hugging Face Hub: {error}")
