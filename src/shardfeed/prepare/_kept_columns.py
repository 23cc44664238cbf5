"""The columns that `prepare text --keep` stores beside the shards."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardfeed._errors import ConfigError, DataError, spelt
from shardfeed.prepare._columns import ColumnChoice, leaf_names, require_column, values_of
from shardfeed.prepare._records import MISSING, InputKind, RecordReader, field, spelling

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")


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
        numeric: set[str] = set()
        names = tuple(keep)
        if keep and choices:
            file, kind, column, _, present, _ = choices[0]
            sample = RecordReader([column, *keep], 0).sample(file, kind)
            for name in keep:
                if not spelling(name, present) and not values_of(sample, name):
                    require_column(file, name, [*dict.fromkeys([*present, *leaf_names(sample)])])
                filled = [*filter(None, values_of(sample, name))] if kind == "csv" else []
                if filled and all(map(_is_number, filled)):
                    numeric.add(name)
            names = tuple(n if spelling(n, present) else n.rpartition(".")[2] for n in keep)
            if len(set(names)) < len(names):
                raise ConfigError(f"keep would store two columns under one name: {spelt(names)}.")
        return cls(tuple(keep), names, frozenset(numeric))

    def values(self, record: dict, kind: InputKind) -> list[Any]:
        """What a record lacks is null."""
        values = []
        for name in self.sources:
            value = field(record, name)
            if kind == "csv" and name in self.numeric and value is not MISSING:
                if value and not _is_number(value):
                    raise ValueError(
                        f"{name!r} is {value[:40]!r}, but a number in the first rows. Fix the row."
                    )
                value = (int if value.lstrip("-").isdigit() else float)(value) if value else None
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


def _is_number(value: str | bytes) -> bool:
    return isinstance(value, str) and _NUMBER.fullmatch(value) is not None
