"""A run's order, places in it, and the history of the steps that led there."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardfeed._checks import LARGEST
from shardfeed._errors import ConfigError, StateError
from shardfeed.order.batching import Budget, Ramp
from shardfeed.order.passes import Extension
from shardfeed.order.shuffle import Shuffle
from shardfeed.order.timeline import Phase, Standing, Timeline
from shardfeed.order.weighting import Steering

MOST_LEGS = 2000  # the oldest are forgotten, so that a state stays small
MOST_PAST_ENTRIES = 2048  # sources times the past phases that a state lists

# Why a leg began. "drop" passes over an epoch's tail or a sort window's rest, and "rewind" is a
# validation loop that starts again.
CAUSES = ("start", "resize", "skip", "seek", "drop", "rewind")


class SortWindow(NamedTuple):
    """A stretch of the order that a budget has sorted into batches, some of them taken.

    A resume may change the budget, which then sorts only the samples that are left. So `taken` has
    an entry for each budget in turn, with the number of batches that were taken under it.

    An update of several steps is such a stretch too, with no entry.
    """

    start: int
    end: int
    taken: tuple[tuple[Budget, int], ...]


class Mark(NamedTuple):
    """A place between two steps."""

    position: int
    window: SortWindow | None = None  # only while inside one

    @property
    def planned(self) -> range:
        """The positions already sorted into batches. A remix cannot change them."""
        if self.window:
            return range(self.window.start, self.window.end)
        return range(self.position, self.position)

    @property
    def in_update(self) -> bool:
        """Whether some of an update's steps have been taken, and not all."""
        return self.window is not None and not self.window.taken


class Epochs(NamedTuple):
    """Maps positions to epochs.

    Epoch `number` runs from `start` to `end`, and the others are laid out from it in lengths of
    `size`. After a resume with another size, it is the epoch that the state was in, so that this
    one keeps its number and its start.
    """

    size: int
    number: int
    start: int
    end: int

    def number_at(self, position: int) -> int:
        if position >= self.end:
            return self.number + 1 + (position - self.end) // self.size
        return max(0, self.number + min(0, (position - self.start) // self.size))

    def start_of(self, number: int) -> int:
        if number > self.number:
            return self.end + (number - self.number - 1) * self.size
        if number == 0 < self.number:  # after a change of size, epoch 0 may be longer
            return 0
        return max(0, self.start + (number - self.number) * self.size)

    def around(self, position: int) -> range:
        number = self.number_at(position)
        return range(self.start_of(number), self.start_of(number + 1))

    def seen_from(self, position: int) -> "Epochs":
        """The same epochs from `position` on, in a form that compares equal if they are."""
        if position < self.end:
            return self
        epoch = self.around(position)
        return Epochs(self.size, self.number_at(position), epoch.start, epoch.stop)


class SourceRecord(NamedTuple):
    """What a state knows of a source."""

    identity: str  # as JSON
    size: int | None  # a version 1 state does not say
    lengths: str | None  # a hash of its samples' lengths, under a budget
    extensions: tuple[Extension, ...]
    facts: str | None  # each part's `Dataset._facts`, as JSON; states before version 3 have none


@dataclass(frozen=True)
class Run:
    """All that decides which sample is at which position."""

    shuffle: Shuffle
    timeline: Timeline
    epochs: Epochs
    budget: Budget | None
    remixed_at: int = 0  # from here on, the timeline is what the loader's mix and `steering` give
    origin: Mark = Mark(0)  # noqa: RUF009 (immutable). Batches before it had other settings.
    retired: tuple[tuple[str, SourceRecord], ...] = ()  # sources that a remix removed
    steering: Steering | None = None  # the latest `set_weights`

    def draw(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source at each position, and how many samples it gave before."""
        first = int(positions.min())
        if first >= self.timeline.start:
            source, drawn = self.timeline.draw(positions)
            if not self.retired or source.min() >= 0:
                return source, drawn
        raise self.unreachable(first)

    def steered(
        self, steering: Steering, phases: list[Phase], opening: Standing, mark: Mark
    ) -> "Run":
        """The run with these phases after `mark`. It keeps as much past as a state can hold."""
        most = MOST_PAST_ENTRIES // (len(self.shuffle.names) + len(self.retired))
        timeline = self.timeline.changed(phases, opening, most, mark.planned.start)
        origin = self.origin
        if origin.planned.start < timeline.start:  # a phase may begin inside a sort window
            origin = Mark(mark.planned.start if self.budget else timeline.start)
        return replace(
            self, timeline=timeline, remixed_at=steering.start, origin=origin, steering=steering
        )

    def first_mark(self, epoch: range) -> Mark:
        """Where the part of an epoch begins that has the present settings."""
        return self.origin if epoch.start < self.origin.position else Mark(epoch.start)

    def check_reachable(self, position: int) -> None:
        if position < 0:
            raise StateError("That step would be before the run's start. Go back fewer steps.")
        if position < self.origin.position:
            raise self.unreachable(position)

    def unreachable(self, position: int) -> StateError:
        when = f", at {self.origin.position:,}" if position < self.origin.position else ""
        return StateError(
            f"Position {position:,} is from before {self.what_changed} changed{when}. Look at it "
            "with a loader that has the old settings, or with an earlier state."
        )

    @property
    def what_changed(self) -> str:
        """What may have put earlier batches out of reach."""
        return f"the mix or the {self.budget.kind if self.budget else 'frame'} budget"


def check_in_range(position: int) -> None:
    if position > LARGEST:
        raise ConfigError(
            f"That step lies past a run's last position, {LARGEST:,}. Take an earlier one."
        )


class Pace(NamedTuple):
    """The settings that cut the order into steps."""

    world_size: int
    sizes: Ramp | Budget
    drop_last: bool
    endless: bool
    epochs: Epochs

    def seen_from(self, position: int) -> "Pace":
        """The same pace from `position` on, in a form that compares equal if the steps are."""
        sizes, epochs = self.sizes.between(position), self.epochs.seen_from(position)
        return self._replace(sizes=sizes, epochs=epochs)


class Leg(NamedTuple):
    """Batches that followed one another at one pace, up to the next leg."""

    first: int  # the number of its first batch
    mark: Mark
    cause: str
    pace: Pace | None  # None until a step has been taken or skipped


class History(NamedTuple):
    """A run's legs, and how many batches it has handed over."""

    legs: tuple[Leg, ...] = ()
    batches: int = 0
    complete: bool = True  # if not, batches are counted from the loading of a version 1 state
    continued: int = 0  # of the batches before the first leg, those that began no update

    def moved(self, start: Mark, mark: Mark, cause: str) -> "History":
        """After a move from `start` to `mark` that took no batch."""
        return self._with(Leg(self.batches, mark, cause, None), start)

    def paced(self, mark: Mark, pace: Pace) -> "History":
        """Just before the batch at `mark` is handed over or skipped."""
        pace = pace.seen_from(mark.planned.start)
        if not self.legs:
            return self._with(Leg(self.batches, mark, "start", pace), mark)
        *earlier, last = self.legs
        if last.pace is None:
            return self._replace(legs=(*earlier, last._replace(pace=pace)))
        if last.pace.seen_from(mark.planned.start) == pace:
            return self
        return self._with(Leg(self.batches, mark, "resize", pace), mark)

    @property
    def budgeted_legs(self) -> int:
        """How many legs there are up to the last one under a budget."""
        budgeted = (isinstance(leg.pace and leg.pace.sizes, Budget) for leg in self.legs)
        return max((count for count, found in enumerate(budgeted, 1) if found), default=0)

    @property
    def last_pace(self) -> Pace | None:
        return next((leg.pace for leg in reversed(self.legs) if leg.pace), None)

    def _with(self, leg: Leg, reached: Mark) -> "History":
        """Begin a leg. The one before has ended at `reached`, and needs no more of its ramp."""
        legs = list(self.legs)
        if legs and (pace := legs[-1].pace):
            sizes = pace.sizes.between(0, reached.position)
            legs[-1] = legs[-1]._replace(pace=pace._replace(sizes=sizes))
        return self._replace(legs=(*legs, leg))
