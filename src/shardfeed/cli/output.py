"""What commands print. Paths and users' text stay text: no markup, no control codes."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]

# Control codes but for the line feed, the marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object) -> str:
    """A value as text that a terminal shows and does not obey."""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def say(text: object = "") -> None:
    print(plain(text))


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {plain(message)}", file=sys.stderr)


def show_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def show_facts(title: str, facts: Mapping[str, object]) -> None:
    """A heading, and under it a name and a value on each line."""
    say(title)
    width = max(map(len, facts), default=0)
    for name, value in facts.items():
        say(f"  {name:<{width}}  {plain(value)}")


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        table.add_column(plain(column), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    width = None if sys.stdout.isatty() else 10_000  # a pipe gets each row on one line
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
