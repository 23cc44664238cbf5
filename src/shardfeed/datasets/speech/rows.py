"""The rows of some batches, as utterances of their corpora."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.audio.features import FRAMES_PER_SECOND, planned_frames
from shardfeed.datasets.batches import Rows, groups_of
from shardfeed.datasets.selection import Selection
from shardfeed.datasets.speech.label_counts import check_steady, joined_counts, label_counts
from shardfeed.datasets.speech.packing import ClipPlan, ranges
from shardfeed.datasets.speech.settings import SpeechSettings
from shardfeed.formats.speech.arrays import spread
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.order.seeds import row_seeds, stream_seeds


class UtteranceSource(NamedTuple):
    """What a batcher needs of one dataset.

    Sources that differ only in the last three, such as a corpus's languages, are a *family*. They
    are read together, and any one of them stands for all.
    """

    corpus: SpeechCorpus
    settings: SpeechSettings
    has_maps: bool
    selection: Selection
    plan: ClipPlan | None  # if it is packed
    excluded: np.ndarray  # rows of the corpus, sorted

    @property
    def size(self) -> int:
        """The number of its samples."""
        return len(self.selection.rows if self.plan is None else self.plan)

    @property
    def longest(self) -> int:
        """A bound on the frames that a row of it takes."""
        if self.plan is not None:
            return self.plan.longest
        frames = self.selection.longest
        if (slowest := min(self.settings.augmentation.speeds, default=1)) < 1:
            # Up to three more frames' worth of samples can lie beyond the last whole frame.
            frames = math.ceil((frames + 3) / slowest)
        return min(frames, self.settings.max_frames)

    @property
    def stored_bytes(self) -> int:
        """Roughly what its clips take in their files. A crop counts as its whole recording."""
        payload, rows, frames = self.corpus.payload, self.selection.rows, self.selection.total
        if self.settings.crop and len(rows):
            frames = int(payload.frames(rows[spread(len(rows), 256)]).mean() * len(rows))
        return frames * payload.mean_bytes_per_frame

    def clips(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corpus's rows of these samples, end to end, and how many each sample has."""
        if self.plan is None:
            return self.selection.rows[samples], np.ones(len(samples), np.int64)
        return self.plan.clips(samples)

    def frames(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """What each sample takes in a batch."""
        rows, counts = self.clips(samples)
        return _sums(self.speeds_and_frames(rows, np.repeat(seeds, counts))[1], counts)

    def label_bounds(self) -> Callable[[np.ndarray], np.ndarray]:
        """The function from samples to the most labels that each has, unless a map adds some."""
        table, labeler = self.corpus.table, self.settings.labeler
        if labeler is None:
            raise ConfigError(
                f"token_budget counts labels, and {table.name} has no tokenizer. Pass tokenizer= "
                "to sf.utterances, or leave token_budget out."
            )
        check_steady(table, labeler, "token_budget")
        if self.plan is None:
            (each, unscored), frame = label_counts(table, labeler), 0
        else:
            each, frame = joined_counts(table, labeler)
            unscored = frame if labeler.masks_prompt else 0
        most = (labeler.limit(table) or 2**31) + unscored

        def bounds(samples: np.ndarray) -> np.ndarray:
            rows, counts = self.clips(samples)
            return np.clip(_sums(each[rows].astype(np.int64), counts) + frame, 1, most)

        return bounds

    def speeds_and_frames(self, rows: np.ndarray, seeds: np.ndarray) -> tuple[Any, np.ndarray]:
        """The speed of each of these rows of the corpus, and its frames in a batch.

        A speed that leaves no frames, or too many, becomes 1. This is part of the order.
        """
        settings, payload, most = self.settings, self.corpus.payload, self.settings.max_frames
        choices, is_joined = settings.augmentation.speeds, settings.packing and settings.decodes
        if not choices and not is_joined:
            return 1.0, np.minimum(payload.frames(rows), most)
        # Clips are joined as waveforms, so a frame that is partly filled counts.
        form = None if is_joined else settings.features, settings.sample_rate
        seconds, choices = payload.seconds(rows), choices or (1.0,)
        speeds = np.array(choices)[stream_seeds(seeds, "speed") % len(choices)]
        frames = planned_frames(seconds / speeds, *form)
        speeds[(frames == 0) | ((frames > most) & (not settings.crop))] = 1
        return speeds, np.minimum(planned_frames(seconds / speeds, *form), most)

    def crop_starts(self, rows: np.ndarray, seeds: np.ndarray, speeds: np.ndarray) -> Any:
        """The frame of each of these rows' own audio at which its crop begins."""
        if not self.settings.crop:
            return 0
        spare = (self.corpus.payload.seconds(rows) - self.settings.crop * speeds).clip(0)
        return stream_seeds(seeds, "crop") % (
            1 + (spare * FRAMES_PER_SECOND).round(3).astype(np.int64)
        )


Sources = Mapping[str, UtteranceSource]


class UtteranceRows:
    """The clips of some rows, each traced to its row of a corpus, and named by its *place* here.

    Attributes:
        batch_rows: The rows. Row i has the clips from `starts[i]` to `starts[i + 1]`.
        rows: The same with one entry for each clip, like all else here. `owners` has their rows.
        groups: Each family, the places of its clips, and their rows of its corpus.
    """

    def __init__(self, rows: Rows, sources: list[UtteranceSource], families: np.ndarray) -> None:
        """`families` has the number of each source's family."""
        self.batch_rows, self._sources = rows, sources
        counts, found = np.empty(len(rows.sample), np.int64), []
        for number, owners in groups_of(rows.source):
            own, counts[owners] = sources[number].clips(rows.sample[owners])
            found.append((sources[number], owners, own))
        self.starts = np.concatenate([[0], np.cumsum(counts)])
        self.owners = np.repeat(np.arange(len(counts)), counts)
        is_packed = len(self.owners) > len(counts)
        self.rows = self._for_each_clip() if is_packed else rows
        self._in_corpus, self.excluded = np.empty_like(self.owners), np.zeros(len(self), bool)
        for source, owners, own in found:
            places = ranges(self.starts[owners], counts[owners]) if is_packed else owners
            self._in_corpus[places] = own
            if len(hidden := source.excluded):
                self.excluded[places] = hidden.searchsorted(own, "right") > hidden.searchsorted(own)
        self.families = families[self.rows.source]
        self.frames, self.speeds = np.empty_like(self.owners), np.ones(len(self))  # as planned
        self.crop_starts = np.zeros_like(self.frames)
        self.groups = []
        for _, places in groups_of(self.families):
            family, own = self[places[0]][0], self._in_corpus[places]
            seeds = rows.seeds[self.owners[places]]
            self.speeds[places], self.frames[places] = family.speeds_and_frames(own, seeds)
            self.crop_starts[places] = family.crop_starts(own, seeds, self.speeds[places])
            self.groups.append((family, places, own))

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, place: int) -> tuple[UtteranceSource, int]:
        return self._sources[self.rows.source[place]], int(self._in_corpus[place])

    def of_row(self, row: int) -> slice:
        """The places of a row's clips."""
        return slice(*self.starts[row : row + 2].tolist())

    def collect(self, get: Callable[[UtteranceTable, np.ndarray], list]) -> list:
        """One value per clip, from a function that takes many rows of one table."""
        values: list = [None] * len(self)
        for family, places, own in self.groups:
            for place, value in zip(places.tolist(), get(family.corpus.table, own), strict=True):
                values[place] = value
        return values

    def describe(self, place: int) -> str:
        """A clip's file and id, for messages."""
        (corpus, *_), row = self[place]
        return f"{corpus.payload.path(row)}, utterance {corpus.table.ids[row]!r}"

    def _for_each_clip(self) -> Rows:
        """A row's first clip has its seed, and each later one a seed of its own."""
        rows, owners = self.batch_rows, self.owners
        numbers, seeds = np.arange(len(owners)) - self.starts[owners], rows.seeds[owners]
        return Rows(
            rows.source[owners],
            rows.sample[owners],
            np.where(numbers, row_seeds(seeds, numbers), seeds),
            rows.source_ids[owners],
            rows.sample_ids[owners],
            self.starts[[*rows.bounds]].tolist(),
        )


def _sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of each run of `counts[i]` values."""
    if len(values) == len(counts):
        return values
    sums: np.ndarray = np.add.reduceat(values, np.cumsum(counts) - counts)
    return sums
