"""A data loader and an evaluator for OLMo-core, from a config file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.data import DataCollator, TextDataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size, is_distributed
from olmo_core.eval import Evaluator
from olmo_core.utils import get_default_device

from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.integrations._pretraining import TrainerData, document_lengths, successor
from shardfeed.loader.loader import Loader, cursor_of
from shardfeed.loader.ranks import Place
from shardfeed.storage.cache import cache_folder
from shardfeed.storage.paths import Path

__all__ = ["OlmoDataLoader", "OlmoEvaluator"]


class OlmoDataLoader(TextDataLoaderBase):
    """The `data_loader` of OLMo-core's `Trainer`. Its batch size scheduler works with it.

    Args:
        config: The config file.
        sequence_length: The tokens in a row.
        global_batch_size: The tokens in an update.
        dp_process_group: The train module's.
        mask_documents: Whether attention stays within documents, which OLMo-core's "torch"
            attention backend cannot do.
        remix: Whether a checkpoint may have other weights and sources.
        changed: The sources whose data differs on purpose from the checkpoint's.
        overrides: Keys of the config file, as for `sf.load`.

    Attributes:
        loader: The `Loader` inside, for `stats`, `skip` and `set_weights`. A change of the batch
            size replaces it.
    """

    def __init__(
        self,
        config: Path,
        /,
        *,
        sequence_length: int,
        global_batch_size: int,
        dp_process_group: Any = None,
        mask_documents: bool = True,
        remix: bool = False,
        changed: Iterable[str] = (),
        **overrides: Any,
    ) -> None:
        self._place = Place(get_rank(dp_process_group), get_world_size(dp_process_group))
        super().__init__(
            collator=DataCollator(pad_token_id=0),  # only OLMo-core's own evaluators use it
            work_dir=cache_folder(),
            global_batch_size=global_batch_size,
            dp_world_size=self._place.world_size,
            dp_rank=self._place.rank,
        )
        self._length, self._remix, self._changed = sequence_length, remix, (*changed,)
        self._fields = ("input_ids", "targets", *["document_ids"] * mask_documents)
        self._data = TrainerData(config, overrides, sequence_length, self._rows(global_batch_size))
        self.loader = self._loader(global_batch_size)

    @property
    def global_batch_size(self) -> int:
        return self._global_batch_size

    @global_batch_size.setter
    def global_batch_size(self, tokens: int) -> None:
        self.loader = successor(self.loader, self._loader(tokens))
        self._global_batch_size: int = tokens
        self.batches_processed = self.tokens_processed // tokens

    @property
    def total_batches(self) -> int:
        rows_left = self.loader.world_size * cursor_of(self.loader).steps_left(self._own_epoch)
        return self.batches_processed + rows_left // self._rows(self.global_batch_size)

    def batches_in_epoch(self, epoch: int) -> int:
        return len(self._data.data) // self._rows(self.global_batch_size)

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        self._epoch: int | None = epoch or (self._epoch or 0) + 1
        if self.loader.epoch < self._own_epoch:
            self.loader.set_epoch(self._own_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {
            "loader": self.loader.state_dict(),
            "epoch": self._epoch,
            "batches_processed": self.batches_processed,
            "tokens_processed": self.tokens_processed,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "loader" not in state_dict:
            raise StateError(
                "This checkpoint was saved with another kind of data loader. To begin this data "
                "from its start, set load_trainer_state=False."
            )
        self.loader.load_state_dict(state_dict["loader"], remix=self._remix, changed=self._changed)
        self._epoch, self.tokens_processed = state_dict["epoch"], state_dict["tokens_processed"]
        self.batches_processed = self.tokens_processed // self.global_batch_size

    def get_mock_batch(self) -> Batch:
        return _joined([self.loader.batch(0)] * self.loader.accumulation)

    def _iter_batches(self) -> Iterator[Batch]:
        while (loader := self.loader).epoch == self._own_epoch:
            steps = iter(loader)
            while self.loader is loader:
                if not (update := [*islice(steps, loader.accumulation)]):
                    return
                yield _joined(update)

    @property
    def _own_epoch(self) -> int:
        """OLMo-core counts epochs from 1."""
        return (self._epoch or 1) - 1

    def _rows(self, tokens: int) -> int:
        if tokens % self._length:
            raise ConfigError(
                f"global_batch_size={tokens:,} counts tokens, so it must be a multiple of "
                f"sequence_length={self._length:,}."
            )
        return tokens // self._length

    def _loader(self, tokens: int) -> Loader:
        """Steps of one row stay balanced however OLMo-core groups them into micro-batches."""
        sizes = {"global_batch_size": self._rows(tokens), "drop_last": True}
        return self._data.loader(self._place, 1, self._fields, **sizes)


class OlmoEvaluator(Evaluator):
    """The loss and perplexity of a whole split, for OLMo-core's `EvaluatorCallback`.

    Args:
        config: The config file.
        sequence_length: The tokens in a row.
        batch_size: The rows that a rank evaluates at a time.
        dp_process_group: The train module's.
        mask_documents: As for `OlmoDataLoader`.
        split: The split to read, which also names the metrics.
        overrides: Other keys of the config file.
    """

    def __init__(
        self,
        config: Path,
        /,
        *,
        sequence_length: int,
        batch_size: int = 1,
        dp_process_group: Any = None,
        mask_documents: bool = True,
        split: str = "val",
        **overrides: Any,
    ) -> None:
        data = TrainerData(config, {"split": split, **overrides}, sequence_length)
        place = Place(get_rank(dp_process_group), get_world_size(dp_process_group))
        fields = ("input_ids", "labels", *["document_ids"] * mask_documents)
        loader = data.loader(place, batch_size, fields, global_batch_size=None, drop_last=False)
        super().__init__(name=split, batches=loader, device=get_default_device())
        self.reset_metrics()

    def __iter__(self) -> Iterator[Batch]:
        with self.batches as loader:
            loader.seek(position=0)
            yield from (_joined([batch]) for batch in loader)

    def reset_metrics(self) -> None:
        self._sums = torch.zeros(2, dtype=torch.float64, device=self.device)

    def update_metrics(self, batch: Mapping[str, Any], ce_loss: Any, logits: Any) -> None:
        if ce_loss is not None:  # else this is an earlier stage of a pipeline
            self._sums += torch.stack([ce_loss.sum(), batch["label_mask"].sum()])

    def compute_metrics(self) -> dict[str, torch.Tensor]:
        sums = self._sums.clone()
        if is_distributed():
            dist.all_reduce(sums)
        loss = (sums[0] / sums[1]).float()
        return {"CE loss": loss, "PPL": loss.exp()}


def _joined(steps: Sequence[Mapping[str, Any]]) -> Batch:
    """One batch in OLMo-core's fields. Its evaluation takes no targets, but a mask of the ids."""
    rows = {key: torch.cat([step[key] for step in steps]) for key in steps[0]}
    batch: dict[str, Any] = {"input_ids": rows["input_ids"]}
    if "targets" in rows:
        batch["labels"] = rows["targets"]
    else:
        batch["label_mask"] = rows["labels"] != IGNORED
    if "document_ids" in rows:
        batch["doc_lens"] = document_lengths(rows)
        batch["max_doc_lens"] = batch["doc_lens"].amax(1).tolist()
    return batch
