"""Subsets of a corpus's rows, kept in the index cache so that a node's ranks share them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardfeed.formats.speech.arrays import chunks, group_by, scratch_array
from shardfeed.formats.speech.corpus import MelCorpus
from shardfeed.storage.indexes import Index, IndexWriter, digest

# A part's rows lie in sections: those in use, then those left out for each reason.
_REASONS = ("blank_transcript", "too_long", "no_frames")
_SECTIONS = 1 + len(_REASONS)


@dataclass(frozen=True)
class Limit:
    max_frames: int
    truncate: bool


@dataclass(frozen=True)
class Selection:
    """One part of a partition. Its rows are in the corpus's order."""

    corpus: MelCorpus
    limit: Limit
    key: str  # names the partition
    index: Index
    part: int

    @classmethod
    def whole(cls, corpus: MelCorpus, limit: Limit) -> "Selection":
        return _partition(
            corpus, limit, None, [limit.max_frames, limit.truncate], 1, np.zeros_like
        )[0]

    def partition(
        self, rule: object, count: int, part_of: Callable[[np.ndarray], np.ndarray]
    ) -> list["Selection"]:
        """Divide by `part_of(rows)`, which the JSON value `rule` must determine."""
        first, *_, last = self._bounds
        rows = self.index["rows"][first:last]
        return _partition(
            self.corpus, self.limit, rows, [self.key, self.part, rule], count, part_of
        )

    @property
    def rows(self) -> np.ndarray:
        first, last, *_ = self._bounds
        return self.index["rows"][first:last]

    @property
    def skipped(self) -> dict[str, int]:
        counts = np.diff(self._bounds)[1:].tolist()
        return {reason: count for reason, count in zip(_REASONS, counts, strict=True) if count}

    @property
    def frames(self) -> int:
        return int(self.index["frames"][self.part])

    @property
    def longest(self) -> int:
        return int(self.index["longest"][self.part])

    @property
    def checksum(self) -> str:
        return f"{self.index['checksum'][self.part]:016x}"

    @property
    def _bounds(self) -> list[int]:
        return [*map(int, self.index["bounds"][self.part * _SECTIONS :][: _SECTIONS + 1])]


def _partition(
    corpus: MelCorpus,
    limit: Limit,
    parent: np.ndarray | None,
    rule: object,
    count: int,
    part_of: Callable[[np.ndarray], np.ndarray],
) -> list[Selection]:
    def build(writer: IndexWriter) -> None:
        length = len(corpus) if parent is None else len(parent)
        labels = scratch_array(writer, "labels", length, np.int32)
        totals, longest = np.zeros((2, count), np.int64)
        checksums = np.zeros(count, np.uint64)
        for chunk in chunks(length):
            rows = np.arange(chunk.start, chunk.stop) if parent is None else parent[chunk]
            parts, frames = part_of(rows), corpus.frames[rows].astype(np.int64)
            too_long = (frames > limit.max_frames) & (not limit.truncate)
            section = np.select([corpus.blank[rows], too_long, frames == 0], [1, 2, 3])
            labels[chunk] = parts * _SECTIONS + section
            used = section == 0
            kept = np.minimum(frames[used], limit.max_frames)
            np.add.at(totals, parts[used], kept)
            np.maximum.at(longest, parts[used], kept)
            np.add.at(checksums, parts[used], _scrambled(rows[used]))
        order, bounds = group_by(writer, labels, count * _SECTIONS)
        for chunk in chunks(length):
            writer.append("rows", order[chunk] if parent is None else parent[order[chunk]])
        writer.append("bounds", bounds)
        writer.append("frames", totals)
        writer.append("longest", longest)
        writer.append("checksum", checksums, np.uint64)

    index, key = corpus.derived_index("mel-parts-1", rule, build), digest(rule)
    return [Selection(corpus, limit, key, index, part) for part in range(count)]


def _scrambled(rows: np.ndarray) -> np.ndarray:
    """Summed, these tell one set of rows from another. Saved states hold the sum."""
    mixed = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    scrambled: np.ndarray = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return scrambled
