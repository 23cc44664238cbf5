"""The report's charts, as SVG or PNG in `data:` URLs. They hold no text of the data's."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import image, rc_context
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from shardfeed.datasets.inspector import Units

GREY = "#8b93a1"  # which can be read on a light page and on a dark one
PADDING = "#8b93a155"

_WIDTH = 9.6  # inches, for the whole page
_STYLE: Any = {
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], GREY),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right"], False),
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "shardfeed",  # so that the same data gives the same page
}


class Chart:
    """One pair of axes. Its methods return its URL."""

    def __init__(self, x: str, y: str, height: float = 2.4, columns: int = 1) -> None:
        """`columns` says how many such charts stand side by side."""
        width = _WIDTH / columns
        with rc_context(_STYLE):
            self._figure = Figure((width, height))
            box = (0.7 / width, 0.5 / height, 1 - 0.9 / width, 1 - 0.6 / height)
            self._axes = self._figure.add_axes(box, xlabel=x, ylabel=y)
        self._axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        self._axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    def shares(self, edges: Sequence[int], by_colour: Mapping[str, Sequence[float]]) -> str:
        """Stacked shares, each of which holds from one edge to the next."""
        floor = np.zeros(len(edges) - 1)
        for colour, shares in by_colour.items():
            self._axes.stairs(floor + shares, edges, baseline=floor, fill=True, color=colour)
            floor = floor + shares
        self._axes.set_xlim(0, edges[-1])
        self._axes.yaxis.set_major_formatter(PercentFormatter(1))
        return self._url()

    def lengths(
        self, edges: list[int], counts: list[int], colour: str, units: Units, limit: int | None
    ) -> str:
        self._axes.stairs(counts, np.divide(edges, units.per_second or 1), fill=True, color=colour)
        if not units.per_second:
            self._axes.set_xscale("log", base=2)
            self._axes.xaxis.set_major_formatter("{x:,.0f}")
        if limit:
            self._axes.axvline(limit, color=GREY, linestyle="--")
        self._axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        self._axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        return self._url()

    def dots(self, positions: np.ndarray, places: np.ndarray, colours: np.ndarray) -> str:
        size = 4 if len(positions) < 500 else 2
        for colour in dict.fromkeys(colours):
            own = colours == colour
            self._axes.plot(positions[own], places[own], "o", color=colour, markersize=size, mew=0)
        self._axes.set_ylim(0, 1)
        self._axes.yaxis.set_major_formatter(PercentFormatter(1))
        return self._url()

    def rows(self, rows: Sequence[Sequence[tuple[float, str]]]) -> str:
        """A bar for each row, made of pieces that each have a length and a colour."""
        boxes, colours = [], []
        for number, pieces in enumerate(rows):
            left, top, bottom = 0.0, number - 0.42, number + 0.42
            for length, colour in pieces:
                right = left + length
                boxes.append([(left, top), (right, top), (right, bottom), (left, bottom)])
                colours.append(colour)
                left = right
        self._axes.add_collection(PolyCollection(boxes, facecolors=colours))
        self._axes.set(xlim=(0, left), ylim=(len(rows) - 0.5, -0.5), yticks=[])
        return self._url()

    def _url(self) -> str:
        with rc_context(_STYLE), io.BytesIO() as file:
            self._figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
            return _data_url("image/svg+xml", file.getvalue())


def heat_map(values: np.ndarray, most_columns: int = 900) -> str:
    """[bands, frames] as a picture, the lowest band at the bottom."""
    values = values[:, :: -(-values.shape[1] // most_columns)].astype(np.float32)
    low, high = np.percentile(values, [1, 99.8])
    with io.BytesIO() as file:
        image.imsave(file, values, low, high, "magma", "png", origin="lower")
        return _data_url("image/png", file.getvalue())


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
