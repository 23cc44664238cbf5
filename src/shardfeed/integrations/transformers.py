"""The transformers `Trainer`, fed by loaders."""

import json
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.agreement import check_tokenizers, collates_with, pad_ids
from shardfeed.datasets.batches import IGNORED, Batch
from shardfeed.integrations import _driving
from shardfeed.loader.loader import Loader, cursor_of
from shardfeed.loader.ranks import Place

import_extra("transformers", "transformers")
import_extra("accelerate", "transformers")

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint  # noqa: E402

from shardfeed.integrations._attention import crosses_documents, shares_rows  # noqa: E402
from shardfeed.integrations._evaluation import Evaluation  # noqa: E402

__all__ = ["LoaderTrainer"]

_STATE_NAME = "loader_state.json"
_ACCUMULATION = "gradient_accumulation_steps"


class LoaderTrainer(transformers.Trainer):
    """A `transformers.Trainer` whose datasets may be loaders, made with `fields="hf"`.

    The loader decides the batch size, the order and where epochs end. Each checkpoint holds its
    state, so a resume reads nothing twice, at any world size. To extend another subclass of
    `Trainer`, list this class first: `class Mine(LoaderTrainer, Seq2SeqTrainer)`.

    Args:
        remix: Whether a resume accepts other sources and weights, as in `Loader.load_state_dict`.
        changed: The sources whose data was repaired since the checkpoint, likewise.
    """

    model_wrapped: Any
    _wraps: Any = transformers.Trainer  # the class whose needs this one knows

    def __init__(
        self, *args: Any, remix: bool = False, changed: Iterable[str] | None = None, **kwargs: Any
    ) -> None:
        if not hasattr(transformers.Trainer, "_run_epoch"):
            raise ConfigError(
                f"LoaderTrainer does not work with transformers {transformers.__version__}. "
                "Run: pip install 'transformers>=5.3,<6'"
            )
        for kind in type(self).__mro__:
            is_trls = kind.__module__.startswith("trl.")
            if is_trls and not issubclass(self._wraps, kind):
                refuse_trainer(kind.__name__)
        super().__init__(*args, **kwargs)
        self._remix = remix
        self._changed = changed
        self._first_states: weakref.WeakKeyDictionary[Loader, dict] = weakref.WeakKeyDictionary()
        self._leaks: dict[str, str] = {}  # for each way of packing, why attention crosses, or ""
        self._other_pad_ids: set[int] = set()  # of the loaders, where the model needs its own
        self._training: _Training | None = None
        self._evaluation: Evaluation | None = None
        collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        self._default_collator = self.data_collator if collator is None else None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.auto_find_batch_size:
            raise ConfigError("auto_find_batch_size cannot change a loader's batches. Turn it off.")
        _driving.seat(loader, self._place())
        self._check_agreement(loader)
        self._forget_evaluation()
        first_state = self._first_states.setdefault(loader, loader.state_dict())

        folder, steps_done = resume_from_checkpoint, 0
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            steps_done = _read(Path(folder, "trainer_state.json"))["global_step"]
        if folder and not self.args.ignore_data_skip:
            state = _read(Path(folder, _STATE_NAME))
            _driving.resume(loader, state, self._remix, self._changed)
        else:  # each call is a new run, as each trial of a search must be
            loader.load_state_dict(first_state)

        self._training = _Training(loader, steps_done)
        self.callback_handler.callbacks.insert(0, self._training)  # others may save or log
        try:
            with temporarily(self.args, **{_ACCUMULATION: self._accumulation(loader, 0)}):
                return super().train(folder or resume_from_checkpoint, *args, **kwargs)
        finally:
            self.remove_callback(self._training)
            self._training = None
            loader.close()

    def _forget_evaluation(self) -> None:
        """A model that accelerate has prepared for `evaluate` would never be wrapped in DDP.

        Each rank would then train a model of its own, on its share of the data.
        """
        ddp = torch.nn.parallel.DistributedDataParallel
        is_wrapped = any(isinstance(module, ddp) for module in self.model_wrapped.modules())
        if self.accelerator.distributed_type.startswith("MULTI_") and not is_wrapped:
            self.model.__dict__.pop("_is_accelerate_prepared", None)
            self.model_wrapped = self.model

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        _driving.seat(self.train_dataset, self._place())
        return _Training(self.train_dataset, 0) if self._training is None else self._training

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """Plan the whole run as one stretch, which `_run_epoch` then cuts into epochs."""
        if not isinstance(dataloader, _Training):
            return super().set_initial_training_values(args, dataloader)
        loader, accumulated = dataloader.loader, args.gradient_accumulation_steps
        iter(loader)  # raises if no epoch has a whole step
        if args.max_steps > 0:
            epochs, steps = sys.maxsize, args.max_steps
        else:
            left = _driving.updates_left(loader, args.num_train_epochs, accumulated)
            epochs, steps = math.ceil(args.num_train_epochs), dataloader.steps_done + left
        if steps <= dataloader.steps_done:
            epochs = 0
        samples, stretch = cursor_of(loader).epoch_size, max(steps, 1)
        batch = accumulated * samples // max(len(loader), 1)
        return epochs, stretch, samples, steps * batch, batch, stretch * accumulated, steps

    def _run_epoch(self, **kwargs: Any) -> None:
        """Run what is left of the loader's epoch, skipping nothing.

        Trainer would take all epochs to be as long as the first, which is untrue under a frame
        budget or a ramp, and after a resume with other batches.
        """
        if self._training is not None:
            loader, accumulated = self._training.loader, self.args.gradient_accumulation_steps
            self._training.taken = 0
            kwargs.update(
                steps_in_epoch=cursor_of(loader).begin_epoch(),
                num_update_steps_per_epoch=_driving.updates_in(loader, loader.epoch, accumulated),
                steps_trained_in_current_epoch=0,
            )
        super()._run_epoch(**kwargs)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if self._training is not None and self._training.loader.global_batch_size:
            num_batches = self._accumulation(self._training.loader, self._training.taken)
            self.args.gradient_accumulation_steps = num_batches
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _accumulation(self, loader: Loader, taken: int) -> int:
        given = self.args.gradient_accumulation_steps
        if loader.global_batch_size is None:
            return given
        return _driving.accumulation(loader, taken, given, _ACCUMULATION)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Before all else, so that no whole checkpoint lacks it.
        if self._training is not None and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_NAME).write_text(json.dumps(self._training.trained.state_dict()))
        super()._save_checkpoint(model, trial)

    def training_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if self._training is None:
            return super().training_step(model, inputs, *args, **kwargs)
        self._check_batch(model, inputs)
        compute = self.compute_loss  # perhaps a subclass's, which an override here would miss

        def weightless(*args: Any, **kwargs: Any) -> Any:
            return compute(*args, **kwargs).nan_to_num() * 0

        with temporarily(
            self, compute_loss=weightless if self._training.is_idle(inputs) else compute
        ):
            return super().training_step(model, inputs, *args, **kwargs)

    def _check_agreement(self, loader: Loader) -> None:
        """Refuse a loader that the trainer's collator, tokenizer or pad id does not suit."""
        sources, collator = cursor_of(loader).feed.sources, self.data_collator
        is_plain = collator in (self._default_collator, transformers.default_data_collator)
        if not (is_plain or collates_with(sources, collator)):
            raise ConfigError(
                "data_collator= cannot be applied to a loader, whose batches are complete. Leave "
                "it out, and give it to sf.dataset(collate=) or change samples with map()."
            )
        if self.processing_class is not None:
            check_tokenizers(sources, self.processing_class)
        wanted = self._models_pad_id()
        for pad_id, is_stated in pad_ids(sources):
            if wanted not in (None, pad_id):
                if is_stated:
                    raise self._wrong_padding(pad_id)
                if not self._is_causal():  # else what follows a row's last target has no effect
                    self._other_pad_ids.add(pad_id)

    def _check_batch(self, model: Any, batch: Any) -> None:
        """Refuse a batch whose padding or packing the model would mistake."""
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(ids, torch.Tensor):
            return
        for pad_id in self._other_pad_ids:
            if (ids[..., -1] == pad_id).any():
                raise self._wrong_padding(pad_id)
        if "position_ids" not in batch or getattr(batch.get("labels"), "shape", 0) != ids.shape:
            return
        if "packed" not in self._leaks:  # at the first step, which all ranks reach together
            self._leaks["packed"] = self._find_leak(model, self._prepare_inputs(batch), model)
        if (leak := self._leaks["packed"]) and shares_rows(batch, self._is_causal()):
            raise ConfigError(
                f"{leak}, so a row's documents would run together. Use corpus.rows(seq_len), "
                'which has one a row, with fields=("input_ids", "labels", "attention_mask"). With '
                "those fields, pack() and windows() train on each row as one text."
            )

    def _wrong_padding(self, pad_id: int) -> ConfigError:
        wanted = self._models_pad_id()
        return ConfigError(
            f"The loader pads input_ids with {pad_id}, but the model's pad_token_id is {wanted}. "
            f"Pass pad_id={wanted} to sf.dataset or the view."
        )

    def _models_pad_id(self) -> int | None:
        model = stock_model(self.model)
        pad_id = model and getattr(model.config.get_text_config(), "pad_token_id", None)
        return None if pad_id is None or pad_id < 0 else pad_id

    def _is_causal(self) -> bool:
        model = stock_model(self.model)
        return model is None or (model.can_generate() and not model.config.is_encoder_decoder)

    def _ctc_reduction(self) -> str | None:
        model = stock_model(self.model)
        is_ctc = any(kind.__name__.endswith("ForCTC") for kind in type(model).__mro__)
        return model.config.ctc_loss_reduction if is_ctc else None

    def _find_leak(self, model: Any, batch: Batch, forward: Callable[..., Any]) -> str:
        """Why attention crosses the documents of a row, or "" if it does not."""
        if self.get_cp_size() > 1:
            return "Under accelerate's context parallelism, attention crosses documents"
        if (inner := stock_model(self.model)) is None:  # the user's own, whose outputs are unknown
            return ""
        mixed = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None
        name, epsilon = type(inner).__name__, torch.finfo(mixed or inner.dtype).eps
        modes = {module: module.training for module in model.modules()}
        model.eval()  # without dropout
        try:
            crosses = crosses_documents(forward, batch, epsilon, self._is_causal())
        except ConfigError:
            raise
        except Exception as error:
            is_users_own = not type(self.model).__module__.startswith(("transformers.", "peft."))
            failed = f"{name} cannot be shown to keep documents apart ({error!r})"
            return "" if is_users_own else failed
        finally:
            for module, mode in modes.items():
                module.training = mode
        return f"{name} lets a document see the one before it" if crosses else ""

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        is_stock = type(self.model).__module__.startswith("transformers.")
        keys = inputs if is_stock and isinstance(inputs, Mapping) else ()
        if "labels" not in keys and ("targets" in keys or "mel" in keys):
            raise ConfigError('A transformers model needs a loader made with fields="hf".')
        return super().compute_loss(model, inputs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, Loader):
            return Evaluation(data, self._place(), self.accelerator)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return Evaluation(test_dataset, self._place(), self.accelerator)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, Evaluation):
            return dataloader.samples
        return super().num_examples(dataloader)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Count each sample once, and each target equally, whatever the batches and ranks."""
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        self._check_agreement(dataloader.loader)
        output = self._loop(dataloader, self.compute_metrics, arguments)
        if f"{metric_key_prefix}_loss" in output.metrics:
            loss = dataloader.total_loss(self._ctc_reduction())
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        if description == "Prediction" and dataloader.any_rank_has_left_out():
            # Every sample gets a prediction, though bad and unscored ones are in no metric.
            dataloader.keeps_unscored = True
            output = self._loop(dataloader, None, arguments)._replace(metrics=output.metrics)
        return output

    def _loop(self, evaluation: Evaluation, metrics: Any, arguments: tuple[Any, ...]) -> Any:
        """Trainer's own loop over the batches, with its outputs in the dataset's order."""

        def sorted_metrics(results: Any) -> Any:
            parts = results.predictions, results.label_ids, results.inputs, results.losses
            return metrics(transformers.EvalPrediction(*map(evaluation.in_order, parts)))

        sorts = metrics is not None and not self.args.batch_eval_metrics
        with (
            temporarily(
                self.args, average_tokens_across_devices=False
            ),  # a loss is its batch's own mean
            temporarily(self, _evaluation=evaluation, gather_function=evaluation.gather),
            temporarily(self, compute_metrics=sorted_metrics if sorts else metrics),
        ):
            output = super().evaluation_loop(*arguments)
        predictions, labels = map(evaluation.in_order, (output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> Any:
        items = super()._get_num_items_in_batch(batch_samples, device)
        if self._evaluation is None or items is None:
            return items
        items = items * self._peers()  # Trainer divides by them, even a count that it did not pool
        self._evaluation.targets = round(float(items))  # Trainer knows whether a model shifts
        return items

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is not None:
            self._check_batch(model, inputs)
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation is not None and loss is not None:
            self._evaluation.add_loss(loss, self._ctc_reduction())
        return loss, *others

    def _peers(self) -> int:
        """How many processes work on each batch."""
        return self.get_tp_size() * self.get_cp_size()

    def _place(self) -> Place:
        if self.args.n_gpu > 1:
            raise ConfigError(
                f"Trainer would use nn.DataParallel over {self.args.n_gpu} GPUs, which cuts a "
                "loader's batches apart wrongly. Start one process per GPU, with torchrun or "
                "accelerate launch, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        if self.get_sp_size() > 1:
            raise ConfigError(
                "DeepSpeed's sequence parallelism deals out batches itself, so it cannot take a "
                "loader. Give it a view, such as corpus.pack(2048), as an ordinary dataset."
            )
        peers = self._peers()
        return Place(
            self.accelerator.process_index // peers, self.accelerator.num_processes // peers
        )


class _Training(transformers.TrainerCallback):
    """One run's batches, and a callback that keeps Trainer's idea of the epoch true to them."""

    def __init__(self, loader: Loader, steps_done: int) -> None:
        self.loader = loader
        self.steps_done = steps_done
        # Where the last update ended: Trainer fetches a whole update's batches before it begins.
        self.trained = _driving.bookmark(loader)
        self.taken = 0  # batches, since Trainer began its present loop over an epoch
        self._idle: list[Batch] = []  # those of this update's batches that have no scored row

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        batches = _driving.ScoredBatches(self.loader)
        for batch in batches:
            if batches.idle:
                # Trainer divides by the count of labels, which a user's collate may have made anew.
                if isinstance(batch, Mapping) and torch.is_tensor(labels := batch.get("labels")):
                    batch = {**batch, "labels": torch.full_like(labels, IGNORED)}
                self._idle.append(batch)
            self.taken += 1
            yield batch

    def is_idle(self, batch: Batch) -> bool:
        return any(batch is one for one in self._idle)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = cursor_of(self.loader).epochs_done

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = cursor_of(self.loader).epochs_done
        self.trained = _driving.bookmark(self.loader)
        self._idle.clear()


def stock_model(model: Any) -> Any:
    """The outermost model of transformers inside any wrappers, or None if it has none."""
    modules = model.modules()
    return next((one for one in modules if isinstance(one, transformers.PreTrainedModel)), None)


def refuse_trainer(name: str) -> NoReturn:
    raise ConfigError(
        f"TRL's {name} cannot be fed by a loader: it makes its batches in a way of its own. Give "
        "it a datasets.Dataset, or use SFTTrainer, DPOTrainer or RewardTrainer from "
        "shardfeed.integrations.trl."
    )


@contextmanager
def temporarily(owner: object, **values: Any) -> Iterator[None]:
    """Give an object these attributes for a while."""
    own = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(own)


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        other = ", or set ignore_data_skip=True to begin the data anew"
        raise StateError(
            f"Cannot read {path} ({error}). Resume from a whole checkpoint that a LoaderTrainer "
            f"saved{other if path.name == _STATE_NAME else ''}."
        ) from error
