"""JSON that is not one record a line: an array of records, or indented objects in a row."""

import codecs
import json
import re
from collections.abc import Iterator

from shardfeed._errors import DataError
from shardfeed.formats.lines import LONGEST_RECORD, Lines
from shardfeed.storage.files import File

_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{"\]]|\{[ \t]*[\r\n])')
_SPACE = re.compile(r"[ \t\r\n]*")


def is_json_document(head: bytes) -> bool:
    """Whether text that begins so is for `JsonDocument`."""
    return _START.match(head) is not None


class JsonDocument:
    """Iterates over (first line's number, record as JSON text), without holding the whole file.

    As in JSON lines, bytes that are not UTF-8 are left for the caller to find.
    """

    def __init__(self, file: File, block: int = 1 << 20) -> None:
        self._file = file
        self._lines = Lines(file, block)
        self._pieces = self._lines.pieces()
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
        self._parser = json.JSONDecoder(strict=False)
        self._text, self._at, self._line = "", 0, 1

    @property
    def consumed(self) -> int:
        """Bytes of the file as it is stored."""
        return self._lines.consumed

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise self._error("the array has no ',' or ']' here")
        if self._peek():
            raise self._error("more follows the array")

    def _value(self) -> tuple[int, bytes]:
        self._peek()
        while True:
            try:
                end = self._parser.raw_decode(self._text, self._at)[1]
                if end < len(self._text) or not self._read():  # else a number may go on
                    break
            except (ValueError, RecursionError) as error:
                if len(self._text) - self._at > LONGEST_RECORD or not self._read():
                    self._move(max(getattr(error, "pos", 0), self._at))
                    raise self._error(getattr(error, "msg", "nested too deeply")) from None
        found = self._line, self._text[self._at : end].encode(errors="surrogateescape")
        self._move(end)
        return found

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, sign: str) -> bool:
        found = self._peek() == sign
        self._at += found
        return found

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """Double what is held, so that a long record is parsed only a few times."""
        pieces, wanted = [], len(self._text) - self._at
        while wanted >= 0 and (piece := next(self._pieces, None)) is not None:
            pieces.append(self._decoder.decode(piece))
            wanted -= len(piece)
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)

    def _error(self, cause: str) -> DataError:
        return DataError(
            f"{self._file}, line {self._line}: not valid JSON ({cause}). The file may be cut "
            "short. Write one whole array of objects, or one object a line."
        )
