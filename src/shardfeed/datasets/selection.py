"""Selections: the numbers of some utterances or documents, behind `where`, `by` and `split`.

They are kept in the index cache, so that a node's ranks share them.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from shardfeed._threads import in_threads, pieces
from shardfeed.storage.arrays import chunks, group_by, scratch_array
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import Index, IndexWriter
from shardfeed.tables import plain_spelling

FILTERED = -1  # in place of a part's number, for a row that a rule leaves out
UNKNOWN = "unknown"  # the part of `by` for rows that have no value


class Population(Protocol):
    """All rows of a corpus, numbered from 0. It can be pickled."""

    @property
    def reasons(self) -> Sequence[str]:
        """Why a row may be unusable, as `Selection.skipped` names it."""

    def __len__(self) -> int: ...

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """The tokens or frames of these rows, as int64."""

    def unusable(self, rows: np.ndarray) -> Mapping[str, np.ndarray]:
        """Whether each reason applies to each row. The first that does is counted."""

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        """A cached index that depends on all of the above, and on `settings`."""


class Rule(Protocol):
    """Divides rows into parts, or leaves some out. It can be pickled."""

    @property
    def key(self) -> object:
        """A JSON value that determines the rule."""

    @property
    def count(self) -> int:
        """How many parts it makes."""

    def bind(self, population: Any) -> Callable[[np.ndarray], np.ndarray]:
        """The function from some rows to the part of each, or `FILTERED`.

        It is called only when the result is not in the cache, so it may do slow work. Several
        threads call the function at once.
        """


class _Partition:
    """The parts that `rule` makes of `parent`, or else of the whole population.

    A part's rows lie in sections: those in use, then those left out for each reason. It pickles as
    its arguments, because the cache may be gone when it is loaded.
    """

    def __init__(
        self, population: Population, parent: "Selection | None", rule: Rule | None
    ) -> None:
        self.population, self._parent, self._rule = population, parent, rule
        self.reasons = (*population.reasons, "filtered")
        self.sections = 1 + len(self.reasons)
        self.count = rule.count if rule else 1
        self.key: str = digest([parent and parent.key, rule and rule.key])
        self.index = population.derived_index("selection-1", self.key, self._build)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Partition, (self.population, self._parent, self._rule)

    def _build(self, writer: IndexWriter) -> None:
        parent = None if self._parent is None else self._parent.all_rows
        length = len(self.population if parent is None else parent)
        labels = scratch_array(writer, "labels", length, np.int32)
        totals, longest = np.zeros((2, self.count), np.int64)
        checksums = np.zeros(self.count, np.uint64)
        part_of = self._rule.bind(self.population) if self._rule else np.zeros_like

        def classify(piece: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """Fills in labels. Gives the part, length and checksum term of each row in use."""
            rows, sections = self._sections(piece)
            parts = part_of(rows)
            sections[(parts == FILTERED) & (sections == 0)] = self.sections - 1
            labels[piece] = np.maximum(parts, 0) * self.sections + sections
            rows, parts = rows[sections == 0], parts[sections == 0]
            return parts, self.population.lengths(rows), _checksum_terms(rows)

        rest = pieces(length)  # the first runs alone, as it may open what the others share
        for parts, lengths, terms in chain(
            map(classify, islice(rest, 1)), in_threads(classify, rest)
        ):
            np.add.at(totals, parts, lengths)
            np.maximum.at(longest, parts, lengths)
            np.add.at(checksums, parts, terms)
        order, bounds = group_by(writer, labels, self.count * self.sections)
        writer.append("rows", [])
        for chunk in chunks(length):
            writer.append("rows", order[chunk] if parent is None else parent[order[chunk]])
        writer.append("bounds", bounds)
        writer.append("total", totals)
        writer.append("longest", longest)
        writer.append("checksum", checksums, np.uint64)

    def _sections(self, piece: slice) -> tuple[np.ndarray, np.ndarray]:
        """Some of the parent's rows, and the section that each has there."""
        places = np.arange(piece.start, piece.stop)
        if self._parent is not None:
            first, *ends = self._parent.bounds
            return self._parent.all_rows[piece], np.searchsorted(ends, places + first, "right")
        sections = np.zeros_like(places)
        for reason, applies in self.population.unusable(places).items():
            sections[applies & (sections == 0)] = 1 + self.reasons.index(reason)
        return places, sections


@dataclass(frozen=True)
class Selection:
    """Some rows of a population, in its order, and those of their share that are left out."""

    _partition: _Partition
    _part: int

    @classmethod
    def of(cls, population: Population, rule: Rule | None = None) -> "Selection":
        """The usable rows; with a rule of one part, those of them that it keeps."""
        return cls(_Partition(population, None, rule), 0)

    def over(self, population: Population) -> "Selection":
        """What the same rules select of another population with the same rows."""
        parent, rule = self._partition._parent, self._partition._rule
        return Selection(
            _Partition(population, parent and parent.over(population), rule), self._part
        )

    def divided(self, rule: Rule) -> list["Selection"]:
        partition = _Partition(self.population, self, rule)
        return [Selection(partition, part) for part in range(rule.count)]

    @property
    def population(self) -> Any:
        return self._partition.population

    @property
    def key(self) -> object:
        """A JSON value that tells it from the population's other selections, in the cache."""
        return [self._partition.key, self._part]

    @property
    def bounds(self) -> list[int]:
        """Where its sections begin and end among the partition's rows."""
        sections = self._partition.sections
        first = self._part * sections
        bounds: list[int] = self._partition.index["bounds"][first : first + sections + 1].tolist()
        return bounds

    @property
    def rows(self) -> np.ndarray:
        """Those in use."""
        first, last, *_ = self.bounds
        return self._partition.index["rows"][first:last]

    @property
    def all_rows(self) -> np.ndarray:
        """Those in use, and then those left out."""
        first, *_, last = self.bounds
        return self._partition.index["rows"][first:last]

    def left_out(self, reason: str) -> np.ndarray:
        """The rows that `skipped` counts under `reason`."""
        first, last, *_ = self.bounds[1 + self._partition.reasons.index(reason) :]
        return self._partition.index["rows"][first:last]

    @property
    def skipped(self) -> dict[str, int]:
        counts = zip(self._partition.reasons, np.diff(self.bounds)[1:].tolist(), strict=True)
        return {reason: count for reason, count in counts if count}

    @property
    def total(self) -> int:
        """The sum of its rows' lengths."""
        return int(self._partition.index["total"][self._part])

    @property
    def longest(self) -> int:
        return int(self._partition.index["longest"][self._part])

    @property
    def checksum(self) -> str:
        """Tells one set of rows from another. Saved states hold it."""
        return f"{self._partition.index['checksum'][self._part]:016x}"


def usual_spellings(codes: np.ndarray, values: list[str]) -> list[str]:
    """Each value as most rows spell it: "Male" is "male", and "pt_br" "pt-BR".

    `codes` has each row's place in `values`. A slip would make a tiny group that a temperature
    oversamples, or put one speaker in two splits.
    """
    plain = [*map(plain_spelling, values)]
    if len({*plain}) == len(values):
        return values
    counts = np.zeros(len(values), np.int64)
    for chunk in chunks(len(codes)):
        counts += np.bincount(codes[chunk], minlength=len(values))
    usual: dict[str, str] = {}
    for number in np.argsort(-counts, kind="stable").tolist():
        usual.setdefault(plain[number], values[number])
    return [usual[one] for one in plain]


def sorted_parts(values: list[str]) -> tuple[list[str], np.ndarray]:
    """The names of the parts of `by`, in order, and each value's part."""
    numeric = all(re.fullmatch("-?[0-9]{1,19}", value) for value in values)
    names = sorted({*values}, key=(lambda name: (int(name), name)) if numeric else None)
    numbers = {name: number for number, name in enumerate(names)}
    return names, np.array([numbers[value] for value in values])


def _checksum_terms(rows: np.ndarray) -> np.ndarray:
    mixed = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    terms: np.ndarray = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return terms
