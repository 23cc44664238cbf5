"""Turns rows of utterances into batches.

Python plans and tokenizes, and one native job per batch reads, decodes and normalises. For stored
mels that job is all there is (`MelPlan`). Audio and maps wrap it in a Python job (`PythonPlan`),
which then makes the rows that the kernel cannot: those with maps, and audio that only FFmpeg or a
remote store's client can read.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import (
    BadRow,
    Batch,
    Batcher,
    BatchOptions,
    Call,
    Filled,
    Located,
    Piece,
    Plan,
    PythonJob,
    Rows,
    Started,
)
from shardfeed.datasets.speech.checks import check_alike, check_labels
from shardfeed.datasets.speech.fields import BatchLayout, SpeechFields, rounded_up
from shardfeed.datasets.speech.payloads import PayloadFiles, RowPayloads, UnusableAudio
from shardfeed.datasets.speech.planned import MappedStep, PlannedRows, RowLabels
from shardfeed.datasets.speech.rows import SourceFamily, Sources, UtteranceRows
from shardfeed.datasets.user_code import Maps
from shardfeed.storage.files import Extents, for_each

_NO_PREFACE = np.empty(0, np.uint8)


class SpeechBatcher(Batcher):
    """The batcher of `Utterances`."""

    unit = "frames"

    def __init__(self, sources: Sources, options: BatchOptions, maps: Maps | None) -> None:
        if options.fold_to is not None:
            raise ConfigError("fold_to is for windows of tokens, not for speech. Leave it out.")
        check_alike(sources, options.pad_to)
        self.user_code = maps.run if maps else None
        self._names = [*sources]
        self._selections = [source.selection for source in sources.values()]
        numbers: dict[SourceFamily, int] = {}
        families = [source.family for source in sources.values()]
        self._family_numbers = np.array([numbers.setdefault(f, len(numbers)) for f in families])
        self._families = [*numbers]

        self._files = PayloadFiles(self._families)
        self.files = self._files.set
        fields = SpeechFields(options.fields, sources, self._families)
        if fields.has_labels:
            check_labels(sources)
        self._layout = BatchLayout(fields, self._families, options)
        # Only decoding tells the true length of audio, and whether it can be scored.
        measured = fields.wants(fields.signal_names.lengths, "attention_mask", "scored")
        self._in_python = bool(maps) or (self._files.decodes and (fields.has_signal or measured))

        # Few, as tokenizing and fetching them all delays the first batch.
        self.rows_per_plan = 128 if self._files.decodes else 512
        size = sum(
            s.selection.total * s.corpus.payload.mean_bytes_per_frame for s in sources.values()
        )
        self.row_bytes = int(size // max(1, sum(len(s.rows) for s in self._selections)))

    def locate(self, rows: Rows) -> Located:
        utterances = self._trace(rows)
        read = self._in_python or self._layout.fields.has_signal
        payloads = RowPayloads(self._files, utterances, read)
        return _LocatedRows(self._layout, utterances, payloads, self._in_python)

    def explain(self, rows: Rows) -> list[Piece]:
        utterances, pieces = self._trace(rows), []
        for begin, end in itertools.pairwise(rows.bounds):
            for place in range(begin, end):
                (corpus, *_), row = utterances[place]
                source, sample = self._names[rows.source[place]], int(rows.sample_ids[place])
                path, offset = corpus.payload.path(row), corpus.payload.first_frame(row)
                frames = int(utterances.frames[place])
                pieces.append(Piece(place - begin, source, sample, path, offset, frames))
        return pieces

    def _trace(self, rows: Rows) -> UtteranceRows:
        return UtteranceRows(rows, self._selections, self._families, self._family_numbers)


class _LocatedRows(NamedTuple):
    """Some rows and the bytes that they need."""

    layout: BatchLayout
    utterances: UtteranceRows
    payloads: RowPayloads
    in_python: bool

    @property
    def extents(self) -> Extents:
        return self.payloads.extents

    def plan(self, ranges: _native.Ranges) -> Plan:
        planned = PlannedRows(self.layout, self.utterances, self.payloads, ranges)
        return PythonPlan(planned) if self.in_python else MelPlan(planned)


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
        return _StartedMels(self._planned, step, self._steps[step], allocate)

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


class _StartedMels(Started):
    """A batch of a `MelPlan`, whose arrays all lie in one buffer."""

    def __init__(
        self, planned: PlannedRows, step: int, prepared: _PreparedStep, allocate: Allocate
    ) -> None:
        self._planned, self._step, self._prepared = planned, step, prepared
        places, width, preface, _, _, bad_rows = prepared
        layout, count = planned.layout, places.stop - places.start
        size = layout.dtype.itemsize if layout.fields.has_signal else 0
        self._memory = allocate(max(1, len(preface) + count * layout.bands * width * size))
        job = planned.job(places, width, size, preface, self._memory)
        super().__init__(job, known_bad_rows=bad_rows)

    def finish(self) -> Batch:
        places, width, preface, arrays, others, bad_rows = self._prepared
        planned, memory, count = self._planned, self._memory, places.stop - places.start
        planned.labels.count_unscored(places)
        batch = dict(others)
        for name, shape, dtype, offset in arrays:
            batch[name] = np.ndarray(shape, dtype, memory, offset)
        if found := self.job.bad_rows:
            bad = [one[0] for one in (*found, *bad_rows)]
            batch = planned.values(self._step, planned.lengths[places].copy(), width, bad)
        batch.update(planned.layout.signal_fields(memory[len(preface) :], count, width))
        return batch


class _StartedInPython(Started):
    """A batch of a `PythonPlan`."""

    def __init__(self, job: PythonJob, labels: RowLabels, places: slice) -> None:
        super().__init__(job)
        self._labels, self._places = labels, places

    def finish(self) -> Batch:
        self._labels.count_unscored(self._places)
        return super().finish()


class PythonPlan:
    """Some steps whose lengths, and perhaps labels, are known only once their jobs have run."""

    def __init__(self, planned: PlannedRows) -> None:
        self._planned = planned

    def start(self, step: int, allocate: Allocate) -> Started:
        layout, places = self._planned.layout, self._planned.places(step)
        width = self._planned.width(places)
        cells = (places.stop - places.start) * width
        size = rounded_up(cells * layout.bands * layout.dtype.itemsize, 64)
        memory = allocate(size + 8 * cells * layout.fields.wants("attention_mask"))
        job = PythonJob(partial(self._fill, step, width, memory[:size], memory[size:]))
        return _StartedInPython(job, self._planned.labels, places)

    def _fill(
        self, step: int, width: int, memory: np.ndarray, mask_memory: np.ndarray, call: Call
    ) -> Filled:
        planned, layout, places = self._planned, self._planned.layout, self._planned.places(step)
        begin, end, size = places.start, places.stop, layout.dtype.itemsize
        job = planned.job(places, width, size, _NO_PREFACE, memory)
        job.wait()
        lengths = np.array(job.lengths)
        bad = [BadRow(row, message) for row, message in job.bad_rows]
        bad += planned.labels.bad_rows(places)
        left = sorted({*np.flatnonzero(lengths == 0).tolist()} - {one.row for one in bad})

        signals = self._load(begin, left, bad)
        mapped = None
        if planned.has_maps[places].any():
            mapped = MappedStep(planned, step)
            bad += mapped.run(call, signals)
        out = np.ndarray((end - begin, layout.bands, width), layout.dtype, memory)
        for row, signal in signals.items():
            lengths[row] = self._write(begin + row, signal, out[row])
            if not lengths[row]:
                bad.append(BadRow(row, self._why_unwritten(begin + row, signal)))

        bad_numbers = [one.row for one in bad]
        lengths[bad_numbers] = planned.lengths[places][bad_numbers]
        if (needed := layout.width(int(lengths.max()))) < width:  # the audio was shorter
            _native.narrow_lines(memory, len(out) * layout.bands, width * size, needed * size)
        batch = planned.values(step, lengths, needed, bad_numbers, mask_memory)
        batch.update(layout.signal_fields(memory, len(out), needed))
        if mapped:
            batch.update(mapped.new_fields(bad_numbers))
        counted = planned.utterances.rows.step(step).real
        counted[bad_numbers] = False
        used = sum(map(layout.frames_in, lengths[counted].tolist()))
        return Filled(batch, used, len(out) * layout.frames_in(needed), bad)

    def _load(self, begin: int, rows: Sequence[int], bad: list[BadRow]) -> dict[int, np.ndarray]:
        """The mels or samples of these rows of a step. Those that fail are added to `bad`."""

        def load(row: int) -> np.ndarray | None:
            try:
                return self._planned.payloads.load(self._planned.ranges, begin + row)
            except UnusableAudio as error:
                bad.append(BadRow(row, str(error)))
                return None

        loaded = zip(rows, for_each(load, rows), strict=True)
        return {row: signal for row, signal in loaded if signal is not None}

    def _write(self, place: int, signal: np.ndarray, out: np.ndarray) -> int:
        _, kept, _, treatment, seed = self._planned.payloads.kernel_rows[place].item()
        length = self._planned.layout.treatments[treatment].write(signal, seed, kept, out)
        if not length:
            out[...] = 0
        return length

    def _why_unwritten(self, place: int, signal: np.ndarray) -> str:
        short = signal.shape[-1] < (
            400 if signal.ndim == 1 and self._planned.layout.bands > 1 else 1
        )
        cause = (
            "is shorter than one frame" if short else "holds NaN, infinity, or too large a value"
        )
        row = self._planned.utterances.describe(place)
        if self._planned.has_maps[place]:
            return f"{row}: once mapped, it {cause}. Fix it or the map."
        return f"{row}: it {cause}. Fix the file or its row."
