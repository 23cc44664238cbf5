"""`shardfeed explain`: what was in some steps, and in which steps a document is."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from shardfeed._checks import integer, optional_integer
from shardfeed._display import counted, one_line
from shardfeed._errors import ConfigError
from shardfeed._strings import common_prefix
from shardfeed.cli.output import say, show_json, show_table
from shardfeed.datasets.inspector import Entry, Inspector, marked
from shardfeed.inspection.explanation import Detail, Explainer
from shardfeed.inspection.steps import StepCounting
from shardfeed.inspection.target import Target

_LINES = 16  # of a default listing, which with its heading fits a terminal of 24
_PREVIEW = 150  # characters of each span
_SPANS = 6  # in a preview
_SOURCES = 5  # in the heading


def explain(
    target: Target,
    step: int | None = None,
    steps: str | None = None,
    position: str | None = None,
    state: str | None = None,
    after: int = 0,
    epochs: bool = False,
    trainer: bool = False,
    accumulation: int = 1,
    remix: bool = False,
    changed: Sequence[str] = (),
    sort: Literal["repetition", "rarity"] | None = None,
    source: str | None = None,
    document: str | None = None,
    rank: int | None = None,
    limit: int | None = None,
    tokenizer: str | None = None,
    full: bool = False,
    quick: bool = False,
    as_json: bool = False,
) -> None:
    """List what was in some steps, or the steps that hold a document.

    Give it the run's settings, its world size among them, or a --state. A step is one batch on each
    rank, or under a global_batch_size one update. Scored tokens are [[marked]].

      shardfeed explain data.yaml --step 41337 --world-size 64 --tokenizer gpt2
      shardfeed explain data.yaml --state ckpt/ --steps 41200:41400 --sort repetition
      shardfeed explain data.yaml --state ckpt/ --trainer --accumulation 4 --step 100
      shardfeed explain data.yaml --source web --document 714 --world-size 64

    Args:
        step: The step, where the run's first is 0.
        steps: A:B, for the steps from A to before B.
        position: The step that began at this loader.position, or that holds an amount such as
            "10B tokens".
        state: A saved state: JSON, a PyTorch checkpoint, or a Trainer's checkpoint folder. Steps
            are then the run's own. Alone, it shows the batch that came next.
        after: Go this many steps on from there; -1 is the step before.
        epochs: The run used `for batch in loader`, and not stream(), and so dropped or filled each
            epoch's tail.
        trainer: Number steps as transformers' Trainer does: from 1, looping over epochs.
        accumulation: Number optimizer steps, of this many batches each.
        remix: The run went on from the state with this new mix.
        changed: Accept that this source's data differs from the state's.
        sort: List the most suspect rows first, each with its suspect stretch.
        source: The source that has --document.
        document: List the steps that hold the document with this number, or this utterance id.
        rank: Show only this rank.
        limit: List this many rows, or with 0 all; by default a screenful.
        tokenizer: Decode with this tokenizer.json or hub name, and not with the recorded one.
        full: Print all texts whole; without a tokenizer, ids.
        quick: Name no documents, and so scan no token file.
    """
    if sum(one is not None for one in (step, steps, position)) > 1:
        raise ConfigError("Say which step with only one of --step, --steps and --position.")
    numbers = _step_numbers(step, steps, after)
    if document is not None and (position is not None or sort):
        raise ConfigError("--document takes neither --position nor --sort.")
    if document is None and source is not None:
        raise ConfigError("--source says whose --document to find. Give that too.")
    if document is None and numbers is None:
        if position is None and state is None:
            raise ConfigError(
                "Say which step, with --step N, --steps A:B, --position P or --state."
            )
        if trainer or accumulation > 1:
            raise ConfigError("--trainer and --accumulation need a --step or --steps to number.")

    is_screenful = limit is None and (sort is not None or not (as_json or full))
    most_rows = _LINES if is_screenful else optional_integer("--limit", limit, 0) or None
    rank, accumulation = (
        optional_integer("--rank", rank, 0),
        integer("--accumulation", accumulation),
    )
    detail = Detail(rank, most_rows, not quick or document is not None, full, tokenizer)
    counting = StepCounting(state, remix, epochs or trainer, accumulation, int(trainer), changed)
    explainer = Explainer(target, counting, detail)
    if document is not None:
        result = explainer.find(source, document, numbers)
    elif numbers is not None:
        result = explainer.explain(explainer.steps.numbered(numbers), sort)
    else:
        result = explainer.explain(explainer.steps.at(position, after), sort)

    if as_json:
        show_json(result)
    elif document is not None:
        _show_found(result, most_rows)
    else:
        _show(target.kind, result, full, _LINES if is_screenful else None)


def _step_numbers(step: int | None, steps: str | None, after: int) -> range | None:
    if steps is None:
        return None if step is None else range(step + after, step + after + 1)
    match = re.fullmatch(r"(\d{1,19}):(\d{1,19})", steps.replace("_", "").replace(",", ""))
    if not match or int(match[1]) >= int(match[2]):
        raise ConfigError(f"--steps takes A:B with A below B, as in 100:300, not {steps!r}.")
    return range(int(match[1]) + after, int(match[2]) + after)


def _show(kind: type[Inspector], result: dict[str, Any], full: bool, lines: int | None) -> None:
    entries: list[Entry] = result.get("suspects", result["pieces"])
    has_text = any("text" in entry or "mapped" in entry for entry in entries)
    most = lines and lines // (1 + has_text + any("mapped" in entry for entry in entries))
    is_small = "sort" not in result and result["rows"] <= _LINES and len(entries) <= 3 * _LINES
    shown = entries if is_small else entries[:most]
    home = common_prefix([entry["path"] for entry in shown]).rpartition("/")[0] + "/"
    _show_heading(result, home)
    table = [_cells(entry, home, result, kind) for entry in shown]
    if has_text:
        for entry, cells in zip(shown, table, strict=True):
            say("  ".join(f"{key} {one_line(cell)}" for key, cell in cells.items()))
            if "text" in entry:
                _show_text("  | ", entry.get("spans") or [entry | {"scored": None}], full)
            if "mapped" in entry:
                _show_text("  mapped: ", entry["mapped"], full)
    else:
        show_table(table)
    rows = len({(entry["position"], entry["rank"], entry["row"]) for entry in shown})
    if rows < result["rows"] or len(shown) < len(entries):
        advice = "" if "sort" in result else ", and --sort repetition|rarity the suspect ones"
        say(f"That is the start of {counted(result['rows'], 'row')}. --limit 0 lists all{advice}.")


def _show_heading(result: dict[str, Any], home: str) -> None:
    first, last = result["step"], result["last_step"]
    name = "The step" if first is None else f"Step {first:,}"
    name = name if first == last else f"Steps {first:,} to {last:,}"
    say(
        f"{name} at position {result['position']:,}, in epoch {result['epoch']:,}, "
        f"with a world size of {result['world_size']:,}"
    )
    sources = [f"{count:,} of {source}" for source, count in result["sources"].items()]
    listed = ", ".join(sources[:_SOURCES] + ["..."] * (len(sources) > _SOURCES))
    of_sources = f" ({listed})" if _names_sources(result) else ""
    order = f", by {result['sort']}" if "sort" in result else ""
    say(counted(result["rows"], "row") + of_sources + order)
    say(f"Files are under {home}")
    say()


def _names_sources(result: dict[str, Any]) -> bool:
    """A bare dataset's name says nothing, nor does that of a row which is only a filler."""
    return bool(result["sources"].keys() - {"default"})


def _cells(
    entry: Entry, home: str, result: dict[str, Any], kind: type[Inspector]
) -> dict[str, object]:
    cells = {
        "score": round(entry["score"]) if "score" in entry else None,
        "step": entry["step"] if result["step"] != result["last_step"] else None,
        "position": entry["position"] if result["batches"] > 1 and "sort" not in result else None,
        "rank": entry["rank"],
        "row": entry["row"],
        "source": entry["source"] if _names_sources(result) else None,
        "sample": entry["sample"] if entry["sample"] >= 0 else "filler",
        "file": entry["path"].removeprefix(home),
        **kind.cells(entry),
    }
    return {key: cell for key, cell in cells.items() if cell is not None}


def _show_text(margin: str, spans: list[dict[str, Any]], full: bool) -> None:
    if not full:
        spans = _previews(spans)
    say(margin + marked(spans).replace("\n", "\n" + margin))


def _previews(spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One line. Each span keeps both its ends, as a wrong mask shows at the edges."""
    tail, previews = _PREVIEW // 2 if len(spans) > 1 else 0, []
    for span in spans[:_SPANS]:
        text = re.sub(r"(?s)(.)\1{11,}", lambda m: f"<{m[1]!r} x {len(m[0]):,}>", span["text"])
        if len(text) > _PREVIEW:
            text = f"{text[: _PREVIEW - tail]}...{text[len(text) - tail :]}"
        previews.append(span | {"text": one_line(text)})
    return previews + [{"text": "...", "scored": None}] * (len(spans) > _SPANS)


def _show_found(result: dict[str, Any], most: int | None) -> None:
    of_source = "" if result["source"] == "default" else f" of {result['source']}"
    name = f"Document {result['document']}{of_source}"
    if not result["samples"]:
        say(f"{name} is in no sample: it is empty, or the view drops it.")
        return
    say(
        f"{name} is in {counted(len(result['samples']), 'sample')}, and trained on in "
        f"{counted(len(result['steps']), 'step')} before position {result['until']:,}."
    )
    if result["passed_over"]:
        say(
            f"The run passes over it {counted(result['passed_over'], 'time')}, in a skip or a tail."
        )
    if found := result["found"]:
        columns = ["step", "epoch", "position", "rank", "row", "sample"]
        say()
        show_table([{key: one[key] for key in columns} for one in found[:most]])
        if len(found) > len(found[:most]):
            say(f"That is the start of {counted(len(found), 'row')}. --limit 0 lists all.")
