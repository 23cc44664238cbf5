"""A run's weights over time: from a position to a source and how far that source has come."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed._checks import LARGEST
from shardfeed.order.blends import (
    Blend,
    CatchUpBlend,
    Draws,
    EvenBlend,
    GreedyBlend,
    Stretch,
    draw_in_parts,
    lags_after,
)
from shardfeed.order.weights import Weights, fingerprint, float_shares, whole_numbers

Counts = Mapping[str, int]  # by source; one that is missing has 0

METHODS = {"even": whole_numbers, "megatron": float_shares}  # how each rounds weights

_MOST_KEPT = 16  # phases whose blends are kept


class Phase(NamedTuple):
    """Weights that hold from `start` until the next phase."""

    start: int
    method: str
    weights: Weights
    quotas: tuple[int, ...] = ()  # under caps, exactly what each of those sources gives in it

    @property
    def whole_weights(self) -> list[int]:
        if self.method == "even":
            return [int(weight) for _, weight in self.weights]
        total = math.fsum(weight for _, weight in self.weights)
        return [math.ceil(weight / total * 2**60) for _, weight in self.weights]

    def own(self, values: Counts) -> list[int]:
        """The values of the sources that have a weight, in their order."""
        return [values.get(name, 0) for name, _ in self.weights]


class Standing(NamedTuple):
    """What each source has given before some position, and its lag there (see `blends`)."""

    counts: Counts
    lags: Counts


UNUSED = Standing({}, {})


class Timeline:
    """Phases in order. A phase's opening is the standing at its start.

    `openings` holds those that are known, by the phase's start, and the first phase's must be among
    them. All else is worked out on first use, so a long schedule costs little until it is reached.
    Threads may share a timeline: two that race compute the same values.

    Phases that start before `lags_from` open without lags, as those of states before version 3 did.
    """

    def __init__(
        self,
        names: Sequence[str],
        phases: Sequence[Phase],
        openings: Mapping[int, Standing] | None = None,
        lags_from: int = 0,
    ) -> None:
        self.phases = list(phases)
        self.lags_from = lags_from
        self._places = {name: place for place, name in enumerate(names)}
        self._starts = [phase.start for phase in phases]
        self._openings = dict(openings or {0: UNUSED})
        self._blends: dict[int, tuple[Blend, np.ndarray, np.ndarray]] = {}
        self._fingerprints: dict[int, str] = {}

    @property
    def start(self) -> int:
        """The first position that the timeline knows."""
        return self._starts[0]

    def index(self, position: int) -> int:
        """The number of the phase that holds at `position`."""
        return bisect_right(self._starts, position) - 1

    def draw(self, positions: np.ndarray) -> Draws:
        """The source at each position, and how many samples it gave before.

        A source is its place among `names`, or -1 if it has been removed from the mix.
        """
        return draw_in_parts(self._starts, positions, self._draw)

    def positions(self, name: str, drawn: np.ndarray) -> np.ndarray:
        """The inverse of `draw`, for rising counts that the source does reach."""
        found = [drawn[:0]]
        for index, phase in enumerate(self.phases):
            if not len(drawn):
                break
            inside = len(drawn)
            if index + 1 < len(self.phases):
                inside = int(drawn.searchsorted(self.opening(index + 1).counts.get(name, 0)))
            if inside:
                source = [own for own, _ in phase.weights].index(name)
                blend, _, given = self._blend(index)
                found.append(phase.start + blend.positions(source, drawn[:inside] - given[source]))
            drawn = drawn[inside:]
        return np.concatenate(found)

    def counts(self, position: int) -> dict[str, int]:
        """What each source has given before `position`."""
        return self._counts(self.index(position), position)

    def standing(self, position: int) -> Standing:
        return self._standing(self.index(position), position)

    def changed(
        self, phases: list[Phase], opening: Standing, most_past: int, needed: int
    ) -> "Timeline":
        """These phases after at most so many of its own, or else from the position `needed` on."""
        start = phases[0].start
        stop = bisect_left(self._starts, start)
        first = min(max(0, stop - most_past), self.index(needed))
        self.opening(first)
        openings = self._openings.copy()
        for gone in self._starts[:first] + self._starts[stop:]:
            openings.pop(gone, None)
        openings[start], lags_from = opening, min(self.lags_from, start)
        timeline = Timeline([*self._places], self.phases[first:stop] + phases, openings, lags_from)
        timeline._blends = {n - first: one for n, one in self._blends.items() if first <= n < stop}
        return timeline

    def remember(self, position: int, counts: Counts) -> None:
        """Take `counts(position)` as known, so that a sequential blend need not walk there."""
        index = self.index(position)
        given = self._given(index, counts)
        if min(given) < 0 or sum(given) != position - self._starts[index]:
            raise ValueError("the sources' counts do not add up to the position")
        if isinstance(blend := self._blend(index)[0], GreedyBlend):
            blend.remember(given)

    def opening(self, index: int) -> Standing:
        known = index
        while self._starts[known] not in self._openings:
            known -= 1
        for earlier in range(known, index):
            start = self._starts[earlier + 1]
            counts, lags = self._standing(earlier, start)
            self._openings[start] = Standing(counts, lags if start >= self.lags_from else {})
        return self._openings[self._starts[index]]

    def stretch_at(self, position: int) -> Stretch | None:
        """The positions around `position` that one even blend interleaves, if one does."""
        index = self.index(position)
        blend, places, given = self._blend(index)
        start, stop = [*self._starts[index : index + 2], LARGEST][:2]
        if isinstance(blend, CatchUpBlend):
            span, blend, sources, more = blend.stretch_at(position - start)
            start, stop = start + span.start, min(stop, start + span.stop)
            places, given = places[sources], given[sources] + more
        if isinstance(blend, EvenBlend):
            return Stretch(range(start, stop), blend, places, given)
        return None

    def fingerprint(self, indexes: range) -> str:
        """A hash of some phases, which a state can hold in their place."""
        for index in indexes:
            if index not in self._fingerprints:
                phase = self.phases[index]
                self._fingerprints[index] = fingerprint(phase if phase.quotas else phase[:3])
        return fingerprint([self._fingerprints[index] for index in indexes])

    def _blend(self, index: int) -> tuple[Blend, np.ndarray, np.ndarray]:
        """A phase's blend, which counts from its start, and its sources' places and counts then."""
        if (made := self._blends.get(index)) is None:
            phase, opening = self.phases[index], self.opening(index)
            weights, lags = [weight for _, weight in phase.weights], phase.own(opening.lags)
            if any(lags) or phase.quotas:
                blend: Blend = CatchUpBlend(phase.whole_weights, lags, phase.quotas)
            else:
                blend = EvenBlend(weights) if phase.method == "even" else GreedyBlend(weights)
            places = np.array([self._places.get(name, -1) for name, _ in phase.weights], np.int64)
            made = blend, places, np.array(phase.own(opening.counts), np.int64)
            self._blends = dict([*self._blends.items()][1 - _MOST_KEPT :]) | {index: made}
        return made

    def _draw(self, index: int, positions: np.ndarray) -> Draws:
        blend, places, given = self._blend(index)
        source, drawn = blend.draw(positions - self._starts[index])
        return places.take(source), drawn + given.take(source)

    def _counts(self, index: int, position: int) -> dict[str, int]:
        phase, counts = self.phases[index], dict(self.opening(index).counts)
        given = self._blend(index)[0].counts(position - phase.start)
        for (name, _), count in zip(phase.weights, given, strict=True):
            counts[name] = counts.get(name, 0) + count
        return counts

    def _standing(self, index: int, position: int) -> Standing:
        phase, lags = self.phases[index], self.opening(index).lags
        counts = self._counts(index, position)
        own = lags_after(phase.whole_weights, phase.own(lags), self._given(index, counts))
        return Standing(counts, {**lags, **dict(zip(dict(phase.weights), own, strict=True))})

    def _given(self, index: int, counts: Counts) -> list[int]:
        """What a phase's sources have given in it, when they have given `counts` in all."""
        phase, before = self.phases[index], self.opening(index).counts
        return [counts.get(name, 0) - before.get(name, 0) for name, _ in phase.weights]
