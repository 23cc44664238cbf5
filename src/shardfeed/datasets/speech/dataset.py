"""`sf.utterances` and the dataset that it returns."""

import itertools
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardfeed._checks import integer, one_of, share
from shardfeed._errors import ConfigError, DataError, warn
from shardfeed.datasets.base import Dataset, RaggedDataset, checked_index
from shardfeed.datasets.batches import BatchOptions, Rows
from shardfeed.datasets.speech.batcher import SpeechBatcher
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.datasets.speech.recipe import NORMALIZATIONS, Recipe
from shardfeed.datasets.speech.selection import Limit, Selection
from shardfeed.formats.metadata import read_all_metadata
from shardfeed.formats.speech.corpus import MelCorpus
from shardfeed.formats.speech.sources import Source, find_sources
from shardfeed.storage.files import File
from shardfeed.storage.paths import Path, Paths, StorageOptions

_FRAMES_AN_HOUR = 100 * 3600
_BLOCK_BYTES = 4 << 20  # part of the order under shuffle="local"
_COLUMNS = ("segment_id", "language", "transcript", "shard_path", "mel_path")
_UNREAD_COLUMNS = ("duration_s", "n_mel_frames")  # lengths come from the arrays


def utterances(
    manifest: Paths,
    *,
    tokenizer: Any = None,
    normalize: str | None = None,
    max_frames: int = 3500,
    max_tokens: int = 448,
    too_long: str = "skip",
    mel_dtype: DTypeLike = "float16",
    columns: Mapping[str, str] | None = None,
    root: Path | None = None,
    storage_options: StorageOptions | None = None,
) -> "Utterances":
    """Open mel spectrograms with their transcripts. The first call builds an index.

    Args:
        manifest: a Parquet, JSONL, CSV or TSV manifest, a tar that describes itself, a folder of
            either or of extracted shards, a pattern, or a list of these.
        tokenizer: an object with `encode(text)`, or a function of `(text, language)`. Labels are
            exactly its output. Without one, batches hold transcripts instead.
        normalize: "per_bin", "nemo", "whisper" or "none". By default what `shardfeed prepare`
            recorded, else "per_bin".
        max_frames: longer utterances are left out, and counted in `skipped`.
        max_tokens: an utterance with more labels keeps its row, but is not scored.
        too_long: "truncate" cuts frames and labels to those limits instead.
        mel_dtype: "float16" or "float32", for batches.
        columns: the manifest's names for ours, as in `{"transcript": "sentence"}`.
        root: the folder where the shards are now, if the manifest's paths are out of date.
        storage_options: settings for an object store.
    """
    truncate = one_of("too_long", too_long, ("skip", "truncate")) == "truncate"
    limit = Limit(integer("max_frames", max_frames), truncate)
    max_tokens = integer("max_tokens", max_tokens)
    labeler = None if tokenizer is None else Labeler(tokenizer, max_tokens, truncate)
    type_name = getattr(mel_dtype, "__name__", str(mel_dtype)).removeprefix("torch.")
    dtype = np.dtype(one_of("mel_dtype", type_name, ("float16", "float32")))
    if normalize is not None:
        one_of("normalize", normalize, NORMALIZATIONS)
    if root is not None and not isinstance(root, str | os.PathLike):
        raise ConfigError(f"root must be a path, not {root!r}.")
    names = checked_columns({} if columns is None else columns)

    sources = find_sources(manifest, storage_options)
    recorded = _recorded_normalizations(sources)
    corpus = MelCorpus(sources, names, root, storage_options)
    recorded |= _recorded_normalizations(corpus.tars)
    if normalize is None and len(recorded) > 1:
        made = " and ".join(f"{file} for {name!r}" for name, file in recorded.items())
        raise ConfigError(f"The data was prepared unlike: {made}. Choose one with normalize=.")
    normalize = normalize or one_of("normalize", next(iter(recorded), "per_bin"), NORMALIZATIONS)

    recipe = Recipe(corpus, limit.max_frames, normalize, dtype, labeler)
    whole = Utterances(recipe, Selection.whole(corpus, limit))
    left_out = len(corpus) - len(whole)
    if left_out > 0.01 * len(corpus):
        message = (
            f"{left_out:,} of the {len(corpus):,} utterances of {sources[0]} are left out: "
            f"{whole.skipped}. "
            + (f"Raise max_frames={max_frames}" if "too_long" in whole.skipped else "Mend them")
            + " to keep more."
        )
        if left_out == len(corpus):
            raise DataError(message)
        warn(message)
    return whole


class Utterances(RaggedDataset):
    """A map-style dataset of utterances, in the manifest's order. Made by `sf.utterances`."""

    def __init__(self, recipe: Recipe, selection: Selection) -> None:
        self._recipe = recipe
        self._selection = selection
        self._corpus = recipe.corpus

    def __repr__(self) -> str:
        return f"Utterances({len(self):,} of {self.bands} bands, {self.hours:,.2f} hours)"

    def __len__(self) -> int:
        return len(self._selection.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """`mel` as [bands, frames], `utterance_id`, `language`, `transcript` and any `labels`."""
        batch = self._single.read(Rows.single(checked_index(index, len(self))))
        item = {"mel": batch["mel"][0]}
        if "labels" in batch:
            item["labels"] = batch["labels"][0, : batch["token_lengths"][0]]
        return item | {
            key: batch[f"{key}s"][0] for key in ("utterance_id", "language", "transcript")
        }

    @property
    def bands(self) -> int:
        return self._corpus.bands

    @property
    def hours(self) -> float:
        """The length of all utterances as batches hold them, at 100 frames a second."""
        return self._selection.frames / _FRAMES_AN_HOUR

    @property
    def skipped(self) -> dict[str, int]:
        """How many rows are left out as "blank_transcript", "too_long" or "no_frames", if any."""
        return self._selection.skipped

    @property
    def unscored(self) -> int:
        """How many of the utterances that this process has read have more than `max_tokens`."""
        seen = np.array([*self._recipe.labeler.unscored] if self._recipe.labeler else [], np.int64)
        rows = self._selection.rows
        return int(np.sum(np.searchsorted(rows, seen, "right") - np.searchsorted(rows, seen)))

    def by(self, column: str) -> dict[str, "Utterances"]:
        """One dataset for each value of a manifest's column, sorted by value.

        Values are text, and an empty one is "unknown". Those with only skipped rows are left out.
        """
        if not isinstance(column, str):
            raise ConfigError(f"by() takes the name of a column, not {column!r}.")
        codes, values = self._corpus.column(column)
        if values == ["unknown"]:
            raise ConfigError(
                f"No utterance of {self._corpus.sources[0]} has a {column!r} to group by. Check "
                "the name, or map it with columns=."
            )
        _warn_of_twins(column, values)
        parts = self._selection.partition(["by", column], len(values), codes.__getitem__)
        numeric = all(re.fullmatch("-?[0-9]{1,19}", value) for value in values)
        order = sorted(range(len(values)), key=lambda i: int(values[i]) if numeric else values[i])
        return {values[i]: Utterances(self._recipe, parts[i]) for i in order if parts[i].frames}

    def split(self, /, **shares: float) -> dict[str, "Utterances"]:
        """Disjoint parts, as in `split(train=98, val=2)`, of about those shares.

        A hash of its id places each utterance, so it stays in its part when data is added,
        removed or reordered. A part whose share is 0 is empty.
        """
        exact = {name: share(f"The share of {name}", shares[name]) for name in sorted(shares)}
        if not (total := sum(exact.values())):
            raise ConfigError("split() needs a share above 0, as in split(train=98, val=2).")
        ends = [int(end * 2**63 / total) for end in itertools.accumulate(exact.values())]

        def part_of(rows: np.ndarray) -> np.ndarray:
            points = self._corpus.ids.hashes(rows) >> np.uint64(1)
            return np.searchsorted(np.array(ends, np.uint64), points, "right")

        selections = self._selection.partition(["split", ends], len(ends), part_of)
        parts = {n: Utterances(self._recipe, s) for n, s in zip(exact, selections, strict=True)}
        for name, part in parts.items():
            if exact[name] and not len(part):
                raise ConfigError(
                    f"The split {name!r} gets none of the {len(self):,} utterances at a share of "
                    f"{float(exact[name] / total):.3%}. Raise its share, or add data."
                )
        return {name: parts[name] for name in shares}

    @cached_property
    def _single(self) -> SpeechBatcher:
        return self._batcher(
            {"default": self}, BatchOptions(("speech", "utterance_ids", "transcripts"))
        )

    def _identity(self) -> dict[str, Any]:
        return {
            "kind": "utterances",
            "utterances": len(self),
            "frames": self._selection.frames,
            "rows": self._selection.checksum,
            **self._corpus.identity,
        }

    @property
    def _block(self) -> int:
        return max(1, _BLOCK_BYTES * len(self) // max(1, 2 * self.bands * self._selection.frames))

    @classmethod
    def _batcher(cls, sources: Mapping[str, Dataset], options: BatchOptions) -> SpeechBatcher:
        parts = {}
        for name, source in sources.items():
            if not isinstance(source, Utterances):
                raise ConfigError(
                    f"The source {name!r} is not speech, so it cannot share a batch with "
                    "utterances. Give each kind its own loader."
                )
            parts[name] = (source._recipe, source._selection)
        return SpeechBatcher(parts, options.fields, options.pad_to, options.pad_multiple)

    def _lengths(self, samples: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self._recipe.lengths(self._selection.rows[samples])

    @property
    def _longest(self) -> int:
        return self._selection.longest

    @property
    def _total_length(self) -> int:
        return self._selection.frames


def _warn_of_twins(column: str, values: Sequence[str]) -> None:
    """A slip of spelling makes a tiny group, which a temperature then oversamples."""
    seen: dict[str, str] = {}
    for value in values:
        plain = unicodedata.normalize("NFKC", value).casefold().replace("_", "-").rstrip(".")
        if (other := seen.setdefault(plain, value)) != value:
            warn(
                f"The column {column!r} holds both {other!r} and {value!r}, which become separate "
                "groups. If they mean the same, spell them alike."
            )
            return


def checked_columns(columns: object) -> dict[str, str]:
    if not isinstance(columns, Mapping) or not all(isinstance(n, str) for n in columns.values()):
        raise ConfigError(f'columns must be like {{"transcript": "sentence"}}, not {columns!r}.')
    for ours in columns:
        one_of("key of columns", ours, (*_COLUMNS, *_UNREAD_COLUMNS))
    return {ours: columns[ours] for ours in _COLUMNS if ours in columns}


def _recorded_normalizations(sources: Sequence[Source]) -> dict[str, File]:
    files = [source for source in sources if isinstance(source, File)]
    return {
        metadata.normalize: file
        for file, metadata in zip(files, read_all_metadata(files), strict=True)
        if metadata and metadata.normalize
    }
