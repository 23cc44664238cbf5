"""The loader: a position in a run, and the ways to move it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from shardfeed._checks import LARGEST, integer
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.batches import Batch, Fields, Piece, Rows
from shardfeed.datasets.mix import Mix
from shardfeed.loader import state as states
from shardfeed.loader.feed import Feed
from shardfeed.loader.ranks import Placement
from shardfeed.loader.resume import resume
from shardfeed.loader.run import Mark
from shardfeed.loader.steps import Steps
from shardfeed.loader.supply import Supply


class Loader:
    """Batches of a dataset or a mix, each a function of the data, the seed and a position.

    `for batch in loader` runs to the end of the epoch, and the next loop is the next epoch;
    `stream()` never ends. A batch is a dict, valid for as long as anything refers to it.

    Args:
        data: A view of `tokens`, `utterances`, or a `mix` of either.
        batch_size: Rows for each rank; with `frame_budget`, the most that a batch may have.
        frame_budget: For speech, the most that rows times padded frames may come to.
        pad_to: For speech, the exact width of every batch.
        pad_multiple: For speech, what widths are rounded up to.
        fields: What a batch holds: a preset, or a tuple of presets and keys.
        seed: Decides the order. Give every rank the same.
        shuffle: True for a full shuffle, "local" for one that suits object stores, or False.
        drop_last: Whether an epoch leaves out an incomplete last step, or fills it with unscored
            rows. By default, whether it is shuffled.
        rank: This process's data-parallel rank. By default from `torch.distributed`, else RANK.
        world_size: The number of such ranks. By default likewise, else WORLD_SIZE.
        device: None for NumPy arrays; "cpu", "cuda" or a `torch.device` for tensors.
        prefetch: How many batches are read ahead. With 0, the loader starts no thread.
        threads: How many threads read them.
        workers: How many processes run the user's code. With 0, it runs on those threads.
        skip_bad: Whether a sample that cannot be made becomes an unscored row, with a warning,
            instead of an error.
    """

    def __init__(
        self,
        data: Dataset | Mix,
        batch_size: int | None = None,
        *,
        frame_budget: int | None = None,
        pad_to: int | None = None,
        pad_multiple: int | None = None,
        fields: Fields = None,
        seed: int = 0,
        shuffle: bool | Literal["local"] = True,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: Any = None,
        prefetch: int | None = None,
        threads: int | None = None,
        workers: int = 0,
        skip_bad: bool = False,
    ) -> None:
        self._placement = Placement(rank, world_size)
        self._feed = Feed(
            data, batch_size, frame_budget, pad_to, pad_multiple, fields, seed, shuffle, drop_last
        )
        self._run = self._feed.first_run
        self._mark = Mark(0)
        names = list(self._feed.sources)
        self._supply = Supply(names, device, prefetch, threads, workers, skip_bad)
        self._jumps = 0  # so that a running loop notices one
        self._last_event: Literal["load", "loop", "spent epoch"] | None = None
        self._cached_steps: Steps | None = None

    @property
    def position(self) -> int:
        """The samples behind the loader, over all ranks, from the run's start."""
        return self._mark.position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._run.epochs.number_at(self.position)

    @property
    def rank(self) -> int:
        return self._placement.now().rank

    @property
    def world_size(self) -> int:
        return self._placement.now().world_size

    @property
    def sampler(self) -> "_Sampler":
        """For trainers that call `loader.sampler.set_epoch`. It moves only an unused loader."""
        return _Sampler(self)

    def __len__(self) -> int:
        """The steps of a whole epoch. Under a frame budget, this plans the present one."""
        epoch = self._run.epochs.around(self.position)
        if epoch.start < self._run.origin.position:  # partly of other settings: count the next
            epoch = self._run.epochs.around(epoch.stop)
        return self._steps().count(epoch)

    def __iter__(self) -> Iterator[Batch]:
        """The batches from the position to the end of its epoch, equally many on every rank."""
        steps = self._steps()
        epoch = self._run.epochs.around(self.position)
        if (
            epoch.start == self.position
            and steps.without_tail(self._mark, epoch.stop) != self._mark
        ):
            raise ConfigError(
                f"An epoch of {len(epoch):,} samples is less than one step on {self.world_size} "
                "ranks, so drop_last would leave nothing. Use smaller batches, drop_last=False "
                "or stream()."
            )
        return _Batches(self, endless=False)

    def stream(self) -> Iterator[Batch]:
        """Endless batches from the position on, with nothing dropped between epochs."""
        return _Batches(self, endless=True)

    def set_epoch(self, epoch: int) -> None:
        """Jump to the start of `epoch`, unless the loader is in it.

        Just after loading a state saved on that epoch's last batch, the next loop is empty
        instead: a trainer that resumes with the saved epoch does not replay it.
        """
        epochs = self._run.epochs
        epoch = integer("epoch", epoch, 0, LARGEST // epochs.size)
        loaded = self._last_event in ("load", "spent epoch")
        if loaded and self.position == epochs.start_of(epoch + 1):
            self._last_event = "spent epoch"
        elif epoch != self.epoch:
            self._jump(self._steps().at_position(epochs.start_of(epoch)))
        elif loaded:
            self._last_event = "load"

    def seek(self, step: int | None = None, *, position: int | None = None) -> None:
        """Move to a step of `stream()`, counted from position 0, or to a position."""
        self._jump(self._locate(step, position))

    def batch(self, step: int | None = None, *, position: int | None = None) -> Batch:
        """This rank's batch at a step or position, as `seek` counts. The loader stays put."""
        return self._supply.read(self._feed.batcher, self._rows(step, position))

    def explain(self, step: int | None = None, *, position: int | None = None) -> list[Piece]:
        """The stretches of files that make up `batch(step)`."""
        return self._feed.batcher.explain(self._rows(step, position))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over: small, JSON-safe and equal on all ranks."""
        return states.encode(self._run, self._mark, self._feed.identities)

    def load_state_dict(self, state: Mapping[str, Any], *, remix: bool = False) -> None:
        """Go on from a state, at any world size and batch size.

        Other data, seed or weights raise a `StateError`. With `remix`, weights and sources may
        differ: sources are matched by name, and each goes on from where it was.
        """
        feed = self._feed
        run, mark, dropped = resume(states.decode(state), feed.first_run, feed.identities, remix)
        self._jump(mark)
        self._run, self._last_event = run, "load"
        self._supply.counters.dropped += dropped

    def stats(self) -> dict[str, float]:
        """This rank's throughput, padding and waiting, and the run's shares so far."""
        counts = self._run.timeline.counts(self._mark.planned.start)
        total = sum(counts.values()) or 1
        return {
            "position": self.position,
            "epoch": self.epoch,
            **self._supply.counters.summary(self._feed.batcher.unit),
            **{f"share/{name}": counts.get(name, 0) / total for name in self._feed.sources},
        }

    def close(self) -> None:
        """End the threads and processes, and free the buffers. Another batch starts them again."""
        self._supply.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached_steps": None, "_supply": copy.copy(self._supply)}

    def __repr__(self) -> str:
        return f"<Loader in epoch {self.epoch}, at position {self.position:,}>"

    def _steps(self) -> Steps:
        steps, place = self._cached_steps, self._placement.now()
        if steps is None or steps.run is not self._run or steps.place != place:
            self._supply.stop()
            steps = self._cached_steps = self._feed.steps(self._run, place)
        return steps

    def _locate(self, step: int | None, position: int | None) -> Mark:
        if (step is None) == (position is None):
            raise ConfigError("Pass either a step or position=, and not both.")
        if step is None:
            return self._steps().at_position(integer("position", position, 0))
        return self._steps().at_step(integer("step", step, 0))

    def _rows(self, step: int | None, position: int | None) -> Rows:
        return self._steps().chunk(self._locate(step, position), 1, endless=True).rows

    def _jump(self, mark: Mark) -> None:
        self._supply.stop()
        self._mark, self._last_event = mark, None
        self._jumps += 1

    def _move(self, mark: Mark) -> None:
        if mark != self._mark:
            self._supply.stop()
            self._mark = mark

    def _begin_loop(self) -> int:
        """Get ready for a loop over an epoch, and return the position at which it ends."""
        rewinds, event, self._last_event = self._rewinds(), self._last_event, None
        if event == "spent epoch":
            return self.position
        epoch = self._run.epochs.around(self.position)
        if rewinds:
            self._move(max(Mark(epoch.start), self._run.origin, key=lambda mark: mark.position))
        self._drop_tail(epoch.stop)
        return epoch.stop

    def _rewinds(self) -> bool:
        """Whether one loop disregards how far another has come, as for validation."""
        return self._last_event == "loop" and not self._run.shuffle.kind

    def _drop_tail(self, end: int) -> None:
        if self.position < end:
            mark = self._steps().without_tail(self._mark, end)
            self._supply.counters.dropped += mark.position - self.position
            self._move(mark)

    def _next(self, endless: bool) -> Batch:
        steps = self._cached_steps or self._steps()
        batch, self._mark = self._supply.take(steps, self._feed.batcher, self._mark, endless)
        self._last_event = None if endless else "loop"
        return batch


class _Sampler:
    """At an epoch's end, Lightning resumes with the epoch's number and does not load the state."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        if self._loader.position == 0:  # else it knows its place better than the trainer does
            self._loader.set_epoch(epoch)


class _Batches(Iterator[Batch]):
    """A loop over a loader. Unlike a generator, it can be asked again after a failed read."""

    def __init__(self, loader: Loader, endless: bool) -> None:
        self._loader = loader
        self._endless = endless
        self._jumps = -1
        self._left: Mark | None = None  # where this loop left the loader
        self._end = 0
        self._over = False

    def __next__(self) -> Batch:
        loader = self._loader
        if not self._over and (self._jumps != loader._jumps or self._left is not loader._mark):
            self._catch_up()
        if self._over or loader._mark.position >= self._end:
            self._over = True
            raise StopIteration
        batch = loader._next(self._endless)
        self._left = loader._mark
        return batch

    def _catch_up(self) -> None:
        """Begin, or go on after a jump or another loop has moved the loader."""
        loader = self._loader
        loader._steps()  # notices a process group that is newer than the pipeline
        if self._endless:
            self._end = LARGEST
        elif self._left is None:
            self._end = loader._begin_loop()
        elif self._jumps != loader._jumps:
            if loader.position != self._end:  # a jump to the loop's end starts no other epoch
                self._end = loader._begin_loop()
        elif self._left.position >= self._end:
            self._over = True
        elif loader._rewinds():
            loader._move(self._left)
        else:
            loader._drop_tail(self._end)
        self._jumps, self._left = loader._jumps, loader._mark
