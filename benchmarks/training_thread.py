"""What a loader costs the thread that draws 100 batches a second from it.

A step is 10 ms of pure Python, which wants the GIL all the time, as a loop that launches GPU
kernels does. Stretches with and without a loader take turns.
"""

import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from harness import figure, warm
from speech import BUDGET, make_clips, make_tokenizer
from token_data import EOS, write_shards

import shardfeed as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.speech import write_corpus

STEP = 0.01  # seconds
STEPS, ROUNDS = 50, 10


def stretch(batches: Iterator, waits: list[float], step: float = STEP, steps: int = STEPS) -> float:
    """Turns of the busy loop a second, with the time in `next` and in freeing batches counted."""
    turns, start = 0, perf_counter()
    for _ in range(steps):
        asked = perf_counter()
        batch = next(batches)
        given = perf_counter()
        waits.append(given - asked)
        while perf_counter() - given < step:
            total = 0
            for number in range(200):
                total += number
            turns += 1
        del batch
    return turns / (perf_counter() - start)


def measure(name: str, loader: sf.Loader) -> None:
    slowed, waits = [], []
    with loader:
        batches = loader.stream()
        stretch(batches, [])
        for _ in range(ROUNDS):
            alone = stretch(itertools.repeat(None), [])
            slowed.append(1 - stretch(batches, waits) / alone)
    figure(f"{name}: the loop slows by", 100 * median(slowed), "%", at_most=3)
    figure("  wait in next(), median", 1e6 * median(waits), "us")
    figure("  99th percentile", 100 * np.quantile(waits, 0.99) / STEP, "% of a step", at_most=1)


def main(folder: Path) -> None:
    shards = write_shards(folder / "tokens", 8, 1 << 25)
    windows = sf.tokens(shards, eos=EOS).windows(2048)
    clips = make_clips()
    manifest = write_corpus(folder / "speech", clips, 500)
    speech = sf.utterances(manifest, tokenizer=make_tokenizer(clips))
    os.sync()

    for fields in ("lm", "packed"):
        warm(shards)
        measure(f"32 x 2,048, {fields}", sf.Loader(windows, 32, fields=fields, device="cpu"))
    for budget in (BUDGET // 5, BUDGET):
        warm(manifest.parent.glob("*.tar"))
        measure(f"speech, {budget:,} frames", sf.Loader(speech, frame_budget=budget, device="cpu"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        main(Path(scratch))
