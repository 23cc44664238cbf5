"""What commands print. Paths and users' text stay text: no markup, no control codes."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

JSON_OPTION = typer.Option("--json", help="Print one JSON object instead.")
AsJson = Annotated[bool, JSON_OPTION]

# Control codes but for the line feed, the marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FIGURE = re.compile(r"-|<?[0-9][0-9,.]*(%| s| min| hours| bytes| .iB| [kMBT])?")


def plain(value: object) -> str:
    """A value as text that a terminal shows and does not obey."""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def one_line(value: object, most: int | None = None) -> str:
    """Text with its line breaks spelt out, cut to about `most` characters."""
    text = value[:most] + "..." * bool(most and value[most:]) if isinstance(value, str) else value
    return plain(text).replace("\n", "\\n")


def shortened(example: str) -> str:
    """Cut the middle out of long stretches of marked text. A wrong mask shows at their ends."""
    stretches = re.split(r"(\[\[|\]\])", example)
    return "".join(s if len(s) <= 700 else f"{s[:300]} [...] {s[-300:]}" for s in stretches)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def percent(share: float) -> str:
    """Never 0% for what is merely small."""
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.{2 if 0 < share < 0.01 else 1}%}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def is_figure(cell: object) -> bool:
    """Whether a table's cell is a number, perhaps with a unit, and so stands on the right."""
    return isinstance(cell, int) or _FIGURE.fullmatch(str(cell)) is not None


def amount(value: float) -> str:
    """A large number to three digits, as in 1.20 M."""
    return _scaled(value, 1000, ("", " k", " M", " B", " T"))


def byte_size(size: float) -> str:
    return _scaled(size, 1024, (" bytes", " KiB", " MiB", " GiB", " TiB", " PiB"))


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    decimals = 0 if value >= 99.95 or not power else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f}{units[power]}"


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
    rows = list(rows)
    for place, column in enumerate(columns):
        figures = all(is_figure(row[place]) for row in rows)
        table.add_column(plain(column), overflow="fold", justify="right" if figures else "left")
    for row in rows:
        table.add_row(*map(plain, row))
    width = None if sys.stdout.isatty() else 10_000  # a pipe gets each row on one line
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
