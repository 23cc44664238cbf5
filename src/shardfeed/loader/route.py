"""Finds steps by their numbers, and any rank's rows of them. Nothing here moves a loader."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shardfeed._checks import LARGEST
from shardfeed._errors import StateError
from shardfeed.datasets.batches import Rows
from shardfeed.loader.run import Leg, Mark
from shardfeed.loader.steps import Steps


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


class Route:
    """Steps numbered through some legs, of which the last never ends."""

    def __init__(self, legs: Sequence[Leg], steps_of: Callable[[Leg], Steps]) -> None:
        self._legs = [leg for leg in legs if leg.pace]
        self._steps_of = functools.lru_cache(4)(steps_of)  # so that plans are used again

    def step(self, number: int) -> LocatedStep:
        index = bisect_right(self._legs, number, key=lambda leg: leg.first) - 1
        if number < 0:
            raise StateError("That step would be before the run's start. Go back fewer steps.")
        if index < 0:
            raise StateError(
                f"The run's history goes back only to batch {self._legs[0].first:,}. Look at batch "
                f"{number:,} with an earlier state."
            )
        step = self._first_step(self._legs[index]).moved(number - self._legs[index].first)
        step.steps.run.check_reachable(step.position)
        return step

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

    def _first_step(self, leg: Leg) -> LocatedStep:
        assert leg.pace is not None
        return LocatedStep(self._steps_of(leg), leg.mark, leg.pace.endless)


def _last_begun(first: LocatedStep, position: int, count: int) -> int:
    """Of `count` steps from `first` on, the last that begins at or before `position`, or -1."""

    def start(number: int) -> int:
        return first.moved(number).position

    bound = 1
    while bound < count and start(bound) <= position:
        bound *= 2
    return bisect_right(range(min(bound, count)), position, key=start) - 1
