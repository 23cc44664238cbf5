"""What a column with an entry a token costs, and ten million excluded documents: 32 x 2048."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import figure, rates
from token_data import EOS, write_shards

import shardfeed as sf

ROWS, SEQ_LEN = 32, 2048


def draw(view: object, fields: object = "packed") -> Callable[[], float]:
    batches = sf.Loader(view, ROWS, fields=fields).stream()
    return lambda: sum(ROWS * SEQ_LEN for _ in islice(batches, 16)) / 1e6


def column(folder: Path, documents: int) -> None:
    rng, path = np.random.default_rng(0), folder / "weights.arrow"
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "weights": pa.list_(pa.float32())})
    with pa.ipc.new_stream(path, schema) as writer:
        for _ in range(documents // 1000):
            ends = np.cumsum([0, *rng.lognormal(6.6, 0.9, 1000).astype(int) + 1], dtype=np.int32)
            values = rng.integers(0, EOS, ends[-1], np.int32), rng.random(ends[-1], np.float32)
            lists = [pa.ListArray.from_arrays(ends, one) for one in values]
            writer.write_batch(pa.record_batch(lists, schema=schema))
    view = sf.tokens(path).pack(SEQ_LEN)
    contenders = {
        "packed": draw(view),
        "packed, and float32 weights": draw(view, ("packed", "weights")),
        "packed, and document_numbers": draw(view, ("packed", "document_numbers")),
    }
    rate = rates(contenders, 0.3, cached=[path])
    for name, value in rate.items():
        figure(name, value, "M tokens/s")
    ratio = rate["packed, and float32 weights"] / rate["packed"]
    figure("with the column / without", ratio, "x", at_least=0.5)


def excluded(folder: Path, count: int) -> None:
    """One document in five is excluded. The shards are links to a few, whose pages are cached."""
    rng, paths = np.random.default_rng(0), write_shards(folder / "real", 4, 1 << 25)
    each = sf.tokens(paths, eos=EOS).num_documents // len(paths)
    (folder / "links").mkdir()
    for number in range(5 * count // each):
        (folder / f"links/{number}.bin").hardlink_to(paths[number % len(paths)])
    corpus = sf.tokens(folder / "links", eos=EOS)
    numbers = rng.permutation(corpus.num_documents)[:count]
    start = time.perf_counter()
    cleaned = corpus.exclude(numbers)
    cleaned.windows(SEQ_LEN)[0]
    figure(f"excluding {count:,} documents, to a first sample", time.perf_counter() - start, "s")
    for view in ("windows", "pack"):
        both = {"none": corpus, "some": cleaned}
        contenders = {name: draw(getattr(one, view)(SEQ_LEN)) for name, one in both.items()}
        rate = rates(contenders, 0.5, cached=paths)
        figure(f"{view}, none excluded", rate["none"], "M tokens/s")
        figure(f"{view}, {count:,} excluded", rate["some"], "M tokens/s")
        figure("  with / without", rate["some"] / rate["none"], "x", at_least=0.9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the data")
    share = 10 if parser.parse_args().quick else 1
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
        column(Path(scratch), 60_000 // share)
        excluded(Path(scratch), 10_000_000 // share)
