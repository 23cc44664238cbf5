"""Turns rows of utterances into batches.

Python plans and tokenizes, and one native job per batch reads, decodes and normalises. For stored
mels that job is all there is (`MelPlan`). Audio and maps wrap it in a Python job (`PythonPlan`),
which then makes the rows that the kernel cannot: those with maps, and audio that only FFmpeg or a
remote store's client can read.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from shardfeed.datasets.speech.fields import SpeechFields, rounded_up
from shardfeed.datasets.speech.payloads import PayloadFiles, RowPayloads
from shardfeed.datasets.speech.planned import PlannedRows
from shardfeed.datasets.speech.processors import extract
from shardfeed.datasets.speech.rows import Sources, UtteranceRows
from shardfeed.datasets.user_code import Failure, Maps
from shardfeed.storage.files import Extents, for_each


class SpeechBatcher(Batcher):
    """The batcher of `Utterances`."""

    unit = "frames"
    takes = ("label_multiple",)

    def __init__(self, sources: Sources, options: BatchOptions, maps: Maps | None) -> None:
        if options.fold_to is not None:
            raise ConfigError("fold_to is for windows of tokens, not for speech. Leave it out.")
        check_alike(sources, options.pad_to or next(iter(sources.values())).settings.input.pad_to)
        self._names, self._sources = [*sources], [*sources.values()]
        families = {(one.settings, one.has_maps): one for one in self._sources}
        numbers = {key: number for number, key in enumerate(families)}
        self._families = np.array([numbers[one.settings, one.has_maps] for one in self._sources])
        self._files = PayloadFiles([*families.values()])
        self.files = self._files.set

        self._fields = fields = SpeechFields(options, [*families.values()])
        self.label_padding = fields.label_padding
        if maps or fields.extractor is not None:
            self.user_code = partial(_run_user_code, maps, fields.extractor)
        for name, source in sources.items():
            if not source.settings.labeler and not source.has_maps:  # a map may return labels
                fields.refuse_labels(f"the source {name!r} has none")
        if fields.has_labels:
            check_labels(sources)
        # Only decoding tells the true length of audio, and whether it can be scored.
        decoded = (*fields.signal_names, fields.lengths_name, "attention_mask", "scored")
        needs_audio = fields.wants(*decoded) or (fields.is_packed and fields.has_texts)
        self._in_python = bool(maps) or (self._files.decodes and needs_audio)

        # Few, as tokenizing and fetching them all delays the first batch.
        self.rows_per_plan = (128 if self._files.decodes else 512) // (4 if fields.is_packed else 1)
        size = sum(source.stored_bytes for source in self._sources)
        self.row_bytes = int(size // max(1, sum(source.size for source in self._sources)))

    def locate(self, rows: Rows) -> Located:
        utterances = UtteranceRows(rows, self._sources, self._families)
        read = self._in_python or bool(self._fields.signal_names)
        payloads = RowPayloads(self._files, utterances, read)
        plan = PythonPlan if self._in_python else MelPlan
        return _LocatedRows(payloads.extents, partial(plan, self._fields, payloads))

    def explain(self, rows: Rows) -> list[Piece]:
        clips, pieces = UtteranceRows(rows, self._sources, self._families), []
        for begin, end in itertools.pairwise(rows.bounds):
            for clip in range(clips.starts[begin], clips.starts[end]):
                ((corpus, *_), row), place = clips[clip], int(clips.owners[clip])
                source, sample = self._names[rows.source[place]], int(rows.sample_ids[place])
                path, offset = corpus.payload.path(row), corpus.payload.first_frame(row)
                offset, frames = offset + int(clips.crop_starts[clip]), int(clips.frames[clip])
                pieces.append(Piece(place - begin, source, sample, path, offset, frames, row))
        return pieces


def _run_user_code(maps: Any, extractor: Any, task: Any) -> Any:
    """The task is a list of waveforms to extract, or a step to map."""
    return extract(extractor, task) if type(task) is list else maps.run(task)


class _LocatedRows(NamedTuple):
    """The bytes that some rows need, and what plans their batches once those are staged."""

    extents: Extents
    plan: Callable[[_native.Ranges], Plan]


class _StartedRows(Started):
    """A batch of either plan, which `finish` makes."""

    def __init__(
        self, job: "_native.Job | PythonJob", bad_rows: list[BadRow], finish: Callable[[], Batch]
    ) -> None:
        super().__init__(job, bad_rows)
        self._finish = finish

    def finish(self) -> Batch:
        return self._finish()


class _PreparedStep(NamedTuple):
    """One batch, but for its spectrograms."""

    width: int
    preface: np.ndarray  # the bytes of the small arrays, which the job copies into the batch
    arrays: list[tuple[str, tuple[int, ...], np.dtype, int]]  # names, shapes, types and offsets
    others: Batch  # lists and numbers, and None in each array's place
    bad_rows: list[BadRow]
    excluded: int


class MelPlan(PlannedRows):
    """Some steps that need no Python once they are planned. A batch lies in one buffer."""

    def __init__(self, fields: SpeechFields, payloads: RowPayloads, ranges: _native.Ranges) -> None:
        super().__init__(fields, payloads, ranges)
        self._steps = [self._prepare(step) for step in range(len(self.rows.bounds) - 1)]

    def start(self, step: int, allocate: Allocate) -> Started:
        places, (width, preface, _, _, bad_rows, excluded) = self.places(step), self._steps[step]
        size = self.fields.dtype.itemsize if self.fields.signal_names else 0
        values = (places.stop - places.start) * self.fields.bands * width
        memory = allocate(max(1, len(preface) + values * size))
        job = self.job(places, width, preface, memory, size)
        job.excluded = excluded
        return _StartedRows(job, bad_rows, partial(self._finish, step, job, memory))

    def _prepare(self, step: int) -> _PreparedStep:
        places = self.places(step)
        width, bad_rows = self.width(places), self.failed_rows(places)
        values = self.values(step, self.lengths[places], width, bad_rows)
        arrays, size = [], 0
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                arrays.append((name, value.shape, value.dtype, size))
                size += rounded_up(value.nbytes, 64)
        preface = np.zeros(size, np.uint8)
        for name, shape, dtype, offset in arrays:
            np.ndarray(shape, dtype, preface, offset)[...] = values[name]
            values[name] = None
        return _PreparedStep(width, preface, arrays, values, bad_rows, self.count_excluded(places))

    def _finish(self, step: int, job: _native.SpeechJob, memory: np.ndarray) -> Batch:
        places, (width, preface, arrays, others, *_) = self.places(step), self._steps[step]
        self.count_unscored(places)
        batch, lengths = dict(others), self.lengths[places]
        for name, shape, dtype, offset in arrays:
            batch[name] = np.ndarray(shape, dtype, memory, offset)
        if bad := [BadRow(*one) for one in job.bad_rows]:
            batch = self.values(step, lengths.copy(), width, bad)
        return batch | self.fields.signal_fields(memory[len(preface) :], len(lengths), width)


class PythonPlan(PlannedRows):
    """Some steps whose lengths, and perhaps labels, are known only once their jobs have run."""

    def start(self, step: int, allocate: Allocate) -> Started:
        fields, places = self.fields, self.places(step)
        width = self.width(places)
        cells = (places.stop - places.start) * width
        size = rounded_up(cells * fields.bands * fields.dtype.itemsize, 64)
        memory = allocate(size + 8 * cells * fields.wants("attention_mask"))
        job = PythonJob(partial(self._fill, step, width, memory[:size], memory[size:]))
        return _StartedRows(job, [], partial(self._finish, places, job))

    def _finish(self, places: slice, job: PythonJob) -> Batch:
        self.count_unscored(places)
        return job.batch()

    def _fill(
        self, step: int, width: int, memory: np.ndarray, mask_memory: np.ndarray, call: Call
    ) -> Filled:
        fields, places, size = self.fields, self.places(step), self.fields.dtype.itemsize
        job = self.job(places, width, np.empty(0, np.uint8), memory, size)
        job.wait()
        begin, lengths, hidden = places.start, np.array(job.lengths), self.excluded[places]
        bad = [*(BadRow(*one) for one in job.bad_rows), *self.failed_rows(places)]

        # Excluded rows are mapped, so that every batch has the maps' keys.
        left = (lengths == 0) & (self.has_maps[places] | ~hidden)
        left[[one.row for one in bad]] = False
        signals, samples = self._load(begin, np.flatnonzero(left).tolist(), bad)
        if fields.is_packed:
            starts = self.clips.starts[begin : places.stop] - self.clips.starts[begin]
            made = np.split(job.clip_lengths, starts[1:])
            samples |= {row: made[row] for row in np.flatnonzero(lengths).tolist()}
            bad += self.place_clips(step, samples)
        added = {}
        if self.has_maps[places].any():
            mapped = self.map(step, call, signals)
            bad, added = bad + mapped.bad_rows, mapped.added
        bad = [one for one in bad + self.failed_rows(places) if not hidden[one.row]]
        out = fields.signal(memory, len(lengths), width)
        for row in signals.keys() - {*np.flatnonzero(hidden), *(one.row for one in bad)}:
            lengths[row] = self._write(begin + row, signals[row], out[row])
            if not lengths[row]:
                bad.append(BadRow(row, self._why_unwritten(begin + row, signals[row])))
        extracted = self._extract(begin, call, out, lengths, bad) if fields.extractor else {}
        for one in bad:
            out[one.row] = lengths[one.row] = 0

        lengths = np.where(lengths, lengths, self.lengths[places])  # a blank row's is as planned
        if (needed := fields.width(int(lengths.max()))) < width:  # the audio was shorter
            lines = len(out) * (1 if fields.frame_major else fields.bands)
            line = out.nbytes // lines
            _native.narrow_lines(memory, lines, line, line // width * needed)
        batch = self.values(step, lengths, needed, bad, mask_memory)
        batch |= fields.signal_fields(memory, len(out), needed) | extracted
        batch |= self.new_fields(added, places, bad)
        used = int(fields.settings.frames_in(lengths)[self.counted(places, bad)].sum())
        capacity = len(out) * fields.settings.frames_in(needed)
        return Filled(batch, used, capacity, bad, self.count_excluded(places))

    def _load(
        self, begin: int, rows: list[int], bad: list[BadRow]
    ) -> tuple[dict[int, np.ndarray], dict[int, Any]]:
        """The signals of these rows, and the lengths of their clips. Some may join `bad`."""

        def load(row: int) -> list[Any]:
            clips = range(*self.clips.starts[begin + row : begin + row + 2])
            return [self.payloads.load(self.ranges, clip) for clip in clips]

        signals, lengths = {}, {}
        for row, parts in zip(rows, for_each(load, rows), strict=True):
            if messages := [one for one in parts if isinstance(one, str)]:
                bad.append(BadRow(row, messages[0]))
            else:
                signals[row] = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
                lengths[row] = [part.shape[-1] for part in parts]
        return signals, lengths

    def _write(self, place: int, signal: np.ndarray, out: np.ndarray) -> int:
        clips = self.payloads.kernel_rows[self.clips.of_row(place)]
        treatment = self.fields.treatments[clips["treatment"][0]]
        return treatment.write(signal, int(clips["mask_seed"][0]), int(clips["kept"].sum()), out)

    def _extract(
        self, begin: int, call: Call, out: np.ndarray, lengths: np.ndarray, bad: list[BadRow]
    ) -> Batch:
        """What a processor's own extractor makes of the waveforms. Rows may join `bad`."""
        blank = lengths == 0
        blank[[one.row for one in bad]] = True
        # An extractor may divide by a row's deviation, so it gets a chirp for a blank row.
        chirp = np.sin(np.arange(self.fields.settings.sample_rate) ** 2 / 1e4).astype(np.float32)
        made = call([chirp if blank[row] else out[row, 0, :n] for row, n in enumerate(lengths)])
        if failures := {row: one for row, one in made.items() if type(one) is Failure}:
            for row, one in failures.items():
                if blank[row]:  # no sample is at fault
                    raise one.cause.error
                message = f"{self.describe(begin + row)}: {one.message}"
                bad.append(one._replace(message=message).bad_row(row))
            return self._extract(begin, call, out, lengths, bad)
        for values in made.values():
            if values.dtype.kind == "f" and len(values) == len(blank):
                values[blank] = 0
        return dict(made)

    def _why_unwritten(self, place: int, signal: np.ndarray) -> str:
        fewest = 400 if signal.ndim == 1 and self.fields.bands > 1 else 1
        cause = "holds NaN, infinity, or too large a value"
        if signal.shape[-1] < fewest:
            cause = "is shorter than one frame"
        if self.has_maps[place]:
            return f"{self.describe(place)}: once mapped, it {cause}. Fix it or the map."
        return f"{self.describe(place)}: it {cause}. Fix the file or its row."
