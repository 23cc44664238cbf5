"""`Loader.find`: from a sample back to the positions at which it is drawn."""

from collections.abc import Iterator

from shardfeed._errors import ConfigError, StateError, warn
from shardfeed.loader.budget_steps import BudgetSteps
from shardfeed.loader.cursor import Cursor
from shardfeed.loader.run import Mark
from shardfeed.loader.steps import Steps
from shardfeed.order.batching import LARGEST_WINDOW

_MOST_PASSES = 10_000_000


def find(cursor: Cursor, source: int, sample: int, until: int) -> list[int]:
    """The positions before `until` of one sample, in order."""
    run, steps = cursor.run, cursor.steps()
    timeline, name = run.timeline, run.shuffle.names[source]
    stop = max(until, timeline.start)
    if isinstance(steps, BudgetSteps) and until:  # sorting may bring a later draw forward
        stop = max(stop, min(until + LARGEST_WINDOW, run.epochs.around(until - 1).stop))

    order, given = run.shuffle.order(source), timeline.counts(stop).get(name, 0)
    if (passes := order.pass_number(given)) > _MOST_PASSES:
        raise ConfigError(
            f"The source {name!r} makes {passes:,} passes before position {until:,}, which are too "
            "many to list. Pass a smaller until=."
        )
    drawn = order.draws_of(sample, given)
    known = drawn[drawn >= timeline.opening(0).counts.get(name, 0)]
    places = list(_places(cursor, timeline.positions(name, known).tolist(), until))
    if lost := len(drawn) - len(known) + places.count(None):
        warn(
            f"find() leaves out {lost:,} earlier draws of sample {sample} of {name!r}, from before "
            "the mix or its data changed. Find them with a loader that has the old settings."
        )
    return sorted(place for place in places if place is not None and place < until)


def _places(cursor: Cursor, positions: list[int], until: int) -> Iterator[int | None]:
    """Where batching puts each position of the order, or None if that is no longer known."""
    for position in positions:
        steps, since = _batched_by(cursor, position)
        if not isinstance(steps, BudgetSteps):
            yield position if steps else None
            continue
        try:
            mark = steps.window_around(position, since)
            if mark.planned.start >= until:
                return
            yield steps.place_of(position, mark)
        except StateError:
            yield None


def _batched_by(cursor: Cursor, position: int) -> tuple[Steps | None, Mark]:
    """The steps that made batches of a position, and an earlier mark of theirs."""
    origin = cursor.run.origin
    if cursor.run.budget and position >= origin.planned.start:
        return cursor.steps(), origin
    for leg in reversed(cursor.history.legs):
        if leg.pace and leg.mark.planned.start <= position:
            if position >= cursor.position and not cursor.run.budget:
                break
            return cursor.steps_of(leg), leg.mark
    return (None if cursor.run.budget else cursor.steps()), origin
