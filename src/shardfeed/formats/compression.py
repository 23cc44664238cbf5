"""Reads gzip, zstd, xz and bzip2 files as streams. The codec is told from the content."""

import bz2
import io
import lzma
import re
from typing import Any, BinaryIO

SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$", re.IGNORECASE)
ERRORS = (OSError, EOFError, lzma.LZMAError)  # of a stream that is cut short or corrupt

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
    if codec == "zstd":
        return io.BufferedReader(_ZstdStream(stored))
    if codec == "xz":
        return lzma.LZMAFile(stored)
    return bz2.BZ2File(stored) if codec == "bzip2" else stored


class _ZstdStream(io.RawIOBase):
    """Arrow's reader refuses long windows, and zstandard's takes a cut file for a whole one."""

    def __init__(self, stored: BinaryIO) -> None:
        import zstandard

        self._stored = stored
        self._error = zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._unused = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # Little at a time, as a few bytes can stand for a whole block.
            packed, self._unused = self._unused or self._stored.read(1 << 13), b""
            if not packed:
                if self._frame:
                    raise EOFError("the last zstd frame does not end")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(packed))
            except self._error as error:
                raise OSError(str(error)) from error
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count
