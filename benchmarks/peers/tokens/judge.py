"""Finds batches' rows in the corpus, which shows both that they are right and how they mix."""

import numpy as np
import torch
from token_data import EOS

from peers import Batch, Job
from peers.tokens import GROUP_TOKENS, shards

STRIDE = 32  # four tokens at each such place are a key
FINDABLE = STRIDE + 3  # any stretch this long holds one
CHECKED_TOKENS = 1 << 24


def amount(batch: Batch) -> int:
    return batch["input_ids"].numel()


def late_step(job: Job) -> int:
    """About 90% of the way through an epoch, and between two grouped look-ups."""
    groups = int(0.9 * sum(map(len, shards(job)))) // GROUP_TOKENS
    return groups * GROUP_TOKENS // (job.rows * job.seq_len)


def checked_steps(job: Job) -> int:
    return min(late_step(job), CHECKED_TOKENS // (job.rows * job.seq_len))


def identity(batch: Batch) -> bytes:
    return batch["input_ids"].numpy().tobytes()


class Judge:
    def __init__(self, job: Job, settings: dict) -> None:
        self.shape = (job.rows, job.seq_len)
        self.needs_positions = settings.get("positions") or settings.get("fields") == "packed"
        self.corpus = np.concatenate(shards(job))
        keys = self.corpus.view(np.uint64)[:: STRIDE // 4]
        saved = job.corpus.with_suffix(".npy")  # each check has a process of its own
        if not saved.exists():
            np.save(saved, [order := np.argsort(keys).astype(np.uint64), keys[order]])
        self.order, self.keys = np.load(saved)

    def places(self, batch: Batch) -> list[float]:
        """Where each row lies in the corpus, from 0 to 1. Raises if anything is wrong."""
        for key in ("input_ids", "targets"):
            if batch[key].dtype != torch.int64 or batch[key].shape != self.shape:
                raise ValueError(f"{key} is not an int64 tensor of the batch's shape")
        inputs, targets = batch["input_ids"].numpy(), batch["targets"].numpy()
        if not np.array_equal(inputs[:, 1:], targets[:, :-1]):
            raise ValueError("the targets are not the next tokens")
        if self.needs_positions:
            columns = np.arange(inputs.shape[1])
            starts = np.where(np.roll(inputs, 1, axis=1) == EOS, columns, 0)
            if not np.array_equal(
                batch["position_ids"], columns - np.maximum.accumulate(starts, 1)
            ):
                raise ValueError("the position ids do not follow the documents")
        return [self._place(row) / len(self.corpus) for row in np.c_[inputs, targets[:, -1]]]

    def _place(self, row: np.ndarray) -> int:
        if (place := self._find(row)) is not None:
            return place
        # Megatron shuffles the documents before it cuts rows, so each is looked for by itself.
        pieces = np.split(row, np.flatnonzero(row == EOS) + 1)
        places = [self._find(piece) for piece in pieces if len(piece) >= FINDABLE]
        if not places or None in places:
            raise ValueError("a row is not in the corpus")
        return places[0]

    def _find(self, tokens: np.ndarray) -> int | None:
        fours = np.lib.stride_tricks.sliding_window_view(tokens[:FINDABLE].astype(np.uint16), 4)
        keys = fours.copy().view(np.uint64).ravel()
        found = self.keys.searchsorted(keys) % len(self.keys)
        for shift in np.flatnonzero(self.keys[found] == keys):
            place = int(self.order[found[shift]]) * STRIDE - int(shift)
            if np.array_equal(self.corpus[place : place + len(tokens)], tokens):
                return place
        return None
