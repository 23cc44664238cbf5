"""The settings of `Utterances.augment`, and what each row draws from its seed."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import integer, optional_integer, plain
from shardfeed._errors import ConfigError, DataError
from shardfeed.audio import ALL_CHANNELS
from shardfeed.formats.speech.opening import open_corpus
from shardfeed.formats.speech.sources import Reading
from shardfeed.order.seeds import stream_seeds
from shardfeed.storage.paths import Paths, StorageOptions

_MOST_MASKS = 1000


class DrawnAudio(NamedTuple):
    """The noise or the rooms of some rows. Each array has one entry per row."""

    rows: np.ndarray  # of their corpus
    start: np.ndarray  # with the next two, as in `StoredAudio.parts`
    duration: np.ndarray
    channel: np.ndarray
    level: np.ndarray  # 0 for a row that gets none. That of noise is its RMS over the speech's.


class Recordings:
    """Recordings of noise, or with no `snr` impulse responses, for a `share` of the rows."""

    def __init__(
        self,
        paths: Paths,
        share: object,
        options: StorageOptions | None,
        snr: tuple[float, float] | None = None,
    ) -> None:
        self.name = name = "noise" if snr else "rir"
        self._snr, self._share = snr, _number(f"{name}_share", share, 0, 1)
        # A stretch that is drawn from an overstated duration could lie past the file's end.
        reading = Reading(transcripts=False, durations="measure", options=options)
        try:
            self.corpus = corpus = open_corpus(paths, reading)
        except ConfigError as error:
            raise ConfigError(
                f"Cannot open {name}=. {error} It takes none of the arguments of sf.utterances: "
                f"give {name}= the files to use, or a manifest of them."
            ) from None
        rows = np.arange(len(corpus))
        self._usable = rows[(corpus.payload.frames(rows) > 0) & ~corpus.table.marked(rows)]
        if corpus.payload.bands is not None or not len(self._usable):
            raise DataError(f"{corpus.table.name} holds no audio. Give {name}= recordings.")

    def draw(self, seconds: np.ndarray, seeds: np.ndarray) -> DrawnAudio:
        """A recording for speech of each length. Noise that is shorter is repeated when added."""
        payload: Any = self.corpus.payload
        rows = self._usable[stream_seeds(seeds, f"{self.name} recording") % len(self._usable)]
        start, duration, channel = payload.parts(rows)
        is_drawn = _uniform(seeds, f"{self.name} share") < self._share
        if self._snr is None:  # the mean of several microphones' responses would be that of none
            channel = np.where(channel == ALL_CHANNELS, 0, channel)
            return DrawnAudio(rows, start, duration, channel, is_drawn)
        available = payload.seconds(rows)
        start = start + _uniform(seeds, "noise start") * np.maximum(available - seconds, 0)
        level = _amplitudes(-_between(self._snr, seeds, "noise snr")) * is_drawn
        return DrawnAudio(rows, start, np.minimum(available, seconds), channel, level)


@dataclass(frozen=True, eq=False)
class Augmentation:
    """What is done to each utterance, by default nothing. See `Utterances.augment`."""

    speeds: tuple[float, ...] = ()
    rooms: Recordings | None = None
    noise: Recordings | None = None
    gain: tuple[float, float] | None = None  # in dB
    time_masks: int = 0
    time_mask_share: float = 0.0
    band_masks: int = 0
    band_mask_width: int | None = None

    def with_speeds(self, speeds: object) -> "Augmentation":
        values = [*speeds] if isinstance(speeds, Iterable) else []
        if not values:
            raise ConfigError(f"speeds must be like (0.9, 1, 1.1), not {speeds!r}.")
        return replace(self, speeds=tuple(_number("A speed", one, 0.25, 4) for one in values))

    def with_noise(
        self, paths: Paths, snr: object, share: object, options: StorageOptions | None
    ) -> "Augmentation":
        return replace(self, noise=Recordings(paths, share, options, _decibels("snr", snr, 200)))

    def with_rooms(
        self, paths: Paths, share: object, options: StorageOptions | None
    ) -> "Augmentation":
        return replace(self, rooms=Recordings(paths, share, options))

    def with_gain(self, gain: object) -> "Augmentation":
        return replace(self, gain=_decibels("gain", gain, 100))

    def with_masks(
        self, times: object, time_share: object, bands: object, band_width: object
    ) -> "Augmentation":
        masked = self
        time_share = _number("time_mask_share", time_share, 0, 1)
        band_width = optional_integer("band_mask_width", band_width)
        if times := integer("time_masks", times, 0, _MOST_MASKS):
            masked = replace(masked, time_masks=times, time_mask_share=time_share)
        if bands := integer("band_masks", bands, 0, _MOST_MASKS):
            masked = replace(masked, band_masks=bands, band_mask_width=band_width)
        return masked

    def gains(self, seeds: np.ndarray) -> np.ndarray | float:
        """The factor by which each row's samples are multiplied."""
        return _amplitudes(_between(self.gain, seeds, "gain")) if self.gain else 1.0


def _uniform(seeds: np.ndarray, stream: str) -> np.ndarray:
    """A float from 0 up to 1 for each seed."""
    return (stream_seeds(seeds, stream) >> 10) / 2**53


def _between(bounds: tuple[float, float], seeds: np.ndarray, stream: str) -> np.ndarray:
    return bounds[0] + _uniform(seeds, stream) * (bounds[1] - bounds[0])


def _amplitudes(decibels: np.ndarray) -> np.ndarray:
    """As float32, because the last digit of a power can differ between machines."""
    return (10 ** (decibels / 20)).astype(np.float32)


def _decibels(name: str, given: object, most: float) -> tuple[float, float]:
    bounds = [*given] if isinstance(given, Iterable) else [given, given]
    if len(bounds) != 2:
        raise ConfigError(f"{name} must be (lowest, highest) in dB, not {given!r}.")
    low = _number(name, bounds[0], -100, most)
    return low, _number(f"The second value of {name}", bounds[1], low, most)


def _number(name: str, value: object, low: float, high: float) -> float:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        raise ConfigError(f"{name} must be from {low:g} to {high:g}, not {value}.")
    return float(value)
