"""Sorts a stretch of the order into batches under a frame budget."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.base import RaggedDataset
from shardfeed.datasets.batches import groups_of
from shardfeed.datasets.extended import parts_of
from shardfeed.datasets.foreign import ForeignDataset
from shardfeed.loader.run import Run, check_in_range
from shardfeed.order.batching import Budget
from shardfeed.order.weights import shares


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
