"""How many shapes of batch a compiler sees in an epoch, and the padding that rounding costs.

python benchmarks/speech_shapes.py LENGTHS.csv [--quick]    (a column `length` of samples at 16 kHz)
"""

import argparse
import csv
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import figure

import shardfeed as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.speech import with_lengths

BUDGETS = {"frame_budget": 120_000, "token_budget": 8192}
MULTIPLES = [(1, 1), (128, 16), (128, 32), (256, 32)]


def corpus(folder: Path, frames: np.ndarray):
    """The lengths come without text, so a clip gets 3.3 labels a second, give or take 15%."""
    manifest = with_lengths(folder, frames)
    counts = 2 + frames * 0.033 * np.random.default_rng(0).lognormal(0, 0.15, len(frames))
    table = pq.read_table(manifest).drop_columns("transcript")
    texts = pa.array(["x" * int(count) for count in counts])
    pq.write_table(table.append_column("transcript", texts), manifest)
    return sf.utterances(manifest, tokenizer=lambda text, language: [*range(len(text))])


def report(speech, multiple: tuple[int, int]) -> None:
    shapes, used, capacity = set(), np.zeros(2), np.zeros(2)
    for batch in sf.Loader(speech, pad_multiple=multiple, **BUDGETS):
        rows, _, frames = batch["mel"].shape
        shapes.add((rows, frames, batch["labels"].shape[1]))
        used += batch["mel_lengths"].sum(), batch["token_lengths"].sum()
        capacity += rows * frames, batch["labels"].size
    is_advised = multiple == MULTIPLES[-1]
    padding = 100 * (1 - used / capacity)
    figure(f"pad_multiple={multiple}: shapes", len(shapes), at_most=20 if is_advised else None)
    figure("  padding of frames", padding[0], "%", at_most=15 if is_advised else None)
    figure("  padding of labels", padding[1], "%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("lengths")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    with open(arguments.lengths) as file, tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        lengths = [int(row["length"]) // 160 for row in csv.DictReader(file)]
        speech = corpus(Path(scratch), np.random.default_rng(0).permutation(lengths))
        for multiple in MULTIPLES[-1:] if arguments.quick else MULTIPLES:
            report(speech, multiple)
