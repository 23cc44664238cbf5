"""What user code costs: a slow map beside a busy training loop, and `sf.dataset` beside PyTorch."""

import itertools
import os
import tempfile
from pathlib import Path
from statistics import median
from time import process_time

import datasets
import numpy as np
import torch
from harness import figure, rates
from token_data import EOS, write_shards
from training_thread import stretch

import shardfeed as sf

ROWS, MAP_SECONDS, STEP_SECONDS = 8, 0.005, 0.05


def slow_map(sample: dict, rng: np.random.Generator) -> dict:
    end = process_time() + MAP_SECONDS / ROWS
    while process_time() < end:
        sum(number for number in range(200))
    return sample


def beside_a_busy_loop(folder: Path) -> None:
    view = sf.tokens(write_shards(folder, 2, 1 << 22), eos=EOS).windows(2048).map(slow_map)
    for workers in (0, 1):
        with sf.Loader(view, ROWS, workers=workers, device="cpu") as loader:
            batches, slowed = loader.stream(), []
            stretch(batches, [], STEP_SECONDS, 10)
            for _ in range(7):
                alone = stretch(itertools.repeat(None), [], STEP_SECONDS, 10)
                slowed.append(1 - stretch(batches, [], STEP_SECONDS, 20) / alone)
        what = f"a 5 ms map, 20 batches a second, workers={workers}: the loop slows by"
        figure(what, 100 * median(slowed), "%", at_most=5 if workers else None)


class Computed:
    """Samples that each take some NumPy work, as decoding would."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> dict:
        return {"x": np.random.default_rng(index).random(self._shape, np.float32), "label": index}


def beside_a_dataloader(name: str, items: object, workers: int) -> None:
    ours = sf.Loader(sf.dataset(items), 32, workers=workers, device="cpu")
    theirs = torch.utils.data.DataLoader(
        items, 32, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    streams = {
        "ours": ours.stream(),
        "theirs": itertools.chain.from_iterable(itertools.repeat(theirs)),
    }
    with ours:
        for stream in streams.values():  # until every worker has started
            for _ in range(100):
                next(stream)
        draw = {key: lambda s=stream: len(next(s)["label"]) for key, stream in streams.items()}
        measured = rates(draw, seconds=0.6, rounds=3)
    what = f"{name}, workers={workers}: {measured['ours']:,.0f} samples/s, of a DataLoader's"
    figure(what, measured["ours"] / measured["theirs"], "x", at_least=0.9)


def main(folder: Path) -> None:
    beside_a_busy_loop(folder / "tokens")
    ids = np.random.default_rng(0).integers(50_000, size=(20_000, 512))
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"ids": ids, "label": ids[:, 0]}).save_to_disk(folder / "table")
    contenders = {
        "Hugging Face, 512 ids": datasets.load_from_disk(folder / "table").with_format("torch"),
        "4 kB arrays": Computed((1024,)),
        "600 kB arrays": Computed((3, 224, 224)),
    }
    for (name, items), workers in itertools.product(contenders.items(), (0, 1, 2)):
        beside_a_dataloader(name, items, workers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        main(Path(scratch))
