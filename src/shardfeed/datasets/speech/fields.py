"""The fields of a speech batch: which there are, their shapes, and their values."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import IGNORED, Batch, BatchOptions, field_names
from shardfeed.datasets.collation import collated
from shardfeed.datasets.speech.processors import Processor
from shardfeed.datasets.speech.rows import UtteranceRows, UtteranceSource
from shardfeed.datasets.speech.whisper import MOST_LABELS
from shardfeed.formats.speech.table import UtteranceTable

# The keys of a sample that has its own text, and the fields that list them.
TEXT_FIELDS = {
    "utterance_id": "utterance_ids",
    "language": "languages",
    "transcript": "transcripts",
}

_TOKENIZED = ("labels", "token_lengths", "num_targets")
_OTHERS = (
    *TEXT_FIELDS.values(),
    "attention_mask",
    "source_ids",
    "sample_ids",
    "seeds",
    *_TOKENIZED,
)
_NULLS = {"int": -1, "float": float("nan"), "bool": False}  # what a column's missing values become


class SpeechFields:
    """The fields that a loader was asked for, and the shape and type of the *signal*.

    That is the mels or waveforms. The kernel sees a waveform as a spectrogram of one band, whose
    width counts samples.
    """

    def __init__(self, options: BatchOptions, families: Sequence[UtteranceSource]) -> None:
        self.settings = families[0].settings  # all agree on the signal's form
        self.bands, self.dtype = self.settings.bands or 1, self.settings.dtype
        self._processor = processor = self.settings.processor
        self._input = self.settings.input
        self.pad_to, self._pad_multiple = _padding(options, processor)
        self._label_multiple = options.label_multiple or 1
        self._fits_whisper = self._label_multiple > 1 and any(
            family.settings.labeler and family.settings.labeler.is_whispers(family.corpus.table)
            for family in families
        )
        self.is_packed = any(family.settings.packing for family in families)

        signal, for_hf = (
            ("mel", "input_features") if self.settings.bands else ("audio", "input_values")
        )
        inputs = [for_hf, *["attention_mask"] * self._input.has_mask]
        if processor and processor.extractor is not None:  # all that it returns joins the batch
            inputs = getattr(processor.extractor, "model_input_names", ["input_features"])[:1]
        inputs += ["decoder_input_ids"] * bool(processor and processor.has_decoder_ids)
        self.lengths_name = f"{signal}_lengths"
        self.tokenizes = any(family.settings.labeler for family in families)
        is_said = any(family.corpus.has_transcripts for family in families)
        text = ("labels", "token_lengths") if self.tokenizes else ("transcripts",) * is_said
        presets = {
            "speech": (signal, self.lengths_name, *text, "languages", "scored"),
            "hf": (*inputs, *["labels"] * is_said),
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
        self.signal_names = [name for name in (signal, inputs[0]) if name in self.names]
        self.has_labels = self.wants(*_TOKENIZED, "scored", "decoder_input_ids")
        self.has_texts = self.has_labels or self.wants("transcripts")
        is_for_model = self.wants(inputs[0], "decoder_input_ids")
        self.label_padding = processor.label_padding if processor and is_for_model else IGNORED
        self.extractor = processor.extractor if processor and self.wants(inputs[0]) else None
        self.frame_major = self._input.frame_major and self.wants(for_hf)
        self.treatments = tuple(family.settings.treatment(self.frame_major) for family in families)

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
        if self.pad_to is None and self._pad_multiple == 1:
            return longest
        frames = self.pad_to or rounded_up(self.settings.frames_in(longest), self._pad_multiple)
        return int(self.settings.values_in(frames))

    def signal(self, memory: np.ndarray, count: int, width: int) -> np.ndarray:
        """The start of `memory`, as the kernel fills it."""
        shape = (width, self.bands) if self.frame_major else (self.bands, width)
        return np.ndarray((count, *shape), self.dtype, memory)

    def signal_fields(self, memory: np.ndarray, count: int, width: int) -> Batch:
        """The fields that are the signal at the start of `memory`."""
        if not (names := self.signal_names):
            return {}
        signal = self.signal(memory, count, width)
        if not self.frame_major:
            return dict.fromkeys(names, signal if self.settings.bands else signal[:, 0])
        stacked = signal.reshape(count, width // self._input.stride, -1)
        return {name: signal.swapaxes(1, 2) if name == "mel" else stacked for name in names}

    def mask(
        self, lengths: np.ndarray, real: np.ndarray, width: int, memory: np.ndarray | None
    ) -> np.ndarray:
        """The field `attention_mask`."""
        # Filler rows keep it where a model may derive lengths from it, as those fail on 0.
        attended = lengths * real if self.settings.bands and not self._processor else lengths
        stride = self._input.stride if self.frame_major else 1
        mask = np.ndarray((len(lengths), width // stride), np.int64, memory)
        # One call, and so one release of the GIL.
        np.less(np.arange(width // stride), attended[:, None] // stride, out=mask)
        return mask

    def label_fields(
        self, labels: Sequence[object], scored: np.ndarray, languages: Sequence[str]
    ) -> Batch:
        """The fields for some rows' `Labels`. Those are scored that are `scored` and have ids."""
        if any(isinstance(one, np.generic) for one in labels):
            return _number_fields(labels, scored)
        scored = scored & [type(ids) is bytes for ids in labels]
        pairs = zip(labels, scored.tolist(), strict=True)
        kept: list = [ids if keep else b"" for ids, keep in pairs]
        counts = np.array([*map(len, kept)]) // 8
        flat = np.frombuffer(b"".join(kept), np.int64)
        width = rounded_up(max(1, counts.max()), self._label_multiple)
        if self._fits_whisper and counts.max() <= MOST_LABELS:  # its model refuses wider labels
            width = min(width, MOST_LABELS)
        padded = np.full((len(counts), width), IGNORED)
        padded[np.arange(width) < counts[:, None]] = flat
        targets = int(np.count_nonzero(flat != IGNORED))
        made = {"labels": padded, "token_lengths": counts, "num_targets": targets, "scored": scored}
        if self._processor and self.wants("decoder_input_ids"):
            made["decoder_input_ids"] = self._processor.decoder_ids(padded, languages)
        if self.label_padding != IGNORED:
            padded[padded == IGNORED] = self.label_padding
        return made

    def texts(self, utterances: UtteranceRows, has_maps: bool) -> dict[str, list]:
        """Each row's id, and its language, transcript and columns if they are needed."""
        texts = {"utterance_ids": utterances.collect(lambda table, rows: table.ids.take(rows))}
        if has_maps or self.has_texts or self.wants("languages"):
            texts["languages"] = utterances.collect(UtteranceTable.languages_of)
        if has_maps or self.has_texts:
            texts["transcripts"] = utterances.collect(lambda t, rows: t.transcripts.take(rows))
        return texts | {name: utterances.collect(partial(_column, name)) for name in self.columns}

    def column_field(self, name: str, values: list) -> object:
        null = _NULLS.get(self.columns[name])
        return collated(name, [null if one is None else one for one in values])


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _number_fields(labels: Sequence[object], scored: np.ndarray) -> Batch:
    """`label_fields`, where maps have returned a class or a value for each row."""
    is_number = np.array([isinstance(one, np.generic) for one in labels])
    if any(type(one) is bytes for one in itertools.compress(labels, scored)):
        raise ConfigError(
            "A map returned a number as 'labels' for some rows of a batch, but not for all. Return "
            "a number for every row of every source, or a list of ids for each."
        )
    scored = scored & is_number
    numbers = np.array([*itertools.compress(labels, is_number)])
    values = np.full(len(labels), IGNORED, np.float32 if numbers.dtype.kind == "f" else np.int64)
    values[scored] = numbers[scored[is_number]]
    counts = scored.astype(np.int64)
    return {
        "labels": values,
        "token_lengths": counts,
        "num_targets": int(counts.sum()),
        "scored": scored,
    }


def _padding(options: BatchOptions, processor: Processor | None) -> tuple[int | None, int]:
    """`pad_to` and `pad_multiple`: the loader's, or else the processor's."""
    pad_to, multiple = options.pad_to, options.pad_multiple
    if processor is None:
        return pad_to, multiple or 1
    own = processor.input
    for name, given in ("pad_to", pad_to), ("pad_multiple", multiple):
        if given is None:
            continue
        if processor.extractor is not None and given != 1:
            raise processor.contradiction(f"{name}={given}", "the padding of its own extractor")
        if own.pad_to and (own.pad_to % given if name == "pad_multiple" else own.pad_to != given):
            raise processor.contradiction(f"{name}={given}", f"a width of {own.pad_to} frames")
        if given % own.pad_multiple:
            raise processor.contradiction(f"{name}={given}", f"a multiple of {own.pad_multiple}")
    return pad_to or own.pad_to, multiple or own.pad_multiple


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
