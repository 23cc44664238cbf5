"""How a run got to where it is: enough to find any batch that it has handed over."""

from typing import NamedTuple

from shardfeed.loader.run import Epochs, Mark
from shardfeed.order.batching import Budget
from shardfeed.order.ramps import Ramp

MOST_LEGS = 2000  # the oldest are forgotten, so that a state stays small

# Why a leg began. "drop" passes over an epoch's tail or a sort window's rest, and "rewind" is a
# validation loop that starts again.
CAUSES = ("start", "resize", "skip", "seek", "drop", "rewind")


class Pace(NamedTuple):
    """The settings that cut the order into steps."""

    world_size: int
    sizes: Ramp | Budget
    drop_last: bool
    endless: bool
    epochs: Epochs

    def seen_from(self, position: int) -> "Pace":
        """The same pace from `position` on, in a form that compares equal if the steps are."""
        sizes = self.sizes.between(position) if isinstance(self.sizes, Ramp) else self.sizes
        return self._replace(sizes=sizes, epochs=self.epochs.seen_from(position))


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

    def moved(self, start: Mark, mark: Mark, cause: str) -> "History":
        """After a move from `start` to `mark` that took no batch."""
        return self._with(Leg(self.batches, mark, cause, None), start)

    def paced(self, mark: Mark, pace: Pace) -> "History":
        """Just before the batch at `mark` is handed over or skipped."""
        pace = pace.seen_from(mark.position)
        if not self.legs:
            return self._with(Leg(self.batches, mark, "start", pace), mark)
        *earlier, last = self.legs
        if last.pace is None:
            return self._replace(legs=(*earlier, last._replace(pace=pace)))
        if last.pace.seen_from(mark.position) == pace:
            return self
        return self._with(Leg(self.batches, mark, "resize", pace), mark)

    def without_budgets(self) -> "History":
        """For when lengths have changed or gone, so that old sort windows cannot be planned."""
        budgeted = (isinstance(leg.pace and leg.pace.sizes, Budget) for leg in self.legs)
        kept = max((index + 1 for index, lost in enumerate(budgeted) if lost), default=0)
        return self._replace(legs=self.legs[kept:])

    @property
    def last_pace(self) -> Pace | None:
        return next((leg.pace for leg in reversed(self.legs) if leg.pace), None)

    def _with(self, leg: Leg, reached: Mark) -> "History":
        """Begin a leg. The one before has ended at `reached`, and needs no more of its ramp."""
        legs = list(self.legs[1 - MOST_LEGS :])
        if legs and (pace := legs[-1].pace) and isinstance(pace.sizes, Ramp):
            sizes = pace.sizes.between(0, reached.position)
            legs[-1] = legs[-1]._replace(pace=pace._replace(sizes=sizes))
        return self._replace(legs=(*legs, leg))
