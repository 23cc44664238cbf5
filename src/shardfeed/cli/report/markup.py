"""HTML in which every string is text unless `tag` made it."""

import html
from collections.abc import Iterable, Sequence

from shardfeed._display import printable
from shardfeed.cli.output import is_figure

_VOID = ("img", "meta")


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. `name` may carry classes, as in "p.note"; `_` in a keyword is `-`."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or None, **attributes}
    pairs = "".join(
        f' {key.replace("_", "-")}="{_attribute(value)}"'
        for key, value in given.items()
        if value is not None
    )
    return Html(f"<{name}{pairs}>" + ("" if name in _VOID else f"{joined(children)}</{name}>"))


def joined(children: object) -> Html:
    """Text, elements, and any nesting of lists of them. None is nothing."""
    if children is None or isinstance(children, Html):
        return children or Html()
    if isinstance(children, Iterable) and not isinstance(children, str):
        return Html("".join(map(joined, children)))
    return Html(html.escape(printable(children)))


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Html:
    sides = [".figure" * all(is_figure(row[i]) for row in rows) for i in range(len(columns))]

    def line(name: str, cells: Sequence[object]) -> Html:
        return tag("tr", [tag(name + side, cell) for side, cell in zip(sides, cells, strict=True)])

    body = tag("tbody", [line("td", row) for row in rows])
    return tag("div.scroll", tag("table", tag("thead", line("th", columns)), body))


def _attribute(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:.1f}".removesuffix(".0")
    return html.escape(printable(value))
