"""The speech contenders. Each gives padded, normalised float16 `mel` and tokenized `labels`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
from speech import make_clips, make_tokenizer

from peers import Batch, Contender, Job
from support.speech import write_corpus

OURS = Contender("shardfeed", "speech.shardfeed", "shardfeed")
BARE_READ = Contender("Reading the bytes, no more", "speech.bare_read", None)
PEERS = [
    Contender("Lhotse", "speech.lhotse", "lhotse"),
    Contender("WebDataset", "speech.webdataset", "webdataset"),
]
CONTENDERS = [OURS, *PEERS, BARE_READ]


class Utterance(NamedTuple):
    id: str
    mel: np.ndarray  # bands by frames
    transcript: str


def write_tars(folder: Path, utterances: int | None = None) -> Path:
    clips = make_clips()[:utterances]
    write_corpus(folder, clips, len(clips) // 8)
    make_tokenizer(clips).save(str(folder / "tokenizer.json"))
    return folder


def load_tokenizer(job: Job) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(job.corpus / "tokenizer.json"))


def collate(utterances: Sequence[Utterance], tokenizer: tokenizers.Tokenizer) -> Batch:
    """The part that the peers leave to their users, made as fast as PyTorch allows."""
    ids, mels, transcripts = zip(*utterances, strict=True)
    lengths = [own.shape[1] for own in mels]
    mel = _zeros(len(mels), len(mels[0]), max(lengths))
    for row, (own, frames) in enumerate(zip(mels, lengths, strict=True)):
        # One fused, vectorised kernel; several times as fast as the same sums in NumPy.
        mel[row, :, :frames] = torch.layer_norm(torch.from_numpy(own), (frames,), eps=1e-10)
    encoded = [encoding.ids for encoding in tokenizer.encode_batch_fast(transcripts)]
    labels = np.full((len(encoded), max(map(len, encoded))), -100)
    for row, own in enumerate(encoded):
        labels[row, : len(own)] = own
    return {
        "mel": mel,
        "mel_lengths": torch.tensor(lengths),
        "labels": torch.from_numpy(labels),
        "utterance_ids": list(ids),
    }


def _zeros(*shape: int) -> torch.Tensor:
    if torch.utils.data.get_worker_info() is None:
        return torch.zeros(shape, dtype=torch.float16)
    # Straight in shared memory, as PyTorch's own collation does it, which saves a copy.
    storage = torch.UntypedStorage._new_shared(2 * math.prod(shape))
    return torch.empty(0, dtype=torch.float16).set_(storage).view(shape)
