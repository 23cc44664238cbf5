"""What a mix costs: to set up, and in the loader's rate. Run: python benchmarks/mixes.py"""

import json
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from harness import figure, memory_mib, rates

import shardfeed as sf

ROWS, SEQ_LEN = 32, 2048

warnings.filterwarnings("ignore", ".* hold only zeros")  # the sparse shards do


def drawing(data: Any) -> Any:
    stream = sf.Loader(data, ROWS).stream()
    return lambda: next(stream)["input_ids"].size


def set_up(folder: Path) -> None:
    views = []
    for number in range(1000):
        with open(folder / f"{number}.bin", "wb") as file:
            file.truncate(2 * 10**9)
        views.append(sf.tokens(file.name, dtype="uint16").windows(SEQ_LEN))
    weights = np.random.default_rng(0).pareto(1, len(views))

    memory, start = memory_mib(), time.perf_counter()
    loader = sf.Loader(sf.mix(views, weights, temperature=2, size=10**12), ROWS, prefetch=0)
    loader.batch(position=9 * 10**11)
    what = "1,000 sources, 10^12 samples: to a batch at 90%"
    figure(what, time.perf_counter() - start, "s", at_most=1)
    figure("  memory beyond the sources", memory_mib() - memory, "MiB", at_most=10)


def long_schedule(folder: Path) -> None:
    """The state of a run that is in the last of 1,000 phases. It uses `set_up`'s files."""
    views = {
        f"source-{n}": sf.tokens(folder / f"{n}.bin", dtype="uint16").windows(SEQ_LEN)
        for n in range(500)
    }
    weights = np.random.default_rng(0).uniform(1, 2, (1000, len(views))).round(4)
    schedule = dict(zip(range(0, 10**8, 10**5), weights.tolist(), strict=True))
    start = time.process_time()
    mix = sf.mix(views, schedule=schedule, size=10**8)
    figure("500 sources, 1,000 schedule steps: sf.mix", time.process_time() - start, "s of CPU")
    saved = sf.Loader(mix, ROWS)
    saved.seek(position=10**8 - 1000)
    state = json.dumps(saved.state_dict())
    figure("  the state near the end", len(state) / 1000, "kB", at_most=200)

    loader, start = sf.Loader(mix, ROWS, prefetch=0), time.process_time()
    loader.load_state_dict(json.loads(state))
    next(loader.stream())
    figure("  loading it, to the first batch", time.process_time() - start, "s of CPU", at_most=1)


def megatron_rule() -> None:
    memory, start = memory_mib(), time.perf_counter()
    mix = sf.mix([range(10**9)] * 10, range(1, 11), size=10**8, method="megatron")
    mix.locate(-1)
    figure("megatron, 10 sources: first walk to sample 10^8", time.perf_counter() - start, "s")
    figure("  memory", memory_mib() - memory, "MiB")
    indexes = iter(np.random.default_rng(0).integers(10**8, size=10**6))
    [rate] = rates({"locate": lambda: bool(mix.locate(next(indexes)))}).values()
    figure("  then a random locate()", 1e6 / rate, "microseconds")


def rate(folder: Path) -> None:
    for number in range(10):
        tokens = np.random.default_rng(number).integers(50_000, size=20_000_000, dtype=np.uint16)
        tokens.tofile(folder / f"{number}.bin")
    views = [sf.tokens(path).windows(SEQ_LEN) for path in sorted(folder.iterdir())]
    measured = rates(
        {
            "plain windows": drawing(sf.tokens(folder).windows(SEQ_LEN)),
            "mix of 10": drawing(sf.mix(views, range(1, 11))),
            "mix of 10, megatron": drawing(sf.mix(views, range(1, 11), method="megatron")),
        },
        cached=list(folder.iterdir()),
    )
    for name, value in measured.items():
        figure(name, value / 1e6, "M tokens/s")
    ratio = measured["mix of 10"] / measured["plain windows"]
    figure("mix of 10 over plain windows", ratio, "x", at_least=0.7)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as sparse, tempfile.TemporaryDirectory() as dense:
        set_up(Path(sparse))
        long_schedule(Path(sparse))
        megatron_rule()
        rate(Path(dense))
