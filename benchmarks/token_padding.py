"""The tokens that a model computes in an epoch of chats and of preference pairs."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import figure

import shardfeed as sf

BUDGET = 16_384


def epoch(view: object, **settings: object) -> tuple[int, int]:
    """The tokens that are not padding, and all of them."""
    with sf.Loader(view, fields="attention_mask", drop_last=False, **settings) as loader:
        masks = (batch["attention_mask"] for batch in loader)
        real, computed = np.sum([(mask.sum(), mask.size) for mask in masks], axis=0).tolist()
    return real, computed


def chats(path: Path, tokenizer: str, count: int, folder: Path) -> None:
    real = sf.chats(path, tokenizer=tokenizer, keep=["label"])
    lengths = [len(real.document(number)) for number in range(real.num_documents)]
    # Copies of a few real lengths would sort into batches with no padding at all.
    rng = np.random.default_rng(0)
    lengths = (rng.choice(lengths, count) * rng.uniform(0.9, 1.1, count)).astype(int).clip(2, 4608)
    ids = rng.integers(0, 49152, lengths.sum(), np.int32)
    rows = pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), ids)
    pq.write_table(pa.table({"input_ids": rows}), folder / "chats.parquet")
    view = sf.tokens(folder / "chats.parquet").rows(4608)
    for name, settings, most in (
        ("rows(4608)", {"batch_size": 8}, None),
        ("batches of 8, as wide as their longest row", {"batch_size": 8, "pad_multiple": 1}, None),
        (f"token_budget={BUDGET}", {"token_budget": BUDGET}, 3),
        ("the same, pad_multiple=64", {"token_budget": BUDGET, "pad_multiple": 64}, None),
    ):
        used, computed = epoch(view, **settings)
        figure(
            f"padding of {count:,} chats: {name}", 100 - 100 * used / computed, "%", at_most=most
        )


def pairs(path: Path, tokenizer: str) -> None:
    corpus = sf.pairs(path, tokenizer=tokenizer)
    rows = corpus.rows(4608)
    padded = np.mean([epoch(rows, batch_size=8, pad_multiple=1, seed=n)[1] for n in range(10)])
    figure("pairs: batches of 8, as wide as their longest row", padded, "tokens")
    for name, view, settings, least in (
        ("each in a batch of its own", rows, {"batch_size": 1, "pad_multiple": 1}, None),
        ("token_budget=9216", rows, {"token_budget": 9216}, 2.2),
        (f"token_budget={BUDGET}", rows, {"token_budget": BUDGET}, 2.2),
        ("pack(9216)", corpus.pack(9216), {"batch_size": 1}, 2.2),
        (
            "pack(9216, share_prompt=True)",
            corpus.pack(9216, share_prompt=True),
            {"batch_size": 1},
            3,
        ),
    ):
        if view.dropped_tokens:
            raise SystemExit(f"{name} leaves out some pairs, so it cannot be compared.")
        computed = epoch(view, **settings)[1]
        figure(f"pairs: {name}", computed, "tokens")
        figure("  fewer by", padded / computed, "x", at_least=least)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="conversations with a column `label`")
    parser.add_argument("pairs", type=Path, help="preference pairs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quick", action="store_true", help="2,000 chats instead of 20,000")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        chats(given.chats, given.tokenizer, 2000 if given.quick else 20_000, Path(scratch))
        pairs(given.pairs, given.tokenizer)
