"""What commands print. Paths and users' text stay text: no markup, no control codes."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from shardfeed._display import printable

JSON_OPTION = typer.Option("--json", help="Print one JSON object instead.")
AsJson = Annotated[bool, JSON_OPTION]

_FIGURE = re.compile(r"-|<?[0-9][0-9,.]*(%| s| min| hours| bytes| .iB| [kMBT])?")


def is_figure(cell: object) -> bool:
    """Whether a table's cell is a number, perhaps with a unit, and so stands on the right."""
    return isinstance(cell, int) or _FIGURE.fullmatch(str(cell)) is not None


def say(text: object = "") -> None:
    print(printable(text))


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def show_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def show_facts(title: str, facts: Mapping[str, object]) -> None:
    """A heading, and under it a name and a value on each line."""
    say(title)
    width = max(map(len, facts), default=0)
    for name, value in facts.items():
        say(f"  {name:<{width}}  {printable(value)}")


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    rows = list(rows)
    for place, column in enumerate(columns):
        figures = all(is_figure(row[place]) for row in rows)
        table.add_column(printable(column), overflow="fold", justify="right" if figures else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    width = None if sys.stdout.isatty() else 10_000  # a pipe gets each row on one line
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
