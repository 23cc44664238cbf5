"""Do memory, descriptors and threads stay flat over many batches, and over many loaders?

    python benchmarks/soak.py [--batches 1000000] [--loaders 1000]

Batches are small, so that a million take minutes. A leak for each shows at any size.
"""

import argparse
import gc
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import figure, memory_mib

import shardfeed as sf

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import prepare, speech, tokens

SHARDS = 48  # more than the 32 descriptors that shardfeed keeps under the limit below
OPEN_FILES = 128
LOOKS = 20
MOST_GROWTH_MIB = 4

MakeLoader = Callable[[], sf.Loader]


class Usage(NamedTuple):
    memory: float
    descriptors: int
    threads: int
    mappings: int

    @classmethod
    def now(cls) -> "Usage":
        time.sleep(0.2)  # prefetching comes to rest, and ended threads leave the table
        files, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
        maps = Path("/proc/self/maps").read_text()
        return cls(memory_mib(), files, threads, maps.count(os.environ["SHARDFEED_CACHE"]))


def token_loaders(folder: Path) -> MakeLoader:
    for name in ("web", "code"):
        (folder / name).mkdir()
    for number in range(SHARDS):
        documents = tokens.random_documents(400, 400, seed=number)
        tokens.write_bin(folder / f"web/{number}.bin", tokens.joined(documents))
    tokens.write_megatron(folder / "code/a", tokens.random_documents(4000, 400))

    def make() -> sf.Loader:
        web, code = (sf.tokens(folder / name, eos=tokens.EOS) for name in ("web", "code"))
        data = sf.mix({"web": web.windows(128), "code": code.pack(128)}, [0.7, 0.3])
        return sf.Loader(data, 4, fields="packed")

    return make


def speech_loaders(folder: Path) -> MakeLoader:
    lengths = speech.log_normal_lengths(100 * SHARDS) // 20
    clips = speech.clips(lengths, 16, ["en"] * 6 + ["de", "de", "sw"])
    manifest = speech.write_corpus(folder, clips, per_shard=100)

    def make() -> sf.Loader:
        data = sf.utterances(manifest, tokenizer=speech.byte_tokenizer)
        return sf.Loader(sf.mix(data.by("language"), temperature=5), frame_budget=175)

    return make


def masked_loaders(folder: Path) -> MakeLoader:
    """Decoded row groups, masks, a filter and a map."""
    for number in range(4):
        documents = [list(ids) for ids in tokens.random_documents(2000, 100, seed=number)]
        table = pa.table({"input_ids": documents, "labels": [[-100, *d[1:]] for d in documents]})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=500)

    def make() -> sf.Loader:
        view = sf.tokens(folder).where("length > 8").pack(128)
        tagged = view.map(lambda sample, rng: sample | {"tag": rng.integers(9)})
        return sf.Loader(sf.mix({"plain": view, "tagged": tagged}), 4, fields="hf")

    return make


def audio_loaders(folder: Path) -> MakeLoader:
    prepare.loose_corpus(folder / "clips", 2 * SHARDS)

    def make() -> sf.Loader:
        data = sf.utterances(folder / "clips", features="kaldi", tokenizer=speech.byte_tokenizer)
        return sf.Loader(data.augment(speeds=(0.9, 1, 1.1), time_masks=2), 2)

    return make


def update_loaders(folder: Path) -> MakeLoader:
    """Balanced updates, with excluded documents."""
    for name in ("web", "code"):
        tokens.write_megatron(folder / name, tokens.random_documents(8000, 200, seed=len(name)))

    def make() -> sf.Loader:
        web = sf.tokens(folder / "web").exclude(np.arange(0, 8000, 7)).pack(128, max_documents=4)
        data = sf.mix({"web": web, "code": sf.tokens(folder / "code").pack(128)})
        fields = ("packed", "document_numbers")
        return sf.Loader(data, 2, global_batch_size=16, world_size=2, rank=1, fields=fields)

    return make


def chat_loaders(folder: Path) -> MakeLoader:
    """Chats from memory, under a token budget, with a column."""
    options = {"tokenizer": prepare.byte_level_tokenizer(), "template": "none", "keep": "score"}
    rows = [
        {"prompt": "Say: ", "completion": text, "score": len(text)}
        for text in prepare.sentences(4000)
    ]

    def make() -> sf.Loader:
        view = sf.chats(rows, **options).rows(256)
        return sf.Loader(view, token_budget=512, fields=("hf", "score"))

    return make


def pair_loaders(folder: Path) -> MakeLoader:
    options = {"tokenizer": prepare.byte_level_tokenizer(), "template": "none"}
    rows = [
        {"prompt": f"{text}: ", "chosen": "a", "rejected": "b c"}
        for text in prepare.sentences(4000)
    ]

    def make() -> sf.Loader:
        view = sf.pairs(rows, **options).pack(256, share_prompt=True)
        return sf.Loader(view, 2, fields="dpo")

    return make


def packed_audio_loaders(folder: Path) -> MakeLoader:
    """FLAC clips, packed, in rooms."""
    for n in range(2 * SHARDS):
        sound = prepare.audio_bytes(prepare.tone(200 + 7 * n, 0.2), format="FLAC")
        prepare.write_files(folder / "clips", {f"{n}.flac": sound, f"{n}.txt": f"number {n}"})
    echo = prepare.audio_bytes(prepare.tone(900, 0.05) * np.linspace(1, 0, 800))
    prepare.write_files(folder / "rooms", {"hall.wav": echo})

    def make() -> sf.Loader:
        data = sf.utterances(folder / "clips", features="whisper", tokenizer=speech.byte_tokenizer)
        return sf.Loader(data.augment(rir=folder / "rooms", gain=(-6, 6)).pack(0.5), 2)

    return make


def crop_loaders(folder: Path) -> MakeLoader:
    prepare.loose_corpus(folder / "clips", SHARDS, seconds=2)
    return lambda: sf.Loader(sf.utterances(folder / "clips", transcripts=False).crop(0.2), 2)


def worker_loaders(folder: Path) -> MakeLoader:
    items = [{"ids": [n] * (1 + n % 9)} for n in range(5000)]
    return lambda: sf.Loader(sf.dataset(items), 4, workers=1)


# Each kind, and what its counts are divided by, as its batches or loaders take longer.
KINDS = {
    "tokens": (token_loaders, 1),
    "speech": (speech_loaders, 1),
    "masked and mapped tokens": (masked_loaders, 10),
    "steered updates": (update_loaders, 4),
    "chats": (chat_loaders, 10),
    "pairs": (pair_loaders, 10),
    "audio": (audio_loaders, 25),
    "packed audio": (packed_audio_loaders, 50),
    "crops": (crop_loaders, 25),
    "a dataset in a worker": (worker_loaders, 25),
}


def many_batches(make: MakeLoader) -> Iterator[object]:
    """Epoch after epoch, with a checkpoint now and then, and new weights under updates."""
    loader = make()
    while True:
        for step, batch in enumerate(loader):
            if step % 1000 == 0:
                loader.state_dict()
            if step % 1000 == 0 and loader.global_batch_size:
                loader.set_weights([1 + loader.position % 7, 4])
            yield batch


def many_loaders(make: MakeLoader) -> Iterator[object]:
    """Each opens its data anew, resumes, and is left in mid-epoch: closed, or just dropped."""
    state = make().state_dict()
    while True:
        for close in (True, False):
            loader = make()
            loader.load_state_dict(state)
            batches = [*islice(loader, 5)]
            state = loader.state_dict()
            if close:
                loader.close()
            del loader
            yield batches


def soak(what: str, work: Iterator[object], count: int) -> bool:
    """Compares the peak of the last quarter with that of the first, and so passes over swings."""
    looks, started = [], time.perf_counter()
    for _ in range(LOOKS):
        for _ in islice(work, count // LOOKS):
            pass
        looks.append(Usage.now())
    print(f"\n{count:,} {what}, in {time.perf_counter() - started:,.0f} s")
    flat = True
    for name, values in zip(Usage._fields, zip(*looks, strict=True), strict=True):
        unit, allowed = ("MiB", MOST_GROWTH_MIB) if name == "memory" else ("", 0)
        early, late = max(values[: LOOKS // 4]), max(values[-LOOKS // 4 :])
        figure(f"  growth of {name}, from {early:.4g}", late - early, unit, at_most=allowed)
        flat &= late - early <= allowed
    return flat


def soak_kind(kind: str, batches: int, loaders: int) -> bool:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard_limit))
    gc.disable()  # as many training scripts do. What needs the collector shows as a leak.
    write_data, divisor = KINDS[kind]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDFEED_CACHE"] = f"{folder}/.cache"
        make = write_data(Path(folder))
        flat = soak(f"batches of {kind}", many_batches(make), max(batches // divisor, LOOKS))
        return flat & soak(f"loaders of {kind}", many_loaders(make), max(loaders // divisor, LOOKS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1_000_000)
    parser.add_argument("--loaders", type=int, default=1_000)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    args, flat = parser.parse_args(), True
    for kind in args.only:
        # A process each: taking up memory that an earlier kind has freed would look like growth.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            flat &= process.submit(soak_kind, kind, args.batches, args.loaders).result()
    sys.exit(not flat)


if __name__ == "__main__":
    main()
