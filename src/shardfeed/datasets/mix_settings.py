"""Checks the arguments of `sf.mix`, and turns them into exact weights and caps."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from shardfeed._checks import one_of, share
from shardfeed._errors import ConfigError
from shardfeed.datasets.amounts import by_position
from shardfeed.datasets.base import Dataset
from shardfeed.order.timeline import Counts
from shardfeed.order.weighting import MixPlan, Setting, Weighting
from shardfeed.order.weights import Exact, fingerprint, scaled_to_integers, tempered, whole_numbers

GivenWeights = Mapping[Any, float] | Iterable[float]

_NOT_LISTS = (str, set, frozenset)  # a set's order differs from rank to rank
_UNITS = ("samples", "tokens", "hours")


def named_sources(sources: object) -> dict[str, Any]:
    if isinstance(sources, _NOT_LISTS) or not isinstance(sources, Iterable):
        raise ConfigError(f"sources must be a dict or a list of datasets, not {sources!r}.")
    pairs = list(sources.items() if isinstance(sources, Mapping) else enumerate(sources))
    named = {str(name): source for name, source in pairs}
    if not pairs or len(named) < len(pairs):
        raise ConfigError("A mix needs at least one source, and a different name for each.")
    for name, source in named.items():
        if isinstance(source, Mapping):  # as from by() and split(); it has a length and indexing
            raise ConfigError(
                f"The source {name!r} is a {type(source).__name__}, not a dataset. Pick one of its "
                "values, or make a group of them with sf.mix."
            )
        sized = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if isinstance(source, str) or not sized:
            raise ConfigError(
                f"The source {name!r} is a {type(source).__name__}, not a dataset. Give a view "
                "such as sf.tokens(path).windows(2048), or any object with len() and indexing."
            )
    return named


def amount_of(dataset: object, unit: str) -> float | None:
    """The "tokens" or "hours" in one pass of a dataset, if it has that measure."""
    return dataset._amount(unit) if isinstance(dataset, Dataset) else None


class WeightRules:
    """What holds for all the weights of one mix: its sources, unit and temperature."""

    def __init__(
        self,
        sources: Mapping[str, Any],
        groups: Mapping[str, Weighting],
        leaves: Mapping[str, Any],
        unit: object,
        temperature: object,
        method: str,
    ) -> None:
        self.temperature = Fraction(1) if temperature is None else share("temperature", temperature)
        if self.temperature == 0:
            raise ConfigError(
                "temperature must be above 0. Use 1 to leave the weights as they are."
            )
        self._unit, self._method = one_of("unit", unit, _UNITS), method
        amounts = {name: self._amount(name, leaf) for name, leaf in leaves.items()}
        per_sample = {name: amounts[name] / max(len(leaf), 1) for name, leaf in leaves.items()}
        members = {name: groups.get(name) for name in sources}
        self._frame = Weighting(members, [], self._unit, per_sample)
        self._sizes = {
            name: sum((amounts[leaf] for leaf in own), Fraction(0))
            for name, own in self._frame.leaves_of.items()
        }
        self._empty = [name for name, size in self._sizes.items() if not size]
        if len(self._empty) == len(self._sizes):
            raise ConfigError(f"No source of the mix has any {self._unit}. Check their filters.")

    def weighting(self, weights: object, schedule: object, seq_len: int | None) -> Weighting:
        if schedule is None:
            schedule = {}
        if not isinstance(schedule, Mapping):
            raise ConfigError(f"schedule must map sample counts to weights, not {schedule!r}.")
        if schedule and self._method == "megatron":
            raise ConfigError("method='megatron' takes no schedule. Use method='even'.")
        changes = dict(by_position("schedule", schedule, seq_len))
        settings = [] if 0 in changes else [self._setting(0, weights, weights is None)]
        for start, given in changes.items():
            setting = self._setting(start, given, by_size=False)
            if not settings or setting.written != settings[-1].written:
                settings.append(setting)
        return Weighting(self._frame.members, settings, self._unit, self._frame.per_sample)

    def _amount(self, name: str, leaf: Any) -> Fraction:
        amount = len(leaf) if self._unit == "samples" else amount_of(leaf, self._unit)
        if amount is None:
            needed = "token views" if self._unit == "tokens" else "utterances"
            raise ConfigError(
                f"unit={self._unit!r} is for {needed}, and the source {name!r} is a "
                f"{type(leaf).__name__}. Leave unit out, to count samples."
            )
        return Fraction(amount)

    def exact(self, weights: object) -> Exact:
        """Weights for `set_weights`, checked and tempered as the mix's own are."""
        return tempered(self._checked(weights, "weights"), self.temperature)

    def _setting(self, start: int, given: object, by_size: bool) -> Setting:
        what = f"schedule[{start}]" if start else "weights"
        weights = self._sizes if by_size else self._checked(given, what)
        drawn = [name for name, weight in weights.items() if weight]
        members = self._frame.members
        written = [
            self._unit,
            str(self.temperature),
            drawn if self._method == "megatron" else None,  # whose ties their order breaks
            sorted(drawn) if by_size else whole_numbers(weights),
            sorted([name, group.settings[0].written] for name in drawn if (group := members[name])),
        ]
        exact = tempered(weights, self.temperature)
        return Setting(start, exact, fingerprint(written), self.temperature if by_size else None)

    def _checked(self, given: object, what: str) -> Exact:
        """An exact weight for each source, in the sources' order."""
        names = self._sizes
        if isinstance(given, _NOT_LISTS) or not isinstance(given, Iterable):
            raise ConfigError(f"{what} must be a dict or a list of numbers, not {given!r}.")
        if hasattr(given, "items"):  # a pandas Series has names too, and is no Mapping
            named = {str(name): weight for name, weight in given.items()}
        elif len(listed := list(given)) == len(names):
            named = dict(zip(names, listed, strict=True))
        else:
            raise ConfigError(f"{what} has {len(listed)} entries for {len(names)} sources.")
        for name in named.keys() - names.keys():
            one_of(f"source in {what}:", name, names)
        if missing := [name for name in names if name not in named]:
            raise ConfigError(
                f"{what} leaves out {missing[0]!r}. Give it 0 to draw nothing from it."
            )
        ratios = {name: _ratio(what, name, named[name]) for name in names}
        if not any(above for above, _ in ratios.values()):
            raise ConfigError(f"Every entry of {what} is 0. Give at least one source a weight.")
        if empty := [name for name in self._empty if ratios[name][0]]:
            raise ConfigError(
                f"The source {empty[0]!r} has a weight but no {self._unit}. Leave it out."
            )
        if self._method == "megatron":  # its floats round by the weights' scale too
            return {name: Fraction(*ratio) for name, ratio in ratios.items()}
        return scaled_to_integers(ratios)


def checked_caps(max_passes: object, leaves: Mapping[str, Any]) -> dict[str, int]:
    """The most samples that each capped leaf may give. A leaf's own entry beats its group's."""
    if max_passes is None:
        return {}
    if isinstance(max_passes, Mapping):
        passes: dict[str, Fraction | None] = {}
        for key in sorted(max_passes, key=lambda key: len(str(key))):
            own = _passes(f"max_passes[{key!r}]", max_passes[key])
            passes |= dict.fromkeys(leaves_named("source in max_passes:", str(key), leaves), own)
    else:
        passes = dict.fromkeys(leaves, _passes("max_passes", max_passes))
    return {name: math.floor(most * len(leaves[name])) for name, most in passes.items() if most}


def leaves_named(what: str, name: str, leaves: Iterable[str]) -> list[str]:
    """The leaf of that name, or those of the group of that name."""
    leaves = list(leaves)
    if name in leaves:
        return [name]
    inside = [leaf for leaf in leaves if leaf.startswith(f"{name}/")]
    return inside or [one_of(what, name, leaves)]


def unfillable(plan: MixPlan, start: int, counts: Counts) -> ConfigError:
    """The error for caps that leave too few samples for the run from `start` on."""
    room = sum(max(0, cap - counts.get(name, 0)) for name, cap in plan.caps.items())
    needed = plan.size - start
    if len(plan.caps) == len(plan.weighting.leaf_shares) and room < needed:
        cause = f"the sources have only {room:,} to give"
    else:
        cause = "at some point, every source that has a weight is used up"
    since = f" from position {start:,} on" if start else ""
    return ConfigError(
        f"max_passes cannot be kept: size needs {needed:,} samples{since}, and {cause}. Raise "
        "max_passes, lower size, or give more data a weight."
    )


def _ratio(what: str, name: str, weight: object) -> tuple[int, int]:
    """`share` as a numerator and a denominator. For a long schedule, fractions are too slow."""
    if isinstance(weight, float) and 0 <= weight < math.inf:
        return Decimal(str(weight)).as_integer_ratio()
    if type(weight) is int and weight >= 0:
        return weight, 1
    return share(f"{what}[{name!r}]", weight).as_integer_ratio()


def _passes(what: str, value: object) -> Fraction | None:
    """None for no limit, by which a leaf can be exempt from its group's."""
    if value is None or (isinstance(value, float) and value == math.inf):
        return None
    if not (passes := share(what, value)):
        raise ConfigError(f"{what} must be above 0. To draw nothing, give a weight of 0.")
    return passes
