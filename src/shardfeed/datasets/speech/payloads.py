"""Which bytes each row needs, and how the kernel or Python turns them into mels or samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardfeed import _native, audio
from shardfeed._errors import DataError
from shardfeed.audio.decoding import DURATION_SLACK, libraries
from shardfeed.datasets.speech.rows import UtteranceRows, UtteranceSource
from shardfeed.formats.speech.locations import LOOSE
from shardfeed.formats.speech.payload import Payload, advised
from shardfeed.order.seeds import stream_seeds
from shardfeed.storage.files import TO_THE_END, Extents, File, LooseFile
from shardfeed.storage.reading import FileSet

# The structs SpeechRow and ClipToDecode of native/speech/batch.h.
_ROW_FIELDS = ("layout", "kept", "counted", "treatment", "mask_seed")
_ROW = np.dtype([(name, np.int64) for name in _ROW_FIELDS])
_CLIP_FIELDS = ("start", "duration", "channel", "longest", "rate", "recording_size", "level")
_CLIP = np.dtype([(name, np.float64) for name in _CLIP_FIELDS])

_SHORT_RECORDING = 1 << 20  # bytes: a segment of a larger one is read without the rest


class PayloadFiles:
    """The files of a batcher's families and of their noise, as one `FileSet`."""

    def __init__(self, families: Sequence[UtteranceSource]) -> None:
        noises = [family.settings.augmentation.noise for family in families]
        corpora = [f.corpus for f in families] + [noise.corpus for noise in noises if noise]
        payloads = dict.fromkeys(corpus.payload for corpus in corpora)
        files: dict[File, int] = {}
        self.numbers = {  # each ends with LOOSE, which is -1, so that this maps to itself
            payload: np.array([*(files.setdefault(f, len(files)) for f in payload.archives), LOOSE])
            for payload in payloads
        }
        stores = {id(store): store for payload in payloads for store in payload.loose_stores}
        self.set = FileSet([*files], [*stores.values()])
        self.noisy = any(noises)
        self.decodes = any(family.settings.decodes for family in families)


class RowPayloads:
    """The payloads of some rows. Each row has one range, and a second if any source has noise."""

    def __init__(self, files: PayloadFiles, utterances: UtteranceRows, read: bool) -> None:
        self._files, self.utterances = files, utterances
        self._stride = 1 + files.noisy
        count = len(utterances) * self._stride if read else 0
        self._loose: list[File | LooseFile] = []
        file, offset, size = np.zeros((3, count), np.int64)
        self.extents = Extents(file, offset, size, self._loose)
        self._clips = np.zeros(count if files.decodes else 0, _CLIP)
        self._noise_rows = np.zeros(len(utterances), np.int64)
        self.kernel_rows = np.zeros(len(utterances), _ROW)
        self.kernel_rows["layout"] = _native.LEFT_TO_PYTHON
        self.kernel_rows["treatment"] = utterances.families
        for family, places, rows in utterances.groups:
            self.kernel_rows["kept"][places] = family.settings.values_in(utterances.frames[places])
            if family.settings.augmentation.time_masks or family.settings.augmentation.band_masks:
                seeds = utterances.rows.seeds[places]
                self.kernel_rows["mask_seed"][places] = stream_seeds(seeds, "masks")
            if read:
                self._locate(family, places, rows)

    def for_kernel(
        self, ranges: _native.Ranges, treatments: tuple[_native.Treatment, ...], left: np.ndarray
    ) -> _native.SpeechRows:
        """The rows as the kernel takes them. It leaves those to Python where `left` is true."""
        rows = self.kernel_rows.copy()
        rows["counted"] = rows["kept"] * self.utterances.rows.real
        rows["layout"][left], rows["counted"][left] = _native.LEFT_TO_PYTHON, 0
        clips = _as_columns(self._clips) if len(self._clips) else None
        decoders = None if clips is None else libraries()
        noisy = self._files.noisy and len(ranges) > 0
        return _native.SpeechRows(ranges, _as_columns(rows), noisy, treatments, decoders, clips)

    def load(self, ranges: _native.Ranges, place: int) -> np.ndarray | str:
        """A row's stored mel, or its samples with speed and noise, as a writable float32 array.

        For bad audio it is the message, which names the file, the cause and the remedy.
        """
        (corpus, settings, *_), row = self.utterances[place]
        first = place * self._stride
        if not settings.decodes:
            return _stored_mel(
                ranges.read(first), self.kernel_rows["layout"][place], settings.bands
            )
        try:
            samples = self._decode(ranges, first, corpus.payload, row)
        except audio.AudioError as error:
            return f"{self.utterances.describe(place)}: {advised(error)}"
        if (noise := settings.augmentation.noise) and (level := self._clips["level"][first + 1]):
            payload, row = noise.corpus.payload, int(self._noise_rows[place])
            try:
                _native.add_noise(samples, self._decode(ranges, first + 1, payload, row), level)
            except audio.AudioError as error:
                return f"{payload.path(row)}, drawn as noise: {error}. Fix the file or its row."
        return samples

    def _decode(self, ranges: _native.Ranges, number: int, payload: Any, row: int) -> np.ndarray:
        start, duration, channel, longest, rate, recording_size, _ = self._clips[number].item()
        try:
            content = b"" if recording_size else ranges.read(number)
        except DataError:
            payload.clip(row)  # a loose file that is absent is a bad sample, and this says so
            raise
        payload.check_measured(row)
        return audio.decode(
            content or payload.clip(row).encoded,
            rate,
            start=start,
            duration=None if duration < 0 else duration,
            channel=int(channel),
            longest=longest,
        )

    def _locate(self, family: UtteranceSource, places: np.ndarray, rows: np.ndarray) -> None:
        payload: Any = family.corpus.payload
        settings, numbers = family.settings, places * self._stride
        self._add_ranges(numbers, payload, rows)
        if self._files.noisy:  # an empty range, unless there is noise for it
            self.extents.file[numbers + 1] = self.extents.file[numbers]
        if not settings.decodes:
            self.kernel_rows["layout"][places] = payload.layouts(rows)
            return
        self.kernel_rows["layout"][places] = _native.ENCODED_AUDIO
        seconds, speeds = payload.seconds(rows), self.utterances.speeds[places]
        rate = settings.sample_rate / speeds  # played at the sample rate, this changes the speed
        self._add_clips(numbers, payload.parts(rows), seconds + DURATION_SLACK, rate, 0)
        if noise := settings.augmentation.noise:
            seeds = self.utterances.rows.seeds[places]
            drawn = noise.draw(seconds / speeds + DURATION_SLACK, seeds)
            self._noise_rows[places] = drawn.rows
            rows, start, duration, level = (values[drawn.level > 0] for values in drawn)
            numbers, payload = numbers[drawn.level > 0] + 1, noise.corpus.payload
            own_start, _, channel = payload.parts(rows)
            self._add_ranges(numbers, payload, rows)
            part = own_start + start, duration, channel
            self._add_clips(numbers, part, np.inf, settings.sample_rate, level)

    def _add_ranges(self, numbers: np.ndarray, payload: Payload, rows: np.ndarray) -> None:
        """Make the ranges with these numbers the bytes of these rows of `payload`."""
        archive, self.extents.offset[numbers], self.extents.size[numbers], _ = payload.extents(rows)
        file = self._files.numbers[payload][archive]
        if payload.has_loose and len(places := np.flatnonzero(file == LOOSE)):
            file[places] = len(self._files.set.files) + len(self._loose) + np.arange(len(places))
            self._loose += payload.loose_files(rows[places])
        self.extents.file[numbers] = file

    def _add_clips(
        self, numbers: np.ndarray, part: Any, longest: Any, rate: Any, level: Any
    ) -> None:
        """Say how to decode those ranges. `part` has their starts, durations and channels."""
        (start, duration, _), size = part, self.extents.size[numbers]
        # A segment that starts at 0 in a file of unknown size is usually all of it.
        is_long = np.where(size == TO_THE_END, start > 0, size > _SHORT_RECORDING)
        recording_size = np.where(is_long & (duration >= 0), size, 0)
        self.extents.size[numbers[recording_size != 0]] = 0
        columns = *part, longest, rate, recording_size, level
        for name, values in zip(_CLIP_FIELDS, columns, strict=True):
            self._clips[name][numbers] = values


def _as_columns(records: np.ndarray) -> np.ndarray:
    return records.view(records.dtype[0]).reshape(len(records), -1)


def _stored_mel(data: bytes, layout: int, bands: int | None) -> np.ndarray:
    values = np.frombuffer(data, f"<f{layout % _native.FRAME_MAJOR}")
    assert bands is not None
    mel = values.reshape((bands, -1), order="F" if layout > _native.FRAME_MAJOR else "C")
    with np.errstate(over="ignore"):  # the kernel reports what is too large
        return mel.astype(np.float32, order="C")
