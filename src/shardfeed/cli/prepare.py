"""`shardfeed prepare text`, `chat` and `speech`, whose options are those functions' arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import typer

from shardfeed import prepare
from shardfeed._display import duration, shortened
from shardfeed.cli.options import KeyOptions, parameter, with_options
from shardfeed.cli.output import JSON_OPTION, say, show_facts, show_json
from shardfeed.config.keys import keys_of
from shardfeed.config.settings import located
from shardfeed.config.values import ValueOrigin

# Each subcommand, and how its output is opened.
OPENINGS = {
    "text": "sf.tokens({!r})",
    "chat": "sf.tokens({!r}).pack(seq_len)",
    "speech": "sf.utterances({!r})",
}

_LABELS = {
    "empty": "empty documents left out",
    "inner_ends": "end tokens inside documents",
    "dropped_reasoning": "turns without their reasoning",
    "skipped": "bad records skipped",
}


def command(name: str) -> Callable[..., None]:
    function = getattr(prepare, name)
    known = keys_of(function, 0)
    inputs = known.pop("inputs")

    def run(given: dict[str, Any], inputs: list[str], as_json: bool) -> None:
        arguments = {}
        for key, value in given.items():
            with located(key):
                arguments[key] = None if value is None else known[key].read(value, ValueOrigin())
        summary = function(inputs, **arguments)
        if as_json:
            show_json({**vars(summary), "folder": str(summary.folder)})
        else:
            _show(summary, OPENINGS[name])

    run.__doc__ = (inspect.getdoc(function) or "").partition("\n\n")[0]
    required = inspect.Parameter.empty
    own = [
        parameter("inputs", list[str], typer.Argument(metavar="INPUT", help=inputs.help), required),
        parameter("as_json", bool, JSON_OPTION, False),
    ]
    return with_options(run, own, KeyOptions(known, known))


def _show(summary: prepare.Summary, opening: str) -> None:
    if summary.example:
        say("One conversation, with its scored tokens marked [[like this]]:\n")
        say(shortened(summary.example) + "\n")
    facts: dict[str, object] = {}
    for name, count in summary.counts.items():
        if name == "samples":
            facts["audio"] = duration(count / 16_000)
        elif name == "shards" and summary.reused:
            facts[name] = f"{count:,} ({summary.reused:,} from an earlier run)"
        elif count or name == "shards":
            facts[_LABELS.get(name, name.replace("_", " "))] = count
    facts |= {name: value for name in ("column", "engine") if (value := getattr(summary, name))}
    show_facts(f"Prepared {summary.folder} in {summary.seconds:,.1f} s", facts)
    if summary.counts["shards"]:
        say(f"Open it with {opening.format(str(summary.folder))}")
