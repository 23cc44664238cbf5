"""A run's order, and places in it. Nothing here depends on ranks or on the batch size of tokens."""

from dataclasses import dataclass
from typing import NamedTuple

from shardfeed._errors import StateError
from shardfeed.order.batching import Budget
from shardfeed.order.shuffle import Shuffle
from shardfeed.order.timeline import Timeline


class Window(NamedTuple):
    """A stretch of the order that a frame budget has made into batches, some of them taken."""

    start: int
    end: int
    taken: tuple[tuple[Budget, int], ...]  # each later budget planned what the earlier ones left


class Mark(NamedTuple):
    """A place between two steps."""

    position: int
    window: Window | None = None  # only while inside one

    @property
    def planned(self) -> range:
        """The positions that have been mixed up with each other, and so must stay as they are."""
        if self.window:
            return range(self.window.start, self.window.end)
        return range(self.position, self.position)


class Epochs(NamedTuple):
    """Epochs of `size` samples on either side of one, which may have begun under another size."""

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
        if number == 0 < self.number:  # it takes up whatever a smaller size leaves over
            return 0
        return max(0, self.start + (number - self.number) * self.size)

    def around(self, position: int) -> range:
        number = self.number_at(position)
        return range(self.start_of(number), self.start_of(number + 1))


@dataclass(frozen=True)
class Run:
    """All that decides which sample is at which position."""

    shuffle: Shuffle
    timeline: Timeline
    epochs: Epochs
    budget: Budget | None
    remixed_at: int = 0  # from here on, the timeline is the loader's own mix
    origin: Mark = Mark(0)  # noqa: RUF009 (immutable). Batches before it had other settings.
    retired: tuple[tuple[str, str], ...] = ()  # removed sources: their names and identities

    def check_reachable(self, position: int) -> None:
        if position < self.origin.position:
            raise StateError(
                f"Position {position:,} is from before the mix or the frame budget changed, at "
                f"{self.origin.position:,}. Look at it with a loader that has the old settings."
            )
