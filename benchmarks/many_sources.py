"""Opening thousands of packed sources from one folder, with an empty cache, and then a first batch.

The files are links to one. It has so many documents that both indexes of a source are mapped.
The process may hold 1,024 open files.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import figure, memory_mib

import shardfeed as sf

EOS = 50_256


def mappings() -> int:
    return len(Path("/proc/self/maps").read_text().splitlines())


def measure(folder: Path, count: int, documents: int) -> None:
    ids = np.random.default_rng(0).integers(0, EOS, (documents, 12), np.uint16)
    ids[:, -1] = EOS
    ids.tofile(folder / "original")
    for number in range(count):
        os.link(folder / "original", folder / f"{number}.bin")
    sf.tokens(folder / "0.bin", eos=EOS).pack(128)  # imports what it needs

    sources, costs, before, memory = {}, [], mappings(), memory_mib()
    for number in range(count):
        began = time.process_time()
        sources[str(number)] = sf.tokens(folder / f"{number}.bin", eos=EOS).pack(64)
        costs.append(time.process_time() - began)
    began = time.process_time()
    with sf.Loader(sf.mix(sources), 32) as loader:
        next(iter(loader))
    first, last = np.median(costs[:50]), np.median(costs[-50:])
    figure(f"{count:,} sources: processor time to open", sum(costs), "s")
    figure("  for one of the first 50", 1e3 * first, "ms")
    figure("  for one of the last 50", 1e3 * last, "ms")
    figure("  the last over the first", last / first, "x", at_most=1.3)
    figure("  then, to the first batch of their mix", time.process_time() - began, "s")
    figure("  mappings a source", (mappings() - before) / count, at_most=65_530 / 20_000)
    figure("  more private memory", memory_mib() - memory, "MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, nargs="+", default=[5000, 20_000])
    parser.add_argument("--documents", type=int, default=9000, help="in each")
    parser.add_argument("--quick", action="store_true")
    given = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for count in [100] if given.quick else given.sources:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
            measure(Path(scratch), count, given.documents)
