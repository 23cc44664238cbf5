"""A data loader for torchtitan, from a config file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from shardfeed._errors import ConfigError
from shardfeed.datasets.agreement import check_tokenizers
from shardfeed.datasets.batches import IGNORED
from shardfeed.integrations._pretraining import TrainerData
from shardfeed.loader.loader import cursor_of
from shardfeed.loader.ranks import Place

__all__ = ["TitanDataLoader"]

_FIELDS = ("input_ids", "targets", "position_ids", "attention_mask")


class TitanDataLoader(BaseDataLoader):
    """Give `TitanDataLoader.Config` to torchtitan as `dataloader`, and to its validator.

    Attributes:
        loader: The `Loader` inside, for `stats`, `skip` and `set_weights`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """The settings of a `TitanDataLoader`.

        Args:
            path: The config file.
            overrides: Keys of that file, as for `sf.load`; `{"split": "val"}` for validation.
            repeat: Whether it goes on after an epoch.
            remix: Whether a checkpoint may have other weights and sources.
            changed: The sources whose data differs on purpose from the checkpoint's.
        """

        path: str
        overrides: dict[str, Any] = field(default_factory=dict)
        repeat: bool = True
        remix: bool = False
        changed: tuple[str, ...] = ()

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **kwargs: Any,
    ) -> None:
        rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise ConfigError(
                f"A micro-batch of {num_tokens_per_microbatch:,} tokens is no whole number of "
                "rows. Make num_tokens_per_microbatch_per_dp_rank a multiple of "
                f"max_context_length, {max_context_length:,}."
            )
        data = TrainerData(config.path, config.overrides, max_context_length)
        self._config, self.max_num_documents = config, config.max_num_documents
        if config.max_num_documents is not None:
            _check_documents(data, rows, config.max_num_documents)
        self.loader = data.loader(Place(dp_rank, dp_world_size), rows, _FIELDS)
        check_tokenizers(cursor_of(self.loader).feed.sources, getattr(tokenizer, "tokenizer", None))

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        return map(self._microbatch, self.loader.stream() if self._config.repeat else self.loader)

    def state_dict(self) -> dict[str, Any]:
        state = self.loader.state_dict()
        if state["position"] != self.loader.position:
            raise ConfigError(
                f"torchtitan's step ended inside an update of {self.loader.global_batch_size:,} "
                "rows, so a resumed run would repeat some. Make global_batch_size in "
                f"{self._config.path} equal to num_tokens_per_train_step / max_context_length."
            )
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        config = self._config
        self.loader.load_state_dict(state_dict, remix=config.remix, changed=config.changed)

    def close(self) -> None:
        self.loader.close()

    def _microbatch(self, batch: Mapping[str, Any]) -> TokenizedTrainingMicrobatch:
        # torchtitan has room for one stretch of padding a row. So an excluded document counts as an
        # unscored one, unless only padding follows it.
        before_padding = batch["attention_mask"].flip(1).cummax(1).values.flip(1).bool()
        in_padding = (~before_padding).cumsum(1) - 1
        positions = torch.where(before_padding, batch["position_ids"], in_padding).flatten()
        labels, padding = batch["targets"].flatten(), ~before_padding.flatten()
        depths = self._config.num_mtp_layers
        scored, routed = get_mtp_token_counts(
            target_mask=labels != IGNORED,
            positions=positions,
            padding_mask=padding,
            num_mtp_layers=depths,
        )
        return TokenizedTrainingMicrobatch(
            input=batch["input_ids"].flatten(),
            labels=labels,
            positions=positions,
            padding_mask=padding,
            loss_token_counts=scored if depths else scored[0],
            routing_token_counts=routed,
        )


def _check_documents(data: TrainerData, rows: int, most: int) -> None:
    """On a GPU, a micro-batch with too many documents ends the run with a bare assertion."""
    limits = data.settings("max_documents")
    for name, view in data.settings("view").items():
        limit = 1 if view == "rows" else limits[name]
        if limit is None or limit * rows > most:
            raise ConfigError(
                f"{data.config.path}: {rows:,} rows of the source {name!r} can hold more than "
                f"max_num_documents={most:,}. Give it `view: pack` and `max_documents: "
                f"{max(most // rows, 1)}`, or change max_num_documents; None sets no limit."
            )
