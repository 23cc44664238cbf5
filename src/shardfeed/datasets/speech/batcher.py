"""Turns rows of utterances into batches: Python plans and tokenizes, one native job fills."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed.datasets.batches import (
    IGNORED,
    Batch,
    Batcher,
    Fields,
    Located,
    Piece,
    Rows,
    Started,
    groups_of,
)
from shardfeed.datasets.speech.recipe import (
    MEL_FIELDS,
    NORMALIZATIONS,
    TOKENIZED_FIELDS,
    Recipe,
    Sources,
    check_alike,
    checked_fields,
)
from shardfeed.storage.files import File
from shardfeed.storage.reading import Extents, FileSet

_LISTS = {
    "languages": Recipe.languages,
    "transcripts": Recipe.transcripts,
    "utterance_ids": Recipe.ids,
}


@dataclass(frozen=True)
class _Located:
    """Some rows of a batcher's sources, as rows of their corpora."""

    recipes: Sequence[Recipe]
    numbers: np.ndarray  # of each row's recipe
    rows: np.ndarray

    def __getitem__(self, place: int) -> tuple[Recipe, int]:
        return self.recipes[self.numbers[place]], int(self.rows[place])

    def groups(self) -> Iterator[tuple[Recipe, np.ndarray, np.ndarray]]:
        """Each recipe, with its rows' places here and their numbers in its corpus."""
        for number, places in groups_of(self.numbers):
            yield self.recipes[number], places, self.rows[places]

    def collect(self, get: Callable[[Recipe, np.ndarray], list]) -> list:
        """One value a row, from a function that takes many rows of one corpus."""
        values: list = [None] * len(self.rows)
        for recipe, places, own in self.groups():
            for place, value in zip(places.tolist(), get(recipe, own), strict=True):
                values[place] = value
        return values


class _Step(NamedTuple):
    """One batch, but for its spectrograms."""

    begin: int
    shape: tuple[int, int, int]  # of the spectrograms
    names: bytes  # the ids, for the job's messages
    preface: np.ndarray  # the bytes of the small arrays, which the job copies into the batch
    arrays: list[tuple[str, tuple[int, ...], int]]  # their names, shapes and offsets
    others: Batch  # lists and numbers, and None in each array's place
    unscored: list[tuple[Recipe, int]]


@dataclass(frozen=True)
class _Plan:
    ranges: _native.Ranges
    table: np.ndarray  # for the job: each row's layout, length and normalisation
    dtype: np.dtype | None  # None if no spectrograms are wanted
    steps: Sequence[_Step]

    def start(self, step: int, allocate: Allocate) -> Started:
        begin, shape, names, preface, arrays, others, unscored = self.steps[step]
        size = 0 if self.dtype is None else self.dtype.itemsize
        memory = allocate(max(1, len(preface) + math.prod(shape) * size))
        job = _native.MelJob(self.ranges, self.table, begin, *shape, size, names, preface, memory)

        def finish() -> Batch:
            for recipe, row in unscored:
                if recipe.labeler:
                    recipe.labeler.count_unscored(row, recipe.corpus.ids[row])
            batch = dict(others)
            for name, own_shape, offset in arrays:
                batch[name] = np.ndarray(own_shape, np.int64, memory, offset)
            for name in MEL_FIELDS.intersection(batch):
                batch[name] = np.ndarray(shape, self.dtype, memory, len(preface))
            return batch

        return Started(job, finish)


class SpeechBatcher(Batcher):
    unit = "frames"
    rows_per_plan = 512  # few, as tokenizing them all delays the first batch

    def __init__(
        self, sources: Sources, fields: Fields, pad_to: int | None, pad_multiple: int | None
    ) -> None:
        check_alike(sources, pad_to)
        self._fields = checked_fields(fields, sources)
        self._pad_to, self._pad_multiple = pad_to, pad_multiple or 1
        self._names = [*sources]
        recipes, self._selections = zip(*sources.values(), strict=True)
        numbers: dict[Recipe, int] = {}
        self._recipe_numbers = np.array([numbers.setdefault(r, len(numbers)) for r in recipes])
        self._recipes = [*numbers]
        self._bands = recipes[0].corpus.bands
        self._dtype = None if MEL_FIELDS.isdisjoint(self._fields) else recipes[0].dtype

        tars: dict[File, int] = {}
        self._tar_numbers = {
            recipe: np.array(
                [
                    tars.setdefault(shard, len(tars)) if isinstance(shard, File) else -1
                    for shard in recipe.corpus.shards
                ]
            )
            for recipe in numbers
        }
        self.files = FileSet([*tars])
        # Loose files are too many for one `FileSet`, so each plan then reads through its own.
        self._loose = any(recipe.corpus.has_folders for recipe in numbers)
        frames = sum(selection.frames for selection in self._selections)
        count = sum(len(selection.rows) for selection in self._selections)
        self.row_bytes = 2 * self._bands * frames // max(count, 1)

    def locate(self, rows: Rows) -> Located:
        located = self._locate(rows)
        unstaged = self._loose or self._dtype is None
        extents = Extents(*np.empty((3, 0), np.int64)) if unstaged else self._extents(located)
        return Located(extents, partial(self._plan, rows, located))

    def explain(self, rows: Rows) -> list[Piece]:
        located, pieces = self._locate(rows), []
        lengths = located.collect(lambda recipe, own: recipe.lengths(own).tolist())
        for begin, end in itertools.pairwise(rows.bounds):
            for place in range(begin, end):
                recipe, row = located[place]
                source, path = self._names[rows.source[place]], recipe.corpus.path(row)
                sample = int(rows.sample_ids[place])
                pieces.append(Piece(place - begin, source, sample, path, 0, lengths[place]))
        return pieces

    def _plan(self, rows: Rows, located: _Located, ranges: _native.Ranges) -> _Plan:
        if self._loose and self._dtype is not None:
            ranges = self._stage_loose(located)
        table = np.empty((len(rows.sample), 3), np.int64)
        for recipe, places, own in located.groups():
            table[places, 0], table[places, 1] = recipe.corpus.layouts[own], recipe.lengths(own)
            table[places, 2] = NORMALIZATIONS.index(recipe.normalize)
        wanted = {"utterance_ids", *self._fields}
        lists = {name: located.collect(get) for name, get in _LISTS.items() if name in wanted}
        if wanted.intersection(TOKENIZED_FIELDS):
            lists["labels"] = located.collect(Recipe.labels)
        steps = [
            self._step(rows, located, slice(begin, end), table[begin:end, 1], lists)
            for begin, end in itertools.pairwise(rows.bounds)
        ]
        return _Plan(ranges, table, self._dtype, steps)

    def _locate(self, rows: Rows) -> _Located:
        in_corpus = np.empty(len(rows.sample), np.int64)
        for source, places in groups_of(rows.source):
            in_corpus[places] = self._selections[source].rows[rows.sample[places]]
        return _Located(self._recipes, self._recipe_numbers[rows.source], in_corpus)

    def _extents(self, located: _Located) -> Extents:
        file, offset, size = np.empty((3, len(located.rows)), np.int64)
        for recipe, places, own in located.groups():
            file[places] = self._tar_numbers[recipe][recipe.corpus.shard_numbers[own]]
            offset[places], size[places] = recipe.corpus.offsets[own], recipe.corpus.sizes(own)
        return Extents(file, offset, size)

    def _stage_loose(self, located: _Located) -> _native.Ranges:
        files = located.collect(lambda recipe, own: recipe.corpus.files(own))
        reader = FileSet(files).reader()
        try:
            return reader.stage(self._extents(located)._replace(file=np.arange(len(files))))
        finally:
            reader.close()

    def _step(
        self,
        rows: Rows,
        located: _Located,
        own: slice,
        lengths: np.ndarray,
        lists: Mapping[str, list],
    ) -> _Step:
        real = rows.sample_ids[own] >= 0
        width = self._pad_to or _rounded_up(int(lengths.max()), self._pad_multiple)
        values: dict[str, Any] = {name: items[own] for name, items in lists.items()}
        values["mel_lengths"], values["source_ids"] = lengths, rows.source_ids[own]
        values["sample_ids"] = rows.sample_ids[own]
        if "attention_mask" in self._fields:
            values["attention_mask"] = np.arange(width) < (lengths * real)[:, None]
        unscored = []
        if "labels" in lists:
            labels = [
                ids if kept else b"" for ids, kept in zip(values["labels"], real, strict=True)
            ]
            unscored = [located[at] for at, ids in enumerate(labels, own.start) if ids is None]
            values |= _label_fields([ids or b"" for ids in labels])

        arrays, others, size = [], {}, 0
        for name in self._fields:
            if isinstance(value := values.get(name), np.ndarray):
                arrays.append((name, value.shape, size))
                size += _rounded_up(8 * value.size, 64)
            others[name] = None if isinstance(value, np.ndarray) else value
        preface = np.zeros(size, np.uint8)
        for name, shape, offset in arrays:
            np.ndarray(shape, np.int64, preface, offset)[...] = values[name]
        names = "\0".join(values["utterance_ids"]).encode()
        shape = (len(lengths), self._bands, width)
        return _Step(own.start, shape, names, preface, arrays, others, unscored)


def _label_fields(labels: Sequence[bytes]) -> Batch:
    counts = np.array([*map(len, labels)]) // 8
    flat = np.frombuffer(b"".join(labels), np.int64)
    padded = np.full((len(counts), max(1, counts.max())), IGNORED)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = flat
    return {"labels": padded, "token_lengths": counts, "num_targets": int(np.sum(flat != IGNORED))}


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
