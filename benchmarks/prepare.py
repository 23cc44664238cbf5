"""`shardfeed prepare` beside the bare tokenizer, datatrove and Lhotse, and its peak memory.

    python benchmarks/prepare.py text DOCUMENTS.jsonl.gz      (with datatrove, if it is installed)
    python benchmarks/prepare.py tokenizer DOCUMENTS.jsonl.gz --tokenizer T [--megabytes N N]
    python benchmarks/prepare.py speech AUDIO_FOLDER...      (needs lhotse and librosa)
    python benchmarks/prepare.py memory DOCUMENTS.jsonl.gz AUDIO_FOLDER

The inputs are repeated up to the size that is needed. shardfeed's times run from the call to the
finished folder, the start of its workers included; the others start warm.
"""

import argparse
import contextlib
import gzip
import importlib.util
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import soundfile
from harness import figure, memory_mib, warm

import shardfeed as sf

CORES = len(os.sched_getaffinity(0))


def seconds(contenders, out, rounds, cached=()):
    """Each contender's median time. They take turns, and each finds `out` empty."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            out.mkdir()
            warm(cached)
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
            shutil.rmtree(out)
    return {name: median(values) for name, values in times.items()}


def repeated_text(source, megabytes, path):
    """Writes one gzip file of JSON lines, and returns its documents."""
    lines = (gzip.open if source.suffix == ".gz" else open)(source, "rb").read()
    copies = max(1, round(megabytes * 1e6 / len(lines)))
    path.write_bytes(gzip.compress(lines) * copies)
    return [json.loads(line)["text"] for line in lines.splitlines()] * copies


def repeated_audio(folder, hours, path):
    """Writes a manifest of the audio in a folder. Returns the files, the copies and the seconds."""
    kinds = [sorted(folder.resolve().rglob(f"*.{kind}")) for kind in ("wav", "flac", "mp3", "ogg")]
    files = next(filter(None, kinds))
    length = sum(soundfile.info(file).duration for file in files)
    copies = max(1, round(hours * 3600 / length))
    rows = [json.dumps({"audio_filepath": str(file), "text": "words"}) + "\n" for file in files]
    path.write_text("".join(rows) * copies)
    return files, copies, length * copies


def varied_text(source, megabytes):
    """Copies of the documents. Typos give each copy new words, as a word cache would meet them."""
    lines = (gzip.open if source.suffix == ".gz" else open)(source, "rb").read().splitlines()
    joined = np.frombuffer("\0".join(json.loads(line)["text"] for line in lines).encode(), np.uint8)
    letters, draw = np.flatnonzero((joined >= 97) & (joined <= 122)), np.random.default_rng(0)
    for _ in range(max(1, round(megabytes * 1e6 / len(joined)))):
        copy, typos = joined.copy(), draw.choice(letters, len(letters) // 400)
        copy[typos] = draw.integers(97, 123, len(typos))
        yield copy.tobytes().decode().split("\0")


def write_forms(folder, copies):
    """Writes the same documents in several forms. Returns the text's megabytes."""
    size = 0
    for name in ("gzip files", "one gzip file", "one plain file"):
        (folder / name).mkdir(parents=True)
    for number, texts in enumerate(copies):
        size += sum(len(one.encode()) for one in texts) / 1e6
        rows = (json.dumps({"id": str(n), "text": text}) + "\n" for n, text in enumerate(texts))
        lines = "".join(rows).encode()
        packed = gzip.compress(lines, 1)
        for name, content in [
            (f"gzip files/{number % (4 * CORES)}.jsonl.gz", packed),
            ("one gzip file/a.jsonl.gz", packed),
            ("one plain file/a.jsonl", lines),
        ]:
            with open(folder / name, "ab") as file:
                file.write(content)
    return size


def with_datatrove(inputs, tokenizer_file, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    options = {"eos_token": "<|endoftext|>", "shuffle_documents": False}
    steps = [JsonlReader(str(inputs)), DocumentTokenizer(str(out), str(tokenizer_file), **options)]
    LocalPipelineExecutor(steps, tasks=CORES, workers=CORES, logging_dir=str(out / "logs")).run()


def text(args, scratch):
    """The contenders that are built on `tokenizers` get a twentieth of the text."""
    from tokenizers import Tokenizer

    load = Tokenizer.from_file if os.path.isfile(args.tokenizer) else Tokenizer.from_pretrained
    out, tokenizer = scratch / "out", load(args.tokenizer)
    tokenizer.save(str(tokenizer_file := scratch / "tokenizer.json"))
    few = list(varied_text(args.inputs[0], args.megabytes[0] / 20))
    small = write_forms(scratch / "small", few)
    large = write_forms(scratch / "large", varied_text(args.inputs[0], args.megabytes[0]))
    tokenizer.encode_batch_fast(few[0])

    busy_cores = []

    def bare():
        start, busy = time.perf_counter(), time.process_time()
        for texts in few:
            tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        busy_cores.append((time.process_time() - busy) / (time.perf_counter() - start))

    def ours(inputs, **options):
        return lambda: sf.prepare.text(inputs, tokenizer=tokenizer_file, eos=0, out=out, **options)

    files = scratch / "small/gzip files"
    slow = {"encode_batch_fast, in memory": bare}
    slow["shardfeed with tokenizers, gzip files"] = ours(files, engine="tokenizers")
    if importlib.util.find_spec("datatrove"):
        slow["datatrove, gzip files"] = lambda: with_datatrove(files, tokenizer_file, out)
    fast = {f"shardfeed, {form.name}": ours(form) for form in sorted(scratch.glob("large/*"))}
    os.sync()
    taken = seconds(slow | fast, out, args.rounds, cached=[*scratch.glob("*/*/*.jsonl*")])
    speeds = {name: (small if name in slow else large) / taken[name] for name in taken}
    for name, speed in speeds.items():
        figure(f"{small if name in slow else large:.0f} MB, {CORES} cores: {name}", speed, "MB/s")
    figure("cores that the bare tokenizer kept busy", median(busy_cores))
    for name in fast:
        ratio = speeds[name] / next(iter(speeds.values()))
        figure(f"{name} / bare", ratio, at_least=10)

    start, busy = time.perf_counter(), time.process_time()
    ours(scratch / "large/gzip files")()
    share = (time.process_time() - busy) / (time.perf_counter() - start)
    figure("the share of a core that the driver takes, with its start", share)


def one_tokenizer(args, scratch):
    """A tokenizer.json at each size, on gzip files. The time to load it counts only for ours."""
    from tokenizers import Tokenizer

    tokenizer, few = Tokenizer.from_file(args.tokenizer), list(varied_text(args.inputs[0], 9))
    tokenizer.encode_batch_fast(few.pop())
    sizes = {"bare": sum(len(one.encode()) for texts in few for one in texts) / 1e6}
    contenders = {"bare": lambda: [tokenizer.encode_batch_fast(texts) for texts in few]}
    options = {"tokenizer": args.tokenizer, "eos": 0, "out": scratch / "out"}
    for megabytes in args.megabytes:
        folder = (args.data or scratch) / f"{megabytes:.0f}"
        if not folder.exists():
            size = write_forms(folder, varied_text(args.inputs[0], megabytes))
            (folder / "megabytes").write_text(str(size))
        sizes[megabytes] = float((folder / "megabytes").read_text())
        contenders[megabytes] = partial(sf.prepare.text, folder / "gzip files", **options)
    taken = seconds(contenders, scratch / "out", args.rounds)
    figure("encode_batch_fast, in memory", bare := sizes["bare"] / taken["bare"], "MB/s")
    for megabytes in args.megabytes:
        speed = sizes[megabytes] / taken[megabytes]
        figure(f"{sizes[megabytes]:.0f} MB, {CORES} cores: shardfeed", speed, "MB/s")
        figure("  beside the bare tokenizer", speed / bare, "times", at_least=5)


def speech(args, scratch):
    import lhotse

    out = scratch / "out"
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:

        def with_lhotse(cuts, extractor):
            return lambda: cuts.compute_and_store_features(
                extractor,
                out,
                num_jobs=CORES,
                executor=pool,
                storage_type=lhotse.NumpyFilesWriter,  # faster than its default, lilcom
                progress_bar=False,
            )

        for folder in args.inputs:
            manifest = scratch / "manifest.json"
            files, copies, length = repeated_audio(folder, args.hours, manifest)
            once = [lhotse.Recording.from_file(file).to_cut().resample(16_000) for file in files]
            many = itertools.chain.from_iterable([once] * copies)
            cuts = lhotse.CutSet.from_cuts(cut.with_id(str(n)) for n, cut in enumerate(many))
            extractors = {"WhisperFbank": lhotse.WhisperFbank(), "Fbank": lhotse.Fbank()}
            few = cuts.subset(first=4 * CORES)
            seconds({name: with_lhotse(few, one) for name, one in extractors.items()}, out, 1)
            contenders = {f"Lhotse {n}": with_lhotse(cuts, one) for n, one in extractors.items()}
            for features in ("whisper", "nemo"):
                contenders[f"shardfeed {features}"] = lambda features=features, manifest=manifest: (
                    sf.prepare.speech(manifest, features=features, out=out)
                )
            taken = seconds(contenders, out, args.rounds)
            for name, time_taken in taken.items():
                figure(
                    f"{folder.name} ({files[0].suffix}): {name}", length / time_taken, "x real time"
                )
            *theirs, whisper, nemo = taken.values()
            figure(
                "shardfeed's slower / Lhotse's faster", min(theirs) / max(whisper, nemo), at_least=1
            )


def peak_mib(*arguments):
    """The peak resident memory of the command's processes, summed."""
    command = [sys.executable, "-m", "shardfeed", "prepare", *map(str, arguments)]
    peaks = {}
    with tempfile.TemporaryDirectory() as out:
        process = psutil.Popen([*command, "--out", out], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, StopIteration):
                for one in [process, *process.children()]:
                    peaks[one.pid] = memory_mib("VmHWM", one.pid)
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command} failed")
    return sum(peaks.values())


def memory(args, scratch):
    documents, audio = args.inputs
    peaks = {"JSON lines": [], "one text file": [], "speech": []}
    for scale in (0.1, 1):
        texts = repeated_text(documents, args.megabytes[0] * scale, scratch / "in.jsonl.gz")
        (scratch / "in.txt").write_text("\n".join(texts))
        repeated_audio(audio, 10 * args.hours * scale, scratch / "in.json")
        for name, inputs in (("JSON lines", "in.jsonl.gz"), ("one text file", "in.txt")):
            peaks[name].append(peak_mib("text", scratch / inputs, "--tokenizer", args.tokenizer))
        peaks["speech"].append(peak_mib("speech", scratch / "in.json", "--features", "whisper"))
    for name, (small, large) in peaks.items():
        figure(f"{name}: peak memory", small, "MiB")
        figure(f"{name}: at ten times the input", large, "MiB")
        figure(f"{name}: ratio", large / small, at_most=1.15)


if __name__ == "__main__":
    parts = {"text": text, "tokenizer": one_tokenizer, "speech": speech, "memory": memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("inputs", nargs="+", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="or a tokenizer.json")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[300])
    parser.add_argument("--data", type=Path, help="keeps the text of `tokenizer` for later runs")
    parser.add_argument("--hours", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # as Lhotse advises for several jobs
    with tempfile.TemporaryDirectory() as scratch:
        parts[args.part](args, Path(scratch))
