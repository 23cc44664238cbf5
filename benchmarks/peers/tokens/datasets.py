"""Hugging Face datasets: fixed-size Arrow rows, looked up a batch or more at a time."""

import itertools
from collections.abc import Iterator

import datasets
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter
from torch.utils.data import DataLoader

from peers import Job, Loop, grid, processes
from peers.tokens import rows_at_once, widened, windows

SETTINGS = [
    *grid(format=["arrow", "numpy"], grouped=[False, True], workers=[0]),
    {"format": "arrow", "grouped": True, "workers": 2},
]


def convert(job: Job) -> None:
    with ArrowWriter(path=str(job.folder / "tokens.arrow")) as writer:
        for rows in windows(job):
            column = pa.FixedSizeListArray.from_arrays(rows.ravel(), job.seq_len + 1)
            writer.write_table(pa.table({"ids": column}))
        writer.finalize()


def start(job: Job, state: int | None, format: str, grouped: bool, workers: int) -> Loop:
    data = datasets.Dataset.from_file(str(job.folder / "tokens.arrow"))
    data = data.with_format(format, **({"dtype": np.uint16} if format == "numpy" else {}))
    size = rows_at_once(job, grouped)

    def indices(taken: int) -> Iterator[list[int]]:
        for epoch in itertools.count():
            order = np.random.default_rng(epoch).permutation(len(data))
            for first in range(taken, len(data) - size + 1, size):
                yield order[first : first + size].tolist()
            taken = 0

    def stored(found: pa.Table | dict) -> np.ndarray:
        if format == "numpy":
            return found["ids"]
        return found["ids"].combine_chunks().values.to_numpy().reshape(size, -1)

    sampler = indices((state or 0) * job.rows)
    if workers:
        fetched = DataLoader(data, None, sampler=sampler, collate_fn=stored, **processes(workers))
    else:
        fetched = (stored(data[some]) for some in sampler)
    return Loop(widened(job, fetched), lambda taken: taken)
