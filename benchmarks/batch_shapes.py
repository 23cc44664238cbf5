"""The closest ratios of `make bench`, at several sizes of batch and in many short runs.

"lm" stands beside the fastest peer, Hugging Face datasets, "packed" beside "lm", and stored mels
beside reading their bytes. `make bench` measures every peer, and checks their batches.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from statistics import median

from harness import figure, rates
from peers import Job, speech
from peers.speech import shardfeed as our_mels
from peers.tokens import datasets
from peers.tokens import shardfeed as our_tokens
from speech import CORES, bare_read, epoch_of
from token_data import write_shards

LEADS = {(32, 2048): 2.5, (4, 1024): 1.5, (1, 131072): 1.5}  # over the peer
BUDGETS = (24_000, 120_000)  # frames

Run = dict[str, float]  # each contender's rate


def report(size: str, runs: list[Run], unit: str) -> None:
    for name in runs[0]:
        figure(f"{size}: {name}", median(run[name] for run in runs) / 1e6, f"M {unit}/s")


def report_ratio(what: str, ratios: list[float], least: float) -> None:
    figure(f"{what}, median", median(ratios), "x")
    figure(f"{what}, lowest of {len(ratios)}", min(ratios), "x", at_least=least)


def draw(batches: Iterator[dict], tokens: int) -> Callable[[], float]:
    steps = max((1 << 22) // tokens, 1)
    return lambda: sum(1 for _ in islice(batches, steps)) * tokens


def tokens(folder: Path, count: int) -> None:
    write_shards(folder / "shards", 8, 1 << 25)

    def run(job: Job) -> Run:
        loops = {fields: our_tokens.start(job, None, fields) for fields in ("lm", "packed")}
        for name, grouped in ("datasets", False), ("datasets, grouped", True):
            loops[name] = datasets.start(job, None, "arrow", grouped, workers=0)
        work = {name: draw(loop.batches, job.rows * job.seq_len) for name, loop in loops.items()}
        return rates(work, 0.2, 3, cached=[*job.corpus.iterdir(), *job.folder.iterdir()])

    for (rows, seq_len), lead in LEADS.items():
        job, size = Job(folder / "shards", folder / "arrow", rows, seq_len), f"{rows} x {seq_len:,}"
        job.folder.mkdir()
        datasets.convert(job)
        report(size, runs := [run(job) for _ in range(count)], "tokens")
        leads = [one["lm"] / max(one["datasets"], one["datasets, grouped"]) for one in runs]
        report_ratio(f"{size}: lm / datasets", leads, lead)
        report_ratio(f"{size}: packed / lm", [one["packed"] / one["lm"] for one in runs], 0.75)
        shutil.rmtree(job.folder)


def mels(folder: Path, count: int) -> None:
    job = Job(speech.write_tars(folder / "tars"), folder / "cache")
    reads = {f"bare read, {n} of {CORES} cores": bare_read(job.corpus, n) for n in (1, CORES)}

    def run(budget: int) -> Run:
        ours = epoch_of(our_mels.start(job, None, budget).batches)
        return rates({"shardfeed": ours, **reads}, 0.3, 3, cached=[*job.corpus.iterdir()])

    for budget in BUDGETS:
        report(size := f"{budget:,} frames", runs := [run(budget) for _ in range(count)], "frames")
        shares = [one["shardfeed"] / max(one[name] for name in reads) for one in runs]
        report_ratio(f"{size}: shardfeed / the faster read", shares, 0.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tokens", "mels"])
    parser.add_argument("--runs", type=int, default=5, help="each starts new loaders")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for part in tokens, mels:
        if arguments.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
                part(Path(scratch), arguments.runs)
