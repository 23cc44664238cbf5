"""Which bytes each row needs, and how the kernel or Python turns them into mels or samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardfeed import _native, audio
from shardfeed._errors import DataError
from shardfeed.audio.decoding import DURATION_SLACK, libraries
from shardfeed.audio.features import FRAMES_PER_SECOND
from shardfeed.datasets.speech.augmentation import Recordings
from shardfeed.datasets.speech.rows import UtteranceRows, UtteranceSource
from shardfeed.formats.speech.locations import LOOSE
from shardfeed.formats.speech.payload import Payload, advised
from shardfeed.order.seeds import stream_seeds
from shardfeed.storage.files import TO_THE_END, Extents, File, LooseFile
from shardfeed.storage.reading import FileSet

# The structs SpeechClip and AudioToDecode of native/speech/batch.h, and the ranges of a clip.
_CLIP = np.dtype(
    [(name, np.int64) for name in ("layout", "kept", "counted", "treatment", "mask_seed")]
)
_AUDIO_FIELDS = ("start", "duration", "channel", "longest", "rate", "recording_size", "level")
_AUDIO = np.dtype([(name, np.float64) for name in _AUDIO_FIELDS])
_NOISE, _ROOM = 1, 2

_SHORT_RECORDING = 1 << 20  # bytes: a segment of a larger one is read without the rest
_LONG_SECONDS = 60  # about as much, in FLAC
_ROUNDING = 1 / 8000  # seconds: a change of speed must not leave a crop a sample short


class PayloadFiles:
    """The files of a batcher's families and of their noise and rooms, as one `FileSet`."""

    def __init__(self, families: Sequence[UtteranceSource]) -> None:
        added = [one for family in families for one in _added(family).items()]
        corpora = [f.corpus for f in families] + [recordings.corpus for _, recordings in added]
        payloads = dict.fromkeys(corpus.payload for corpus in corpora)
        files: dict[File, int] = {}
        self.numbers = {  # each ends with LOOSE, which is -1, so that this maps to itself
            payload: np.array([*(files.setdefault(f, len(files)) for f in payload.archives), LOOSE])
            for payload in payloads
        }
        stores = {id(store): store for payload in payloads for store in payload.loose_stores}
        self.set = FileSet([*files], [*stores.values()])
        self.stride = 1 + max((which for which, _ in added), default=0)  # the ranges of a clip
        self.decodes = any(family.settings.decodes for family in families)


class RowPayloads:
    """The payloads of some clips. Each has a range, and more if any source has noise or rooms."""

    def __init__(self, files: PayloadFiles, utterances: UtteranceRows, read: bool) -> None:
        self._files, self.utterances = files, utterances
        count = len(utterances) * files.stride if read else 0
        self._loose: list[File | LooseFile] = []
        # `_rows` has each range's row in its corpus.
        file, offset, size, self._rows = np.zeros((4, count), np.int64)
        self.extents = Extents(file, offset, size, self._loose)
        self._audio = np.zeros(count if files.decodes else 0, _AUDIO)
        self.kernel_rows = np.zeros(len(utterances), _CLIP)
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
        self,
        ranges: _native.Ranges,
        treatments: tuple[_native.Treatment, ...],
        left: np.ndarray,
        starts: np.ndarray,
    ) -> _native.SpeechRows:
        """The clips as the kernel takes them. It leaves those to Python where `left` is true.

        Row i of the batches is the clips from `starts[i]` up to `starts[i + 1]`.
        """
        clips = self.kernel_rows.copy()
        clips["counted"] = clips["kept"] * self.utterances.rows.real
        clips["layout"][left], clips["counted"][left] = _native.LEFT_TO_PYTHON, 0
        decoding = (libraries(), _as_columns(self._audio)) if len(self._audio) else (None, None)
        table, stride = _as_columns(clips), self._files.stride
        return _native.SpeechRows(ranges, table, starts, stride, treatments, *decoding)

    def load(self, ranges: _native.Ranges, place: int) -> np.ndarray | str:
        """A clip's stored mel, or its augmented samples, as a writable float32 array.

        For bad audio it is the message, which names the file, the cause and the remedy.
        """
        family, first = self.utterances[place][0], place * self._files.stride
        if not family.settings.decodes:
            layout = self.kernel_rows["layout"][place]
            return _stored_mel(ranges.read(first), layout, family.settings.bands)
        try:
            samples = self._decode(ranges, first, family.corpus.payload)
        except audio.AudioError as error:
            return f"{self.utterances.describe(place)}: {advised(error)}"
        levels = self._audio["level"][first:]
        for which, recordings in _added(family).items():
            payload = recordings.corpus.payload
            try:
                if levels[which] and which == _ROOM:
                    _native.add_room(samples, self._decode(ranges, first + which, payload))
                elif levels[which]:
                    noise = self._decode(ranges, first + which, payload)
                    _native.add_noise(samples, noise, levels[which])
            except audio.AudioError as error:
                path = payload.path(self._rows[first + which])
                return f"{path}, drawn as {recordings.name}: {error}. Fix the file or its row."
        samples *= np.float32(levels[0])
        return samples

    def _decode(self, ranges: _native.Ranges, number: int, payload: Any) -> np.ndarray:
        start, duration, channel, longest, rate, recording_size, _ = self._audio[number].item()
        row = int(self._rows[number])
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
        settings, numbers = family.settings, places * self._files.stride
        self._add_ranges(numbers, payload, rows)
        for which in range(1, self._files.stride):  # empty, unless something is drawn for it
            self.extents.file[numbers + which] = self.extents.file[numbers]
        if not settings.decodes:
            self.kernel_rows["layout"][places] = payload.layouts(rows)
            return
        self.kernel_rows["layout"][places] = _native.ENCODED_AUDIO
        seeds, speeds = self.utterances.rows.seeds[places], self.utterances.speeds[places]
        seconds, (start, duration, channel) = payload.seconds(rows), payload.parts(rows)
        rate = settings.sample_rate / speeds  # played at the sample rate, this changes the speed
        is_long = None
        if settings.crop:
            wanted = settings.crop * speeds + _ROUNDING * (speeds != 1)
            start = start + self.utterances.crop_starts[places] / FRAMES_PER_SECOND
            duration, is_long = (
                np.where(seconds > wanted, wanted, duration),
                seconds > _LONG_SECONDS,
            )
            seconds = np.minimum(seconds, wanted)
        part, gains = (start, duration, channel), settings.augmentation.gains(seeds)
        self._add_audio(numbers, part, seconds + DURATION_SLACK, rate, gains, is_long)
        for which, recordings in _added(family).items():
            drawn = recordings.draw(seconds / speeds + DURATION_SLACK, seeds)
            rows, start, duration, channel, level = (one[drawn.level > 0] for one in drawn)
            own = numbers[drawn.level > 0] + which
            self._add_ranges(own, recordings.corpus.payload, rows)
            self._add_audio(own, (start, duration, channel), np.inf, settings.sample_rate, level)

    def _add_ranges(self, numbers: np.ndarray, payload: Payload, rows: np.ndarray) -> None:
        """Make the ranges with these numbers the bytes of these rows of `payload`."""
        archive, self.extents.offset[numbers], self.extents.size[numbers], _ = payload.extents(rows)
        file = self._files.numbers[payload][archive]
        if payload.has_loose and len(places := np.flatnonzero(file == LOOSE)):
            file[places] = len(self._files.set.files) + len(self._loose) + np.arange(len(places))
            self._loose += payload.loose_files(rows[places])
        self.extents.file[numbers], self._rows[numbers] = file, rows

    def _add_audio(
        self,
        numbers: np.ndarray,
        part: Any,
        longest: Any,
        rate: Any,
        level: Any,
        is_long: Any = None,
    ) -> None:
        """Say how to decode those ranges. `part` has their starts, durations and channels.

        `is_long` is a guess for files of unknown size: whether to read only what the decoder needs.
        """
        (start, duration, _), size = part, self.extents.size[numbers]
        is_long = start > 0 if is_long is None else is_long  # from 0, a segment is usually all
        is_long = np.where(size == TO_THE_END, is_long, size > _SHORT_RECORDING)
        recording_size = np.where(is_long & (duration >= 0), size, 0)
        self.extents.size[numbers[recording_size != 0]] = 0
        columns = *part, longest, rate, recording_size, level
        for name, values in zip(_AUDIO_FIELDS, columns, strict=True):
            self._audio[name][numbers] = values


def _added(family: UtteranceSource) -> dict[int, Recordings]:
    """A family's rooms and noise, in the order in which they apply, by their ranges."""
    both = {_ROOM: family.settings.augmentation.rooms, _NOISE: family.settings.augmentation.noise}
    return {which: recordings for which, recordings in both.items() if recordings}


def _as_columns(records: np.ndarray) -> np.ndarray:
    return records.view(records.dtype[0]).reshape(len(records), -1)


def _stored_mel(data: bytes, layout: int, bands: int | None) -> np.ndarray:
    values = np.frombuffer(data, f"<f{layout % _native.FRAME_MAJOR}")
    assert bands is not None
    mel = values.reshape((bands, -1), order="F" if layout > _native.FRAME_MAJOR else "C")
    with np.errstate(over="ignore"):  # the kernel reports what is too large
        return mel.astype(np.float32, order="C")
