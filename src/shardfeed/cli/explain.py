"""`shardfeed explain`: which files and documents were in a step."""

import posixpath
from collections import Counter
from typing import Annotated, Any

import typer

from shardfeed._errors import ConfigError
from shardfeed.cli.options import Tokenizer, with_target
from shardfeed.cli.output import AsJson, counted, one_line, say, show_json, show_table
from shardfeed.inspection.contents import Entry
from shardfeed.inspection.explanation import explain_step
from shardfeed.inspection.target import Target

_PREVIEW = 160  # characters


@with_target
def explain(
    target: Target,
    step: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The step, where the run's first batch is 0."),
    ] = None,
    position: Annotated[
        int | None,
        typer.Option(min=0, metavar="P", help="The step that began when loader.position was P."),
    ] = None,
    state: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A saved state: JSON, a PyTorch checkpoint, or a Trainer's checkpoint folder. "
            "Alone, it shows the batch that came next.",
        ),
    ] = None,
    after: Annotated[
        int,
        typer.Option(metavar="K", help="Go K steps on from there; -1 is the step before."),
    ] = 0,
    epochs: Annotated[
        bool,
        typer.Option(
            "--epochs",
            help="The run looped `for batch in loader`, and so dropped or filled each epoch's "
            "tail. [default: it used stream()]",
        ),
    ] = False,
    remix: Annotated[
        bool, typer.Option("--remix", help="The run went on from the state with this new mix.")
    ] = False,
    rank: Annotated[
        int | None, typer.Option(min=0, metavar="R", help="Show one rank. [default: all]")
    ] = None,
    tokenizer: Tokenizer = None,
    full: Annotated[
        bool, typer.Option("--full", help="Print texts whole; without a tokenizer, ids.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Name no documents, and so scan no token file.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the files and documents that were in a step.

    Give it the run's settings, its world size among them. A step is one batch on each rank.

    \b
      shardfeed explain data.yaml --step 41337 --world-size 64 --tokenizer gpt2
      shardfeed explain data.yaml --state ckpt/loader.json --after 337 --rank 3
    """
    if (step is None and position is None and state is None) or None not in (step, position):
        raise ConfigError("Say which step, with one of --step N, --position P and --state FILE.")
    if remix and state is None:
        raise ConfigError("--remix needs the --state at which the mix changed.")
    result = explain_step(
        target, step, position, state, after, epochs, remix, rank, tokenizer, full, quick
    )
    if as_json:
        show_json(result)
    else:
        _show(result, full)


def _show(result: dict[str, Any], full: bool) -> None:
    entries: list[Entry] = result["pieces"]
    name = "The step" if result["step"] is None else f"Step {result['step']:,}"
    say(
        f"{name} at position {result['position']:,}, in epoch {result['epoch']:,}, "
        f"with a world size of {result['world_size']:,}"
    )
    rows = {(e["rank"], e["row"]): e["source"] for e in entries if e["sample"] >= 0}
    sources = Counter(rows.values())
    of_sources = ", ".join(f"{count:,} of {source}" for source, count in sources.most_common())
    paths = {entry["path"] for entry in entries}
    home = posixpath.commonprefix(list(paths)).rpartition("/")[0] + "/"
    say(counted(len(rows), "row") + ("" if "default" in sources else f" ({of_sources})"))
    say(f"{counted(len(paths), 'file')} under {home}")
    say()

    table = [_cells(entry, home, result["unit"], "default" not in sources) for entry in entries]
    if "text" not in entries[0]:
        columns = [*dict.fromkeys(key for cells in table for key in cells)]
        show_table(columns, [[cells.get(key, "-") for key in columns] for cells in table])
        return
    for entry, cells in zip(entries, table, strict=True):
        say("  ".join(f"{key} {one_line(cell)}" for key, cell in cells.items()))
        text = entry["text"] if full else one_line(entry["text"], _PREVIEW)
        say("  | " + text.replace("\n", "\n  | "))


def _cells(entry: Entry, home: str, unit: str, mixed: bool) -> dict[str, object]:
    cells = {
        "rank": entry["rank"],
        "row": entry["row"],
        "source": entry["source"] if mixed else None,
        "sample": entry["sample"] if entry["sample"] >= 0 else "filler",
        "file": entry["path"].removeprefix(home),
        "offset": entry["offset"] if unit == "tokens" else None,
        unit: entry["length"],
        "document": entry.get("document"),
        "id": entry.get("utterance_id"),
        "language": entry.get("language"),
    }
    return {key: cell for key, cell in cells.items() if cell is not None}
