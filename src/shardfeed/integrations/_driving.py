"""What a trainer needs of a loader beyond its public face. Only this module looks inside one."""

import copy
from collections.abc import Iterator

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.batches import Batch
from shardfeed.loader.devices import delivery_to
from shardfeed.loader.loader import Loader
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Mark
from shardfeed.loader.stats import Counters


def seat(loader: Loader, place: Place) -> None:
    """Give the loader the trainer's data-parallel coordinates, unless it was given its own."""
    loader._placement.settle(place)
    if (loader.rank, loader.world_size) != place:
        raise ConfigError(
            f"The loader was made as rank {loader.rank} of {loader.world_size}, but the trainer's "
            f"data-parallel rank is {place.rank} of {place.world_size}, so samples would be lost "
            "or repeated. Leave out rank= and world_size=: the trainer then sets them."
        )


def epoch_size(loader: Loader) -> int:
    return loader._run.epochs.size


def epochs_done(loader: Loader) -> float:
    epoch = loader._run.epochs.around(loader.position)
    return loader.epoch + (loader.position - epoch.start) / len(epoch)


def steps_left(loader: Loader, epoch: int) -> int:
    """The steps of that epoch that are still to come. Under a frame budget, epochs differ."""
    if epoch < loader.epoch:
        return 0
    epochs = loader._run.epochs
    mark = loader._mark if epoch == loader.epoch else Mark(epochs.start_of(epoch))
    return loader._steps().count_from(mark, epochs.start_of(epoch + 1))


def begin_epoch(loader: Loader) -> int:
    """The steps of the next loop that has any: a resume with larger batches may leave it none."""
    if not steps_left(loader, loader.epoch):
        next(rest_of_epoch(loader), None)  # drops the tail, or says that no epoch has a step
    return steps_left(loader, loader.epoch)


def bookmark(loader: Loader) -> Loader:
    """A loader that stays where this one is now. It costs less than a state, and can give one."""
    return copy.copy(loader)


def rest_of_epoch(loader: Loader) -> Iterator[Batch]:
    """Batches of tensors from the position on. Unlike a plain loop, this never starts again."""
    loader._last_event = None
    if loader._supply.device is not None:
        return iter(loader)
    return map(delivery_to(import_extra("torch", "torch").device("cpu")).send, loader)


class FirstEpoch:
    """A loader's first epoch, afresh on every loop, so that evaluations can be compared."""

    def __init__(self, loader: Loader, place: Place) -> None:
        seat(loader, place)
        if loader._feed.drop_last:
            warn(
                "This loader drops its last incomplete step, so the evaluation may miss samples. "
                "Make it with shuffle=False, or with drop_last=False."
            )
        self._loader = bookmark(loader)
        self._loader.seek(position=0)
        self._loader._supply.counters = Counters()
        self._steps = len(self._loader)
        self.samples = epoch_size(loader)
        self.real_rows = 0  # of the latest batch; any after them are fillers

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        with self._loader as loader:
            loader.seek(position=0)
            before = loader._supply.counters.samples
            for batch in rest_of_epoch(loader):
                self.real_rows, before = (
                    loader._supply.counters.samples - before,
                    loader._supply.counters.samples,
                )
                yield batch
