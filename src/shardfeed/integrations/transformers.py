"""The transformers `Trainer`, fed by loaders."""

import json
import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, StateError, warn
from shardfeed.datasets.batches import Batch
from shardfeed.integrations import _driving
from shardfeed.loader.loader import Loader, cursor_of
from shardfeed.loader.ranks import Place

import_extra("transformers", "transformers")
import_extra("accelerate", "transformers")

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint  # noqa: E402

from shardfeed.integrations._attention import crosses_documents, has_packed_rows  # noqa: E402
from shardfeed.integrations._evaluation import Evaluation  # noqa: E402

__all__ = ["LoaderTrainer"]

_STATE_NAME = "loader_state.json"


class LoaderTrainer(transformers.Trainer):
    """A `transformers.Trainer` whose datasets may be loaders, made with `fields="hf"`.

    The loader decides the batch size, the order and where epochs end. Each checkpoint holds its
    state, so a resume reads nothing twice, at any world size. To extend another subclass of
    `Trainer`, list this class first: `class Mine(LoaderTrainer, Seq2SeqTrainer)`.

    Args:
        remix: Whether a resume accepts other sources and weights, as in `Loader.load_state_dict`.
        changed: The sources whose data was repaired since the checkpoint, likewise.
    """

    def __init__(
        self, *args: Any, remix: bool = False, changed: Iterable[str] | None = None, **kwargs: Any
    ) -> None:
        if not hasattr(transformers.Trainer, "_run_epoch"):
            raise ConfigError(
                f"LoaderTrainer does not work with transformers {transformers.__version__}. "
                "Run: pip install 'transformers>=5.3,<6'"
            )
        super().__init__(*args, **kwargs)
        self._remix = remix
        self._changed = changed
        self._first_states: weakref.WeakKeyDictionary[Loader, dict] = weakref.WeakKeyDictionary()
        self._left_at = 0  # the loader's position when the last run ended
        self._leak: str | None = None  # why attention crosses documents; "" if it does not
        self._training: _Training | None = None
        self._evaluation: Evaluation | None = None
        collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        if collator is not None and isinstance(self.train_dataset, Loader):
            warn(
                "data_collator is not applied to a loader, whose batches are complete. To change "
                "samples, use the dataset's map(); to collate your own, sf.dataset(collate=)."
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.auto_find_batch_size:
            raise ConfigError("auto_find_batch_size cannot change a loader's batches. Turn it off.")
        _driving.seat(loader, self._place())
        moved = loader.position != self._left_at
        first_state = self._first_states.setdefault(loader, loader.state_dict())

        folder, steps_done = resume_from_checkpoint, 0
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            steps_done = _read(Path(folder, "trainer_state.json"))["global_step"]
        if folder and not self.args.ignore_data_skip:
            state = _read(Path(folder, _STATE_NAME))
            _driving.resume(loader, state, moved, self._remix, self._changed)
        else:  # each call is a new run, as each trial of a search must be
            loader.load_state_dict(first_state)

        self._training = _Training(loader, steps_done)
        self.callback_handler.callbacks.insert(0, self._training)  # others may save or log
        try:
            return super().train(folder or resume_from_checkpoint, *args, **kwargs)
        finally:
            self.remove_callback(self._training)
            self._training, self._left_at = None, loader.position
            loader.close()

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
            left = cursor_of(self._training.loader).begin_epoch()
            kwargs.update(
                steps_in_epoch=left,
                num_update_steps_per_epoch=math.ceil(left / self.args.gradient_accumulation_steps),
                steps_trained_in_current_epoch=0,
            )
        super()._run_epoch(**kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Before all else, so that no whole checkpoint lacks it.
        if self._training is not None and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_NAME).write_text(json.dumps(self._training.trained.state_dict()))
        super()._save_checkpoint(model, trial)

    def training_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        packed = self._training is not None and {"input_ids", "position_ids", "labels"} <= {*inputs}
        if packed and self._leak is None:  # at the first step, which all ranks reach together
            self._leak = self._find_leak(model, self._prepare_inputs(inputs))
        if packed and self._leak and has_packed_rows(inputs):
            warn(
                f"{self._leak}, so the documents of a row may be trained on as one text. For one "
                "document per row, use corpus.rows(seq_len) instead of pack() or windows()."
            )
            self._leak = ""
        return super().training_step(model, inputs, *args, **kwargs)

    def _find_leak(self, model: Any, batch: Batch) -> str:
        """Why attention crosses the documents of a row, or "" if it does not."""
        if self.get_cp_size() > 1:
            return "Under accelerate's context parallelism, attention crosses documents"
        inner = [one for one in model.modules() if isinstance(one, transformers.PreTrainedModel)]
        if not inner:  # the user's own model, whose inputs and outputs are unknown
            return ""
        mixed = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None
        name, epsilon = type(inner[0]).__name__, torch.finfo(mixed or inner[0].dtype).eps
        modes = {module: module.training for module in model.modules()}
        model.eval()  # without dropout
        try:
            crosses = crosses_documents(model, batch, epsilon)
        except Exception as error:
            return f"Checking whether {name} keeps documents apart failed with {error!r}"
        finally:
            for module, mode in modes.items():
                module.training = mode
        return f"{name} lets a document see the one before it" if crosses else ""

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        stock_model = type(self.model).__module__.startswith("transformers.")
        if stock_model and "labels" not in inputs and ("targets" in inputs or "mel" in inputs):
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
        pooled = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False  # so that a loss is its own batch's mean
        self._evaluation, self.gather_function = dataloader, dataloader.gather
        try:
            output = super().evaluation_loop(*arguments)
        finally:
            self.args.average_tokens_across_devices = pooled
            self._evaluation, self.gather_function = None, self.accelerator.gather_for_metrics
        if f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = dataloader.mean_loss()
        return output

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> Any:
        items = super()._get_num_items_in_batch(batch_samples, device)
        if self._evaluation is None or items is None:
            return items
        items = items * self._peers()  # Trainer divides by them, even a count that it did not pool
        self._evaluation.recount(round(float(items)))
        return items

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation is not None and loss is not None:
            self._evaluation.add_loss(loss)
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

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return _driving.rest_of_epoch(self.loader)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = cursor_of(self.loader).epochs_done

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = cursor_of(self.loader).epochs_done
        self.trained = _driving.bookmark(self.loader)


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        other = ", or set ignore_data_skip=True to begin the data anew"
        raise StateError(
            f"Cannot read {path} ({error}). Resume from a whole checkpoint that a LoaderTrainer "
            f"saved{other if path.name == _STATE_NAME else ''}."
        ) from error
