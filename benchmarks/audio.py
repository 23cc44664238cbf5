"""Training straight from audio, beside Lhotse's loader and beside decoding alone.

python benchmarks/audio.py [--quick] [flac mp3 opus features segments crops kernel]

Clips are cut from the folder of audio that --speech names, or else are synthetic.
--quick tries only Lhotse's usual best setting, and takes under a minute for FLAC.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
from harness import figure, rates

import shardfeed as sf
from shardfeed import _native, audio

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.audio import speechlike
from support.speech import log_normal_lengths

RATE, BUDGET = 16_000, 30_000  # frames: 300 s a batch
CLIPS, COPIES = 150, 8  # copies are hard links, so that a sampler has enough to sort
CORES = len(os.sched_getaffinity(0))
CODECS = {"flac": ("FLAC", "PCM_16"), "mp3": ("MP3", "MPEG_LAYER_III"), "opus": ("OGG", "OPUS")}
LEADS = {"whisper": 2, "kaldi": 4, None: None}  # over Lhotse, from FLAC
PARTS = [*CODECS, "features", "segments", "crops", "kernel"]

Work = Callable[[], float]  # does some, and returns the seconds of audio


def source_samples(folder: Path | None) -> np.ndarray:
    if folder is None:
        return speechlike(600)
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".ogg", ".flac", ".wav"))
    return np.concatenate([audio.decode(path.read_bytes()) for path in paths[:60]])


def write_clips(folder: Path, samples: np.ndarray, codec: str) -> list[dict]:
    """Clips of log-normal lengths, and a manifest of them."""
    folder.mkdir()
    starts = np.random.default_rng(0).integers(0, len(samples) - 30 * RATE, CLIPS)
    frames = np.minimum(log_normal_lengths(CLIPS), 3000)

    def write(n: int) -> list[dict]:
        paths = [folder / f"u{n}-{copy}.{codec}" for copy in range(COPIES)]
        format, subtype = CODECS[codec]
        soundfile.write(
            paths[0], samples[starts[n] :][: frames[n] * 160], RATE, subtype, format=format
        )
        for path in paths[1:]:
            os.link(paths[0], path)
        facts = {"duration": frames[n] / 100, "text": "some words"}
        return [{"audio_filepath": str(path), **facts} for path in paths]

    with ThreadPoolExecutor(CORES) as pool:
        rows = [*itertools.chain(*pool.map(write, range(CLIPS)))]
    (folder / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def write_room(folder: Path) -> Path:
    """An impulse response of one second."""
    response = np.random.default_rng(0).normal(0, 0.1, RATE) * np.geomspace(1, 1e-3, RATE)
    soundfile.write(folder / "room.wav", response, RATE)
    return folder / "room.wav"


def decoding_alone(rows: list[dict]) -> Work:
    """soundfile on every core, with nothing kept."""
    paths = itertools.cycle(row["audio_filepath"] for row in rows)

    def work() -> float:
        deadline = time.perf_counter() + 0.5

        def decode(_: int) -> int:
            samples = 0
            while time.perf_counter() < deadline:
                samples += len(soundfile.read(next(paths), dtype="float32")[0])
            return samples

        with ThreadPoolExecutor(CORES) as pool:
            return sum(pool.map(decode, range(CORES))) / RATE

    return work


def steady_rate(seconds_of_batches: Iterable[float], seconds: float) -> float:
    """Times real time, once start-up is over."""
    batches, done = iter(seconds_of_batches), 0.0
    for _ in range(2 * CORES):
        next(batches)
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        done += next(batches)
    return done / elapsed


def ours(folder: Path, features: str | None, **augment: object) -> Iterator[float]:
    speech = sf.utterances(folder / "manifest.jsonl", features=features, mel_dtype="float32")
    name, unit = ("mel_lengths", 100) if features else ("audio_lengths", RATE)
    with sf.Loader(speech.augment(**augment), frame_budget=BUDGET, device="cpu") as loader:
        for batch in loader.stream():
            yield int(batch[name].sum()) / unit


def lhotses(rows: list[dict], features: str | None, workers: int, batched: bool) -> Iterator[float]:
    """Lhotse's on-the-fly strategies, under its dynamic bucketing sampler. No labels are made."""
    import lhotse
    import torch
    from lhotse.dataset import AudioSamples, DynamicBucketingSampler, OnTheFlyFeatures

    def cut(number: int, row: dict) -> lhotse.MonoCut:
        source = lhotse.AudioSource("file", [0], row["audio_filepath"])
        samples = round(row["duration"] * RATE)
        return lhotse.Recording(str(number), [source], RATE, samples, row["duration"]).to_cut()

    extractors = {"whisper": lhotse.WhisperFbank, "kaldi": lhotse.Fbank}
    strategy = (
        OnTheFlyFeatures(extractors[features](), use_batch_extract=batched)
        if features
        else AudioSamples()
    )

    class Batches(torch.utils.data.Dataset):
        def __getitem__(self, cuts: lhotse.CutSet) -> tuple:
            return strategy(cuts)

    cuts = lhotse.CutSet.from_cuts(itertools.starmap(cut, enumerate(rows)))
    sampler = DynamicBucketingSampler(cuts, max_duration=BUDGET / 100, num_buckets=15, shuffle=True)
    endless = itertools.chain.from_iterable(itertools.repeat(sampler))
    for _, lengths in torch.utils.data.DataLoader(
        Batches(), None, sampler=endless, num_workers=workers
    ):
        yield int(lengths.sum()) / (100 if features else RATE)


def throughput(folder: Path, samples: np.ndarray, codec: str, quick: bool) -> None:
    rows, seconds = write_clips(folder, samples, codec), 1.5 if quick else 2
    # In turns, because the machine's speed drifts.
    turns = [
        [rates({codec: decoding_alone(rows)}, 0.1, 1)[codec]]
        + [steady_rate(ours(folder, features), seconds / 2) for features in LEADS]
        for _ in range(3)
    ]
    bare, *own = np.median(turns, axis=0)
    figure(f"{codec}: decoding alone", bare, "x real time")
    tried = [(CORES, False)] if quick else [(CORES, False), (CORES, True), (0, False), (0, True)]
    for (features, lead), rate in zip(LEADS.items(), own, strict=True):
        name, aimed = f"{codec}, {features or 'waveforms'}", codec == "flac" and features
        figure(f"{name}: shardfeed", rate, "x real time")
        figure(f"{name}: / decoding alone", rate / bare, "x", at_least=0.9 if aimed else None)
        if features == "whisper" or codec == "flac":
            settings = tried if aimed else tried[:1]
            peer = {one: steady_rate(lhotses(rows, features, *one), seconds) for one in settings}
            (workers, batched), best = max(peer.items(), key=lambda item: item[1])
            figure(f"{name}: Lhotse, {workers} workers, batched={batched}", best, "x real time")
            figure(f"{name}: / Lhotse", rate / best, "x", at_least=lead if aimed else None)
    if codec == "flac":
        masks = {"time_masks": 10, "band_masks": 2}
        for name, options in {
            "masks": masks,
            "masks and three speeds": masks | {"speeds": (0.9, 1, 1.1)},
            "masks and noise": masks | {"noise": folder / "manifest.jsonl"},
            "masks, rooms and gain": masks | {"rir": write_room(folder), "gain": (-6, 6)},
        }.items():
            rate = steady_rate(ours(folder, "kaldi", **options), seconds)
            figure(f"flac, kaldi: shardfeed with {name}", rate, "x real time")


def per_cpu_second(contenders: dict[str, Work], rounds: int) -> dict[str, np.ndarray]:
    """Each contender's work in each round, over the CPU time of all threads. They take turns."""
    found = np.zeros((len(contenders), rounds + 1))
    for turn, (number, work) in itertools.product(
        range(rounds + 1), enumerate(contenders.values())
    ):
        start = time.process_time()
        found[number, turn] = work() / (time.process_time() - start)
    return dict(zip(contenders, found[:, 1:], strict=True))


def cost_of_features(folder: Path, samples: np.ndarray, quick: bool) -> None:
    """Epochs of a loader over FLAC, beside decoding the same files with soundfile and with ours.

    We keep a FLAC decoder of our own because it is about 1.7 times as fast as soundfile's.
    """
    rows = write_clips(folder, samples, "flac")[:: COPIES // 2]
    (folder / "some.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    seconds = sum(row["duration"] for row in rows)

    def decode() -> float:
        for row in rows:
            soundfile.read(row["audio_filepath"], dtype="float32")
        return seconds

    def epoch(features: str) -> Work:
        speech = sf.utterances(folder / "some.jsonl", features=features, mel_dtype="float32")
        # Or it would work ahead on the next epoch, in another contender's time.
        loader = sf.Loader(speech, frame_budget=BUDGET, drop_last=False, prefetch=0)
        return lambda: sum(int(batch["mel_lengths"].sum()) for batch in loader) / 100

    def decode_ourselves() -> float:
        for row in rows:
            audio.decode(Path(row["audio_filepath"]).read_bytes())
        return seconds

    contenders = {"decoding alone, soundfile": decode, "decoding alone, ours": decode_ourselves}
    contenders |= {name: epoch(name) for name in ("whisper", "kaldi")}
    found = per_cpu_second(contenders, 3 if quick else 9)
    for name, own in found.items():
        figure(f"flac, {name}", np.median(own), "s a CPU-s")
    for name in ("whisper", "kaldi"):
        for decoder, least in ("soundfile", 0.9), ("ours", None):
            ratio = np.median(found[name] / found[f"decoding alone, {decoder}"])
            figure(f"flac, {name} / decoding alone, {decoder}", ratio, "x", at_least=least)


def crops(folder: Path, samples: np.ndarray) -> None:
    """A batch of four 10 s crops of a 10-minute FLAC, beside decoding it for each."""
    folder.mkdir()
    soundfile.write(folder / "0.flac", np.resize(samples, 600 * RATE), RATE)
    for copy in (1, 2, 3):
        os.link(folder / "0.flac", folder / f"{copy}.flac")
    loader = sf.Loader(sf.utterances(folder, transcripts=False).crop(10), 4, prefetch=0)

    def whole() -> float:
        return len([soundfile.read(path, dtype="float32")[1] for path in folder.iterdir()]) / 4

    found = per_cpu_second({"crop": lambda: len([*loader]), "whole": whole}, 5)
    figure("four crops, by decoding each recording", 1 / np.median(found["whole"]), "CPU-s")
    figure("four crops, by crop(10)", 1 / np.median(found["crop"]), "CPU-s", at_most=0.05)


def segments(folder: Path, samples: np.ndarray) -> None:
    """Ten seconds from the end of an hour, beside the same ten seconds as a file."""
    folder.mkdir()
    hour = np.resize(samples, 3600 * RATE)
    soundfile.write(folder / "hour.flac", hour, RATE)
    soundfile.write(folder / "short.flac", hour[-11 * RATE : -RATE], RATE)

    def reading(name: str, **facts: float) -> Work:
        row = {"audio_filepath": f"{name}.flac", "text": "words", "duration": 10, **facts}
        (folder / f"{name}.jsonl").write_text(json.dumps(row))
        speech = sf.utterances(folder / f"{name}.jsonl")
        return lambda: len(speech[0]["audio"]) / RATE

    measured = rates({"hour": reading("hour", offset=3589), "short": reading("short")}, 0.2)
    for name, rate in measured.items():
        figure(f"ten seconds of {name}.flac", 10_000 / rate, "ms")
    figure("the first / the second", measured["short"] / measured["hour"], "x", at_most=1.5)


def kernel(samples: np.ndarray) -> None:
    for isa, features in itertools.product(
        _native.available_isas()[::-1], ("whisper", "nemo", "kaldi")
    ):
        _native.use_isa(isa)
        work = lambda: audio.log_mel(samples[: 10 * RATE], features, 80).shape[1] / 100  # noqa: B023, E731
        figure(
            f"{features} log-mels, {isa}, one core", rates({isa: work}, 0.1, 3)[isa], "x real time"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--speech", type=Path, help="a folder of real speech to cut clips from")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    samples, parts = source_samples(args.speech), args.parts or PARTS
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        for part in parts:
            if part == "kernel":
                kernel(samples)
            elif part == "features":
                cost_of_features(Path(scratch, part), samples, args.quick)
            elif part == "crops":
                crops(Path(scratch, part), samples)
            elif part == "segments":
                segments(Path(scratch, part), samples)
            else:
                throughput(Path(scratch, part), samples, part, args.quick)


if __name__ == "__main__":
    main()
