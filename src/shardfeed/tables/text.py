"""From a file's bytes to text: unpacked, decoded, and with every line end a bare newline.

Bytes that are not UTF-8 are decoded to surrogates, so that they spoil one record and not the file.
`not_text` finds them.
"""

import bz2
import codecs
import contextlib
import io
import lzma
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardfeed._errors import DataError, ShardfeedError
from shardfeed.storage.files import File, refuse_lfs_pointer

Advance = Callable[[int], None]  # is told of the stored bytes as they are passed
Fault = Callable[[int, str], None]  # is told the number of each line that is no record, and why

BLOCK = 4 << 20
LONGEST_RECORD = 64 << 20
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$", re.IGNORECASE)

_BUFFER = 1 << 18
_CODECS = {
    "gz": rb"\x1f\x8b",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
    "xz": rb"\xfd7zXZ\x00",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MARK = "\ufeff"  # files joined end to end have one where each began


class NotText(DataError):
    """A file is neither UTF-8 nor UTF-16 with a byte-order mark."""


class Malformed(NamedTuple):
    """Stands for a line that is no record."""

    cause: str


def ignore(*_: object) -> None:
    """An `Advance` or a `Fault` that does nothing."""


def suffix_of(name: str) -> str:
    """A file name's suffix in lower case, before any of compression."""
    plain = COMPRESSED.sub("", name.lower())
    return plain[plain.rfind(".") :] if "." in plain else ""


def decode_text(content: bytes) -> str:
    """The text of a small file. Raises `UnicodeError`."""
    return io.TextIOWrapper(io.BytesIO(content), _encoding(content)).read()


def not_text(error: UnicodeEncodeError) -> str:
    """Why a string could not be encoded: a stray byte in the file, or a JSON escape."""
    character = error.object[error.start]
    if "\udc80" <= character <= "\udcff":
        return (
            f"byte {ord(character) & 0xFF:#04x} is not UTF-8. Save the file as UTF-8, for example "
            "with iconv -f cp1252 -t utf-8."
        )
    return f"{character!r} is half of a character. Fix or remove the record."


def encoded(text: str, file: File, line: int) -> bytes:
    """`text`, which begins on `line`, as UTF-8. Raises `NotText`."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise NotText(f"{file}, line {line}: {not_text(error)}") from None


def read_pieces(file: File, size: int, advance: Advance = ignore) -> Iterator[str]:
    """The whole text, in pieces of `size` characters."""
    with _opened(file, advance, buffer=min(max(size, 32), _BUFFER)) as text:
        while piece := text.read(size):
            yield piece


def numbered_lines(
    file: File, span: range | None = None, advance: Advance = ignore
) -> Generator[tuple[int, str | Malformed], None, None]:
    """The lines that are not blank, without their newlines.

    With a `span`, of a file that `is_divisible`, they are those that begin in that range of bytes,
    numbered from 1.
    """
    first = 1
    with _opened(file, advance, span) as text:
        for block in _blocks(text, min(BLOCK, 1 << 15)):
            if isinstance(block, Malformed):
                yield first, block
                first += 1
                continue
            lines = block.split("\n")
            for numbered in enumerate(lines, first):
                if numbered[1] and not numbered[1].isspace():
                    yield numbered
            first += len(lines) - 1


def read_lines(file: File) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Any fault in the file is a `DataError`."""
    for first, block in read_blocks(file):
        lines = enumerate(block.decode().split("\n"), first)
        yield from ((number, line) for number, line in lines if line.strip())


def read_blocks(
    file: File, advance: Advance = ignore, fault: Fault | None = None, checked: bool = True
) -> Iterator[tuple[int, bytes]]:
    """Blocks of whole lines as UTF-8, each with the number of its first line.

    A line that is too long is a `DataError`, or is left blank if there is a `fault` to tell.
    Unless the blocks are `checked`, they hold any stray bytes that the file does.
    """
    line = 1
    with _opened(file, advance) as text:
        for block in _blocks(text, BLOCK):
            if isinstance(block, Malformed):
                if fault is None:
                    raise DataError(f"{file}, line {line}: {block.cause}")
                fault(line, block.cause)
                block = "\n"
            data = encoded(block, file, line) if checked else block.encode(errors="surrogateescape")
            yield line, data
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def count_lines(file: File, span: range) -> int:
    """How many lines begin in a span, blank ones included."""
    with _opened(file, span=span) as text:
        return sum(piece.count("\n") for piece in iter(lambda: text.read(BLOCK), ""))


def is_divisible(file: File) -> bool:
    """Whether a file's lines can be read from the middle: it is plain, and they end in newlines."""
    head = file.read(0, min(file.size, 1 << 16))
    return not (_codec(head) or head.startswith(_UTF16)) and (b"\n" in head or b"\r" not in head)


def _blocks(text: io.TextIOWrapper, size: int) -> Iterator[str | Malformed]:
    """Whole lines, each with its newline. One that is too long is passed over, and never held."""
    while block := text.read(size):
        end = text.readline(LONGEST_RECORD)
        too_long = len(end) == LONGEST_RECORD and not end.endswith("\n")
        if block := block[: block.rfind("\n") + 1] if too_long else block + end:
            if _MARK in block:
                block = block.removeprefix(_MARK).replace("\n" + _MARK, "\n")
            yield block if block.endswith("\n") else block + "\n"
        if too_long:
            yield Malformed(f"longer than {LONGEST_RECORD >> 20} MiB. Write one record a line.")
            while end and not end.endswith("\n"):
                end = text.readline(size)


def _encoding(head: bytes) -> str:
    return "utf-16" if head.startswith(_UTF16) else "utf-8-sig"


def _codec(head: bytes) -> Any:
    return next((codec for codec, magic in _CODECS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def _opened(
    file: File, advance: Advance = ignore, span: range | None = None, buffer: int = _BUFFER
) -> Iterator[io.TextIOWrapper]:
    if span is not None:
        stream = io.BufferedReader(_Chunks(_span(file, span, advance)), buffer)
        yield io.TextIOWrapper(stream, "utf-8", "surrogateescape")
        return
    stream = io.BufferedReader(_Chunks(_unpacked(file, buffer, advance)), buffer)
    head = stream.peek(32)
    refuse_lfs_pointer(file, head)
    if head.startswith(b"PK\x03\x04"):
        raise DataError(f"{file} is a zip archive or a spreadsheet. Save the table as CSV (UTF-8).")
    if 0 in head[:2] or head.startswith(codecs.BOM_UTF32_LE):
        raise NotText(f"{file} is not UTF-8, nor UTF-16 with a byte-order mark. Save it as UTF-8.")
    try:
        yield io.TextIOWrapper(stream, _encoding(head), "surrogateescape")
    except UnicodeDecodeError as error:
        raise NotText(f"{file} is cut short or corrupt ({error}). Copy it again.") from error


class _Chunks(io.RawIOBase):
    """A stream over an iterator of bytes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._ready = self._ready or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def _span(file: File, span: range, advance: Advance) -> Iterator[bytes]:
    """The lines that begin in a span. Only the span in which a line begins reads it to its end."""
    with file.open(1 << 16) as stored:
        if span.start:
            stored.seek(span.start - 1)
            stored.readline(len(span) + 1)
        chunk = b"\n"
        while chunk and (left := span.stop - stored.tell()) > 0:
            chunk = stored.read(min(left, 1 << 20))
            advance(len(chunk))
            yield chunk
        while chunk and not chunk.endswith(b"\n"):
            yield (chunk := stored.readline(1 << 20))


def _unpacked(file: File, size: int, advance: Advance) -> Iterator[bytes]:
    """The content of a file, whose codec is told from its first bytes."""
    with file.open(size) as stored:
        codec, done = _codec(stored.peek(32)), 0  # type: ignore[attr-defined]
        try:
            for chunk in _content(stored, codec, size):
                advance(stored.tell() - done)
                done = stored.tell()
                yield chunk
        except (ShardfeedError, MemoryError):
            raise
        except Exception as error:  # each codec's library has errors of its own
            if codec is None:
                raise
            raise DataError(
                f"{file} is cut short or corrupt ({error}). Copy or write it again."
            ) from error


def _content(stored: BinaryIO, codec: Any, size: int) -> Iterator[bytes]:
    if codec in ("xz", "bz2"):
        return _frames(stored, codec, size)
    if codec:
        from xopen import xopen

        stored = xopen(stored, "rb", threads=0, format=codec)
    return iter(lambda: stored.read(size), b"")


def _frames(stored: BinaryIO, codec: str, size: int) -> Iterator[bytes]:
    """The content of all frames of an xz or bzip2 file.

    Python's readers, which xopen uses, take damage near the start of a later frame, and xz's
    padding, for the end of the file: of two frames they return one, with no error.
    """
    packed = b""
    while packed or (packed := stored.read(1 << 16)):
        if codec == "xz" and not (packed := packed.lstrip(b"\0")):
            continue
        frame = lzma.LZMADecompressor() if codec == "xz" else bz2.BZ2Decompressor()
        while not frame.eof:
            if frame.needs_input and not (packed := packed or stored.read(1 << 16)):
                raise EOFError(f"the last {codec} frame does not end")
            yield frame.decompress(packed, size)
            packed = b""
        packed = frame.unused_data
