"""From a mix's weights, with their groups, units and caps, to the phases of one flat blend.

A *member* is one of a mix's own sources. A member that is a mix is a *group*, and the datasets at
the bottom are the *leaves*, named `group/name`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, reduce
from itertools import pairwise
from operator import add
from typing import NamedTuple

import numpy as np

from shardfeed.order.blends import ONE_SAMPLE
from shardfeed.order.caps import lowered, quotas, whole_run
from shardfeed.order.timeline import METHODS, UNUSED, Counts, Phase, Standing
from shardfeed.order.weights import Exact, fingerprint, shares, tempered

_UNIT_ROUNDS = 6  # a cap changes a group's mean length, on which its number of samples depends
_LEAST_ROOM = 2.0**-10  # keeps a weight for a source that may still give a sample, but is due none

_Lower = Callable[[np.ndarray, Sequence[float], Sequence[float]], np.ndarray]  # as `caps.lowered`


class Setting(NamedTuple):
    """The members' weights from `start` on: in the mix's unit, and after its temperature."""

    start: int
    weights: Exact
    written: str  # a hash of what the user wrote for it, which no source's size enters
    size_temperature: Fraction | None  # the temperature, if the weights are the members' sizes


class Steering(NamedTuple):
    """Weights like a `Setting`'s that were set during the run. They hold until the next setting."""

    start: int
    weights: Exact


@dataclass(frozen=True)
class Weighting:
    """The weights of one mix, and of the groups in it."""

    members: Mapping[str, "Weighting | None"]  # None for a leaf
    settings: Sequence[Setting]
    unit: str  # what the weights count
    per_sample: Exact  # how much of that a sample of each leaf holds, on average

    @cached_property
    def leaves_of(self) -> dict[str, list[str]]:
        """The leaves of each member."""
        return {
            name: [f"{name}/{leaf}" for leaf in group.leaf_shares] if group else [name]
            for name, group in self.members.items()
        }

    @cached_property
    def leaf_shares(self) -> Exact:
        """Each leaf's share of the samples at the start."""
        return _normalised(self.leaf_weights(self.settings[0].weights))

    @cached_property
    def _inside(self) -> dict[str, Exact]:
        """For each group, its leaves' shares of it."""
        return {
            name: dict(zip(self.leaves_of[name], group.leaf_shares.values(), strict=True))
            for name, group in self.members.items()
            if group
        }

    @cached_property
    def _first_means(self) -> dict[str, Fraction]:
        return self._means(self._inside)

    def _means(self, inside: Mapping[str, Exact]) -> dict[str, Fraction]:
        """How much of the unit each member's mean sample holds, with these shares in the groups."""

        def mean(parts: Exact) -> Fraction:
            return Fraction(sum(part * self.per_sample[leaf] for leaf, part in parts.items()))

        return {name: mean(inside.get(name, {name: 1})) for name in self.members}

    def member_weights(self, weights: Exact, means: Mapping[str, Fraction] | None = None) -> Exact:
        """Weights that count samples. `means` are by default those before any cap."""
        if self.unit == "samples":
            return weights
        means = means or self._first_means
        return {name: weight and weight / means[name] for name, weight in weights.items()}

    def leaf_weights(self, weights: Exact) -> Exact:
        """Each leaf's weight in samples, when the members have `weights`."""
        weights = self.member_weights(weights)
        if not self._inside:
            return weights
        return {
            leaf: weight * part
            for name, weight in weights.items()
            for leaf, part in self._inside.get(name, {name: 1}).items()
        }

    def capped(
        self,
        rows: Sequence[Exact],
        lengths: Sequence[float],
        room: Mapping[str, float],
        lower: _Lower,
    ) -> dict[str, np.ndarray]:
        """Each leaf's samples in each phase. Members share a phase out, and then each group does.

        So what a capped leaf gives up stays in its group, unless the whole group is used up.
        """
        names, inside = sorted(self.members), dict(self._inside)
        rooms = [
            min(_sum(room[leaf] for leaf, part in inside[name].items() if part), _sum(lengths))
            if name in inside
            else room[name]
            for name in names
        ]
        for _ in range(_UNIT_ROUNDS if inside and self.unit != "samples" else 1):
            means = self._means(inside)
            weights = [self.member_weights(row, means) for row in rows]
            given = lower(_matrix(weights, names), lengths, rooms)
            result: dict[str, np.ndarray] = {}
            for name, column in zip(names, given.T, strict=True):
                own = self._shared_out(name, column, room, lower)
                result |= own
                if name in inside and column.any():
                    totals = {leaf: Fraction(_sum(n.tolist())) for leaf, n in own.items()}
                    inside[name] = _normalised(totals)
        return {leaf: result[leaf] for leaves in self.leaves_of.values() for leaf in leaves}

    def _shared_out(
        self, name: str, counts: np.ndarray, room: Mapping[str, float], lower: _Lower
    ) -> dict[str, np.ndarray]:
        if (group := self.members[name]) is None:
            return {name: counts}
        leaves = self.leaves_of[name]
        own_room = {
            inner: room[leaf] for inner, leaf in zip(group.leaf_shares, leaves, strict=True)
        }
        rows = [group.settings[0].weights] * len(counts)
        given = group.capped(rows, counts.tolist(), own_room, lower)
        return dict(zip(leaves, given.values(), strict=True))


@dataclass(frozen=True)
class MixPlan:
    """All that decides a mix's phases. They can be worked out again from any point of a run."""

    weighting: Weighting
    method: str
    size: int
    caps: Counts  # the most samples that `size` may draw, for the leaves that have a limit
    one_pass_epochs: bool  # whether the weights are meant to put every sample in each epoch once

    def phases(
        self, start: int = 0, standing: Standing = UNUSED, steering: Steering | None = None
    ) -> list[Phase]:
        """The leaves' phases from `start` on, where they have that standing."""
        first = bisect_right(self._uncapped, start, key=lambda phase: phase.start) - 1
        phases = [self._uncapped[first]._replace(start=start), *self._uncapped[first + 1 :]]
        settings = self.weighting.settings
        settings = settings[bisect_right(settings, start, key=lambda one: one.start) - 1 :]
        if steering and settings[0].start <= steering.start:
            settings = [settings[0]._replace(weights=steering.weights), *settings[1:]]
            steered = self.phase(start, self.weighting.leaf_weights(steering.weights))
            phases[:2] = _merged([steered, *phases[1:2]])
        if not self.caps or start >= self.size:
            return phases
        room = {
            leaf: max(0, self.caps[leaf] - standing.counts.get(leaf, 0))
            if leaf in self.caps
            else self.size
            for leaf in self.weighting.leaf_shares
        }
        if self._fits(phases, room):
            return phases
        return self._capped(start, settings, room, standing.lags)

    def phases_after_extension(self, start: int, rest: Counts) -> list[Phase]:
        """Phases that end each leaf's pass at once, when it has `rest` left, and then go on."""
        catching_up = self.phase(start, rest)
        return _merged([catching_up, *self.phases(start + sum(rest.values()))])

    def as_written(self, sizes: Counts) -> "MixPlan":
        """The plan without caps, and with default weights from these sizes of the members."""
        exact = {name: sizes[name] for name in self.weighting.members}
        settings = [
            one._replace(weights=tempered(exact, one.size_temperature))
            if one.size_temperature
            else one
            for one in self.weighting.settings
        ]
        return replace(self, weighting=replace(self.weighting, settings=settings), caps={})

    def member_phases(self) -> list[Phase]:
        """The phases of the members, by which a mix with groups is indexed."""
        settings, members = self.weighting.settings, self.weighting.leaves_of
        if not self.caps:
            rows = [(one.start, self.weighting.member_weights(one.weights)) for one in settings]
            return _merged(self.phase(*row) for row in rows)
        phases = []
        for phase in self.phases():
            weights = {name: Fraction(weight) for name, weight in phase.weights}
            counts = dict(zip(weights, phase.quotas, strict=False))
            sums = {name: sum(weights.get(leaf, 0) for leaf in members[name]) for name in members}
            given = {name: sum(counts.get(leaf, 0) for leaf in members[name]) for name in members}
            phases.append(self.phase(phase.start, sums, given if counts else None))
        return _merged(phases)

    def written_before(self, position: int) -> str:
        """A hash of the weights that the user wrote for the run up to `position`."""
        settings = self.weighting.settings
        past = [[one.start, one.written] for one in settings if one.start < max(position, 1)]
        return fingerprint([self.method, past])

    def phase(self, start: int, weights: Exact, quotas: Counts | None = None) -> Phase:
        phase = Phase(start, self.method, METHODS[self.method](weights))
        return phase._replace(quotas=tuple(phase.own(quotas))) if quotas else phase

    @cached_property
    def _uncapped(self) -> list[Phase]:
        weighting = self.weighting
        return _merged(
            self.phase(one.start, weighting.leaf_weights(one.weights)) for one in weighting.settings
        )

    def _fits(self, phases: Sequence[Phase], room: Counts) -> bool:
        """Whether no cap is reached, however the blends round."""
        bounds = [*(phase.start for phase in phases if phase.start < self.size), self.size]
        # A source may begin up to 3 samples behind its weights and end up to 3 ahead.
        most = dict.fromkeys(room, 2.0 if bounds == [0, self.size] else 6.0)
        for phase, (start, stop) in zip(phases, pairwise(bounds), strict=False):
            for leaf, part in shares(phase.weights).items():
                most[leaf] += part * (stop - start)
        return all(most[leaf] <= room[leaf] for leaf in self.caps)

    def _capped(
        self, start: int, settings: Sequence[Setting], room: Counts, lags: Counts
    ) -> list[Phase]:
        """Phases with lowered weights, which end on counts that keep the caps exactly."""
        inside = [setting for setting in settings if setting.start < self.size]
        bounds = [start, *(setting.start for setting in inside[1:]), self.size]
        lengths = [stop - begin for begin, stop in pairwise(bounds)]
        rows = [setting.weights for setting in inside]
        room = {leaf: min(count, self.size) for leaf, count in room.items()}
        if bounds == [0, self.size]:  # an even blend meets weights that are counts
            given = self.weighting.capped(rows, lengths, room, whole_run)
            capped = [self.phase(0, {leaf: int(count) for leaf, [count] in given.items()})]
        else:
            unowed = {
                leaf: count and max(count - lags.get(leaf, 0) / ONE_SAMPLE, _LEAST_ROOM)
                for leaf, count in room.items()
            }
            due = self.weighting.capped(rows, lengths, unowed, lowered)
            names = sorted(due)
            table = np.array([due[name] for name in names]).T
            own = quotas(table, lengths, [room[n] for n in names], [lags.get(n, 0) for n in names])
            capped = [
                self.phase(begin, *(dict(zip(names, row, strict=True)) for row in pair))
                for begin, *pair in zip(bounds, *own, strict=False)
            ]
        return _merged([*capped, *(phase for phase in self._uncapped if phase.start >= self.size)])


def _merged(phases: Iterable[Phase]) -> list[Phase]:
    """The phases that change the weights, or have quotas."""
    kept: list[Phase] = []
    for phase in phases:
        if not kept or phase.quotas or phase.weights != kept[-1].weights:
            kept.append(phase)
    return kept


def _sum(values: Iterable[float]) -> float:
    """From first to last. How `sum` rounds floats depends on Python's version."""
    return reduce(add, values)


def _normalised(weights: Exact) -> Exact:
    total = Fraction(sum(weights.values()))
    return {name: weight / total for name, weight in weights.items()}


def _matrix(rows: Sequence[Exact], names: Sequence[str]) -> np.ndarray:
    """Weights as floats. Only their proportions count, so each row's largest is 1."""
    largest = [max(row.values()) for row in rows]
    return np.array(
        [[float(row[name] / top) for name in names] for row, top in zip(rows, largest, strict=True)]
    )
