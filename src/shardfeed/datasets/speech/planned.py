"""The texts and labels of a plan's rows: as they are planned, and as maps change them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import Sample
from shardfeed.datasets.batches import BadRow, Batch, Call
from shardfeed.datasets.speech.encoding import packed
from shardfeed.datasets.speech.fields import TEXT_FIELDS, SpeechFields, label_fields
from shardfeed.datasets.speech.labels import Labels, Transcripts
from shardfeed.datasets.speech.payloads import RowPayloads
from shardfeed.datasets.speech.whisper import at_speed, without_start
from shardfeed.datasets.user_code import Failure, Mapped, Maps
from shardfeed.formats.speech.table import UtteranceTable

_OUR_KEYS = ("audio", "mel", "labels", *TEXT_FIELDS)  # a column of such a name is left out


class SpeechMaps(Maps):
    """The map stage of utterances. `PlannedRows.map` takes the labels that a map returns."""

    def _new_keys(self, given: Any, sample: Sample) -> list[str]:
        return [key for key in sample if key not in given and key != "labels"]


class PlannedRows:
    """The rows of some steps, with their texts and labels, and ready for the kernel.

    A *place* counts from the first of them, and a *row* from the start of its step.
    """

    def __init__(self, fields: SpeechFields, payloads: RowPayloads, ranges: _native.Ranges) -> None:
        self.fields, self.payloads, self.ranges = fields, payloads, ranges
        self.utterances = utterances = payloads.utterances
        self.lengths = payloads.kernel_rows["kept"]  # as planned; audio may prove shorter
        self.has_maps = np.zeros(len(utterances), bool)
        self._texts = fields.texts(utterances, any(one.has_maps for one, _, _ in utterances.groups))
        self._tasks = utterances.collect(UtteranceTable.tasks) if fields.has_labels else []
        self._labels: list[Labels] = [b""] * len(utterances)
        for (_, settings, has_maps, _), places, _ in utterances.groups:
            self.has_maps[places] = has_maps
            if settings.augmentation.speeds and (texts := self._texts.get("transcripts")):
                for place in places.tolist():
                    texts[place] = at_speed(texts[place], utterances.speeds[place])
        self._tokenize(~self.has_maps)  # the transcripts of the others are not final yet
        failed = [type(ids) is Failure for ids in self._labels]
        self._for_kernel = payloads.for_kernel(ranges, fields.treatments, self.has_maps | failed)

    def places(self, step: int) -> slice:
        return slice(*self.utterances.rows.bounds[step : step + 2])

    def width(self, places: slice) -> int:
        return self.fields.width(int(self.lengths[places].max()))

    def job(
        self, places: slice, width: int, preface: np.ndarray, memory: np.ndarray, value_size: int
    ) -> _native.SpeechJob:
        """A job that fills `memory` with `preface`, and then with the signal."""
        ids = "\0".join(self._texts["utterance_ids"][places]).encode(errors="surrogateescape")
        shape = self.fields.bands, width, value_size
        return _native.SpeechJob(
            self._for_kernel, places.start, places.stop, *shape, ids, preface, memory
        )

    def values(
        self,
        step: int,
        lengths: np.ndarray,
        width: int,
        bad: Iterable[BadRow],
        mask_memory: np.ndarray | None = None,
    ) -> Batch:
        """One step's fields, with None in place of the signal."""
        fields, places, rows = self.fields, self.places(step), self.utterances.rows.step(step)
        values: Batch = {name: texts[places] for name, texts in self._texts.items()}
        values |= {name: fields.column_field(name, values[name]) for name in fields.columns}
        values |= {"source_ids": rows.source_ids, "sample_ids": rows.sample_ids}
        values[fields.lengths_name] = lengths
        if "seeds" in fields.names:
            values["seeds"] = rows.seeds_field
        if fields.has_labels:
            values |= label_fields(self._labels[places], self.counted(places, bad))
        if "attention_mask" in fields.names:
            # Filler rows of waveforms keep it: CTC models derive lengths from it, and fail on 0.
            attended = lengths * rows.real if fields.settings.bands else lengths
            mask = np.ndarray((len(lengths), width), np.int64, mask_memory)
            # One call, and so one release of the GIL.
            values["attention_mask"] = np.less(np.arange(width), attended[:, None], out=mask)
        return {name: values.get(name) for name in fields.names}

    def counted(self, places: slice, bad: Iterable[BadRow]) -> np.ndarray:
        """False for a step's filler rows and bad rows."""
        counted: np.ndarray = self.utterances.rows.sample_ids[places] >= 0
        counted[[one.row for one in bad]] = False
        return counted

    def failed_rows(self, places: slice) -> list[BadRow]:
        """Those on which the tokenizer failed."""
        labels = enumerate(self._labels[places])
        return [ids.bad_row(row) for row, ids in labels if type(ids) is Failure]

    def count_unscored(self, places: slice) -> None:
        """Count the rows with too many labels, as their batch is handed over."""
        for place, ids in enumerate(self._labels[places], places.start):
            if ids is None and self.utterances.rows.sample_ids[place] >= 0:
                source, row = self.utterances[place]
                assert source.settings.labeler is not None
                source.settings.labeler.count_unscored(row, source.corpus.table.ids[row])

    def map(self, step: int, call: Call, signals: dict[int, np.ndarray]) -> Mapped:
        """Run one step's maps. Their results replace its texts, labels and `signals`, by row."""
        begin = self.places(step).start
        mapped: Mapped = call((self.utterances.rows.step(step), self._samples(step, signals)))
        mapped.check_keys(self.fields.names)
        unlabeled = np.zeros(len(self.utterances), bool)
        for row, sample in enumerate(mapped.made):
            if sample is not None:
                signals[row] = self._mapped_signal(begin + row, sample, signals[row])
                self._take_texts(begin + row, sample)
                unlabeled[begin + row] = not self._take_labels(begin + row, sample)
        self._tokenize(unlabeled)
        return mapped

    def new_fields(self, added: Batch, places: slice, bad: Sequence[BadRow]) -> Batch:
        """The keys that a step's maps have added, blank in bad rows."""
        for values in added.values():
            for one in bad:
                values[one.row] = 0 if isinstance(values, np.ndarray) else None
        labels = self._labels[places]
        if any(labels) and not (self.fields.tokenizes or self.fields.wants("labels")):
            return added | {"labels": label_fields(labels, self.counted(places, bad))["labels"]}
        return added

    def _tokenize(self, chosen: np.ndarray) -> None:
        for family, all_places, _ in self.utterances.groups:
            settings, places = family.settings, all_places[chosen[all_places]].tolist()
            if places and settings.labeler and self.fields.has_labels:
                texts = self._texts
                columns = texts["transcripts"], texts["languages"], self._tasks
                labels = settings.labeler.encode(
                    Transcripts._make([column[place] for place in places] for column in columns),
                    [texts["utterance_ids"][place] for place in places],
                    fast=not settings.decodes,  # beside decoding, any tokenizer is fast enough
                )
                for place, ids in zip(places, labels, strict=True):
                    self._labels[place] = ids

    def _samples(self, step: int, signals: Mapping[int, np.ndarray]) -> Sequence[Sample | None]:
        """What a step's maps are given: None for a row that has no maps, or no signal."""
        begin, end = self.utterances.rows.bounds[step : step + 2]
        samples: list[Sample | None] = [None] * (end - begin)
        for (corpus, settings, has_maps, _), places, in_corpus in self.utterances.groups:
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
                    "speed": float(self.utterances.speeds[place]),
                    **{name: values[number] for name, values in columns.items()},
                }
        return samples

    def _mapped_signal(self, place: int, sample: Sample, before: np.ndarray) -> np.ndarray:
        key = "audio" if before.ndim == 1 else "mel"
        if sample.get(key) is None:
            raise self._map_error(place, f"no {key!r}", "Return the whole sample")
        try:
            signal = np.asarray(sample[key])
        except (TypeError, ValueError, RuntimeError):
            signal = np.array(None)
        if signal.dtype.kind != "f" or signal.ndim != before.ndim:
            found = f"{key!r} of type {signal.dtype} and shape {signal.shape}"
            raise self._map_error(place, found, f"Return floats, shaped like {before.shape}")
        if signal.shape[:-1] != before.shape[:-1] or signal.shape[-1] > before.shape[-1]:
            raise self._map_error(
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
                raise self._map_error(place, f"{repr(text)[:60]} as {key!r}", "Return a string")
            self._texts[name][place] = text
        for name in self.fields.columns:
            if name in sample and name not in _OUR_KEYS:
                self._texts[name][place] = sample[name]

    def _take_labels(self, place: int, sample: Sample) -> bool:
        """Whether the map has returned any."""
        labeler = self.utterances[place][0].settings.labeler
        if sample.get("labels") is None:
            if labeler is None:
                self.fields.refuse_labels("neither is there one nor did a map return 'labels'")
            return False
        ids = without_start(packed(sample["labels"], "A map's 'labels'"))
        self._labels[place] = labeler.limited(ids) if labeler else ids
        return True

    def _map_error(self, place: int, returned: str, remedy: str) -> ConfigError:
        return ConfigError(
            f"For {self.utterances.describe(place)}, a map returned {returned}. {remedy}."
        )
