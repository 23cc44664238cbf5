"""A run's weights over time: from a position to a source and how far that source has come."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed.order.blends import Blend, EvenBlend, GreedyBlend
from shardfeed.order.weights import Exact, Weights, fingerprint, float_shares, whole_numbers

Counts = Mapping[str, int]  # samples given, by source; one that is missing has given none


class Method(NamedTuple):
    """A value of `mix(method=)`: how it rounds weights, and the blend that takes them."""

    weigh: Callable[[Exact], Weights]
    blend: Callable[[Sequence[float]], Blend]


METHODS = {"even": Method(whole_numbers, EvenBlend), "megatron": Method(float_shares, GreedyBlend)}


class Phase(NamedTuple):
    """Weights that hold from `start` until the next phase."""

    start: int
    method: str
    weights: Weights


class Timeline:
    """Phases in order. A phase's opening is what each source had given when it began.

    `openings` holds those that are known, by the phase's start, and the first phase's must be among
    them. All else is worked out on first use, so a long schedule costs little until it is reached.
    Threads may share a timeline: two that race compute the same values.
    """

    def __init__(
        self,
        names: Sequence[str],
        phases: Sequence[Phase],
        openings: Mapping[int, Counts] | None = None,
    ) -> None:
        self.phases = list(phases)
        self._places = {name: place for place, name in enumerate(names)}
        self._starts = [phase.start for phase in phases]
        self._openings = dict(openings or {0: {}})
        self._blends: dict[int, Blend] = {}
        self._tables: dict[int, np.ndarray] = {}
        self._fingerprints: dict[int, str] = {}

    @property
    def start(self) -> int:
        """The first position that the timeline knows."""
        return self._starts[0]

    def index(self, position: int) -> int:
        """The number of the phase that holds at `position`."""
        return bisect_right(self._starts, position) - 1

    def draw(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source at each position, and how many samples it gave before.

        A source is its place among `names`, or -1 if it has been removed from the mix.
        """
        first = self.index(int(positions.min())) if len(self.phases) > 1 else 0
        if first == len(self.phases) - 1 or positions.max() < self._starts[first + 1]:
            return self._draw(first, positions)
        indexes = np.searchsorted(self._starts, positions, "right") - 1
        source, drawn = np.empty_like(positions), np.empty_like(positions)
        for index in np.unique(indexes).tolist():
            inside = indexes == index
            source[inside], drawn[inside] = self._draw(index, positions[inside])
        return source, drawn

    def positions(self, name: str, drawn: np.ndarray) -> np.ndarray:
        """The inverse of `draw`, for rising counts that the source does reach."""
        found = [drawn[:0]]
        for index, phase in enumerate(self.phases):
            if not len(drawn):
                break
            inside = len(drawn)
            if index + 1 < len(self.phases):
                inside = int(drawn.searchsorted(self.opening(index + 1).get(name, 0)))
            if inside:
                source = [own for own, _ in phase.weights].index(name)
                given = drawn[:inside] - self.opening(index).get(name, 0)
                found.append(phase.start + self.blend(index).positions(source, given))
            drawn = drawn[inside:]
        return np.concatenate(found)

    def counts(self, position: int) -> dict[str, int]:
        """What each source has given before `position`."""
        return self._counts(self.index(position), position)

    def remember(self, position: int, counts: Counts) -> None:
        """Take `counts(position)` as known, so that a sequential blend need not walk there."""
        index = self.index(position)
        opening, weights = self.opening(index), self.phases[index].weights
        given = [counts.get(name, 0) - opening.get(name, 0) for name, _ in weights]
        if min(given) < 0 or sum(given) != position - self._starts[index]:
            raise ValueError("the sources' counts do not add up to the position")
        self.blend(index).remember(given)

    def opening(self, index: int) -> Counts:
        known = index
        while self._starts[known] not in self._openings:
            known -= 1
        for earlier in range(known, index):
            start = self._starts[earlier + 1]
            self._openings[start] = self._counts(earlier, start)
        return self._openings[self._starts[index]]

    def blend(self, index: int) -> Blend:
        """A phase's blend, whose positions count from the phase's start."""
        if index not in self._blends:
            _, method, weights = self.phases[index]
            self._blends[index] = METHODS[method].blend([weight for _, weight in weights])
        return self._blends[index]

    def table(self, index: int) -> np.ndarray:
        """Two rows, with a column for each source of a phase's blend: its place and its opening."""
        if index not in self._tables:
            opening, weights = self.opening(index), self.phases[index].weights
            columns = [(self._places.get(name, -1), opening.get(name, 0)) for name, _ in weights]
            self._tables[index] = np.array(columns, np.int64).T
        return self._tables[index]

    def fingerprint(self, indexes: range) -> str:
        """A hash of some phases, which a state can hold in their place."""
        for index in indexes:
            if index not in self._fingerprints:
                self._fingerprints[index] = fingerprint(self.phases[index])
        return fingerprint([self._fingerprints[index] for index in indexes])

    def _draw(self, index: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source, drawn = self.blend(index).draw(positions - self._starts[index])
        places, opening = self.table(index)
        return places.take(source), drawn + opening.take(source)

    def _counts(self, index: int, position: int) -> dict[str, int]:
        phase, counts = self.phases[index], dict(self.opening(index))
        given = self.blend(index).counts(position - phase.start)
        for (name, _), count in zip(phase.weights, given, strict=True):
            counts[name] = counts.get(name, 0) + count
        return counts
