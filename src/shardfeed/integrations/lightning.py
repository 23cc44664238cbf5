"""A Lightning data module, fed by loaders."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batch, Rows
from shardfeed.integrations import _driving
from shardfeed.loader.loader import Loader, cursor_of
from shardfeed.loader.ranks import Place

import_extra("lightning", "lightning")

from lightning.pytorch import Callback, LightningDataModule, Trainer  # noqa: E402

__all__ = ["LoaderDataModule"]

Loaders = Loader | Sequence[Loader] | Mapping[str, Loader]

_ALWAYS = -1  # as reload_dataloaders_every_n_epochs, it makes Lightning ask again in the same epoch


class LoaderDataModule(LightningDataModule):
    """Loaders for a Lightning `Trainer`, which then resumes exactly from any checkpoint.

    Args:
        train: Its state goes into every checkpoint, and loads at any world size.
        val: A loader, or a list or dict of them. Every validation runs their first epoch.
        test: Likewise, for `Trainer.test`.
        predict: Likewise, for `Trainer.predict`.
        remix: Whether a resume accepts other sources and weights, as in `Loader.load_state_dict`.
        changed: The sources whose data was repaired since the checkpoint, likewise.
    """

    def __init__(
        self,
        train: Loader | None = None,
        val: Loaders | None = None,
        test: Loaders | None = None,
        predict: Loaders | None = None,
        *,
        remix: bool = False,
        changed: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        self._train = None if train is None else _checked("train", train)
        self._others = {"val": val, "test": test, "predict": predict}
        self._remix = remix
        self._changed = changed
        self._first_epoch = 0 if train is None else train.epoch  # the loader's, at Lightning's 0
        self._epoch: _LightningEpoch | None = None
        self._saved_epoch: int | None = None  # of the loader, in the loop that a checkpoint cut
        self._start: _FitStart | None = None
        for name, loaders in self._others.items():
            hook = f"{name}_dataloader"
            if loaders is None and getattr(type(self), hook) is getattr(LoaderDataModule, hook):
                setattr(self, hook, None)  # Lightning runs whichever loops it finds a hook for

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        """Lightning sets this before any hook, which a subclass might override."""
        self._trainer = trainer
        if trainer is None or isinstance(trainer, _ExactTrainer):
            return
        kind = type(trainer)
        is_plain = kind is Trainer
        trainer.__class__ = (
            _ExactTrainer if is_plain else type(kind.__name__, (_ExactTrainer, kind), {})
        )
        trainer.callbacks.append(_IdleBatches())

    @property
    def idle(self) -> bool:
        """Whether the training batch has no scored row, and only keeps this rank in step."""
        return self._epoch is not None and self._epoch.batches.idle

    def train_dataloader(self) -> Any:
        if self._train is None:
            raise ConfigError("This LoaderDataModule has no loader to train on. Pass train=.")
        _driving.seat(self._train, self._place())
        iter(self._train)  # raises if no epoch has a whole step
        if _pending_checkpoint(self.trainer):
            # Asked from configure_optimizers or the like, before Lightning has restored its loops.
            # Only the length is of use, and Lightning must ask again once it has.
            self.trainer.reload_dataloaders_every_n_epochs = _ALWAYS
            return _driving.bookmark(self._train)
        self._start = self._start or _FitStart(self._train, _updates_done(self.trainer))
        # Lightning otherwise takes all epochs to be as long as the first, which is untrue under a
        # frame budget or a ramp, and after a resume with other batches.
        self.trainer.reload_dataloaders_every_n_epochs = 1
        loop = self.trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        if loop.restarting and self._saved_epoch is not None and progress.current.processed:
            number, done = self._saved_epoch, progress.current.processed
        else:
            cursor_of(self._train).begin_epoch()
            number, done = self._train.epoch, 0
        previous, self._saved_epoch = self._epoch, None
        self._epoch = _LightningEpoch(self._train, number, done, self.trainer)
        if previous is not None and loop.epoch_loop.restarted_on_train_batch_end:
            # The checkpoint was of an epoch's last batch. Lightning notices that, and restarts its
            # count, by comparing the count with the length of the next epoch, which may be longer.
            progress.current.completed = len(self._epoch)
        return self._epoch

    def val_dataloader(self) -> Any:
        return self._first_epochs("val")

    def test_dataloader(self) -> Any:
        return self._first_epochs("test")

    def predict_dataloader(self) -> Any:
        return self._first_epochs("predict")

    def state_dict(self) -> dict[str, Any]:
        if self._train is None:
            return {}
        if self._epoch is None:
            return {"loader": self._train.state_dict(), "epoch": self._saved_epoch}
        return {"loader": self._epoch.trained().state_dict(), "epoch": self._epoch.number}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning also calls this to test a checkpoint, which must not move the training.
        if self._train is None or (self.trainer is not None and self.trainer.state.fn != "fit"):
            return
        _driving.resume(self._train, state_dict["loader"], self._remix, self._changed)
        self._epoch, self._saved_epoch, self._start = None, state_dict["epoch"], None
        if self.trainer is not None:  # some strategies set the optimizers up before they load
            self.trainer.reload_dataloaders_every_n_epochs = _ALWAYS

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._start = None
            accumulated = self.trainer and self.trainer.accumulate_grad_batches
            if isinstance(accumulated, _driving.Accumulation):
                self.trainer.accumulate_grad_batches = 1
        if self._train is not None:
            self._train.close()

    def count_updates(self) -> int | None:
        """The optimizer steps of the whole run, or None if it does not run whole epochs."""
        trainer = self.trainer
        whole_epochs = (type(limit := trainer.limit_train_batches), limit) == (float, 1.0)
        if self._train is None or not whole_epochs or trainer.max_epochs in (None, -1, 0):
            return None
        self._start = self._start or _FitStart(self._train, _updates_done(trainer))
        return self._start.total_updates(
            self._first_epoch + trainer.max_epochs,
            trainer.accumulate_grad_batches,
            trainer.max_steps,
        )

    def _first_epochs(self, name: str) -> Any:
        def first_epoch(loader: object) -> _SharedEpoch:
            strategy, predicts = self.trainer.strategy, name == "predict"
            return _SharedEpoch(_checked(name, loader), self._place(), strategy, predicts)

        loaders = self._others[name]
        if isinstance(loaders, Mapping):
            return {key: first_epoch(loader) for key, loader in loaders.items()}
        if isinstance(loaders, list | tuple):
            return [first_epoch(loader) for loader in loaders]
        return first_epoch(loaders)

    def _place(self) -> Place:
        ranks = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return Place(ranks["rank"], ranks["num_replicas"])


class _FitStart:
    """Where a `fit` began, from which its length is counted once, however often it is asked for."""

    def __init__(self, loader: Loader, updates_done: int) -> None:
        self._loader = _driving.bookmark(loader)
        self._done = updates_done
        self._totals: dict[tuple[int, int, int], int] = {}

    def total_updates(self, epochs: int, accumulated: int, max_steps: int) -> int:
        if (key := (epochs, accumulated, max_steps)) not in self._totals:
            most = max_steps - self._done if max_steps >= 0 else float("inf")
            left = _driving.updates_left(self._loader, epochs, accumulated, most)
            self._totals[key] = self._done + left
        return self._totals[key]


class _SharedEpoch(_driving.FirstEpoch):
    """A first epoch for the user's own losses and metrics, which cannot weigh an idle batch.

    Ranks that validate may meet at every step, so all must take equally many. A step that would
    leave one idle is therefore made again, with its rows shared among them all.
    """

    def __init__(self, loader: Loader, place: Place, strategy: Any, predicts: bool) -> None:
        super().__init__(loader, place, unshuffled=predicts)
        self.keeps_unscored, self._strategy = predicts, strategy

    def __iter__(self) -> Iterator[Batch]:
        batches = super().__iter__()
        if self.keeps_unscored or self.loader.world_size == 1:
            return (batch for batch in batches if not self.idle)
        return self._shared(batches)

    def _shared(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        spare: list[Rows] = []  # too few for a step, so they wait for more or join the last one
        last: tuple[Batch, Rows] | None = None
        with self.loader:
            for batch in batches:
                if self._strategy.reduce_boolean_decision(self.idle, all=False):
                    spare += self._all_ranks_rows()
                    if sum(len(rows.sample) for rows in spare) < self.loader.world_size:
                        continue
                    batch, spare = self._read(self._own_share(spare)), []
                if last:
                    yield last[0]
                last = batch, self.rows
            if spare:  # with fewer samples than ranks, each rank takes all, which keeps a mean true
                parts = [last[1], self._own_share(spare)] if last else spare
                yield self._read(_driving.joined_rows(parts))
            elif last:
                yield last[0]

    def _all_ranks_rows(self) -> list[Rows]:
        own = {} if self.idle else {self.loader.rank: self.rows}  # tensor-parallel peers are alike
        found: dict[int, Rows] = {}
        for process in range(self._strategy.world_size):
            found |= self._strategy.broadcast(own, process)
        return list(found.values())

    def _own_share(self, parts: Sequence[Rows]) -> Rows:
        rows = _driving.joined_rows(parts)
        shares = np.array_split(np.arange(len(rows.sample)), self.loader.world_size)
        return rows.take(shares[self.loader.rank])


class _LightningEpoch:
    """The rest of one epoch of a loader, for a loop that has counted `done` batches already."""

    def __init__(self, loader: Loader, number: int, done: int, trainer: Any) -> None:
        self.number = number
        self.batches = _driving.ScoredBatches(loader)
        self._loader = loader
        self._trainer = trainer
        self._length = done + cursor_of(loader).steps_left(number)
        # Under manual optimization, the user's step accumulates.
        automatic = trainer.lightning_module.automatic_optimization
        self._sets_accumulation = automatic and loader.global_batch_size is not None
        self._update_start = -1, loader  # the count of updates, and the loader, as the last began

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self.batches)
        while self._loader.epoch == self.number:
            if (updates := self._updates()) != self._update_start[0]:
                self._update_start = updates, _driving.bookmark(self._loader)
                if self._sets_accumulation:
                    self._set_accumulation()
            if (batch := next(batches, None)) is not None:
                yield batch

    def trained(self) -> Loader:
        """The loader, less the batches of an unfinished update, whose gradients are not saved."""
        updates, before = self._update_start
        return before if updates == self._updates() else self._loader

    def _set_accumulation(self) -> None:
        trainer, name = self._trainer, "accumulate_grad_batches"
        given, first = getattr(trainer, name), trainer.fit_loop.batch_idx + 1
        batches = _driving.accumulation(self._loader, first, given, name)
        if not trainer.strategy.handles_gradient_accumulation:
            trainer.accumulate_grad_batches = batches
        elif batches != given:
            raise ConfigError(
                f"{type(trainer.strategy).__name__} keeps to {name}={given}, but the loader's next "
                f"update has {batches} batches. Pass that number, with one global_batch_size and "
                "drop_last=True."
            )

    def _updates(self) -> int:
        if self._sets_accumulation or self._trainer.accumulate_grad_batches > 1:
            return self._trainer.global_step
        return self._trainer.fit_loop.epoch_loop.batch_progress.total.processed

    # Lightning warns of a mid-epoch resume unless it finds these two. It does not load their state
    # at an epoch's end, so the data module keeps the real one.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _ExactTrainer(Trainer):
    """The class of a trainer that has been given a `LoaderDataModule`.

    Lightning multiplies one epoch's length by the number of epochs, and has no hook for data whose
    epochs differ. A learning-rate schedule built on that figure would end early or late.
    """

    @property
    def estimated_stepping_batches(self) -> float:
        estimated, data = super().estimated_stepping_batches, self.datamodule
        return (isinstance(data, LoaderDataModule) and data.count_updates()) or estimated


class _IdleBatches(Callback):
    """Gives no gradient to a training batch that has no scored row."""

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if isinstance(trainer.datamodule, LoaderDataModule) and trainer.datamodule.idle:
            loss.register_hook(lambda gradient: gradient * 0)


def _pending_checkpoint(trainer: Any) -> dict[str, Any]:
    """The checkpoint that Lightning has read and not yet finished restoring; else empty."""
    return trainer._checkpoint_connector._loaded_checkpoint  # noqa: SLF001


def _updates_done(trainer: Any) -> int:
    """Under manual optimization, Lightning counts batches, however often optimizers step."""
    checkpoint = _pending_checkpoint(trainer)
    if trainer.lightning_module.automatic_optimization:
        return checkpoint.get("global_step", trainer.global_step)
    loop = checkpoint["loops"]["fit_loop"] if checkpoint else trainer.fit_loop.state_dict()
    return loop["epoch_loop.batch_progress"]["total"]["processed"]


def _checked(name: str, loader: object) -> Loader:
    if not isinstance(loader, Loader):
        raise ConfigError(
            f"{name}= takes a shardfeed.Loader, not a {type(loader).__name__}. Wrap a view or "
            "a mix in one."
        )
    return loader
