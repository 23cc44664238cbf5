"""What `set_weights` costs at every step. Run: python benchmarks/steering.py [--quick]

A step's time includes its batch, which cannot be read ahead, and the CPU time of all threads.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from harness import figure

import shardfeed as sf

ROWS, SEQ_LEN, RANKS = 8, 2048, 64


def per_step(step: Callable[[], object], steps: int) -> tuple[float, float]:
    """The median wall time and the mean CPU time, in milliseconds."""
    times, cpu = [], time.process_time()
    for _ in range(steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times) * 1e3, (time.process_time() - cpu) / steps * 1e3


def measure(views: list[Any], steps: int) -> None:
    rng = np.random.default_rng(0)

    def opened(weights: Any = None) -> sf.Loader:
        return sf.Loader(sf.mix(views, weights, size=10**12), ROWS, rank=3, world_size=RANKS)

    loader, other = opened(), opened()
    stream = loader.stream()

    def steer() -> None:
        loader.set_weights(rng.uniform(0.1, 1, len(views)).tolist())
        next(stream)

    def rebuild() -> None:
        nonlocal other
        state, other = other.state_dict(), opened(rng.uniform(0.1, 1, len(views)).tolist())
        other.load_state_dict(state, remix=True)
        next(other.stream())

    wall, cpu = per_step(steer, steps)
    what = f"{len(views)} sources: set_weights and the next batch"
    figure(f"{what}, CPU", cpu, "ms", at_most=2)
    figure("  median wall time", wall, "ms")
    figure(f"  the state after {steps:,} changes", len(json.dumps(loader.state_dict())) / 1e3, "kB")
    per_step(steer, steps)
    figure(f"  after {2 * steps:,}", len(json.dumps(loader.state_dict())) / 1e3, "kB")
    figure("  a new loader with remix=True instead", per_step(rebuild, steps // 10)[0], "ms")
    loader.close()
    other.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{number}.bin") for number in range(100)]
        for number, path in enumerate(paths):
            np.random.default_rng(number).integers(50_000, size=10**6, dtype=np.uint16).tofile(path)
        views = [sf.tokens(path).windows(SEQ_LEN) for path in paths]
        for count in (3, 20, 100):
            measure(views[:count], 100 if "--quick" in sys.argv else 1000)
