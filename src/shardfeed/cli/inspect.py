"""`shardfeed inspect`: what some data holds, and what a loader would make of it."""

import sys

from shardfeed._display import byte_size, one_line
from shardfeed.cli.output import (
    format_text,
    mix_table,
    run_sentences,
    say,
    show_facts,
    show_json,
    show_table,
    source_table,
)
from shardfeed.datasets.inspector import Facts, Inspector, Units
from shardfeed.inspection.summary import summarize
from shardfeed.inspection.target import Target

_BAR = 40  # columns
_MOST_DETAILED = 4  # sources that are shown in full; more make a table


def inspect(
    target: Target,
    steps: int | None = None,
    quick: bool = False,
    tokenizer: str | None = None,
    as_json: bool = False,
) -> None:
    """Show format, size, lengths, what is dropped, what a loss mask scores, and the mix.

      shardfeed inspect fineweb/ --bos 50256 --view pack --seq-len 2048
      shardfeed inspect mel/manifest.parquet
      shardfeed inspect data.yaml --steps 100000 --world-size 64

    Args:
        steps: The run's length in steps; by default one epoch.
        quick: Count no documents, and so scan no token file.
        tokenizer: Decode with this tokenizer.json or hub name, and not with the recorded one.
    """
    target.take_splits_apart()
    facts, _ = summarize(target, steps, tokenizer, scan=not quick)
    if as_json:
        show_json(facts)
        return
    kind, sources, run, mix = target.kind, facts["sources"], facts["run"], facts["mix"]
    if len(sources) == 1:
        _show_source(kind, facts["path"], sources[0] | facts)
    elif len(sources) > min(_MOST_DETAILED, len(target.config.sources)):
        _show_source(kind, facts["path"], facts)
        say()
        show_table(source_table(kind, sources))
        for source in sources:
            _show_example(source, f" of {source['name']}")
    else:
        say(one_line(facts["path"]))
        for source in sources:
            say()
            _show_source(kind, source["name"], source)
    if run and (mix or "epoch_steps" in run):
        say("\n".join(["", *run_sentences(run, mix)]))
    if mix:
        say()
        show_table(mix_table(mix))


def _show_source(kind: type[Inspector], title: str, facts: Facts) -> None:
    shards = f"{facts['shards']:,} ({byte_size(facts['bytes'])})" if facts["shards"] else None
    lines = {"format": format_text(facts), "shards": shards} | kind.lines(facts)
    if lengths := facts["lengths"]:
        keys = ("min", "median", "mean", "p99", "max")
        lines["lengths"] = ", ".join(f"{key} {kind.units.text(lengths[key])}" for key in keys)
    show_facts(title, lines)
    if lengths and lengths["min"] < lengths["max"]:
        say()
        _show_histogram(lengths["histogram"], kind.units)
    if parts := kind.breakdown(facts):
        say()
        show_table(parts)
    _show_example(facts, "")


def _show_example(facts: Facts, of_source: str) -> None:
    if example := facts.get("example"):
        say(f"\n  An example{one_line(of_source)}, with its scored tokens [[marked]]:")
        say("  | " + example.replace("\n", "\n  | "))


def _show_histogram(bins: list[Facts], units: Units) -> None:
    labels = [units.range_text(one["from"], one["below"]) for one in bins]
    most, width = max(one["count"] for one in bins), max(map(len, labels))
    block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    for label, one in zip(labels, bins, strict=True):
        bar = block * -(-_BAR * one["count"] // most)
        say(f"  {label:>{width}}  {one['count']:>{len(f'{most:,}')},}  {bar}".rstrip())
