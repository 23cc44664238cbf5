"""What commands print. Paths and users' text stay text: no markup, no control codes."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from shardfeed._display import one_line, printable
from shardfeed.datasets.inspector import Shown

JSON_OPTION = typer.Option("--json", help="Print one JSON object instead.")
AsJson = Annotated[bool, JSON_OPTION]

_FIGURE = re.compile(r"-|<?[0-9][0-9,.]*(%| s| min| hours| bytes| .iB| [kMBT])?")


def say(text: object = "") -> None:
    print(printable(text))


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def show_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def show_facts(title: str, facts: Mapping[str, object]) -> None:
    """A heading, and under it a name and a value on each line."""
    say(one_line(title))
    facts = {name: value for name, value in facts.items() if value is not None}
    width = max(map(len, facts), default=0)
    for name, value in facts.items():
        say(f"  {name:<{width}}  {one_line(value)}")


def columns_of(rows: Sequence[Shown]) -> dict[str, bool]:
    """The columns that have a value in any row, and whether each holds only figures."""
    cells = [(key, cell) for row in rows for key, cell in row.items() if cell is not None]
    worded = {key for key, cell in cells if not _FIGURE.fullmatch(str(cell))}
    return {key: key not in worded for key, _ in cells}


def cell_text(row: Shown, column: str) -> str:
    return "-" if row.get(column) is None else one_line(row[column])


def show_table(rows: Sequence[Shown]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table, columns = Table(box=box.SIMPLE_HEAD, show_edge=False), columns_of(rows)
    for column, figures in columns.items():
        table.add_column(one_line(column), overflow="fold", justify="right" if figures else "left")
    for row in rows:
        table.add_row(*(cell_text(row, column) for column in columns))
    width = None if sys.stdout.isatty() else 10_000  # a pipe gets each row on one line
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
