"""Mosaic Streaming: uncompressed local MDS shards, with each row as plain bytes."""

import itertools
import sys
import types

from peers import Job, Loop, endless, grid, processes
from peers.tokens import joined, rows_at_once, widened, windows

# Its image datasets import torchvision, which is not installed; nothing here uses them.
sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")
import streaming  # noqa: E402

# Iteration sleeps on threads that look `predownload` samples ahead, and that compete for the GIL.
SETTINGS = [
    *grid(grouped=[True], workers=[0, 2], predownload=[None, 8192]),
    {"grouped": False, "workers": 0, "predownload": 8192},
]


def convert(job: Job) -> None:
    with streaming.MDSWriter(out=str(job.folder), columns={"ids": "bytes"}) as writer:
        for row in itertools.chain(*windows(job)):
            writer.write({"ids": row.tobytes()})


def collate(samples: list[dict]) -> dict:
    return {"ids": joined([sample["ids"] for sample in samples])}


def start(job: Job, state: dict | None, grouped: bool, workers: int, **options: object) -> Loop:
    size = rows_at_once(job, grouped)
    data = streaming.StreamingDataset(
        local=str(job.folder), batch_size=size, shuffle=True, **options
    )
    loader = streaming.StreamingDataLoader(data, size, collate_fn=collate, **processes(workers))
    if state:
        loader.load_state_dict(state)
    fetched = (batch["ids"] for batch in endless(loader))
    return Loop(widened(job, fetched), lambda taken: loader.state_dict())
