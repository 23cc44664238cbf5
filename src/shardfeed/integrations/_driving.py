"""What both trainers do with a loader: place it, count its steps, and loop over it."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.batches import Batch
from shardfeed.loader.devices import delivery_to
from shardfeed.loader.loader import Loader, cursor_of, supply_of
from shardfeed.loader.ranks import Place


def seat(loader: Loader, place: Place) -> None:
    """Give the loader the trainer's data-parallel coordinates, unless it was given its own."""
    cursor_of(loader).seat(place)
    if (loader.rank, loader.world_size) != place:
        raise ConfigError(
            f"The loader was made as rank {loader.rank} of {loader.world_size}, but the trainer's "
            f"data-parallel rank is {place.rank} of {place.world_size}, so samples would be lost "
            "or repeated. Leave out rank= and world_size=: the trainer then sets them."
        )


def bookmark(loader: Loader) -> Loader:
    """A loader that stays where this one is now. It costs less than a state, and can give one."""
    return copy.copy(loader)


def resume(
    loader: Loader,
    state: Mapping[str, Any],
    moved: bool,
    remix: bool,
    changed: Iterable[str] | None,
) -> None:
    """Load a checkpoint's state. `moved` says that the user has positioned the loader."""
    before = loader.position
    loader.load_state_dict(state, remix=remix, changed=changed)
    if moved and before != loader.position:
        warn(
            f"The loader was moved to position {before:,}, but the checkpoint puts it at "
            f"{loader.position:,}, and training goes on from there. To pass over batches after a "
            "resume, call loader.skip(steps) in a callback, when training begins."
        )


def updates_left(loader: Loader, epochs: float, accumulated: int, most: float = math.inf) -> int:
    """The optimizer steps until `epochs` are done. An epoch's last may take fewer batches.

    Counting stops once it has reached `most`.
    """
    cursor, total = cursor_of(loader), 0
    for epoch in range(loader.epoch, math.ceil(epochs)):
        if total >= most:
            break
        left = cursor.steps_left(epoch)
        updates = math.ceil(left / accumulated)
        if epochs < epoch + 1:
            whole = math.ceil((len(loader) if epoch == loader.epoch else left) / accumulated)
            updates -= whole - math.ceil((epochs - epoch) * whole)
        total += max(updates, 0)
    return int(min(total, most))


def rest_of_epoch(loader: Loader) -> Iterator[Batch]:
    """Batches of tensors from the position on. Unlike a plain loop, this never starts again."""
    cursor_of(loader).continue_next_loop()
    if supply_of(loader).device is not None:
        return iter(loader)
    return map(delivery_to(import_extra("torch", "torch").device("cpu")).send, loader)


class FirstEpoch:
    """A loader's first epoch, anew on every loop, so that evaluations can be compared."""

    def __init__(self, loader: Loader, place: Place) -> None:
        seat(loader, place)
        if cursor_of(loader).feed.drop_last:
            warn(
                "This loader drops its last incomplete step, so the evaluation may miss samples. "
                "Make it with shuffle=False, or with drop_last=False."
            )
        self._loader = bookmark(loader)
        self._loader.seek(position=0)
        self._steps = len(self._loader)
        self.samples = cursor_of(loader).epoch_size
        self.real_rows = 0  # of the latest batch; any after them are fillers

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        with self._loader as loader:
            loader.seek(position=0)
            counters = supply_of(loader).counters
            before, folds = counters.samples, cursor_of(loader).feed.rows_per_sample
            for batch in rest_of_epoch(loader):
                self.real_rows, before = (counters.samples - before) * folds, counters.samples
                yield batch
