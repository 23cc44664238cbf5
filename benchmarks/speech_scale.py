"""Indexing, start-up and memory on manifests of millions of rows.

python benchmarks/speech_scale.py [ROWS...]    (by default 1,000,000 and 10,000,000; 3 GB of disk)

The shards are hard links to one tar of 10,000 utterances, so they fit the disk and the page cache.
Each is scanned as a tar of its own. Lengths are realistic, but spectrograms have only 8 bands.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import figure, memory_mib

PER_SHARD, LANGUAGES = 10_000, 30


def write(folder: Path, rows: int) -> Path:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.speech import clips, log_normal_lengths, manifest_rows, write_tar

    languages = [f"l{n}" for n in np.random.default_rng(0).zipf(1.5, 997) % LANGUAGES]
    some = clips(log_normal_lengths(PER_SHARD), languages=languages)
    for clip in some:
        clip.id, clip.transcript = f"recording_{clip.id}_segment", clip.transcript + " word" * 16
    tar, table = write_tar(folder / "one.tar", some), pa.Table.from_pylist(manifest_rows(some, ""))
    with pq.ParquetWriter(folder / "manifest.parquet", table.schema) as writer:
        for first in range(0, rows // PER_SHARD, 100):  # row groups of a million, as by default
            parts = []
            for number in range(first, min(first + 100, rows // PER_SHARD)):
                os.link(tar, folder / (name := f"shard_{number:05d}.tar"))
                own = table.set_column(4, "shard_path", pa.repeat(f"/old/{name}", PER_SHARD))
                texts = pc.binary_join_element_wise(own["transcript"], str(number), " ")
                parts.append(own.set_column(2, "transcript", texts))
            writer.write_table(pa.concat_tables(parts))
    return folder / "manifest.parquet"


def rank(manifest: str, state: str) -> None:
    """A fresh process, from before the import to its first batch. The first saves a state."""
    building, start = not os.path.exists(os.environ["SHARDFEED_CACHE"]), time.perf_counter()
    import shardfeed as sf

    speech = sf.utterances(manifest, tokenizer=lambda text, language: text.encode())
    mix = sf.mix(speech.by("language"), temperature=5)
    loader = sf.Loader(mix, frame_budget=120_000, rank=0, world_size=8)
    if state != "null":
        loader.load_state_dict(json.loads(state))
    next(batches := loader.stream())
    seconds, peak = time.perf_counter() - start, memory_mib("VmHWM")
    for _ in range(300):
        next(batches)
    private = memory_mib()
    late = None
    if building:
        loader.seek(len(loader) * 9 // 10)
        late = loader.state_dict()
    print(json.dumps([seconds, peak, private, late]))


def main(sizes: list[int]) -> None:
    per_row = []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            manifest, cache = write(Path(scratch), rows), Path(scratch) / "cache"
            os.environ["SHARDFEED_CACHE"] = str(cache)

            def start(state: object = None, manifest: Path = manifest) -> list:
                command = [sys.executable, __file__, "--rank", manifest, json.dumps(state)]
                return json.loads(subprocess.check_output(command))

            seconds, peak, _, state = start()
            per_row.append(seconds / rows)
            on_disk = sum(file.stat().st_size for file in cache.rglob("*"))
            figure(f"{rows:,} rows: first start, which builds the index", seconds, "s")
            figure("  peak memory, mapped files included", peak, "MiB", at_most=2048)
            figure("  index on disk", on_disk / rows, "bytes a row")
            for what, given in (("second start", None), ("resume at 90% of the epoch", state)):
                seconds, _, private, _ = start(given)
                figure(f"  {what}: first batch", seconds, "s", at_most=2)
                figure(f"  {what}: private memory", private, "MiB", at_most=300)
    figure("time a row, largest over smallest", per_row[-1] / per_row[0], "x", at_most=1.25)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank(*sys.argv[2:])
    else:
        main([*map(int, sys.argv[1:])] or [1_000_000, 10_000_000])
