"""The fields of a speech batch: which there are, their shapes, and all values but the signal."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import IGNORED, Batch, BatchOptions, Fields, Rows, field_names
from shardfeed.datasets.collation import collated
from shardfeed.datasets.speech.rows import SourceFamily, Sources, UtteranceRows
from shardfeed.formats.speech.table import UtteranceTable

# The keys of a sample that has its own text, and the fields that list them.
TEXT_FIELDS = {
    "utterance_id": "utterance_ids",
    "language": "languages",
    "transcript": "transcripts",
}
TOKENIZED_FIELDS = ("labels", "token_lengths", "num_targets")

_OTHERS = (*TEXT_FIELDS.values(), "source_ids", "sample_ids", "seeds", *TOKENIZED_FIELDS)
_NULLS = {"int": -1, "float": float("nan"), "bool": False}  # what a column's missing values become


class SignalNames(NamedTuple):
    """The fields for the mels or waveforms."""

    signal: str
    lengths: str
    for_hf: str  # another name for `signal`


MELS = SignalNames("mel", "mel_lengths", "input_features")
WAVEFORMS = SignalNames("audio", "audio_lengths", "input_values")


class SpeechFields:
    """The fields that a loader was asked for, checked against its sources."""

    def __init__(self, fields: Fields, sources: Sources, families: Sequence[SourceFamily]) -> None:
        self.signal_names = own = MELS if families[0].settings.bands else WAVEFORMS
        tokenizes = any(family.settings.labeler for family in families)
        text = ("labels", "token_lengths") if tokenizes else ("transcripts",)
        presets = {
            "speech": (own.signal, own.lengths, *text, "languages", "scored"),
            "hf": (own.for_hf, "attention_mask", "labels"),
        }
        if isinstance(fields, Iterable) and not isinstance(fields, str):
            fields = [*fields]
        ours = [*presets, *own, "attention_mask", "scored", *_OTHERS]
        asked = fields if isinstance(fields, list) else [fields or "speech"]
        # Listing a corpus's columns builds an index, so it is done only if one may be meant.
        kinds = {} if all(name in ours for name in asked) else _column_kinds(families)
        self.names = field_names(fields, presets, [*_OTHERS, *kinds])
        self.columns = {name: kinds[name] for name in self.names if name not in ours}
        self.has_signal = self.wants(own.signal, own.for_hf)
        self.has_labels = self.wants(*TOKENIZED_FIELDS, "scored")
        for name, source in sources.items():
            if not source.settings.labeler and not source.has_maps:  # a map may return labels
                self.refuse_labels(f"the source {name!r} has none")

    def wants(self, *names: str) -> bool:
        return any(name in self.names for name in names)

    def refuse_labels(self, why: str) -> None:
        """For a source without a tokenizer: raise if a field needs one."""
        for name in TOKENIZED_FIELDS:
            if name in self.names:
                raise ConfigError(
                    f"The field {name!r} needs a tokenizer, and {why}. Pass tokenizer= to "
                    "sf.utterances, or choose other fields."
                )

    def texts(self, utterances: UtteranceRows, everything: bool) -> dict[str, list]:
        """Each row's id, and its language, transcript and columns if they are needed."""
        texts = {"utterance_ids": utterances.collect(lambda table, rows: table.ids.take(rows))}
        if everything or self.has_labels or self.wants("languages"):
            texts["languages"] = utterances.collect(UtteranceTable.languages_of)
        if everything or self.has_labels or self.wants("transcripts"):
            texts["transcripts"] = utterances.collect(lambda t, rows: t.transcripts.take(rows))
        for name in self.columns:
            texts[name] = utterances.collect(lambda t, rows, name=name: _column(t, name, rows))  # type: ignore[misc]
        return texts

    def values(
        self,
        rows: Rows,
        texts: Mapping[str, list],
        labels: Sequence[bytes | None] | None,
        lengths: np.ndarray,
        bad: Collection[int],
    ) -> Batch:
        """Those asked for of one step's fields, but for the signal and its mask.

        `labels` holds each row's as int64 bytes, or None if it is not to be scored.
        """
        values: dict[str, Any] = {
            **texts,
            self.signal_names.lengths: lengths,
            "source_ids": rows.source_ids,
            "sample_ids": rows.sample_ids,
        }
        if "seeds" in self.names:
            values["seeds"] = rows.seeds_field
        for name, kind in self.columns.items():
            null = _NULLS.get(kind)
            values[name] = collated(name, [null if one is None else one for one in texts[name]])
        if labels is not None:
            scored = rows.real
            scored[[*bad, *(row for row, ids in enumerate(labels) if ids is None)]] = False
            kept = [ids if keep else b"" for ids, keep in zip(labels, scored.tolist(), strict=True)]
            values |= label_fields(kept) | {"scored": scored}  # type: ignore[arg-type]
        return {name: values.get(name) for name in self.names}

    def attention_mask(
        self, rows: Rows, lengths: np.ndarray, width: int, memory: np.ndarray | None = None
    ) -> np.ndarray:
        """The field of that name, in `memory` if that is given.

        Filler rows of waveforms keep their mask: CTC models derive lengths from it, and fail on 0.
        """
        attended = lengths * rows.real if self.signal_names is MELS else lengths
        mask = np.ndarray((len(lengths), width), np.int64, memory)
        # One call, and so one release of the GIL.
        np.less(np.arange(width), attended[:, None], out=mask)
        return mask


class BatchLayout:
    """The fields of a batch, and the shape and type of its mels or waveforms.

    The kernel sees a waveform as a spectrogram of one band, whose width counts samples.
    """

    def __init__(
        self, fields: SpeechFields, families: Sequence[SourceFamily], options: BatchOptions
    ) -> None:
        self.fields = fields
        self._settings = families[0].settings  # all agree on what is used of it
        self._pad_to, self._pad_multiple = options.pad_to, options.pad_multiple
        self.bands = self._settings.bands or 1
        self.dtype = self._settings.dtype
        self.treatments = tuple(family.settings.treatment() for family in families)

    def width(self, longest: int) -> int:
        """The last axis of a batch whose longest row has this many frames or samples."""
        if self._pad_to is None and self._pad_multiple in (None, 1):
            return longest
        frames = self._pad_to or rounded_up(self.frames_in(longest), self._pad_multiple or 1)
        return int(self._settings.values_in(frames))

    def frames_in(self, values: int) -> int:
        return int(self._settings.frames_in(values))

    def signal_fields(self, memory: np.ndarray, count: int, width: int) -> dict[str, np.ndarray]:
        """The fields that are the mels or waveforms at the start of `memory`."""
        own = self.fields.signal_names
        shape = (count, self.bands, width) if self._settings.bands else (count, width)
        names = [name for name in (own.signal, own.for_hf) if name in self.fields.names]
        return {name: np.ndarray(shape, self.dtype, memory) for name in names}


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def label_fields(labels: Sequence[bytes]) -> Batch:
    counts = np.array([*map(len, labels)]) // 8
    flat = np.frombuffer(b"".join(labels), np.int64)
    padded = np.full((len(counts), max(1, counts.max())), IGNORED)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = flat
    targets = int(np.count_nonzero(flat != IGNORED))
    return {"labels": padded, "token_lengths": counts, "num_targets": targets}


def _column_kinds(families: Sequence[SourceFamily]) -> dict[str, str]:
    """The kind of each column that any source has. One whose kinds clash counts as text."""
    kinds: dict[str, str] = {}
    for table in (family.corpus.table for family in families):
        own = dict.fromkeys(table.renamed, "text")
        own |= {name: table.column(name).kind for name in table.column_names}
        for name, kind in own.items():
            both = {kind, kinds.get(name, kind)}
            kinds[name] = (
                kind if len(both) == 1 else "float" if both == {"int", "float"} else "text"
            )
    return kinds


def _column(table: UtteranceTable, name: str, rows: np.ndarray) -> list:
    if name in table.column_names:
        return table.column(name).take(rows)
    if name in table.renamed:
        return (
            table.languages_of(rows) if table.is_language(name) else table.column(name).take(rows)
        )
    return [None] * len(rows)
