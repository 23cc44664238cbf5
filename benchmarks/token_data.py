"""Synthetic token shards for the benchmarks."""

from pathlib import Path

import numpy as np

EOS = 50256


def write_shards(folder: Path, shards: int, tokens: int) -> list[Path]:
    """Headerless uint16 shards. Documents have log-normal lengths, 1,100 tokens on average."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    paths = [folder / f"{number}.bin" for number in range(shards)]
    for path in paths:
        ids = rng.integers(0, EOS, tokens, np.uint16)
        ends = np.cumsum(rng.lognormal(6.6, 0.9, tokens // 500).astype(np.int64) + 1)
        ids[ends[ends < tokens]] = EOS
        ids.tofile(path)
    return paths
