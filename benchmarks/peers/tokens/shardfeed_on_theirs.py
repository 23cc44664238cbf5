"""shardfeed, with its defaults, on the files that a peer wrote for itself."""

import shardfeed as sf
from peers import Job, Loop

SETTINGS = [{}]


def start(job: Job, state: dict | None, view: str, **options: str) -> Loop:
    """A peer's stored row holds a sample and its last target, so `rows` gives the same batches."""
    samples = getattr(sf.tokens(job.folder, **options), view)(job.seq_len)
    loader = sf.Loader(samples, job.rows, device="cpu")
    if state:
        loader.load_state_dict(state)
    return Loop(loader.stream(), lambda taken: loader.state_dict())
