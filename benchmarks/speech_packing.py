"""What `pack` saves Whisper: padding, the time for an epoch, and what it costs the loader.

python benchmarks/speech_packing.py COMMON_VOICE_FOLDER [--quick]    (downloads whisper-tiny)
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from harness import figure, rates
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import shardfeed as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.audio import write_rows

MODEL = "openai/whisper-tiny"


def padding(speech) -> float:
    loader = sf.Loader(speech, 1, fields="mel_lengths")
    return 100 * (1 - np.mean([batch["mel_lengths"][0] for batch in loader]) / 3000)


def as_flac(folder: Path, speech, count: int) -> Path:
    """The manifest of `count` files, which repeat the clips of `speech`."""
    folder.mkdir()
    items, rows = [speech[n] for n in range(min(count, len(speech)))], []
    for n in range(count):
        item, name = items[n % len(items)], f"{n}.flac"
        if n < len(items):
            soundfile.write(folder / name, item["audio"], 16_000)
        else:
            (folder / name).write_bytes((folder / f"{n % len(items)}.flac").read_bytes())
        rows.append({"audio_filepath": name, "text": item["transcript"]})
    return write_rows(folder / "manifest.jsonl", rows)


def loader_rates(name: str, speech, quick: bool) -> None:
    def frames(data):
        stream = sf.Loader(data, frame_budget=48_000).stream()
        return lambda: int(next(stream)["mel_lengths"].sum())

    forms = {"single": speech, "packed": speech.pack(30), "timed": speech.pack(30, timestamps=1)}
    measured = rates({key: frames(data) for key, data in forms.items()}, 0.3 if quick else 1, 3)
    figure(f"{name}: single clips", measured["single"] / 1e6, "M frames/s")
    figure("  packed, beside that", measured["packed"] / measured["single"], at_least=0.9)
    figure("  packed with timestamps", measured["timed"] / measured["single"])


def usual_batches(processor, clips: list[tuple[str, str]], size: int) -> Iterator[dict]:
    """As transformers' example for speech recognition makes them: each clip padded to 30 s."""
    for first in range(0, len(clips), size):
        paths, texts = zip(*clips[first : first + size], strict=True)
        audio = [soxr.resample(*soundfile.read(path, dtype="float32"), 16_000) for path in paths]
        ids = processor.tokenizer([*texts], padding=True, return_tensors="pt")
        labels = ids.input_ids.masked_fill(ids.attention_mask == 0, -100)[:, 1:]
        yield {**processor(audio, sampling_rate=16_000, return_tensors="pt"), "labels": labels}


def epoch_seconds(batches: Iterable[dict]) -> float:
    # On one thread, CPU time is the same and does not depend on the machine's load.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    model = WhisperForConditionalGeneration.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    model(torch.zeros(2, 80, 3000), labels=torch.ones(2, 8, dtype=torch.long)).loss.backward()
    optimizer.step()  # to warm up
    optimizer.zero_grad()
    start = clock()
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return clock() - start


def main(folder: Path, corpus: str, quick: bool) -> None:
    os.environ["SHARDFEED_CACHE"] = str(folder / "cache")
    processor = WhisperProcessor.from_pretrained(MODEL)
    speech = sf.utterances(corpus, processor=processor)
    some = speech.where(f"utterance_id in {[speech[n]['utterance_id'] for n in range(60)]}")
    figure("padding in 30 s: single clips", padding(some), "%")
    figure("  packed", padding(some.pack(30)), "%", at_most=10)

    manifest = as_flac(folder / "flac", sf.utterances(corpus), 300 if quick else 1500)
    many = sf.utterances(manifest, processor=processor)
    figure(f"  packed, as {len(many):,} clips", padding(many.pack(30)), "%", at_most=10)
    options = {"features": "whisper", "tokenizer": processor.tokenizer}
    loader_rates("FLAC to mels", sf.utterances(manifest, **options), quick)
    sf.prepare.speech(manifest, features="whisper", out=folder / "mels")
    loader_rates("stored mels", sf.utterances(folder / "mels", **options), quick)

    # The clips of whole samples: in so small an epoch, a last one that is half empty would weigh.
    samples = [some.pack(30)[n]["utterance_id"] for n in range(2 if quick else 4)]
    chosen = some.where(f"utterance_id in {[name for names in samples for name in names]}")
    count, packed = len(chosen), chosen.pack(30)
    paths = [piece.path for piece in sf.Loader(chosen, count, shuffle=False).explain(0)]
    clips = [(path, item["transcript"]) for path, item in zip(paths, chosen, strict=True)]
    ours = epoch_seconds(sf.Loader(packed, 2, fields="hf", device="cpu"))
    usual = epoch_seconds(usual_batches(processor, clips, 2))
    figure(f"an epoch of {count} clips: the usual recipe", usual, "s")
    figure(f"  packed into {len(packed)} samples", ours, "s")
    figure("  times faster", usual / ours, at_least=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", help="one language of Common Voice, with 60 clips or more")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.corpus, arguments.quick)
