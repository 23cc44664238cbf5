"""Which positions of a step are a rank's, when every batch has the same number of rows."""

from typing import NamedTuple

import numpy as np

from shardfeed.order.shuffle import Shuffle
from shardfeed.order.timeline import Timeline

_MOST_SORTED = 1 << 20  # samples of all ranks that are sorted by lane in one go
_COUNTING_PAYS_FROM = 16  # samples a step for each source
_FILLERS_LANE = 255  # after all others


class Deal(NamedTuple):
    """Successive steps of `stride` samples, of which a rank takes the places `rows`.

    Under shuffle="local", a step is first sorted by lane, so that a rank keeps to a few blocks of
    each source. A step that reaches past `end` is filled up with repeats of its own samples.
    """

    start: int
    end: int
    stride: int
    rows: range

    def in_order(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The rank's positions as [steps, rows], and whether each is real rather than a filler."""
        offsets = np.arange(self.rows.start, self.rows.stop)
        positions = self.start + self.stride * np.arange(steps)[:, None] + offsets
        real = positions < self.end
        if not real[-1, -1]:
            last = self.start + (steps - 1) * self.stride
            positions[-1] = last + offsets % (self.end - last)
        return positions, real

    def by_lane(
        self, steps: int, timeline: Timeline, shuffle: Shuffle
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `in_order`, after sorting by lane. It may give fewer steps, but at least one."""
        counted = self._counted(steps, timeline, shuffle)
        if counted is not None:
            return counted, np.ones(counted.shape, bool)
        steps = max(1, min(steps, _MOST_SORTED // self.stride))
        positions, real = self._replace(rows=range(self.stride)).in_order(steps)
        lanes = shuffle.lanes(*timeline.draw(positions.ravel())).reshape(real.shape)
        order = np.argsort(np.where(real, lanes, _FILLERS_LANE), kind="stable")
        dealt = np.sort(order[:, self.rows.start : self.rows.stop])
        return np.take_along_axis(positions, dealt, 1), np.take_along_axis(real, dealt, 1)

    def _counted(self, steps: int, timeline: Timeline, shuffle: Shuffle) -> np.ndarray | None:
        """The same positions without a sort, for whole steps inside one even blend."""
        if (stretch := timeline.stretch_at(self.start)) is None:
            return None
        span, blend, places, given = stretch
        steps = min(steps, (min(self.end, span.stop) - self.start) // self.stride)
        if not steps or self.stride < _COUNTING_PAYS_FROM * len(places) or places.min() < 0:
            return None
        shifts = shuffle.shifts(timeline.counts(self.start) if shuffle.extensions else {})
        if shifts is None:
            return None
        sizes = shuffle.sizes[places]
        bounds = self.start - span.start + self.stride * np.arange(steps + 1)
        dealt = blend.deal(sizes, (given + shifts[places]) % sizes, bounds, self.rows)
        return span.start + dealt.reshape(steps, -1)
