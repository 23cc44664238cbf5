"""What the commands ask of a source, whatever its kind. Each kind has an `inspecting.py`."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.audit import Audit
from shardfeed.datasets.batches import Batch, Piece
from shardfeed.discovery import Discovered

Facts = dict[str, Any]  # JSON values
Entry = dict[str, Any]  # a `Piece`'s fields, and more
Span = dict[str, Any]  # "text", and "scored": whether it is learnt, or None with no loss mask
Shown = dict[str, object]  # for a person: a value under each label


class Sign(IntEnum):
    """How strongly a file suggests a kind of data."""

    NONE = 0
    WEAK = 1
    STRONG = 2
    CERTAIN = 3  # whatever else it holds


class Units(NamedTuple):
    """The words and numbers in which a kind of data is measured."""

    length: str  # what lengths count: "tokens"
    item: str  # what has a length: "document"
    amount: str  # what a run draws, as `Dataset._amount` names it
    verified: str  # what `verify` counts: "token"
    per_second: int = 0  # lengths in a second, if they are times

    def text(self, length: float) -> str:
        return f"{length / self.per_second:,.1f} s" if self.per_second else f"{length:,.0f}"

    def range_text(self, start: int, stop: int) -> str:
        if self.per_second:
            return f"{start / self.per_second:g} to {stop / self.per_second:g} s"
        return f"{start:,} to {stop - 1:,}"

    def edges(self, low: int, high: int, detail: int = 1) -> list[int]:
        """Of a histogram from `low` past `high`. Times are evenly spaced, and counts double."""
        if self.per_second:
            widths = (first * 10**power for power in range(19) for first in (1, 2, 5))
            width = next(width for width in widths if width * 12 * detail > high)
            return list(range(0, high + width + 1, width))
        powers = range((max(low, 1).bit_length() - 1) * detail, high.bit_length() * detail + 1)
        return sorted({math.ceil(2 ** (power / detail)) for power in powers})


class LengthCounts(Counter[int]):
    """How often each length occurs. It stays small, as few lengths can differ."""

    def add(self, lengths: np.ndarray) -> None:
        values, counts = np.unique(lengths, return_counts=True)
        self.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def histogram(self, edges: list[int]) -> list[int]:
        """How many lengths lie from each edge to before the next."""
        return np.histogram([*self], edges, weights=[*self.values()])[0].tolist()

    def summary(self, units: Units) -> Facts | None:
        if not self:
            return None
        values, counts = np.array(sorted(self.items())).T
        ranks = np.cumsum(counts)
        median, p99 = values[np.searchsorted(ranks, ranks[-1] * np.array([0.5, 0.99]))].tolist()
        edges = units.edges(min(self), max(self))
        bins = zip(pairwise(edges), self.histogram(edges), strict=True)
        return {
            "unit": units.length,
            "min": min(self),
            "median": median,
            "mean": float(values @ counts / ranks[-1]),
            "p99": p99,
            "max": max(self),
            "histogram": [{"from": a, "below": b, "count": count} for (a, b), count in bins],
        }


class RowTokens(NamedTuple):
    """A row without its padding. For speech, the ids are the transcript's characters."""

    ids: np.ndarray
    scored: np.ndarray | None = None  # whether each is learnt; None with no loss mask

    def between(self, start: int, stop: int) -> "RowTokens":
        scored = None if self.scored is None else self.scored[start:stop]
        return RowTokens(self.ids[start:stop], scored)


class LabelFinding(NamedTuple):
    """Something about labels that training would survive, and be the worse for."""

    kind: str
    total: int
    examples: list[str]  # ids, or speakers
    message: str


class Inspector(ABC):
    """Looks into one source.

    Attributes:
        data: What its opener gave, after any filter and split: its own, and then each addition's.
        undivided: The same before `by`.
        dataset: Its samples, or None if it is not known what a sample is.
    """

    units: ClassVar[Units]
    fields: ClassVar[tuple[str, ...]]  # that `tokens_in` needs of a batch
    usual_batch: ClassVar[Mapping[str, int]]  # for a loader whose size is not given
    own_loader_keys: ClassVar[tuple[str, ...]]  # that suit no other kind
    lenient_opening: ClassVar[Mapping[str, Any]] = {}  # as `lenient_view`, for the opener
    summed: ClassVar[tuple[str, ...]]  # the facts that add up over sources
    has_labels: ClassVar[bool] = False  # for `audit_labels`

    def __init__(self, data: Sequence[Any], undivided: Sequence[Any], dataset: Any) -> None:
        self.data, self.undivided, self.dataset = data, undivided, dataset

    # Its files

    @staticmethod
    @abstractmethod
    def sign(name: str, schema: Any) -> Sign:
        """Of a file with this name. A table of Arrow or Parquet has a `schema`, if it is sound."""

    @staticmethod
    @abstractmethod
    def discover(paths: list[str], arguments: Mapping[str, Any]) -> Discovered:
        """The files of all splits, given the opener's arguments."""

    @staticmethod
    @abstractmethod
    def check_files(audit: Audit, paths: list[str], arguments: Mapping[str, Any]) -> None:
        """Queue checks of all files, given the opener's arguments."""

    # The data as a whole

    @abstractmethod
    def facts(self, scan: bool, tokenizer: str | None) -> tuple[Facts, LengthCounts]:
        """Without `scan`, no file is read through and no index is built for its own sake."""

    @classmethod
    def totals(cls, inspectors: Sequence[Any], facts: Sequence[Facts]) -> Facts:
        """The facts of several sources together."""
        named = {key: distinct(one[key] for one in facts) for key in ("kind", "format", "dtype")}
        values = {key: [one[key] for one in facts] for key in cls.summed}
        return named | {key: None if None in own else sum(own) for key, own in values.items()}

    @staticmethod
    @abstractmethod
    def lines(facts: Facts) -> Shown:
        """The facts of a source, or their `totals`, in full."""

    @staticmethod
    @abstractmethod
    def columns(facts: Facts) -> Shown:
        """The main facts of a source, or their `totals`. None stands for what does not apply."""

    @staticmethod
    def breakdown(facts: Facts) -> list[Shown]:
        """A table of the parts that the data falls into, if it has any besides its sources."""
        return []

    @staticmethod
    def audit_labels(splits: Mapping[str, Any], settings: Facts) -> list[LabelFinding]:
        """What is doubtful in a source's splits, which are given by name."""
        return []

    @staticmethod
    def usual_seq_len(data: Sequence[Any]) -> int | None:
        """A length for its samples, if they need one."""
        return None

    @staticmethod
    def lenient_view(data: Sequence[Any], view: str | None) -> Facts:
        """The arguments under which the view reports what it loses, however much that is."""
        return {}

    def build_indexes(self) -> None:  # noqa: B027 - opening may have built them all
        """Build those that do not depend on `dataset`."""

    @staticmethod
    def write_listing(data: Any, path: str, storage_options: Any) -> Facts:
        raise ConfigError(
            "A listing is of token files. Build this data's indexes with "
            "`shardfeed index PATH --publish`."
        )

    # Its rows

    @abstractmethod
    def entries(self, piece: Piece, sample: int, documents: bool) -> list[Entry]:
        """What a piece of a sample holds. Without `documents`, no index of them is built."""

    @staticmethod
    @abstractmethod
    def cells(entry: Entry) -> Shown:
        """Where an entry lies in its file, and what it is."""

    @abstractmethod
    def tokens_of(self, entry: Entry) -> RowTokens:
        """As they are stored."""

    @abstractmethod
    def tokens_in(self, batch: Batch, row: int) -> RowTokens:
        """As training gets them, after any map."""

    def decoder(self, tokenizer: str | None) -> Any:
        """What `spans` needs to give text: this tokenizer, or else the recorded one."""
        return None

    @staticmethod
    @abstractmethod
    def spans(tokens: RowTokens, decoder: Any) -> list[Span]:
        """The tokens as text, cut wherever the loss mask changes."""

    @staticmethod
    def narrowed(entries: list[Entry], start: int, stop: int) -> Entry:
        """The entry for some of the tokens of a row that has these entries."""
        return entries[0]

    def picture(self, entry: Entry) -> np.ndarray | None:
        """An entry as [height, length] values, if it is better seen than read."""
        return None

    @abstractmethod
    def samples_of(self, document: str) -> tuple[int | str, list[int]]:
        """A document's number or an utterance's id, as it was typed, and the samples with it."""


def distinct(names: Iterable[str | None]) -> str:
    """Each name once. Some may be lists of names already."""
    return ", ".join(dict.fromkeys(one for name in names if name for one in name.split(", ")))


def added(counts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def by_reason(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {reason.replace('_', ' ')}" for reason, n in counts.items()) or "none"


def marked(spans: Iterable[Span]) -> str:
    """The text, with its scored stretches [[like this]]."""
    return "".join(f"[[{span['text']}]]" if span["scored"] else span["text"] for span in spans)
