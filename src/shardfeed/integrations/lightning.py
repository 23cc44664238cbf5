"""A Lightning data module, fed by loaders."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batch
from shardfeed.integrations import _driving
from shardfeed.loader.loader import Loader
from shardfeed.loader.ranks import Place

import_extra("lightning", "lightning")

from lightning.pytorch import LightningDataModule  # noqa: E402

__all__ = ["LoaderDataModule"]

Loaders = Loader | Sequence[Loader] | Mapping[str, Loader]


class LoaderDataModule(LightningDataModule):
    """Loaders for a Lightning `Trainer`, which then resumes exactly from any checkpoint.

    Args:
        train: Its state goes into every checkpoint, and loads at any world size.
        val: A loader, or a list or dict of them. Every validation runs their first epoch.
        test: Likewise, for `Trainer.test`.
        predict: Likewise, for `Trainer.predict`.
        remix: Whether a resume accepts other sources and weights, as in `Loader.load_state_dict`.
    """

    def __init__(
        self,
        train: Loader | None = None,
        val: Loaders | None = None,
        test: Loaders | None = None,
        predict: Loaders | None = None,
        *,
        remix: bool = False,
    ) -> None:
        super().__init__()
        self._train = None if train is None else _checked("train", train)
        self._others = {"val": val, "test": test, "predict": predict}
        self._remix = remix
        self._epoch: _Epoch | None = None
        self._saved_epoch: int | None = None  # of the loader, in the loop that a checkpoint cut
        for name, loaders in self._others.items():
            hook = f"{name}_dataloader"
            if loaders is None and getattr(type(self), hook) is getattr(LoaderDataModule, hook):
                setattr(self, hook, None)  # Lightning runs whichever loops it finds a hook for

    def train_dataloader(self) -> Any:
        if self._train is None:
            raise ConfigError("This LoaderDataModule has no loader to train on. Pass train=.")
        _driving.seat(self._train, self._place())
        iter(self._train)  # says so, if no epoch has a whole step
        # Lightning otherwise takes all epochs to be as long as the first, which is untrue under a
        # frame budget and after a resume with other batches.
        self.trainer.reload_dataloaders_every_n_epochs = 1
        loop = self.trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        if loop.restarting and self._saved_epoch is not None and progress.current.processed:
            number, done = self._saved_epoch, progress.current.processed
        else:
            _driving.begin_epoch(self._train)
            number, done = self._train.epoch, 0
        previous, self._saved_epoch = self._epoch, None
        self._epoch = _Epoch(self._train, number, done, progress)
        if previous is not None and loop.epoch_loop.restarted_on_train_batch_end:
            # The checkpoint was of an epoch's last batch. Lightning tells so, and counts afresh,
            # by holding its count against the length of the next epoch, which may be longer.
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
        if self._train is not None and (self.trainer is None or self.trainer.state.fn == "fit"):
            self._train.load_state_dict(state_dict["loader"], remix=self._remix)
            self._epoch, self._saved_epoch = None, state_dict["epoch"]

    def teardown(self, stage: str) -> None:
        if self._train is not None:
            self._train.close()

    def _first_epochs(self, name: str) -> Any:
        def first_epoch(loader: object) -> _driving.FirstEpoch:
            return _driving.FirstEpoch(_checked(name, loader), self._place())

        loaders = self._others[name]
        if isinstance(loaders, Mapping):
            return {key: first_epoch(loader) for key, loader in loaders.items()}
        if isinstance(loaders, list | tuple):
            return [first_epoch(loader) for loader in loaders]
        return first_epoch(loaders)

    def _place(self) -> Place:
        ranks = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return Place(ranks["rank"], ranks["num_replicas"])


class _Epoch:
    """The rest of one epoch of a loader, for a loop that has counted `done` batches already."""

    def __init__(self, loader: Loader, number: int, done: int, progress: Any) -> None:
        self.number = number
        self._loader = loader
        self._progress = progress
        self._length = done + _driving.steps_left(loader, number)
        self._before_fetch = -1, loader

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        batches = _driving.rest_of_epoch(self._loader)
        while self._loader.epoch == self.number:
            self._before_fetch = self._progress.total.processed, _driving.bookmark(self._loader)
            if (batch := next(batches, None)) is not None:
                yield batch

    def trained(self) -> Loader:
        """The loader, less any batch that is still being worked on: a resume does that again."""
        processed, before = self._before_fetch
        return before if processed == self._progress.total.processed else self._loader

    # Lightning warns of a mid-epoch resume unless it finds these two. It does not load their state
    # at an epoch's end, so the data module keeps the real one.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _checked(name: str, loader: object) -> Loader:
    if not isinstance(loader, Loader):
        raise ConfigError(
            f"{name}= takes a shardfeed.Loader, not a {type(loader).__name__}. Wrap a view or "
            "a mix in one."
        )
    return loader
