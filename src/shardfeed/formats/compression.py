"""Reads gzip, zstd, xz and bzip2 files as streams. The codec is told from the content."""

import bz2
import io
import lzma
import re
from collections.abc import Callable
from typing import Any, BinaryIO

SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$", re.IGNORECASE)
ERRORS = (OSError, EOFError)  # of a stream that is cut short or corrupt

_MAGICS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
    "xz": rb"\xfd7zXZ\x00",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}


def codec_of(head: bytes) -> str | None:
    """`head` is a file's first bytes: 10 or more, if it has them."""
    return next((codec for codec, magic in _MAGICS.items() if re.match(magic, head)), None)


def decompressed(stored: BinaryIO, codec: str | None) -> Any:
    """A stream of the content of all members or frames. `read(n)` is short only at the end."""
    if codec == "gzip":
        import pyarrow as pa

        return pa.CompressedInputStream(stored, codec)
    return io.BufferedReader(_FrameStream(stored, codec)) if codec else stored


class _FrameStream(io.RawIOBase):
    """The frames of a zstd, xz or bzip2 file, of which none may be damaged or cut short.

    Arrow's reader refuses long zstd windows, and zstandard's takes a cut file for a whole one.
    Python's readers stop silently at a later frame that is damaged, and at xz's padding.
    """

    def __init__(self, stored: BinaryIO, codec: str) -> None:
        self._stored, self._codec = stored, codec
        self._new_frame: Callable[[], Any]
        self._errors: tuple[type[Exception], ...] = (lzma.LZMAError,)
        self._limit: tuple[int, ...] = (1 << 20,)  # of one step's output, where it can be set
        if codec == "zstd":
            import zstandard

            self._new_frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj
            self._errors, self._limit = (zstandard.ZstdError,), ()
        else:
            self._new_frame = lzma.LZMADecompressor if codec == "xz" else bz2.BZ2Decompressor
        self._frame: Any = None
        self._unused = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            packed = b""
            if getattr(self._frame, "needs_input", True) and not (packed := self._packed()):
                if self._frame:
                    raise EOFError(f"the last {self._codec} frame does not end")
                return 0
            self._frame = self._frame or self._new_frame()
            try:
                self._ready = memoryview(self._frame.decompress(packed, *self._limit))
            except self._errors as error:
                raise OSError(str(error)) from error
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _packed(self) -> bytes:
        """Little at a time, as a few bytes can stand for a whole block."""
        while packed := self._unused or self._stored.read(1 << 13):
            self._unused = b""
            if self._codec == "xz" and not self._frame:
                packed = packed.lstrip(b"\0")  # padding between frames
            if packed:
                break
        return packed
