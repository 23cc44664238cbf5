"""The "lm" rate beside the fastest peer, Hugging Face datasets, at three shapes of batch.

It takes a minute, where `make bench` measures every peer and checks their batches.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from harness import figure, rates
from peers import Job
from peers.tokens import datasets, shardfeed
from token_data import write_shards

LEAST_RATIOS = {(32, 2048): 2.5, (4, 1024): 1.5, (1, 131072): 1.5}


def draw(batches: Iterator[dict], tokens: int) -> Callable[[], float]:
    steps = max((1 << 22) // tokens, 1)
    return lambda: sum(1 for _ in islice(batches, steps)) * tokens / 1e6


def compare(job: Job, least_ratio: float) -> None:
    job.folder.mkdir()
    datasets.convert(job)
    loops = {
        "shardfeed": shardfeed.start(job, None, "lm"),
        "datasets": datasets.start(job, None, "arrow", grouped=False, workers=0),
        "datasets, grouped": datasets.start(job, None, "arrow", grouped=True, workers=0),
    }
    contenders = {name: draw(loop.batches, job.rows * job.seq_len) for name, loop in loops.items()}
    rate = rates(contenders, 0.3, cached=[*job.corpus.iterdir(), *job.folder.iterdir()])
    shape = f"{job.rows} x {job.seq_len:,}"
    for name, value in rate.items():
        figure(f"{shape}: {name}", value, "M tokens/s")
    ratio = rate.pop("shardfeed") / max(rate.values())
    figure(f"{shape}: shardfeed / datasets", ratio, "x", at_least=least_ratio)
    shutil.rmtree(job.folder)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        write_shards(Path(scratch, "shards"), 8, 1 << 25)
        for (rows, seq_len), least_ratio in LEAST_RATIOS.items():
            compare(
                Job(Path(scratch, "shards"), Path(scratch, "arrow"), rows, seq_len), least_ratio
            )
