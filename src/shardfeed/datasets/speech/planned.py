"""The texts and labels of a plan's rows: as they are planned, and as maps change them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import Sample
from shardfeed.datasets.batches import BadRow, Batch, Call
from shardfeed.datasets.speech.encoding import packed
from shardfeed.datasets.speech.fields import TEXT_FIELDS, BatchLayout, SpeechFields, label_fields
from shardfeed.datasets.speech.labels import Transcripts, at_speed, without_start
from shardfeed.datasets.speech.payloads import RowPayloads
from shardfeed.datasets.speech.rows import SourceFamily, UtteranceRows
from shardfeed.datasets.user_code import Failure, Mapped, Maps
from shardfeed.formats.speech.table import UtteranceTable

_OUR_KEYS = ("audio", "mel", "labels", *TEXT_FIELDS)  # a column of such a name is left out


class RowLabels:
    """Each row's labels as int64 bytes, or None if it has too many or its tokenizer failed.

    Rows are named by their places in the plan.
    """

    def __init__(self, utterances: UtteranceRows, fields: SpeechFields) -> None:
        self._utterances = utterances
        self._wanted = fields.has_labels
        self.labels: list[bytes | None] = [b""] * len(utterances)
        self.failures: dict[int, Failure] = {}
        self._tasks = utterances.collect(UtteranceTable.tasks) if self._wanted else []

    def encode(self, texts: Mapping[str, list]) -> None:
        """Tokenize all rows but those with maps, whose transcripts are not final yet."""
        for group in self._utterances.groups:
            if not group.family.has_maps:
                self.encode_some(texts, group.places.tolist())

    def encode_some(self, texts: Mapping[str, list], places: Sequence[int]) -> None:
        """Tokenize some rows of one family."""
        settings = self._utterances[places[0]][0].settings
        if settings.labeler is None or not self._wanted:
            return
        columns = texts["transcripts"], texts["languages"], self._tasks
        labels, failures = settings.labeler.encode(
            Transcripts._make([column[place] for place in places] for column in columns),
            lambda number: texts["utterance_ids"][places[number]],
            fast=not settings.decodes,  # beside decoding, any tokenizer is fast enough
        )
        for place, ids in zip(places, labels, strict=True):
            self.labels[place] = ids
        self.failures.update({places[number]: failure for number, failure in failures.items()})

    def of(self, places: slice) -> list[bytes | None] | None:
        return self.labels[places] if self._wanted else None

    def bad_rows(self, places: slice) -> list[BadRow]:
        if not self.failures:
            return []
        failed = filter(self.failures.__contains__, range(places.start, places.stop))
        return [self.failures[place].bad_row(place - places.start) for place in failed]

    def count_unscored(self, places: slice) -> None:
        """Count the rows with too many labels, as their batch is handed over."""
        if None not in self.labels[places]:
            return
        for place in range(places.start, places.stop):
            real = self._utterances.rows.sample_ids[place] >= 0
            if real and self.labels[place] is None and place not in self.failures:
                (corpus, settings, _), row = self._utterances[place]
                assert settings.labeler is not None
                settings.labeler.count_unscored(row, corpus.table.ids[row])


class PlannedRows:
    """The rows of some steps, with their texts and labels, and ready for the kernel."""

    def __init__(
        self,
        layout: BatchLayout,
        utterances: UtteranceRows,
        payloads: RowPayloads,
        ranges: _native.Ranges,
    ) -> None:
        self.layout = layout
        self.utterances = utterances
        self.payloads = payloads
        self.ranges = ranges
        self.lengths = payloads.kernel_rows["kept"]  # as planned; audio may prove shorter
        self.has_maps = np.zeros(len(utterances), bool)
        everything = any(group.family.has_maps for group in utterances.groups)
        self.texts = layout.fields.texts(utterances, everything)
        for _, (_, settings, has_maps), places, _ in utterances.groups:
            self.has_maps[places] = has_maps
            if settings.augmentation.speeds and (texts := self.texts.get("transcripts")):
                for place in places.tolist():
                    texts[place] = at_speed(texts[place], utterances.speeds[place])
        self.labels = RowLabels(utterances, layout.fields)
        self.labels.encode(self.texts)
        left_to_python = [*self.labels.failures, *np.flatnonzero(self.has_maps).tolist()]
        self._for_kernel = payloads.for_kernel(ranges, layout.treatments, left_to_python)

    def places(self, step: int) -> slice:
        return slice(*self.utterances.rows.bounds[step : step + 2])

    def width(self, places: slice) -> int:
        return self.layout.width(int(self.lengths[places].max()))

    def job(
        self, places: slice, width: int, value_size: int, preface: np.ndarray, memory: np.ndarray
    ) -> _native.SpeechJob:
        """A job that fills `memory` with `preface`, and then with the mels or waveforms."""
        ids = "\0".join(self.texts["utterance_ids"][places]).encode(errors="surrogateescape")
        shape = self.layout.bands, width, value_size
        return _native.SpeechJob(
            self._for_kernel, places.start, places.stop, *shape, ids, preface, memory
        )

    def values(
        self,
        step: int,
        lengths: np.ndarray,
        width: int,
        bad: Collection[int],
        mask_memory: np.ndarray | None = None,
    ) -> Batch:
        """One step's fields, with None in place of the mels or waveforms."""
        fields, rows, places = (
            self.layout.fields,
            self.utterances.rows.step(step),
            self.places(step),
        )
        texts = {name: values[places] for name, values in self.texts.items()}
        batch = fields.values(rows, texts, self.labels.of(places), lengths, bad)
        if "attention_mask" in batch:
            batch["attention_mask"] = fields.attention_mask(rows, lengths, width, mask_memory)
        return batch


class SpeechMaps(Maps):
    """The map stage of utterances. `MappedStep` takes the labels that a map returns."""

    def _new_keys(self, given: Any, sample: Sample) -> list[str]:
        return [key for key in sample if key not in given and key != "labels"]


class MappedStep:
    """Maps one step's rows. It writes their new texts and labels into those of the plan."""

    def __init__(self, planned: PlannedRows, step: int) -> None:
        self._utterances = planned.utterances
        self._rows = planned.utterances.rows.step(step)
        self._places = planned.places(step)
        self._texts = planned.texts
        self._labels = planned.labels
        self._fields = planned.layout.fields
        self._added: Batch = {}
        self._returned_labels = False  # by a map of a source without a tokenizer

    def run(self, call: Call, signals: dict[int, np.ndarray]) -> list[BadRow]:
        """Replace `signals`, which are by row, with the mapped ones. Bad rows are removed."""
        begin = self._places.start
        mapped: Mapped = call((self._rows, self._unpack(signals)))
        mapped.check_keys(self._fields.names)
        self._added = mapped.added
        to_encode: dict[SourceFamily, list[int]] = {}
        for row, sample in enumerate(mapped.made):
            if sample is not None:
                signals[row] = self._signal(begin + row, sample, signals[row])
                self._take_texts(begin + row, sample)
                if not self._take_labels(begin + row, sample):
                    to_encode.setdefault(self._utterances[begin + row][0], []).append(begin + row)
        for places in to_encode.values():
            self._labels.encode_some(self._texts, places)
        bad = mapped.bad_rows + self._labels.bad_rows(self._places)
        for one in bad:
            signals.pop(one.row, None)
        return bad

    def new_fields(self, bad: Collection[int]) -> Batch:
        """The keys that the maps added."""
        batch = self._added
        if self._returned_labels and "labels" not in self._fields.names:
            pairs = zip(self._labels.labels[self._places], self._rows.real, strict=True)
            kept = [
                ids if real and row not in bad else b"" for row, (ids, real) in enumerate(pairs)
            ]
            batch["labels"] = label_fields([ids or b"" for ids in kept])["labels"]
        return batch

    def _unpack(self, signals: Mapping[int, np.ndarray]) -> list[Sample | None]:
        begin = self._places.start
        samples: list[Sample | None] = [None] * len(self._rows.sample)
        for _, (corpus, settings, has_maps), places, in_corpus in self._utterances.groups:
            own = np.isin(places - begin, [*signals]) & has_maps
            if not own.any():
                continue
            # Not a second name for the transcript, as a change to that would have no effect.
            paths = [name for name, ours in corpus.table.renamed.items() if ours == "audio"]
            ours = (*_OUR_KEYS, "speed") if settings.augmentation.speeds else _OUR_KEYS
            names = [name for name in (*paths, *corpus.table.column_names) if name not in ours]
            columns = {name: corpus.table.column(name).take(in_corpus[own]) for name in names}
            for number, place in enumerate(places[own].tolist()):
                samples[place - begin] = {
                    "audio" if settings.decodes else "mel": signals[place - begin],
                    **{key: self._texts[name][place] for key, name in TEXT_FIELDS.items()},
                    "speed": float(self._utterances.speeds[place]),
                    **{name: values[number] for name, values in columns.items()},
                }
        return samples

    def _signal(self, place: int, sample: Sample, before: np.ndarray) -> np.ndarray:
        key = "audio" if before.ndim == 1 else "mel"
        if sample.get(key) is None:
            raise self._error(place, f"no {key!r}", "Return the whole sample")
        try:
            signal = np.asarray(sample[key])
        except (TypeError, ValueError, RuntimeError):
            signal = np.array(None)
        if signal.dtype.kind != "f" or signal.ndim != before.ndim:
            found = f"{key!r} of type {signal.dtype} and shape {signal.shape}"
            raise self._error(place, found, f"Return floats, shaped like {before.shape}")
        if signal.shape[:-1] != before.shape[:-1] or signal.shape[-1] > before.shape[-1]:
            raise self._error(
                place,
                f"{key!r} of shape {signal.shape} in place of {before.shape}",
                "It may get shorter but not grow, as batches are planned from the lengths. To slow "
                "audio down use augment(speeds=), and to pad it use the Loader's pad_to",
            )
        with np.errstate(over="ignore"):  # the kernel reports what is too large
            return np.ascontiguousarray(signal, np.float32)

    def _take_texts(self, place: int, sample: Sample) -> None:
        for key, name in TEXT_FIELDS.items():
            if not isinstance(text := sample.get(key, self._texts[name][place]), str):
                raise self._error(place, f"{repr(text)[:60]} as {key!r}", "Return a string")
            self._texts[name][place] = text
        for name in self._fields.columns:
            if name in sample and name not in _OUR_KEYS:
                self._texts[name][place] = sample[name]

    def _take_labels(self, place: int, sample: Sample) -> bool:
        """Whether the row needs no tokenizer now."""
        labeler = self._utterances[place][0].settings.labeler
        if sample.get("labels") is None:
            if labeler is None:
                self._fields.refuse_labels("neither is there one nor did a map return 'labels'")
            return labeler is None
        ids = without_start(packed(sample["labels"], "A map's 'labels'"))
        self._labels.labels[place] = labeler.limited(ids) if labeler else ids
        self._returned_labels |= labeler is None
        return True

    def _error(self, place: int, returned: str, remedy: str) -> ConfigError:
        return ConfigError(
            f"For {self._utterances.describe(place)}, a map returned {returned}. {remedy}."
        )
