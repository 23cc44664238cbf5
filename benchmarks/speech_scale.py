"""Indexing, start-up and memory on manifests of millions of rows.

python benchmarks/speech_scale.py [--audio [--parquet]] [ROWS...]

By default 1,000,000 and 10,000,000 rows, which take 3 GB of disk, and 5 GB with --audio.

The shards are hard links to one tar of 10,000 utterances, so they fit the disk and the page cache.
Each is scanned as a tar of its own. Lengths are realistic, but spectrograms have only 8 bands.

With --audio the manifest is NeMo's JSON lines, with durations and speakers. Its folder of audio
appears only after the first opening, which shows that this touches none of it. Every 10,000 rows
repeat the same stems, so nearly all ids must be numbered. The files are links to one short FLAC.
--parquet writes the same rows as Parquet, which is quicker and smaller.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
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


def write_audio(folder: Path, rows: int, as_parquet: bool = False) -> Path:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
    import soundfile

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.speech import log_normal_lengths

    (folder / "later").mkdir()
    (folder / "files").mkdir()
    soundfile.write(folder / "one.flac", np.random.default_rng(0).uniform(-1, 1, 8000), 16_000)
    languages = np.random.default_rng(0).zipf(1.5, PER_SHARD) % LANGUAGES
    some = []
    for n, frames in enumerate(log_normal_lengths(PER_SHARD)):
        os.link(folder / "one.flac", folder / f"files/recording_{n}.flac")
        row = {"audio_filepath": f"audio/@/recording_{n}.flac", "duration": frames / 100}
        row |= {"text": f"clip {n} of @" + " word" * 16, "lang": f"l{languages[n]}"}
        some.append(row | {"speaker": f"s@-{n % 50}"})
    numbers = [str(number) for number in range(rows // PER_SHARD)]
    for number in numbers:
        (folder / "later" / number).symlink_to(folder / "files")
    if not as_parquet:
        lines = "".join(json.dumps(row) + "\n" for row in some)
        with open(folder / "manifest.json", "w") as manifest:
            manifest.writelines(lines.replace("@", number) for number in numbers)
        return folder / "manifest.json"
    table, varied = pa.Table.from_pylist(some), ("audio_filepath", "text", "speaker")
    halves = {
        n: [pc.list_element(pc.split_pattern(table[n], "@"), i) for i in (0, 1)] for n in varied
    }
    options = {"use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(folder / "audio.parquet", table.schema, **options) as writer:
        for number in numbers:
            own = {name: pc.binary_join_element_wise(*halves[name], number) for name in varied}
            writer.write_table(pa.table({n: own.get(n, table[n]) for n in table.column_names}))
    return folder / "audio.parquet"


def watch(privates: list[float]) -> None:
    """Linux records no peak of private memory."""
    while True:
        privates.append(memory_mib())
        time.sleep(0.05)


def rank(manifest: str, state: str) -> None:
    """A fresh process, from before the import to its first batch. The first saves a state."""
    building, start = not os.path.exists(os.environ["SHARDFEED_CACHE"]), time.perf_counter()
    privates = [0.0]
    threading.Thread(target=watch, args=[privates], daemon=True).start()
    import shardfeed as sf

    features = None if manifest.endswith("manifest.parquet") else "whisper"
    speech = sf.utterances(manifest, features=features, tokenizer=lambda text, _: text.encode())
    if features and building:
        Path(manifest).with_name("later").rename(Path(manifest).with_name("audio"))
    mix = sf.mix(speech.by("language"), temperature=5)
    loader = sf.Loader(mix, frame_budget=12_000 if features else 120_000, rank=0, world_size=8)
    if state != "null":
        loader.load_state_dict(json.loads(state))
    next(batches := loader.stream())
    seconds, peaks = time.perf_counter() - start, [memory_mib("VmHWM"), max(privates)]
    busy = time.process_time()
    for _ in range(300):
        next(batches)
    private = memory_mib()
    late = None
    if building:
        loader.seek(len(loader) * 9 // 10)
        late = loader.state_dict()
    print(json.dumps([seconds, [*peaks, busy], private, late]))


def main(sizes: list[int], audio: bool, as_parquet: bool) -> None:
    most_seconds, most_mib = (1, 200) if audio else (2, 300)
    per_row = []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder, cache = Path(scratch), Path(scratch) / "cache"
            manifest = write_audio(folder, rows, as_parquet) if audio else write(folder, rows)
            os.environ["SHARDFEED_CACHE"] = str(cache)

            def start(state: object = None, manifest: Path = manifest) -> list:
                command = [sys.executable, __file__, "--rank", manifest, json.dumps(state)]
                return json.loads(subprocess.check_output(command))

            seconds, (peak, private, busy), _, state = start()
            per_row.append(seconds / rows)
            on_disk = sum(file.stat().st_size for file in cache.rglob("*"))
            figure(f"{rows:,} rows: first start, which builds the index", seconds, "s")
            figure("  CPU time", busy, "s")
            figure("  cores in use", busy / seconds)
            figure("  peak memory, mapped files included", peak, "MiB")
            figure("  peak private memory", private, "MiB", at_most=2048)
            figure("  index on disk", on_disk / rows, "bytes a row")
            for what, given in (("second start", None), ("resume at 90% of the epoch", state)):
                seconds, _, private, _ = start(given)
                figure(f"  {what}: first batch", seconds, "s", at_most=most_seconds)
                figure(f"  {what}: private memory", private, "MiB", at_most=most_mib)
    figure("time a row, largest over smallest", per_row[-1] / per_row[0], "x", at_most=1.25)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank(*sys.argv[2:])
    else:
        sizes = [int(word) for word in sys.argv[1:] if not word.startswith("--")]
        main(sizes or [1_000_000, 10_000_000], "--audio" in sys.argv, "--parquet" in sys.argv)
