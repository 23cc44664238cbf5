"""One evaluation by the transformers `Trainer`, over batches that may be ragged or filled."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply

from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.integrations._driving import FirstEpoch
from shardfeed.loader.loader import Loader
from shardfeed.loader.ranks import Place


class Evaluation(FirstEpoch, DataLoaderStateMixin):
    """The evaluation's batches, its loss over all targets, and its rows without fillers."""

    def __init__(self, loader: Loader, place: Place, accelerator: Any) -> None:
        super().__init__(loader, place)
        self._accelerator = accelerator
        self.gradient_state = accelerator.gradient_state
        peers = accelerator.num_processes // place.world_size
        self._reports = accelerator.process_index % peers == 0  # of those with the same batch
        self._targets = 0  # of the latest batch
        self._totals = [0.0, 0]  # this rank's loss and targets

    def __iter__(self) -> Iterator[Batch]:
        self.begin()  # batch_eval_metrics asks accelerate which batch is the last
        try:
            for number, batch in enumerate(super().__iter__(), 1):
                self.end_of_dataloader = number == len(self)
                labels = batch.get("labels", batch.get("targets"))
                if not isinstance(labels, torch.Tensor):
                    self._targets = self.real_rows
                elif labels.is_floating_point():  # no -100 can mark the fillers, as in regression
                    batch = _first_rows(batch, self.real_rows or 1, len(labels))
                    self._targets = int((labels[: self.real_rows] != IGNORED).sum())
                else:
                    self._targets = int((labels != IGNORED).sum())
                yield batch
        finally:
            self.end()

    def recount(self, targets: int) -> None:
        """Take the trainer's count of the latest batch's targets: it knows if a model shifts."""
        self._targets = targets if self._targets else 0

    def add_loss(self, mean: torch.Tensor) -> None:
        """Count the latest batch's loss, which is 0/0 if it has nothing but fillers."""
        if self._targets and self._reports:
            self._totals[0] += mean.item() * self._targets
            self._totals[1] += self._targets

    def mean_loss(self) -> float:
        totals = torch.tensor(self._totals, device=self._accelerator.device)
        loss, targets = self._accelerator.reduce(totals, "sum")
        return float(loss / targets)

    def gather(self, tensors: Any) -> Any:
        """All ranks' real rows of the latest step."""
        return recursively_apply(self._gather_rows, tensors)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._accelerator, torch.atleast_1d(tensor)
        real = min(self.real_rows, len(tensor)) * self._reports
        counts = accelerator.gather(torch.tensor([real], device=tensor.device)).tolist()
        padded = accelerator.pad_across_processes(tensor.contiguous(), dim=0)
        parts = accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _first_rows(batch: Batch, kept: int, rows: int) -> Batch:
    def has_rows(value: object) -> bool:
        if isinstance(value, torch.Tensor):
            return value.shape[:1] == (rows,)
        return isinstance(value, list) and len(value) == rows

    return {key: value[:kept] if has_rows(value) else value for key, value in batch.items()}
