"""Finds out whether a model keeps the documents of a packed row apart.

That depends on the architecture, the attention kernel and the release of transformers, so the model
is tried instead of being looked up in a list.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardfeed.datasets.batches import IGNORED, Batch

_LENGTH = 8  # of each of the trial's three documents


def shares_rows(batch: Batch, causal: bool) -> bool:
    """Whether a scored token could see a sequence that is not its own, were attention to cross."""
    starts = batch["position_ids"][:, 1:] == 0
    if "attention_mask" in batch:  # it hides padding on the left
        starts &= batch["attention_mask"][:, :-1].cumsum(1) > 0
    later = starts.cumsum(1) > 0
    if causal:
        later &= batch["labels"][:, 1:] != IGNORED
    elif "attention_mask" in batch:  # and on the right
        later &= batch["attention_mask"][:, 1:] != 0
    return bool(later.any())


def crosses_documents(
    forward: Callable[..., Any], batch: Batch, epsilon: float, causal: bool
) -> bool:
    """Whether a document's logits change with the document before it.

    In a causal model, changing the document after it shows how much they vary for other reasons, as
    when experts get other shares of the batch. `epsilon` is the model's precision.
    """
    device = batch["input_ids"].device
    bounds = torch.arange(4, dtype=torch.int32, device=device) * _LENGTH
    layout = {
        "position_ids": torch.arange(3 * _LENGTH, device=device)[None] % _LENGTH,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": _LENGTH,
        "max_length_k": _LENGTH,
        "use_cache": False,
        "attention_mask": torch.ones(1, 3 * _LENGTH, dtype=torch.int64, device=device),
    }
    inputs = {key: value for key, value in layout.items() if key in batch}
    pool = batch["input_ids"].unique()  # ids that the model certainly knows
    pool = pool if len(pool) > 1 else torch.arange(2, device=device)

    def middle_logits(changed_document: int | None) -> torch.Tensor:
        # Other ids, not the same ones in another order, which uniform attention would not notice.
        halves, places = pool.tensor_split(2), torch.arange(_LENGTH, device=device)
        pools = halves[changed_document == 0], pool, halves[changed_document == 2]
        ids = torch.cat([one[places % len(one)] for one in pools])
        output = forward(input_ids=ids[None], **inputs)
        return output["logits"][0, _LENGTH : 2 * _LENGTH].float()

    with torch.no_grad():
        plain, before, after = map(middle_logits, (None, 0, 2))
    noise = 4 * (after - plain).abs().max() + max(4e-6, 4 * epsilon) * plain.abs().max()
    return bool((before - plain).abs().max() > (noise if causal else 0))
