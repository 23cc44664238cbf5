"""From an audio file's bytes to samples: libsndfile where it is right, and else FFmpeg."""

import ctypes
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._checks import import_extra
from shardfeed.audio import ffmpeg
from shardfeed.audio.features import RATE
from shardfeed.storage.files import File

# A `ValueError` whose text is a clause, such as "it is cut short". Callers add file and remedy.
AudioError = _native.AudioError

# How many seconds a file may outlast its manifest's duration: 0.05 for rounding to one decimal,
# and the rest for the samples that MP3 and AAC encoders add.
DURATION_SLACK = 0.2

ALL_CHANNELS = -1
_SMALL = 1 << 20  # a file up to this size is best read in one go
_MASK_BITS = 53  # the kernel takes a channel's code as a float64


class AudioFile(NamedTuple):
    """An audio file: a whole file, or a byte range of one, such as a tar's member."""

    file: File
    offset: int = 0
    size: int | None = None  # by default, to the file's end


class AudioInfo(NamedTuple):
    """What an audio file holds."""

    rate: int
    channels: int
    samples: int  # per channel

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


def channel_code(channels: Iterable[int]) -> int:
    """The one number that stands for some channels: that of a single one, or minus a bit mask."""
    chosen = {*channels}
    if not chosen or min(chosen) < 0 or (len(chosen) > 1 and max(chosen) >= _MASK_BITS):
        raise AudioError(
            f"its channels are {sorted(chosen)}, and not one channel or several of the first "
            f"{_MASK_BITS}, numbered from 0"
        )
    return min(chosen) if len(chosen) == 1 else -sum(1 << channel for channel in chosen)


def probe(source: AudioFile | bytes) -> AudioInfo:
    """A file's true length: from its header if that can be trusted, and else by counting."""
    read, size = _reader(source, all_needed=False)
    try:
        return AudioInfo(*libraries().probe(read, size))
    except _native.UnsupportedAudio as reason:
        return AudioInfo(*ffmpeg.probe(read, size, str(reason)))


def decode(
    source: AudioFile | bytes,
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
        channel: a `channel_code`; by default all. Several are averaged, but if they cancel each
            other, as when one is wired the other way round, the loudest is taken.
        longest: more seconds than this are an error, raised without decoding the rest.
    """
    read, size = _reader(source, all_needed=duration is None)
    channel = ALL_CHANNELS if channel is None else channel
    part = (start, -1 if duration is None else duration, channel)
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


def _reader(source: AudioFile | bytes, all_needed: bool) -> tuple[ffmpeg.ReadBytes, int]:
    """A function that reads the audio file's bytes, and their number."""
    if isinstance(source, bytes):
        return lambda offset, count: source[offset : offset + count], len(source)
    file, start, size = source
    size = file.size - start if size is None else size
    if all_needed and size <= _SMALL:
        return _reader(file.read(start, size), True)
    return lambda offset, count: file.read(start + offset, count), size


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
