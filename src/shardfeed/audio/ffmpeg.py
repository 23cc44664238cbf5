"""Decodes, through PyAV, what libsndfile cannot read or would read wrongly."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError
from shardfeed._native import AudioError, Mixer

ReadBytes = Callable[[int, int], bytes]  # (offset, size) -> exactly those bytes

# FFmpeg also knows playlists and other formats that name further files or URLs. None is allowed.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,caf,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav,wv"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}

_TIMED = {"aac", "matroska", "mov", "mp3"}  # whose packets' times can be trusted
_GAPPED = {"matroska", "mov"}  # whose packets need not follow each other
_WARM_UP = 1.2  # seconds decoded before a segment, as a packet depends on those before it
_SHORTFALL = 0.2  # seconds by which a header's duration may pass what is decoded
_SHORTEST_GAP = 0.1  # seconds; a recorder's timestamps may jitter by less
_LOWEST_RATE = 1000
_MOST_SAMPLES_PER_BYTE = 100  # a header that states more is not believed


def probe(read: ReadBytes, size: int, reason: str) -> tuple[int, int, int]:
    """The rate, channels and samples. `reason` says why libsndfile was not enough."""
    with _opened(read, size, reason) as stream:
        codec = stream.codec_context
        samples = round((_stated_seconds(stream) or 0) * codec.rate)
        if not 0 < samples <= _MOST_SAMPLES_PER_BYTE * size:
            samples = sum(len(block) for _, block in _blocks(stream, 0))
        return codec.rate, codec.channels, samples


def decode(
    read: ReadBytes,
    size: int,
    start: float,
    duration: float | None,
    channel: int,
    most: float,
    reason: str,
) -> tuple[np.ndarray, int]:
    """Up to `most` seconds of mono float32 samples from `start`, and their rate.

    Recorders of calls leave gaps between packets. With a `duration` those are silence, or the
    segment would take in later words. Without one they are left out, as `probe` leaves them out.
    """
    with _opened(read, size, reason) as stream:
        rate, stated = stream.codec_context.rate, _stated_seconds(stream)
        most = min(most, math.inf if duration is None else duration, 1e9)
        first = round(start * rate)
        last = first + round(min(most, stated - start if stated else math.inf) * rate)
        pieces, end, mixer = [np.zeros(0, np.float32)], 0, Mixer(channel)
        for at, block in _blocks(stream, start, first if duration is None else last):
            if duration is not None:
                pieces.append(np.zeros(max(0, min(at, last) - max(end, first)), np.float32))
            pieces.append(mixer.mix(block[max(0, first - at) : max(0, last - at)]))
            if (end := at + len(block)) >= last:
                break
        else:
            _check_whole(stream, end / rate)
    if mixer.replacement is not None:
        return decode(read, size, start, duration, mixer.replacement, most, reason)
    return np.concatenate(pieces), rate


@contextlib.contextmanager
def _opened(read: ReadBytes, size: int, reason: str) -> Iterator[Any]:
    """The file's first audio stream. FFmpeg's errors leave the block as `AudioError`."""
    try:
        av = import_extra("av", "audio")
    except ConfigError as error:
        raise AudioError(f"it cannot be decoded without PyAV, as {reason}. {error}") from None
    source = _ByteStream(read, size)
    # Tags need not be UTF-8. PyAV 19 accepts those by itself, and no longer has this option.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(
            io.BufferedReader(source, 1 << 18),
            "r",
            container_options=_OPTIONS,
            io_open=_refuse_to_open,
            **lenient,
        ) as container:
            streams = container.streams.audio
            codec = streams[0].codec_context if streams else None
            if not codec or codec.rate < _LOWEST_RATE:
                raise AudioError("it cannot be decoded (it holds no audio)")
            yield streams[0]
    except av.FFmpegError as error:
        raise AudioError(f"it cannot be decoded ({error.strerror})") from None
    finally:
        if source.failure:  # not the audio's fault, whatever FFmpeg made of it
            raise source.failure


def _refuse_to_open(url: str, *_: object) -> NoReturn:
    raise AudioError(f"it cannot be decoded (it refers to another file, {url!r})")


def _format(stream: Any) -> str:
    return stream.container.format.name.partition(",")[0]


def _stated_seconds(stream: Any) -> float | None:
    """The duration of an MP4 file, which is exact. That of other formats may be an estimate."""
    if _format(stream) == "mov" and stream.duration:
        return float(stream.duration * stream.time_base)
    return None


def _check_whole(stream: Any, decoded: float) -> None:
    """Compare the seconds up to the last packet with those that the header promises, if any."""
    container, promised = stream.container, _stated_seconds(stream)
    if _format(stream) == "matroska" and len(container.streams) == 1 and container.duration:
        promised = (container.duration - (container.start_time or 0)) / 1e6
    if promised and 0 < decoded < promised - _SHORTFALL:
        raise AudioError(
            f"it is cut short or has gaps: it holds {decoded:.2f} s of {promised:.2f} s"
        )


def _blocks(stream: Any, start: float, gaps_until: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Float32 `[samples, channels]` blocks from `start` or earlier, each with its first sample.

    Gaps between packets count up to the sample `gaps_until`. Later blocks follow each other.
    """
    container, rate, origin = stream.container, stream.codec_context.rate, stream.start_time or 0
    if _format(stream) == "mp3":  # its header is wrong, and with it the samples to be trimmed
        stream.codec_context.options, origin = {"flags2": "+skip_manual"}, 0
    skipping = start > _WARM_UP and _format(stream) in _TIMED
    begin = origin + int((start - _WARM_UP) / stream.time_base)
    if skipping and _format(stream) == "mov":
        container.seek(begin, stream=stream)
    at = None if skipping else 0
    gaps_until, tick = gaps_until if _format(stream) in _GAPPED else 0, stream.time_base
    for packet in container.demux(stream):
        if at is None and packet.pts is not None and packet.pts < begin:
            continue
        for frame in _frames(packet, lenient=_format(stream) == "mp3"):
            if frame.sample_rate != rate:
                raise AudioError(f"its sample rate changes from {rate} to {frame.sample_rate} Hz")
            if at is None or (at < gaps_until and frame.pts is not None):
                stamped = round((frame.pts - origin) * tick * rate)
                at = stamped if at is None or stamped - at > _SHORTEST_GAP * rate else at
            yield at, _as_floats(frame)
            at += frame.samples


def _frames(packet: Any, lenient: bool) -> list[Any]:
    """A packet's frames. Where two MP3 files were joined, a packet may hold their tags."""
    try:
        return packet.decode()
    except ValueError:
        if lenient and (b"ID3" in (content := bytes(packet)) or b"TAG" in content):
            return []
        raise


def _as_floats(frame: Any) -> np.ndarray:
    block = frame.to_ndarray()
    block = block.T if frame.format.is_planar else block.reshape(frame.samples, -1)
    if block.dtype.kind == "f":
        return block.astype(np.float32, copy=False)
    scaled = block.astype(np.float32) / np.float32(2 ** (8 * block.itemsize - 1))
    return scaled - 1 if block.dtype.kind == "u" else scaled


class _ByteStream(io.RawIOBase):
    """A seekable stream over an audio file's bytes, which keeps the error of a failed read."""

    def __init__(self, read: ReadBytes, size: int) -> None:
        self._read, self._size, self._at = read, size, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = min(len(buffer), self._size - self._at)
        if count <= 0 or self.failure:
            return 0
        try:
            buffer[:count] = self._read(self._at, count)
        except Exception as error:
            self.failure = error
            return 0
        self._at += count
        return count
