"""The fields of a speech batch: which there are, their shapes, and their values."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import IGNORED, Batch, BatchOptions, field_names
from shardfeed.datasets.collation import collated
from shardfeed.datasets.speech.rows import UtteranceRows, UtteranceSource
from shardfeed.formats.speech.table import UtteranceTable

# The keys of a sample that has its own text, and the fields that list them.
TEXT_FIELDS = {
    "utterance_id": "utterance_ids",
    "language": "languages",
    "transcript": "transcripts",
}

_TOKENIZED = ("labels", "token_lengths", "num_targets")
_OTHERS = (*TEXT_FIELDS.values(), "source_ids", "sample_ids", "seeds", *_TOKENIZED)
_NULLS = {"int": -1, "float": float("nan"), "bool": False}  # what a column's missing values become


class SpeechFields:
    """The fields that a loader was asked for, and the shape and type of the *signal*.

    That is the mels or waveforms. The kernel sees a waveform as a spectrogram of one band, whose
    width counts samples.
    """

    def __init__(self, options: BatchOptions, families: Sequence[UtteranceSource]) -> None:
        self.settings = families[0].settings  # all agree on the signal's form
        self.bands, self.dtype = self.settings.bands or 1, self.settings.dtype
        self.treatments = tuple(family.settings.treatment() for family in families)
        self._pad_to, self._pad_multiple = options.pad_to, options.pad_multiple or 1

        signal, for_hf = (
            ("mel", "input_features") if self.settings.bands else ("audio", "input_values")
        )
        self.lengths_name = f"{signal}_lengths"
        self.tokenizes = any(family.settings.labeler for family in families)
        text = ("labels", "token_lengths") if self.tokenizes else ("transcripts",)
        presets = {
            "speech": (signal, self.lengths_name, *text, "languages", "scored"),
            "hf": (for_hf, "attention_mask", "labels"),
        }
        ours = [*presets, *presets["speech"], *presets["hf"], *_OTHERS]
        fields = "speech" if options.fields is None else options.fields
        asked = (
            [*fields] if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
        )
        # Listing a corpus's columns builds an index, so it is done only if one may be meant.
        kinds = {} if all(name in ours for name in asked) else _column_kinds(families)
        self.names = field_names(asked, presets, [*_OTHERS, *kinds])
        self.columns = {name: kinds[name] for name in self.names if name not in ours}
        self.signal_names = [name for name in (signal, for_hf) if name in self.names]
        self.has_labels = self.wants(*_TOKENIZED, "scored")

    def wants(self, *names: str) -> bool:
        return any(name in self.names for name in names)

    def refuse_labels(self, why: str) -> None:
        """For a source without a tokenizer: raise if a field needs one."""
        for name in filter(self.wants, _TOKENIZED):
            raise ConfigError(
                f"The field {name!r} needs a tokenizer, and {why}. Pass tokenizer= to "
                "sf.utterances, or choose other fields."
            )

    def width(self, longest: int) -> int:
        """The last axis of a batch whose longest row has this many frames or samples."""
        if self._pad_to is None and self._pad_multiple == 1:
            return longest
        frames = self._pad_to or rounded_up(self.settings.frames_in(longest), self._pad_multiple)
        return int(self.settings.values_in(frames))

    def signal_fields(self, memory: np.ndarray, count: int, width: int) -> Batch:
        """The fields that are the signal at the start of `memory`."""
        shape = (count, self.bands, width) if self.settings.bands else (count, width)
        return {name: np.ndarray(shape, self.dtype, memory) for name in self.signal_names}

    def texts(self, utterances: UtteranceRows, has_maps: bool) -> dict[str, list]:
        """Each row's id, and its language, transcript and columns if they are needed."""
        texts = {"utterance_ids": utterances.collect(lambda table, rows: table.ids.take(rows))}
        if has_maps or self.has_labels or self.wants("languages"):
            texts["languages"] = utterances.collect(UtteranceTable.languages_of)
        if has_maps or self.has_labels or self.wants("transcripts"):
            texts["transcripts"] = utterances.collect(lambda t, rows: t.transcripts.take(rows))
        return texts | {name: utterances.collect(partial(_column, name)) for name in self.columns}

    def column_field(self, name: str, values: list) -> object:
        null = _NULLS.get(self.columns[name])
        return collated(name, [null if one is None else one for one in values])


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def label_fields(labels: Sequence[object], scored: np.ndarray) -> Batch:
    """The fields for some rows' `Labels`. A row is scored if `scored` says so and it has ids."""
    scored = scored & [type(ids) is bytes for ids in labels]
    kept: list = [ids if keep else b"" for ids, keep in zip(labels, scored.tolist(), strict=True)]
    counts = np.array([*map(len, kept)]) // 8
    flat = np.frombuffer(b"".join(kept), np.int64)
    padded = np.full((len(counts), max(1, counts.max())), IGNORED)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = flat
    targets = int(np.count_nonzero(flat != IGNORED))
    return {"labels": padded, "token_lengths": counts, "num_targets": targets, "scored": scored}


def _column_kinds(families: Sequence[UtteranceSource]) -> dict[str, str]:
    """The kind of each column that any source has. One whose kinds clash counts as text."""
    kinds: dict[str, str] = {}
    for table in (family.corpus.table for family in families):
        own = dict.fromkeys(table.renamed, "text")
        own |= {name: table.column(name).kind for name in table.column_names}
        for name, kind in own.items():
            both = {kind, kinds.setdefault(name, kind)}
            if len(both) > 1:
                kinds[name] = "float" if both == {"int", "float"} else "text"
    return kinds


def _column(name: str, table: UtteranceTable, rows: np.ndarray) -> list:
    if name in table.renamed and name not in table.column_names and table.is_language(name):
        return table.languages_of(rows)
    is_known = name in table.renamed or name in table.column_names
    return table.column(name).take(rows) if is_known else [None] * len(rows)
