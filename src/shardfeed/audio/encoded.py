"""Where the bytes of one audio file are. Decoders read these and nothing else."""

from collections.abc import Callable
from typing import NamedTuple

from shardfeed.storage.files import File

ReadBytes = Callable[[int, int], bytes]  # (offset, size) -> exactly those bytes

_SMALL = 1 << 20  # a file up to this size is best read in one go


class Encoded(NamedTuple):
    """An audio file: a whole file, or a byte range of one, such as a tar's member."""

    file: File
    offset: int = 0
    size: int | None = None  # by default, to the file's end


def byte_reader(source: Encoded | bytes, all_needed: bool) -> tuple[ReadBytes, int]:
    """A function that reads the audio file's bytes, and their number."""
    if isinstance(source, bytes):
        return lambda offset, count: source[offset : offset + count], len(source)
    file, start, size = source
    size = file.size - start if size is None else size
    if all_needed and size <= _SMALL:
        return byte_reader(file.read(start, size), True)
    return lambda offset, count: file.read(start + offset, count), size
