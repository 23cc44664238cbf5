"""Token batches against hand-written loops: warm, shuffled, 32 x 2048, to torch."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from harness import figure, rates
from token_data import EOS, link_with_masks, write_shards

import shardfeed as sf

ROWS, SEQ_LEN = 32, 2048
SHARDS, SHARD_TOKENS = 8, 1 << 25  # 512 MiB, far more than a processor's caches


class Windows(torch.utils.data.Dataset):
    """Memory-mapped windows with document fields, vectorised as far as a sample allows."""

    def __init__(self, paths: list[Path]) -> None:
        self.shards = [np.asarray(np.memmap(path, np.uint16, "r")) for path in paths]
        self.per_shard = (SHARD_TOKENS - 1) // SEQ_LEN
        self.columns = np.arange(SEQ_LEN)

    def __len__(self) -> int:
        return len(self.shards) * self.per_shard

    def stored(self, index: int) -> np.ndarray:
        shard, window = divmod(index, self.per_shard)
        return self.shards[shard][window * SEQ_LEN : (window + 1) * SEQ_LEN + 1]

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        stored = self.stored(index)
        edges = np.concatenate(([0], np.flatnonzero(stored[:-2] == EOS) + 1, [SEQ_LEN]))
        lengths = edges[1:] - edges[:-1]
        tokens = stored.astype(np.int64)
        return tokens[:-1], tokens[1:], self.columns - np.repeat(edges[:-1], lengths), lengths


def collate(samples: list[tuple[np.ndarray, ...]]) -> dict:
    inputs, targets, positions, lengths = zip(*samples, strict=True)
    flat = np.concatenate([[0], *lengths])
    return {
        "input_ids": torch.from_numpy(np.stack(inputs)),
        "targets": torch.from_numpy(np.stack(targets)),
        "position_ids": torch.from_numpy(np.stack(positions)),
        "cu_seqlens": torch.from_numpy(flat.cumsum(dtype=np.int32)),
        "max_seqlen": int(flat.max()),
    }


def dataloader(data: Windows, workers: int) -> Iterator[dict]:
    loader = torch.utils.data.DataLoader(
        data,
        ROWS,
        shuffle=True,
        drop_last=True,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    while True:
        yield from loader


def numpy_loop(data: Windows) -> Iterator[dict]:
    """The least that a loop can do: copy rows into the same two arrays, over and over."""
    inputs, targets = np.empty((2, ROWS, SEQ_LEN), np.int64)
    batch = {"input_ids": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}
    order = np.random.default_rng(0).permutation(len(data))
    steps = order[: len(order) // ROWS * ROWS].reshape(-1, ROWS).tolist()
    while True:
        for step in steps:
            for row, index in enumerate(step):
                stored = data.stored(index)
                inputs[row], targets[row] = stored[:-1], stored[1:]
            yield batch


def ours(view: object, fields: str, **settings: int) -> Iterator[dict]:
    return sf.Loader(view, ROWS, fields=fields, device="cpu", **settings).stream()


def draw(batches: Iterable[dict]) -> Callable[[], float]:
    return lambda: sum(ROWS * SEQ_LEN for _ in islice(batches, 16)) / 1e6


def main(folder: Path) -> None:
    paths = write_shards(folder / "data", SHARDS, SHARD_TOKENS)
    data = Windows(paths)
    corpus = sf.tokens(folder / "data", eos=EOS)
    windows, pack = corpus.windows(SEQ_LEN), corpus.pack(SEQ_LEN)
    paths += link_with_masks(paths, folder / "masked")
    masked = sf.tokens(folder / "masked", mask=True).pack(SEQ_LEN, too_long="split")

    first = sf.Loader(windows, ROWS, fields="packed", shuffle=False).batch(0)
    for key, value in collate([data[index] for index in range(ROWS)]).items():
        if not np.array_equal(value, first[key]):
            raise SystemExit(f"The contenders disagree on {key}.")

    contenders = {
        "windows, lm": ours(windows, "lm"),
        "windows, lm, no thread": ours(windows, "lm", prefetch=0),
        "windows, packed": ours(windows, "packed"),
        "windows, hf": ours(windows, "hf"),
        "pack, lm": ours(pack, "lm"),
        "pack, packed": ours(pack, "packed"),
        "pack, hf": ours(pack, "hf"),
        "masked pack, lm": ours(masked, "lm"),
        "masked pack, hf": ours(masked, "hf"),
        "NumPy loop, lm": numpy_loop(data),
        "DataLoader, packed, 0 workers": dataloader(data, 0),
        "DataLoader, packed, 2 workers": dataloader(data, 2),
    }
    rate = rates({name: draw(batches) for name, batches in contenders.items()}, 0.3, cached=paths)
    for name, value in rate.items():
        figure(name, value, "M tokens/s")
    by_hand = max(value for name, value in rate.items() if name.startswith("DataLoader"))
    figure("packed / the better DataLoader", rate["windows, packed"] / by_hand, "x", at_least=10)
    figure("lm / the NumPy loop", rate["windows, lm"] / rate["NumPy loop, lm"], "x", at_least=0.8)
    for fields in ("lm", "packed"):
        ratio = rate[f"pack, {fields}"] / rate[f"windows, {fields}"]
        figure(f"pack / windows, {fields}", ratio, "x", at_least=0.7)
    for fields in ("lm", "hf"):
        ratio = rate[f"masked pack, {fields}"] / rate[f"pack, {fields}"]
        figure(f"masked / unmasked pack, {fields}", ratio, "x", at_least=0.7)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        main(Path(scratch))
