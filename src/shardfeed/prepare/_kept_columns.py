"""The columns that `prepare --keep` stores beside the shards."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardfeed._errors import ConfigError, DataError
from shardfeed._lazy import pa
from shardfeed.prepare._columns import LABEL_NAME, leaf_names, require_column, values_of
from shardfeed.prepare._records import MISSING, field
from shardfeed.tables import Table, find_name
from shardfeed.tables.table import valid_records

# With a point as the decimal mark. A leading zero makes a code, not a number: 007.
_NUMBER = re.compile(
    r"[-+]?((0|[1-9]\d{0,17}|[1-9]\d{0,2}(,\d{3}){1,5})(\.\d+)?|\.\d+)(e[-+]?\d+)?|[-+]?inf",
    re.ASCII,
)
_MARKS = {".": {}, ",": str.maketrans(".,", ",.")}
_NO_NUMBER = ("", "na", "n/a", "#n/a", "#div/0!", "#value!", "nan", "null", "none")
_AS_TEXT = ":text"


class _KeptColumn(NamedTuple):
    """An entry of `keep`: `[NAME=]SOURCE[:text]`."""

    name: str
    source: str
    kind: str  # what its values are made: "number", "text", or "" for what they are
    mark: str = ""  # the decimal mark, if the first rows show it

    def value(self, record: dict) -> Any:
        """What a record lacks is null."""
        value = field(record, self.source)
        if value is MISSING or value is None:
            return None
        if self.kind == "number" and isinstance(value, str):
            return self._number(value)
        return str(value) if self.kind == "text" and isinstance(value, int | float) else value

    def _number(self, cell: str) -> int | float | None:
        if _is_blank(cell):
            return None
        readings = _readings(cell)
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if readings and (self.mark or "," not in cell):
            return readings[self.mark or "."]
        cause = "which may be a fraction or thousands" if readings else "among numbers"
        raise ValueError(
            f"{self.source!r} is {cell[:40]!r}, {cause}. Write a plain number, or keep the column "
            f'as text with keep=["{self.source}{_AS_TEXT}"].'
        )


@dataclass(frozen=True)
class ColumnKeeper:
    """Collects the columns that are stored beside the shards."""

    columns: tuple[_KeptColumn, ...]
    entries: Sequence[str] = ()  # of `keep`, for the job's hash

    @classmethod
    def of(cls, keep: str | Sequence[str] | None, tables: Sequence[Table]) -> "ColumnKeeper":
        given = keep.split(",") if isinstance(keep, str) else keep or []
        if not (
            isinstance(given, Sequence) and all(isinstance(n, str) and n.strip() for n in given)
        ):
            raise ConfigError(f'keep must name columns, as ["score", "url"] does, not {keep!r}.')
        keep = [*dict.fromkeys(entry.strip() for entry in given)]
        own = tables[0].first_names if tables else []
        columns = [_parsed(entry, own) for entry in keep]
        names = [column.name for column in columns]
        for column in columns:
            # In a condition, `length` is the number of tokens.
            if column.name == "length" or names.count(column.name) > 1:
                raise ConfigError(
                    f"The name {column.name!r} is taken, so `where` could not use that column. "
                    f'Store it under another, as with keep=["own_{column.name}={column.source}"].'
                )
        if not (columns and tables):
            return cls(tuple(columns), keep)
        sources = [column.source for column in columns]
        values: dict[str, list] = {source: [] for source in sources}
        for table in {table.format: table for table in reversed(tables)}.values():
            for source, some in _first_values(table, sources).items():
                values[source] += some
        for source in sources:
            if not values[source] and not any(table.find(source) for table in tables):
                known = [*own, *leaf_names(tables[0].sample())]
                require_column(tables[0].file, source, [*dict.fromkeys(known)])
        typed = all(table.typed for table in tables)
        return cls(tuple(_typed(one, values[one.source], typed) for one in columns), keep)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def sources(self) -> list[str]:
        return [column.source for column in self.columns]

    def values(self, record: dict) -> list[Any]:
        return [column.value(record) for column in self.columns]

    def table(self, rows: Sequence[list[Any]], path: str) -> Any:
        """The Arrow table of the rows' `values`, or None if nothing is kept."""
        if not self.columns or not rows:
            return None
        columns = {}
        for name, values in zip(self.names, zip(*rows, strict=True), strict=True):
            try:
                columns[name] = pa.array(values)
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise DataError(
                    f"{path}: the kept column {name!r} cannot be stored ({error}). Keep only "
                    f'columns that hold one type of value, or pass keep=["{name}{_AS_TEXT}"].'
                ) from None
        return pa.table(columns)


def _first_values(table: Table, sources: Sequence[str]) -> dict[str, list]:
    """Enough of each column's values to tell its type, even if it is often empty."""
    found: dict[str, list] = {source: [] for source in sources}
    for record in valid_records(itertools.islice(table.rows(sources), 4096)):
        for source, values in found.items():
            values += [value for value in values_of([record], source) if not _is_blank(value)]
        if min(map(len, found.values())) >= 64:
            break
    return found


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in _NO_NUMBER


def _parsed(entry: str, own: Sequence[str]) -> _KeptColumn:
    """`own` are the input's columns. A nested one takes its last name."""
    if find_name(own, entry):
        return _KeptColumn(entry, entry, "")
    name, _, source = (part.strip() for part in entry.removesuffix(_AS_TEXT).rpartition("="))
    name = name or (source if find_name(own, source) else source.rpartition(".")[2])
    return _KeptColumn(name, source, "text" if entry.endswith(_AS_TEXT) else "")


def _typed(column: _KeptColumn, values: Sequence[Any], typed: bool) -> _KeptColumn:
    """A column holds numbers if most of its first values are numbers, or text that spells them."""
    cells = [value for value in values if isinstance(value, str)]
    numbers = [value for value in values if type(value) in (int, float)]
    readings = list(map(_readings, cells))
    others = [cell for cell, one in zip(cells, readings, strict=True) if not one]
    if column.kind or 2 * len(others) >= len(cells) + len(numbers) or any(map(str.isdigit, others)):
        return column
    # The id "12" was quoted on purpose, and the tags 1,2 are no fraction.
    is_label = LABEL_NAME.fullmatch(column.source) and not numbers
    if is_label and (typed or others or "," in "".join(cells)):
        return column
    marks = {mark for one in readings if len(one) == 1 for mark in one}
    return column._replace(kind="number", mark=marks.pop() if len(marks) == 1 else "")


def _readings(cell: str) -> dict[str, int | float]:
    """The number that a cell spells, under each decimal mark that fits it."""
    cell = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    cell = re.sub(r"(?<=\d)[ '](?=\d{3}(?!\d))", "", cell)  # between thousands
    spellings = {mark: cell.translate(swap) for mark, swap in _MARKS.items()}
    plain = {m: one.replace(",", "") for m, one in spellings.items() if _NUMBER.fullmatch(one)}
    return {m: int(one) if one.lstrip("+-").isdigit() else float(one) for m, one in plain.items()}
