"""Holds a saved state against a loader's settings, and works out how the run goes on."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from shardfeed._errors import StateError, warn
from shardfeed.loader.run import Mark, Run
from shardfeed.loader.state import Saved
from shardfeed.order.timeline import Phase, Timeline
from shardfeed.order.weights import shares

_REMIX = "To go on with the new mix, pass remix=True."


class Resumed(NamedTuple):
    run: Run
    mark: Mark
    dropped: int  # samples that the change of mix passed over


def resume(saved: Saved, fresh: Run, identities: Mapping[str, str], remix: bool) -> Resumed:
    """`fresh` is the run that the loader would make from position 0."""
    _check_settings(saved, fresh, identities)
    old, mark = saved.timeline, saved.mark
    wanted = fresh.timeline.since(saved.remixed_at)
    earlier = old.index(saved.remixed_at)  # phases from before the last remix
    had = old.phases[earlier:]

    def differ_before(position: int) -> bool:
        limit = max(position, saved.remixed_at + 1)
        return [p for p in had if p.start < limit] != [p for p in wanted if p.start < limit]

    def removed(phases: list[Phase]) -> list[str]:
        return [name for phase in phases for name, _ in phase.weights if name not in identities]

    # A window of batches is finished under the phases with which it was planned.
    window = mark.planned
    in_window = slice(old.index(window[0]), old.index(window[-1]) + 1) if window else slice(0)
    missing = removed(old.phases[in_window])
    if not remix and differ_before(mark.position):
        raise StateError(f"{_describe_change(had, wanted)} {_REMIX}")
    if not remix and missing:
        raise StateError(f"The state's window of batches still holds {missing[0]!r}. {_REMIX}")
    if missing:
        warn(
            f"Skipping the {window.stop - mark.position:,} samples left in this window of batches, "
            f"which holds {missing[0]!r}. To lose none, keep that source with a weight of 0."
        )
        mark, in_window = Mark(window.stop), slice(0)

    if missing or differ_before(window.stop):
        remixed_at, origin = window.stop, mark
        phases = old.phases[in_window] + fresh.timeline.since(remixed_at)
        openings = [*old.openings[in_window], old.counts(remixed_at)]
    else:
        remixed_at, origin, first = saved.remixed_at, saved.origin, 0
        if removed(old.phases[:earlier]):
            origin, first = mark, min(earlier, old.index(window.start))
        phases, openings = old.phases[first:earlier] + wanted, old.openings[first : earlier + 1]
    timeline = Timeline(list(identities), phases, openings)
    try:
        timeline.remember(mark.planned.start, old.counts(mark.planned.start))
    except ValueError as error:  # only now are the earlier phases' counts worked out again
        raise StateError(f"The state is damaged ({error}). Load an earlier one.") from error

    size = fresh.epochs.size
    epochs = saved.epochs._replace(size=size, end=max(saved.epochs.start + size, mark.planned.stop))
    if fresh.budget and (fresh.budget, size) != (saved.budget, saved.epochs.size):
        origin = mark  # earlier windows were cut otherwise
    retired = tuple(pair for pair in saved.identities.items() if pair[0] not in identities)
    run = replace(
        fresh,
        timeline=timeline,
        epochs=epochs,
        remixed_at=remixed_at,
        origin=origin,
        retired=retired,
    )
    return Resumed(run, mark, mark.position - saved.mark.position)


def _check_settings(saved: Saved, fresh: Run, identities: Mapping[str, str]) -> None:
    for name, then, now in (
        ("seed", saved.seed, fresh.shuffle.seed),
        ("shuffle", saved.shuffle, fresh.shuffle.kind),
    ):
        if then != now:
            raise StateError(
                f"The state was saved with {name}={then!r}, but this loader has {name}={now!r}, "
                f"which is another order. Pass {name}={then!r}."
            )
    if saved.mark.window and not fresh.budget:
        raise StateError(
            "The state was saved in the middle of batches planned for a frame budget, and this "
            "loader has none. Pass frame_budget; batch_size can still cap the rows."
        )
    for name, identity in identities.items():
        if saved.identities.get(name, identity) != identity:
            old, new = json.loads(saved.identities[name]), json.loads(identity)
            changes = "; ".join(
                f"{key} was {old.get(key)!r} and is {new.get(key)!r}"
                for key in sorted(old.keys() | new.keys())
                if old.get(key) != new.get(key)
            )
            raise StateError(
                f"The state was saved with other data for the source {name!r}: {changes}. Restore "
                "the data and its settings; or mix it in under a new name, and pass remix=True."
            )


def _describe_change(had: list[Phase], wanted: list[Phase]) -> str:
    """The first difference between two schedules."""

    def at(phases: list[Phase], position: int) -> Phase:
        return [phase for phase in phases if phase.start <= position][-1]._replace(start=position)

    starts = sorted({phase.start for phase in had + wanted})
    start = next((s for s in starts if at(had, s) != at(wanted, s)), starts[0])
    then, now = at(had, start), at(wanted, start)
    if then.method != now.method:
        return f"The state was saved with method={then.method!r}, not {now.method!r}."
    old, new = shares(then.weights), shares(now.weights)
    changes = [
        f"{name!r} had {old.get(name, 0):.6g} and has {new.get(name, 0):.6g}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
    listed = "; ".join(changes[:5]) + ("; and more" if len(changes) > 5 else "")
    return (
        f"The state was saved with other sources or weights from sample {start:,} on: "
        f"{listed or 'their order differs'}."
    )
