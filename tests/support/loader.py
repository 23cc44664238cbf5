"""Small datasets, and ways to watch a run across its ranks."""

import json

import numpy as np

import shardfeed as sf
from support.tokens import write_counting

SEQ_LEN = 4
IDS = ("lm", "source_ids", "sample_ids")


def counting(folder, *samples):
    """Windows over shards with so many samples each."""
    return sf.tokens(write_counting(folder, [SEQ_LEN * n + 1 for n in samples])).windows(SEQ_LEN)


class Numbers:
    """So many items, each a dict with its number."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"number": index}


def sized(size, **settings):
    """A dataset of any size that needs no file."""
    return sf.dataset(Numbers(size), **settings)


def ranks(data, world_size, batch_size=None, *, state=None, remix=False, **settings):
    """A loader for each rank. The state goes through JSON, as a checkpoint might."""
    settings = {"fields": ("source_ids", "sample_ids"), "prefetch": 0, **settings}
    loaders = [
        sf.Loader(data, batch_size, rank=rank, world_size=world_size, **settings)
        for rank in range(world_size)
    ]
    if state is not None:
        for loader in loaders:
            loader.load_state_dict(json.loads(json.dumps(state)), remix=remix)
    return loaders


def pairs(*batches):
    """The (source, sample) of each real row."""
    return [
        (int(source), int(sample))
        for batch in batches
        for source, sample in zip(batch["source_ids"], batch["sample_ids"], strict=True)
        if sample >= 0
    ]


def streamed(loaders, steps):
    """The samples of the next steps, in rank order."""
    streams = [loader.stream() for loader in loaders]
    return pairs(*(next(stream) for _ in range(steps) for stream in streams))


def looped(loaders):
    """The samples of one loop on each rank. It fails if the loops differ in length."""
    return pairs(*(batch for step in zip(*loaders, strict=True) for batch in step))


def common_state(loaders):
    state, *others = (loader.state_dict() for loader in loaders)
    assert all(other == state for other in others)
    return state


def as_version_2(state):
    """A state without what version 3 appends to it."""
    sources, phases = [one[:6] for one in state["sources"]], [one[:4] for one in state["phases"]]
    kept = {"version": 2, "sources": sources, "phases": phases, "origin": state["origin"][:4]}
    return state | kept


def as_version_1(state):
    """A state without what later versions append to it, or keep of the time before a remix."""
    phases = [phase[:4] for phase in state["phases"] if phase[0] >= state["remixed_at"]]
    sources = [source[:3] for source in state["sources"]]
    kept = {"version": 1, "sources": sources, "phases": phases, "origin": state["origin"][:2]}
    return state | kept


def assert_same_batch(got, expected):
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(got[key], value, err_msg=key)
