"""Speech batches a second, beside a hand-written loader and beside merely reading the bytes.

python benchmarks/speech.py    (writes 0.8 GB of mel tars to a temporary folder)
"""

import io
import itertools
import os
import random
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import tokenizers
import torch
from harness import evict, figure, rates

import shardfeed as sf
from shardfeed import _native

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.speech import Clip, byte_tokenizer, log_normal_lengths, write_corpus, write_folder

UTTERANCES, BANDS, BUDGET = 4000, 128, 120_000
CORES = len(os.sched_getaffinity(0))


def make_clips() -> list[Clip]:
    """Noise of realistic lengths, with two and a half words a second."""
    noise = np.random.default_rng(0).normal(-6, 3, (BANDS, 3500)).astype(np.float16)
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    return [
        Clip(f"u{n}", noise[:, :frames], " ".join(words[n % 1000 :][: 1 + frames // 40]))
        for n, frames in enumerate(log_normal_lengths(UTTERANCES))
    ]


def make_tokenizer(clips: list[Clip]) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1000,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),  # as GPT-2 and Whisper
        show_progress=False,
    )
    tokenizer.train_from_iterator((clip.transcript for clip in clips), trainer)
    return tokenizer


class Streamed(torch.utils.data.IterableDataset):
    """The usual script, with care: it streams tars, and batches a sorted pool under the budget."""

    def __init__(self, manifest: Path, tokenizer: tokenizers.Tokenizer) -> None:
        rows = pq.read_table(manifest).to_pylist()
        self.transcripts = {row["segment_id"]: row["transcript"] for row in rows}
        self.tars = sorted(manifest.parent.glob("*.tar"))
        self.tokenizer = tokenizer

    def utterances(self) -> Iterator[tuple[np.ndarray, list[int]]]:
        worker = torch.utils.data.get_worker_info()
        for path in itertools.cycle(
            self.tars[worker.id :: worker.num_workers] if worker else self.tars
        ):
            with tarfile.open(path) as tar:
                for member in tar:
                    if member.name.endswith(".mel.npy"):
                        mel = np.load(io.BytesIO(tar.extractfile(member).read())).astype(np.float32)
                        mel -= mel.mean(1, keepdims=True)
                        mel /= np.maximum(np.sqrt(np.square(mel).mean(1, keepdims=True)), 1e-5)
                        text = self.transcripts[member.name.removesuffix(".mel.npy")]
                        yield mel.astype(np.float16), self.tokenizer.encode(text).ids

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        utterances = self.utterances()
        while pool := sorted(itertools.islice(utterances, 500), key=lambda u: -u[0].shape[1]):
            while pool:
                rows = BUDGET // pool[0][0].shape[1]
                (mels, texts), pool = zip(*pool[:rows], strict=True), pool[rows:]
                mel = np.zeros((len(mels), *mels[0].shape), np.float16)
                labels = np.full((len(mels), max(map(len, texts))), -100)
                for row, (own, ids) in enumerate(zip(mels, texts, strict=True)):
                    mel[row, :, : own.shape[1]], labels[row, : len(ids)] = own, ids
                lengths = np.array([own.shape[1] for own in mels])
                yield {"mel": mel, "mel_lengths": lengths, "labels": labels}


def epoch_of(loader) -> Callable[[], float]:
    """Takes an epoch's frames at a call, so that batches read ahead between turns count little."""
    batches = iter(loader)
    total = log_normal_lengths(UTTERANCES).sum()

    def work() -> float:
        frames = 0
        while frames < total:
            frames += int(next(batches)["mel_lengths"].sum())
        return frames

    return work


def bare_read(folder: Path, threads: int) -> Callable[[], float]:
    """`pread` of every spectrogram, in shuffled order, each thread into one small buffer."""
    members = []
    for path in folder.glob("*.tar"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        with tarfile.open(path) as tar:
            members += [
                (descriptor, m.offset_data + 128, m.size - 128) for m in tar if "mel" in m.name
            ]
    random.Random(0).shuffle(members)
    pool = ThreadPoolExecutor(threads)

    def read(first: int) -> float:
        buffer = memoryview(bytearray(2 * BANDS * 3500))
        done = sum(os.preadv(fd, [buffer[:size]], at) for fd, at, size in members[first::threads])
        return done / (2 * BANDS)

    return lambda: sum(pool.map(read, range(threads)))


def main(folder: Path) -> None:
    os.environ["SHARDFEED_CACHE"] = str(folder / "cache")
    clips = make_clips()
    tokenizer, manifest = make_tokenizer(clips), write_corpus(folder / "tars", clips, 500)

    def ours(path: Path = manifest, threads=None, fields=None, **options) -> Callable[[], float]:
        speech = sf.utterances(path, **{"tokenizer": byte_tokenizer, "max_tokens": 9999, **options})
        loader = sf.Loader(
            speech, frame_budget=BUDGET, fields=fields, device="cpu", threads=threads
        )
        return epoch_of(loader.stream())

    def script(workers: int) -> Callable[[], float]:
        data = Streamed(manifest, tokenizer)
        return epoch_of(torch.utils.data.DataLoader(data, None, num_workers=workers))

    def report(contenders: dict[str, Callable[[], float]], rounds: int = 5) -> dict[str, float]:
        measured = rates(contenders, rounds=rounds, cached=list(manifest.parent.glob("*.tar")))
        for name, rate in measured.items():
            figure(name, rate / 1e6, "M frames/s")
        return measured

    # Each is alone in its turn: a DataLoader's workers would go on into the next one's.
    scripts = [report({f"tarfile + NumPy, {n} workers": script(n)}, rounds=2) for n in (0, 2)]
    reads = {f"bare read, {n} of {CORES} cores": bare_read(manifest.parent, n) for n in (1, CORES)}
    loaders = {
        "shardfeed, byte tokenizer": ours(),
        "shardfeed, BPE tokenizer": ours(tokenizer=tokenizer),
    }
    measured = report(loaders | reads)
    best_script = max(rate for one in scripts for rate in one.values())
    best_read = max(measured[name] for name in reads)
    for name in loaders:
        figure(f"{name} / the faster bare read", measured[name] / best_read, "x", at_least=0.5)
    with_bpe = measured["shardfeed, BPE tokenizer"]
    figure("shardfeed / the faster script, both with BPE", with_bpe / best_script, "x", at_least=12)
    report({"BPE labels alone": ours(tokenizer=tokenizer, fields=("labels", "mel_lengths"))}, 3)

    loose = write_folder(folder / "loose", clips)
    report(
        {
            "shardfeed, threads=0": ours(threads=0),
            "shardfeed, whisper": ours(normalize="whisper"),
            "shardfeed, float32 batches": ours(mel_dtype="float32"),
            "shardfeed, extracted folder": ours(loose),
        },
        rounds=3,
    )
    _native.use_isa("portable")
    report({"shardfeed, portable kernel": ours()}, rounds=3)
    _native.use_isa(_native.available_isas()[0])

    def cold(work: Callable[[], Callable[[], float]]) -> Callable[[], float]:
        def run() -> float:
            evict(manifest.parent.glob("*.tar"))
            return work()()

        return run

    deep_read = bare_read(manifest.parent, 32)
    report(
        {"cold: shardfeed": cold(ours), "cold: bare read, 32 threads": cold(lambda: deep_read)}, 2
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
