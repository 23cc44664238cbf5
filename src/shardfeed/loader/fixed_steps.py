"""Steps of a fixed number of samples, and the updates that several of them make up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from shardfeed._errors import StateError
from shardfeed.datasets.base import Costs
from shardfeed.datasets.batches import Rows
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Mark, SortWindow, check_in_range
from shardfeed.loader.steps import Chunk, Step, Steps
from shardfeed.order.balance import balanced
from shardfeed.order.batching import Ramp
from shardfeed.order.dealing import Deal

_MOST_BALANCED = 1 << 16  # samples of all ranks in one chunk: more fall out of the CPU's cache


@dataclass(eq=False)
class FixedSteps(Steps):
    """Each update takes the next samples, and each of its steps `batch_size` for each rank.

    A step's samples over all ranks are its *stride*, and an update's are its *span*.
    """

    sizes: Ramp
    row_costs: Costs | None

    @property
    def balances(self) -> bool:
        """Whether whole updates are dealt by cost. A single rank has nobody to wait for."""
        return self.sizes.balanced and self.place.world_size > 1 and self.row_costs is not None

    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        start, position, shuffle = mark.planned.start, mark.position, self.run.shuffle
        size, (stride, span) = self.sizes.size_at(start), self._measures(start)
        end = self._epoch_end(mark, endless)
        most_steps = max(1, min(most_steps, self.rows_per_plan // size))
        updates = min(most_steps * stride // span, self._same_size(start, end))
        if self.balances:
            updates = min(updates, _MOST_BALANCED // span)
        stop = self._update(mark, end).stop
        if updates > 1 and not mark.window:
            stop = min(start + updates * span, end or start + updates * span)
        check_in_range(stop)

        count = min(most_steps, -((position - stop) // stride))
        if self.balances and stop - start >= span:
            stop -= (stop - start) % span  # an epoch's short last update keeps the plain order
            dealt = self._dealt(range(start, stop), range(self.place.rank, self.place.rank + 1))
            positions = dealt[(position - start) // stride :][:count, 0]
            real = np.ones(positions.shape, bool)
        else:
            positions, real = self._plain(range(position, stop), size, self.place.rank, count)
        source, drawn = self.run.draw(positions.ravel())
        samples, seeds = shuffle.samples(source, drawn), shuffle.seeds(source, drawn)
        rows = Rows.of(source, samples, seeds, real.ravel(), range(0, real.size + 1, size))

        mark_at = partial(_mark_in, range(start, stop, span))
        reached = min(position + len(real) * stride, stop)
        after = mark_at(reached) if end is None else self.without_tail(mark_at(reached), end)
        last = Step(after, int(real[-1].sum()), after.position - reached)
        ends = range(position + stride, reached, stride)
        return Chunk(rows, _EvenSteps(ends, mark_at if span > stride else None, size, last))

    def accumulation(self, mark: Mark, endless: bool) -> int:
        update = self._update(mark, self._epoch_end(mark, endless))
        return -(-len(update) // self._measures(update.start)[0])

    def costs(self, mark: Mark, endless: bool) -> np.ndarray | None:
        if self.row_costs is None:
            return None
        update = self._update(mark, self._epoch_end(mark, endless))
        costs: np.ndarray = self._costs_at(self._dealt(update, range(self.place.world_size)))
        return costs.sum(axis=2)

    def by_update(self) -> Steps:
        if not self.sizes.totals:
            return self
        return replace(self, place=Place(0, 1), sizes=Ramp(self.sizes.starts, self.sizes.totals))

    def place_of(self, position: int, mark: Mark, endless: bool) -> int:
        """Where balance puts a position of the update at `mark`, with batches end to end."""
        if not self.balances:
            return position
        update = self._update(mark, self._epoch_end(mark, endless))
        dealt = self._dealt(update, range(self.place.world_size))
        return update.start + int(np.flatnonzero(dealt == position)[0])

    # Dealing

    @property
    def _by_lane(self) -> bool:
        return self.run.shuffle.kind == "local" and self.place.world_size > 1

    def _plain(
        self, positions: range, size: int, rank: int, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """A rank's share of up to `count` steps, and at least one, before any balance."""
        mine = range(rank * size, (rank + 1) * size)
        deal = Deal(positions.start, positions.stop, size * self.place.world_size, mine)
        if self._by_lane:
            return deal.by_lane(count, self.run.timeline, self.run.shuffle)
        return deal.in_order(count)

    def _dealt(self, positions: range, ranks: range) -> np.ndarray:
        """Whole updates of one size, or a short one, as [steps, ranks, rows] for some ranks."""
        size, (stride, span) = self.sizes.size_at(positions.start), self._measures(positions.start)
        steps = -(-len(positions) // stride)
        if self._by_lane:  # a rank keeps to its own blocks, so it balances as if it were alone
            dealt = np.empty((len(ranks), steps, 1, size), np.int64)
            for own, rank in zip(dealt, ranks, strict=True):
                done = 0
                while done < steps:
                    more, _ = self._plain(positions[done * stride :], size, rank, steps - done)
                    own[done : done + len(more), 0], done = more, done + len(more)
        else:
            deal = Deal(positions.start, positions.stop, stride, range(stride))
            dealt = deal.in_order(steps)[0].reshape(1, steps, -1, size)
        if self.balances and len(positions) >= span:
            costs = self._costs_at(dealt).reshape(-1, span // stride, *dealt.shape[2:])
            dealt = dealt.take(balanced(costs)).reshape(dealt.shape)
        return dealt[:, :, 0].swapaxes(0, 1) if self._by_lane else dealt[0][:, ranks]

    def _costs_at(self, positions: np.ndarray) -> np.ndarray:
        assert self.row_costs is not None
        source, drawn = self.run.draw(positions.ravel())
        costs = self.row_costs(source, self.run.shuffle.samples(source, drawn))
        return costs.reshape(positions.shape)

    # Counting

    def _measures(self, start: int) -> tuple[int, int]:
        """The stride and the span of an update that begins at `start`."""
        stride = self.sizes.size_at(start) * self.place.world_size
        return stride, self.sizes.total_at(start) or stride

    def _update(self, mark: Mark, end: int | None) -> range:
        """The positions of the update that `mark` is in, or at the start of."""
        if mark.window:
            return mark.planned
        stop = mark.position + self._measures(mark.position)[1]
        return range(mark.position, min(stop, end or stop))

    def _same_size(self, position: int, end: int | None) -> int:
        """The updates from `position` until a size changes or the epoch ends."""
        _, span = self._measures(position)
        count = -((position - self.sizes.next_change(position)) // span)
        if end is None:
            return count
        return min(count, (end - position + (0 if self.drop_last else span - 1)) // span)

    def _advance(self, mark: Mark, count: int, end: int | None) -> tuple[Mark, int]:
        left = count
        while left and (mark.window or self._same_size(mark.position, end) > 0):
            start, stop = mark.planned.start, mark.planned.stop
            stride, span = self._measures(start)
            if not mark.window:
                stop = start + self._same_size(start, end) * span
                stop = min(stop, end or stop)
            taken = min(left, -((mark.position - stop) // stride))
            reached = min(mark.position + taken * stride, stop)
            mark, left = _mark_in(range(start, stop, span), reached), left - taken
        return mark, count - left

    def _retreat(self, mark: Mark, count: int, start: Mark) -> Mark | None:
        stride, span = self._measures(mark.planned.start)
        position = mark.position - count * stride
        earlier = _mark_in(range(mark.planned.start, mark.planned.stop, span), position)
        if self.sizes.next_change(max(earlier.planned.start, start.position)) <= mark.planned.start:
            raise StateError(
                "Steps cannot be counted backwards across a change of the batch size. Count from "
                "the start, or from a state that has the run's history."
            )
        return earlier if earlier.planned.start >= start.position else None

    def _past_whole_epochs(self, position: int, count: int) -> tuple[Mark, int]:
        size = self.run.epochs.size
        steps = self.count_from(Mark(position), position + size)
        if position < self.run.epochs.end or not steps:
            return Mark(position), count
        epochs = min(count // steps, (self.sizes.next_change(position) - position) // size)
        return Mark(position + epochs * size), count - epochs * steps


def _mark_in(updates: range, position: int) -> Mark:
    """The mark at a position, where `updates` has the start of each, and the end of the last."""
    start = position - (position - updates.start) % updates.step
    if position in (start, updates.stop):
        return Mark(position)
    return Mark(position, SortWindow(start, min(start + updates.step, updates.stop), ()))


class _EvenSteps(Sequence[Step]):
    """Whole steps of so many `rows` that lead to the positions `ends`, and then a `last` one.

    Each is made when it is due. Thousands that wait would set off full garbage collections, which
    stall a process that has imported PyTorch for a tenth of a second.
    """

    def __init__(
        self, ends: range, mark_at: Callable[[int], Mark] | None, rows: int, last: Step
    ) -> None:
        """`mark_at` is None if no position is inside an update."""
        self._ends, self._mark_at, self._rows, self._last = ends, mark_at, rows, last

    def __len__(self) -> int:
        return len(self._ends) + 1

    def __getitem__(self, at: Any) -> Any:
        chosen, count = range(len(self._ends) + 1)[at], len(self._ends)
        if chosen == count:
            return self._last
        if isinstance(chosen, int):
            return Step((self._mark_at or Mark)(self._ends[chosen]), self._rows, 0)
        # Without the constructors, which would cost a tenth of a small batch.
        ends = self._ends[chosen.start : chosen.stop]
        marks: Any = map(tuple.__new__, repeat(Mark), zip(ends, repeat(None)))
        if self._mark_at:
            marks = map(self._mark_at, ends)
        steps = [*map(tuple.__new__, repeat(Step), zip(marks, repeat(self._rows), repeat(0)))]
        return [*steps, self._last] if count in chosen else steps
