"""Runs: where stretches of tokens, and of their loss mask, lie in a file."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """A table of runs, each of which is consecutive tokens that lie end to end. None is empty."""

    position: np.ndarray  # of each run's first token, and then the end
    offset: np.ndarray  # in bytes; it need not be a multiple of the tokens' width
    mask_offset: np.ndarray

    @classmethod
    def single(cls, count: int, offset: int = 0) -> "Runs":
        """The table of a file whose tokens all lie end to end."""
        values = np.array([0, count, offset, 0], np.int64)
        return cls(values[:2], values[2:3], values[3:]) if count else cls.joined([])

    @classmethod
    def merged(
        cls, count: np.ndarray, offset: np.ndarray, mask_offset: np.ndarray, widths: tuple[int, int]
    ) -> "Runs":
        """The table of these stretches, where those that touch are one run.

        `widths` are those of an id and of a mask's entry, in bytes.
        """
        count, offset, mask_offset = (one[count > 0] for one in (count, offset, mask_offset))
        apart = np.ones(len(count) + 1, bool)
        apart[1:-1] = np.diff(offset) != count[:-1] * widths[0]
        apart[1:-1] |= np.diff(mask_offset) != count[:-1] * widths[1]
        return cls(offsets(count)[apart], offset[apart[:-1]], mask_offset[apart[:-1]])

    @classmethod
    def joined(cls, tables: Sequence["Runs"]) -> "Runs":
        """One table whose positions count through all of these."""
        counts = np.diff(concatenated([one.position for one in tables]))
        seams = np.cumsum([len(one.position) for one in tables[:-1]], dtype=np.int64) - 1
        return cls(
            offsets(np.delete(counts, seams)),
            concatenated([one.offset for one in tables]),
            concatenated([one.mask_offset for one in tables]),
        )

    def part(self, first: int, last: int) -> "Runs":
        """The runs from `first` to before `last`, at the positions that they have here."""
        return Runs(
            self.position[first : last + 1], self.offset[first:last], self.mask_offset[first:last]
        )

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
