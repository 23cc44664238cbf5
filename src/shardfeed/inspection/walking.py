"""Finds a step of a run, forwards or backwards from a known place, and gives each rank's rows."""

import copy
from collections.abc import Iterator
from itertools import islice

from shardfeed._checks import LARGEST, integer
from shardfeed._errors import StateError
from shardfeed.datasets.batches import Rows
from shardfeed.loader.budget_steps import BudgetSteps
from shardfeed.loader.loader import Loader
from shardfeed.loader.run import Mark


class Walk:
    """A loader's steps, as `stream()` takes them if `endless`, or else as loops over epochs do."""

    def __init__(self, loader: Loader, endless: bool) -> None:
        self._steps = loader._steps()
        self._endless = endless
        self._run = loader._run
        if not endless:
            iter(loader)  # refuses an epoch that is less than a step

    def moved(self, mark: Mark, count: int) -> Mark:
        """Where the step begins that is `count` steps after the one at `mark`, or before it."""
        mark = self._begun(mark)
        if self._endless and not self._run.budget:
            return self._steps.at_position(self._checked(mark.position + count * self._stride))
        marks = self._onwards(mark) if count >= 0 else self._backwards(mark)
        return next(islice(marks, count if count >= 0 else -count - 1, None))

    def at_step(self, step: int) -> Mark:
        """Where a step begins, counted from the run's start."""
        if self._endless:
            return self._steps.at_step(step)
        if self._run.origin.position:
            raise StateError(
                "Loops over epochs cannot be counted from the start, as the mix or the frame "
                "budget has changed since. Count from the state, with --after."
            )
        epochs, number = self._run.epochs, 0
        if not self._run.budget:
            number, step = divmod(step, self._steps.count(epochs.around(0)))
            return Mark(self._checked(epochs.start_of(number) + step * self._stride))
        while step >= (count := self._steps.count(epochs.around(epochs.start_of(number)))):
            number, step = number + 1, step - count
        return self.moved(Mark(epochs.start_of(number)), step)

    def passes(self, mark: Mark) -> bool:
        """False if steps counted from the start certainly miss `mark`."""
        start = 0 if self._endless else self._run.epochs.around(mark.position).start
        return bool(self._run.budget) or (mark.position - start) % self._stride == 0

    def rows(self, mark: Mark, rank: int) -> Rows:
        steps = copy.copy(self._steps)  # it shares the plans of windows
        steps.place = steps.place._replace(rank=rank)
        return steps.chunk(mark, 1, self._endless).rows

    @property
    def _stride(self) -> int:
        return self._steps._stride  # type: ignore[attr-defined]

    def _begun(self, mark: Mark) -> Mark:
        if self._endless:
            return mark
        return self._steps.without_tail(mark, self._run.epochs.around(mark.position).stop)

    def _onwards(self, mark: Mark) -> Iterator[Mark]:
        """The start of the step at `mark`, and of each after it."""
        yield mark
        for chunk in self._steps.chunks(mark, self._endless, LARGEST):
            yield from (step.after for step in chunk.steps)

    def _backwards(self, mark: Mark) -> Iterator[Mark]:
        """The start of each step before `mark`, from the latest."""
        epochs, world_size = self._run.epochs, self._steps.place.world_size
        earlier: Iterator[Mark] | None = None
        while True:
            self._checked(mark.position - 1)
            epoch = epochs.around(mark.position - 1)
            if not self._endless and mark.position == epoch.stop:
                # Only a walk through the epoch tells how much its last step took or dropped.
                first = self._start_of(epoch)
                for start in self._onwards(first):
                    if start.position >= epoch.stop:
                        break
                    mark = start
                earlier = None
            elif isinstance(self._steps, BudgetSteps):
                earlier = earlier or self._batches_before(self._steps, mark)
                mark = next(islice(earlier, world_size - 1, None))
            else:
                mark = Mark(self._checked(mark.position - self._stride))
            yield mark

    def _batches_before(self, steps: BudgetSteps, mark: Mark) -> Iterator[Mark]:
        position = mark.position
        while True:
            windows = [self._start_of(self._run.epochs.around(self._checked(position - 1)))]
            while (end := steps._window(windows[-1]).end) < position:
                windows.append(Mark(end))
            for stretch in map(steps._stretch, reversed(windows)):
                marks = map(stretch.mark_after, reversed(range(len(stretch))))
                yield from (one for one in marks if one.position < position)
            position = windows[0].position

    def _start_of(self, epoch: range) -> Mark:
        return max(Mark(epoch.start), self._run.origin, key=lambda mark: mark.position)

    def _checked(self, position: int) -> int:
        if position < 0:
            raise StateError("That step would be before the run's start. Go back fewer steps.")
        self._run.check_reachable(position)
        return integer("That step's position", position, 0)
