"""What a view tells the batcher: which pieces of its shards make up some samples, and how."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed.datasets.batches import IGNORED, groups_of
from shardfeed.datasets.tokens.filtering import DocumentSelection
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.runs import offsets

PROMPT, CHOSEN, REJECTED = range(3)  # the values of `branch_ids`


class Pieces(NamedTuple):
    """Stretches of shards, in the order in which they fill rows. All arrays are int64."""

    row: np.ndarray
    shard: np.ndarray
    start: np.ndarray  # the first token's number in its file
    placed: np.ndarray  # how many tokens go into the row
    stored: np.ndarray  # how many are read; the one after those placed is the last one's target
    # Only pairs have these.
    branch: Any = None
    prompt: Any = None  # how many of its first tokens are not scored
    gap: Any = None  # how many tokens of its file lie between those and the rest

    def take(self, places: np.ndarray) -> "Pieces":
        return Pieces(*(column[places] for column in self if column is not None))

    def stretches(self) -> tuple["Pieces", np.ndarray]:
        """The pieces cut at their gaps; and each one's first stretch, and then their number."""
        counts = 1 + ((self.gap > 0) & (self.prompt < self.stored))
        cut, first = self.take(np.arange(len(counts)).repeat(counts)), offsets(counts)
        front, back = first[:-1][counts > 1], first[:-1][counts > 1] + 1
        cut.start[back] += cut.prompt[back] + cut.gap[back]
        for lengths in cut.placed, cut.stored:
            lengths[front] = cut.prompt[front]
            lengths[back] -= cut.prompt[back]
        return cut, first


Locator = Callable[[np.ndarray], Pieces]  # gives the pieces of the i-th sample as row i


class RowRules(NamedTuple):
    """How a view's pieces become rows."""

    selection: DocumentSelection
    seq_len: int
    whole_documents: bool  # whether no piece has a document's start inside it
    closing: int = IGNORED  # the target of a piece's last token, when it was read without the next
    pad_id: int = 0
    stored_pad: int | None = None
    segments: tuple[int, ...] = ()
    document_multiple: int = 1
    unpacked: bool = False  # whether a sample is one document or pair
    share_prompt: bool = False

    @property
    def stream(self) -> Stream:
        return self.selection.stream

    @property
    def paired(self) -> bool:
        return self.stream.paired


class Grid:
    """Samples that lie at even steps through each shard."""

    def __init__(
        self, seq_len: int, origins: np.ndarray, counts: np.ndarray, stored: np.ndarray
    ) -> None:
        """For each shard: its first sample's first token, its samples, and what each reads."""
        self._seq_len = seq_len
        self._origins, self._counts, self._stored = origins, counts, stored
        self._firsts = offsets(counts)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @classmethod
    def join(cls, grids: Sequence["Grid"]) -> "Grid":
        """One grid over all the shards, so that a mix of many costs no more than a single one."""
        columns = zip(*((grid._origins, grid._counts, grid._stored) for grid in grids), strict=True)
        return cls(grids[0]._seq_len, *map(np.concatenate, columns))

    def __call__(self, samples: np.ndarray) -> Pieces:
        shard = np.searchsorted(self._firsts, samples, "right") - 1
        start = self._origins[shard] + (samples - self._firsts[shard]) * self._seq_len
        placed = np.full(len(samples), self._seq_len)
        return Pieces(np.arange(len(samples)), shard, start, placed, self._stored[shard])


class JoinedLocator:
    """The pieces of rows from many sources. Shards are numbered through all of them."""

    def __init__(self, locators: Sequence[Locator], shard_counts: Sequence[int]) -> None:
        grids = {i: one for i, one in enumerate(locators) if isinstance(one, Grid)}
        others = [i for i in range(len(locators)) if i not in grids]
        self.order = [*grids, *others]  # of the sources, in the numbering of shards
        firsts = offsets([shard_counts[i] for i in self.order])

        # A group is all the grids together, or one other source: (locator, its first shard).
        self._groups: list[tuple[Locator, int]] = []
        self._group = np.zeros(len(locators), np.int64)
        self._first_sample = np.zeros(len(locators), np.int64)
        if grids:
            self._groups.append((Grid.join(list(grids.values())), 0))
            self._first_sample[list(grids)] = offsets([len(grid) for grid in grids.values()])[:-1]
        for i, first in zip(others, firsts[len(grids) :].tolist(), strict=False):
            self._group[i] = len(self._groups)
            self._groups.append((locators[i], first))

    def pieces(self, source: np.ndarray, sample: np.ndarray) -> Pieces:
        sample = sample + self._first_sample[source]
        if len(self._groups) == 1 or len(sample) == 0:
            return self._groups[0][0](sample)

        parts = []
        for group, rows in groups_of(self._group[source]):
            locator, first_shard = self._groups[group]
            part = locator(sample[rows])
            parts.append(part._replace(row=rows[part.row], shard=part.shard + first_shard))
        columns = (column for column in zip(*parts, strict=True) if column[0] is not None)
        joined = Pieces(*map(np.concatenate, columns))
        return joined.take(np.argsort(joined.row, kind="stable"))
