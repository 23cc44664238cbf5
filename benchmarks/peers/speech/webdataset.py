"""WebDataset, on the tars as they are: a shuffle buffer, then batches from a sorted pool."""

import itertools
import os
from collections.abc import Iterator

import numpy as np
import webdataset as wds
from speech import BANDS, BUDGET

from peers import Batch, Job, Loop, grid, processes
from peers.speech import Utterance, collate, load_tokenizer

SETTINGS = [*grid(workers=[0, 1, 2], buffer=[-1]), {"workers": 2, "buffer": 1 << 20}]
SHUFFLE_BUFFER, POOL = 1000, 500  # utterances


def decode(sample: dict) -> Utterance:
    """Skips the header, which `np.load` would spend longer on than on the values."""
    stored = sample["mel.npy"]
    mel = np.frombuffer(stored, np.float16, offset=stored.index(b"\n", 10) + 1).reshape(BANDS, -1)
    return Utterance(sample["__key__"], mel, sample["txt"].decode())


def start(job: Job, state: int | None, workers: int, buffer: int) -> Loop:
    os.environ["GOPEN_BUFFER"] = str(buffer)
    tokenizer = load_tokenizer(job)

    def batched(utterances: Iterator[Utterance]) -> Iterator[Batch]:
        while pool := sorted(itertools.islice(utterances, POOL), key=lambda u: -u.mel.shape[1]):
            while pool:
                rows = BUDGET // pool[0].mel.shape[1]
                yield collate(pool[:rows], tokenizer)
                del pool[:rows]

    tars = sorted(map(str, job.corpus.glob("*.tar")))
    data = wds.WebDataset(
        tars,
        shardshuffle=len(tars),
        detshuffle=True,
        seed=0,
        select_files=lambda name: not name.endswith(".json"),
    )
    data = (
        data.compose(wds.detshuffle(SHUFFLE_BUFFER, seed=0)).map(decode).compose(batched).repeat()
    )
    loader = wds.WebLoader(data, batch_size=None, **processes(workers))
    # It keeps no state, so a resume reads again all that came before.
    return Loop(itertools.islice(loader, state, None), lambda taken: taken)
