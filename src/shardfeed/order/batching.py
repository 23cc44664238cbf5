"""How many rows a batch has: a number that may change as the run goes on, or a budget."""

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._checks import LARGEST

MOST_ROWS = 1 << 24  # in a batch of a fixed size

# Sort windows of 800 batches pad 0.2% of frames; of 200, 0.8%; of 50, 2.9%.
_WINDOW_BATCHES = 800
_WINDOW_TARGET_LIMIT = 1 << 20  # samples: a sort window must stay quick to plan
LARGEST_WINDOW = 2 * _WINDOW_TARGET_LIMIT


class Ramp(NamedTuple):
    """Batch sizes by position. An update has the sizes that hold where it begins.

    Without `totals`, each step is an update.
    """

    starts: tuple[int, ...]  # rising, from 0
    sizes: tuple[int, ...]
    totals: tuple[int, ...] = ()  # the samples of an update, over all its steps and ranks
    balanced: bool = False  # whether those are dealt by cost

    def size_at(self, position: int) -> int:
        return self.sizes[bisect_right(self.starts, position) - 1]

    def total_at(self, position: int) -> int | None:
        return self.totals[bisect_right(self.starts, position) - 1] if self.totals else None

    def next_change(self, position: int) -> int:
        """The first start after `position`, or one that no run reaches."""
        index = bisect_right(self.starts, position)
        return self.starts[index] if index < len(self.starts) else 2 * LARGEST

    def between(self, start: int, stop: int = LARGEST) -> "Ramp":
        """The shortest ramp that gives the same sizes from `start` to `stop`."""
        kept = slice(bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop))
        starts = (0, *self.starts[kept][1:])
        return Ramp(starts, self.sizes[kept], self.totals[kept], self.balanced)


class Budget(NamedTuple):
    """All the settings on which the batches of a sort window depend.

    `frames` bounds rows times their width. `tokens` does so in its place, or beside it bounds rows
    times the width of the labels.
    """

    frames: int | None
    most_rows: int | None
    pad_to: int | None
    pad_multiple: int | None
    tokens: int | None = None
    label_multiple: int | None = None
    rows_per_sample: int = 1

    @property
    def kind(self) -> str:
        return "frame" if self.frames else "token"

    @property
    def capacity(self) -> int:
        """The most that a batch's samples times its width may come to."""
        return (self.frames or self.tokens or 0) // self.rows_per_sample

    @property
    def bounds_labels(self) -> bool:
        return bool(self.frames and self.tokens)

    def size_at(self, position: int) -> int | None:
        return self.most_rows

    def total_at(self, position: int) -> None:
        return None

    def between(self, start: int, stop: int = LARGEST) -> "Budget":
        return self

    def widths(self, lengths: Any) -> np.ndarray:
        """The width of a batch in which each of these lengths is the longest."""
        if self.pad_to:
            return np.full_like(lengths, self.pad_to)
        return padded(lengths, self.pad_multiple)

    def window(self, samples_left: int, mean_length: float) -> int:
        """The size of the next sort window. What is left of an epoch is cut into equal ones."""
        rows = self.capacity // int(self.widths(int(mean_length)))
        rows = max(1, min(rows, self.most_rows or rows))
        windows = max(1, samples_left // min(_WINDOW_BATCHES * rows, _WINDOW_TARGET_LIMIT))
        return -(-samples_left // windows)

    def batches(
        self, lengths: np.ndarray, copy_keys: np.ndarray, labels: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Places in `lengths`, batch after batch from the longest down, and the batches' bounds.

        Copies of one sample share a key. One that is known to have no copy may have -1. A sample
        that is over the budget by itself raises a `ValueError`.
        """
        widths = self.widths(lengths)
        rooms = np.minimum(self.capacity // widths, self.most_rows or LARGEST)
        if self.frames and self.tokens:
            labels = padded(labels, self.label_multiple)
            rooms = np.minimum(rooms, self.tokens // labels)
            widths = widths * int(labels.max(initial=1)) + labels  # equal widths go by their labels
        return _native.batch_by_width(widths, rooms, copy_keys)


def padded(lengths: Any, multiple: int | None) -> np.ndarray:
    """Lengths of at least 1, rounded up to a multiple."""
    widths: np.ndarray = np.maximum(lengths, 1)
    return -(-widths // multiple) * multiple if multiple else widths
