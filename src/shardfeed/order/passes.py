"""One source's order, pass after pass, also when the source grows on the way.

`drawn` is how many samples the source has given before. All of this is part of the stored order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed.order.blends import EvenBlend


class Extension(NamedTuple):
    """A resume at which a source had grown, through `extended`."""

    position: int  # in the run
    drawn: int  # what the source had given by then
    old_size: int
    pass_number: int  # of the pass whose rest takes in the new samples


Lookup = Callable[["SteadyOrder", np.ndarray], np.ndarray]


class SteadyOrder(NamedTuple):
    """The order of `size` samples, numbered from `first`. Each pass has its own permutation."""

    size: int
    block: int  # of a local shuffle, or 0
    key: int | None  # None for no shuffle
    first: int = 0

    def samples(self, drawn: np.ndarray) -> np.ndarray:
        if self.key is None:
            return self.first + drawn % self.size
        sizes, blocks = np.array([[self.size], [self.block]], np.int64)
        keys = np.array([self.key], np.uint64)
        samples = _native.shuffled_samples(np.zeros_like(drawn), drawn, sizes, blocks, keys)
        return self.first + samples

    def lanes(self, drawn: np.ndarray) -> np.ndarray:
        return drawn % self.size % _native.LANES

    def look_up(self, lookup: Lookup, drawn: np.ndarray) -> np.ndarray:
        return lookup(self, drawn)

    def pass_number(self, drawn: int) -> int:
        return drawn // self.size if self.size else 0

    def pass_end(self, number: int) -> int:
        """What the source has given once that pass is over."""
        return (number + 1) * self.size

    def draws_of(self, sample: int, stop: int) -> np.ndarray:
        """Every count below `stop` at which the source gives `sample`, in order."""
        return self.draws_in(sample, range(self.pass_number(stop) + 1), stop)

    def draws_in(self, sample: int, passes: range, stop: int) -> np.ndarray:
        numbers, sample = np.arange(passes.start, passes.stop), sample - self.first
        if self.key is None:
            drawn = numbers * self.size + sample
        else:
            drawn = _native.draws_of_sample(sample, numbers, self.size, self.block, self.key)
        return drawn[drawn < stop]


class ExtendedOrder:
    """The order of a source that grew during the run.

    Up to the extension it is the old order. The rest of that pass interleaves the old order's rest
    with the new samples. Later passes are those of a source that always had the new size.
    """

    def __init__(
        self,
        old: "SteadyOrder | ExtendedOrder",
        extension: Extension,
        added: SteadyOrder,
        whole: SteadyOrder,
    ) -> None:
        self._old, self._added, self._whole = old, added, whole
        self._start, number = extension.drawn, extension.pass_number
        unread = old.pass_end(number) - extension.drawn
        if not 0 <= unread <= extension.old_size or added.size < 1:
            raise ValueError("an extension does not fit its source")
        self._blend = EvenBlend([added.size, unread] if unread else [added.size])
        # From `steady_from` on, the source gives what `whole` gives at `drawn + shift`.
        self.shift = whole.pass_end(number) - (extension.drawn + unread + added.size)
        begun = unread < extension.old_size
        self.steady_from = extension.drawn + (unread + added.size if begun else 0)

    def look_up(self, lookup: Lookup, drawn: np.ndarray) -> np.ndarray:
        """Ask `lookup` about each draw, in the steady order that it comes from."""
        later = drawn >= self.steady_from
        between = np.flatnonzero((drawn >= self._start) & ~later)
        side, given = self._blend.draw(drawn[between] - self._start)
        new = between[side == 0]
        old_drawn, old = drawn.copy(), ~later
        old_drawn[between], old[new] = self._start + given, False

        result = np.empty_like(drawn)
        result[later] = lookup(self._whole, drawn[later] + self.shift)
        result[new] = lookup(self._added, given[side == 0])
        result[old] = self._old.look_up(lookup, old_drawn[old])
        return result

    def pass_number(self, drawn: int) -> int:
        if drawn < self._start:
            return self._old.pass_number(drawn)
        return self._whole.pass_number(drawn + self.shift)

    def pass_end(self, number: int) -> int:
        """What the source has given once that pass is over: the extension's or a later one."""
        return self._whole.pass_end(number) - self.shift

    def draws_of(self, sample: int, stop: int) -> np.ndarray:
        """Every count below `stop` at which the source gives `sample`, in order."""
        interleaved = self.steady_from > self._start
        if sample < self._added.first:
            old_end = self.steady_from - self._added.size * interleaved
            earlier = self._old.draws_of(sample, min(old_end, stop))
            if (rest := earlier >= self._start).any():
                earlier[rest] = self._start + self._blend.positions(1, earlier[rest] - self._start)
        else:
            given = self._added.draws_of(sample, self._added.size * interleaved)
            earlier = self._start + self._blend.positions(0, given)
        passes = range(self.pass_number(self.steady_from), self.pass_number(stop) + 1)
        later = self._whole.draws_in(sample, passes, stop + self.shift) - self.shift
        return np.concatenate([earlier[earlier < stop], later])
