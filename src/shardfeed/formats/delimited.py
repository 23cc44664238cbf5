"""CSV and TSV: finds the separator, the header and the use of quotes, and has Arrow parse."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from shardfeed._errors import DataError
from shardfeed.formats.lines import LONGEST_RECORD
from shardfeed.storage.files import File

_SEPARATORS = "\t,;|"
_TITLE_LINES = 50
# Parsed after each block. If it does not come back as a row, the block ends inside quotes.
_SENTINEL = "\x1e"


class Delimited:
    """A table of separated values, whose first bytes are `head`. Every value is text."""

    def __init__(
        self,
        file: File,
        head: bytes,
        is_expected: Callable[[str], bool],
        names: Sequence[str] | None,
        separator: str | None,
        quoted: bool | None,
    ) -> None:
        lines = head.decode().split("\n")[:_TITLE_LINES]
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
            known = 0 if names else sum(map(is_expected, cells))
            above = (row for line, other, row in candidates if line < number and other == one)
            # Under a full row, one known name is more likely a value, such as the category "code".
            if known == 1 and any(len(row) == len(cells) > 1 and all(row) for row in above):
                known = 0
            return known, -number, len(cells)

        number, self.separator, cells = max(
            candidates, key=rank, default=(0, separator or ",", list(names or ()))
        )
        if len(cells) == 1 and not separator and ".csv" in file.name.lower():
            self.separator = ","  # a lone column shows none, and commas imply quotes
        self.names = [*(names or ())][: len(cells)] or [cell.strip() for cell in cells]
        self._file = file
        self._width = len(cells)
        self._header = None if names else cells
        # A header typed as "a, b, c" shows that the space belongs to the separator.
        self._spaced = not names and len(cells) > 1 and all(c[:1] == " " for c in cells[1:])
        self._first_line = number + (not names)
        self.rows_above = sum(row[0] < number and row[1] == self.separator for row in candidates)
        self._quoted = quoted
        header_is_quoted = number and not names and '"' in lines[number - 1]
        if quoted is None and (self.separator in ",;" or header_is_quoted):
            self._quoted = True

    def read(
        self, blocks: Iterable[tuple[int, bytes]], skip: Callable[[str], None]
    ) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Each block's rows, blank ones aside, with the line on which each begins."""
        rest, rest_line = b"", 0
        for line, block in blocks:
            if line < self._first_line:
                block, line = _from_line(block, self._first_line - line), self._first_line
            if rest:
                block, line = rest + block, rest_line
            if self._quoted is None and b'"' in block:
                self._quoted = self._written_with_quotes(block)
            rows, lines, rest_line = self._parse(block, line, skip)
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
                f'{self._file}, line {rest_line}: a quote (") is opened and never closed. '
                "Put the whole value in quotes, and double the quotes inside it."
            )

    def _parse(
        self, block: bytes, line: int, skip: Callable[[str], None]
    ) -> tuple[pa.Table, np.ndarray, Any]:
        """The whole rows, their lines, and the line of an unfinished last row, if there is one."""
        misfits = []

        def note(row: Any) -> str:
            misfits.append(row)
            return "skip"

        names = [str(place) for place in range(self._width)]
        text = block + self.separator.join([_SENTINEL] * self._width).encode() + b"\n"
        rows = arrow_csv.read_csv(
            pa.py_buffer(text),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            arrow_csv.ParseOptions(
                delimiter=self.separator,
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
            if row.number < len(fits) and row.text.strip(self.separator + ' \t"\x1a'):
                skip(
                    f"{self._file}, line {lines[row.number - 1]}: {row.actual_columns} values "
                    f"separated by {self.separator!r}, where the table has {self._width} columns: "
                    f"{row.text[:80]!r}. Fix or remove the line; a value that holds the "
                    "separator needs quotes."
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
        """Whether the quotes in a TSV are a CSV writer's, as from pandas, or part of the text."""
        separator = self.separator.encode()
        edge = re.escape(separator) + b"\n"
        value = re.compile(b'(?<![^%s])"[^"]*(?:""[^"]*)*(?:"(?=[%s])|\\Z)' % (edge, edge))
        if b'"' in value.sub(b"", block):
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
