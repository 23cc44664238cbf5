"""How `by` and `split` divide utterances."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardfeed import _native
from shardfeed._checks import share
from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.speech.selection import Selection
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.table import UNKNOWN, UtteranceTable


@dataclass(frozen=True)
class _ByValue:
    """One part for each value of a column."""

    column: str
    count: int

    @property
    def key(self) -> object:
        return ["by", self.column]

    def bind(self, corpus: SpeechCorpus) -> Callable[[np.ndarray], np.ndarray]:
        return corpus.table.groups(self.column)[0].__getitem__


@dataclass(frozen=True)
class _ByHash:
    """Part i takes the hashes below `ends[i]`: those of the ids, or of a column's values."""

    ends: Sequence[int]
    column: str | None

    @property
    def key(self) -> object:
        return ["split", self.ends, self.column]

    @property
    def count(self) -> int:
        return len(self.ends)

    def bind(self, corpus: SpeechCorpus) -> Callable[[np.ndarray], np.ndarray]:
        def part_of(hashes: np.ndarray) -> np.ndarray:
            return np.searchsorted(np.array(self.ends, np.uint64), hashes >> np.uint64(1), "right")

        if self.column is None:
            return lambda rows: part_of(corpus.table.ids.hashes(rows))
        codes, values = corpus.table.groups(self.column)
        texts = [value.encode() for value in values]
        ends, data = np.cumsum([0, *map(len, texts)]), np.frombuffer(b"".join(texts), np.uint8)
        parts = part_of(_native.hash_strings(ends, data, np.arange(len(texts))))
        return lambda rows: parts[codes[rows]]


def by_value(selection: Selection, column: str) -> dict[str, Selection]:
    """See `Utterances.by`."""
    values = _values(selection.corpus.table, "by()", column)
    _warn_of_twins(column, values)
    parts = selection.divided(_ByValue(column, len(values)))
    numeric = all(re.fullmatch("-?[0-9]{1,19}", value) for value in values)
    order = sorted(range(len(values)), key=lambda i: int(values[i]) if numeric else values[i])
    return {values[i]: parts[i] for i in order if parts[i].frames}


def by_share(
    selection: Selection, shares: Mapping[str, object], column: str | None, may_be_empty: bool
) -> dict[str, Selection]:
    """See `Utterances.split`."""
    exact = {name: share(f"The share of {name}", shares[name]) for name in sorted(shares)}
    if not (total := sum(exact.values())):
        raise ConfigError("split() needs a share above 0, as in split(train=98, val=2).")
    placed = f"{len(selection.rows):,} utterances"
    if column is not None:
        values = _values(selection.corpus.table, "split(by=)", column)
        placed = f"{len(values):,} values of {column!r}"
    ends = [int(end * 2**63 / total) for end in itertools.accumulate(exact.values())]
    parts = dict(zip(exact, selection.divided(_ByHash(ends, column)), strict=True))
    for name, part in parts.items():
        if exact[name] and not len(part.rows) and not may_be_empty:
            raise ConfigError(
                f"The split {name!r} gets none of the {placed} at a share of "
                f"{float(exact[name] / total):.3%}. Raise its share, or add data."
            )
    return {name: parts[name] for name in shares}


def _values(table: UtteranceTable, caller: str, column: str) -> list[str]:
    if not isinstance(column, str):
        raise ConfigError(f"{caller} takes the name of a column, not {column!r}.")
    values = table.groups(column)[1]
    if values == [UNKNOWN]:
        raise ConfigError(
            f"No utterance of {table.name} has a {column!r} to group by. Check the name, or map "
            "it with columns=."
        )
    return values


def _warn_of_twins(column: str, values: Sequence[str]) -> None:
    """A slip of spelling makes a tiny group, which a temperature then oversamples."""
    seen: dict[str, str] = {}
    for value in values:
        plain = unicodedata.normalize("NFKC", value).casefold().replace("_", "-").rstrip(".")
        if (other := seen.setdefault(plain, value)) != value:
            warn(
                f"The column {column!r} holds both {other!r} and {value!r}, which become separate "
                "groups. If they mean the same, spell them alike."
            )
            return
