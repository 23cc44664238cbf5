"""Cuts a run into steps, and says which rows of each are this rank's."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardfeed._checks import LARGEST
from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.batches import Rows
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Mark, Run, check_in_range
from shardfeed.order.batching import Budget, Ramp


class Step(NamedTuple):
    """What taking one step does to the position and the counters."""

    after: Mark  # past the epoch's dropped tail too, if this is its last step
    rows: int  # this rank's, fillers aside
    dropped: int  # samples in that tail


class Chunk(NamedTuple):
    """Successive steps that are planned together."""

    rows: Rows
    steps: Sequence[Step]


@dataclass(eq=False)
class Steps(ABC):
    """A run's steps for one rank. These are pure functions, which any thread may call.

    Steps are `endless` as `stream()` takes them, or else as loops over epochs do, which drop or
    fill up each epoch's incomplete last step.
    """

    run: Run
    place: Place
    drop_last: bool
    rows_per_plan: int
    sizes: Ramp | Budget

    @abstractmethod
    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        """At least one step from `mark` on. Unless `endless`, none leaves its epoch."""

    @abstractmethod
    def _advance(self, mark: Mark, count: int, end: int | None) -> tuple[Mark, int]:
        """Take `count` steps, or as many as there are before an epoch's `end`, and say how many."""

    @abstractmethod
    def _retreat(self, mark: Mark, count: int, start: Mark) -> Mark | None:
        """Where an endless stream was `count` steps earlier, unless that is before `start`."""

    def at_position(self, position: int) -> Mark:
        """The mark at a position, or a `StateError` if no step can begin there."""
        self.run.check_reachable(position)
        return Mark(position)

    def end_of(self, mark: Mark, endless: bool) -> int:
        """The position after the last sample of the step at `mark`."""
        return self._advance(mark, 1, self._epoch_end(mark, endless))[0].position

    def accumulation(self, mark: Mark, endless: bool) -> int:
        """How many steps make up the update of the step at `mark`."""
        return 1

    def costs(self, mark: Mark, endless: bool) -> np.ndarray | None:
        """For packed rows, the attention cost of each batch in that update, as [steps, ranks]."""
        return None

    def by_update(self) -> "Steps":
        """Steps of which each is a whole update."""
        return self

    def after_updates(self, mark: Mark, count: int, endless: bool) -> Mark:
        """As `after`, but counting updates. One that has begun is the first."""
        if mark.in_update:
            mark, count = Mark(mark.planned.stop), count - 1
        return self.by_update().after(mark, count, endless)

    def for_rank(self, rank: int) -> "Steps":
        """The same steps for another rank. They share what has been planned."""
        steps = copy.copy(self)
        steps.place = self.place._replace(rank=rank)
        return steps

    def at_step(self, step: int) -> Mark:
        """Where an endless stream from position 0 is after `step` steps."""
        self.check_countable(endless=True)
        mark = self.after(Mark(0), step, endless=True)
        self.run.check_reachable(mark.position)
        return mark

    def check_countable(self, endless: bool) -> None:
        """Raise unless steps can be counted from position 0 under the present settings."""
        if self.run.origin.position and (self.run.budget or not endless):
            raise StateError(
                f"Steps cannot be counted from position 0, as {self.run.what_changed} changed "
                f"at {self.run.origin.position:,}. Pass position= instead."
            )

    def check_epoch(self, mark: Mark) -> None:
        """Raise if `mark` is at the start of an epoch that has no step."""
        epoch = self.run.epochs.around(mark.position)
        if epoch.start == mark.position and self.without_tail(mark, epoch.stop) != mark:
            least = f"one step on {self.place.world_size} ranks"
            if total := self.sizes.total_at(mark.position):
                least = f"global_batch_size={total}"
            raise ConfigError(
                f"An epoch of {len(epoch):,} samples is less than {least}, so drop_last would "
                "leave nothing. Use smaller batches, drop_last=False or stream()."
            )

    def count_from(self, mark: Mark, end: int) -> int:
        """The steps from `mark` to its epoch's `end`."""
        return self._advance(mark, LARGEST, end)[1]

    def after(self, mark: Mark, count: int, endless: bool) -> Mark:
        """Where the step begins that comes `count` steps after the one at `mark`."""
        if endless and count:
            mark, _ = self._advance(mark, count, None)
        while not endless and mark.position <= LARGEST:
            self.check_epoch(mark)
            end = self.run.epochs.around(mark.position).stop
            mark, taken = self._advance(mark, count, end) if count else (mark, 0)
            if taken == count:
                return self.without_tail(mark, end)
            mark, count = self._past_whole_epochs(end, count - taken)
        check_in_range(mark.position)
        return mark

    def before(self, mark: Mark, count: int, endless: bool) -> Mark:
        """Where the step began that came `count` steps before the one at `mark`."""
        while count:
            self.run.check_reachable(mark.position - 1)
            epoch = self.run.epochs.around(mark.position - 1)
            first = self.run.origin if endless else self.run.first_mark(epoch)
            # Only counting through an epoch tells how much its last step took or dropped.
            ended = not endless and mark.position == epoch.stop
            if not ended and (earlier := self._retreat(mark, count, first)):
                return earlier
            if endless:
                self.run.check_reachable(first.position - 1)
            behind = self.count_from(first, epoch.stop)
            behind -= 0 if ended else self.count_from(mark, epoch.stop)
            if count <= behind:
                return self.after(first, behind - count, endless)
            mark, count = first, count - behind
        return mark

    def without_tail(self, mark: Mark, end: int) -> Mark:
        """`mark`, or its epoch's `end` if `drop_last` leaves nothing before that."""
        if self.drop_last and mark.position < end and not self._has_whole_step(mark, end):
            return Mark(end)
        return mark

    def chunks(self, mark: Mark, endless: bool, end: int, longest: int) -> Iterator[Chunk]:
        """The steps from `mark` to `end`, in chunks of at most `longest` steps.

        The first chunks are smaller, so that the first batch comes quickly.
        """
        most_steps = 1
        while mark.position < end:
            if not endless:
                mark = self.after(mark, 0, endless)
                self.check_epoch(mark)
            chunk = self.chunk(mark, most_steps, endless)
            yield chunk
            mark, most_steps = chunk.steps[-1].after, min(4 * most_steps, longest)

    def _epoch_end(self, mark: Mark, endless: bool) -> int | None:
        return None if endless else self.run.epochs.around(mark.position).stop

    def _has_whole_step(self, mark: Mark, end: int) -> bool:
        return self._advance(mark, 1, end)[1] > 0

    def _past_whole_epochs(self, position: int, count: int) -> tuple[Mark, int]:
        """From an epoch's start, take any of `count` steps that need no counting one by one."""
        return Mark(position), count
