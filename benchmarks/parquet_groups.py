"""Large row groups of Parquet: the memory that one takes, and what a local shuffle decodes.

Each measurement is a new process with an empty cache of the default size. The ids are random, in
documents of 1,000, as PyArrow writes them by default.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import figure, memory_mib

import shardfeed as sf
from shardfeed.formats.tokens.rows import RowReader

SEQ_LEN, BATCH = 2048, 32
WINDOW = 64 * 4 * 256  # samples that the local shuffle has open at a time


def write(path: Path, millions: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    ids = np.random.default_rng(0).integers(0, 50_000, 10**6, np.int32)
    rows = pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, 1000, np.int32), ids)
    table = pa.table({"input_ids": pa.chunked_array([rows] * millions)})
    pq.write_table(table, path, row_group_size=len(table))


def peak_memory(path: Path) -> float:
    """Through opening, packing and 1,000 shuffled batches."""
    with sf.Loader(sf.tokens(path).pack(SEQ_LEN), BATCH) as loader:
        for _ in zip(range(1000), loader.stream(), strict=False):
            pass
    return memory_mib("VmHWM")


def last_windows(folder: Path) -> tuple[float, float]:
    """Tokens decoded, and processor time, for each that the last shuffle windows deliver."""
    decode, sizes = RowReader.decode, []

    def counting(*arguments: Any) -> bytes:
        sizes.append(len(result := decode(*arguments)) // 4)
        return result

    RowReader.decode = counting
    data, began = sf.tokens(folder).windows(SEQ_LEN), time.process_time()
    with sf.Loader(data, BATCH, shuffle="local") as loader:
        loader.seek(max(len(data) // WINDOW - 1, 0) * WINDOW // BATCH)
        delivered = sum(BATCH * SEQ_LEN for _ in loader)
    return sum(sizes) / delivered, (time.process_time() - began) / delivered


def apart(work: Callable[..., Any], *arguments: object) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SHARDFEED_CACHE"] = cache
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(work, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="*", default=[40, 400], help="in one group")
    parser.add_argument("--groups", type=int, nargs="*", default=[16, 400], help="of 100 MB")
    parser.add_argument("--quick", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "original.parquet")
        for millions in [4] if given.quick else given.millions:
            apart(write, original, millions)
            peak = apart(peak_memory, original)
            figure(f"a row group of {millions} million ids: peak memory", peak, "MiB", at_most=381)
        apart(write, original, 4 if given.quick else 50)
        for groups in [4] if given.quick else given.groups:
            (folder := Path(scratch, str(groups))).mkdir()
            for number in range(groups):
                os.link(original, folder / f"{number}.parquet")
            ratio, seconds = apart(last_windows, folder)
            what = f"{groups} row groups of {original.stat().st_size / 1e6:.0f} MB, local shuffle"
            figure(f"{what}: decoded over delivered", ratio, "x", at_most=2)
            figure("  processor time a token delivered", seconds * 1e9, "ns")
