"""Which files and documents were in some steps of a run."""

from typing import Any

from shardfeed._checks import LARGEST, integer
from shardfeed._errors import ConfigError, StateError, warn
from shardfeed.config.building import load_tokenizer
from shardfeed.inspection.checkpoints import restore
from shardfeed.inspection.contents import Contents, decoded
from shardfeed.inspection.target import Target
from shardfeed.inspection.walking import Walk
from shardfeed.loader.loader import Loader
from shardfeed.loader.run import Mark


def explain_step(
    target: Target,
    step: int | None,
    position: int | None,
    state: str | None,
    after: int,
    epochs: bool,
    remix: bool,
    rank: int | None,
    tokenizer: str | None,
    full: bool,
    quick: bool,
) -> dict[str, Any]:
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
    return {
        "step": None if step is None else step + after,
        "position": mark.position,
        "epoch": loader._run.epochs.number_at(mark.position),
        "world_size": loader.world_size,
        "unit": loader._feed.batcher.unit,
        "pieces": entries,
    }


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
