"""Holds batches to the clips that the corpus was written from, normalised in float64."""

import numpy as np
import pyarrow.parquet as pq
import torch
from speech import BUDGET, make_clips

from peers import Batch, Job
from peers.speech import load_tokenizer
from support.speech import reference

CHECKED_ROWS = 16  # of each batch, spread over it


def amount(batch: Batch) -> int:
    return int(batch["mel_lengths"].sum())


def late_step(job: Job) -> int:
    """About 90% of the way through an epoch, if nothing is padded."""
    seconds = pq.read_table(job.corpus / "manifest.parquet")["duration_s"].to_numpy().sum()
    return int(0.9 * 100 * seconds / BUDGET)


checked_steps = late_step


def identity(batch: Batch) -> list[str]:
    return batch["utterance_ids"]


class Judge:
    def __init__(self, job: Job, settings: dict) -> None:
        count = pq.read_metadata(job.corpus / "manifest.parquet").num_rows
        self.clips = {clip.id: (n / count, clip) for n, clip in enumerate(make_clips()[:count])}
        self.tokenizer = load_tokenizer(job)

    def places(self, batch: Batch) -> list[float]:
        """Where each row lies in the corpus, from 0 to 1. Raises if anything is wrong."""
        places, clips = zip(*map(self.clips.get, batch["utterance_ids"]), strict=True)
        rows, _, width = batch["mel"].shape
        if batch["mel"].dtype != torch.float16 or batch["labels"].dtype != torch.int64:
            raise ValueError("mel is not a float16 tensor, or labels not an int64 one")
        if batch["mel_lengths"].tolist() != [clip.mel.shape[1] for clip in clips]:
            raise ValueError("the lengths are not the clips'")
        for row in range(0, rows, -(-rows // CHECKED_ROWS)):
            expected = reference(clips[row].mel, "per_bin", width)
            if not np.allclose(batch["mel"][row].numpy(), expected, rtol=2e-3, atol=2e-3):
                raise ValueError(f"the spectrogram of {clips[row].id} is wrong")
            labels = batch["labels"][row]
            if labels[labels != -100].tolist() != self.tokenizer.encode(clips[row].transcript).ids:
                raise ValueError(f"the labels of {clips[row].id} are wrong")
        return list(places)
