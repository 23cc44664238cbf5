"""Writing, checking and leasing one file of the cache of segments."""

import contextlib
import os
import time
from typing import BinaryIO

import numpy as np

LEASE = 600  # seconds for which a needed segment is safe from eviction

_trusted: set[str] = set()  # what this process has written or checked


class WordSum:
    """A sum of words finds holes and flipped bits, at several times the speed of zlib's CRC."""

    def __init__(self) -> None:
        self._sum = 0
        self._place = 0  # of the next byte in its word

    def add(self, data: bytes) -> None:
        head = min(-self._place % 8, len(data))
        words = np.frombuffer(data, "<u8", (len(data) - head) // 8, head)
        self._sum += int.from_bytes(data[:head], "little") << 8 * self._place
        self._sum += int(words.sum()) + int.from_bytes(data[head + words.nbytes :], "little")
        self._place = (self._place + len(data)) % 8

    def __str__(self) -> str:
        return f"{self._sum % 2**64:016x}"


class SegmentWriter:
    """Takes a segment piece by piece. An error waits for `finish`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._checksum = WordSum()
        self._error: OSError | None = None

    def add(self, data: bytes) -> None:
        self._checksum.add(data)
        rest = memoryview(data)
        try:
            while rest and not self._error:
                rest = rest[os.write(self._stream.fileno(), rest) :]
        except OSError as error:
            self._error = error

    def finish(self) -> WordSum:
        if self._error:
            raise self._error
        return self._checksum


def adopt(path: str, size: int) -> bool:
    """Check a segment, as a power cut can leave a finished name on holes, and lease it."""
    if path not in _trusted:
        checksum = WordSum()
        try:
            with open(path, "rb", buffering=0) as stream:
                while piece := stream.read(1 << 18):
                    checksum.add(piece)
                whole = stream.tell() == size and path.endswith(str(checksum))
        except OSError:
            return False
        if not whole:
            remove(path)
            return False
        trust(path)
    lease(path)
    return True


def trust(path: str) -> None:
    if len(_trusted) > 50_000:
        _trusted.clear()
    _trusted.add(path)


def lease(path: str, seconds: float = LEASE) -> None:
    """Keep a segment from eviction for so long; 0 gives it up."""
    until = time.time() + seconds
    with contextlib.suppress(OSError):
        os.utime(path, (until, until))


def remove(path: str) -> bool:
    _trusted.discard(path)
    try:
        os.unlink(path)
    except OSError:
        return False
    return True
