"""shardfeed, with its defaults, on the shards as they are."""

from token_data import EOS

import shardfeed as sf
from peers import Job, Loop

SETTINGS = [{}]


def start(job: Job, state: dict | None, fields: str) -> Loop:
    windows = sf.tokens(job.corpus, eos=EOS).windows(job.seq_len)
    loader = sf.Loader(windows, job.rows, fields=fields, device="cpu")
    if state:
        loader.load_state_dict(state)
    return Loop(loader.stream(), lambda taken: loader.state_dict())
