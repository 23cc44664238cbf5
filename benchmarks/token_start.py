"""Start-up on 100,000 shards, with and without a listing, and on 100 GB of Arrow.

Each start is a new process that has imported shardfeed, and ends with the first batch. The files
are links to a few real ones, so they take little room, and their pages are in the cache.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from harness import figure, memory_mib, warm
from token_data import EOS, write_shards

import shardfeed as sf

LINKS_A_FILE = 50_000  # ext4 allows 65,000
SHARD_TOKENS = 8 * 2048 + 1  # few, because the first `pack` reads them all
VIEWS = ("windows", "pack")


class Start(NamedTuple):
    seconds: float
    mib: float  # of private memory gained, 200 batches later
    calls: Counter  # from Python to the file system, before the first batch


def start(path: Path, view: str, count_calls: bool) -> Start:
    calls: Counter = Counter()

    def counting(call: Callable) -> Callable:
        return lambda *given, **options: calls.update([call.__name__]) or call(*given, **options)

    if count_calls:
        os.stat, os.open, os.pread = map(counting, (os.stat, os.open, os.pread))
    memory, began = memory_mib(), time.perf_counter()
    batches = iter(sf.Loader(getattr(sf.tokens(path, eos=EOS), view)(2048), 32))
    before = calls.copy()
    next(batches)
    seconds = time.perf_counter() - began
    for _ in range(200):
        next(batches)
    return Start(seconds, memory_mib() - memory, before)


def report(what: str, path: Path, runs: int, view: str, **target: float) -> None:
    starts = [in_new_process(path, view, False) for _ in range(runs)]
    figure(what, median(one.seconds for one in starts), "s", **target)
    figure("  more private memory", max(one.mib for one in starts), "MiB")


def report_calls(path: Path, view: str, shards: int) -> None:
    calls = in_new_process(path, view, True).calls
    for name in ("stat", "open", "pread"):
        figure(f"  calls of {name} a shard", round(calls[name] / shards, 2))


def in_new_process(*arguments: object) -> Start:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(start, arguments)


def many_shards(folder: Path, shards: int, runs: int, listed: bool) -> None:
    folder.mkdir()
    originals = write_shards(folder.with_name("real"), shards // LINKS_A_FILE + 1, SHARD_TOKENS)
    for number in range(shards):
        os.link(originals[number // LINKS_A_FILE], folder / f"shard_{number:06}.bin")
    for view in VIEWS:
        report(f"{shards:,} shards, {view}: first start", folder, 1, view)
        report(f"{shards:,} shards, {view}: second start", folder, runs, view)
        report_calls(folder, view, shards)
    if listed:
        from shardfeed.datasets.tokens.opening import write_listing

        listing = Path(write_listing(sf.tokens(folder), folder.with_suffix(".listing")))
        for view in VIEWS:
            report(f"{shards:,} shards, {view}: from a listing", listing, runs, view, at_most=0.5)
            report_calls(listing, view, shards)
        figure("  the listing's size", listing.stat().st_size / 2**20, "MiB")


def much_arrow(folder: Path, gigabytes: int, runs: int) -> None:
    """Files of 250 MB, with 1,000 documents a record batch as datasets writes them."""
    import pyarrow as pa

    folder.mkdir()
    rng, original = np.random.default_rng(0), folder / "data-00000.arrow"
    with pa.ipc.new_stream(original, pa.schema({"input_ids": pa.list_(pa.int32())})) as writer:
        while original.stat().st_size < 250e6:
            edges = np.cumsum([0, *rng.lognormal(6.6, 0.9, 1000).astype(int) + 1])
            ids = rng.integers(0, 50_000, edges[-1], np.int32)
            writer.write_table(pa.table({"input_ids": pa.ListArray.from_arrays(edges, ids)}))
    for number in range(1, 4 * gigabytes):
        os.link(original, folder / f"data-{number:05}.arrow")
    for view in VIEWS:
        warm([original])
        report(f"{gigabytes} GB of Arrow, {view}: first start", folder, 1, view)
        report(f"{gigabytes} GB of Arrow, {view}: second start", folder, runs, view, at_most=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--gigabytes", type=int, default=100, help="of Arrow")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-listing", action="store_true", help="as for a release without them")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        if given.shards:
            many_shards(Path(scratch, "shards"), given.shards, given.runs, not given.no_listing)
        if given.gigabytes:
            much_arrow(Path(scratch, "arrow"), given.gigabytes, given.runs)
