"""Shuffled batches from a cold page cache, beside fio at the same read size and depth.

python benchmarks/cold.py    (needs fio; writes 3 GB to a temporary folder, which TMPDIR moves)
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from harness import evict, figure
from speech import BUDGET, make_clips
from token_data import write_shards

import shardfeed as sf
from shardfeed.loader.supply import default_threads

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.speech import write_corpus

ROUNDS = 3
READS_AHEAD, BYTES_AHEAD = 128, 4 << 20  # as in native/storage/files.cpp
PAGE = os.sysconf("SC_PAGE_SIZE")


class Run(NamedTuple):
    seconds: float
    rows: int  # each is one read
    used: int  # stored bytes in the batches
    fetched: int  # bytes from the disk


def fio(paths: list[Path], size: int, depth: int, reads: int) -> float:
    """Random reads a second. They go past the page cache, which is fio's quickest way."""
    options = {
        "name": "cold",
        "filename": ":".join(map(str, paths)),
        "file_service_type": "random",
        "rw": "randread",
        "ioengine": "libaio",
        "direct": 1,
        "bs": size,
        "iodepth": depth,
        "number_ios": reads,
        "randrepeat": 0,
        "output-format": "json",
    }
    command = ["fio", "--readonly", *(f"--{name}={value}" for name, value in options.items())]
    return json.loads(subprocess.check_output(command))["jobs"][0]["read"]["iops"]


def cold_run(paths: list[Path], loader: sf.Loader, steps: int) -> Run:
    evict(paths)
    rows = values = 0
    before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
    with loader:
        for batch in itertools.islice(loader.stream(), steps):
            if "mel" in batch:
                rows += len(batch["mel"])
                values += batch["mel"].shape[1] * int(batch["mel_lengths"].sum())
            else:
                rows += len(batch["input_ids"])
                values += batch["input_ids"].size + len(batch["input_ids"])
        seconds = time.perf_counter() - start
    return Run(seconds, rows, 2 * values, psutil.Process().io_counters().read_bytes - before)


def compare(name: str, paths: list[Path], loader: sf.Loader, steps: int) -> None:
    ours, theirs, waste = [], [], []
    for _ in range(ROUNDS):
        run = cold_run(paths, loader, steps)
        if not run.fetched:
            raise SystemExit("Nothing was read from a disk. Point TMPDIR at a folder on one.")
        size = -(-run.used // run.rows // PAGE) * PAGE
        # Each worker and the waiting thread have a batch in flight, and some reads beyond it.
        depth = run.rows // steps * (default_threads() + 1) + min(READS_AHEAD, BYTES_AHEAD // size)
        ours.append(run.rows / run.seconds)
        theirs.append(fio(paths, size, depth, run.rows))
        waste.append(run.fetched / run.used)
    figure(f"{name}: shardfeed", median(ours), "reads/s")
    figure(f"  fio, {size // 1024} KiB at a depth of {depth}", median(theirs), "reads/s")
    figure("  shardfeed / fio", median(ours) / median(theirs), "x", at_least=0.7)
    figure("  bytes fetched / bytes used", max(waste), "x", at_most=2)


def main(folder: Path) -> None:
    # A run reads a small part of the tokens, so that hardly a page is there from a neighbour.
    shards = write_shards(folder / "tokens", 8, 1 << 27)
    for rows, seq_len, steps in ((32, 2048, 1000), (4, 1024, 4000), (1, 131072, 1000)):
        loader = sf.Loader(sf.tokens(shards).windows(seq_len), rows)
        compare(f"{rows} x {seq_len:,}", shards, loader, steps)

    manifest = write_corpus(folder / "speech", make_clips(), 500)
    loader = sf.Loader(sf.utterances(manifest), frame_budget=BUDGET)
    compare("speech", sorted(manifest.parent.glob("*.tar")), loader, len(loader))


if __name__ == "__main__":
    if not shutil.which("fio"):
        raise SystemExit("This benchmark needs fio: apt-get install fio")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        main(Path(scratch))
