"""`sf.utterances` and the dataset that it returns."""

import copy
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from shardfeed._checks import flag, integer, one_of
from shardfeed._errors import ConfigError, DataError, warn
from shardfeed.datasets.base import Dataset, RaggedDataset, checked_index
from shardfeed.datasets.batches import BatchOptions, Rows
from shardfeed.datasets.speech.batcher import SpeechBatcher
from shardfeed.datasets.speech.labels import Labeler
from shardfeed.datasets.speech.parts import by_share, by_value
from shardfeed.datasets.speech.recipe import NORMALIZATIONS, Recipe
from shardfeed.datasets.speech.selection import Limit, Selection
from shardfeed.formats.speech.corpus import Reading
from shardfeed.formats.speech.opening import open_corpus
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
    language: str | None = None,
    skip_missing: bool = False,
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
        language: of the utterances for which the corpus gives none.
        skip_missing: leave out, and count in `skipped`, the rows whose file or member is missing
            and those of broken tars, instead of raising an error.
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
    reading = _checked_reading(columns, root, language, skip_missing, storage_options)

    corpus = open_corpus(manifest, reading)
    recorded = {one.normalize: file for one, file in corpus.payload.recorded.items()}
    if normalize is None and len(recorded) > 1:
        made = " and ".join(f"{file} for {name!r}" for name, file in recorded.items())
        raise ConfigError(
            f"These files were prepared for different normalisations: {made}. Choose one with "
            "normalize=."
        )
    normalize = normalize or one_of("normalize", next(iter(recorded), "per_bin"), NORMALIZATIONS)

    recipe = Recipe(corpus, limit.max_frames, normalize, dtype, labeler)
    whole = Utterances(recipe, Selection.whole(corpus, limit))
    _report_left_out(whole, limit.max_frames)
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
        """How many rows are left out for each reason that occurs, such as "too_long"."""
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
        return {key: self._part(part) for key, part in by_value(self._selection, column).items()}

    def split(self, /, **shares: float | str) -> dict[str, "Utterances"]:
        """Disjoint parts, as in `split(train=98, val=2)`, of about those shares.

        A hash of its id places each utterance, so it stays in its part when data is added,
        removed or reordered. A part whose share is 0 is empty. With `by="speaker"`, a hash of
        that column's value places it, so that each value is in one part only.
        """
        column = None  # a number is the share of a part that is called "by"
        if isinstance(shares.get("by"), str | None):
            column = cast(str | None, shares.pop("by", None))
        parts = by_share(self._selection, shares, column)
        return {name: self._part(part) for name, part in parts.items()}

    def _part(self, selection: Selection) -> "Utterances":
        """Other rows, with the same settings and maps."""
        part = copy.copy(self)
        part._selection = selection
        return part

    def _amount(self, unit: str) -> float | None:
        return self.hours if unit == "hours" else None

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


def _report_left_out(whole: Utterances, max_frames: int) -> None:
    """Warn of missing rows, and of any others above 1%. A dataset of no rows is an error."""
    total, skipped = len(whole._corpus), whole.skipped
    left_out = total - len(whole)
    few = left_out - skipped.get("marked_to_skip", 0) <= 0.01 * total
    if few and len(whole) and "missing" not in skipped:
        return
    message = (
        f"{left_out:,} of the {total:,} utterances of {whole._corpus.table.name} are left out: "
        f"{skipped}."
    )
    if "missing" in skipped:
        row = whole._selection.left_out("missing")[0]
        name, path = whole._corpus.table.ids[row], whole._corpus.payload.path(row)
        message += f" The first that is missing or broken is {name!r}, in {path}."
    remedy = f"Raise max_frames={max_frames}" if "too_long" in skipped else "Fix them"
    message += f" {remedy} to keep more."
    if not len(whole):
        raise DataError(message)
    warn(message)


def _checked_reading(
    columns: object,
    root: Path | None,
    language: str | None,
    skip_missing: bool,
    options: StorageOptions | None,
) -> Reading:
    if root is not None and not isinstance(root, str | os.PathLike):
        raise ConfigError(f"root must be a path, not {root!r}.")
    if language is not None and not (isinstance(language, str) and language):
        raise ConfigError(f'language must be a code such as "en", not {language!r}.')
    return Reading(
        columns=checked_columns({} if columns is None else columns),
        root=root,
        options=options,
        skip_missing=flag("skip_missing", skip_missing),
        language=language,
    )


def checked_columns(columns: object) -> dict[str, str]:
    if not isinstance(columns, Mapping) or not all(isinstance(n, str) for n in columns.values()):
        raise ConfigError(f'columns must be like {{"transcript": "sentence"}}, not {columns!r}.')
    for ours in columns:
        one_of("key of columns", ours, (*_COLUMNS, *_UNREAD_COLUMNS))
    return {ours: columns[ours] for ours in _COLUMNS if ours in columns}
