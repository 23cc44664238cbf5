"""Runs: where stretches of tokens, and of their loss mask, lie in files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """A table of runs. Each is consecutive tokens that lie end to end in one file."""

    position: np.ndarray  # of each run's first token. It rises, and has the end as a last entry
    file: np.ndarray  # places in a list of files
    offset: np.ndarray  # in bytes; it need not be a multiple of the tokens' width
    mask_file: np.ndarray  # -1 if the run has no mask
    mask_offset: np.ndarray

    @classmethod
    def of(
        cls,
        count: np.ndarray | Sequence[int],
        offset: np.ndarray | int,
        file: np.ndarray | int = 0,
        mask_offset: np.ndarray | int = 0,
        mask_file: np.ndarray | int = -1,
    ) -> "Runs":
        """The table of runs of these lengths, without the empty ones."""
        count = np.asarray(count, np.int64)
        kept = count > 0
        columns = (file, offset, mask_file, mask_offset)
        return cls(
            offsets(count[kept]),
            *(np.broadcast_to(np.asarray(one, np.int64), count.shape)[kept] for one in columns),
        )

    def cut(
        self, start: np.ndarray, count: np.ndarray, width: np.ndarray, mask_width: np.ndarray | None
    ) -> "ByteRuns":
        """The runs that make up each piece of `count` tokens from the position `start`.

        The widths are in bytes, one a piece. Without `mask_width`, masks are not located.
        """
        run = np.searchsorted(self.position[:-1], start, "right") - 1
        end = start + count
        first = np.arange(len(run) + 1)
        if (end > self.position[run + 1]).any():
            sizes = np.maximum(np.searchsorted(self.position, end) - run, 1)
            first = offsets(sizes)
            piece = np.repeat(np.arange(len(sizes)), sizes)
            run = np.arange(len(piece)) + (run - first[:-1])[piece]
            start = np.maximum(start[piece], self.position[run])
            count = np.minimum(end[piece], self.position[run + 1]) - start
            width, mask_width = width[piece], None if mask_width is None else mask_width[piece]
        inside = start - self.position[run]
        ids = (first, count, self.file[run], self.offset[run] + inside * width)
        if mask_width is None:
            return ByteRuns(*ids, None, None)
        return ByteRuns(*ids, self.mask_file[run], self.mask_offset[run] + inside * mask_width)


class ByteRuns(NamedTuple):
    """Where the bytes of some pieces lie. Piece i is the runs from `first[i]` to `first[i + 1]`.

    Every piece has a run. All arrays are int64, and all but `first` have one entry a run.
    """

    first: np.ndarray
    tokens: np.ndarray
    file: np.ndarray
    offset: np.ndarray
    mask_file: np.ndarray | None  # -1 in a run that has no mask
    mask_offset: np.ndarray | None


def offsets(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    """0, and then the running sums."""
    sums = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=sums[1:])
    return sums
