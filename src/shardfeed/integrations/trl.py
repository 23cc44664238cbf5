"""TRL's trainers, fed by loaders. The losses and the metrics are TRL's own."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError
from shardfeed.datasets.agreement import row_rules
from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.datasets.tokens.pieces import CHOSEN, REJECTED, RowRules
from shardfeed.loader.loader import Loader, cursor_of

import_extra("trl", "trl")

import datasets  # noqa: E402
import torch  # noqa: E402
import trl  # noqa: E402

from shardfeed.integrations._evaluation import Evaluation, gather_rows  # noqa: E402
from shardfeed.integrations._pairs import (  # noqa: E402
    MASK_FIELDS,
    PACKING_FIELDS,
    PairBatch,
    shared_prompt_mask,
)
from shardfeed.integrations.transformers import (  # noqa: E402
    LoaderTrainer,
    refuse_trainer,
    stock_model,
    temporarily,
)

__all__ = ["DPOTrainer", "RewardTrainer", "SFTTrainer"]

_REFERENCES = ("ref_chosen_logps", "ref_rejected_logps")
_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def __getattr__(name: str) -> NoReturn:
    if name.endswith("Trainer") and name in dir(trl):
        refuse_trainer(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _TrlTrainer(LoaderTrainer):
    """What the three share. TRL's class follows this one in their bases."""

    def __init__(
        self, *args: Any, remix: bool = False, changed: Iterable[str] | None = None, **kwargs: Any
    ) -> None:
        if not hasattr(trl.trainer.utils, "add_fused_lm_head"):
            raise ConfigError(
                f"{type(self).__name__} does not work with TRL {trl.__version__}. "
                "Run: pip install 'trl>=1.21'"
            )
        given = inspect.signature(self._wraps).bind(*args, **kwargs).arguments
        data = given.get("train_dataset")
        if isinstance(data, Loader):
            if given.get("formatting_func"):
                raise ConfigError(
                    "formatting_func= cannot change a loader's tokens. Leave it out, and format "
                    "the rows before sf.chats or sf.text reads them."
                )
            # TRL demands a Dataset. If its row is a chat, the end of a turn will stop generation.
            turns = [{"role": role, "content": ""} for role in ("user", "assistant")]
            is_chat = any(rules.stream.masked for rules in _rules_of(data))
            row = {"messages": turns} if is_chat else {"text": ""}
            given["train_dataset"] = self._stand_in = datasets.Dataset.from_list([row])
        self._weights: dict[str, list[int]] = {"train": [], "eval": []}  # of each step's metrics
        super().__init__(**given, remix=remix, changed=changed)
        if isinstance(data, Loader):
            self.train_dataset = data
            self._check_agreement(data)

    def _is_fed(self, data: object) -> bool:
        return isinstance(data, Loader) or data is getattr(self, "_stand_in", self)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_fed(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _check_agreement(self, loader: Loader) -> None:
        super()._check_agreement(loader)
        limit, default = self.args.max_length, type(self.args).max_length
        for rules in _rules_of(loader):
            self._check_view(rules)
            if limit not in (None, default) and limit < rules.seq_len:
                raise ConfigError(
                    f"max_length={limit} cannot cut a loader's rows of up to {rules.seq_len:,} "
                    "tokens. Leave it out, and give that length to rows() or pack()."
                )

    def _check_view(self, rules: RowRules) -> None:
        """Refuse data of another kind than the trainer learns from."""

    def _fed_by(self) -> Loader | None:
        """The loader of the evaluation that is running, or else of the training."""
        data = self.train_dataset if self._evaluation is None else self._evaluation.loader
        return data if isinstance(data, Loader) else None

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        fed_by = self._fed_by if isinstance(dataloader, Evaluation) else lambda: None
        with temporarily(self, _fed_by=fed_by):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    @contextmanager
    def _measuring(self, count: int) -> Iterator[None]:
        """Let TRL log a batch of `count` tokens or pairs, though it expects equal batches."""
        total = int(self.accelerator.gather(torch.tensor([count], device=self.args.device)).sum())
        self._weights["train" if self.model.training else "eval"].append(total)
        if self._evaluation is not None:
            self._evaluation.targets = count
        gather = partial(self._gather, count=count if total else 1)
        with temporarily(self.accelerator, gather=gather):
            yield

    def _gather(self, tensor: torch.Tensor, count: int) -> torch.Tensor:
        return gather_rows(tensor.detach(), counts=count > 0)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Weigh each batch's metrics by its size, where TRL would take a plain mean."""
        mode = "train" if self.model.training else "eval"
        weights, self._weights[mode] = self._weights[mode], []
        for values in self._metrics[mode].values():
            if len(values) == len(weights) and any(weights):
                pairs = zip(values, weights, strict=True)
                values[:] = [sum(value * weight for value, weight in pairs) / sum(weights)]
        super().log(logs, *args, **kwargs)


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):
    """TRL's `SFTTrainer`, whose datasets may be loaders made with `fields="hf"`.

    Every scored token weighs the same in an update. `LoaderTrainer` describes the rest.
    """

    _wraps = trl.SFTTrainer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = True  # so that Trainer counts the tokens for TRL

    def _reject_skip_prepare_without_labels(self, named: Mapping[str, Any], *args: Any) -> None:
        others = {name: data for name, data in named.items() if not self._is_fed(data)}
        super()._reject_skip_prepare_without_labels(others, *args)

    def _check_view(self, rules: RowRules) -> None:
        if rules.paired:
            raise ConfigError(
                "SFTTrainer would learn the rejected answers of these pairs too. Use DPOTrainer, "
                "or give the chosen conversations to sf.chats."
            )
        masked, only_completions = rules.stream.masked, self.args.completion_only_loss
        if only_completions not in (None, masked) and not self.args.assistant_only_loss:
            raise ConfigError(
                f"completion_only_loss={only_completions}, but the loader's data has "
                f"{'a' if masked else 'no'} mask, which decides what is scored. Leave it out, and "
                "choose with sf.chats(train_on=)."
            )

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._fed_by() is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        if "labels" not in inputs or not {"attention_mask", "position_ids"} & inputs.keys():
            raise ConfigError('SFTTrainer needs a loader made with fields="hf".')
        with self._measuring(int((inputs["labels"][:, 1:] != IGNORED).sum())):
            return super().compute_loss(model, inputs, *args, **kwargs)


class _PairTrainer(_TrlTrainer):
    """Shows TRL any batch of pairs as it expects one, and weighs the loss by the pairs in it."""

    _needs_mask = True

    def _check_view(self, rules: RowRules) -> None:
        if not rules.paired:
            raise ConfigError(
                f"{self._wraps.__name__} learns from preference pairs. Open them with sf.pairs."
            )

    def _pairs(self, batch: Any) -> PairBatch:
        loader, keys = self._fed_by(), batch.keys()
        in_halves = loader is None or all(rules.unpacked for rules in _rules_of(loader))
        has_bounds = keys >= PACKING_FIELDS or (in_halves and "attention_mask" in keys)
        if (
            "input_ids" not in keys
            or not has_bounds
            or (self._needs_mask and not keys & MASK_FIELDS)
        ):
            raise ConfigError(f'{self._wraps.__name__} needs a loader made with fields="dpo".')
        return PairBatch(batch)

    def _is_causal(self) -> bool:
        return True  # or else packing is refused; and padding is made the model's own

    def _check_batch(self, model: Any, batch: Any) -> None:
        """Try the model once on each way of packing, at a step that all ranks reach together."""
        loader = self._fed_by()
        for rules in _rules_of(loader)[:1] if loader is not None else ():
            if not rules.unpacked:
                way = "shared" if rules.share_prompt else "packed"
                if way not in self._leaks:
                    self._pairs(batch)
                    self._leaks[way] = self._try_packing(model, batch, rules.share_prompt)
                if self._leaks[way]:
                    raise ConfigError(
                        f"{self._leaks[way]}, so packed answers would run together. Use "
                        "pairs.rows(seq_len) with a token_budget."
                    )

    def _try_packing(self, model: Any, batch: Any, shared: bool) -> str:
        trial = {"input_ids": batch["input_ids"].to(self.args.device)}
        trial |= dict.fromkeys(["position_ids", "use_cache"])
        if not shared:
            trial |= dict.fromkeys(
                ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
            )

        def forward(**inputs: Any) -> Any:
            if shared:  # the trial's three documents are a pair's two answers, and another pair
                number = (inputs["position_ids"] == 0).cumsum(1) - 1
                branch = torch.where(number == 1, REJECTED, CHOSEN)
                layout = number // 2, branch, inputs["position_ids"]
                inputs["attention_mask"] = shared_prompt_mask(stock_model(self.model), *layout)
            return {"logits": self._per_token(model, inputs)}

        return self._find_leak(model, trial, forward)

    def _per_token(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """The model's logits at each token of one row."""
        return model(**inputs).logits

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> Any:
        """The pairs of an update, on all processes."""
        if self._training is None or self._evaluation is not None:
            return None
        count = sum(self._pairs(batch).count for batch in batch_samples)
        return self.accelerator.gather(torch.tensor([count], device=device)).sum()

    def compute_loss(
        self,
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if self._fed_by() is None:
            return super().compute_loss(model, inputs, return_outputs)
        pairs = self._pairs(inputs)
        with self._measuring(pairs.count):
            loss, outputs = self._mean_loss(model, inputs, pairs, return_outputs)
        if num_items_in_batch is not None and self.model.training:
            # Trainer takes the mean over batches and processes.
            batches = self.current_gradient_accumulation_steps * self.accelerator.num_processes
            loss = loss * (pairs.count * batches / num_items_in_batch.clamp(min=1))
        return (loss, outputs) if return_outputs else loss

    def _mean_loss(
        self, model: Any, batch: Batch, pairs: PairBatch, with_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        """TRL's loss for these pairs, and the outputs that are predictions."""
        raise NotImplementedError


class DPOTrainer(_PairTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer`, whose datasets may be loaders of pairs made with `fields="dpo"`.

    They may be in rows, packed, or share their prompts. Every pair weighs the same in an update.
    The fields `ref_chosen_logps` and `ref_rejected_logps` take the place of a reference model.
    `LoaderTrainer` describes the rest.
    """

    _wraps = trl.DPOTrainer

    def _precompute_ref_logps(self, dataset: Any, *args: Any) -> Any:
        return dataset if self._is_fed(dataset) else super()._precompute_ref_logps(dataset, *args)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        precomputes = self.precompute_ref_logps and not self._is_fed(eval_dataset)
        with temporarily(self, precompute_ref_logps=precomputes):
            return super().evaluate(eval_dataset, *args, **kwargs)

    def _mean_loss(
        self, model: Any, batch: Batch, pairs: PairBatch, with_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        places, mask = pairs.predicting_places()
        labels = torch.where(pairs.scored, batch["input_ids"], IGNORED)

        def by_answer(model: Any) -> Callable[..., Any]:
            """Runs the real batch, whatever TRL passes, and gives each answer a row."""

            def forward(fused_lm_head: bool = False, **passed: Any) -> Any:
                inputs = pairs.model_inputs(stock_model(model))
                if not fused_lm_head:
                    return model(**inputs)
                if "output_router_logits" in passed:
                    inputs["output_router_logits"] = True
                with _padding_for_routers(stock_model(model), inputs, pairs):
                    outputs = model(**inputs, labels=labels, fused_lm_head=True)
                for name in _PER_TOKEN:
                    if (values := getattr(outputs, name)) is not None:
                        outputs[name] = values.flatten()[places].masked_fill(~mask, 0)
                return outputs

            return forward

        completions = torch.nn.functional.pad(mask.long(), (1, 0))
        shown = {"input_ids": completions, "completion_mask": completions}
        shown["attention_mask"] = pairs.real  # TRL only counts it
        if all(name in batch for name in _REFERENCES):
            references = [pairs.column(name) for name in _REFERENCES]
        elif self.args.precompute_ref_log_probs:
            raise ConfigError(
                "precompute_ref_log_probs=True cannot add columns to a loader. Leave it out, or "
                f'store them with the pairs and pass fields=("dpo", *{_REFERENCES}).'
            )
        else:
            references = self.compute_ref_log_probs(by_answer(self.ref_model or self.model), shown)
        shown |= zip(_REFERENCES, references, strict=True)
        with temporarily(self, precompute_ref_logps=True):
            result = self._wraps.compute_loss(self, by_answer(model), shown, with_outputs)
        return result if with_outputs else (result, None)


class RewardTrainer(_PairTrainer, trl.RewardTrainer):
    """TRL's `RewardTrainer`, whose datasets may be loaders of pairs made with `fields="dpo"`.

    They may be in rows, packed, or share their prompts. Every pair weighs the same in an update.
    The field `margin` is used if the loader gives it. `LoaderTrainer` describes the rest.
    """

    _wraps = trl.RewardTrainer
    _needs_mask = False

    def _gather(self, tensor: torch.Tensor, count: int) -> torch.Tensor:
        is_mean = tensor.ndim == 0 and tensor.is_floating_point()  # over this rank's pairs
        return super()._gather(tensor.repeat(count) if is_mean else tensor, count)

    def _per_token(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        return self._scores(model, inputs, slice(None))[None]

    def _scores(self, model: Any, inputs: dict[str, Any], places: Any) -> torch.Tensor:
        """What a decoder's head gives at these tokens. The model itself reads only one a row."""
        inner = stock_model(model)
        looks_ahead = getattr(inner.config.get_text_config(), "use_bidirectional_attention", False)
        if not hasattr(inner, "score") or inner.config.is_encoder_decoder or looks_ahead is True:
            raise ConfigError(
                f"{type(inner).__name__} gives one reward a row, so it cannot take packed pairs. "
                "Use pairs.rows(seq_len) with a token_budget."
            )

        def everywhere(module: Any, arguments: Any, scores: torch.Tensor) -> torch.Tensor:
            # They must leave through the model's output, where DDP and FSDP await the gradient.
            return scores.flatten()[places].expand(*scores.shape[:2], -1)

        with inner.score.register_forward_hook(everywhere):
            return model(**inputs).logits[0, :, None]

    def _mean_loss(
        self, model: Any, batch: Batch, pairs: PairBatch, with_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        inputs, pad_id = pairs.model_inputs(stock_model(model)), self._models_pad_id()
        if pairs.packed:
            rewards = self._scores(model, inputs, pairs.last_places(pad_id))
            predictions = torch.stack(rewards.chunk(2), 1).flatten(0, 1)
        else:
            inputs["input_ids"] = inputs["input_ids"].masked_fill(~pairs.real, pad_id)
            predictions = model(**inputs).logits
            rewards = torch.cat([half[pairs.numbers] for half in predictions.chunk(2)])
        shown = {"attention_mask": pairs.real}  # TRL only counts it
        if "margin" in batch:
            shown["margin"] = pairs.column("margin")
        outputs = SimpleNamespace(logits=rewards)
        return self._wraps.compute_loss(self, lambda **_: outputs, shown), {"logits": predictions}


def _padding_for_routers(model: Any, inputs: dict[str, Any], pairs: PairBatch) -> Any:
    """The routers' loss reads padding from `attention_mask`, so only the layers get the true one.

    Changes `inputs`, and returns the context in which the model takes them.
    """
    if not (pairs.packed and hasattr(model.config.get_text_config(), "output_router_logits")):
        return nullcontext()
    true, inputs["attention_mask"] = {"attention_mask": inputs.get("attention_mask")}, pairs.real
    return model.base_model.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | true), with_kwargs=True
    )


def _rules_of(loader: Loader) -> list[RowRules]:
    return row_rules(cursor_of(loader).feed.sources)
