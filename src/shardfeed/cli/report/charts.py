"""Axes and marks as inline SVG, and spectrograms as PNG. Colours are classes of the style sheet."""

import base64
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed._display import amount
from shardfeed.cli.report.markup import Html, tag

WIDE, HALF, THIRD = 920, 450, 296  # widths, as the style sheet's columns have them

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 20, 40
_HEAT = [(8, 6, 28), (70, 20, 110), (170, 50, 110), (245, 125, 70), (252, 245, 175)]


class Axis(NamedTuple):
    """The range of one direction of a plot, with its ticks and its title."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    title: str = ""
    log: bool = False

    def share(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def short(value: float) -> str:
    """A tick's label: 1.5 k, and not 1.50 k."""
    number, _, unit = amount(value).partition(" ")
    return f"{float(number):g}{unit}" if unit else f"{value:g}"


def as_percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def linear(
    high: float,
    title: str = "",
    label: Callable[[float], str] = short,
    most_ticks: int = 5,
    whole: bool = True,
) -> Axis:
    """From 0 to `high`, with ticks a round number apart."""
    steps = (first * 10.0**power for power in range(0 if whole else -6, 20) for first in (1, 2, 5))
    step = next(step for step in steps if step * most_ticks >= high)
    ticks = [(step * i, label(step * i)) for i in range(int(high / step + 1e-9) + 1)]
    return Axis(0, high, ticks, title)


def doubling(low: int, high: int, title: str, most_ticks: int) -> Axis:
    powers = range((low - 1).bit_length(), high.bit_length())
    kept = powers[:: -(-len(powers) // most_ticks)]
    labels = [f"{2 ** (power % 10)}{' kMGTP'[power // 10]}".strip() for power in kept]
    return Axis(low, high, [*zip((2**power for power in kept), labels, strict=True)], title, True)


class Plot:
    """Collects marks in the units of two axes, and draws them as SVG."""

    def __init__(self, x: Axis, y: Axis, width: int = WIDE, height: int = 240) -> None:
        self._x, self._y, self._width, self._height = x, y, width, height
        self._marks: list[Html] = []

    def box(self, kind: str, xs: Sequence[float], ys: Sequence[float], hint: str = "") -> None:
        """A rectangle, with a hairline between it and its neighbours where there is room."""
        (left, right), (top, bottom) = sorted(map(self._at_x, xs)), sorted(map(self._at_y, ys))
        width = right - left - (1 if right - left > 3 else 0)
        shape = {"x": left, "y": top, "width": max(width, 0.4), "height": max(bottom - top, 0.8)}
        self._marks.append(tag(f"rect.{kind}", tag("title", hint) if hint else None, **shape))

    def area(self, kind: str, outline: Iterable[tuple[float, float]], hint: str) -> None:
        points = " ".join(f"{self._at_x(x):.1f},{self._at_y(y):.1f}" for x, y in outline)
        self._marks.append(tag(f"polygon.{kind}", tag("title", hint), points=points))

    def dots(self, kind: str, points: Iterable[tuple[float, float]]) -> None:
        path = "".join(f"M{self._at_x(x):.1f} {self._at_y(y):.1f}h0" for x, y in points)
        self._marks.append(tag(f"path.dots.{kind}", d=path))

    def rule(self, x: float, label: str) -> None:
        at, late = self._at_x(x), self._x.share(x) > 0.7
        self._marks.append(tag("line.rule", x1=at, x2=at, y1=_TOP - 12, y2=self._height - _BOTTOM))
        side = "end" if late else "start"
        self._marks.append(tag(f"text.{side}", label, x=at + (-4 if late else 4), y=_TOP - 5))

    def svg(self, description: str) -> Html:
        floor, right = self._height - _BOTTOM, self._width - _RIGHT
        grid, labels = [], []
        for value, label in self._y.ticks:
            y = self._at_y(value)
            grid.append(tag("line.grid", x1=_LEFT, x2=right, y1=y, y2=y))
            labels.append(tag("text.end", label, x=_LEFT - 6, y=y + 4))
        for value, label in self._x.ticks:
            x = self._at_x(value)
            grid.append(tag("line.axis", x1=x, x2=x, y1=floor, y2=floor + 4))
            labels.append(tag("text", label, x=x, y=floor + 17))
        labels.append(tag("text", self._x.title, x=(_LEFT + right) / 2, y=floor + 34))
        turned = f"translate(10 {(_TOP + floor) // 2}) rotate(-90)"
        labels.append(tag("text", self._y.title, transform=turned))
        labels.append(tag("line.axis", x1=_LEFT, x2=right, y1=floor, y2=floor))
        box = f"0 0 {self._width} {self._height}"
        svg = tag("svg", grid, self._marks, labels, viewBox=box, role="img", aria_label=description)
        return tag("div.scroll.wide", svg) if self._width == WIDE else svg

    def _at_x(self, value: float) -> float:
        return _LEFT + self._x.share(value) * (self._width - _LEFT - _RIGHT)

    def _at_y(self, value: float) -> float:
        return _TOP + (1 - self._y.share(value)) * (self._height - _TOP - _BOTTOM)


def heat_map(values: np.ndarray, most_columns: int = 900) -> str:
    """A `data:` URL of [bands, frames] as a picture, the lowest band at the bottom."""
    starts = np.arange(0, values.shape[1], -(-values.shape[1] // most_columns))
    sums = np.add.reduceat(values[::-1].astype(np.float64), starts, axis=1)
    means = sums / np.diff([*starts, values.shape[1]])
    low, high = np.percentile(means, [1, 99.8])
    levels = (np.clip((means - low) / ((high - low) or 1), 0, 1) * 63).astype(np.uint8)
    places = np.linspace(0, len(_HEAT) - 1, 64)
    palette = np.transpose([np.interp(places, range(len(_HEAT)), c) for c in np.transpose(_HEAT)])

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    png = [
        b"\x89PNG\r\n\x1a\n",
        chunk(b"IHDR", struct.pack(">II5B", *levels.shape[::-1], 8, 3, 0, 0, 0)),
        chunk(b"PLTE", palette.astype(np.uint8).tobytes()),
        chunk(b"IDAT", zlib.compress(np.pad(levels, [(0, 0), (1, 0)]).tobytes())),  # no filters
        chunk(b"IEND", b""),
    ]
    return "data:image/png;base64," + base64.b64encode(b"".join(png)).decode()
