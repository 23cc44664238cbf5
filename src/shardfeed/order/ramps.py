"""A batch size that changes as the run goes on."""

from bisect import bisect_right
from typing import NamedTuple

from shardfeed._checks import LARGEST

MOST_ROWS = 1 << 24  # in a batch of a fixed size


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
