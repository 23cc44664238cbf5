"""The rows of some batches, as utterances of their corpora."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed.audio import planned_frames
from shardfeed.datasets.batches import Rows, groups_of
from shardfeed.datasets.selection import Selection
from shardfeed.datasets.speech.settings import SpeechSettings
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.order.seeds import stream_seeds


class UtteranceSource(NamedTuple):
    """What a batcher needs of one dataset.

    Sources that differ only in their selections, such as a corpus's languages, are a *family*. They
    are read together, and any one of them stands for all.
    """

    corpus: SpeechCorpus
    settings: SpeechSettings
    has_maps: bool
    selection: Selection

    @property
    def longest(self) -> int:
        """A bound on the frames that a row of it takes."""
        frames = self.selection.longest
        if (slowest := min(self.settings.augmentation.speeds, default=1)) < 1:
            # Up to three more frames' worth of samples can lie beyond the last whole frame.
            frames = math.ceil((frames + 3) / slowest)
        return min(frames, self.settings.max_frames)

    def speeds_and_frames(self, rows: np.ndarray, seeds: np.ndarray) -> tuple[Any, np.ndarray]:
        """The speed of each of these rows of the corpus, and its frames in a batch.

        A speed that leaves no frames, or too many, becomes 1. This is part of the order.
        """
        settings, payload, most = self.settings, self.corpus.payload, self.settings.max_frames
        if not (choices := settings.augmentation.speeds):
            return 1.0, np.minimum(payload.frames(rows), most)
        seconds, form = payload.seconds(rows), (settings.features, settings.sample_rate)
        speeds = np.array(choices)[stream_seeds(seeds, "speed") % len(choices)]
        frames = planned_frames(seconds / speeds, *form)
        speeds[(frames == 0) | (frames > most)] = 1
        return speeds, np.minimum(planned_frames(seconds / speeds, *form), most)


Sources = Mapping[str, UtteranceSource]


class UtteranceRows:
    """Some rows, each traced to its row of a corpus. They are named by their *places* here."""

    def __init__(
        self, rows: Rows, sources: Sequence[UtteranceSource], families: np.ndarray
    ) -> None:
        """`families` has the number of each source's family."""
        self.rows, self._sources = rows, sources
        self.families = families[rows.source]
        self._in_corpus = np.empty(len(rows.sample), np.int64)
        for number, places in groups_of(rows.source):
            self._in_corpus[places] = sources[number].selection.rows[rows.sample[places]]
        self.frames = np.empty_like(self._in_corpus)  # as planned
        self.speeds = np.ones(len(self.frames))
        self.groups = []  # each family, the places of its rows, and those rows of its corpus
        for _, places in groups_of(self.families):
            family, own = self[places[0]][0], self._in_corpus[places]
            drawn = family.speeds_and_frames(own, rows.seeds[places])
            self.speeds[places], self.frames[places] = drawn
            self.groups.append((family, places, own))

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, place: int) -> tuple[UtteranceSource, int]:
        return self._sources[self.rows.source[place]], int(self._in_corpus[place])

    def collect(self, get: Callable[[UtteranceTable, np.ndarray], list]) -> list:
        """One value per row, from a function that takes many rows of one table."""
        values: list = [None] * len(self)
        for family, places, own in self.groups:
            for place, value in zip(places.tolist(), get(family.corpus.table, own), strict=True):
                values[place] = value
        return values

    def describe(self, place: int) -> str:
        """A row's file and id, for messages."""
        (corpus, *_), row = self[place]
        return f"{corpus.payload.path(row)}, utterance {corpus.table.ids[row]!r}"
