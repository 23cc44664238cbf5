"""A weighted blend of datasets."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardfeed._checks import integer, one_of, share
from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.base import checked_index
from shardfeed.order.timeline import METHODS, Phase, Timeline
from shardfeed.order.weights import shares, tempered


class MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


GivenWeights = Mapping[Any, float] | Iterable[float]
_NO_LISTS = (str, set, frozenset)  # a set's order differs from rank to rank


class Tally(NamedTuple):
    """What one source gives to the first epoch."""

    name: str
    size: int
    share: float
    drawn: int
    passes: float


def mix(
    sources: Mapping[Any, MapStyle] | Iterable[MapStyle],
    weights: GivenWeights | None = None,
    *,
    temperature: float | None = None,
    schedule: Mapping[int, GivenWeights] | None = None,
    size: int | None = None,
    method: str = "even",
) -> "Mix":
    """Blend datasets so that, at every point, each has given within 2 samples of its share.

    A source gives all its samples before any twice.

    Args:
        sources: Datasets by name, or a list, whose names are then "0", "1" and so on. A `Loader`
            needs shardfeed's own; otherwise anything with `__len__` and `__getitem__` will do.
        weights: Each source's share of the samples, at any scale. By default its size, and then
            an epoch holds every sample once.
        temperature: Raises all weights to `1 / temperature`. Above 1, it favours small sources.
        schedule: Other weights, by the number of samples from which they hold.
        size: The samples in an epoch. By default, the sum of the sources' sizes.
        method: "even", or "megatron" for Megatron's choice of source, sample for sample.
    """
    named = _named_sources(sources)
    sizes = {name: len(source) for name, source in named.items()}
    if not any(sizes.values()):
        raise ConfigError("Every source of the mix is empty. Check their paths and lengths.")
    weigh = METHODS[one_of("method", method, METHODS)].weigh
    heat = Fraction(1) if temperature is None else share("temperature", temperature)
    if heat == 0:
        raise ConfigError("temperature must be above 0. Use 1 to leave the weights as they are.")

    phases: list[Phase] = []
    for start, given in _changes(sizes if weights is None else weights, schedule, method):
        checked = _checked_weights(given, sizes, f"schedule[{start}]" if start else "weights")
        phase = Phase(start, method, weigh(checked if heat == 1 else tempered(checked, heat)))
        if not phases or phase.weights != phases[-1].weights:
            phases.append(phase)

    size = _sample_count("size", sum(sizes.values()) if size is None else size, 1)
    _warn_of_unused(named, phases, size)
    return Mix(named, phases, size)


class Mix:
    """A map-style blend of datasets, made by `shardfeed.mix`."""

    def __init__(self, sources: Mapping[str, Any], phases: list[Phase], size: int) -> None:
        self._sources = dict(sources)
        self._datasets = list(sources.values())
        self._timeline = Timeline(list(sources), phases)
        self._size = size

    @classmethod
    def _of_one(cls, dataset: MapStyle) -> "Mix":
        return cls({"default": dataset}, [Phase(0, "even", (("default", 1),))], len(dataset))

    @property
    def sources(self) -> dict[str, Any]:
        """The datasets by name, in the order that `source_ids` and `locate` count."""
        return dict(self._sources)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        source, sample = self.locate(index)
        return self._datasets[source][sample]

    def __repr__(self) -> str:
        return f"<Mix of {len(self._sources):,} sources, {self._size:,} samples an epoch>"

    def locate(self, index: int) -> tuple[int, int]:
        """The number of sample `index`'s source and its index there: unshuffled, and wrapping."""
        [source], [drawn] = self._timeline.draw(np.array([checked_index(index, self._size)]))
        return int(source), int(drawn) % len(self._datasets[source])

    def describe(self) -> str:
        """A table of each source's size, share, samples drawn and passes made in an epoch."""
        rows = [("source", "size", "share", "drawn", "passes")]
        rows += [
            (t.name, f"{t.size:,}", f"{t.share:.2%}", f"{t.drawn:,}", f"{t.passes:,.2f}")
            for t in self._tally()
        ]
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows
        )

    def _tally(self) -> list[Tally]:
        counts = self._timeline.counts(self._size)
        rows = [(name, len(data), counts.get(name, 0)) for name, data in self._sources.items()]
        return [Tally(name, size, n / self._size, n, n / max(size, 1)) for name, size, n in rows]


def _sample_count(name: str, value: object, low: int) -> int:
    """Counts this large are often written as 1e12."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return integer(name, whole, low)


def _named_sources(sources: object) -> dict[str, Any]:
    if isinstance(sources, _NO_LISTS) or not isinstance(sources, Iterable):
        raise ConfigError(f"sources must be a dict or a list of datasets, not {sources!r}.")
    pairs = list(sources.items() if isinstance(sources, Mapping) else enumerate(sources))
    named = {str(name): source for name, source in pairs}
    if not pairs or len(named) < len(pairs):
        raise ConfigError("A mix needs at least one source, and a different name for each.")
    for name, source in named.items():
        sized = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if isinstance(source, str) or not sized:
            raise ConfigError(
                f"The source {name!r} is a {type(source).__name__}, not a dataset. Give a view "
                "such as sf.tokens(path).windows(2048), or any object with len() and indexing."
            )
    return named


def _changes(first: object, schedule: object, method: str) -> list[tuple[int, object]]:
    """Each set of weights, after the position from which it holds."""
    if schedule is None:
        schedule = {}
    if not isinstance(schedule, Mapping):
        raise ConfigError(f"schedule must map sample counts to weights, not {schedule!r}.")
    if schedule and method == "megatron":
        raise ConfigError("method='megatron' takes no schedule. Use method='even'.")
    changes = {_sample_count("A schedule's key", at, 0): given for at, given in schedule.items()}
    return sorted({0: first, **changes}.items())


def _checked_weights(given: object, sizes: Mapping[str, int], what: str) -> dict[str, Fraction]:
    """An exact weight for each source, in the sources' order."""
    if isinstance(given, _NO_LISTS) or not isinstance(given, Iterable):
        raise ConfigError(f"{what} must be a dict or a list of numbers, not {given!r}.")
    if hasattr(given, "items"):  # a pandas Series has names too, and is no Mapping
        named = {str(name): weight for name, weight in given.items()}
    elif len(listed := list(given)) == len(sizes):
        named = dict(zip(sizes, listed, strict=True))
    else:
        raise ConfigError(f"{what} has {len(listed)} entries for {len(sizes)} sources.")
    for name in named.keys() - sizes.keys():
        one_of(f"source in {what}:", name, sizes)
    if missing := [name for name in sizes if name not in named]:
        raise ConfigError(f"{what} leaves out {missing[0]!r}. Give it 0 to draw nothing from it.")

    weights = {name: share(f"{what}[{name!r}]", named[name]) for name in sizes}
    if not any(weights.values()):
        raise ConfigError(f"Every entry of {what} is 0. Give at least one source a weight.")
    if empty := [name for name, weight in weights.items() if weight and not sizes[name]]:
        raise ConfigError(f"The source {empty[0]!r} has a weight but no samples. Leave it out.")
    return weights


def _warn_of_unused(names: Iterable[str], phases: list[Phase], size: int) -> None:
    used = {name for p in phases for name, part in shares(p.weights).items() if part * size >= 0.5}
    if unused := [repr(name) for name in names if name not in used]:
        warn(
            f"The mix will never draw from {', '.join(unused)} in an epoch of {size:,} samples: "
            "the weight is 0 or too small. Raise it, or leave the source out."
        )
