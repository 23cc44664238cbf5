"""One evaluation by the transformers `Trainer`, over batches that may be ragged or filled."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import gather, pad_across_processes, recursively_apply

from shardfeed.datasets.agreement import row_rules
from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.integrations._driving import FirstEpoch
from shardfeed.loader.loader import Loader
from shardfeed.loader.ranks import Place


class Evaluation(FirstEpoch, DataLoaderStateMixin):
    """The evaluation's batches, and its loss and outputs as one batch of all samples gives them."""

    def __init__(self, loader: Loader, place: Place, accelerator: Any) -> None:
        super().__init__(loader, place)
        self.samples = self._cursor.epoch_size
        self.gradient_state = accelerator.gradient_state
        self._accelerator = accelerator
        peers = accelerator.num_processes // place.world_size
        self._reports = accelerator.process_index % peers == 0  # of those with the same batch
        feed, run = self._cursor.feed, self._cursor.run
        self._halves = any(rules.paired and rules.unpacked for rules in row_rules(feed.sources))
        self._sorts = bool(run.shuffle.kind or run.budget or self._halves or feed.sizes.total_at(0))
        self._keys: list[torch.Tensor] = []  # the sample and the source of each gathered row
        self.targets = 0  # of the latest batch; a trainer that knows better may correct it
        self._loss_is_next = False  # among what Trainer gathers
        self._totals = [0.0, 0]  # this rank's loss, and what it is a sum over

    def __iter__(self) -> Iterator[Batch]:
        self._keys = []
        self.begin()  # batch_eval_metrics asks accelerate which batch is the last
        try:
            for number, batch in enumerate(super().__iter__(), 1):
                self.end_of_dataloader = number == len(self)
                named = batch if isinstance(batch, Mapping) else {}
                labels: Any = named.get("labels", named.get("targets"))
                is_tensor = isinstance(labels, torch.Tensor)
                self.targets = int((labels != IGNORED).sum()) if is_tensor else self._samples
                if self._sorts:
                    self._keys.append(self.gather(self._tensor(self._row_keys())).cpu())
                yield batch
        finally:
            self.end()

    def add_loss(self, loss: torch.Tensor, ctc_reduction: str | None) -> None:
        """Count the latest batch's loss: a mean over targets, or for CTC a mean or sum of rows."""
        self._loss_is_next = True
        weight = {None: self.targets, "mean": self._samples}.get(ctc_reduction, 1)
        if weight and self._reports and not self.idle:
            self._totals[0] += loss.item() * weight
            self._totals[1] += weight

    def total_loss(self, ctc_reduction: str | None) -> float:
        loss, weight = self._accelerator.reduce(self._tensor(self._totals), "sum")
        return float(loss if ctc_reduction == "sum" else loss / weight)

    def any_rank_has_left_out(self) -> bool:
        return bool(self._accelerator.reduce(self._tensor(float(self.has_left_out)), "sum"))

    def gather(self, tensors: Any) -> Any:
        """All ranks' rows of the latest step."""
        if self._loss_is_next:  # Trainer has repeated it by a batch size of its own
            self._loss_is_next = False
            tensors = tensors[:1].repeat(len(self._row_keys()))
        return recursively_apply(gather_rows, tensors, counts=self._reports and not self.idle)

    def in_order(self, outputs: Any) -> Any:
        """All steps' gathered arrays, with the rows that a shuffle or a budget has moved sorted."""
        if not self._keys:
            return outputs
        order = np.lexsort(torch.cat(self._keys).numpy().T)
        return recursively_apply(
            lambda array: array[order] if len(array) == len(order) else array,
            outputs,
            test_type=lambda value: isinstance(value, np.ndarray),
        )

    @property
    def _samples(self) -> int:
        return len(self.rows.sample)

    def _row_keys(self) -> np.ndarray:
        """The sample and the source of each row of the latest batch."""
        keys = np.column_stack([self.rows.sample_ids, self.rows.source_ids])
        if self._halves:
            return np.concatenate([keys, keys])
        return keys.repeat(self._cursor.feed.rows_per_sample, 0)

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self._accelerator.device)


def gather_rows(tensor: torch.Tensor, counts: bool) -> torch.Tensor:
    """The rows of those processes whose batch `counts`, however many each has."""
    tensor = torch.atleast_1d(tensor)
    sizes = gather(torch.tensor([len(tensor) * counts], device=tensor.device)).tolist()
    padded = pad_across_processes(tensor.contiguous(), dim=0)
    parts = gather(padded).split(len(padded))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
