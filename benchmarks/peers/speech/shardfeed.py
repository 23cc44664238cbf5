"""shardfeed, with its defaults, on the tars as they are."""

import os

from speech import BUDGET

import shardfeed as sf
from peers import Job, Loop
from peers.speech import load_tokenizer

SETTINGS = [{}]


def convert(job: Job) -> None:
    """Only builds the index, which a first start would do by itself."""
    next(start(job, None).batches)


def start(job: Job, state: dict | None, budget: int = BUDGET) -> Loop:
    os.environ["SHARDFEED_CACHE"] = str(job.folder)
    speech = sf.utterances(job.corpus / "manifest.parquet", tokenizer=load_tokenizer(job))
    fields = ("mel", "mel_lengths", "labels", "utterance_ids")
    loader = sf.Loader(speech, frame_budget=budget, fields=fields, device="cpu")
    if state:
        loader.load_state_dict(state)
    return Loop(loader.stream(), lambda taken: loader.state_dict())
