"""Steps under a frame budget.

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

from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.base import RaggedDataset, parts_of
from shardfeed.datasets.batches import Rows, groups_of
from shardfeed.datasets.foreign import ForeignDataset
from shardfeed.loader.run import Mark, Run, SortWindow, check_in_range
from shardfeed.loader.steps import Chunk, Step, Steps
from shardfeed.order.batching import Budget
from shardfeed.order.weights import shares

_MOST_SORTED = 1 << 20  # samples of all ranks in one chunk, which delay its first batch

_Columns = tuple[np.ndarray, ...]  # the source, sample and seed of each row


@dataclass(frozen=True)
class _Stretch:
    """The batches from one mark to the end of its sort window."""

    window: SortWindow  # its last entry is the present budget's
    batches: "SortedBatches"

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


@dataclass(eq=False)
class BudgetSteps(Steps):
    """Each step takes one batch for each rank, from a list that is the same at any world size."""

    budget: Budget
    sources: Mapping[str, RaggedDataset]

    def __post_init__(self) -> None:
        self._sorter = Sorter(self.run, self.budget, self.sources)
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
        return self.budget.most_rows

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
        if end - mark.position >= wanted * (self.budget.most_rows or self.budget.frames):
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
        if window.taken and window.taken[-1][0] == self.budget:
            return window
        return window._replace(taken=(*window.taken, (self.budget, 0)))


class SortedBatches(NamedTuple):
    """The batches of a sort window under its latest budget, in the order in which they are taken.

    With thousands of ranks a step spans several sort windows, of which a rank needs one batch. So
    rows stay where they were drawn, and are gathered only when a batch is asked for.
    """

    columns: tuple[np.ndarray, ...]  # the source, sample and seed at each offset into the window
    earlier: np.ndarray  # the offsets that were taken under earlier budgets, in that order
    by_width: np.ndarray  # the other offsets, sorted
    firsts: np.ndarray  # where each batch begins in `by_width`
    bounds: list[int]  # the rows before each batch, and after the last

    def batch(self, number: int) -> tuple[np.ndarray, ...]:
        first = int(self.firsts[number])
        offsets = self.by_width[first : first + self.bounds[number + 1] - self.bounds[number]]
        return tuple(column[offsets] for column in self.columns)

    def offsets(self) -> np.ndarray:
        """All the window's offsets, in the order in which they are taken."""
        bounds = np.array(self.bounds)
        places = np.repeat(self.firsts - bounds[:-1], np.diff(bounds)) + np.arange(bounds[-1])
        return np.concatenate([self.earlier, self.by_width[places]])


class Sorter:
    """Plans the sort windows of one run."""

    def __init__(self, run: Run, budget: Budget, sources: Mapping[str, RaggedDataset]) -> None:
        self._run = run
        self._budget = budget
        self._sources = sources
        self._datasets = list(sources.values())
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

    def sort(self, start: int, end: int, earlier: tuple[tuple[Budget, int], ...]) -> SortedBatches:
        """The batches of a sort window, less so many that were taken under each earlier budget."""
        check_in_range(end)
        shuffle, timeline = self._run.shuffle, self._run.timeline
        source, drawn = self._run.draw(np.arange(start, end))
        sample, seeds = shuffle.samples(source, drawn), shuffle.seeds(source, drawn)
        lengths = self._lengths(source, sample, seeds)
        repeats = shuffle.may_repeat(timeline.counts(start), timeline.counts(end))
        copy_keys = np.full_like(sample, -1)
        if repeats.any():
            copy_keys = np.where(repeats[source], self._first_ids[source] + sample, -1)

        gone, left = sample[:0], None
        for turn, (budget, taken) in enumerate([*earlier, (self._budget, None)]):
            own = (lengths, copy_keys) if left is None else (lengths[left], copy_keys[left])
            if len(own[0]) and budget.widths(own[0].max(keepdims=True))[0] > budget.frames:
                raise StateError(
                    "The state's frame budget is too small for its data: it is damaged."
                )
            items, bounds = budget.batches(*own)
            order = shuffle.permutation(len(bounds) - 1, "batches", start, turn)
            ends = np.cumsum(np.diff(bounds)[order]).tolist()
            by_width = items if left is None else left[items]
            batches = SortedBatches(
                (source, sample, seeds), gone, by_width, bounds[order], [0, *ends]
            )
            if taken is not None:
                rows = len(gone) + batches.bounds[min(taken, len(ends))]
                gone, rest = np.split(batches.offsets(), [rows])
                left = np.sort(rest)
        return batches

    def _mean(self, name: str, position: int) -> float:
        """A source's mean length, as it was at `position`."""
        if name not in self._means:
            raise self._run.unreachable(position)
        for extension in self._run.shuffle.extensions.get(name, ()):
            if position < extension.position:
                return _mean_length(self._sources[name], extension.old_size)
        return self._means[name]

    def _lengths(self, source: np.ndarray, sample: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        if len(self._datasets) == 1:
            return self._datasets[0]._lengths(sample, seeds)
        lengths = np.empty_like(sample)
        narrow = source.astype(np.min_scalar_type(len(self._datasets)))  # which sorts by radix
        for place, rows in groups_of(narrow):
            lengths[rows] = self._datasets[place]._lengths(sample[rows], seeds[rows])
        return lengths


def check_budget(budget: Budget, sources: Mapping[str, RaggedDataset]) -> None:
    """Refuse a budget that some sample would not fit into, even alone."""
    for name, dataset in sources.items():
        width = int(budget.widths(np.array([dataset._longest]))[0]) if len(dataset) else 0
        if width > budget.frames:
            longest = f"utterance of {name!r} takes {width:,} frames"
            remedy = f"lower {'pad_to and ' if budget.pad_to else ''}max_frames"
            if isinstance(parts_of(dataset)[0], ForeignDataset):
                longest = f"sample of {name!r} takes {width:,}"
                remedy = "leave out the samples that are too long"
            raise ConfigError(
                f"The longest {longest}, more than frame_budget={budget.frames:,}. Raise "
                f"frame_budget, or {remedy}."
            )


def _mean_length(dataset: RaggedDataset, size: int) -> float:
    """Over the parts that make up the dataset's first `size` samples."""
    total = samples = 0
    for part in parts_of(dataset):
        if samples < size:
            total, samples = total + part._total_length, samples + len(part)
    return total / max(samples, 1)
