"""How much of an epoch's batches is padding, and how often an utterance meets its own copy.

python benchmarks/speech_padding.py [LENGTHS.csv]    (a column `length` of samples at 16 kHz)
"""

import csv
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import figure

import shardfeed as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.speech import log_normal_lengths, with_lengths

FIELDS = ("mel_lengths", "source_ids", "sample_ids")


def report(name: str, data, target: float | None = None) -> None:
    used = capacity = repeats = batches = 0
    for batch in sf.Loader(data, frame_budget=120_000, fields=FIELDS):
        lengths = batch["mel_lengths"]
        used, capacity = used + lengths.sum(), capacity + len(lengths) * lengths.max()
        repeats += len(lengths) - len({*zip(batch["source_ids"], batch["sample_ids"], strict=True)})
        batches += 1
    figure(f"{name}: padding", 100 * (1 - used / capacity), "%", at_most=target)
    figure("  budget used", 100 * capacity / (120_000 * batches), "%")
    figure("  rows that repeat another in their batch", 100 * repeats / len(data), "%", at_most=1)


def main(folder: Path, tables: list[str]) -> None:
    os.environ["SHARDFEED_CACHE"] = str(folder / "cache")
    corpora = {"200,000 log-normal": log_normal_lengths(200_000)}
    for path in tables:
        with open(path) as file:
            lengths = [int(row["length"]) // 160 for row in csv.DictReader(file)]
        corpora[Path(path).stem] = np.random.default_rng(0).permutation(lengths)
    for name, lengths in corpora.items():
        speech = sf.utterances(with_lengths(folder / name, lengths, ["en"] * 19 + ["tw"]))
        report(name, speech, target=1.5)
        report(f"{name}, 5% drawn fivefold", sf.mix(speech.by("language"), {"en": 3, "tw": 1}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
