"""Batches of audio, and batches with maps: a Python job around the native one.

The kernel makes every row that it can, with the GIL released once for the whole batch. Python then
makes the rest: rows with maps, and audio that only FFmpeg or a remote store's client can read.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed.datasets.batches import BadRow, Batch, Call, Filled, PythonJob, Started
from shardfeed.datasets.speech.layout import rounded_up
from shardfeed.datasets.speech.mapping import MappedStep
from shardfeed.datasets.speech.payloads import UnusableAudio
from shardfeed.datasets.speech.planned import PlannedRows
from shardfeed.storage.files import for_each

_NO_PREFACE = np.empty(0, np.uint8)


class PythonSpeechPlan:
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
        made = job.started().finish

        def finish() -> Batch:
            self._planned.labels.count_unscored(places)
            return made()

        return Started(job, finish)

    def _fill(
        self, step: int, width: int, memory: np.ndarray, mask_memory: np.ndarray, call: Call
    ) -> Filled:
        planned, layout, places = self._planned, self._planned.layout, self._planned.places(step)
        begin, end, size = places.start, places.stop, layout.dtype.itemsize
        job = planned.job(places, width, size, _NO_PREFACE, memory)
        job.wait()
        lengths = np.array(job.lengths)
        bad = [*map(BadRow._make, ((*one, None) for one in job.bad_rows))]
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
