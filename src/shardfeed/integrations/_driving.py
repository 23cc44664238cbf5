"""What both trainers do with a loader: place it, count its steps, and loop over it."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.batches import Batch, Rows
from shardfeed.loader.devices import delivery_to
from shardfeed.loader.loader import Loader, cursor_of, supply_of
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import History, Mark
from shardfeed.order.shuffle import Shuffle


def seat(loader: Loader, place: Place) -> None:
    """Give the loader the trainer's data-parallel coordinates, unless it was given its own."""
    cursor_of(loader).placement.settle(place)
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
    loader: Loader, state: Mapping[str, Any], remix: bool, changed: Iterable[str] | None
) -> None:
    """Load a checkpoint's state, unless that would undo a `seek` or `skip` to beyond it."""
    before, history = loader.position, cursor_of(loader).history
    moves = {leg.cause for leg in history.legs if leg.first == history.batches}
    loader.load_state_dict(state, remix=remix, changed=changed)
    if before > loader.position and moves & {"seek", "skip"}:
        raise StateError(
            f"The loader was moved to position {before:,}, but the checkpoint puts it back at "
            f"{loader.position:,}. Leave it unmoved; to pass over batches after a resume, call "
            "loader.skip(steps) in a callback, when training begins."
        )


class Accumulation(int):
    """The batches of an update that begins after `first` batches of the trainer's epoch.

    Both trainers end an update where `batches % accumulation == 0`, which under a ramp, or after a
    resume on other ranks, is the wrong place. So this number takes remainders from `first`.
    """

    first = 0

    def __rmod__(self, batches: int) -> int:
        return (batches - self.first) % int(self)

    def __reduce__(self) -> tuple[Any, ...]:  # as checkpoints and loggers should have it
        return int, (int(self),)


def accumulation(loader: Loader, first: int, given: int, name: str) -> Accumulation:
    """That of the loader's next update. `given` is the value of the trainer's argument `name`."""
    total, step = loader.global_batch_size or 1, (loader.batch_size or 1) * loader.world_size
    if given not in (1, total // step) and not isinstance(given, Accumulation):
        raise ConfigError(
            f"{name}={given}, but the loader's global_batch_size={total} makes an update of "
            f"{total // step} batches. Leave {name} out: it is then taken from the loader."
        )
    result = Accumulation(cursor_of(loader).next_step(endless=False).accumulation)
    result.first = first
    return result


def updates_in(loader: Loader, epoch: int, accumulated: int, whole: bool = False) -> int:
    """The optimizer steps that are left of an epoch, or that the `whole` of it has."""
    cursor = cursor_of(loader)
    if loader.global_batch_size is None:
        left = len(loader) if whole and epoch == loader.epoch else cursor.steps_left(epoch)
        return math.ceil(left / accumulated)
    first, end = map(cursor.run.epochs.start_of, (epoch, epoch + 1))
    start = first if whole else max(first, cursor.mark.planned.start)
    return cursor.steps().by_update().count_from(Mark(start), end)


def updates_left(loader: Loader, epochs: float, accumulated: int, most: float = math.inf) -> int:
    """The optimizer steps until `epochs` are done. An epoch's last may take fewer batches.

    Counting stops once it has reached `most`.
    """
    total = 0
    for epoch in range(loader.epoch, math.ceil(epochs)):
        if total >= most:
            break
        updates = updates_in(loader, epoch, accumulated)
        if epochs < epoch + 1:
            whole = updates_in(loader, epoch, accumulated, whole=True)
            updates -= whole - math.ceil((epochs - epoch) * whole)
        total += max(updates, 0)
    return int(min(total, most))


class ScoredBatches:
    """A loader's batches as tensors, from its position to the epoch's end, of scored rows only.

    Not every loss skips a row whose labels are -100, and no rule could cut rows out of what a
    user's `collate` returns. So the rare batch that has other rows is made again without them.

    Attributes:
        idle: Whether the latest batch has no row that counts. It is then handed over as it is,
            since all ranks must take each step, and the trainer must give it no weight.
        keeps_unscored: Whether only filler rows are left out, as for predictions.
        has_left_out: Whether a bad or unscored sample has been left out.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.idle = self.keeps_unscored = self.has_left_out = False
        self._cursor, self._supply = cursor_of(loader), supply_of(loader)
        self._mark = self._cursor.mark  # where the latest step began
        self._rows: Rows | None = None
        self._cpu = delivery_to(import_extra("torch", "torch").device("cpu"))

    def __iter__(self) -> Iterator[Batch]:
        cursor = self._cursor
        cursor.continue_next_loop()  # a plain loop over an unshuffled loader would start again
        loop = iter(self.loader)
        while True:
            self._mark, self._rows, self._supply.skipped_rows = cursor.mark, None, []
            epoch = cursor.epoch
            if (batch := next(loop, None)) is None:
                return
            yield self._scored(batch, cursor.epoch != epoch and not cursor.feed.drop_last)

    @property
    def rows(self) -> Rows:
        """Those of the latest batch."""
        if self._rows is None:
            self._rows = self._cursor.steps().chunk(self._mark, 1, endless=False).rows
        return self._rows

    def _scored(self, batch: Batch, may_have_fillers: bool) -> Batch:
        unscored = [] if self.keeps_unscored else self._unscored(batch)
        self.idle = False
        if unscored or may_have_fillers:
            kept = self.rows.real
            self.has_left_out |= bool(kept[unscored].any())
            kept[unscored] = False
            self.idle = not kept.any()
            if not (self.idle or kept.all()):
                return self._read(self.rows.take(kept))
        return self._as_tensors(batch)

    def _unscored(self, batch: Batch) -> list[int]:
        batcher = self._cursor.feed.batcher
        if batcher.unit == "frames" and not batcher.only_user_code:  # speech has max_tokens too
            if "scored" in batch:
                return [row for row, scored in enumerate(batch["scored"].tolist()) if not scored]
            labels: Any = batch.get("labels")
            if getattr(labels, "ndim", 0) == 2:
                blank = (labels == batcher.label_padding).all(1).tolist()
                return [row for row, is_blank in enumerate(blank) if is_blank]
        return self._supply.skipped_rows

    def _read(self, rows: Rows) -> Batch:
        """Make the latest batch again, of these rows."""
        self._rows = rows
        return self._as_tensors(self._supply.read(self._cursor.feed.batcher, rows))

    def _as_tensors(self, batch: Batch) -> Batch:
        return batch if self._supply.device else self._cpu.send(batch)


class FirstEpoch(ScoredBatches):
    """A loader's whole first epoch, anew on every loop, so that evaluations can be compared."""

    def __init__(self, loader: Loader, place: Place, *, unshuffled: bool = False) -> None:
        seat(loader, place)
        super().__init__(bookmark(loader))
        cursor = self._cursor
        run = cursor.feed.first_run
        if cursor.feed.drop_last:
            cursor.feed = copy.copy(cursor.feed)
            cursor.feed.drop_last = False
        if unshuffled:
            sizes = {name: len(source) for name, source in cursor.feed.sources.items()}
            run = replace(run, shuffle=Shuffle(run.shuffle.seed, False, sizes, {}))
        cursor.cached_steps = None
        cursor.load(run, Mark(0), History())
        self._steps = len(self.loader)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        with self.loader:
            self.loader.seek(position=0)
            yield from super().__iter__()


def joined_rows(parts: Sequence[Rows]) -> Rows:
    arrays = [np.concatenate(column) for column in list(zip(*parts, strict=True))[:-1]]
    return Rows._make([*arrays, (0, len(arrays[0]))])
