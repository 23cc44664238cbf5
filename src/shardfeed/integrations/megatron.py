"""The data of Megatron-LM's `pretrain()`, from a config file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.num_microbatches_calculator import get_num_microbatches

from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.discovery.splits import MissingSplit
from shardfeed.integrations._pretraining import TrainerData, document_lengths, successor
from shardfeed.loader.loader import Loader
from shardfeed.loader.ranks import Place
from shardfeed.storage import paths

__all__ = ["provider"]

_FIELDS = ("input_ids", "targets", "position_ids", "document_ids")


def provider(
    config: paths.Path,
    /,
    *,
    remix: bool = False,
    changed: Iterable[str] = (),
    restart: bool = False,
    **overrides: Any,
) -> Callable[..., tuple[Any, Any, Any]]:
    """What `pretrain()` takes as its provider of train, validation and test data.

    The loader's state is saved with each checkpoint, in the folder `dataloader` under `--save`.

    Args:
        config: The config file. Its splits `val` and `test` are evaluated.
        remix: Whether a checkpoint may have other weights and sources.
        changed: The sources whose data differs on purpose from the checkpoint's.
        restart: Whether a checkpoint that has no loader's state begins the data from its start.
        overrides: Keys of the config file, as for `sf.load`.
    """

    def provide(sizes: object, vp_stage: int | None = None) -> tuple[Any, Any, Any]:
        from megatron.training import get_args  # it is in Megatron-LM, but not in megatron-core

        args = get_args()
        _check_arguments(args)
        fixed = None if getattr(args, "step_batch_size_schedule", None) else args.global_batch_size
        train = _TrainingBatches(TrainerData(config, overrides, args.seq_length, fixed), args)
        if state := _saved_state(args, restart):
            train.loader.load_state_dict(state, remix=remix, changed=changed)
        if args.save and not getattr(args, "dataloader_save", None):
            args.dataloader_save = str(Path(args.save, "dataloader"))
        if not (args.eval_iters or getattr(args, "full_validation", False)):
            return train, None, None

        def held_out(split: str, consumed: int) -> _HeldOutBatches:
            data = TrainerData(config, {**overrides, "split": split}, args.seq_length)
            return _HeldOutBatches(data, args, consumed)

        valid = held_out("val", args.consumed_valid_samples)
        try:
            return train, valid, held_out("test", 0)
        except MissingSplit:
            return train, valid, None

    provide.is_distributed = True  # type: ignore[attr-defined]
    return provide


class _TrainingBatches:
    """Endless micro-batches. Each update has the size that Megatron's schedule gives it."""

    def __init__(self, data: TrainerData, args: Any) -> None:
        self._converted = _converter(data, args)
        self._make = partial(data.loader, _place(), args.micro_batch_size, _FIELDS)
        self._step_rows = args.micro_batch_size * _place().world_size
        self.loader: Loader = self._make(global_batch_size=self._update_rows())
        self._batches, self._left = self.loader.stream(), 0

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        if not self._left:
            if (rows := self._update_rows()) != self.loader.global_batch_size:
                self.loader = successor(self.loader, self._make(global_batch_size=rows))
            self._batches, self._left = self.loader.stream(), self.loader.accumulation
        self._left -= 1
        return self._converted(next(self._batches))

    def save_state(self) -> dict[str, Any] | None:
        """Megatron writes a file for each rank that returns a state, and all states are equal."""
        return self.loader.state_dict() if self.loader.rank == 0 else None

    def _update_rows(self) -> int:
        return get_num_microbatches() * self._step_rows


class _HeldOutBatches:
    """A split in order: whole in a loop, for `--full-validation`, or endlessly by `next`."""

    def __init__(self, data: TrainerData, args: Any, consumed: int) -> None:
        rows = getattr(args, "eval_micro_batch_size", None) or args.micro_batch_size
        self._converted = _converter(data, args)
        self._loader = data.loader(_place(), rows, _FIELDS, global_batch_size=None, drop_last=False)
        done = consumed // (rows * _place().world_size) % len(self)
        self._endless = chain(self._from(done), chain.from_iterable(repeat(self)))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        return self._from(0)

    def __next__(self) -> Batch:
        return next(self._endless)

    def _from(self, step: int) -> Iterator[Batch]:
        self._loader.seek(step)
        yield from map(self._converted, self._loader)


def _place() -> Place:
    return Place(mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size())


def _check_arguments(args: Any) -> None:
    if args.dataloader_type != "external":
        raise ConfigError("Megatron takes these batches only with --dataloader-type external.")
    if args.save and args.virtual_pipeline_model_parallel_size:
        raise ConfigError(
            "With virtual pipeline stages, Megatron cannot save a loader's state, so a resumed run "
            "would repeat its data. Train without them."
        )


def _end_token() -> int:
    from megatron.training import get_tokenizer

    return get_tokenizer().eod


def _saved_state(args: Any, restart: bool) -> Mapping[str, Any] | None:
    if not args.iteration:
        return None
    root = getattr(args, "dataloader_save", None) or Path(args.load, "dataloader")
    folder = Path(root, f"iter_{args.iteration:07d}")
    for file in folder.glob("*/train_dataloader_dprank000.pt"):
        return torch.load(file, weights_only=True)["dataloader_state_dict"]
    if not restart:
        raise StateError(
            f"The checkpoint is at iteration {args.iteration:,}, but {folder} holds no loader's "
            "state. Copy that folder with the checkpoint; or, to begin this data from its start, "
            "pass restart=True to provider()."
        )
    return None


def _converter(data: TrainerData, args: Any) -> Callable[[Mapping[str, Any]], Batch]:
    """What turns a batch into Megatron's, with the masks that its arguments ask for."""
    by_bounds = getattr(args, "dataloader_inter_document_masking", False)
    by_mask = args.create_attention_mask_in_dataloader and args.reset_attention_mask
    if "pack" in data.settings("view").values() and not (by_bounds or by_mask):
        raise ConfigError(
            f"{data.config.path} packs documents, and attention would cross them. Give Megatron "
            "--dataloader-inter-document-masking."
        )
    end_token = _end_token() if args.eod_mask_loss else None

    def converted(batch: Mapping[str, Any]) -> Batch:
        ids, numbers = batch["input_ids"], batch["document_ids"]
        scored = batch["targets"] != IGNORED
        if args.eod_mask_loss:
            scored &= ids != end_token
        places = torch.arange(ids.shape[1])
        result = {
            "tokens": ids,
            "labels": batch["targets"] * scored,  # its loss takes no negative id
            "loss_mask": scored.float(),
            "position_ids": places.repeat(len(ids), 1),
        }
        if by_bounds or args.reset_position_ids:
            result["position_ids"] = batch["position_ids"]
        if by_bounds:  # a row of bounds for each row, padded with its length
            lengths = document_lengths(batch)
            bounds = lengths.cumsum(1, dtype=torch.int32)
            result["cu_seqlens"] = torch.nn.functional.pad(bounds, (1, 0))
            result["max_seqlen"] = lengths.amax(1)
        elif args.create_attention_mask_in_dataloader:  # true where attention is not allowed
            apart = (numbers[:, :, None] != numbers[:, None, :]) & by_mask
            result["attention_mask"] = (apart | (places[:, None] < places))[:, None]
        return result

    return converted
