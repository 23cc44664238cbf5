"""Batches of stored mels: Python works out all else ahead, so each step is one native job."""

from typing import NamedTuple

import numpy as np

from shardfeed._buffers import Allocate
from shardfeed.datasets.batches import BadRow, Batch, Started
from shardfeed.datasets.speech.layout import rounded_up
from shardfeed.datasets.speech.planned import PlannedRows


class _PreparedStep(NamedTuple):
    """One batch, but for its spectrograms."""

    places: slice
    width: int
    preface: np.ndarray  # the bytes of the small arrays, which the job copies into the batch
    arrays: list[tuple[str, tuple[int, ...], np.dtype, int]]  # names, shapes, types and offsets
    others: Batch  # lists and numbers, and None in each array's place
    bad_rows: list[BadRow]


class MelPlan:
    """Some steps that need no Python once they are planned."""

    def __init__(self, planned: PlannedRows) -> None:
        self._planned = planned
        steps = len(planned.utterances.rows.bounds) - 1
        self._steps = [self._prepare(step) for step in range(steps)]

    def start(self, step: int, allocate: Allocate) -> Started:
        places, width, preface, arrays, others, bad_rows = self._steps[step]
        planned, layout, count = self._planned, self._planned.layout, places.stop - places.start
        size = layout.dtype.itemsize if layout.fields.has_signal else 0
        memory = allocate(max(1, len(preface) + count * layout.bands * width * size))
        job = planned.job(places, width, size, preface, memory)

        def finish() -> Batch:
            planned.labels.count_unscored(places)
            batch = dict(others)
            for name, shape, dtype, offset in arrays:
                batch[name] = np.ndarray(shape, dtype, memory, offset)
            if found := job.bad_rows:
                bad = [one[0] for one in (*found, *bad_rows)]
                batch = planned.values(step, planned.lengths[places].copy(), width, bad)
            batch.update(layout.signal_fields(memory[len(preface) :], count, width))
            return batch

        return Started(job, finish, bad_rows)

    def _prepare(self, step: int) -> _PreparedStep:
        planned, places = self._planned, self._planned.places(step)
        width, bad_rows = planned.width(places), planned.labels.bad_rows(places)
        values = planned.values(step, planned.lengths[places], width, [one.row for one in bad_rows])
        arrays, size = [], 0
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                arrays.append((name, value.shape, value.dtype, size))
                size += rounded_up(value.nbytes, 64)
        preface = np.zeros(size, np.uint8)
        for name, shape, dtype, offset in arrays:
            np.ndarray(shape, dtype, preface, offset)[...] = values[name]
            values[name] = None
        return _PreparedStep(places, width, preface, arrays, values, bad_rows)
