"""Fills the report's template, `page.html`."""

from collections import Counter
from itertools import groupby
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from shardfeed import _display
from shardfeed._errors import DataError
from shardfeed.cli import output
from shardfeed.cli.report.charts import GREY, PADDING, Chart, heat_map
from shardfeed.datasets.inspector import Entry, Facts
from shardfeed.inspection.measuring import Survey

_COLOURS = ("#3b76d1", "#e58a2b", "#2a9d84", "#cc5078", "#8668cf", "#5bb8de", "#b5a42a")
_MOST_HISTOGRAMS = 12
_DRAWN_ROWS, _QUOTED_ROWS = 64, 4  # of a batch

Row = list[Entry]


class ReportPage:
    """What the template asks for, beyond the survey's own facts."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._kind = survey, survey.target.kind
        self._units = self._kind.units
        self._colours = dict(zip(survey.by_share, _COLOURS, strict=False))

    def render(self, first_step: int) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, ""),
            autoescape=True,
            finalize=lambda value: (
                value if isinstance(value, Markup) else _display.printable(value)
            ),
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return environment.get_template("page.html").render(
            page=self,
            survey=self._survey,
            facts=self._survey.facts,
            kind=self._kind,
            first_step=first_step,
            display=_display,
            output=output,
            padding_colour=PADDING,
        )

    def colour(self, source: str) -> str:
        """The sources with the largest shares each have their own."""
        return self._colours.get(source, GREY)

    def legend(self) -> dict[str, str]:
        others = len(self._survey.by_share) - len(self._colours)
        named = {colour: name for name, colour in self._colours.items()}
        return named | ({GREY: _display.counted(others, "other source")} if others else {})

    def mix_chart(self) -> str:
        end = self._survey.samples
        phases = [phase for phase in self._survey.facts["mix"]["phases"] if phase["start"] < end]
        shares = {colour: [0.0] * len(phases) for colour in self.legend()}
        for number, phase in enumerate(phases):
            for name, share in phase["shares"].items():
                shares[self.colour(name)][number] += share
        return Chart("samples", "share").shares([*(one["start"] for one in phases), end], shares)

    def length_charts(self) -> dict[str, str]:
        """Of the sources with the largest shares, on one scale."""
        survey, units, seq_len = self._survey, self._units, self._survey.target.seq_len
        names = [name for name in survey.by_share if survey.lengths[name]][:_MOST_HISTOGRAMS]
        if not names:
            return {}
        columns = 2 if len(names) == 4 else min(len(names), 3)
        lengths = [length for name in names for length in survey.lengths[name]]
        lengths += [seq_len] if seq_len else []
        edges = units.edges(min(lengths), max(lengths), 4 if columns == 1 else 2)
        return {
            name: Chart(self._axis, f"{units.item}s", 2, columns).lengths(
                edges, survey.lengths[name].histogram(edges), self.colour(name), units, seq_len
            )
            for name in names
        }

    def padding_chart(self) -> str:
        shares = [1 - used / capacity for used, capacity in self._survey.padding]
        return Chart("step", "padding", 1.9).shares(range(len(shares) + 1), {GREY: shares})

    def balance_chart(self) -> str:
        waiting = [1 - busy for busy in self._survey.facts["measured"]["balance"]["each_update"]]
        return Chart("update", "waiting", 1.9).shares(range(len(waiting) + 1), {GREY: waiting})

    def shuffle_chart(self, end: int, columns: int) -> str:
        dots = self._survey.scatter(end)
        colours = np.array([*map(self.colour, self._survey.contents.names)])[dots.source]
        chart = Chart("samples", "place in its source", 3, columns)
        return chart.dots(dots.position, dots.place, colours)

    def batch(self, step: int) -> Facts:
        entries = self._survey.entries(step)
        rows = [[*own] for _, own in groupby(entries, lambda entry: entry["row"])]
        used, capacity = self._survey.usage(step)
        width = capacity // len(rows)
        drawn = [self._bar(row, width) for row in rows[:: -(-len(rows) // _DRAWN_ROWS)]]
        return {
            "rows": len(rows),
            "width": width,
            "padding": 1 - used / capacity,
            "chart": Chart(self._axis, "rows", 0.8 + min(0.14 * len(drawn), 2.4)).rows(drawn),
            "quoted": _varied(rows),
        }

    def picture(self, entry: Entry) -> dict[str, Any]:
        try:
            values = self._survey.target.inspectors[entry["source"]].picture(entry)
        except DataError as error:
            return {"error": str(error)}
        return {} if values is None else {"url": heat_map(values)}

    @property
    def _axis(self) -> str:
        return "seconds" if self._units.per_second else self._units.length

    def _bar(self, row: Row, width: int) -> list[tuple[float, str]]:
        """Every other piece is paler, which shows where a document ends."""
        pieces = [
            (e["length"], self.colour(e["source"]) + "80" * (n % 2)) for n, e in enumerate(row)
        ]
        pieces.append((width - sum(length for length, _ in pieces), PADDING))
        return [(length / (self._units.per_second or 1), colour) for length, colour in pieces]


def _varied(rows: list[Row]) -> list[Row]:
    """Rows from as many sources as possible, preferring those that hold several documents."""
    turns: Counter[str] = Counter()
    ranked = []
    for number, row in sorted(enumerate(rows), key=lambda pair: len(pair[1]) == 1):
        turns[row[0]["source"]] += 1
        ranked.append((turns[row[0]["source"]], len(row) == 1, number))
    return [rows[number] for number in sorted(n for *_, n in sorted(ranked)[:_QUOTED_ROWS])]
