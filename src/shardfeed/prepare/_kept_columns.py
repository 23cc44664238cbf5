"""The columns that `prepare text --keep` stores beside the shards."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardfeed._errors import ConfigError, DataError, spelt, warn
from shardfeed.prepare._columns import ColumnChoice, leaf_names, require_column, values_of
from shardfeed.prepare._records import MISSING, InputKind, RecordReader, field, spelling

_NUMBER = re.compile(r"-?((0|[1-9][0-9]{0,17})(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NO_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none")


@dataclass(frozen=True)
class ColumnKeeper:
    """Collects the columns that are stored beside the shards. A nested one takes its last name.

    Attributes:
        numeric: those whose values in CSV, where all is text, are numbers.
    """

    sources: tuple[str, ...]
    names: tuple[str, ...]
    numeric: frozenset[str]

    @classmethod
    def of(cls, keep: Sequence[str], choices: Sequence[ColumnChoice]) -> "ColumnKeeper":
        if not (keep and choices):
            return cls(tuple(keep), tuple(keep), frozenset())
        first, sample = choices[0], _sample(choices[0], keep)
        for name in keep:
            if not spelling(name, first.names) and not values_of(sample, name):
                known = [*dict.fromkeys([*first.names, *leaf_names(sample)])]
                require_column(first.file, name, known)
        names = tuple(n if spelling(n, first.names) else n.rpartition(".")[2] for n in keep)
        if len(set(names)) < len(names):
            raise ConfigError(f"keep would store two columns under one name: {spelt(names)}.")
        if "length" in names:
            warn(
                "In corpus.where, 'length' is a document's number of tokens, and not the column "
                "that is kept under that name. Rename the column to filter by it."
            )
        table = next((choice for choice in choices if choice.kind == "csv"), None)
        return cls(tuple(keep), names, _numeric(table, keep) if table else frozenset())

    def values(self, record: dict, kind: InputKind) -> list[Any]:
        """What a record lacks is null."""
        values = []
        for name in self.sources:
            value = field(record, name)
            if kind == "csv" and name in self.numeric and value is not MISSING:
                value = _number(value, name)
            values.append(None if value is MISSING else value)
        return values

    def table(self, rows: Sequence[list[Any]], path: str) -> Any:
        """The Arrow table of the rows' `values`, or None if nothing is kept."""
        if not self.names or not rows:
            return None
        import pyarrow as pa

        columns = {}
        for name, values in zip(self.names, zip(*rows, strict=True), strict=True):
            try:
                columns[name] = pa.array(values)
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise DataError(
                    f"{path}: the kept column {name!r} cannot be stored ({error}). Keep only "
                    "columns that hold one type of value."
                ) from None
        return pa.table(columns)


def _sample(choice: ColumnChoice, keep: Sequence[str]) -> list[dict]:
    return RecordReader([choice.name, *keep], 0).sample(choice.file, choice.kind)


def _numeric(table: ColumnChoice, keep: Sequence[str]) -> frozenset[str]:
    """Those of a CSV's columns whose first rows hold only numbers."""
    rows, numeric = _sample(table, keep), set()
    for name in keep:
        cells = [cell.strip() for cell in values_of(rows, name)]
        filled = [cell for cell in cells if cell.lower() not in _NO_NUMBER]
        others = [cell for cell in filled if not _NUMBER.fullmatch(cell)]
        are_codes = all(map(str.isdigit, others))  # such as 01234
        if filled and not others:
            numeric.add(name)
        elif 2 * len(others) <= len(filled) and not are_codes:
            warn(
                f"{table.file}: {name!r} is kept as text, as it holds {others[0][:40]!r} among its "
                "numbers. To filter by size, write each as a plain number, such as -1234.5."
            )
    return frozenset(numeric)


def _number(cell: str, name: str) -> int | float | None:
    if (cell := cell.strip()).lower() in _NO_NUMBER:
        return None
    if not _NUMBER.fullmatch(cell):
        raise ValueError(f"{name!r} is {cell[:40]!r}, but a number in the first rows. Fix the row.")
    return int(cell) if cell.lstrip("-").isdigit() else float(cell)
