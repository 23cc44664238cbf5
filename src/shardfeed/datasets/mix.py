"""A weighted blend of datasets."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import one_of
from shardfeed._display import one_line
from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.amounts import samples_in
from shardfeed.datasets.base import MapStyle, checked_index, seq_len_of
from shardfeed.datasets.mix_settings import (
    GivenWeights,
    WeightRules,
    amount_of,
    checked_caps,
    named_sources,
    unfillable,
)
from shardfeed.order.caps import UnfillableError
from shardfeed.order.timeline import METHODS, Timeline
from shardfeed.order.weighting import MixPlan, Weighting
from shardfeed.order.weights import shares


def mix(
    sources: Mapping[Any, MapStyle] | Iterable[MapStyle],
    weights: GivenWeights | None = None,
    *,
    temperature: float | None = None,
    schedule: Mapping[Any, GivenWeights] | None = None,
    size: int | str | None = None,
    method: str = "even",
    unit: str = "samples",
    max_passes: float | Mapping[str, float] | None = None,
) -> "Mix":
    """Blend datasets so that, at every point, each has given within 3 samples of its share.

    A source gives all its samples before any twice.

    Args:
        sources: Datasets by name, or a list, whose names are then "0", "1" and so on. A `Loader`
            needs shardfeed's own; otherwise anything with `__len__` and `__getitem__` will do. A
            source may be a mix without a size or a schedule: a group.
        weights: Each source's share, at any scale. By default its size, and then an epoch holds
            every sample once.
        temperature: Raises all weights to `1 / temperature`. Above 1, it favours small sources.
        schedule: Other weights, by the position from which they hold: a number of samples, or an
            amount such as "900B tokens".
        size: The samples in an epoch, or an amount. By default, the sum of the sources' sizes.
        method: "even", or "megatron" for Megatron's choice of source, sample for sample.
        unit: What weights and sizes count: "samples", "tokens" (without padding) or "hours". The
            weights inside a group count in the group's own unit.
        max_passes: How often `size` samples may draw a source: one number for all, or a dict by
            the name of a source, a group or a leaf. Its weight is lowered evenly to fit.
    """
    named = named_sources(sources)
    method = one_of("method", method, METHODS)
    groups = {
        name: one
        for name, one in named.items()
        if isinstance(one, Mix) and one._can_be_group and one._plan.method in ("even", method)
    }
    leaves = _leaves(named, groups)
    if not any(map(len, leaves.values())):
        raise ConfigError("Every source of the mix is empty. Check their paths and lengths.")
    seq_len = seq_len_of(leaves.values())
    if max_passes is not None and size is None:
        raise ConfigError("max_passes limits the draws of a whole run, so it needs size= too.")

    inner = {name: group._plan.weighting for name, group in groups.items()}
    rules = WeightRules(named, inner, leaves, unit, temperature, method)
    weighting = rules.weighting(weights, schedule, seq_len)
    everything = sum(map(len, named.values()))
    plain = all(one is None for one in (weights, size)) and not schedule and rules.temperature == 1
    plan = MixPlan(
        weighting,
        method,
        everything if size is None else samples_in("size", size, seq_len, low=1),
        checked_caps(max_passes, leaves),
        plain and method == "even" and all(one._plan.one_pass_epochs for one in groups.values()),
    )
    try:
        blend = Mix(named, leaves, rules, plan, can_be_group=size is None and not schedule)
    except UnfillableError:
        raise unfillable(plan, 0, {}) from None
    _warn_of_unused(blend)
    return blend


class Mix:
    """A map-style blend of datasets, made by `shardfeed.mix`.

    Indexing goes through `sources`, each group by its own weights. A `Loader` reads `leaves` as one
    flat blend instead, and only that applies `max_passes` inside a group.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        leaves: Mapping[str, Any],
        rules: WeightRules,
        plan: MixPlan,
        can_be_group: bool,
    ) -> None:
        self._sources = dict(sources)
        self._leaves = dict(leaves)
        self._datasets = list(sources.values())
        self._rules = rules
        self._plan = plan
        self._can_be_group = can_be_group
        self._timeline = Timeline(list(leaves), plan.phases())

    @property
    def sources(self) -> dict[str, Any]:
        """The mix's own sources by name, in the order that `locate` counts."""
        return dict(self._sources)

    @property
    def leaves(self) -> dict[str, Any]:
        """The datasets, with those of groups as `group/name`, in the order of `source_ids`."""
        return dict(self._leaves)

    def __len__(self) -> int:
        return self._plan.size

    def __getitem__(self, index: int) -> Any:
        source, sample = self.locate(index)
        return self._datasets[source][sample]

    def __repr__(self) -> str:
        return f"<Mix of {len(self._sources):,} sources, {len(self):,} samples an epoch>"

    def locate(self, index: int) -> tuple[int, int]:
        """The number of sample `index`'s source and its index there: unshuffled, and wrapping."""
        [source], [drawn] = self._own_timeline.draw(np.array([checked_index(index, len(self))]))
        return int(source), int(drawn) % len(self._datasets[source])

    def describe(self) -> str:
        """A table of each group's and source's size, share, samples drawn and passes in an epoch.

        A mix that is weighted in tokens or hours also shows how many of those are drawn.
        """
        unit = self._plan.weighting.unit
        counted, places = unit != "samples", 1 if unit == "hours" else 0
        tallies = tally(self)
        total = sum(getattr(one, unit) for one in tallies if not one.is_group) if counted else 1
        rows = [["source", "size", "share", "drawn", "passes"] + [unit, f"of {unit}"] * counted]
        for one in tallies:
            cells = [f"{one.size:,}", f"{one.share:.2%}", f"{one.drawn:,}", f"{one.passes:,.2f}"]
            if counted:
                cells += f"{getattr(one, unit):,.{places}f}", f"{getattr(one, unit) / total:.2%}"
            rows.append(["  " * one.depth + one_line(one.name), *cells])
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows
        )

    @cached_property
    def _own_timeline(self) -> Timeline:
        if not any(self._plan.weighting.members.values()):
            return self._timeline
        return Timeline(list(self._sources), self._plan.member_phases())


class Tally(NamedTuple):
    """What one leaf, or one group, gives to a stretch of the run."""

    name: str
    is_group: bool
    depth: int  # how many groups it lies in
    size: int
    share: float  # of the samples
    drawn: int
    passes: float
    tokens: float | None  # drawn, without padding
    hours: float | None


def tally(blend: Mix, samples: int | None = None) -> list[Tally]:
    """Each group and leaf's part in the first `samples`, by default an epoch. Groups come first."""
    samples = len(blend) if samples is None else samples
    counts, leaves = blend._timeline.counts(samples), blend._leaves

    def amount(names: list[str], unit: str) -> float | None:
        total = 0.0
        for name in names:
            if (whole := amount_of(leaves[name], unit)) is None:
                return None
            total += whole * counts.get(name, 0) / max(len(leaves[name]), 1)
        return total

    tallies = []
    for name, is_group, depth, names in branches(blend._plan.weighting):
        size, drawn = sum(len(leaves[n]) for n in names), sum(counts.get(n, 0) for n in names)
        part, passes = drawn / max(samples, 1), drawn / max(size, 1)
        amounts = amount(names, "tokens"), amount(names, "hours")
        tallies.append(Tally(name, is_group, depth, size, part, drawn, passes, *amounts))
    return tallies


def branches(
    weighting: Weighting, prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, bool, int, list[str]]]:
    """Each group and leaf, top down: its full name, whether it is a group, its depth and leaves."""
    for name, group in weighting.members.items():
        leaves = [prefix + leaf for leaf in weighting.leaves_of[name]]
        yield prefix + name, group is not None, depth, leaves
        if group:
            yield from branches(group, f"{prefix}{name}/", depth + 1)


def _leaves(sources: Mapping[str, Any], groups: Mapping[str, Mix]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, source in sources.items():
        own = {name: source}
        if name in groups:
            own = {f"{name}/{inner}": leaf for inner, leaf in groups[name]._leaves.items()}
        for twice in own.keys() & leaves.keys():
            raise ConfigError(
                f"Two sources are named {twice!r}, one through its group. Rename one."
            )
        leaves |= own
    return leaves


def _warn_of_unused(blend: Mix) -> None:
    size, weighting = len(blend), blend._plan.weighting
    unused = {
        name: leaves
        for name, leaves in weighting.leaves_of.items()
        if any(setting.weights[name] for setting in weighting.settings)
    }
    for phase in blend._timeline.phases:
        parts = shares(phase.weights) if unused else {}
        for name, leaves in list(unused.items()):
            if sum(parts.get(leaf, 0) for leaf in leaves) * size >= 0.5:
                del unused[name]
    if unused:
        names = ", ".join(map(repr, unused))
        warn(
            f"The mix will never draw from {names} in an epoch of {size:,} samples: "
            "the weight is too small. Raise it, or leave the source out."
        )
