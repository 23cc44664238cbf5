"""The log-mel recipes of Whisper, NeMo and Kaldi: their windows and filters, for the kernel."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native

RATE = 16_000  # of the audio that every recipe takes
FRAMES_PER_SECOND = 100
MOST_BANDS = 512
# In the order of Normalization::Kind in native/speech/normalize.h.
NORMALIZATIONS = ("none", "per_bin", "nemo", "whisper", "global", "wav2vec2", "w2v-bert")

_HOP = RATE // FRAMES_PER_SECOND
_WINDOW = 400
_MOST_ROUNDING = 0.02  # of a stored value, in deviations of its band


class FeatureRecipe(NamedTuple):
    """A value of `features=`: how the kernel computes it, and its defaults."""

    style: str
    bands: int
    normalize: str
    dither: float = 0.0


FEATURES = {
    "whisper": FeatureRecipe("whisper", 80, "whisper"),
    "nemo": FeatureRecipe("nemo", 80, "nemo"),
    "cohere": FeatureRecipe("nemo", 128, "nemo", dither=1e-5),
    "kaldi": FeatureRecipe("kaldi", 80, "none"),
    "w2v-bert": FeatureRecipe("kaldi", 80, "w2v-bert"),
}


def log_mel(
    samples: np.ndarray, features: str, bands: int, dtype: DTypeLike = "float32"
) -> np.ndarray:
    """`[bands, frames]` of 16 kHz samples, not normalised.

    It stays float32 if `dtype` is too coarse for it. NeMo's normalisation divides each band by its
    deviation, which magnifies the rounding of a band that hardly varies, as in telephone audio.
    """
    mel = kernel(features, bands)(samples).reshape(bands, -1)
    if not mel.size:
        raise _native.AudioError("it is shorter than one frame")
    rounded = mel.astype(dtype, copy=False)
    if FEATURES[features].normalize in ("nemo", "w2v-bert") and rounded is not mel:
        error = np.abs(rounded - mel).max(axis=1)
        if (error > _MOST_ROUNDING * mel.std(axis=1)).any():
            return mel
    return rounded


def planned_frames(seconds: np.ndarray, features: str | None, rate: int = RATE) -> np.ndarray:
    """The frames of 10 ms that audio of these lengths takes in a batch, as int64.

    A waveform's last frame may be partly filled. Features have only whole ones.
    """
    samples = np.floor(np.asarray(seconds, np.float64) * rate + 0.5).astype(np.int64)
    if features is None:
        return -(-samples * FRAMES_PER_SECOND // rate)
    if FEATURES[features].style == "kaldi":  # its windows lie wholly inside the audio
        return np.maximum(0, (samples - _WINDOW) // _HOP + 1)
    return samples // _HOP


@functools.cache
def kernel(features: str, bands: int, dither: float | None = None) -> _native.LogMel:
    style, _, _, usual = FEATURES[features]
    dither = usual if dither is None else dither
    if style == "whisper":  # Hann's window, periodic
        window, filters = np.hanning(_WINDOW + 1)[:-1], _slaney_filters(bands, _WINDOW)
    elif style == "nemo":
        window, filters = np.hanning(_WINDOW), _slaney_filters(bands, 512)
    else:  # Povey's window. Kaldi takes samples on the scale of 16-bit integers.
        window, filters = 32768 * np.hanning(_WINDOW) ** 0.85, _kaldi_filters(bands, 512)
    return _native.LogMel(style, window.astype(np.float32), filters.astype(np.float32), dither)


def _slaney_filters(bands: int, size: int) -> np.ndarray:
    """Triangles of equal area, `[bands, size // 2 + 1]`, from 0 to 8,000 Hz."""
    step = np.log(6.4) / 27  # the scale is linear up to 1,000 Hz, which is 15, and then logarithmic
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    areas = (edges[2:] - edges[:-2])[:, None] / 2
    return _triangles(edges, np.fft.rfftfreq(size, 1 / RATE)) / areas


def _kaldi_filters(bands: int, size: int) -> np.ndarray:
    """Triangles of equal height and width on HTK's mel scale, from 20 to 8,000 Hz."""
    mels = np.log1p(np.fft.rfftfreq(size, 1 / RATE) / 700)
    return _triangles(np.linspace(np.log1p(20 / 700), mels[-1], bands + 2), mels)


def _triangles(edges: np.ndarray, points: np.ndarray) -> np.ndarray:
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    return np.maximum(0, np.minimum((points - low) / (peak - low), (high - points) / (high - peak)))
