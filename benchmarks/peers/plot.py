"""The rates as bars."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

OURS, OTHERS, TEXT = "#1f6fd0", "#a6adb7", "#24292f"


def plot(panels: dict[str, dict[str, list[float]]], path: Path) -> None:
    """One panel a title. A bar is a contender's median rate, and its whisker their range."""
    style = {"font.size": 9, "svg.hashsalt": "peers", "svg.fonttype": "none", "text.color": TEXT}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(9.5, 5.6), layout="constrained")
        for axes, (title, rates) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
            names = sorted(rates, key=lambda name: median(rates[name]))
            for place, name in enumerate(names):
                rate, own = median(rates[name]), rates[name]
                axes.barh(place, rate, 0.7, color=OURS if name.startswith("shardfeed") else OTHERS)
                axes.hlines(place, min(own), max(own), TEXT, linewidth=0.8)
                label = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
                axes.annotate(
                    label, (max(own), place), (4, 0), textcoords="offset points", va="center"
                )
            axes.set_title(title, loc="left", fontweight="bold")
            axes.set_yticks(range(len(names)), names)
            axes.set(xticks=[], xlim=(0, 1.15 * max(map(max, rates.values()))))
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
