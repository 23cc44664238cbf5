"""Steps under a frame budget: one list of batches, which the ranks take in turn."""

import functools
import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.base import RaggedDataset
from shardfeed.datasets.batches import Rows, groups_of
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Mark, Run, Window
from shardfeed.loader.steps import Chunk, Step, Steps
from shardfeed.order.batching import Budget
from shardfeed.order.weights import shares


class _Planned(NamedTuple):
    """The batches of a window under its latest budget, in the order in which they are taken."""

    source: np.ndarray
    sample: np.ndarray
    seeds: np.ndarray
    bounds: list[int]


@dataclass(frozen=True)
class _Stretch:
    """The batches from one mark to its window's end."""

    window: Window  # its last entry is the present budget's
    planned: _Planned

    def __len__(self) -> int:
        return len(self.planned.bounds) - 1 - self.first

    @property
    def first(self) -> int:
        return self.window.taken[-1][1]

    def mark_after(self, batches: int) -> Mark:
        *earlier, (budget, taken) = self.window.taken
        bounds, taken = self.planned.bounds, taken + batches
        position = self.window.end - (bounds[-1] - bounds[taken])
        if position in (self.window.start, self.window.end):
            return Mark(position)
        return Mark(position, self.window._replace(taken=(*earlier, (budget, taken))))

    def batch(self, number: int) -> tuple[np.ndarray, ...]:
        *columns, bounds = self.planned
        rows = slice(*bounds[self.first + number : self.first + number + 2])
        return tuple(column[rows] for column in columns)


class BudgetSteps(Steps):
    def __init__(
        self,
        run: Run,
        place: Place,
        drop_last: bool,
        rows_per_chunk: int,
        sources: Mapping[str, RaggedDataset],
    ) -> None:
        assert run.budget is not None
        super().__init__(run, place, drop_last, rows_per_chunk)
        self._budget = run.budget
        self._datasets = list(sources.values())
        self._first_ids = np.cumsum(run.shuffle.sizes) - run.shuffle.sizes
        self._means = {name: d._total_length / max(len(d), 1) for name, d in sources.items()}
        me = weakref.proxy(self)  # a cycle would keep the data mapped until a full collection
        self._plan = functools.lru_cache(4)(lambda *window: me._plan_afresh(*window))
        self._count_batches = functools.lru_cache(1024)(lambda epoch: me._count_afresh(epoch))

    def at_step(self, step: int) -> Mark:
        if self.run.origin.position:
            raise StateError(
                "Steps cannot be counted from position 0, as the mix or the frame budget changed "
                f"at {self.run.origin.position:,}. Pass position= instead."
            )
        batches, stretches = step * self.place.world_size, self._stretches(Mark(0), None)
        while batches >= len(stretch := next(stretches)):
            batches -= len(stretch)
        return stretch.mark_after(batches)

    def at_position(self, position: int) -> Mark:
        self.run.check_reachable(position)
        mark = self.run.origin
        if mark.position < (start := self.run.epochs.around(position).start):
            mark = Mark(start)
        while (end := self._window(mark).end) <= position:
            mark = Mark(end)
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

    def count(self, epoch: range) -> int:
        return self.count_from(Mark(epoch.start), epoch.stop)

    def count_from(self, mark: Mark, end: int) -> int:
        begun, world_size = len(self._stretch(mark)) if mark.window else 0, self.place.world_size
        batches = begun + self._count_batches(range(mark.planned.stop, end))
        return batches // world_size if self.drop_last else -(-batches // world_size)

    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        end = None if endless else self.run.epochs.around(mark.position).stop
        batches: list[tuple[np.ndarray, ...]] = []
        steps: list[Step] = []
        bounds = [0]
        while not steps or (
            len(steps) < most_steps and bounds[-1] < self._rows_per_chunk and mark.position != end
        ):
            batch, real, reached = self._step(mark, end)
            mark = reached if end is None else self.without_tail(reached, end)
            batches.append(batch)
            bounds.append(bounds[-1] + len(batch[0]))
            steps.append(Step(mark, len(batch[0]) * real, mark.position - reached.position))
        source, sample, seeds = map(np.concatenate, zip(*batches, strict=True))
        reals = np.repeat([step.rows > 0 for step in steps], np.diff(bounds))
        return Chunk(Rows.of(source, sample, seeds, reals, bounds), steps)

    def _has_whole_step(self, mark: Mark, end: int) -> bool:
        wanted = self.place.world_size
        if end - mark.position >= wanted * (self._budget.most_rows or self._budget.frames):
            return True  # known without planning
        return any(left >= wanted for left in accumulate(map(len, self._stretches(mark, end))))

    def _step(self, mark: Mark, end: int | None) -> tuple[tuple[np.ndarray, ...], bool, Mark]:
        """This rank's batch, whether it is real, and the mark after the step."""
        rank, wanted = self.place
        batch = None
        for stretch in self._stretches(mark, end):
            if 0 <= rank < len(stretch):
                batch = stretch.batch(rank)
            mark = stretch.mark_after(min(wanted, len(stretch)))
            rank, wanted = rank - len(stretch), wanted - len(stretch)
            if wanted <= 0:
                break
        if batch is None:
            return tuple(column[:1] for column in stretch.batch(0)), False, mark
        return batch, True, mark

    def _stretches(self, mark: Mark, end: int | None) -> Iterator[_Stretch]:
        while mark.position != end:
            stretch = self._stretch(mark)
            yield stretch
            mark = Mark(stretch.window.end)

    def _stretch(self, mark: Mark) -> _Stretch:
        window = self._window(mark)
        planned = self._plan(window.start, window.end, window.taken[:-1], self._budget)
        taken = window.taken[-1][1]
        left = planned.bounds[-1] - planned.bounds[min(taken, len(planned.bounds) - 1)]
        if window.end - left != mark.position:
            raise StateError(
                "The state's window of batches does not fit its position: it is damaged. "
                "Load an earlier one."
            )
        return _Stretch(window, planned)

    def _window(self, mark: Mark) -> Window:
        """The window that `mark` is in or at the start of, under the present budget."""
        window = mark.window
        if window is None:
            timeline, start = self.run.timeline, mark.position
            weights = timeline.phases[timeline.index(start)].weights
            mean = math.fsum(self._means[name] * part for name, part in shares(weights).items())
            left = self.run.epochs.around(start).stop - start
            window = Window(start, start + self._budget.window(left, mean), ())
        if window.taken and window.taken[-1][0] == self._budget:
            return window
        return window._replace(taken=(*window.taken, (self._budget, 0)))

    def _count_afresh(self, epoch: range) -> int:
        mark, count = Mark(epoch.start), 0
        while mark.position < epoch.stop:  # past the cache of plans, which prefetching needs
            start, end, _ = self._window(mark)
            count += len(self._plan_afresh(start, end, (), self._budget).bounds) - 1
            mark = Mark(end)
        return count

    def _plan_afresh(
        self, start: int, end: int, earlier: tuple[tuple[Budget, int], ...], budget: Budget
    ) -> _Planned:
        source, drawn = self.run.timeline.draw(np.arange(start, end))
        sample = self.run.shuffle.samples(source, drawn)
        seeds = self.run.shuffle.seeds(source, drawn)
        lengths, identities = self._lengths(source, sample, seeds), self._first_ids[source] + sample

        left = np.arange(end - start)
        for turn, (settings, taken) in enumerate([*earlier, (budget, 0)]):
            if len(left) and settings.widths(lengths[left]).max() > settings.frames:
                raise StateError(
                    "The state's frame budget is too small for its data: it is damaged."
                )
            items, bounds = settings.batches(lengths[left], identities[left])
            order = self.run.shuffle.permutation(len(bounds) - 1, "batches", start, turn)[taken:]
            sizes = np.diff(bounds)[order]
            ends = np.cumsum(sizes)
            places = np.repeat(bounds[order] - (ends - sizes), sizes) + np.arange(sizes.sum())
            rows = left[items[places]]
            left = np.sort(rows)
        return _Planned(source[rows], sample[rows], seeds[rows], [0, *ends.tolist()])

    def _lengths(self, source: np.ndarray, sample: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        lengths = np.empty_like(sample)
        for place, rows in groups_of(source):
            lengths[rows] = self._datasets[place]._lengths(sample[rows], seeds[rows])
        return lengths


def check_budget(budget: Budget, sources: Mapping[str, RaggedDataset]) -> None:
    """Refuse a budget that some utterance would not fit into, even alone."""
    for name, dataset in sources.items():
        width = int(budget.widths(np.array([dataset._longest]))[0]) if len(dataset) else 0
        if width > budget.frames:
            raise ConfigError(
                f"The longest utterance of {name!r} takes {width:,} frames, more than "
                f"frame_budget={budget.frames:,}. Raise frame_budget, or lower "
                f"{'pad_to and ' if budget.pad_to else ''}max_frames."
            )
