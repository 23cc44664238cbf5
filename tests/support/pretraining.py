"""A small corpus for the pretraining frameworks, and a loss that knows nothing of packing."""

import json

import numpy as np
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from support.tokens import write_bin

LENGTH, VOCABULARY, END = 32, 128, 127


def write_config(folder, **keys):
    """About 30 packed rows to train on, so that a few updates cross an epoch's end."""
    random = np.random.default_rng(0)
    (folder / "data").mkdir()
    for name, count in {"train": 80, "val": 13}.items():
        documents = [[*random.integers(1, END, n), END] for n in random.integers(2, 22, count)]
        write_bin(folder / f"data/{name}.bin", np.concatenate(documents))
    settings = {"tokens": "data", "dtype": "uint16", "eos": END, "view": "pack", **keys}
    (folder / "data.yaml").write_text(json.dumps(settings))
    return folder / "data.yaml"


def reference_losses(logits_of, rows, targets):
    """The rows' mean loss if each document is run alone, and if each row is run as one text."""
    totals = {"alone": 0.0, "crossed": 0.0}
    for ids, wanted in zip(rows, targets, strict=True):
        ends = (torch.nonzero(ids == END)[:, 0] + 1).tolist()
        for name, cuts in {"alone": ends, "crossed": []}.items():
            for own, after in zip(ids.tensor_split(cuts), wanted.tensor_split(cuts), strict=True):
                if (after >= 0).any():
                    logits = logits_of(own).float()
                    totals[name] += cross_entropy(logits, after, reduction="sum")
    return {name: float(total / (targets >= 0).sum()) for name, total in totals.items()}


def attend_within(q, k, v, bounds):
    """What flash-attn computes, which needs a GPU. Each is [tokens, heads, head size]."""
    number = torch.bucketize(torch.arange(len(q)), bounds, right=True)
    allowed = (number[:, None] == number).tril()
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, allowed).transpose(0, 1).contiguous()
