"""Zephon. It has no format of its own, and is fastest on LitData's chunks."""

import numpy as np
import zephon

from peers import Job, Loop, grid
from peers.tokens import rows_at_once, widened, windows

SETTINGS = [
    *grid(grouped=[True], runner=[None, "inline"]),
    {"grouped": False, "runner": "inline"},
]


def start(job: Job, state: dict | None, grouped: bool, runner: str | None) -> Loop:
    source = zephon.StaticMixtureWorkSource(
        [zephon.Dataset.from_path("tokens", str(job.folder))],
        {"tokens": 1.0},
        chunk_size=min(16384, sum(map(len, windows(job)))),  # its default, where that fits
        shuffle_within_shard=True,
        shuffle_block_size="global",
        exhausted_policy="repeat",
    )
    pipeline = zephon.Pipeline(source).batch(rows_at_once(job, grouped)).options(runner=runner)
    if state:
        pipeline.restore(state)
    fetched = (np.array([record.payload for record in batch.records]) for batch in pipeline)
    return Loop(widened(job, fetched), lambda taken: pipeline.checkpoint())
