"""The transformers `Trainer`, fed by loaders."""

import json
import math
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.batches import Batch
from shardfeed.integrations import _driving
from shardfeed.loader.loader import Loader
from shardfeed.loader.ranks import Place

import_extra("transformers", "transformers")
import_extra("accelerate", "transformers")

import transformers  # noqa: E402
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint  # noqa: E402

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
    """

    def __init__(self, *args: Any, remix: bool = False, **kwargs: Any) -> None:
        if not hasattr(transformers.Trainer, "_run_epoch"):
            raise ConfigError(
                f"LoaderTrainer does not work with transformers {transformers.__version__}. "
                "Run: pip install 'transformers>=5.3,<6'"
            )
        super().__init__(*args, **kwargs)
        self._remix = remix
        self._first_states: weakref.WeakKeyDictionary[Loader, dict] = weakref.WeakKeyDictionary()
        self._training: _Training | None = None
        self._evaluation: Evaluation | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.auto_find_batch_size:
            raise ConfigError("auto_find_batch_size cannot change a loader's batches. Turn it off.")
        _driving.seat(loader, self._place())
        # Without a checkpoint, each call is a new run, as each trial of a search must be.
        loader.load_state_dict(self._first_states.setdefault(loader, loader.state_dict()))

        folder, steps_done = resume_from_checkpoint, 0
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            steps_done = _read(Path(folder, "trainer_state.json"))["global_step"]
            if not self.args.ignore_data_skip:
                loader.load_state_dict(_read(Path(folder, _STATE_NAME)), remix=self._remix)

        self._training = _Training(loader, steps_done)
        self.callback_handler.callbacks.insert(0, self._training)  # others may save or log
        try:
            return super().train(folder or resume_from_checkpoint, *args, **kwargs)
        finally:
            self.remove_callback(self._training)
            self._training = None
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
        iter(loader)  # says so, if no epoch has a whole step
        if args.max_steps > 0:
            epochs, steps = sys.maxsize, args.max_steps
        else:
            left = _updates_left(loader, args.num_train_epochs, accumulated)
            epochs, steps = math.ceil(args.num_train_epochs), dataloader.steps_done + left
        if steps <= dataloader.steps_done:
            epochs = 0
        samples, stretch = _driving.epoch_size(loader), max(steps, 1)
        batch = accumulated * samples // max(len(loader), 1)
        return epochs, stretch, samples, steps * batch, batch, stretch * accumulated, steps

    def _run_epoch(self, **kwargs: Any) -> None:
        """Run what is left of the loader's epoch, skipping nothing.

        Trainer would take all epochs to be as long as the first, which is untrue under a frame
        budget and after a resume with other batches.
        """
        if self._training is not None:
            left = _driving.begin_epoch(self._training.loader)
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
        return items * self._peers()  # Trainer divides by them, even a count that it did not pool

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation is not None and loss is not None:
            self._evaluation.add_loss(loss)
        return loss, *others

    def _peers(self) -> int:
        """How many processes work on each batch."""
        return self.get_tp_size() * self.get_cp_size()

    def _place(self) -> Place:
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
        state.epoch = _driving.epochs_done(self.loader)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = _driving.epochs_done(self.loader)
        self.trained = _driving.bookmark(self.loader)


def _updates_left(loader: Loader, epochs: float, accumulated: int) -> int:
    """The optimizer steps until `epochs` are done. An epoch's last may take fewer batches."""
    total = 0
    for epoch in range(loader.epoch, math.ceil(epochs)):
        left = _driving.steps_left(loader, epoch)
        updates = math.ceil(left / accumulated)
        if epochs < epoch + 1:
            whole = math.ceil((len(loader) if epoch == loader.epoch else left) / accumulated)
            updates -= whole - math.ceil((epochs - epoch) * whole)
        total += max(updates, 0)
    return total


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        other = ", or set ignore_data_skip=True to begin the data anew"
        raise StateError(
            f"Cannot read {path} ({error}). Resume from a whole checkpoint that a LoaderTrainer "
            f"saved{other if path.name == _STATE_NAME else ''}."
        ) from error
