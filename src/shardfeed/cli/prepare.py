"""`shardfeed prepare text`, `chat`, `pairs` and `speech`, with those functions' arguments."""

import shardfeed.prepare
from shardfeed._display import duration, shortened
from shardfeed.cli.options import Options, take_arguments
from shardfeed.cli.output import say, show_facts, show_json
from shardfeed.config.keys import keys_of
from shardfeed.prepare import Summary

_OPENINGS = {
    "text": "sf.tokens({!r})",
    "chat": "sf.tokens({!r}).pack(seq_len)",
    "pairs": "sf.pairs({!r}).pack(seq_len)",
    "speech": "sf.utterances({!r})",
}
_LABELS = {
    "empty": "empty documents left out",
    "inner_ends": "end tokens inside documents",
    "dropped_reasoning": "turns without their reasoning",
    "skipped": "bad records skipped",
}


def prepare(name: str, words: list[str]) -> None:
    """Turn raw text, chats, preference pairs or audio into shards."""
    function = getattr(shardfeed.prepare, name)
    options, known = Options(f"prepare {name}", function, "INPUT... "), keys_of(function, 0)
    options.add_argument("inputs", nargs="+", metavar="INPUT", help=known.pop("inputs").help)
    options.add_keys(known, known)
    with options.advising():
        given = options.given(words)
        summary = function(given["inputs"], **take_arguments(given, known))
    if "json" in given:
        show_json({**vars(summary), "folder": str(summary.folder)})
    else:
        _show(summary, _OPENINGS[name])


def _show(summary: Summary, opening: str) -> None:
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
