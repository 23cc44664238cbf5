"""Grain over a hand-written source that maps the shards, so that nothing is converted."""

import numpy as np

from peers import Job, Loop
from peers.tokens import grain, windows

SETTINGS = grain.SETTINGS


class Source:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.shards = windows(job)
        self.per_shard = len(self.shards[0])

    def __reduce__(self) -> tuple:  # a worker maps the files anew
        return Source, (self.job,)

    def __len__(self) -> int:
        return len(self.shards) * self.per_shard

    def __getitem__(self, index: int) -> np.ndarray:
        shard, row = divmod(index, self.per_shard)
        return self.shards[shard][row]


def start(job: Job, state: dict | None, **settings: int) -> Loop:
    return grain.pipeline(job, state, Source(job), np.array, **settings)
