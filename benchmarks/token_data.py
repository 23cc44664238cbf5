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


def link_with_masks(paths: list[Path], folder: Path) -> list[Path]:
    """The same shards in datatrove's layout, with a mask that hides each document's first third."""
    folder.mkdir()
    for path in paths:
        ids, linked = np.fromfile(path, np.uint16), folder / f"{path.stem}.ds"
        ends = np.append(np.flatnonzero(ids[:-1] == EOS) + 1, len(ids))
        lengths = np.diff(ends, prepend=0)
        stretches = np.column_stack([lengths // 3, lengths - lengths // 3]).ravel()
        linked.hardlink_to(path)
        ends.astype("<u8").tofile(f"{linked}.index")
        np.repeat(np.tile(np.uint8([0, 1]), len(ends)), stretches).tofile(f"{linked}.loss")
    return sorted(folder.iterdir())
