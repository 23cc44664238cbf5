"""Cuts a run into steps, and says which rows of each are this rank's."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from shardfeed._checks import LARGEST
from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.batches import Rows
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Mark, Run, check_in_range
from shardfeed.order.batching import Budget, Ramp
from shardfeed.order.dealing import Deal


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
                "Steps cannot be counted from position 0, as the mix or the frame budget changed "
                f"at {self.run.origin.position:,}. Pass position= instead."
            )

    def check_epoch(self, mark: Mark) -> None:
        """Raise if `mark` is at the start of an epoch that has no step."""
        epoch = self.run.epochs.around(mark.position)
        if epoch.start == mark.position and self.without_tail(mark, epoch.stop) != mark:
            raise ConfigError(
                f"An epoch of {len(epoch):,} samples is less than one step on "
                f"{self.place.world_size} ranks, so drop_last would leave nothing. Use smaller "
                "batches, drop_last=False or stream()."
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
        if self.drop_last and not self._has_whole_step(mark, end):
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

    def _has_whole_step(self, mark: Mark, end: int) -> bool:
        return self._advance(mark, 1, end)[1] > 0

    def _past_whole_epochs(self, position: int, count: int) -> tuple[Mark, int]:
        """From an epoch's start, take any of `count` steps that need no counting one by one."""
        return Mark(position), count


@dataclass(eq=False)
class FixedSteps(Steps):
    """Each step takes the next `batch_size` samples for each rank."""

    sizes: Ramp

    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        start, shuffle = mark.position, self.run.shuffle
        size, stride = self.sizes.size_at(start), self._stride(start)
        end = None if endless else self.run.epochs.around(start).stop
        count = max(1, min(most_steps, self.rows_per_plan // size, self._same_size(start, end)))
        check_in_range(start + count * stride)

        mine = range(self.place.rank * size, (self.place.rank + 1) * size)
        deal = Deal(start, end or start + count * stride, stride, mine)
        if shuffle.kind == "local" and self.place.world_size > 1:
            positions, real = deal.by_lane(count, self.run.timeline, shuffle)
        else:
            positions, real = deal.in_order(count)
        source, drawn = self.run.draw(positions.ravel())
        samples, seeds = shuffle.samples(source, drawn), shuffle.seeds(source, drawn)
        rows = Rows.of(source, samples, seeds, real.ravel(), range(0, real.size + 1, size))

        reached = min(start + len(real) * stride, deal.end)
        after = Mark(reached) if end is None else self.without_tail(Mark(reached), end)
        last = Step(after, int(real[-1].sum()), after.position - reached)
        return Chunk(rows, _EvenSteps(range(start + stride, reached, stride), size, last))

    def _stride(self, position: int) -> int:
        return self.sizes.size_at(position) * self.place.world_size

    def _same_size(self, position: int, end: int | None) -> int:
        """The steps from `position` until the batch size changes or the epoch ends."""
        stride = self._stride(position)
        count = -((position - self.sizes.next_change(position)) // stride)
        if end is None:
            return count
        return min(count, (end - position + (0 if self.drop_last else stride - 1)) // stride)

    def _advance(self, mark: Mark, count: int, end: int | None) -> tuple[Mark, int]:
        position, left = mark.position, count
        while (taken := min(left, self._same_size(position, end))) > 0:
            position, left = position + taken * self._stride(position), left - taken
            position = min(position, end or position)
        return Mark(position), count - left

    def _retreat(self, mark: Mark, count: int, start: Mark) -> Mark | None:
        position = mark.position - count * self._stride(mark.position)
        if self.sizes.next_change(max(position, start.position)) <= mark.position:
            raise StateError(
                "Steps cannot be counted backwards across a change of the batch size. Count from "
                "the start, or from a state that has the run's history."
            )
        return Mark(position) if position >= start.position else None

    def _past_whole_epochs(self, position: int, count: int) -> tuple[Mark, int]:
        size = self.run.epochs.size
        steps = self._same_size(position, position + size)
        if position < self.run.epochs.end or not steps:
            return Mark(position), count
        epochs = min(count // steps, (self.sizes.next_change(position) - position) // size)
        return Mark(position + epochs * size), count - epochs * steps


class _EvenSteps(Sequence[Step]):
    """Whole steps of so many `rows` that lead to the positions `ends`, and then a `last` one.

    Each is made when it is due. Thousands that wait would set off full garbage collections, which
    stall a process that has imported PyTorch for a tenth of a second.
    """

    def __init__(self, ends: range, rows: int, last: Step) -> None:
        self._ends, self._rows, self._last = ends, rows, last

    def __len__(self) -> int:
        return len(self._ends) + 1

    def __getitem__(self, at: Any) -> Any:
        chosen, count = range(len(self._ends) + 1)[at], len(self._ends)
        if isinstance(chosen, int):
            return self._last if chosen == count else Step(Mark(self._ends[chosen]), self._rows, 0)
        # Without the constructors, which would cost a tenth of a small batch.
        ends = self._ends[chosen.start : chosen.stop]
        marks = map(tuple.__new__, repeat(Mark), zip(ends, repeat(None)))
        steps = [*map(tuple.__new__, repeat(Step), zip(marks, repeat(self._rows), repeat(0)))]
        return [*steps, self._last] if count in chosen else steps
