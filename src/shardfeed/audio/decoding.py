"""From an audio file's bytes to samples: libsndfile where it is right, and else FFmpeg."""

import ctypes
import functools
import math
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._checks import import_extra
from shardfeed.audio import ffmpeg
from shardfeed.audio.encoded import Encoded, byte_reader
from shardfeed.audio.features import RATE

# A `ValueError` whose text is a clause, such as "it is cut short". Callers add file and remedy.
AudioError = _native.AudioError

# How many seconds a file may outlast its manifest's duration: 0.05 for rounding to one decimal,
# and the rest for the samples that MP3 and AAC encoders add.
DURATION_SLACK = 0.2


class AudioInfo(NamedTuple):
    """What an audio file holds."""

    rate: int
    channels: int
    samples: int  # per channel

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


def probe(source: Encoded | bytes) -> AudioInfo:
    """A file's true length: from its header if that can be trusted, and else by counting."""
    read, size = byte_reader(source, all_needed=False)
    try:
        return AudioInfo(*libraries().probe(read, size))
    except _native.UnsupportedAudio as reason:
        return AudioInfo(*ffmpeg.probe(read, size, str(reason)))


def decode(
    source: Encoded | bytes,
    rate: float = RATE,
    *,
    start: float = 0.0,
    duration: float | None = None,
    channel: int | None = None,
    longest: float = math.inf,
) -> np.ndarray:
    """Mono float32 samples at `rate`, or an `AudioError`.

    Args:
        start: where to begin, in seconds.
        duration: the seconds of a segment, which must lie in the recording. None reads to the end.
        channel: numbered from 0. None gives the mean of all.
        longest: more seconds than this are an error, raised without decoding the rest.
    """
    read, size = byte_reader(source, all_needed=duration is None)
    part = (start, -1 if duration is None else duration, -1 if channel is None else channel)
    try:
        samples, own_rate = libraries().decode(read, size, *part, longest)
    except _native.UnsupportedAudio as reason:
        samples, own_rate = ffmpeg.decode(
            read, size, start, duration, channel, longest + 1, str(reason)
        )
        _native.check_decoded(samples, own_rate, *part[:2], longest)
    if own_rate == rate:
        return samples
    return import_extra("soxr", "audio").resample(samples, own_rate, rate)


@functools.cache
def libraries() -> _native.AudioLibraries:
    """The C libraries inside the soundfile and soxr packages, for threads that have no GIL."""
    soundfile, soxr = import_extra("soundfile", "audio"), import_extra("soxr", "audio")
    ffi, sndfile = soundfile._ffi, soundfile._snd
    extension = getattr(soxr, "soxr_ext", None) or soxr.cysoxr  # the latter before soxr 0.4

    def address_of(name: str) -> int:
        if name.startswith("sf_"):
            return int(ffi.cast("uintptr_t", getattr(sndfile, name)))
        function = getattr(ctypes.CDLL(extension.__file__), name, None)
        return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0

    return _native.AudioLibraries(address_of)
