"""The facts, tables and sentences that commands show. Users' text has no control codes in them."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from shardfeed._display import amount, counted, duration, one_line, percent, printable
from shardfeed.datasets.inspector import Facts, Inspector, Shown

_PHASES = 4  # of a schedule, that get a column each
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


def source_table(kind: type[Inspector], sources: list[Facts]) -> list[Shown]:
    return [
        {"source": one["name"], "format": format_text(one), "shards": one["shards"] or None}
        | kind.columns(one)
        for one in sources
    ]


def format_text(facts: Facts) -> str:
    return ", ".join(filter(None, [facts["format"], facts["dtype"]]))


def mix_table(mix: Facts) -> list[Shown]:
    """Each group, and then its sources. Of a long schedule, only both ends are shown."""
    phases = mix["phases"] if len(mix["phases"]) > 1 else []
    phases = phases if len(phases) <= _PHASES else [*phases[: _PHASES - 1], phases[-1]]
    return [
        {
            "source": one["name"],
            "share": percent(one["share"]),
            "drawn": one["drawn"],
            "passes": f"{one['passes']:,.2f}",
            **{phase_name(phase): percent(_share_in(phase, one)) for phase in phases},
            "audio" if one["tokens"] is None else "tokens": _volume(one, ""),
            "steps": one["steps"] and round(one["steps"]),
        }
        for one in mix["recipe"]
    ]


def phase_name(phase: Facts) -> str:
    if phase["step"] is None:
        return f"from sample {phase['start']:,}"
    return f"from step {phase['step']:,}"


def run_sentences(run: Facts, mix: Facts | None) -> list[str]:
    """The run's length, and where its batch size and its weights change."""
    total = f" ({_volume(run, ' tokens')})" if run.keys() & {"tokens", "hours"} else ""
    epoch = f"An epoch has {counted(run['epoch_samples'], 'sample')}{total * (not run['steps'])}"
    total_size, ramp = run.get("global_batch_size"), run.get("ramp")
    if "epoch_steps" in run:
        epoch += f": {counted(run['epoch_steps'], 'step')}"
        if not total_size:
            epoch += f" at a world size of {run['world_size']:,}"
        elif not ramp:
            epoch += f" of {total_size:,} on all ranks together"
    sentences = [f"{epoch}."]
    if run["steps"]:
        epochs = run["samples"] / run["epoch_samples"]
        taken = f"{run['samples']:,} samples{total}"
        sentences.append(f"{run['steps']:,} steps take {taken}, or {epochs:,.2f} epochs.")
    if ramp:
        sizes = [f"{one['batch_size']:,} {phase_name(one)}" for one in ramp]
        sentences.append(f"The {'global ' * bool(total_size)}batch size is {_listed(sizes)}.")
    if mix and (changes := mix["phases"][1:]):
        sentences.append(f"Other weights hold {_listed([*map(_change, changes)])}.")
    return sentences


def _volume(facts: Facts, unit: str) -> str:
    """The tokens or the audio of a run, or of one source's part of it."""
    if facts.get("tokens") is None:
        return duration(facts["hours"] * 3600)
    return amount(facts["tokens"]) + unit


def _share_in(phase: Facts, member: Facts) -> float:
    shares, name = phase["shares"], member["name"]
    if member["is_group"]:
        return sum(share for leaf, share in shares.items() if leaf.startswith(f"{name}/"))
    return shares.get(name, 0)


def _change(phase: Facts) -> str:
    return phase_name(phase) + (
        "" if phase["tokens"] is None else f" ({amount(phase['tokens'])} tokens)"
    )


def _listed(items: list[str]) -> str:
    if len(items) > _PHASES:
        items = [*items[: _PHASES - 1], "...", items[-1]]
    return ", ".join(items)
