"""`shardfeed explain`: which files and documents were in a step."""

import posixpath
from collections import Counter
from typing import Annotated, Any

import typer

from shardfeed._checks import LARGEST, integer
from shardfeed._errors import ConfigError, StateError, warn
from shardfeed.cli.checkpoints import restore
from shardfeed.cli.contents import Contents, Entry, decoded
from shardfeed.cli.output import AsJson, counted, one_line, say, show_json, show_table
from shardfeed.cli.target import Target, with_target
from shardfeed.cli.walking import Walk
from shardfeed.config.building import load_tokenizer
from shardfeed.loader.loader import Loader
from shardfeed.loader.run import Mark

Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Decode tokens with this tokenizer.json or hub name."),
]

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
    target.require_batches("explain")
    loader = target.loader(fields="sample_ids")
    if rank is not None and rank >= loader.world_size:
        raise ConfigError(
            f"There is no rank {rank} among {loader.world_size}. Ranks count from 0; give the "
            "run's --world-size."
        )
    if state is not None:
        restore(loader, state, target.storage_options, remix)
    walk = Walk(loader, endless=not epochs)
    mark = walk.moved(_anchor(loader, walk, step, position), integer("--after", after, -LARGEST))
    if position is None and not epochs:
        _warn_of_tails(loader, mark, 0 if step is not None else loader.position)

    contents = Contents(target, loader, documents=not quick)
    ranks = range(loader.world_size) if rank is None else [rank]
    entries = [{"rank": r, **one} for r in ranks for one in contents.entries(walk.rows(mark, r))]
    if not target.is_speech and (tokenizer or full):
        decoder = tokenizer and load_tokenizer(tokenizer)
        for entry in entries:
            ids = contents.tokens(entry)
            entry["text"] = decoded(decoder, ids) if decoder else " ".join(map(str, ids))
    result = {
        "step": None if step is None else step + after,
        "position": mark.position,
        "epoch": loader._run.epochs.number_at(mark.position),
        "world_size": loader.world_size,
        "unit": loader._feed.batcher.unit,
        "pieces": entries,
    }
    if as_json:
        show_json(result)
    else:
        _show(result, full)


def _anchor(loader: Loader, walk: Walk, step: int | None, position: int | None) -> Mark:
    if position is not None:
        return loader._steps().at_position(integer("--position", position, 0))
    if step is None:
        return loader._mark
    if not walk.passes(loader._mark):
        raise StateError(
            f"The state is at position {loader.position:,}, where no step counted from the start "
            "ends. Check --world-size and --epochs. If the batch size has changed on the way, "
            "count from the state with --after."
        )
    return walk.at_step(integer("--step", step, 0))


def _warn_of_tails(loader: Loader, mark: Mark, counted_from: int) -> None:
    """Where an epoch's end lies in the way, the two kinds of loop give different answers."""
    epochs = loader._run.epochs
    stride = (loader._feed.batch_size or 1) * loader.world_size
    uneven = loader.world_size > 1 if loader._run.budget else epochs.size % stride
    if uneven and epochs.number_at(mark.position) != epochs.number_at(counted_from):
        warn(
            "Steps were counted across an epoch's end as stream() counts them. If the run looped "
            "over epochs, add --epochs."
        )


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
