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
from shardfeed.datasets.speech.fields import names_for_kernel
from shardfeed.datasets.speech.labeling import RowLabels
from shardfeed.datasets.speech.layout import BatchLayout, rounded_up
from shardfeed.datasets.speech.mapping import MappedStep
from shardfeed.datasets.speech.payloads import RowPayloads, UnusableAudio
from shardfeed.datasets.speech.rows import UtteranceRows
from shardfeed.storage.files import for_each

_NO_PREFACE = np.empty(0, np.uint8)


class PythonSpeechPlan:
    """Some steps whose lengths, and perhaps labels, are known only once their jobs have run."""

    def __init__(
        self,
        layout: BatchLayout,
        utterances: UtteranceRows,
        payloads: RowPayloads,
        ranges: _native.Ranges,
    ) -> None:
        self._layout = layout
        self._utterances = utterances
        self._payloads = payloads
        self._ranges = ranges
        self._has_maps = np.zeros(len(utterances), bool)
        for group in utterances.groups:
            self._has_maps[group.places] = group.family.has_maps
        self._texts = layout.fields.texts(utterances, everything=bool(self._has_maps.any()))
        self._labels = RowLabels(utterances, layout.fields)
        self._labels.encode(self._texts)
        left = [*self._labels.failures, *np.flatnonzero(self._has_maps).tolist()]
        self._native_rows = payloads.for_kernel(ranges, layout.treatments, left)

    def start(self, step: int, allocate: Allocate) -> Started:
        layout, places = self._layout, slice(*self._utterances.rows.bounds[step : step + 2])
        width = layout.width(int(self._payloads.kernel_rows["kept"][places].max()))
        cells = (places.stop - places.start) * width
        size = rounded_up(cells * layout.bands * layout.dtype.itemsize, 64)
        memory = allocate(size + 8 * cells * layout.fields.wants("attention_mask"))
        job = PythonJob(partial(self._fill, step, width, memory[:size], memory[size:]))
        made = job.started().finish

        def finish() -> Batch:
            self._labels.count_unscored(places)
            return made()

        return Started(job, finish)

    def _fill(
        self, step: int, width: int, memory: np.ndarray, mask_memory: np.ndarray, call: Call
    ) -> Filled:
        layout, rows = self._layout, self._utterances.rows.step(step)
        begin, end = self._utterances.rows.bounds[step : step + 2]
        places, size = slice(begin, end), layout.dtype.itemsize
        names = names_for_kernel(self._texts["utterance_ids"][places])
        job = _native.SpeechJob(
            self._native_rows, begin, end, layout.bands, width, size, names, _NO_PREFACE, memory
        )
        job.wait()
        lengths = np.array(job.lengths)
        bad = [*map(BadRow._make, ((*one, None) for one in job.bad_rows))]
        bad += self._labels.bad_rows(places)
        left = sorted({*np.flatnonzero(lengths == 0).tolist()} - {one.row for one in bad})

        signals = self._load(begin, left, bad)
        mapped = None
        if self._has_maps[places].any():
            mapped = MappedStep(self._utterances, step, self._texts, self._labels, layout.fields)
            bad += mapped.run(call, signals)
        out = np.ndarray((end - begin, layout.bands, width), layout.dtype, memory)
        for row, signal in signals.items():
            lengths[row] = self._write(begin + row, signal, out[row])
            if not lengths[row]:
                bad.append(BadRow(row, self._why_unwritten(begin + row, signal)))

        bad_numbers = [one.row for one in bad]
        lengths[bad_numbers] = self._payloads.kernel_rows["kept"][places][bad_numbers]
        if (needed := layout.width(int(lengths.max()))) < width:  # the audio was shorter
            _native.narrow_lines(memory, len(out) * layout.bands, width * size, needed * size)
        texts = {name: values[places] for name, values in self._texts.items()}
        batch = layout.fields.values(rows, texts, self._labels.of(places), lengths, bad_numbers)
        batch.update(layout.signal_fields(memory, len(out), needed))
        if "attention_mask" in batch:
            batch["attention_mask"] = layout.fields.attention_mask(
                rows, lengths, needed, mask_memory
            )
        if mapped:
            batch.update(mapped.new_fields(bad_numbers))
        counted = rows.real
        counted[bad_numbers] = False
        used = sum(map(layout.frames_in, lengths[counted].tolist()))
        return Filled(batch, used, len(out) * layout.frames_in(needed), bad)

    def _load(self, begin: int, rows: Sequence[int], bad: list[BadRow]) -> dict[int, np.ndarray]:
        """The mels or samples of these rows of a step. Those that fail are added to `bad`."""

        def load(row: int) -> np.ndarray | None:
            try:
                return self._payloads.load(self._ranges, begin + row)
            except UnusableAudio as error:
                bad.append(BadRow(row, str(error)))
                return None

        loaded = zip(rows, for_each(load, rows), strict=True)
        return {row: signal for row, signal in loaded if signal is not None}

    def _write(self, place: int, signal: np.ndarray, out: np.ndarray) -> int:
        _, kept, _, treatment, seed = self._payloads.kernel_rows[place].item()
        length = self._layout.treatments[treatment].write(signal, seed, kept, out)
        if not length:
            out[...] = 0
        return length

    def _why_unwritten(self, place: int, signal: np.ndarray) -> str:
        short = signal.shape[-1] < (400 if signal.ndim == 1 and self._layout.bands > 1 else 1)
        cause = (
            "is shorter than one frame" if short else "holds NaN, infinity, or too large a value"
        )
        if self._has_maps[place]:
            return (
                f"{self._utterances.describe(place)}: once mapped, it {cause}. Fix it or the map."
            )
        return f"{self._utterances.describe(place)}: it {cause}. Fix the file or its row."
