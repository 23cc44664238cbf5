"""A run's weights over time: from a position to a source and how far that source has come."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shardfeed.order.blends import Blend, EvenBlend, GreedyBlend
from shardfeed.order.weights import Weights, float_shares, whole_numbers

Counts = Mapping[str, int]  # samples given, by source; one that is missing has given none


class Method(NamedTuple):
    weigh: Callable[[Mapping[str, Fraction]], Weights]
    blend: Callable[[Sequence[float]], Blend]


METHODS = {"even": Method(whole_numbers, EvenBlend), "megatron": Method(float_shares, GreedyBlend)}


class Phase(NamedTuple):
    """Weights that hold from `start` until the next phase."""

    start: int
    method: str
    weights: Weights


class Timeline:
    """Phases in order. `openings` are the counts at the first few's starts; the rest follow."""

    def __init__(
        self, names: Sequence[str], phases: Sequence[Phase], openings: Sequence[Counts] = ({},)
    ) -> None:
        self.phases = list(phases)
        self.openings = list(openings)
        self._starts = [phase.start for phase in phases]
        self._blends = [METHODS[p.method].blend([w for _, w in p.weights]) for p in phases]
        for index in range(len(openings), len(phases)):
            self.openings.append(self._counts(index - 1, phases[index].start))

        places = {name: place for place, name in enumerate(names)}
        self._tables = [  # for each source of a phase: its place among `names`, and its opening
            np.array([(places.get(name, -1), opening.get(name, 0)) for name, _ in phase.weights]).T
            for phase, opening in zip(phases, self.openings, strict=True)
        ]

    def index(self, position: int) -> int:
        """The number of the phase that holds at `position`."""
        return bisect_right(self._starts, position) - 1

    def since(self, position: int) -> list[Phase]:
        """The phases of a timeline that starts at `position` and keeps this one's schedule."""
        first, *later = self.phases[self.index(position) :]
        return [first._replace(start=position), *later]

    def draw(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source at each position, as a place among `names`, and what it gave before."""
        if len(self.phases) == 1:
            return self._draw(0, positions)
        indexes = np.searchsorted(self._starts, positions, "right") - 1
        source, drawn = np.empty_like(positions), np.empty_like(positions)
        for index in np.unique(indexes):
            inside = indexes == index
            source[inside], drawn[inside] = self._draw(index, positions[inside])
        return source, drawn

    def counts(self, position: int) -> dict[str, int]:
        """What each source has given before `position`."""
        return self._counts(self.index(position), position)

    def remember(self, position: int, counts: Counts) -> None:
        """Take `counts(position)` as known, so that a sequential blend need not walk there."""
        index = self.index(position)
        opening, weights = self.openings[index], self.phases[index].weights
        given = [counts.get(name, 0) - opening.get(name, 0) for name, _ in weights]
        if min(given) < 0 or sum(given) != position - self._starts[index]:
            raise ValueError("the sources' counts do not add up to the position")
        self._blends[index].remember(given)

    def _draw(self, index: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source, drawn = self._blends[index].draw(positions - self._starts[index])
        places, opening = self._tables[index]
        return places[source], drawn + opening[source]

    def _counts(self, index: int, position: int) -> dict[str, int]:
        phase, counts = self.phases[index], dict(self.openings[index])
        given = self._blends[index].counts(position - phase.start)
        for (name, _), count in zip(phase.weights, given, strict=True):
            counts[name] = counts.get(name, 0) + count
        return counts
