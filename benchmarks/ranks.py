"""What the order costs one rank among thousands. Run: python benchmarks/ranks.py

It reports CPU time, which other work on the machine disturbs little.
"""

import io
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
from harness import figure
from pyarrow import parquet

import shardfeed as sf

FEW, MANY = 8, 4096


def cpu_per_step(loader: sf.Loader, warm_up: int, steps: int) -> float:
    with loader:
        stream = loader.stream()
        for _ in range(warm_up):
            next(stream)
        start = time.process_time()
        for _ in range(steps):
            next(stream)
        return (time.process_time() - start) / steps


def in_turns(measure: Callable[[int], float], rounds: int) -> tuple[float, float]:
    """The medians for few ranks and for many."""
    times = [(measure(FEW), measure(MANY)) for _ in range(rounds)]
    return median(few for few, _ in times), median(many for _, many in times)


def local_shuffle(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(10):
        rng.integers(50_000, size=8_000_000, dtype=np.uint16).tofile(folder / f"{number}.bin")
    for rows, seq_len in [(4, 1024), (32, 2048)]:
        views = [sf.tokens(path).windows(seq_len) for path in sorted(folder.glob("*.bin"))]
        plain = sf.tokens(folder).windows(seq_len)
        for name, data in {"windows": plain, "a mix of 10": sf.mix(views, range(1, 11))}.items():

            def measure(world_size: int, data: Any = data, rows: int = rows) -> float:
                place = {"rank": world_size // 3, "world_size": world_size}
                loader = sf.Loader(data, rows, shuffle="local", prefetch=0, **place)
                return cpu_per_step(loader, warm_up=85, steps=512)

            few, many = in_turns(measure, rounds=3)
            what = f'shuffle="local", {name}, {rows} x {seq_len:,}'
            figure(f"{what}: {FEW} ranks", few * 1e6, "microseconds")
            figure(f"  {MANY:,} ranks", many * 1e6, "microseconds")
            figure("  ratio", many / few, "x", at_most=2)


def utterances(folder: Path, shards: int = 100, per_shard: int = 5000) -> Any:
    """Log-normal lengths around 9 s, with one band. The shards are links to one tar."""
    lengths = np.random.default_rng(0).lognormal(6.7, 0.5, per_shard).clip(50, 3000).astype(int)
    with tarfile.open(folder / "0.tar", "w") as tar:
        for number, frames in enumerate(lengths):
            np.save(content := io.BytesIO(), np.zeros((1, frames), np.float16))
            member = tarfile.TarInfo(f"{number}.mel.npy")
            member.size, _ = content.tell(), content.seek(0)
            tar.addfile(member, content)
    for shard in range(1, shards):
        (folder / f"{shard}.tar").hardlink_to(folder / "0.tar")
    rows = range(shards * per_shard)
    columns = {
        "segment_id": [str(row % per_shard) for row in rows],
        "transcript": ["words"] * len(rows),
        "language": ["abcde"[row % 5] for row in rows],
        "shard_path": [f"{row // per_shard}.tar" for row in rows],
    }
    parquet.write_table(pa.table(columns), folder / "manifest.parquet")
    return sf.utterances(folder / "manifest.parquet")


def frame_budget(folder: Path) -> None:
    speech = utterances(folder)
    mix = sf.mix(speech.by("language"), range(1, 6))
    for name, data in {"utterances": speech, "a mix of 5": mix}.items():

        def measure(world_size: int, data: Any = data) -> float:
            place = {"rank": world_size // 3, "world_size": world_size}
            loader = sf.Loader(data, frame_budget=60_000, prefetch=0, **place)
            # Whole chunks of steps are planned at once, so each must be timed from its first.
            return cpu_per_step(loader, warm_up=0, steps=13 if world_size == MANY else 600)

        few, many = in_turns(measure, rounds=3)
        figure(f"frame_budget=60,000, {name}: {FEW} ranks", few * 1e3, "ms")
        figure(f"  {MANY:,} ranks", many * 1e3, "ms", at_most=60)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tokens, tempfile.TemporaryDirectory() as speech:
        local_shuffle(Path(tokens))
        frame_budget(Path(speech))
