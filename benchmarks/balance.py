"""What dealing an update's rows by attention cost gains, and what it costs.

Run: python benchmarks/balance.py [--quick]. The training part needs PyTorch and two free cores.
"""

import argparse
import contextlib
import os
import struct
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from harness import figure

import shardfeed as sf

VOCABULARY = 256


def corpus(prefix: Path, lengths: np.ndarray, filled: bool = False) -> Any:
    """A Megatron shard of uint16 documents. Unless `filled`, its ids take no room on the disk."""
    total, rng = int(lengths.sum()), np.random.default_rng(0)
    with open(f"{prefix}.bin", "wb") as file:
        rng.integers(1, VOCABULARY, total if filled else 1 << 16, np.uint16).tofile(file)
        file.truncate(2 * total)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1))
        lengths.astype("<i4").tofile(file)
        (2 * (np.cumsum(lengths) - lengths)).astype("<i8").tofile(file)
        np.arange(len(lengths) + 1, dtype="<i8").tofile(file)
    return sf.tokens(prefix)


def long_context(folder: Path, seq_len: int, rows: int, filled: bool = False) -> Any:
    """60% of the rows from long documents, and the rest from short ones. Lengths are log-normal."""
    rng, views = np.random.default_rng(0), {}
    for name, typical, share in ("long", seq_len / 3, 0.6), ("short", min(700, seq_len / 16), 0.4):
        lengths = rng.lognormal(np.log(typical), 0.9, int(rows * share * seq_len / typical / 1.5))
        lengths = lengths.astype(np.int64).clip(8, None)
        views[name] = corpus(folder / f"{name}-{seq_len}", lengths, filled).pack(seq_len)
    return sf.mix(views, {"long": 0.6, "short": 0.4})


def busy_shares(folder: Path, updates: int, ranks: int = 64, steps: int = 4) -> None:
    """Costs come from the pieces that `explain` lists, as L + L² / 49,152 for each document."""
    data = long_context(folder, 131_072, updates * ranks * steps)
    for shuffle, balance in (True, False), (True, True), ("local", False), ("local", True):
        costs = np.zeros((updates * steps, ranks))
        for rank in range(ranks):
            sizes = {"global_batch_size": ranks * steps, "rank": rank, "world_size": ranks}
            loader = sf.Loader(data, 1, shuffle=shuffle, balance=balance, prefetch=0, **sizes)
            for step in range(len(costs)):
                lengths = np.array([piece.length for piece in loader.explain(step)])
                costs[step, rank] = (lengths + lengths**2 / 49_152).sum()
        work, whole = 100 * costs.sum() / ranks, costs.reshape(updates, steps, ranks).sum(axis=1)
        judged = balance and shuffle is True
        what = f"shuffle={shuffle!r}, balance={balance}: busy share of an update"
        figure(what, work / whole.max(axis=1).sum(), "%", at_least=95 if judged else None)
        meeting = work / costs.max(axis=1).sum()
        figure("  if ranks meet at every step", meeting, "%", at_least=85 if judged else None)


def bytes_read() -> int:
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def planning_cost(folder: Path, steps: int, ranks: int = 4096, total: int = 16_384) -> None:
    data, seconds = long_context(folder, 8192, 8 * total), {}
    for balance in (False, True):
        sizes = {"global_batch_size": total, "rank": ranks // 3, "world_size": ranks}
        loader = sf.Loader(data, 1, balance=balance, prefetch=0, **sizes)
        loader.batch(0)  # builds the table of costs
        stream, read, start = loader.stream(), bytes_read(), time.process_time()
        tokens = sum(next(stream)["input_ids"].size for _ in range(steps))
        seconds[balance], read = (time.process_time() - start) / steps, bytes_read() - read
    what = f"{ranks:,} ranks, {total:,} rows an update: CPU a step"
    figure(f"{what}, plain", seconds[False] * 1e3, "ms")
    figure(f"{what}, balanced", seconds[True] * 1e3, "ms", at_most=2)
    figure("  bytes read for each byte of this rank's rows", read / (2 * tokens), "x", at_most=1.01)


def train(rank: int, folder: Path, data: Any, updates: int) -> None:
    """One of two ranks. Each update is trained with and without balance, in turn."""
    import torch
    from torch.nn import functional

    class Model(torch.nn.Module):
        def __init__(self, width: int = 64) -> None:
            super().__init__()
            self.embedding = torch.nn.Embedding(VOCABULARY, width)
            self.mixing = torch.nn.Linear(width, 3 * width)
            self.head = torch.nn.Linear(width, VOCABULARY)

        def forward(self, batch: dict[str, Any]) -> Any:
            hidden = self.embedding(batch["input_ids"])
            inputs = self.mixing(hidden)[:, None].chunk(3, dim=-1)
            attended = [
                functional.scaled_dot_product_attention(
                    *(one[:, :, start:end] for one in inputs), is_causal=True
                )
                for start, end in pairwise(batch["cu_seqlens"].tolist())
                if end > start
            ]
            logits = self.head(hidden + torch.cat(attended, dim=2)[:, 0])
            return functional.cross_entropy(logits[0], batch["targets"][0], reduction="sum")

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    cases = [(meets, balance) for meets in ("update", "step") for balance in (False, True)]
    sizes = {"global_batch_size": 8, "fields": "packed", "device": "cpu", "prefetch": 0}
    loaders = {case: sf.Loader(data, 1, balance=case[1], **sizes) for case in cases}
    seconds: Counter[tuple[str, bool]] = Counter()
    for update in range(updates + 1):
        for case, loader in loaders.items():
            batches = [next(loader.stream()) for _ in range(loader.accumulation)]
            torch.distributed.barrier()
            start = time.perf_counter()
            for batch in batches:
                alone = case[0] == "update" and batch is not batches[-1]
                with model.no_sync() if alone else contextlib.nullcontext():
                    model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds[case] += (time.perf_counter() - start) / updates * bool(update)
    for meets in ("update", "step") if rank == 0 else ():
        plain, balanced = seconds[meets, False], seconds[meets, True]
        figure(f"two ranks that meet at every {meets}: an update, plain", plain, "s")
        figure("  balanced", balanced, "s")
        figure("  speed-up", plain / balanced, "x")
    torch.distributed.destroy_process_group()


def training(folder: Path, updates: int) -> None:
    import torch

    data = long_context(folder, 8192, 400, filled=True)
    torch.multiprocessing.spawn(train, (folder, data, updates), nprocs=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer updates")
    parser.add_argument("--only", choices=["shares", "planning", "training"])
    arguments = parser.parse_args()
    parts = {
        "shares": (busy_shares, 2 if arguments.quick else 20),
        "planning": (planning_cost, 85),
        "training": (training, 1 if arguments.quick else 12),
    }
    for name, (measure, amount) in parts.items():
        if arguments.only in (None, name):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
                measure(Path(scratch), amount)
