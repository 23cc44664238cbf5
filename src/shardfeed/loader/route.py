"""Finds steps by their numbers, and any rank's rows of them. Nothing here moves a loader."""

import functools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from shardfeed._checks import LARGEST
from shardfeed._errors import StateError
from shardfeed.datasets.batches import Rows
from shardfeed.loader.fixed_steps import FixedSteps
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import History, Leg, Mark, Run
from shardfeed.loader.steps import Steps
from shardfeed.order.batching import Ramp


@dataclass(frozen=True)
class LocatedStep:
    """One step of a run, on all its ranks."""

    steps: Steps
    mark: Mark
    endless: bool

    @property
    def position(self) -> int:
        return self.mark.position

    @property
    def end(self) -> int:
        """The position after its last sample."""
        return self.steps.end_of(self.mark, self.endless)

    @property
    def epoch(self) -> int:
        return self.steps.run.epochs.number_at(self.position)

    @property
    def world_size(self) -> int:
        return self.steps.place.world_size

    @property
    def batch_size(self) -> int | None:
        return self.steps.sizes.size_at(self.mark.planned.start)

    @property
    def global_batch_size(self) -> int | None:
        return self.steps.sizes.total_at(self.mark.planned.start)

    @property
    def accumulation(self) -> int:
        """The steps of its update."""
        return self.steps.accumulation(self.mark, self.endless)

    def costs(self) -> np.ndarray | None:
        """For packed rows, the attention cost of each batch in its update, as [steps, ranks]."""
        return self.steps.costs(self.mark, self.endless)

    def rows(self, rank: int) -> Rows:
        return self.steps.for_rank(rank).chunk(self.mark, 1, self.endless).rows

    def moved(self, count: int) -> "LocatedStep":
        """The step that is `count` steps later under the same settings, or earlier if negative."""
        move = self.steps.after if count >= 0 else self.steps.before
        return LocatedStep(self.steps, move(self.mark, abs(count), self.endless), self.endless)

    def update_start(self, count: int) -> int:
        """The position of the update that is `count` updates after this step's, at least 1."""
        return self.steps.after_updates(self.mark, count, self.endless).position

    def updates_in(self, count: int) -> int:
        """How many updates the `count` steps from this one on belong to."""
        if count < 2 or not self.global_batch_size:
            return count
        last = self.moved(count - 1).position
        return 1 + bisect_right(range(1, count), last, key=self.update_start)


class Route:
    """Steps and updates numbered through a history's legs, of which the last never ends.

    Without a `global_batch_size`, each step is an update.
    """

    def __init__(self, history: History, steps_of: Callable[[Leg], Steps]) -> None:
        self._legs, self._continued = [leg for leg in history.legs if leg.pace], history.continued
        self._steps_of = functools.lru_cache(4)(steps_of)  # so that plans are used again

    def step(self, number: int) -> LocatedStep:
        leg = self._legs[self._leg_with(number)]
        step = self._first_step(leg).moved(number - leg.first)
        step.steps.run.check_reachable(step.position)
        return step

    def update_of(self, number: int) -> int:
        """The number of a step's update."""
        leg = self._legs[index := self._leg_with(number)]
        return self._updates[index] + self._first_step(leg).updates_in(number - leg.first + 1) - 1

    def first_of(self, update: int) -> int:
        """The number of an update's first step."""
        if (index := bisect_right(self._updates, update) - 1) < 0:
            raise _forgotten("update", update, self._updates[0])
        leg, count = self._legs[index], update - self._updates[index]
        if count and (first := self._first_step(leg)).global_batch_size:
            count = _last_begun(first, first.update_start(count), LARGEST)
        return leg.first + count

    def numbers_at(self, position: int) -> list[int]:
        """The steps that hold a position: none if it was passed over, several after a seek back."""
        numbers = []
        for leg, later in zip(self._legs, [*self._legs[1:], None], strict=True):
            length = later.first - leg.first if later else LARGEST
            if length and leg.mark.position <= position:
                first = self._first_step(leg)
                count = _last_begun(first, position, length)
                if count >= 0 and position < first.moved(count).end:
                    numbers.append(leg.first + count)
        return numbers

    def passes(self, mark: Mark) -> bool:
        """Whether some step begins at `mark`."""
        steps = map(self.step, self.numbers_at(mark.position))
        return any(step.position == mark.position for step in steps)

    @functools.cached_property
    def _updates(self) -> list[int]:
        """The number of each leg's first update."""
        numbers = [self._legs[0].first - self._continued]
        for leg, later in pairwise(self._legs):
            numbers.append(numbers[-1] + self._first_step(leg).updates_in(later.first - leg.first))
        return numbers

    def _leg_with(self, number: int) -> int:
        if number < 0:
            raise StateError("That step would be before the run's start. Go back fewer steps.")
        if number < self._legs[0].first:
            raise _forgotten("batch", number, self._legs[0].first)
        return bisect_right(self._legs, number, key=lambda leg: leg.first) - 1

    def _first_step(self, leg: Leg) -> LocatedStep:
        assert leg.pace is not None
        return LocatedStep(self._steps_of(leg), leg.mark, leg.pace.endless)


def without_oldest(history: History, count: int, run: Run) -> History:
    """The history less its first `count` legs. Later updates keep their numbers."""
    if count <= 0:
        return history
    ends = [*(leg.first for leg in history.legs[1 : count + 1]), history.batches]
    continued = history.continued
    for (first, mark, _, pace), end in zip(history.legs[:count], ends, strict=False):
        if pace and isinstance(pace.sizes, Ramp):
            then, place = replace(run, epochs=pace.epochs), Place(0, pace.world_size)
            steps = FixedSteps(then, place, pace.drop_last, 1, pace.sizes, None)
            continued += (
                end - first - LocatedStep(steps, mark, pace.endless).updates_in(end - first)
            )
    return history._replace(legs=history.legs[count:], continued=continued)


def _forgotten(what: str, number: int, oldest: int) -> StateError:
    return StateError(
        f"The run's history goes back only to {what} {oldest:,}. Look at {what} {number:,} with an "
        "earlier state."
    )


def _last_begun(first: LocatedStep, position: int, count: int) -> int:
    """Of `count` steps from `first` on, the last that begins at or before `position`, or -1."""

    def start(number: int) -> int:
        return first.moved(number).position

    bound = 1
    while bound < count and start(bound) <= position:
        bound *= 2
    return bisect_right(range(min(bound, count)), position, key=start) - 1
