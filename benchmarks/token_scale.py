"""Start-up on 10^12 tokens, and the speed of indexing documents."""

import multiprocessing
import os
import resource
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from harness import evict, figure, memory_mib, rates
from token_data import EOS, write_shards

import shardfeed as sf

warnings.filterwarnings("ignore", ".* hold only zeros")  # the sparse shards do


def in_new_process(function: Callable, *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def first_batch(folder: Path, progress: float) -> tuple[float, float]:
    """Seconds from the path to a batch, and MiB by which the peak of memory rose."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    memory, start = memory_mib("VmRSS"), time.perf_counter()
    loader = sf.Loader(
        sf.tokens(folder, dtype="uint16", eos=EOS).windows(2048), 32, fields="packed"
    )
    loader.seek(int(progress * len(loader)))
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - start
    for _ in range(500):
        next(batches)
    return seconds, memory_mib("VmHWM") - memory


def start_up(folder: Path) -> None:
    folder.mkdir()
    for number in range(10_000):
        with open(folder / f"{number}.bin", "wb") as shard:
            shard.write(EOS.to_bytes(2, "little"))
            shard.truncate(2 * 10**8)
    for progress in (0, 0.9):
        runs = [in_new_process(first_batch, folder, progress) for _ in range(3)]
        seconds, memory = zip(*runs, strict=True)
        figure(f"10^12 tokens: first batch at {progress:.0%}", median(seconds), "s", at_most=1)
        figure("  more memory, 500 batches later", max(memory), "MiB", at_most=100)


def index(paths: list[Path]) -> float:
    shutil.rmtree(os.environ["SHARDFEED_CACHE"], ignore_errors=True)
    corpus = sf.tokens(paths, eos=EOS)
    corpus.document(0)
    return 2 * corpus.num_tokens / 1e9


def read(paths: list[Path]) -> float:
    buffer, done = bytearray(1 << 18), 0
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                done += count
    return done / 1e9


def cold(work: Callable[[list[Path]], float], paths: list[Path]) -> float:
    evict(paths)
    start = time.perf_counter()
    return work(paths) / (time.perf_counter() - start)


def indexing(folder: Path) -> None:
    paths = write_shards(folder, 4, 1 << 27)
    warm = rates({"index": lambda: index(paths), "read": lambda: read(paths)})
    turns = [(cold(index, paths), cold(read, paths)) for _ in range(3)]
    for cache, (ours, bare) in {
        "warm": warm.values(),
        "cold": map(median, zip(*turns, strict=True)),
    }.items():
        figure(f"index of documents, {cache}", ours, "GB/s")
        figure(f"reading the files, {cache}", bare, "GB/s")
        figure(f"index / reading, {cache}", ours / bare, "x", at_least=0.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        start_up(Path(scratch, "sparse"))
        indexing(Path(scratch, "dense"))
