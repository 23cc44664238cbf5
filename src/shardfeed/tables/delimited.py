"""CSV and TSV: finds the separator, the header and the use of quotes, and has Arrow parse."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from shardfeed._errors import DataError
from shardfeed.storage.files import File
from shardfeed.tables.table import Arrays, Row, Rows, Table, find_name
from shardfeed.tables.text import (
    LONGEST_RECORD,
    Advance,
    Fault,
    Malformed,
    encoded,
    ignore,
    read_blocks,
    suffix_of,
)

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"
_TITLE_LINES = 50
# Parsed after each block. If it does not come back as a row, the block ends inside quotes.
_SENTINEL = "\x1e"


class Delimited(Table):
    """Separated values, whose text begins with `head`. `open_table` explains the arguments."""

    format = "csv"
    typed = False

    def __init__(
        self,
        file: File,
        head: str,
        expected: Sequence[str],
        names: Sequence[str] | None,
        separator: str | None,
        quoted: bool | None,
    ) -> None:
        super().__init__(file)
        encoded(head, file, 1)
        lines = head.split("\n", _TITLE_LINES)[:_TITLE_LINES]
        candidates = [
            (number, one, _split(line, one, quoted))
            for number, line in enumerate(lines, 1)
            if line.strip(_SEPARATORS + " ") and not re.fullmatch('"?sep=."?', line)
            for one in separator or _SEPARATORS
        ]
        if names:
            candidates = [c for c in candidates if c[0] == candidates[0][0]]

        def rank(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
            number, one, cells = candidate
            known = 0 if names else sum(find_name(expected, cell) is not None for cell in cells)
            above = (row for line, other, row in candidates if line < number and other == one)
            # Under a full row, one known name is more likely a value, such as the category "code".
            under_data = any(len(row) == len(cells) > 1 and all(row) for row in above)
            if known == 1 < len(expected) and under_data:
                known = 0
            return known, -number, len(cells)

        number, self._separator, cells = max(
            candidates, key=rank, default=(0, separator or ",", list(names or ()))
        )
        if len(cells) == 1 and not separator and suffix_of(file.name) == ".csv":
            self._separator = _NO_SEPARATOR  # a lone column shows none, so its commas are text
        self._names = [*(names or ())][: len(cells)] or [cell.strip() for cell in cells]
        self._width = len(cells)
        self._header = None if names else cells
        # A header typed as "a, b, c" shows that the space belongs to the separator.
        self._spaced = not names and len(cells) > 1 and all(c[:1] == " " for c in cells[1:])
        self._first_line = number + (not names)
        above = [_split(line, self._separator, quoted) for line in lines[: max(number - 1, 0)]]
        like_data = takewhile(lambda row: len(row) == len(cells) and all(row), reversed(above))
        self.title_rows = len(list(like_data))
        self._quoted = quoted
        header_is_quoted = number and not names and '"' in lines[number - 1]
        if quoted is None and (self._separator in ",;" or header_is_quoted):
            self._quoted = True

    @property
    def first_names(self) -> list[str]:
        return self._names

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        names = dict.fromkeys(self.found(columns), True)
        rows: dict[int, Row] = {}

        def note(line: int, cause: str) -> None:
            rows[line] = Malformed(cause)

        for arrays, lines in self._arrays(names, advance, note):
            values = [array.to_pylist() for array in arrays.values()]
            for line, *cells in zip(lines.tolist(), *values, strict=True):
                rows[line] = dict(zip(names, cells, strict=True))
            yield from sorted(rows.items())
            rows.clear()

    def _arrays(self, names: Mapping[str, bool], advance: Advance, fault: Fault) -> Arrays:
        for rows, lines in self._blocks(advance, fault):
            yield {name: rows.column(self._names.index(name)) for name in names}, lines

    def _blocks(self, advance: Advance, fault: Fault) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Each block's rows, blank ones aside, with the line on which each begins."""
        rest, rest_line = b"", 0
        for line, block in read_blocks(self.file, advance, fault):
            if line < self._first_line:
                block, line = _from_line(block, self._first_line - line), self._first_line
            if rest:
                block, line = rest + block, rest_line
            if self._quoted is None and b'"' in block:
                self._quoted = self._written_with_quotes(block)
            rows, lines, rest_line = self._parse(block, line, fault)
            rest = b"" if rest_line is None else _from_line(block, rest_line - line)
            if len(rest) > LONGEST_RECORD:
                break
            for place in range(1, self._width) if self._spaced else ():
                bare = pc.replace_substring_regex(rows[place], "^ ", "", max_replacements=1)
                rows = rows.set_column(place, str(place), bare)
            keep = ~self._is_blank_or_header(rows)
            yield (rows, lines) if keep.all() else (rows.filter(keep), lines[keep])
        if rest:
            raise DataError(
                f'{self.file}, line {rest_line}: a quote (") is opened and never closed. '
                "Put the whole value in quotes, and double the quotes inside it."
            )

    def _parse(self, block: bytes, line: int, fault: Fault) -> tuple[pa.Table, np.ndarray, Any]:
        """The whole rows, their lines, and the line of an unfinished last row, if there is one."""
        misfits = []

        def note(row: Any) -> str:
            misfits.append(row)
            return "skip"

        names = [str(place) for place in range(self._width)]
        text = block + self._separator.join([_SENTINEL] * self._width).encode() + b"\n"
        rows = arrow_csv.read_csv(
            pa.py_buffer(text),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            arrow_csv.ParseOptions(
                delimiter=self._separator,
                quote_char='"' if self._quoted else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        fits = np.ones(len(rows) + len(misfits), bool)
        fits[[row.number - 1 for row in misfits]] = False
        heights = np.ones(len(fits), np.int64)
        if len(fits) != text.count(b"\n"):
            heights[fits] += sum(pc.count_substring(c, "\n").to_numpy() for c in rows.columns)
        lines = line + np.cumsum(heights) - heights
        for row in misfits:
            if row.number < len(fits) and row.text.strip(self._separator + ' \t"\x1a'):
                fault(
                    int(lines[row.number - 1]),
                    f"{row.actual_columns} values separated by {self._separator!r}, where the "
                    f"table has {self._width} columns: {row.text[:80]!r}. Fix or remove the line; "
                    "a value that holds the separator needs quotes.",
                )
        finished = fits[-1] and rows.column(self._width - 1)[-1].as_py() == _SENTINEL
        whole = lines[:-1][fits[:-1]]
        return rows.slice(0, len(whole)), whole, None if finished else int(lines[-1])

    def _is_blank_or_header(self, rows: pa.Table) -> np.ndarray:
        """Files joined end to end repeat their header."""
        found = np.zeros(len(rows), bool)
        for cells in filter(None, ([""] * self._width, self._header)):
            alike = np.ones(len(rows), bool)
            for column, cell in zip(rows.columns, cells, strict=True):
                if alike.any():
                    alike &= pc.equal(pc.utf8_trim_whitespace(column), cell.strip()).to_numpy()
            found |= alike
        return found

    def _written_with_quotes(self, block: bytes) -> bool:
        """Whether a block's quotes are a CSV writer's, as from pandas, or part of the text."""
        separator = self._separator.encode()
        edge = re.escape(separator) + b"\n"
        value = re.compile(b'(?<![^%s])"[^"]*(?:""[^"]*)*(?:"(?=[%s])|\\Z)' % (edge, edge))
        rest = value.sub(b"", block)
        if self._separator == _NO_SEPARATOR:
            return b'\n"' not in b"\n" + rest
        if b'"' in rest:
            return False
        signs = (b'""', b"\n") if self._width == 1 else (b'""',)
        return any(sign in v[1:-1] for v in value.findall(block) for sign in signs) or any(
            line.strip() and line.count(separator) != self._width - 1 for line in block.split(b"\n")
        )


def _split(line: str, separator: str, quoted: bool | None) -> list[str]:
    if quoted is False:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, strict=True))
    except csv.Error:
        return line.split(separator)


def _from_line(block: bytes, skipped: int) -> bytes:
    parts = block.split(b"\n", skipped)
    return parts[skipped] if len(parts) > skipped else b""
