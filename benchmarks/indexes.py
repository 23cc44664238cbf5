"""What checking indexes costs at a start, and whether it finds flipped bits.

python benchmarks/indexes.py [GB] [FLIPS]    (by default 2 and 1,000, which take a minute or two)
"""

import os
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import figure
from token_data import EOS, write_shards

import shardfeed as sf
from shardfeed.discovery.patterns import find
from shardfeed.storage import indexes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import speech


def starts(folder: Path, gigabytes: float) -> None:
    [found] = find(write_shards(folder / "large", 1, 1000))
    piece = np.arange(1_000_000)

    def build(writer: indexes.IndexWriter) -> None:
        for _ in range(int(gigabytes * 1e9) // piece.nbytes):
            writer.append("starts", piece)

    def start(what: str, **target: float) -> Path:
        began = time.perf_counter()
        index = indexes.cached_index("large-1", found.files, None, build)
        figure(f"an index of {gigabytes:g} GB: {what}", time.perf_counter() - began, "s", **target)
        return index.folder

    array = start("written") / "arrays"
    start("a warm start", at_most=1)
    os.utime(array)
    start("a start after its file was touched")
    indexes.clear_cached()


def flips(folder: Path, count: int) -> None:
    """Each trial flips one bit of one cached or published file, and then reads an epoch."""
    shards = write_shards(folder / "data", 2, 40_000)
    manifest = speech.write_corpus(folder / "data" / "mel", speech.clips(range(5, 25)), 10)

    def epoch(of_speech: bool) -> list[bytes]:
        data = sf.utterances(manifest) if of_speech else sf.tokens(shards, eos=EOS).pack(512)
        with sf.Loader(data, 32, drop_last=False, prefetch=0) as loader:
            return [np.asarray(value).tobytes() for batch in loader for value in batch.values()]

    with indexes.publishing():
        right = [epoch(False), epoch(True)]
    rng, wrong = np.random.default_rng(0), 0
    for trial in range(count):
        is_published, of_speech = bool(trial % 2), trial % 4 >= 2
        epoch(of_speech)
        root = manifest.parent if of_speech else shards[0].parent
        cached = [
            Path(one.path) for one in indexes.list_cached() if Path(one.covers).parent == root
        ]
        files = (
            [*root.glob(".shardfeed/*")]
            if is_published
            else [f for one in cached for f in one.iterdir()]
        )
        path = rng.choice(sorted(one for one in files if one.stat().st_size))
        content = np.fromfile(path, np.uint8)
        place = rng.integers(len(content))
        with open(path, "r+b") as file:
            os.pwrite(file.fileno(), bytes([content[place] ^ 1 << rng.integers(8)]), place)
        if is_published:
            for one in cached:
                shutil.rmtree(one)
        wrong += epoch(of_speech) != right[of_speech]
        if is_published:
            content.tofile(path)
    figure(f"wrong epochs in {count:,} trials with a flipped bit", wrong, at_most=0)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*is damaged")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        starts(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 2)
        flips(Path(scratch), int(sys.argv[2]) if sys.argv[2:] else 1000)
