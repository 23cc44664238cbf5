"""Turns rows of utterances into batches: Python plans and tokenizes, one native job fills."""

import array
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import (
    IGNORED,
    Allocate,
    Batch,
    Batcher,
    Fields,
    Piece,
    Rows,
    Started,
    field_names,
)
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.datasets.speech.selection import Selection
from shardfeed.formats.speech.corpus import MelCorpus
from shardfeed.storage.files import File
from shardfeed.storage.reading import Extents, FileSet

NORMALIZATIONS = ("none", "per_bin", "nemo", "whisper")  # as the kernel numbers them

_PRESETS = {
    "speech": ("mel", "mel_lengths", "labels", "token_lengths", "languages"),
    "hf": ("input_features", "attention_mask", "labels"),
}
_OTHERS = ("utterance_ids", "transcripts", "source_ids", "sample_ids", "num_targets")
_WITHOUT_TOKENIZER = ("mel", "mel_lengths", "transcripts", "languages")
_TOKENIZED = ("labels", "token_lengths", "num_targets")
_MELS = ("mel", "input_features")


@dataclass(frozen=True, eq=False)
class Recipe:
    """How one call of `utterances` makes rows of a batch. The dataset's parts share it."""

    corpus: MelCorpus
    max_frames: int
    normalize: str
    dtype: np.dtype
    labeler: Labeler | None


class _Step(NamedTuple):
    """One batch, but for its spectrograms."""

    begin: int
    end: int
    width: int
    names: bytes  # the ids, for the job's messages
    preface: np.ndarray  # the bytes of the small arrays; the job copies them into the batch
    arrays: list[tuple[str, tuple[int, ...], int]]  # their names, shapes and offsets
    others: Batch  # lists and numbers
    unscored: list[int]  # among the plan's rows


class SpeechBatcher(Batcher):
    unit = "frames"
    rows_per_plan = 512  # few, as tokenizing them all delays the first batch

    def __init__(
        self,
        sources: Mapping[str, tuple[Recipe, Selection]],
        fields: Fields,
        pad_to: int | None,
        pad_multiple: int | None,
    ) -> None:
        _check_alike(sources, pad_to)
        self._names = [*sources]
        self._selections = [selection for _, selection in sources.values()]
        numbers = {recipe: 0 for recipe, _ in sources.values()}
        numbers = {recipe: number for number, recipe in enumerate(numbers)}
        self._recipes = [*numbers]
        self._recipe_of = np.array([numbers[recipe] for recipe, _ in sources.values()])
        self._pad_to, self._pad_multiple = pad_to, pad_multiple or 1
        self.fields = _fields(fields, sources)
        self.bands, self.dtype = self._recipes[0].corpus.bands, self._recipes[0].dtype

        tars: dict[File, int] = {}
        self._tar_of_shard = [
            np.array([tars.setdefault(s, len(tars)) if isinstance(s, File) else -1 for s in shards])
            for shards in (recipe.corpus.shards for recipe in self._recipes)
        ]
        self.files = FileSet([*tars])
        self._loose = any(recipe.corpus.has_folders for recipe in self._recipes)
        frames = sum(selection.frames for selection in self._selections)
        count = sum(len(selection.rows) for selection in self._selections)
        self.row_bytes = 2 * self.bands * frames // max(count, 1)

    def extents(self, rows: Rows) -> Extents:
        return self._staged(self._extents(_Located(self, rows)))

    def explain(self, rows: Rows) -> list[Piece]:
        located, pieces = _Located(self, rows), []
        for begin, end in itertools.pairwise(rows.bounds):
            for place in range(begin, end):
                recipe, row = located[place]
                sample = int(rows.sample[place]) if rows.real[place] else -1
                length = min(int(recipe.corpus.frames[row]), recipe.max_frames)
                source = self._names[rows.source[place]]
                pieces.append(
                    Piece(place - begin, source, sample, recipe.corpus.path(row), 0, length)
                )
        return pieces

    def plan(self, rows: Rows, stage: Callable[[Extents], _native.Ranges]) -> "_Plan":
        located = _Located(self, rows)
        extents = self._extents(located)
        ranges = stage(self._staged(extents))
        if self._loose:
            reader = FileSet(located.collect(lambda r, own: r.corpus.files(own))).reader()
            try:
                ranges = reader.stage(extents._replace(file=np.arange(len(rows.sample))))
            finally:
                reader.close()

        table = np.empty((len(rows.sample), 3), np.int64)
        for _, recipe, places, own in located.groups():
            table[places, 0] = recipe.corpus.layouts[own]
            table[places, 1] = np.minimum(
                recipe.corpus.frames[own].astype(np.int64), recipe.max_frames
            )
            table[places, 2] = NORMALIZATIONS.index(recipe.normalize)
        wanted = {"utterance_ids", *self.fields}
        lists = {name: located.collect(get) for name, get in _LISTS.items() if name in wanted}
        labels = located.collect(_labels) if wanted.intersection(_TOKENIZED) else None
        steps = [
            self._step(rows, slice(begin, end), table[begin:end, 1], lists, labels)
            for begin, end in itertools.pairwise(rows.bounds)
        ]
        return _Plan(self, located, ranges, table, steps)

    def _extents(self, located: "_Located") -> Extents:
        file, offset, size = np.empty((3, len(located.rows)), np.int64)
        for number, recipe, places, own in located.groups():
            file[places] = self._tar_of_shard[number][recipe.corpus.shard_numbers[own]]
            offset[places], size[places] = recipe.corpus.offsets[own], recipe.corpus.sizes(own)
        return Extents(file, offset, size)

    def _staged(self, extents: Extents) -> Extents:
        """Loose files are too many for one `FileSet`, so each plan then reads through its own."""
        return Extents(*(values[:0] for values in extents)) if self._loose else extents

    def _step(
        self,
        rows: Rows,
        own: slice,
        lengths: np.ndarray,
        lists: Mapping[str, list[str]],
        labels: Sequence[array.array | None] | None,
    ) -> _Step:
        real = rows.real[own]
        width = self._pad_to or _rounded_up(int(lengths.max()), self._pad_multiple)
        values: dict[str, Any] = {name: texts[own] for name, texts in lists.items()}
        values["mel_lengths"], values["source_ids"] = lengths, rows.source[own]
        values["sample_ids"] = np.where(real, rows.sample[own], -1)
        if "attention_mask" in self.fields:
            values["attention_mask"] = np.arange(width) < (lengths * real)[:, None]
        unscored = []
        if labels is not None:
            wanted = [ids if scored else b"" for ids, scored in zip(labels[own], real, strict=True)]
            unscored = [place for place, ids in enumerate(wanted, own.start) if ids is None]
            counts = values["token_lengths"] = np.array([len(ids or b"") for ids in wanted])
            padded = values["labels"] = np.full((len(counts), max(1, counts.max())), IGNORED)
            flat = np.frombuffer(b"".join(ids or b"" for ids in wanted), np.int64)
            padded[np.arange(padded.shape[1]) < counts[:, None]] = flat
            values["num_targets"] = int(np.count_nonzero(flat != IGNORED))

        arrays, others, size = [], {}, 0
        for name in self.fields:
            if isinstance(value := values.get(name), np.ndarray):
                arrays.append((name, value.shape, size))
                size += _rounded_up(8 * value.size, 64)
            others[name] = None if isinstance(value, np.ndarray) else value
        preface = np.zeros(size, np.uint8)
        for name, shape, offset in arrays:
            np.ndarray(shape, np.int64, preface, offset)[...] = values[name]
        names = "\0".join(values["utterance_ids"]).encode()
        return _Step(own.start, own.stop, width, names, preface, arrays, others, unscored)


class _Located:
    """Some rows of a batcher's sources, as rows of their corpora."""

    def __init__(self, batcher: SpeechBatcher, rows: Rows) -> None:
        self._recipes = batcher._recipes
        self._numbers = batcher._recipe_of[rows.source]
        self.rows = np.empty(len(rows.sample), np.int64)
        for source, places in _groups(rows.source):
            self.rows[places] = batcher._selections[source].rows[rows.sample[places]]

    def __getitem__(self, place: int) -> tuple[Recipe, int]:
        return self._recipes[self._numbers[place]], int(self.rows[place])

    def groups(self) -> Iterator[tuple[int, Recipe, np.ndarray, np.ndarray]]:
        """Each recipe with its number, its rows' places here, and their numbers in its corpus."""
        for number, places in _groups(self._numbers):
            yield number, self._recipes[number], places, self.rows[places]

    def collect(self, get: Callable[[Recipe, np.ndarray], list]) -> list:
        """One value a row, from a function that takes many rows of one corpus."""
        values: list = [None] * len(self.rows)
        for _, recipe, places, own in self.groups():
            for place, value in zip(places.tolist(), get(recipe, own), strict=True):
                values[place] = value
        return values


@dataclass(frozen=True)
class _Plan:
    batcher: SpeechBatcher
    located: _Located
    ranges: _native.Ranges
    table: np.ndarray
    steps: Sequence[_Step]

    def start(self, step: int, allocate: Allocate) -> Started:
        begin, end, width, names, preface, arrays, others, unscored = self.steps[step]
        bands, dtype = self.batcher.bands, self.batcher.dtype
        shape = (end - begin, bands, width)
        memory = allocate(len(preface) + math.prod(shape) * dtype.itemsize)
        job = _native.MelJob(
            self.ranges,
            self.table,
            begin,
            end,
            bands,
            width,
            dtype.itemsize,
            names,
            preface,
            memory,
        )

        def finish() -> Batch:
            for place in unscored:
                recipe, row = self.located[place]
                if recipe.labeler:
                    recipe.labeler.count_unscored(row, recipe.corpus.ids[row])
            batch = dict(others)
            for name, own_shape, offset in arrays:
                batch[name] = np.ndarray(own_shape, np.int64, memory, offset)
            for name in batch.keys() & _MELS:
                batch[name] = np.ndarray(shape, dtype, memory, len(preface))
            return batch

        return Started(job, finish)


def _languages(recipe: Recipe, rows: np.ndarray) -> list[str]:
    return [recipe.corpus.languages[n] for n in recipe.corpus.language_numbers[rows].tolist()]


def _labels(recipe: Recipe, rows: np.ndarray) -> list[array.array | None]:
    assert recipe.labeler is not None
    return recipe.labeler.encode(recipe.corpus.transcripts.take(rows), _languages(recipe, rows))


_LISTS: dict[str, Callable[[Recipe, np.ndarray], list[str]]] = {
    "languages": _languages,
    "transcripts": lambda recipe, rows: recipe.corpus.transcripts.take(rows),
    "utterance_ids": lambda recipe, rows: recipe.corpus.ids.take(rows),
}


def _groups(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(numbers, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        if len(places):
            yield int(numbers[places[0]]), places


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _fields(fields: Fields, sources: Mapping[str, tuple[Recipe, Selection]]) -> tuple[str, ...]:
    without = [name for name, (recipe, _) in sources.items() if recipe.labeler is None]
    presets = (
        _PRESETS | {"speech": _WITHOUT_TOKENIZER} if len(without) == len(sources) else _PRESETS
    )
    names = field_names(fields, presets, (*_OTHERS, *_TOKENIZED))
    if without and (needy := [name for name in names if name in _TOKENIZED]):
        raise ConfigError(
            f"The field {needy[0]!r} needs a tokenizer, and the source {without[0]!r} has none. "
            "Pass tokenizer= to sf.utterances, or choose other fields."
        )
    return names


def _check_alike(sources: Mapping[str, tuple[Recipe, Selection]], pad_to: int | None) -> None:
    first, (model, _) = next(iter(sources.items()))
    for name, (recipe, selection) in sources.items():
        for what, own, other in (
            ("bands", recipe.corpus.bands, model.corpus.bands),
            ("as mel_dtype", recipe.dtype, model.dtype),
        ):
            if own != other:
                raise ConfigError(
                    f"The source {name!r} has {own} {what} and {first!r} has {other}, so they "
                    "cannot share a batch. Make them alike, or give each its own loader."
                )
        if pad_to is not None and selection.longest > pad_to:
            raise ConfigError(
                f"The source {name!r} has an utterance of {selection.longest:,} frames, more than "
                f"pad_to={pad_to}. Pass max_frames={pad_to} to sf.utterances, or raise pad_to."
            )
