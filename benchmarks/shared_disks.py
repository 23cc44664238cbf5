"""Token batches from thousands of shards, and from a file system that is slow to answer.

python benchmarks/shared_disks.py    (about 30 s; needs cc; writes 1.3 GB to a temporary folder)

Each open, stat and read is delayed by a library that is preloaded into a child process.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import figure, memory_mib, rates, warm
from token_data import write_shards

import shardfeed as sf

SHAPES = ((32, 2048), (4, 1024), (1, 131072))
TOKENS = 1 << 28
SHIM = Path(__file__).parents[1] / "tests" / "support" / "latency.c"


def batches_of(paths: list[Path], rows: int, seq_len: int) -> Callable[[], float]:
    batches = sf.Loader(sf.tokens(paths, dtype="uint16").windows(seq_len), rows).stream()
    return lambda: next(batches)["input_ids"].size / 1e6


def by_shards(few: list[Path], many: list[Path]) -> None:
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    contenders = {f"{len(paths):,}": batches_of(paths, *SHAPES[0]) for paths in (few, many)}
    rates(contenders, 0.1, 1, few + many)
    private, tables = memory_mib(), memory_mib("VmPTE")
    measured = rates(contenders, cached=few + many)
    for name, rate in measured.items():
        figure(f"{name} shards, 1,024 descriptors", rate, "M tokens/s")
    first, second = measured.values()
    figure("  many / few", second / first, "x", at_least=0.6)
    figure("  growth of private memory", memory_mib() - private, "MiB", at_most=16)
    figure("  growth of page tables", memory_mib("VmPTE") - tables, "MiB")


def with_latency(folder: Path) -> None:
    """Runs in the child. The files are opened at full speed, and then every call is delayed."""
    paths = [folder / f"{number}.bin" for number in range(1000)]
    warm(paths)
    for rows, seq_len in SHAPES:
        os.environ.pop("SLOW_MICROSECONDS", None)
        loader = sf.Loader(sf.tokens(paths, dtype="uint16").windows(seq_len), rows)
        os.environ["SLOW_MICROSECONDS"] = "2000"
        with loader:
            tokens, start = 0, time.perf_counter()
            for batch in loader.stream():
                tokens += batch["input_ids"].size
                if (seconds := time.perf_counter() - start) > 3:
                    break
        figure(
            f"2 ms a call, 1,000 shards, {rows} x {seq_len:,}", tokens / seconds / 1e6, "M tokens/s"
        )


def main(folder: Path) -> None:
    few = write_shards(folder / "few", 8, TOKENS // 8)
    many = write_shards(folder / "many", 2000, (1 << 17) + 1)
    by_shards(few, many)
    library = folder / "latency.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, SHIM, "-ldl"], check=True)
    slow = {"LD_PRELOAD": str(library), "SLOW_FOLDER": str(folder / "many")}
    subprocess.run([sys.executable, __file__], env=os.environ | slow, check=True)


if __name__ == "__main__":
    if "SLOW_FOLDER" in os.environ:
        with_latency(Path(os.environ["SLOW_FOLDER"]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
            main(Path(scratch))
