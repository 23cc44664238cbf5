"""Steps under a budget of frames or tokens.

The order is cut into sort windows, and each is sorted into batches. That gives one list of batches,
which the ranks take in turn.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardfeed._checks import LARGEST
from shardfeed._errors import StateError
from shardfeed.datasets.base import RaggedDataset, parts_of
from shardfeed.datasets.batches import Rows, ask_each
from shardfeed.loader.run import Mark, Run, SortWindow, check_in_range
from shardfeed.loader.state import damaged
from shardfeed.loader.steps import Chunk, Step, Steps
from shardfeed.order.batching import Budget
from shardfeed.order.weights import shares

_MOST_SORTED = 1 << 20  # samples of all ranks in one chunk, which delay its first batch

_Columns = tuple[np.ndarray, ...]  # the source, sample and seed of each row


class _Sorted(NamedTuple):
    """The batches of a sort window under its latest budget, and how many of them have been taken.

    With thousands of ranks a step spans several sort windows, of which a rank needs one batch. So
    rows stay where they were drawn, and are gathered only when a batch is asked for.
    """

    window: SortWindow  # its last entry is the present budget's
    columns: _Columns  # at each offset into the window
    offsets: np.ndarray  # in the order in which they are taken, under all budgets
    bounds: list[int]  # where the latest budget's batches begin among those, and the last ends

    @property
    def taken(self) -> int:
        return self.window.taken[-1][1]

    @property
    def left(self) -> int:
        return len(self.bounds) - 1 - self.taken

    def mark_after(self, batches: int) -> Mark:
        *earlier, (budget, taken) = self.window.taken
        position = self.window.start + self.bounds[taken + batches]
        if position in (self.window.start, self.window.end):
            return Mark(position)
        return Mark(position, self.window._replace(taken=(*earlier, (budget, taken + batches))))

    def batch(self, number: int) -> _Columns:
        begin, end = self.bounds[self.taken + number : self.taken + number + 2]
        return tuple(column[self.offsets[begin:end]] for column in self.columns)


@dataclass(eq=False)
class BudgetSteps(Steps):
    """Each step takes one batch for each rank, from a list that is the same at any world size."""

    sizes: Budget
    sources: Mapping[str, RaggedDataset]

    def __post_init__(self) -> None:
        self._sorter = Sorter(self.run, self.sizes, self.sources)
        # These refer to the sorter, not to self: a cycle would keep the data mapped for longer.
        sort = self._sort = functools.lru_cache(4)(self._sorter.sort)
        self._count_batches: Callable[[int, int], int] = functools.lru_cache(1 << 16)(
            lambda start, end: len(sort(start, end, ())[-1]) - 1
        )

    def at_position(self, position: int) -> Mark:
        self.run.check_reachable(position)
        mark = self.window_around(position, self.run.origin)
        if position == mark.position:
            return mark
        batches = self._sorted(mark)
        marks = map(batches.mark_after, range(batches.left + 1))
        nearest = min(marks, key=lambda mark: abs(mark.position - position))
        if nearest.position != position:
            raise StateError(
                f"Position {position:,} is inside a batch; the nearest between two is "
                f"{nearest.position:,}. Pass a value that loader.position has had."
            )
        return nearest

    def window_around(self, position: int, since: Mark) -> Mark:
        """The first mark from `since` on in the sort window that holds `position`."""
        start = self.run.epochs.around(position).start
        mark = Mark(start) if since.position < start else since
        while (end := self._window(mark).end) <= position:
            mark = Mark(end)
        return mark

    def place_of(self, position: int, mark: Mark) -> int:
        """Where sorting puts a position of the sort window at `mark`, with batches end to end."""
        (start, *_), _, offsets, _ = self._sorted(mark)
        return start + int(np.flatnonzero(offsets == position - start)[0])

    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        end = self._epoch_end(mark, endless)
        batches: list[_Columns] = []
        steps: list[Step] = []
        bounds = [0]
        first = mark.position
        while not steps or (
            len(steps) < most_steps
            and bounds[-1] < self.rows_per_plan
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
                return self._sorted(start).mark_after(left) if left else start, count
            left -= batches
        assert end is not None
        taken = count * world_size - left + (0 if self.drop_last else world_size - 1)
        return Mark(end), taken // world_size

    def _retreat(self, mark: Mark, count: int, start: Mark) -> Mark | None:
        left = count * self.place.world_size
        while mark.position > start.position:
            earlier = self.window_around(mark.position - 1, start)
            behind = self._sorted(earlier).left - (self._sorted(mark).left if mark.window else 0)
            if left <= behind:
                return self._sorted(earlier).mark_after(behind - left)
            mark, left = earlier, left - behind
        return None

    def _has_whole_step(self, mark: Mark, end: int) -> bool:
        wanted = self.place.world_size
        if end - mark.position >= wanted * (self.sizes.most_rows or self.sizes.capacity):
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
                batch = self._sorted(start).batch(mine)
            if needed <= batches or self._window(start).end == end:
                break
            mine, needed = mine - batches, needed - batches
        after = self._sorted(start).mark_after(min(needed, batches))
        if batch is None:
            return tuple(column[:1] for column in self._sorted(start).batch(0)), False, after
        return batch, True, after

    def _counted(self, mark: Mark, end: int | None) -> Iterator[tuple[Mark, int]]:
        """`mark` and each later sort window's start, with the batches from there to its end."""
        while mark.position != end:
            window = self._window(mark)
            batches = self._sorted(mark).left if mark.window else self._count_batches(*window[:2])
            yield mark, batches
            mark = Mark(window.end)

    def _sorted(self, mark: Mark) -> _Sorted:
        window = self._window(mark)
        batches = _Sorted(window, *self._sort(window.start, window.end, window.taken[:-1]))
        if batches.left < 0 or batches.mark_after(0).position != mark.position:
            raise damaged(ValueError("its sort window does not fit its position"))
        return batches

    def _window(self, mark: Mark) -> SortWindow:
        """The sort window that `mark` is in or at the start of, under the present budget."""
        start, window = mark
        window = window or SortWindow(start, self._sorter.end_of_window(start), ())
        if window.taken and window.taken[-1][0] == self.sizes:
            return window
        return window._replace(taken=(*window.taken, (self.sizes, 0)))


class Sorter:
    """Plans the sort windows of one run."""

    def __init__(self, run: Run, budget: Budget, sources: Mapping[str, RaggedDataset]) -> None:
        self._run = run
        self._budget = budget
        self._sources = sources
        self._first_ids = np.cumsum(run.shuffle.sizes) - run.shuffle.sizes
        self._means = {name: _mean_length(data, len(data)) for name, data in sources.items()}

    def end_of_window(self, start: int) -> int:
        """Where the sort window ends that begins at `start`."""
        run = self._run
        if start < run.timeline.start:
            raise run.unreachable(start)
        weights = run.timeline.phases[run.timeline.index(start)].weights
        mean = math.fsum(self._mean(name, start) * part for name, part in shares(weights).items())
        return start + self._budget.window(run.epochs.around(start).stop - start, mean)

    def sort(
        self, start: int, end: int, earlier: tuple[tuple[Budget, int], ...]
    ) -> tuple[_Columns, np.ndarray, list[int]]:
        """Sort a window, less so many batches taken under each earlier budget. See `_Sorted`."""
        check_in_range(end)
        shuffle, timeline = self._run.shuffle, self._run.timeline
        source, drawn = self._run.draw(np.arange(start, end))
        sample, seeds = shuffle.samples(source, drawn), shuffle.seeds(source, drawn)
        datasets, turns = self._sources.values(), [*earlier, (self._budget, LARGEST)]
        lengths = labels = ask_each([one._lengths for one in datasets], source, sample, seeds)
        if any(budget.bounds_labels for budget, _ in turns):
            labels = ask_each([one._label_lengths for one in datasets], source, sample, seeds)
        repeats = shuffle.may_repeat(timeline.counts(start), timeline.counts(end))
        copy_keys = np.full_like(sample, -1)
        if repeats.any():
            copy_keys = np.where(repeats[source], self._first_ids[source] + sample, -1)

        offsets, gone = np.arange(end - start), 0
        for turn, (budget, taken) in enumerate(turns):
            left = np.sort(offsets[gone:]) if turn else slice(None)
            try:
                items, cuts = budget.batches(lengths[left], copy_keys[left], labels[left])
            except ValueError as error:  # the loader's own budget has been checked
                raise damaged(error) from error
            order = shuffle.permutation(len(cuts) - 1, "batches", start, turn)
            rows = np.diff(cuts)[order]
            ends = np.cumsum(rows)
            items = items[np.repeat(cuts[order] - (ends - rows), rows) + np.arange(len(items))]
            offsets[gone:] = left[items] if isinstance(left, np.ndarray) else items
            bounds = [gone, *(gone + ends).tolist()]
            gone = bounds[min(taken, len(ends))]
        return (source, sample, seeds), offsets, bounds

    def _mean(self, name: str, position: int) -> float:
        """A source's mean length, as it was at `position`."""
        if name not in self._means:
            raise self._run.unreachable(position)
        for extension in self._run.shuffle.extensions.get(name, ()):
            if position < extension.position:
                return _mean_length(self._sources[name], extension.old_size)
        return self._means[name]


def _mean_length(dataset: RaggedDataset, size: int) -> float:
    """Over the parts that make up the dataset's first `size` samples."""
    total = samples = 0
    for part in parts_of(dataset):
        if samples < size:
            total, samples = total + part._total_length, samples + len(part)
    return total / max(samples, 1)
