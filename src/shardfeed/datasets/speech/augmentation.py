"""The settings of `Utterances.augment`, and what each row draws from its seed."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import integer, optional_integer, plain
from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.opening import open_corpus
from shardfeed.formats.speech.sources import Reading
from shardfeed.order.seeds import stream_seeds
from shardfeed.storage.paths import Paths, StorageOptions

_MOST_MASKS = 1000


class NoiseDraws(NamedTuple):
    """The noise of some rows. Each array has one entry per row."""

    rows: np.ndarray  # of the noise corpus
    start: np.ndarray  # in seconds, from the start of that row's audio
    duration: np.ndarray
    level: np.ndarray  # its RMS over that of the speech; 0 for a row that gets no noise


@dataclass(frozen=True, eq=False)
class Noise:
    """Recordings to add to speech."""

    corpus: SpeechCorpus
    snr: tuple[float, float]  # in dB
    share: float  # of the rows

    def draw(self, seconds: np.ndarray, seeds: np.ndarray) -> NoiseDraws:
        """A stretch of noise for speech of each length. A shorter one is repeated when added."""
        payload: Any = self.corpus.payload
        rows = self.usable[stream_seeds(seeds, "noise recording") % len(self.usable)]
        available = payload.seconds(rows)
        start = _uniform(seeds, "noise start") * np.maximum(available - seconds, 0)
        low, high = self.snr
        level = 10 ** ((low + _uniform(seeds, "noise snr") * (high - low)) / -20)
        level *= _uniform(seeds, "noise share") < self.share
        # The last digit of a power can differ between machines.
        return NoiseDraws(rows, start, np.minimum(available, seconds), level.astype(np.float32))

    @cached_property
    def usable(self) -> np.ndarray:
        rows = np.arange(len(self.corpus))
        return rows[(self.corpus.payload.frames(rows) > 0) & ~self.corpus.table.marked(rows)]


@dataclass(frozen=True, eq=False)
class Augmentation:
    """What is done to each utterance, by default nothing. See `Utterances.augment`."""

    speeds: tuple[float, ...] = ()
    noise: Noise | None = None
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
        bounds = [*snr] if isinstance(snr, Iterable) else [snr, snr]
        if len(bounds) != 2:
            raise ConfigError(f"snr must be (lowest, highest) in dB, not {snr!r}.")
        low = _number("snr", bounds[0], -100, 200)
        high = _number("The second value of snr", bounds[1], low, 200)
        share = _number("noise_share", share, 0, 1)
        # A stretch that is drawn from an overstated duration could lie past the file's end.
        reading = Reading(transcripts=False, durations="measure", options=options)
        try:
            corpus = open_corpus(paths, reading)
        except ConfigError as error:
            raise ConfigError(
                f"Cannot open noise=. {error} Noise takes none of the arguments of sf.utterances: "
                "give noise= the files to use, or a manifest of them."
            ) from None
        noise = Noise(corpus, (low, high), share)
        if corpus.payload.bands is not None or not len(noise.usable):
            raise DataError(f"{corpus.table.name} holds no audio. Give noise= recordings of noise.")
        return replace(self, noise=noise)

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


def _uniform(seeds: np.ndarray, stream: str) -> np.ndarray:
    """A float from 0 up to 1 for each seed."""
    return (stream_seeds(seeds, stream) >> 10) / 2**53


def _number(name: str, value: object, low: float, high: float) -> float:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        raise ConfigError(f"{name} must be from {low:g} to {high:g}, not {value}.")
    return float(value)
