"""Audio -> log-mel features, by the recipes of Whisper and NeMo."""

import functools
import re
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardfeed._checks import import_extra

RATE = 16_000
HOP = 160

_WINDOW = 400
_WHISPER_SAMPLES = 30 * RATE
_BLOCK = 256  # frames at a time: they stay in the cache, and an hour of audio needs no more memory
_UNKNOWN_LENGTH = 2**31 - 2**20  # writers that cannot seek leave a huge number in the header


class Recipe(NamedTuple):
    bands: int  # by default
    normalize: str


RECIPES = {
    "whisper": Recipe(80, "whisper"),
    "nemo": Recipe(80, "nemo"),
    "cohere": Recipe(128, "nemo"),
}


def decode(stream: BinaryIO, offset: float | None, duration: float | None) -> np.ndarray:
    """Mono float32 samples at 16 kHz, or a `ValueError` that gives the cause.

    Without an `offset`, a `duration` cuts only a file that is clearly longer, as it is rounded.
    """
    soundfile, soxr = import_extra("soundfile", "audio"), import_extra("soxr", "audio")
    try:
        with soundfile.SoundFile(stream) as audio:
            rate = audio.samplerate
            _check_whole(audio.extra_info)
            start, count = round((offset or 0) * rate), audio.frames
            if start and start >= audio.frames:
                raise ValueError(f"its offset, {offset} s, is past its end at {count / rate:.2f} s")
            if duration and (offset is not None or count / rate > duration + 0.5):
                count = round(duration * rate)
            if start:
                audio.seek(start)
            samples = _read_mono(audio, count)
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise ValueError(f"it cannot be decoded ({cause})") from None
    if not np.isfinite(samples).all():
        raise ValueError("it holds samples that are NaN or infinite")
    if rate != RATE:
        samples = soxr.resample(samples, rate, RATE)
    if len(samples) < HOP:
        raise ValueError("it is empty, or shorter than one frame of 10 ms")
    return samples


def _check_whole(log: str) -> None:
    """libsndfile decodes what there is of a file that is cut short, and only notes it."""
    if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:
        raise ValueError("it is cut short: it ends inside an Ogg page")
    found = re.search(r"^\s*(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    if found and int(found[2]) + 64 < int(found[1]) < _UNKNOWN_LENGTH:
        raise ValueError(f"it is cut short: {int(found[2]):,} of {int(found[1]):,} bytes are there")


def _read_mono(audio: Any, count: int) -> np.ndarray:
    """Up to `count` samples. Headers overstate, so no memory is taken on their word."""
    blocks = [np.zeros(0, np.float32)]
    while count > 0 and len(block := audio.read(min(count, 1 << 22), "float32", always_2d=True)):
        count -= len(block)
        blocks.append(sum(block.T[1:], block[:, 0]) / np.float32(audio.channels))
    return np.concatenate(blocks)


def log_mel(samples: np.ndarray, features: str, bands: int, dtype: str) -> np.ndarray:
    """`[bands, len(samples) // 160]`, not normalised."""
    whisper = features == "whisper"
    if whisper:
        # Whisper fills a clip up to 30 s with silence before it reflects the edges.
        silence = min(max(_WHISPER_SAMPLES - len(samples), 0), _WINDOW)
        padded = np.pad(np.pad(samples, (0, silence)), _WINDOW // 2, "reflect")
    else:
        padded = np.pad(samples, _WINDOW // 2)
        padded[_WINDOW // 2 + 1 : -_WINDOW // 2] -= np.float32(0.97) * samples[:-1]
    # Where the window lies in a longer FFT changes the phases only.
    size = _WINDOW if whisper else 512
    window = _window(whisper, size)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::HOP][: len(samples) // HOP]
    windowed = np.zeros((_BLOCK, size), np.float32)
    mel = np.empty((bands, len(frames)), dtype)
    for start in range(0, len(frames), _BLOCK):
        block = frames[start : start + _BLOCK]
        np.multiply(block, window, out=windowed[: len(block), :_WINDOW])
        parts = np.fft.rfft(windowed[: len(block)], norm="forward").astype(np.complex64, copy=False)
        power = parts.real**2 + parts.imag**2
        energy = _filters(bands, size) @ power.T
        logs = np.log10(np.maximum(energy, 1e-10)) if whisper else np.log(energy + 2.0**-24)
        mel[:, start : start + _BLOCK] = logs
    return mel


@functools.cache
def _window(periodic: bool, size: int) -> np.ndarray:
    """Hann's, times the `size` by which the FFT divides: unscaled, NumPy's works in float64."""
    return np.asarray(size * np.hanning(_WINDOW + periodic)[:_WINDOW], np.float32)


@functools.cache
def _filters(bands: int, size: int) -> np.ndarray:
    """Slaney's triangles of equal area, `[bands, size // 2 + 1]`, from 0 to 8,000 Hz."""
    step = np.log(6.4) / 27  # the scale is linear up to 1,000 Hz, which is 15, and then logarithmic
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(size, 1 / RATE)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low), np.float32)
