"""The rows of some batches, as utterances of their corpora."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed.datasets.batches import Rows, groups_of
from shardfeed.datasets.selection import Selection
from shardfeed.datasets.speech.settings import SpeechSettings
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.table import UtteranceTable


class SpeechSource(NamedTuple):
    """What a batcher needs of one dataset."""

    selection: Selection
    settings: SpeechSettings
    has_maps: bool

    @property
    def corpus(self) -> SpeechCorpus:
        corpus: SpeechCorpus = self.selection.population.corpus
        return corpus

    @property
    def family(self) -> "SourceFamily":
        return SourceFamily(self.corpus, self.settings, self.has_maps)

    @property
    def longest(self) -> int:
        """The most frames that a row of it can take."""
        slowed = self.settings.augmentation.longest(self.selection.longest)
        return min(slowed, self.settings.max_frames)


Sources = Mapping[str, SpeechSource]


class SourceFamily(NamedTuple):
    """Sources that are parts of one dataset, such as its languages, and so are read together."""

    corpus: SpeechCorpus
    settings: SpeechSettings
    has_maps: bool

    def speeds_and_frames(self, rows: np.ndarray, seeds: np.ndarray) -> tuple[Any, np.ndarray]:
        """The speed of each of these rows of the corpus, and its frames in a batch."""
        settings, payload = self.settings, self.corpus.payload
        if not settings.augmentation.speeds:
            return 1.0, np.minimum(payload.frames(rows), settings.max_frames)
        seconds = payload.seconds(rows)
        speeds, frames = settings.augmentation.draw_speeds(
            seconds, seeds, settings.features, settings.sample_rate, settings.max_frames
        )
        return speeds, np.minimum(frames, settings.max_frames)


class FamilyRows(NamedTuple):
    """Those of some rows that belong to one family."""

    number: int  # of the family
    family: SourceFamily
    places: np.ndarray  # among the rows
    rows: np.ndarray  # in the corpus


class UtteranceRows:
    """Some rows, each traced to its family and its row of that family's corpus."""

    def __init__(
        self,
        rows: Rows,
        selections: Sequence[Selection],
        families: Sequence[SourceFamily],
        family_of_source: np.ndarray,
    ) -> None:
        self.rows = rows
        self._families = families
        self._numbers = family_of_source[rows.source]
        self._in_corpus = np.empty(len(rows.sample), np.int64)
        for source, places in groups_of(rows.source):
            self._in_corpus[places] = selections[source].rows[rows.sample[places]]
        self.frames = np.empty_like(self._in_corpus)  # as planned
        self.speeds = np.ones(len(self.frames))
        self.groups = []
        for number, places in groups_of(self._numbers):
            family, own = families[number], self._in_corpus[places]
            drawn = family.speeds_and_frames(own, rows.seeds[places])
            self.speeds[places], self.frames[places] = drawn
            self.groups.append(FamilyRows(number, family, places, own))

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, place: int) -> tuple[SourceFamily, int]:
        return self._families[self._numbers[place]], int(self._in_corpus[place])

    def collect(self, get: Callable[[UtteranceTable, np.ndarray], list]) -> list:
        """One value per row, from a function that takes many rows of one table."""
        if len(self.groups) == 1:
            return get(self.groups[0].family.corpus.table, self._in_corpus)
        values: list = [None] * len(self)
        for _, family, places, own in self.groups:
            for place, value in zip(places.tolist(), get(family.corpus.table, own), strict=True):
                values[place] = value
        return values

    def describe(self, place: int) -> str:
        """A row's file and id, for messages."""
        (corpus, *_), row = self[place]
        return f"{corpus.payload.path(row)}, utterance {corpus.table.ids[row]!r}"
