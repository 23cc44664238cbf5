"""A text file as blocks of whole UTF-8 lines, however it was encoded, ended or compressed."""

import codecs
from collections.abc import Iterator

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats import compression
from shardfeed.storage.files import File, refuse_lfs_pointer

BLOCK = 4 << 20
LONGEST_RECORD = 64 << 20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Lines:
    """Iterates over (first line's number, block). Every line ends in a bare newline.

    Args:
        checked: if false, bytes that are not UTF-8 are left for the caller to find.
        span: read only the lines that begin in this range of bytes, and number them from 1. It is
            for files that are `divisible`.
    """

    def __init__(
        self, file: File, block: int | None = None, checked: bool = True, span: range | None = None
    ) -> None:
        self.consumed = 0  # bytes of the file as it is stored
        self._file = file
        self._block = block or BLOCK
        self._checked = checked
        self._span = span

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        line, rest = 1, b""
        for piece in self.pieces():
            text = rest + piece
            # A carriage return at the very end may be half of a pair.
            cut = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            block, rest = text[:cut], text[cut:]
            if block:
                block = self._cleaned(block, line)
                yield line, block
                line += count_lines(block)
            if len(rest) > LONGEST_RECORD:
                raise DataError(
                    f"{self._file}, line {line}: longer than {LONGEST_RECORD >> 20} MiB. "
                    "Write one record a line."
                )
        if rest:
            yield line, self._cleaned(rest + b"\n", line)

    def pieces(self) -> Iterator[bytes]:
        """The text, unpacked and as UTF-8 if it was wider, but otherwise as it stands."""
        if self._span is not None:
            start, stop = self._line_start(self._span.start), self._line_start(self._span.stop)
            for at in range(start, stop, self._block):
                self.consumed = min(at + self._block, stop)
                yield self._file.read(at, self.consumed - at)
            return
        head = self._file.read(0, min(self._file.size, 32))
        refuse_lfs_pointer(self._file, head)
        if head.startswith(b"PK\x03\x04"):
            raise DataError(
                f"{self._file} is a zip archive or a spreadsheet. Save the table as CSV (UTF-8)."
            )
        with self._file.open(1 << 16) as stored:
            stream = compression.decompressed(stored, compression.codec_of(head))
            try:
                piece = stream.read(self._block)
                encoding = _wide_encoding(piece)
                decoder = encoding and codecs.getincrementaldecoder(encoding)()
                while piece:
                    self.consumed = stored.tell()
                    yield decoder.decode(piece).encode() if decoder else piece
                    piece = stream.read(self._block)
                if decoder:
                    decoder.decode(b"", final=True)
            except (*compression.ERRORS, UnicodeError) as error:
                raise DataError(
                    f"{self._file} is cut short or corrupt ({error}). Copy or write it again."
                ) from error

    def _line_start(self, at: int) -> int:
        """The first place from `at` on that follows a newline, or an end of the file."""
        size = self._file.size
        for start in range(at - 1, size, 1 << 16) if at else ():
            if found := self._file.read(start, min(1 << 16, size - start)).find(b"\n") + 1:
                return start + found
        return size if at else 0

    def _cleaned(self, block: bytes, line: int) -> bytes:
        if b"\r" in block:
            block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not block.isascii():
            # Files joined end to end have a byte-order mark where each began.
            block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
            try:
                if self._checked:
                    block.decode()
            except UnicodeDecodeError as error:
                line += block.count(b"\n", 0, error.start)
                raise DataError(f"{self._file}, line {line}: {not_utf8(error)}") from None
        return block


def count_lines(block: bytes) -> int:
    """The number of newlines. `bytes.count` takes several times as long."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def divisible(file: File) -> bool:
    """Whether a file's lines can be read from the middle: it is plain, and they end in newlines."""
    head = file.read(0, min(file.size, 1 << 16))
    plain = not (compression.codec_of(head) or _wide_encoding(head))
    return plain and (b"\n" in head or b"\r" not in head)


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"byte {error.object[error.start]:#04x} is not UTF-8. Save the file as UTF-8, for example "
        "with iconv -f cp1252 -t utf-8."
    )


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if len(head) >= 4 and head[:4].count(0) == 2:
        return {b"\0\0": "utf-16-le"}.get(head[1:4:2], "utf-16-be")
    return None
