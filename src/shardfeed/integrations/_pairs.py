"""Runs a model on a batch of preference pairs, and finds each answer in what it returns."""

from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.datasets.tokens.pieces import CHOSEN, PROMPT, REJECTED

PACKING_FIELDS = frozenset({"position_ids", "pair_ids", "branch_ids"})
MASK_FIELDS = frozenset({"completion_mask", "labels", "targets"})


class PairBatch:
    """A batch of pairs in any layout, as answers: all the chosen, and then all the rejected.

    Pairs with nothing to score are left out. If that leaves none, the batch's first token stands
    in for both answers of one, since all ranks must run the model at each step.

    Attributes:
        count: The pairs that are scored.
        numbers: Each pair's number in the batch.
        answers: For each token, the number of the answer whose own sequence holds it, or -1.
        scored: Where a token is predicted.
        real: Where the batch has tokens, not padding.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch: Any = batch
        self.packed = batch.keys() >= PACKING_FIELDS and not _in_halves(batch)
        ids = self._batch["input_ids"]
        if self.packed:
            pair, branch = self._batch["pair_ids"].long(), self._batch["branch_ids"].long()
            self.real = pair >= 0
        else:
            self.real = self._batch["attention_mask"] != 0
            row, half = torch.arange(len(ids), device=ids.device)[:, None], len(ids) // 2
            pair, branch = (one.expand_as(ids) for one in (row % half, CHOSEN + row // half))
        self._pair, self._branch, self.scored = pair, branch, self._scored() & self.real

        self.numbers = pair[self.scored].unique()
        self.count = len(self.numbers)
        place = torch.searchsorted(self.numbers, pair.contiguous())
        is_answer = self.real & (branch != PROMPT) & torch.isin(pair, self.numbers)
        self.answers = torch.where(is_answer, (branch - CHOSEN) * self.count + place, -1)
        if not self.count:
            self.numbers = pair.new_zeros(1)

    @property
    def shares_prompts(self) -> bool:
        return self.packed and bool((self.real & (self._branch == PROMPT)).any())

    def model_inputs(self, model: Any) -> dict[str, Any]:
        """Arguments with which a model of transformers sees each answer as if it were alone."""
        batch = self._batch
        inputs = {"input_ids": batch["input_ids"], "use_cache": False}
        if "position_ids" in batch:
            inputs["position_ids"] = batch["position_ids"]
        elif not self.real[:, 0].all():  # padded on the left
            inputs["position_ids"] = (self.real.cumsum(1) - 1).clamp(min=0)
        if not self.packed:
            return inputs | {"attention_mask": batch["attention_mask"]}
        if self.shares_prompts:
            mask = shared_prompt_mask(model, self._pair, self._branch, batch["position_ids"])
            return inputs | {"attention_mask": mask}
        positions = batch["position_ids"].flatten()
        bounds = torch.cat([positions == 0, self.real.new_ones(1)]).nonzero()[:, 0].int()
        lengths = {"cu_seq_lens": bounds, "max_length": int(bounds.diff().max())}
        return inputs | {f"{key}_{of}": value for key, value in lengths.items() for of in "qk"}

    def column(self, name: str) -> torch.Tensor:
        """A stored column's value for each pair."""
        values = self._batch[name]
        if not self.count:
            return values.new_zeros(1)
        if self.packed and not self.shares_prompts:
            answers = self.answers[self._batch["position_ids"] == 0]
            if len(values) == len(answers):  # an entry for each sequence, those of padding too
                return values[(answers >= 0) & (answers < self.count)]
        return values[self.numbers]

    def predicting_places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For [answers, longest answer]: the token that predicts each scored one, and a mask.

        Places count through the batch without its last column, as log-probabilities do.
        """
        scored, answers = self.scored[:, 1:].flatten(), self.answers[:, 1:].flatten()
        if not self.count:
            return answers.new_zeros(2, 1), scored.new_ones(2, 1)
        places = scored.nonzero()[:, 0]
        lengths = answers[places].bincount(minlength=2 * self.count)
        mask = torch.arange(int(lengths.max()), device=places.device) < lengths[:, None]
        by_answer = places[answers[places].argsort(stable=True)]
        return torch.zeros_like(mask, dtype=torch.int64).masked_scatter(mask, by_answer), mask

    def last_places(self, pad_id: int | None) -> torch.Tensor:
        """Each answer's last token that is not `pad_id`, which is where a classifier reads."""
        answers = self.answers.flatten()
        places = ((answers >= 0) & (self._batch["input_ids"].flatten() != pad_id)).nonzero()[:, 0]
        last = answers.new_zeros(2 * len(self.numbers))
        return last.scatter_reduce(0, answers[places], places, "amax")

    def _scored(self) -> torch.Tensor:
        batch = self._batch
        if "completion_mask" in batch:
            return batch["completion_mask"] != 0
        if "labels" in batch:
            return batch["labels"] != IGNORED
        has_target = batch["targets"] != IGNORED if "targets" in batch else self.real
        return torch.nn.functional.pad(has_target[:, :-1], (1, 0))


def _in_halves(batch: Any) -> bool:
    """Whether a batch that numbers its pairs comes from `pairs.rows`, and can be run as it is."""
    chosen, rejected = ((batch["branch_ids"] == one).any(1) for one in (CHOSEN, REJECTED))
    return "attention_mask" in batch and bool(chosen.any() & ~(chosen & rejected).any())


def shared_prompt_mask(
    model: Any, pair: torch.Tensor, branch: torch.Tensor, position: torch.Tensor
) -> Any:
    """The `attention_mask` under which a token sees only its pair's prompt and its own branch."""
    config = model.config.get_text_config()
    kernel, window = config._attn_implementation, getattr(config, "sliding_window", None)  # noqa: SLF001
    kinds = set(getattr(config, "layer_types", None) or ())
    instead = "Use pairs.pack() without share_prompt, or pairs.rows()."
    # Other models take distances from places in the row, which the chosen answer lengthens.
    if not model.is_backend_compatible() or kinds - {"full_attention", "sliding_attention"}:
        raise ConfigError(
            f"{type(model).__name__} cannot share a prompt between answers. {instead}"
        )
    if kernel not in ("sdpa", "eager", "flex_attention"):
        raise ConfigError(
            f"{kernel} takes no mask, which share_prompt=True needs. Load the model with "
            f'attn_implementation="flex_attention" or "sdpa". Or else: {instead}'
        )

    def mask(window: int | None) -> Any:
        def allows(row: Any, head: Any, query: Any, key: Any) -> Any:
            visible = (branch[row, key] == PROMPT) | (branch[row, key] == branch[row, query])
            visible = visible & (pair[row, key] == pair[row, query]) & (key <= query)
            if window:
                return visible & (position[row, query] - position[row, key] < window)
            return visible

        rows, width = pair.shape
        if kernel == "flex_attention":
            return create_block_mask(allows, rows, None, width, width, device=pair.device)
        row, token = (torch.arange(size, device=pair.device) for size in pair.shape)
        allowed = allows(row[:, None, None, None], None, token[:, None], token)
        if kernel == "sdpa":
            return allowed
        return (~allowed).to(model.dtype) * torch.finfo(model.dtype).min

    if "sliding_attention" in kinds:
        return {kind: mask(window if kind == "sliding_attention" else None) for kind in kinds}
    return mask(None if kinds else window)
