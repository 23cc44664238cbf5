"""LitData: its loader for tokens, over uncompressed local chunks."""

import itertools

import litdata
import numpy as np
from litdata.streaming import Cache, TokensLoader

from peers import Job, Loop, endless, grid, processes
from peers.tokens import rows_at_once, widened, windows

SETTINGS = [
    *grid(grouped=[False, True], workers=[0], item_shuffle_window=["auto"]),
    {"grouped": True, "workers": 2, "item_shuffle_window": "auto"},
    {"grouped": True, "workers": 0, "item_shuffle_window": "full"},
]


def convert(job: Job) -> None:
    # The writer under `litdata.optimize`, without the seconds that its processes take to start.
    cache = Cache(str(job.folder), chunk_bytes="64MB", item_loader=TokensLoader())
    for number, row in enumerate(itertools.chain(*windows(job))):
        cache[number] = row
    cache.done()
    cache.merge()


def start(job: Job, state: dict | None, grouped: bool, workers: int, **options: str) -> Loop:
    data = litdata.StreamingDataset(
        str(job.folder), item_loader=TokensLoader(job.seq_len + 1), shuffle=True, **options
    )
    loader = litdata.StreamingDataLoader(
        data, batch_size=rows_at_once(job, grouped), collate_fn=np.array, **processes(workers)
    )
    if state:
        loader.load_state_dict(state)
    return Loop(widened(job, endless(loader)), lambda taken: loader.state_dict())
