"""Steps under a frame budget: one list of batches, which the ranks take in turn."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from shardfeed._errors import StateError
from shardfeed.datasets.base import RaggedDataset
from shardfeed.datasets.batches import Rows
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Mark, Run, SortWindow
from shardfeed.loader.sort_windows import SortedBatches, Sorter
from shardfeed.loader.steps import Chunk, Step, Steps

_MOST_SORTED = 1 << 20  # samples of all ranks in one chunk, which delay its first batch

_Columns = tuple[np.ndarray, ...]  # the source, sample and seed of each row


@dataclass(frozen=True)
class _Stretch:
    """The batches from one mark to the end of its sort window."""

    window: SortWindow  # its last entry is the present budget's
    batches: SortedBatches

    def __len__(self) -> int:
        return len(self.batches.bounds) - 1 - self.first

    @property
    def first(self) -> int:
        return self.window.taken[-1][1]

    def mark_after(self, batches: int) -> Mark:
        *earlier, (budget, taken) = self.window.taken
        bounds, taken = self.batches.bounds, taken + batches
        position = self.window.end - (bounds[-1] - bounds[taken])
        if position in (self.window.start, self.window.end):
            return Mark(position)
        return Mark(position, self.window._replace(taken=(*earlier, (budget, taken))))

    def batch(self, number: int) -> _Columns:
        return self.batches.batch(self.first + number)


class BudgetSteps(Steps):
    """Each step takes one batch for each rank, from a list that is the same at any world size."""

    def __init__(
        self,
        run: Run,
        place: Place,
        drop_last: bool,
        rows_per_plan: int,
        sources: Mapping[str, RaggedDataset],
    ) -> None:
        assert run.budget is not None
        super().__init__(run, place, drop_last, rows_per_plan)
        self._budget = run.budget
        self._sorter = Sorter(run, run.budget, sources)
        # These refer to the sorter, not to self: a cycle would keep the data mapped for longer.
        sort = self._sort = functools.lru_cache(4)(self._sorter.sort)
        self._count_batches: Callable[[int, int], int] = functools.lru_cache(1 << 16)(
            lambda start, end: len(sort(start, end, ()).bounds) - 1
        )

    def at_position(self, position: int) -> Mark:
        self.run.check_reachable(position)
        mark = self.window_around(position, self.run.origin)
        if position == mark.position:
            return mark
        stretch = self._stretch(mark)
        marks = [stretch.mark_after(batches) for batches in range(len(stretch) + 1)]
        nearest = min(marks, key=lambda mark: abs(mark.position - position))
        if nearest.position != position:
            raise StateError(
                f"Position {position:,} is inside a batch; the nearest between two is "
                f"{nearest.position:,}. Pass a value that loader.position has had."
            )
        return nearest

    def batch_size(self, position: int) -> int | None:
        return self._budget.most_rows

    def window_around(self, position: int, since: Mark) -> Mark:
        """The first mark from `since` on in the sort window that holds `position`."""
        start = self.run.epochs.around(position).start
        mark = Mark(start) if since.position < start else since
        while (end := self._window(mark).end) <= position:
            mark = Mark(end)
        return mark

    def place_of(self, position: int, mark: Mark) -> int:
        """Where sorting puts a position of the sort window at `mark`, with batches end to end."""
        stretch = self._stretch(mark)
        offset = position - stretch.window.start
        return stretch.window.start + int(np.flatnonzero(stretch.batches.offsets() == offset)[0])

    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        end = None if endless else self.run.epochs.around(mark.position).stop
        batches: list[_Columns] = []
        steps: list[Step] = []
        bounds = [0]
        first = mark.position
        while not steps or (
            len(steps) < most_steps
            and bounds[-1] < self._rows_per_plan
            and mark.position - first < _MOST_SORTED
            and mark.position != end
        ):
            batch, real, reached = self._step(mark, end)
            mark = reached if end is None else self.without_tail(reached, end)
            batches.append(batch)
            bounds.append(bounds[-1] + len(batch[0]))
            steps.append(Step(mark, len(batch[0]) * real, mark.position - reached.position))
        source, sample, seeds = map(np.concatenate, zip(*batches, strict=True))
        reals = np.repeat([step.rows > 0 for step in steps], np.diff(bounds))
        return Chunk(Rows.of(source, sample, seeds, reals, bounds), steps)

    def _advance(self, mark: Mark, count: int, end: int | None) -> tuple[Mark, int]:
        world_size = self.place.world_size
        left = count * world_size
        for start, batches in self._counted(mark, end):
            if left < batches:
                return self._stretch(start).mark_after(left) if left else start, count
            left -= batches
        assert end is not None
        taken = count * world_size - left + (0 if self.drop_last else world_size - 1)
        return Mark(end), taken // world_size

    def _retreat(self, mark: Mark, count: int, start: Mark) -> Mark | None:
        left = count * self.place.world_size
        while mark.position > start.position:
            earlier = self.window_around(mark.position - 1, start)
            stretch = self._stretch(earlier)
            behind = len(stretch) - (len(self._stretch(mark)) if mark.window else 0)
            if left <= behind:
                return stretch.mark_after(behind - left)
            mark, left = earlier, left - behind
        return None

    def _has_whole_step(self, mark: Mark, end: int) -> bool:
        wanted = self.place.world_size
        if end - mark.position >= wanted * (self._budget.most_rows or self._budget.frames):
            return True  # known without planning
        counts = (batches for _, batches in self._counted(mark, end))
        return any(left >= wanted for left in accumulate(counts))

    def _step(self, mark: Mark, end: int | None) -> tuple[_Columns, bool, Mark]:
        """This rank's batch, whether it is real, and the mark after the step."""
        # From `start` on: the number of this rank's batch, and how many the step still needs.
        mine, needed = self.place.rank, self.place.world_size
        batch = None
        for start, batches in self._counted(mark, end):
            if 0 <= mine < batches:
                batch = self._stretch(start).batch(mine)
            if needed <= batches or self._window(start).end == end:
                break
            mine, needed = mine - batches, needed - batches
        stretch = self._stretch(start)
        after = stretch.mark_after(min(needed, batches))
        if batch is None:
            return tuple(column[:1] for column in stretch.batch(0)), False, after
        return batch, True, after

    def _counted(self, mark: Mark, end: int | None) -> Iterator[tuple[Mark, int]]:
        """`mark` and each later sort window's start, with the batches from there to its end."""
        while mark.position != end:
            window = self._window(mark)
            batches = len(self._stretch(mark)) if mark.window else self._count_batches(*window[:2])
            yield mark, batches
            mark = Mark(window.end)

    def _stretch(self, mark: Mark) -> _Stretch:
        window = self._window(mark)
        batches = self._sort(window.start, window.end, window.taken[:-1])
        taken = window.taken[-1][1]
        left = batches.bounds[-1] - batches.bounds[min(taken, len(batches.bounds) - 1)]
        if window.end - left != mark.position:
            raise StateError(
                "The state's sort window does not fit its position: it is damaged. "
                "Load an earlier one."
            )
        return _Stretch(window, batches)

    def _window(self, mark: Mark) -> SortWindow:
        """The sort window that `mark` is in or at the start of, under the present budget."""
        start, window = mark
        window = window or SortWindow(start, self._sorter.end_of_window(start), ())
        if window.taken and window.taken[-1][0] == self._budget:
            return window
        return window._replace(taken=(*window.taken, (self._budget, 0)))
