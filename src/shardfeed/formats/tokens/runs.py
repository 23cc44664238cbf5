"""Runs: where stretches of tokens lie in a file, in each column that has an entry a token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """A table of runs. A run is one or more tokens whose entries lie end to end in every column."""

    position: np.ndarray  # of each run's first token, and then the end
    offsets: tuple[np.ndarray, ...]  # one a column, in bytes; they need not be aligned

    @classmethod
    def single(cls, count: int, offsets: Sequence[int]) -> "Runs":
        """The table of a file whose tokens all lie end to end."""
        if not count:
            return cls.joined([], len(offsets))
        values = np.array([0, count, *offsets], np.int64)
        return cls(values[:2], tuple([values[at : at + 1] for at in range(2, len(values))]))

    @classmethod
    def merged(
        cls, count: np.ndarray, places: Sequence[np.ndarray], widths: Sequence[int]
    ) -> "Runs":
        """The table of these stretches, where those that touch are one run.

        For each column, `places` has the stretches' offsets, and `widths` the bytes of an entry.
        """
        count, *places = (one[count > 0] for one in (count, *places))
        apart = np.ones(len(count) + 1, bool)
        apart[1:-1] = False
        for place, width in zip(places, widths, strict=True):
            apart[1:-1] |= np.diff(place) != count[:-1] * width
        return cls(offsets(count)[apart], tuple(place[apart[:-1]] for place in places))

    @classmethod
    def joined(cls, tables: Sequence["Runs"], columns: int) -> "Runs":
        """One table whose positions count through all of these."""
        counts = np.diff(concatenated([one.position for one in tables]))
        seams = np.cumsum([len(one.position) for one in tables[:-1]], dtype=np.int64) - 1
        places = (concatenated([one.offsets[n] for one in tables]) for n in range(columns))
        return cls(offsets(np.delete(counts, seams)), tuple(places))

    @property
    def size(self) -> int:
        """The number of runs."""
        return len(self.position) - 1

    def part(self, first: int, last: int) -> "Runs":
        """The runs from `first` to before `last`, at the positions that they have here."""
        return Runs(self.position[first : last + 1], tuple(one[first:last] for one in self.offsets))

    def find(self, positions: np.ndarray) -> np.ndarray:
        """The run that holds each position."""
        return np.searchsorted(self.position[:-1], positions, "right") - 1

    def cut(self, run: np.ndarray, start: np.ndarray, count: np.ndarray) -> "RunParts":
        """Cut pieces where runs end. A piece is `count` tokens from `start`, which is in `run`."""
        end = start + count
        if not (end > self.position[run + 1]).any():
            return RunParts(None, run, start - self.position[run], count)
        sizes = np.maximum(np.searchsorted(self.position, end) - run, 1)
        piece = np.repeat(np.arange(len(sizes)), sizes)
        run = np.arange(len(piece)) + (run - offsets(sizes)[:-1])[piece]
        start = np.maximum(start[piece], self.position[run])
        count = np.minimum(end[piece], self.position[run + 1]) - start
        return RunParts(piece, run, start - self.position[run], count)


class RunParts(NamedTuple):
    """The parts of runs that make up some pieces, in order."""

    piece: np.ndarray | None  # to which each part belongs; None if every piece is one part
    run: np.ndarray
    skipped: np.ndarray  # the tokens of the run before the part
    tokens: np.ndarray


def offsets(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    """0, and then the running sums."""
    sums = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=sums[1:])
    return sums


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Any number of integer arrays, end to end as int64."""
    return np.concatenate([np.zeros(0, np.int64), *arrays], dtype=np.int64)
