"""`shardfeed inspect`: what some data holds, and what a loader would make of it."""

import sys
from typing import Annotated

import typer

from shardfeed._display import byte_size, duration, percent
from shardfeed.cli.options import RunSteps, with_target
from shardfeed.cli.output import AsJson, say, show_facts, show_json, show_table
from shardfeed.cli.tables import left_out, length_text, mix_table, run_sentences, source_table
from shardfeed.inspection.lengths import FRAMES_A_SECOND
from shardfeed.inspection.source_facts import Facts
from shardfeed.inspection.summary import DataSummary
from shardfeed.inspection.target import Target

_BAR = 40  # columns
_MOST_DETAILED = 4  # sources that are shown in full; more make a table


@with_target
def inspect(
    target: Target,
    steps: RunSteps = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Count no documents, and so scan no token file.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show format, size, lengths, what is dropped, and the mix.

    \b
      shardfeed inspect fineweb/ --bos 50256 --view pack --seq-len 2048
      shardfeed inspect mel/manifest.parquet
      shardfeed inspect data.yaml --steps 100000 --world-size 64
    """
    target.take_splits_apart()
    summary = DataSummary(target, scan=not quick, steps=steps)
    facts = summary.facts
    if as_json:
        show_json(facts)
        return
    sources = facts["sources"]
    if len(sources) == 1:
        _show_source(facts["path"], sources[0] | facts, quick)
    elif target.is_speech or len(sources) > _MOST_DETAILED:
        unit = "frames" if target.is_speech else "tokens"
        _show_source(facts["path"], facts | {"lengths": summary.all_lengths().summary(unit)}, quick)
        say()
        show_table(*source_table(sources))
    else:
        say(facts["path"])
        for source in sources:
            say()
            _show_source(source["name"], source, quick)
    if facts["run"] and (facts["mix"] or "epoch_steps" in facts["run"]):
        say()
        _show_run(facts["run"], facts["mix"])


def _show_source(title: str, facts: Facts, quick: bool) -> None:
    lines: dict[str, object] = {"format": f"{facts['format']}, {facts['dtype']}".rstrip(", ")}
    if facts["shards"]:
        lines["shards"] = f"{facts['shards']:,} ({byte_size(facts['bytes'])})"
    lines |= _speech_lines(facts) if facts["kind"] == "utterances" else _token_lines(facts, quick)
    if lengths := facts["lengths"]:
        lines["lengths"] = ", ".join(
            f"{key} {length_text(lengths[key], lengths['unit'])}"
            for key in ("min", "median", "mean", "p99", "max")
        )
    show_facts(title, lines)
    if lengths and lengths["min"] < lengths["max"]:
        say()
        _show_histogram(lengths)
    languages = facts.get("languages", {})
    names = {source["name"] for source in facts.get("sources", ())}
    if len(languages) > 1 and names != languages.keys():
        say()
        rows = [
            [name, own["utterances"], duration(own["hours"] * 3600)]
            for name, own in languages.items()
        ]
        show_table(["language", "utterances", "audio"], rows)


def _token_lines(facts: Facts, quick: bool) -> dict[str, object]:
    lines: dict[str, object] = {"tokens": facts["num_tokens"]}
    if facts["num_documents"] is not None:
        empty, found = facts.get("empty_documents"), facts.get("boundaries")
        notes = [found and ("as stored" if found == "index" else f"by {found}")]
        notes += [empty and f"{empty:,} empty"]
        lines["documents"] = ", ".join([f"{facts['num_documents']:,}", *filter(None, notes)])
    elif not quick:
        lines["documents"] = "not known; give --eos or --bos"
    if gone := facts.get("left_out"):
        lines["left out"] = (
            f"{gone['documents']:,} documents, {gone.get('tokens', 0):,} tokens, by where"
        )
    lines |= {
        key: facts[key] for key in ("column", "mask", "tokenizer", "vocab_size") if facts.get(key)
    }
    if facts.get("view"):
        dropped = facts["dropped_tokens"]
        lines["samples"] = f"{facts['samples']:,} of {facts['view']}({facts['seq_len']})"
        lines["dropped"] = f"{dropped:,} tokens ({percent(dropped / facts['num_tokens'])})"
        if facts["dropped_documents"]:
            lines["dropped"] = (
                f"{lines['dropped']}, of {facts['dropped_documents']:,} long documents"
            )
        lines["padding"] = percent(facts["padding"])
    return lines


def _speech_lines(facts: Facts) -> dict[str, object]:
    lines: dict[str, object] = {}
    if facts.get("bands"):
        lines |= {"features": facts["features"]} if facts["features"] else {}
        lines["bands"] = f"{facts['bands']}, normalize={facts['normalize']}"
    languages = facts["languages"]
    lines |= {
        "utterances": facts["utterances"],
        "audio": duration(facts["hours"] * 3600),
        "languages": next(iter(languages)) if len(languages) == 1 else len(languages),
        "left out": left_out(facts),
    }
    return lines | ({"truncated": facts["truncated"]} if facts["truncated"] else {})


def _show_histogram(lengths: Facts) -> None:
    bins = lengths["histogram"]
    if lengths["unit"] == "tokens":
        labels = [f"{one['from']:,} to {one['below'] - 1:,}" for one in bins]
    else:
        labels = [
            f"{one['from'] / FRAMES_A_SECOND:g} to {one['below'] / FRAMES_A_SECOND:g} s"
            for one in bins
        ]
    most, width = max(one["count"] for one in bins), max(map(len, labels))
    block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    for label, one in zip(labels, bins, strict=True):
        bar = block * -(-_BAR * one["count"] // most)
        say(f"  {label:>{width}}  {one['count']:>{len(f'{most:,}')},}  {bar}".rstrip())


def _show_run(run: Facts, mix: Facts | None) -> None:
    for sentence in run_sentences(run, mix):
        say(sentence)
    if mix:
        say()
        show_table(*mix_table(mix))
