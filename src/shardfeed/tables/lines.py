"""Tables with a row on each line."""

from collections.abc import Sequence

from shardfeed.storage.files import File
from shardfeed.tables import text
from shardfeed.tables.table import Rows, Slice, Table
from shardfeed.tables.text import Advance, ignore


class LineTable(Table):
    """Its spans are ranges of bytes, and the lines of each are numbered from 1."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._counted = 0, 0  # an offset, and how many lines begin before it

    def slices(self, size: int) -> list[Slice]:
        end = self.file.size
        if end <= size or not text.is_divisible(self.file):
            return super().slices(size)
        spans = (range(start, min(start + size, end)) for start in range(0, end, size))
        return [Slice(self, len(span), span) for span in spans]

    def rows_before(self, span: range | None) -> int:
        start = span.start if span else 0
        offset, lines = self._counted if self._counted[0] <= start else (0, 0)
        if offset < start:
            lines += text.count_lines(self.file, range(offset, start))
        self._counted = start, lines
        return lines


class PlainText(LineTable):
    """Text with no columns. Each line that is not blank is a row."""

    format = "text"

    @property
    def first_names(self) -> list[str]:
        return []

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        name = columns[0] if columns else "text"
        for number, line in text.numbered_lines(self.file, span, advance):
            yield number, {name: line} if isinstance(line, str) else line
