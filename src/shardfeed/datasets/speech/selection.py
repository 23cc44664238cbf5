"""Subsets of a corpus's rows, kept in the index cache so that a node's ranks share them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from shardfeed.formats.speech.arrays import chunks, group_by, scratch_array
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import IndexWriter

FILTERED = -1  # in place of a part's number, for a row that `where` leaves out

# A part's rows lie in sections: those in use, then those left out for each reason.
_REASONS = ("missing", "marked_to_skip", "blank_transcript", "too_long", "no_frames", "filtered")
_SECTIONS = 1 + len(_REASONS)


@dataclass(frozen=True)
class Limit:
    """The most frames that an utterance may have, and whether a longer one is cut or left out."""

    max_frames: int
    truncate: bool


class PartitionRule(Protocol):
    """Divides rows into parts. It can be pickled."""

    @property
    def key(self) -> object:
        """A JSON value that determines the rule."""

    @property
    def count(self) -> int:
        """How many parts it makes."""

    def bind(self, corpus: SpeechCorpus) -> Callable[[np.ndarray], np.ndarray]:
        """The function from some rows of `corpus` to the part of each, or `FILTERED`."""


class Partition:
    """The parts that `rule` makes of `parent`. With neither, the whole corpus as one part.

    It pickles as its arguments, because the cache may be gone when it is loaded.
    """

    def __init__(
        self,
        corpus: SpeechCorpus,
        limit: Limit,
        parent: "Selection | None" = None,
        rule: PartitionRule | None = None,
    ) -> None:
        self.corpus, self.limit = corpus, limit
        self._parent, self._rule = parent, rule
        self._count = rule.count if rule else 1
        above = parent and [parent.partition.key, parent.part]
        self.key: str = digest([above, rule.key] if rule else [limit.max_frames, limit.truncate])
        self.index = corpus.derived_index("speech-parts-1", self.key, self._build)

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self.corpus, self.limit, self._parent, self._rule)

    def parts(self) -> list["Selection"]:
        return [Selection(self, part) for part in range(self._count)]

    def _build(self, writer: IndexWriter) -> None:
        parent = None if self._parent is None else self._parent.all_rows
        length = len(self.corpus) if parent is None else len(parent)
        labels = scratch_array(writer, "labels", length, np.int32)
        totals, longest = np.zeros((2, self._count), np.int64)
        checksums = np.zeros(self._count, np.uint64)
        for chunk, rows, parts, sections in self._classified(length):
            labels[chunk] = parts * _SECTIONS + sections
            rows, parts = rows[sections == 0], parts[sections == 0]
            kept = np.minimum(self.corpus.payload.frames(rows), self.limit.max_frames)
            np.add.at(totals, parts, kept)
            np.maximum.at(longest, parts, kept)
            np.add.at(checksums, parts, _checksum_terms(rows))
        order, bounds = group_by(writer, labels, self._count * _SECTIONS)
        for chunk in chunks(length):
            writer.append("rows", order[chunk] if parent is None else parent[order[chunk]])
        writer.append("bounds", bounds)
        writer.append("frames", totals)
        writer.append("longest", longest)
        writer.append("checksum", checksums, np.uint64)

    def _classified(
        self, length: int
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        """Each chunk of the parent, with its rows and the part and section of each."""
        part_of = self._rule.bind(self.corpus) if self._rule else np.zeros_like
        for chunk in chunks(length):
            places = np.arange(chunk.start, chunk.stop)
            if self._parent is None:
                rows, sections = places, self._first_sections(places)
            else:
                rows, sections = self._parent.all_rows[chunk], self._parent.sections(places)
            parts = part_of(rows)
            sections[(parts == FILTERED) & (sections == 0)] = 1 + _REASONS.index("filtered")
            yield chunk, rows, np.maximum(parts, 0), sections

    def _first_sections(self, rows: np.ndarray) -> np.ndarray:
        table, payload = self.corpus.table, self.corpus.payload
        frames = payload.frames(rows)
        applies = {
            "marked_to_skip": table.marked(rows),
            "missing": payload.missing(rows),
            "blank_transcript": table.blank[rows],
            "too_long": (frames > self.limit.max_frames) & (not self.limit.truncate),
            "no_frames": frames == 0,
        }
        return np.select([*applies.values()], [1 + _REASONS.index(reason) for reason in applies])


@dataclass(frozen=True)
class Selection:
    """One part of a partition. Its rows are in the corpus's order."""

    partition: Partition
    part: int

    @classmethod
    def whole(cls, corpus: SpeechCorpus, limit: Limit) -> "Selection":
        return cls(Partition(corpus, limit), 0)

    def divided(self, rule: PartitionRule) -> list["Selection"]:
        return Partition(self.corpus, self.partition.limit, self, rule).parts()

    @property
    def corpus(self) -> SpeechCorpus:
        return self.partition.corpus

    @property
    def rows(self) -> np.ndarray:
        """Those in use."""
        first, last, *_ = self._bounds
        return self.partition.index["rows"][first:last]

    @property
    def all_rows(self) -> np.ndarray:
        """Those in use, and then those left out."""
        first, *_, last = self._bounds
        return self.partition.index["rows"][first:last]

    def sections(self, places: np.ndarray) -> np.ndarray:
        """The section of some places in `all_rows`."""
        first, *ends = self._bounds
        return np.searchsorted(ends, places + first, "right")

    def left_out(self, reason: str) -> np.ndarray:
        """The rows that `skipped` counts under `reason`."""
        first, last, *_ = self._bounds[1 + _REASONS.index(reason) :]
        return self.partition.index["rows"][first:last]

    @property
    def skipped(self) -> dict[str, int]:
        counts = np.diff(self._bounds)[1:].tolist()
        return {reason: count for reason, count in zip(_REASONS, counts, strict=True) if count}

    @property
    def frames(self) -> int:
        return int(self.partition.index["frames"][self.part])

    @property
    def longest(self) -> int:
        return int(self.partition.index["longest"][self.part])

    @property
    def checksum(self) -> str:
        return f"{self.partition.index['checksum'][self.part]:016x}"

    @property
    def _bounds(self) -> list[int]:
        first = self.part * _SECTIONS
        bounds: list[int] = self.partition.index["bounds"][first : first + _SECTIONS + 1].tolist()
        return bounds


def _checksum_terms(rows: np.ndarray) -> np.ndarray:
    """Summed, these tell one set of rows from another. Saved states hold the sum."""
    mixed = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    terms: np.ndarray = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return terms
