"""Batches of stored mels: Python works out all else ahead, so each step is one native job."""

from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed.datasets.batches import BadRow, Batch, Started
from shardfeed.datasets.speech.fields import names_for_kernel
from shardfeed.datasets.speech.labeling import RowLabels
from shardfeed.datasets.speech.layout import BatchLayout, rounded_up
from shardfeed.datasets.speech.payloads import RowPayloads
from shardfeed.datasets.speech.rows import UtteranceRows


class _PreparedStep(NamedTuple):
    """One batch, but for its spectrograms."""

    places: slice
    width: int
    names: bytes  # the ids, for the job's messages
    preface: np.ndarray  # the bytes of the small arrays, which the job copies into the batch
    arrays: list[tuple[str, tuple[int, ...], np.dtype, int]]  # names, shapes, types and offsets
    others: Batch  # lists and numbers, and None in each array's place
    bad_rows: list[BadRow]


class MelPlan:
    """Some steps that need no Python once they are planned."""

    def __init__(
        self,
        layout: BatchLayout,
        utterances: UtteranceRows,
        payloads: RowPayloads,
        ranges: _native.Ranges,
    ) -> None:
        self._layout = layout
        self._rows = utterances.rows
        self._lengths = payloads.kernel_rows["kept"]
        self._texts = layout.fields.texts(utterances, everything=False)
        self._labels = RowLabels(utterances, layout.fields)
        self._labels.encode(self._texts)
        self._native_rows = payloads.for_kernel(ranges, layout.treatments, [*self._labels.failures])
        self._steps = [self._prepare(step) for step in range(len(self._rows.bounds) - 1)]

    def start(self, step: int, allocate: Allocate) -> Started:
        places, width, names, preface, arrays, others, bad_rows = self._steps[step]
        layout, count = self._layout, places.stop - places.start
        size = layout.dtype.itemsize if layout.fields.has_signal else 0
        memory = allocate(max(1, len(preface) + count * layout.bands * width * size))
        job = _native.SpeechJob(
            self._native_rows,
            *(places.start, places.stop, layout.bands, width, size, names, preface, memory),
        )

        def finish() -> Batch:
            self._labels.count_unscored(places)
            batch = dict(others)
            for name, shape, dtype, offset in arrays:
                batch[name] = np.ndarray(shape, dtype, memory, offset)
            if found := job.bad_rows:
                batch = self._values(step, width, [bad[0] for bad in (*found, *bad_rows)])
            batch.update(layout.signal_fields(memory[len(preface) :], count, width))
            return batch

        return Started(job, finish, bad_rows)

    def _prepare(self, step: int) -> _PreparedStep:
        places = slice(*self._rows.bounds[step : step + 2])
        width = self._layout.width(int(self._lengths[places].max()))
        bad_rows = self._labels.bad_rows(places)
        values = self._values(step, width, [bad.row for bad in bad_rows])
        arrays, size = [], 0
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                arrays.append((name, value.shape, value.dtype, size))
                size += rounded_up(value.nbytes, 64)
        preface = np.zeros(size, np.uint8)
        for name, shape, dtype, offset in arrays:
            np.ndarray(shape, dtype, preface, offset)[...] = values[name]
            values[name] = None
        names = names_for_kernel(self._texts["utterance_ids"][places])
        return _PreparedStep(places, width, names, preface, arrays, values, bad_rows)

    def _values(self, step: int, width: int, bad: list[int]) -> Batch:
        fields, rows = self._layout.fields, self._rows.step(step)
        places = slice(*self._rows.bounds[step : step + 2])
        texts = {name: values[places] for name, values in self._texts.items()}
        lengths = self._lengths[places].copy()
        values = fields.values(rows, texts, self._labels.of(places), lengths, bad)
        if "attention_mask" in values:
            values["attention_mask"] = fields.attention_mask(rows, lengths, width)
        return values
