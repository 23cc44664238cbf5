"""How many rows a batch has: a number that may change as the run goes on, or a frame budget."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._checks import LARGEST

MOST_ROWS = 1 << 24  # in a batch of a fixed size

# Sort windows of 800 batches pad 0.2% of frames; of 200, 0.8%; of 50, 2.9%.
_WINDOW_BATCHES = 800
_WINDOW_TARGET_LIMIT = 1 << 20  # samples: a sort window must stay quick to plan
LARGEST_WINDOW = 2 * _WINDOW_TARGET_LIMIT


class Ramp(NamedTuple):
    """Batch sizes by position. A step has the size that holds where it begins."""

    starts: tuple[int, ...]  # rising, from 0
    sizes: tuple[int, ...]

    def size_at(self, position: int) -> int:
        return self.sizes[bisect_right(self.starts, position) - 1]

    def next_change(self, position: int) -> int:
        """The first start after `position`, or one that no run reaches."""
        index = bisect_right(self.starts, position)
        return self.starts[index] if index < len(self.starts) else 2 * LARGEST

    def between(self, start: int, stop: int = LARGEST) -> "Ramp":
        """The shortest ramp that gives the same sizes from `start` to `stop`."""
        kept = slice(bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop))
        return Ramp((0, *self.starts[kept][1:]), self.sizes[kept])


class Budget(NamedTuple):
    """All the settings on which the batches of a sort window depend."""

    frames: int
    most_rows: int | None
    pad_to: int | None
    pad_multiple: int | None

    def size_at(self, position: int) -> int | None:
        return self.most_rows

    def between(self, start: int, stop: int = LARGEST) -> "Budget":
        return self

    def widths(self, lengths: np.ndarray) -> np.ndarray:
        """The frames that a row takes in a batch where it is the longest."""
        if self.pad_to:
            return np.full_like(lengths, self.pad_to)
        widths, multiple = np.maximum(lengths, 1), self.pad_multiple
        return -(-widths // multiple) * multiple if multiple else widths

    def window(self, samples_left: int, mean_length: float) -> int:
        """The size of the next sort window. What is left of an epoch is cut into equal ones."""
        rows = self.frames // int(self.widths(np.array([int(mean_length)]))[0])
        rows = max(1, min(rows, self.most_rows or rows))
        windows = max(1, samples_left // min(_WINDOW_BATCHES * rows, _WINDOW_TARGET_LIMIT))
        return -(-samples_left // windows)

    def batches(self, lengths: np.ndarray, copy_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Places in `lengths`, batch after batch from the longest down, and the batches' bounds.

        Copies of one sample share a key. One that is known to have no copy may have -1.
        """
        most_rows = self.most_rows or self.frames
        return _native.batch_by_width(self.widths(lengths), copy_keys, self.frames, most_rows)
