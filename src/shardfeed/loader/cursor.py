"""Where a loader stands in its run, and the rules by which loops, jumps and resumes move it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from shardfeed._checks import LARGEST
from shardfeed._errors import ConfigError, StateError, warn
from shardfeed.datasets.batches import Batch
from shardfeed.datasets.mix_settings import unfillable
from shardfeed.loader.budget_steps import BudgetSteps
from shardfeed.loader.feed import Feed
from shardfeed.loader.fixed_steps import FixedSteps
from shardfeed.loader.ranks import Place, Placement
from shardfeed.loader.route import LocatedStep, Route, without_oldest
from shardfeed.loader.run import MOST_LEGS, History, Leg, Mark, Pace, Run
from shardfeed.loader.steps import Steps
from shardfeed.loader.supply import Supply
from shardfeed.order.batching import LARGEST_WINDOW, Budget, Ramp
from shardfeed.order.caps import UnfillableError
from shardfeed.order.weighting import Steering
from shardfeed.order.weights import Exact

_MOST_PASSES = 10_000_000


class Cursor:
    """A loader's position. Trainers' integrations and the commands use it too: see `cursor_of`.

    It reads nothing. All that it holds is immutable, so a shallow copy stays where it was made.
    """

    def __init__(self, feed: Feed, placement: Placement) -> None:
        self.feed = feed
        self.placement = placement
        self.run = feed.first_run
        self.mark = Mark(0)
        self.jumps = 0  # so that a running loop notices one
        self.cached_steps: Steps | None = None  # what `steps()` gave last
        self.streaming: bool | None = None  # whether the latest loop to be made is endless
        self.dropped_samples = 0  # between steps; the supply counts those that a step drops
        self.skipped_steps = 0
        self.skipped_samples = 0
        self._history = History()
        self._before_update = History()  # the history at the start of the open update
        self._batches = 0  # kept apart from the history, as it changes at every step
        # What the next loop over an epoch, or `set_epoch`, must know of the last thing to happen:
        # - "load": a state was loaded.
        # - "empty loop due": then `set_epoch` named the epoch that the state had just finished.
        #   That is how a trainer resumes, so its next loop must yield nothing.
        # - "loop": a loop over an epoch took a batch. If unshuffled, a new loop starts again.
        self._last_event: Literal["load", "empty loop due", "loop"] | None = None
        self._endless: bool | None = None  # of the last leg, or None if a new one may be due
        self._capped_past = feed.mix_plan.size if feed.mix_plan.caps else LARGEST

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cached_steps": None}

    @property
    def position(self) -> int:
        return self.mark.position

    @property
    def epoch(self) -> int:
        return self.run.epochs.number_at(self.position)

    @property
    def epoch_size(self) -> int:
        return self.run.epochs.size

    @property
    def epochs_done(self) -> float:
        epoch = self.run.epochs.around(self.position)
        return self.epoch + (self.position - epoch.start) / len(epoch)

    @property
    def history(self) -> History:
        return self._history._replace(batches=self._batches)

    @property
    def saved(self) -> tuple[Mark, History]:
        """What a state holds. An update's gradients are not saved, so it must begin again."""
        if self.mark.in_update:
            return Mark(self.mark.planned.start), self._before_update
        return self.mark, self.history

    def steps(self) -> Steps:
        """The steps under the present settings. They follow a process group that is made later."""
        steps, place = self.cached_steps, self.placement.now()
        if steps is None or steps.run is not self.run or steps.place != place:
            steps = self.cached_steps = self.feed.steps(self.run, place)
            self._endless = None
        return steps

    def steps_left(self, epoch: int) -> int:
        """The steps that are left of that epoch. Under a ramp or a budget, epochs differ."""
        if epoch < self.epoch:
            return 0
        mark = self.mark if epoch == self.epoch else Mark(self.run.epochs.start_of(epoch))
        return self.steps().count_from(mark, self.run.epochs.start_of(epoch + 1))

    # Looking at steps

    def next_step(self, endless: bool | None = None) -> LocatedStep:
        """By default, as the latest loop will take it."""
        endless = next(one for one in (endless, self.streaming, self._streams()) if one is not None)
        return LocatedStep(self.steps(), self.mark, endless).moved(0)

    def step_at(self, position: int, endless: bool) -> LocatedStep:
        return LocatedStep(self.steps(), self.mark_at(position), endless).moved(0)

    def mark_at(self, position: int, past_only: bool = False) -> Mark:
        """The mark at a position: inside an update if a step of the run begins there.

        With `past_only`, a position beyond the open update begins a new one.
        """
        steps, ahead = self.steps(), position > self.mark.planned.stop
        if steps.sizes.total_at(position) and not (past_only and ahead):
            step = self.step_holding(position)
            if step and step.position == position and step.world_size == steps.place.world_size:
                span = step.mark.planned.start, step.mark.planned.start
                if step.steps.sizes.between(*span) == steps.sizes.between(*span):
                    self.run.check_reachable(span[0])
                    return step.mark
        return steps.at_position(position)

    def step_holding(self, position: int) -> LocatedStep | None:
        """The run's last step that covers a position, or None if it was passed over."""
        route = self._own_route(None)
        return next(map(route.step, reversed(route.numbers_at(position))), None)

    def route(self, endless: bool) -> Route:
        """Steps counted from position 0, as if the present settings had always held."""
        steps = self.steps()
        steps.check_countable(endless)
        return Route(History((Leg(0, Mark(0), "start", self._pace(endless)),)), lambda leg: steps)

    def own_route(self, endless: bool | None = None) -> Route | None:
        """The run's own steps, or None if it has gone on from a version 1 state.

        Steps that are yet to come have the present settings. Unless `endless` says otherwise, they
        are streamed or looped over as the last one was.
        """
        return self._own_route(endless) if self._history.complete else None

    def _own_route(self, endless: bool | None) -> Route:
        pace = self._pace(self._streams() if endless is None else endless)
        legs = (*self._history.legs, Leg(self._batches, self.mark, "resize", pace))
        return Route(self._history._replace(legs=legs), self.steps_of)

    def steps_of(self, leg: Leg) -> Steps:
        """The steps as a leg of the history cut them."""
        assert leg.pace is not None
        world_size, sizes, drop_last, endless, epochs = leg.pace
        start = leg.mark.planned.start
        same = leg.pace.seen_from(start) == self._pace(endless).seen_from(start)
        if same and leg.mark.position >= self.run.origin.position:
            return self.steps()
        budget = sizes if isinstance(sizes, Budget) else None
        run = replace(self.run, epochs=epochs, budget=budget, origin=leg.mark)
        return self.feed.steps(run, Place(0, world_size), sizes, drop_last)

    # Moving

    def advance(self, after: Mark, endless: bool) -> None:
        """Note that the batch at the mark is being handed over. This runs at every step."""
        if (after.window.end if after.window else after.position) > self._capped_past:
            self._check_caps(after)
        if after.window and not self.mark.window:
            self._before_update = self.history
        if endless is not self._endless:
            self._begin_pace(endless)
            self._endless = endless
        self.mark, self._batches = after, self._batches + 1
        self._last_event = None if endless else "loop"

    def jump(self, mark: Mark) -> None:
        """Go to `mark` at the user's request. A running loop follows."""
        self.move(mark, "seek")
        self._last_event = None
        self.jumps += 1

    def skip(self, count: int) -> None:
        start, endless = self.position, self._streams()
        mark = self.steps().after_updates(self.mark, count, endless)
        self._begin_pace(endless)
        self.move(mark, "skip")  # not a jump: a loop that is skipped past its end is over
        self._last_event = None
        self.skipped_steps += count
        self.skipped_samples += self.position - start

    def move(self, mark: Mark, cause: str) -> None:
        if mark != self.mark:
            self._before_update, self._history = (
                self._bounded(self.history.moved(self.mark, to, cause))
                for to in (Mark(mark.planned.start), mark)
            )
            self.mark, self._endless = mark, None

    def load(self, run: Run, mark: Mark, history: History) -> None:
        self.run, self.mark, self._batches = run, mark, history.batches
        self._history = self._bounded(history)
        self._last_event, self._endless = "load", None
        self.jumps += 1

    def set_weights(self, weights: Exact) -> None:
        """Give the mix other weights, from the end of what has been planned."""
        plan, timeline, start = self.feed.mix_plan, self.run.timeline, self.mark.planned.stop
        steering, standing = Steering(start, weights), timeline.standing(start)
        try:
            phases = plan.phases(start, standing, steering)
        except UnfillableError:
            raise unfillable(plan, start, standing.counts) from None
        present, *later = timeline.phases[timeline.index(start) :]
        if present.quotas or phases != [present._replace(start=start), *later]:
            self.run = self.run.steered(steering, phases, standing, self.mark)
            self.cached_steps = None

    def set_epoch(self, epoch: int) -> None:
        """See `Loader.set_epoch`."""
        loaded = self._last_event in ("load", "empty loop due")
        if loaded and self.position == self.run.epochs.start_of(epoch + 1):
            self._last_event = "empty loop due"
        elif epoch != self.epoch:
            self.jump(self.steps().at_position(self.run.epochs.start_of(epoch)))
        elif loaded:
            self._last_event = "load"

    # Loops over epochs

    @property
    def rewinds(self) -> bool:
        """Whether one loop disregards how far another has come, as for validation."""
        return self._last_event == "loop" and not self.run.shuffle.kind

    def continue_next_loop(self) -> None:
        """Make the next loop go on from the position, even where a plain one would start again."""
        self._last_event = None

    def begin_loop(self) -> int:
        """Get ready for a loop over an epoch, and return the position at which it ends."""
        rewinds, event, self._last_event = self.rewinds, self._last_event, None
        if event == "empty loop due":
            return self.position
        epoch = self.run.epochs.around(self.position)
        if rewinds:
            self.move(self.run.first_mark(epoch), "rewind")
        self.drop_tail(epoch.stop)
        return epoch.stop

    def begin_epoch(self) -> int:
        """The steps of the next loop that has any. After a resize, this epoch may have none."""
        if not self.steps_left(self.epoch):
            self.steps().check_epoch(self.mark)
            self.continue_next_loop()
            self.begin_loop()
        return self.steps_left(self.epoch)

    def drop_tail(self, end: int) -> None:
        """Go to the epoch's `end`, if `drop_last` leaves no step before it."""
        if self.position < end:
            mark = self.steps().without_tail(self.mark, end)
            self.dropped_samples += mark.position - self.position
            self.move(mark, "drop")

    def _begin_pace(self, endless: bool) -> None:
        self._history = self._bounded(self.history.paced(self.mark, self._pace(endless)))

    def _bounded(self, history: History) -> History:
        return without_oldest(history, len(history.legs) - MOST_LEGS, self.run)

    def _pace(self, endless: bool) -> Pace:
        feed, world_size = self.feed, self.steps().place.world_size
        return Pace(world_size, feed.sizes, feed.drop_last, endless, self.run.epochs)

    def _streams(self) -> bool:
        """Whether the run's last batch came from `stream()`, which is assumed before the first."""
        pace = self._history.last_pace
        return pace is None or pace.endless

    def _check_caps(self, after: Mark) -> None:
        """Refuse a step beyond the mix's size that would draw a source more than `max_passes`."""
        before, drawn = (self.run.timeline.counts(one.planned.stop) for one in (self.mark, after))
        for name, cap in self.feed.mix_plan.caps.items():
            if drawn.get(name, 0) > max(cap, before.get(name, 0)):
                raise ConfigError(
                    f"The next step goes past the mix's size of {self._capped_past:,} samples, and "
                    f"would draw {name!r} more often than max_passes allows. Stop here, or raise "
                    "size= or max_passes= and load this run's state."
                )


class Loop(Iterator[Batch]):
    """A loop over a loader. Unlike a generator, it can be asked again after a failed read."""

    def __init__(self, cursor: Cursor, supply: Supply, endless: bool) -> None:
        self._cursor = cursor
        self._supply = supply
        self._endless = endless
        cursor.streaming = endless
        self._jumps = -1
        self._left: Mark | None = None  # where this loop left the cursor
        self._end = 0
        self._over = False

    def __next__(self) -> Batch:
        cursor = self._cursor
        if not self._over and (self._jumps != cursor.jumps or self._left is not cursor.mark):
            self._catch_up()
        mark, endless = cursor.mark, self._endless
        if self._over or mark.position >= self._end:
            self._over = True
            raise StopIteration
        steps = cursor.cached_steps or cursor.steps()
        batch, after = self._supply.take(steps, cursor.feed.batcher, mark, endless)
        cursor.advance(after, endless)
        self._left = after
        return batch

    def _catch_up(self) -> None:
        """Begin, or go on after a jump, a skip or another loop has moved the cursor."""
        cursor = self._cursor
        cursor.steps()  # notices a process group that is newer than the pipeline
        if self._endless:
            self._end = LARGEST
        elif self._left is None:
            self._end = cursor.begin_loop()
        elif self._jumps != cursor.jumps:
            if cursor.position != self._end:  # a jump to the loop's end starts no other epoch
                self._end = cursor.begin_loop()
        elif self._left.position >= self._end:
            self._over = True
        elif cursor.rewinds:
            cursor.move(self._left, "rewind")
        else:
            cursor.drop_tail(self._end)
        self._jumps, self._left = cursor.jumps, cursor.mark


def find(cursor: Cursor, source: int, sample: int, until: int) -> list[int]:
    """The positions before `until` of one sample, in order."""
    run, steps = cursor.run, cursor.steps()
    timeline, name = run.timeline, run.shuffle.names[source]
    stop = max(until, timeline.start)  # and on: a budget or balance may bring a draw forward
    if isinstance(steps, BudgetSteps) and until:
        stop = max(stop, min(until + LARGEST_WINDOW, run.epochs.around(until - 1).stop))
    ramps = [steps.sizes, *(leg.pace.sizes for leg in cursor.history.legs if leg.pace)]
    stop += max((max(r.totals) for r in ramps if isinstance(r, Ramp) and r.balanced), default=0)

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
            if isinstance(steps, FixedSteps) and steps.balances:
                step = cursor.step_holding(position)
                if step and isinstance(step.steps, FixedSteps):
                    position = step.steps.place_of(position, step.mark, step.endless)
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
