"""Sets of half-open intervals, as arrays."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import Extents, File


class Spans(NamedTuple):
    """Non-empty intervals. `union` makes them sorted and disjoint, as others need them."""

    start: np.ndarray
    stop: np.ndarray

    @property
    def total(self) -> int:
        return int((self.stop - self.start).sum())

    def take(self, which: np.ndarray) -> "Spans":
        return Spans(self.start[which], self.stop[which])


class FileLine:
    """Lays files end to end, so that a range of any of the `chosen` ones is a single span.

    Each file starts at a multiple of `alignment`, and at least that far after the one before.
    """

    def __init__(self, files: Sequence[File], chosen: np.ndarray, alignment: int) -> None:
        sizes = FileList.of(files).sizes
        self.files = files
        self.size = int(sizes[chosen].sum())
        self.first = files[int(chosen.argmax())]
        widths = (sizes // alignment + 2) * alignment
        self.base = np.cumsum(widths) - widths
        self._chosen = np.append(chosen, False)  # the last stands for all loose files

    def place(self, extents: Extents) -> tuple[np.ndarray, Spans]:
        """Which ranges lie in the chosen files, and where on the line."""
        file, offset, size, _ = extents
        which = np.flatnonzero(self._chosen.take(file, mode="clip") & (size > 0))
        start = self.base[file[which]] + offset[which]
        return which, Spans(start, start + size[which])


def joined(parts: Iterable[Spans]) -> Spans:
    """All their spans, in the order given."""
    return Spans(*map(np.concatenate, zip(*parts, strict=True)))


def union(spans: Spans, gap: int = 0) -> Spans:
    """What any spans cover, and the gaps of up to `gap` between them."""
    if not len(spans.start):
        return spans
    start, stop = np.sort(spans.start), np.sort(spans.stop)
    apart = start[1:] > stop[:-1] + gap
    return Spans(start[np.r_[True, apart]], stop[np.r_[apart, True]])


def overlaps(spans: Spans, disjoint: Spans) -> tuple[np.ndarray, np.ndarray]:
    """The places of every pair that overlaps, in the order of `spans`."""
    first = np.searchsorted(disjoint.stop, spans.start, "right")
    counts = np.searchsorted(disjoint.start, spans.stop, "left") - first
    return _expand(first, counts)


def common(spans: Spans, others: Spans) -> Spans:
    """What each span shares with the other at its place."""
    return Spans(np.maximum(spans.start, others.start), np.minimum(spans.stop, others.stop))


def without(spans: Spans, disjoint: Spans) -> Spans:
    """The parts of disjoint `spans` that `disjoint` leaves free."""
    free = Spans(np.r_[-1, disjoint.stop], np.r_[disjoint.start, np.iinfo(np.int64).max])
    free = free.take(free.start < free.stop)
    mine, theirs = overlaps(spans, free)
    return common(spans.take(mine), free.take(theirs))


def cut(spans: Spans, cell: int, longest: int) -> Spans:
    """Cut at the multiples of `cell`, and then into equal parts of at most `longest`."""
    first = spans.start // cell
    which, cells = _expand(first, (spans.stop - 1) // cell + 1 - first)
    start, stop = common(spans.take(which), Spans(cells * cell, (cells + 1) * cell))
    counts = -((start - stop) // longest)
    which, part = _expand(np.zeros_like(counts), counts)
    start, size, counts = start[which], (stop - start)[which], counts[which]
    return Spans(start + size * part // counts, start + size * (part + 1) // counts)


def _expand(first: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with j from first[i] to first[i] + counts[i] - 1."""
    which = np.repeat(np.arange(len(first)), counts)
    return which, np.arange(len(which)) + (first - (np.cumsum(counts) - counts))[which]
