"""Cuts a run into steps, and says which rows of each are this rank's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardfeed._checks import LARGEST, integer
from shardfeed.datasets.batches import Rows
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Mark, Run

_MOST_STEPS = 256  # in one chunk
_MOST_DEALT = 1 << 20  # samples of all ranks in one chunk, where each must be looked at


class Step(NamedTuple):
    after: Mark  # past the epoch's dropped tail too, if this is its last step
    rows: int  # this rank's, fillers aside
    dropped: int  # samples in that tail


class Chunk(NamedTuple):
    """Successive steps that are planned together."""

    rows: Rows
    steps: list[Step]


class Steps(ABC):
    """Pure functions of a run: any thread may call them."""

    def __init__(self, run: Run, place: Place, drop_last: bool, rows_per_chunk: int) -> None:
        self.run = run
        self.place = place
        self.drop_last = drop_last
        self._rows_per_chunk = rows_per_chunk

    @abstractmethod
    def at_step(self, step: int) -> Mark:
        """Where an endless stream from position 0 is after `step` steps."""

    @abstractmethod
    def at_position(self, position: int) -> Mark: ...

    @abstractmethod
    def count(self, epoch: range) -> int:
        """The steps of a whole epoch."""

    def count_from(self, mark: Mark, end: int) -> int:
        """The steps from `mark` to its epoch's `end`."""
        return self.count(range(mark.position, end))

    @abstractmethod
    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        """At least one step from `mark` on. Unless `endless`, none leaves its epoch."""

    @abstractmethod
    def _has_whole_step(self, mark: Mark, end: int) -> bool: ...

    def without_tail(self, mark: Mark, end: int) -> Mark:
        """`mark`, or its epoch's `end` if `drop_last` leaves nothing before that."""
        if self.drop_last and not self._has_whole_step(mark, end):
            return Mark(end)
        return mark

    def chunks(self, mark: Mark, endless: bool, end: int) -> Iterator[Chunk]:
        """The steps from `mark` to `end`. The first chunks are small, for a quick first batch."""
        most_steps = 1
        while mark.position < end:
            if not endless:
                mark = self.without_tail(mark, self.run.epochs.around(mark.position).stop)
            chunk = self.chunk(mark, most_steps, endless)
            yield chunk
            mark, most_steps = chunk.steps[-1].after, min(4 * most_steps, _MOST_STEPS)


class FixedSteps(Steps):
    """Each step takes the next `batch_size` samples for each rank."""

    def __init__(
        self, run: Run, place: Place, drop_last: bool, rows_per_chunk: int, batch_size: int
    ) -> None:
        super().__init__(run, place, drop_last, rows_per_chunk)
        self._batch_size = batch_size
        self._stride = batch_size * place.world_size
        self._by_lane = run.shuffle.kind == "local" and place.world_size > 1

    def at_step(self, step: int) -> Mark:
        return self.at_position(integer("step", step, 0, LARGEST // self._stride) * self._stride)

    def at_position(self, position: int) -> Mark:
        self.run.check_reachable(position)
        return Mark(position)

    def count(self, epoch: range) -> int:
        return len(epoch) // self._stride if self.drop_last else -(-len(epoch) // self._stride)

    def chunk(self, mark: Mark, most_steps: int, endless: bool) -> Chunk:
        start, stride = mark.position, self._stride
        count = min(most_steps, self._rows_per_chunk // self._batch_size)
        count = max(1, min(count, _MOST_DEALT // stride) if self._by_lane else count)
        end = start + count * stride if endless else self.run.epochs.around(start).stop
        count = min(count, self.count(range(start, end)))

        rows = self._rows(start, count, end)
        afters = range(start + stride, start + count * stride, stride)
        steps = [Step(Mark(after), self._batch_size, 0) for after in afters]
        reached = min(start + count * stride, end)
        after = self.without_tail(Mark(reached), end)
        real = int(rows.real[-self._batch_size :].sum())
        return Chunk(rows, [*steps, Step(after, real, after.position - reached)])

    def _has_whole_step(self, mark: Mark, end: int) -> bool:
        return end - mark.position >= self._stride

    def _rows(self, start: int, count: int, end: int) -> Rows:
        size, stride = self._batch_size, self._stride
        mine = slice(self.place.rank * size, (self.place.rank + 1) * size)
        offsets = np.arange(stride) if self._by_lane else np.arange(mine.start, mine.stop)
        positions = start + stride * np.arange(count)[:, None] + offsets
        real = positions < end
        if not real[-1, -1]:  # fillers repeat the last step's samples
            last = start + (count - 1) * stride
            positions[-1] = last + offsets % (end - last)
        source, drawn = self.run.timeline.draw(positions.ravel())

        if self._by_lane:
            lanes = np.where(real, self.run.shuffle.lanes(source, drawn).reshape(real.shape), 255)
            dealt = np.sort(np.argsort(lanes, kind="stable")[:, mine])
            kept = (dealt + stride * np.arange(count)[:, None]).ravel()
            source, drawn, real = source[kept], drawn[kept], real.ravel()[kept]
        shuffle = self.run.shuffle
        samples, seeds = shuffle.samples(source, drawn), shuffle.seeds(source, drawn)
        return Rows.of(source, samples, seeds, real.ravel(), range(0, count * size + 1, size))
